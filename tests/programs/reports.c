// Faults whose reports are under test. The functions are static, so only `.symtab` names them.
#include <fcntl.h>
#include <guarder.h>
#include <setjmp.h>
#include <signal.h>
#include <sys/prctl.h>

#include "scenario.h"

#define FRAME static __attribute__((noinline))

FRAME volatile char *make_block(size_t size) { return malloc(size); }
FRAME void drop_block(volatile char *block) { free((char *)block); }

static volatile char *freed_block(void) {
    volatile char *block = make_block(48);
    drop_block(block);
    return block;
}

// ---- One case for each kind of fault.

FRAME void control(void) {
    volatile char *block = make_block(48);
    block[0] = block[47] = 1;
    drop_block(block);
}

FRAME void frees_twice(void) {
    free((char *)freed_block());  // the second free
}

FRAME void frees_the_middle(void) { free((char *)make_block(48) + 16); }

FRAME void writes_past_the_end(void) {
    volatile char *block = make_block(48);
    for (int i = 48; i < 51; i++) block[i] = ~block[i];
    free((char *)block);
}

FRAME void writes_before_the_start(void) {
    volatile char *block = make_block(48);
    block[-1] = 1;
    free((char *)block);
}

FRAME void writes_after_free(void) {
    freed_block()[8] = 1;
    guarder_check_heap();
}

FRAME void reads_after_free(void) { freed_block()[8]; }

FRAME void claims_another_size(void) {
    extern void free_sized(void *, size_t);
    free_sized((char *)make_block(48), 4000);
}

// A block has its guard on one side, so these go on until they meet one that has it on theirs.
FRAME void reads_past_the_end(void) {
    for (int i = 0; i < 64; i++) make_block(48)[48 + 16];
}

FRAME void reads_before_the_start(void) {
    for (int i = 0; i < 64; i++) make_block(48)[-1 - 16];
}

FRAME void reads_an_empty_block(void) { control(), make_block(0)[0]; }

FRAME void reads_into_a_bags_guard(void) {
    for (int i = 0; i < 100000; i++) {
        volatile char *beyond = make_block(48) + 64;
        if (guarder_object_size((char *)beyond) != SIZE_MAX) *beyond;
    }
}

// Programs get by with these on glibc: a look past a block, a byte in an empty one, and a look at a freed one.
FRAME void strays_harmlessly(void) {
    static volatile char *blocks[100000];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = make_block(200);
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i][600];
    volatile char *empty = make_block(0);
    EXPECT((*empty = 'x', *empty == 'x'));
    drop_block(empty);
    for (size_t i = 0; i < COUNT(blocks); i++) drop_block(blocks[i]);
    malloc_trim(0);
    for (size_t i = 0; i < COUNT(blocks); i += 500) *blocks[i];
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT(is_filled(calloc(1, 200), 200, 0));
}

FRAME void overflows_in_a_loop(void) {
    volatile char *block = make_block(number_argument(0));
    for (ptrdiff_t i = 0, step = arguments[3] ? -1 : 1;; i += step) block[i] = 1;  // the endless loop
}

FRAME void reads_a_freed_large_block(void) {
    volatile char *block = make_block(64 * MIB);
    drop_block(block), block[8];
}

// ---- Hard places to report from.

FRAME void smashes_its_stack(void) {
    char *block = (char *)freed_block();
    volatile uintptr_t *frame = __builtin_frame_address(0);
    frame[0] = number_argument(0);
    frame[1] = number_argument(1) ?: frame[1];
    free(block);
    _exit(2);
}

FRAME void has_a_frame_pointer(void) {
    *(volatile char *)__builtin_alloca(number_argument(0) % 7 + 1) = 0;
    smashes_its_stack();
}

static pthread_barrier_t all_ready;

FRAME void *fails_with_the_others(void *unused) {
    char *block = (char *)make_block(48);
    prctl(PR_SET_NAME, "worker\n");
    pthread_barrier_wait(&all_ready);
    free(block + 16);
    return NULL;
}

static void eight_threads_fail(void) {
    pthread_t threads[8];
    pthread_barrier_init(&all_ready, NULL, COUNT(threads));
    for (size_t i = 0; i < COUNT(threads); i++) threads[i] = start_thread(fails_with_the_others, NULL);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

static void *run_case(void *body) { return ((void (*)(void))body)(), NULL; }

static void fails_on_the_smallest_stack(void) {
    pthread_t thread;
    pthread_attr_t small;
    pthread_attr_init(&small);
    EXPECT(!pthread_attr_setstacksize(&small, sysconf(_SC_THREAD_STACK_MIN)));
    EXPECT(!pthread_create(&thread, &small, run_case, frees_twice));
    pthread_join(thread, NULL);
}

static void fails_with_no_descriptor_left(void) {
    while (open("/dev/null", O_RDONLY) >= 0) setrlimit(RLIMIT_NOFILE, &(struct rlimit){8, 8});
    frees_twice();
}

// Prints the canary that the report must not show.
static void shows_its_canary(void) {
    volatile unsigned char *block = (volatile unsigned char *)make_block(48);
    for (int i = 49; i < 55; i++) printf("%02x", block[i]);
    fflush(stdout);
    block[48] = ~block[48];
    free((char *)block);
}

// ---- on_error=log, and the hook.

static void survives_every_fault(void) {
    errno = EDOM;
    frees_twice(), frees_the_middle(), writes_past_the_end(), writes_before_the_start();
    claims_another_size(), writes_after_free(), reads_after_free();
    EXPECT(errno == EDOM);
    churn((void *)5000);
}

// The byte before a block is the last of another slot, which may be live, free or unused.
static void underflows_often(void) {
    for (int i = 0; i < 2000; i++) i % 2 ? drop_block(make_block(48)) : (void)make_block(55);
    for (int i = 0; i < 100; i++) writes_before_the_start(), EXPECT(guarder_check_heap() == 0);
}

static void strays_often(void) {
    for (int i = 0; i < 300; i++) {
        volatile char *block = make_block(48);
        block[48 + 16] = block[-1 - 16] = 1;
        drop_block(block);
        block[8] = 1;
    }
}

// The pages that strays were given must never show up in another block.
static void threads_stray_while_others_work(void) {
    pthread_t threads[] = {start_thread(run_case, strays_often), start_thread(run_case, strays_often),
                           start_thread(churn, (void *)10000)};
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

static size_t hook_calls;
static void count_call(const struct guarder_fault *fault) { hook_calls++, errno = ERANGE; }

static void floods(void) {
    guarder_set_fault_hook(count_call);
    errno = EDOM;
    for (int i = 0; i < 5000; i++) frees_the_middle();
    frees_twice();
    EXPECT(hook_calls == 5001 && errno == EDOM);
    guarder_set_fault_hook(NULL);
    frees_twice();
    EXPECT(hook_calls == 5001);
}

static int passes_through(struct guarder_trace trace, void *function) {
    for (size_t i = 0; i < trace.count; i++)
        if (trace.frames[i] - (uintptr_t)function < 48) return 1;
    return 0;
}

static void print_fault(const struct guarder_fault *fault) {
    EXPECT(fault->size >= sizeof *fault && strstr(fault->summary, fault->kind));
    printf("%s: byte %td of %zu, detected %d, allocated %d, freed %d\n", fault->kind,
           (char *)fault->address - (char *)fault->block, fault->block_size, fault->detected.count > 0,
           passes_through(fault->allocated, make_block), passes_through(fault->freed, drop_block));
    fflush(stdout);
}

static void hooks_a_double_free(void) { guarder_set_fault_hook(print_fault), frees_twice(); }
static void hooks_a_use_after_free(void) { guarder_set_fault_hook(print_fault), reads_after_free(); }

static void fail_again(const struct guarder_fault *fault) { frees_the_middle(); }
static void fails_in_the_hook(void) { guarder_set_fault_hook(fail_again), frees_twice(); }

// ---- The program's own handlers for SIGSEGV.

static sigjmp_buf recovery;
static struct sigaction earlier;

static void recover(int number, siginfo_t *info, void *context) {
    sigset_t blocked;
    sigprocmask(SIG_BLOCK, NULL, &blocked);
    EXPECT(sigismember(&blocked, SIGUSR1) && info->si_addr == (void *)8);
    siglongjmp(recovery, 1);
}

static void pass_on(int number, siginfo_t *info, void *context) {
    write(2, "passed on\n", 10);
    if (earlier.sa_flags & SA_SIGINFO) earlier.sa_sigaction(number, info, context);
    else sigaction(SIGSEGV, &earlier, NULL);
}

static void note(int number, siginfo_t *info, void *context) { write(2, "noted\n", 6); }

// guarder's handler is in place before, and in front again afterwards.
static void handle_with(void (*handler)(int, siginfo_t *, void *), int flags) {
    struct sigaction action = {.sa_sigaction = handler, .sa_flags = SA_SIGINFO | flags};
    sigaddset(&action.sa_mask, SIGUSR1);
    control();
    EXPECT(!sigaction(SIGSEGV, &action, &earlier));
    control();
}

static void crashes(void) { control(), *(volatile char *)8 = 1; }
static void raises(void) { control(), raise(SIGSEGV); }
static void ignores_a_raise(void) { signal(SIGSEGV, SIG_IGN), raises(); }
static void passes_a_crash_on(void) { handle_with(pass_on, 0), crashes(); }
static void handles_a_crash_once(void) { handle_with(note, SA_RESETHAND), crashes(); }

static void passes_a_heap_fault_on(void) { handle_with(pass_on, 0), reads_after_free(); }

// As Apache's and Redis's handlers do.
static void die_of_it(int number) { write(2, "own handler\n", 12), signal(number, SIG_DFL); }
static void has_a_handler_from_before(void) { signal(SIGSEGV, die_of_it), reads_a_freed_large_block(); }
static void has_a_handler_from_after(void) { control(), has_a_handler_from_before(); }

static void sees_only_its_own_handlers(void) {
    struct sigaction seen;
    control();
    EXPECT(!sigaction(SIGSEGV, NULL, &seen) && seen.sa_handler == SIG_DFL && !seen.sa_flags);
    EXPECT(signal(SIGSEGV, die_of_it) == SIG_DFL);
    handle_with(note, SA_RESETHAND);
    EXPECT(earlier.sa_handler == die_of_it && !(earlier.sa_flags & (SA_SIGINFO | SA_RESETHAND)));
    EXPECT(!sigaction(SIGSEGV, NULL, &seen) && seen.sa_sigaction == note);
    EXPECT(seen.sa_flags & SA_RESETHAND && sigismember(&seen.sa_mask, SIGUSR1));
}

static void recovers_often(void) {
    for (int i = 0; i < 100; i++) {
        handle_with(recover, 0);
        if (!sigsetjmp(recovery, 1)) crashes();
        sigaction(SIGSEGV, &earlier, NULL);
    }
}

static void recovers_and_then_fails(void) { recovers_often(), reads_after_free(); }

static void restores_with_signal(void) {
    volatile char *block = freed_block();
    signal(SIGSEGV, signal(SIGSEGV, SIG_IGN));
    *block;
}

static void restores_with_signal_and_raises(void) {
    control();
    signal(SIGSEGV, signal(SIGSEGV, SIG_IGN));
    raise(SIGSEGV);
}

static void fails_on_a_small_signal_stack(void) {
    size_t size = sysconf(_SC_MINSIGSTKSZ) + 4 * KIB, page = getpagesize();
    char *stack = mmap(NULL, page + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    EXPECT(!mprotect(stack, page, PROT_NONE));
    EXPECT(!sigaltstack(&(stack_t){.ss_sp = stack + page, .ss_size = size}, NULL));
    hooks_a_use_after_free();
}

static char *own_page;
static void unprotect(int number, siginfo_t *info, void *context) {
    EXPECT(!mprotect(own_page, getpagesize(), PROT_READ | PROT_WRITE));
}

static void protects_its_own_block(void) {
    handle_with(unprotect, 0);
    own_page = valloc(getpagesize());
    EXPECT(!mprotect(own_page, getpagesize(), PROT_NONE));
    *(volatile char *)own_page = 1;
    free(own_page);
}

// ---- Scale.

static void counts_samples(void) {
    char json[8 * KIB];
    for (int i = 0; i < 100000; i++) make_block(24);
    guarder_stats_json(json, sizeof json);
    printf("%d", atoi(strchr(strstr(json, "large_blocks"), ':') + 1));
}

static void holds_many_blocks(void) {
    enum { INSTALL_GUARD = 102, NONSENSE = 0x7fff };
    if (madvise(NULL, 0, INSTALL_GUARD) || !madvise(NULL, 0, NONSENSE)) exit(!printf("no guard markers"));
    size_t count = number_argument(0);
    char **blocks = calloc(count, sizeof *blocks);
    for (size_t i = 0; i < count; i++) EXPECT(blocks[i] = (char *)make_block(24));
    EXPECT(mapping_count() < 16000);
    drop_block(blocks[count - 1]);
    *(volatile char *)blocks[count - 1];
}

CASES(CASE(overflows_in_a_loop), CASE(reads_a_freed_large_block), CASE(has_a_handler_from_before),
      CASE(has_a_handler_from_after), CASE(sees_only_its_own_handlers), CASE(strays_harmlessly),
      CASE(control), CASE(frees_twice), CASE(frees_the_middle), CASE(writes_past_the_end),
      CASE(writes_before_the_start), CASE(writes_after_free), CASE(reads_after_free),
      CASE(claims_another_size), CASE(reads_past_the_end), CASE(reads_before_the_start),
      CASE(has_a_frame_pointer), CASE(eight_threads_fail), CASE(fails_with_no_descriptor_left),
      CASE(shows_its_canary), CASE(survives_every_fault), CASE(floods), CASE(hooks_a_double_free),
      CASE(hooks_a_use_after_free), CASE(fails_in_the_hook), CASE(crashes), CASE(raises),
      CASE(ignores_a_raise), CASE(passes_a_crash_on), CASE(handles_a_crash_once),
      CASE(recovers_and_then_fails), CASE(fails_on_a_small_signal_stack),
      CASE(protects_its_own_block), CASE(holds_many_blocks), CASE(counts_samples),
      CASE(reads_an_empty_block), CASE(reads_into_a_bags_guard), CASE(passes_a_heap_fault_on),
      CASE(recovers_often), CASE(restores_with_signal), CASE(fails_on_the_smallest_stack),
      CASE(threads_stray_while_others_work), CASE(underflows_often), CASE(restores_with_signal_and_raises))
