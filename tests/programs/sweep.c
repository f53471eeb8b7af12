// Pointers to freed blocks, in each place that a scan must look. Argument: the blocks' size.
#include <fcntl.h>
#include <guarder.h>
#include <semaphore.h>

#include "seccomp.h"

#define FRAME static __attribute__((noinline))
#define MAP(len, flags) mmap(NULL, len, PROT_READ | PROT_WRITE, (flags) | MAP_ANONYMOUS, -1, 0)

// The test knows the freed block's address only in disguise.
static volatile uintptr_t hidden;
static size_t size;

static size_t figure(const char *name) {
    static char json[32 * KIB], key[64];
    guarder_stats_json(json, sizeof json), snprintf(key, sizeof key, "\"%s\":", name);
    EXPECT(strstr(json, key));
    return strtoull(strstr(json, key) + strlen(key), NULL, 10);
}

// Dead frames hold stale pointers too.
FRAME void scrub_stack(void) {
    char dead[64 * KIB];
    explicit_bzero(dead, sizeof dead);
}

// One call site, so that all blocks have one pool under `sites`.
FRAME char *new_block(void) {
    char *volatile block = malloc(size);
    // A small number written over half of a stale pointer points just past a multiple of 4 GiB.
    while (size >= MIB && ((uintptr_t)block - MIB) >> 32 != ((uintptr_t)block + size + MIB) >> 32) block = malloc(size);
    EXPECT(block);
    return block;
}

// Frees a block, and leaves a pointer to its byte `offset` in `*root` and nowhere else.
FRAME void free_and_point(char *volatile *root, size_t offset) {
    char *block = new_block();
    hidden = ~(uintptr_t)block;
    if (root) *root = block + offset;
    free(block);
    // This takes it off the thread's own list of freed slots.
    malloc_trim(0);
}

static void dangle(char *volatile *root, size_t offset) {
    size = number_argument(0);
    free_and_point(root, offset), scrub_stack();
}

static int overlaps(char *block) { return labs(hidden - ~(uintptr_t)block) < (size ? size : 1); }

FRAME int next_block_overlaps(void) {
    char *block = new_block();
    int answer = overlaps(block);
    free(block);
    return answer;
}

// Allocates and frees until so many more scans have ended.
static int is_reused_within(size_t scans) {
    for (size_t end = figure("sweeps") + scans; figure("sweeps") < end;)
        for (size_t i = 0; i < 8 + MIB / (size + 16); i++)
            if (next_block_overlaps()) return 1;
    return 0;
}

// Frees other blocks until so many more scans have ended.
static void run_scans(size_t scans) {
    for (size_t end = figure("sweeps") + scans; figure("sweeps") < end;)
        for (int i = 0; i < 1500; i++) free(malloc(700));
}

// Lets some rounds pass, and then uses up the free slots. A large block's address is seldom used
// again even when it may be, so there the statistics must tell.
FRAME int comes_back(void) {
    scrub_stack();
    if (size >= MIB) return run_scans(3), figure("held_bytes") < size;
    if (is_reused_within(3)) return 1;
    for (size_t i = 0; i < 4 * MIB / (size + 16); i++) {
        // Most stay, and keep their bags mapped. Some go, since a bag that is nearly full lends nothing.
        if (size < 4 * KIB && i % 4 == 0 ? next_block_overlaps() : overlaps(new_block())) return 1;
    }
    return 0;
}

FRAME void expect_held(void) {
    // What the calls below leave on the stack then lies deep enough for the next scrub to reach.
    char depth[KIB];
    explicit_bzero(depth, sizeof depth);
    EXPECT(!comes_back() && figure("held_back_blocks") >= 1);
}

// Once the pointer is gone, the block must come back: so it was the pointer that held it. A stale
// word in one of the allocator's own frames may hold it for some rounds more. And its bag may be
// nearly all lent to another shard, in which case it lends again only after a trim.
static void expect_released(void) {
    for (int tries = 0; !comes_back(); tries++, malloc_trim(0)) EXPECT(tries < 20);
}

static void expect_held_by(char *volatile *root, size_t offset) {
    dangle(root, offset), expect_held();
    *root = NULL, expect_released();
}

// ---- Roots.

static char *volatile global = (char *)1, *volatile zeroed_global;
static __thread char *volatile thread_local_root;

static void in_data(void) { expect_held_by(&global, 0); }
static void in_bss(void) { expect_held_by(&zeroed_global, 0); }
static void in_tls(void) { expect_held_by(&thread_local_root, 0); }
static void in_a_small_block(void) { expect_held_by(malloc(24), 0); }
static void in_a_large_block(void) { expect_held_by((char **)malloc(9 * MIB) + MIB, 0); }
static void in_a_mapping(void) { expect_held_by((char **)MAP(9 * MIB, MAP_PRIVATE) + MIB, 0); }
static void in_the_break(void) { expect_held_by((char **)((uintptr_t)sbrk(64) + 7 & -8), 0); }
static void to_the_middle(void) { expect_held_by(&global, number_argument(0) / 2); }
static void just_past_the_end(void) { expect_held_by(&global, number_argument(0)); }

static void on_the_stack(void) {
    char *volatile local;
    expect_held_by(&local, 0);
}

static void in_a_mapped_file(void) {
    int file = open(arguments[0], O_RDONLY);
    expect_held_by(mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0), 0);
}

static void in_a_read_only_mapping(void) {
    char **root = MAP(4096, MAP_PRIVATE);
    dangle(root, 0);
    EXPECT(!mprotect(root, 4096, PROT_READ));
    expect_held(), munmap(root, 4096), expect_released();
}

static void in_a_file_page_made_read_only(void) {
    char **root = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_PRIVATE, open(arguments[0], O_RDONLY), 0);
    dangle(root, 0);
    EXPECT(!mprotect(root, 4096, PROT_READ));
    expect_held(), munmap(root, 4096), expect_released();
}

static char *volatile *volatile lent_root;
static sem_t lent;

static void *lend_a_root(void *is_tls) {
    char *volatile local;
    lent_root = is_tls ? &thread_local_root : &local;
    sem_post(&lent);
    for (;;) pause();
}

static void in_another_thread(void *is_tls) {
    sem_init(&lent, 0, 0), start_thread(lend_a_root, is_tls), sem_wait(&lent);
    expect_held_by(lent_root, 0);
}

static void on_another_threads_stack(void) { in_another_thread(NULL); }
static void in_another_threads_tls(void) { in_another_thread(&lent); }

static void in_a_register(void) {
#ifdef __x86_64__
    register uintptr_t kept __asm__("r15");
#else
    register uintptr_t kept __asm__("x28");
#endif
    dangle(NULL, 0);
    kept = ~hidden;
    __asm__ volatile("" : "+r"(kept));
    expect_held();
    __asm__ volatile("" : "+r"(kept));
    kept = 0;
    __asm__ volatile("" : "+r"(kept));
    expect_released();
}

FRAME void outgrow(void) {
    global = new_block(), hidden = ~(uintptr_t)global;
    EXPECT(realloc(global, 64 * size + 1000) != global);
}

static void left_by_realloc(void) {
    size = number_argument(0);
    outgrow(), expect_held();
    global = NULL, expect_released();
}

// The only pointer is in a block that moves at every turn, among enough others for a scan to take many
// calls. Argument: the size of that block.
static void in_a_block_that_keeps_moving(void) {
    size_t sizes[] = {number_argument(0), number_argument(0) / 8};
    for (size_t i = 0; i < 8 * MIB / sizes[0]; i++) memset(malloc(sizes[0]), 1, sizes[0]);
    char **holder = malloc(sizes[1]);
    size = 64 * MIB, free_and_point(holder, 0), scrub_stack();
    for (size_t end = figure("sweeps") + 25, turn = 0; figure("sweeps") < end;) {
        EXPECT(figure("held_bytes") >= size);
        for (int i = 0; i < 2000; i++) holder = realloc(holder, sizes[turn++ % 2]), free(malloc(700));
    }
    *holder = NULL, expect_released();
}

// Freed blocks are erased, so two that pointed at each other do not stay for ever.
FRAME void free_a_cycle(void) {
    char **one = (char **)new_block(), **other = (char **)new_block();
    *one = (char *)other, *other = (char *)one, hidden = ~(uintptr_t)one, global = (char *)one;
    free(one), free(other), malloc_trim(0);
}

static void only_in_freed_blocks(void) {
    size = number_argument(0);
    free_a_cycle(), expect_held();
    global = NULL, expect_released();
}

// ---- What follows from holding.

// Without sweeping, the address is a live block again, or one that the heap has forgotten.
static void frees_again_much_later(void) {
    dangle(&global, 0);
    for (int i = 0; i < 600; i++) free(new_block());
    is_reused_within(6);
    for (size_t i = 0; i < 64 * MIB / (size + 1000); i++) new_block();
    free(global);
}

// Second argument: whether to write.
static void writes_to_a_held_block_and_exits(void) {
    dangle(&global, 0), run_scans(2);
    for (size_t i = 0; i < size * number_argument(1); i++) ((volatile char *)global)[i] = 1;
}

static void a_held_large_block_has_no_pages(void) {
    size_t before = resident_mib();
    static char *volatile blocks[8];
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i] = memset(malloc(40 * MIB), 1, 40 * MIB));
    EXPECT(figure("held_bytes") >= 320 * MIB && resident_mib() < before + 8);
}

static void counts(void) {
    static char *volatile blocks[5000];
    EXPECT(figure("sweeps") == 0 && figure("held_bytes") == 0 && figure("held_back_blocks") == 0);
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = malloc(100);
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    run_scans(3);
    // A few more are held by stale words, and a few fewer have yet to leave the thread's list.
    EXPECT(labs(figure("held_back_blocks") - COUNT(blocks)) < 100 && figure("held_bytes") >= 100 * COUNT(blocks));
    memset((void *)blocks, 0, sizeof blocks), run_scans(3);
    EXPECT(figure("held_back_blocks") < 100);
}

// Argument: the live heap in MiB. Prints how many scans 256 MiB of frees cause.
static void counts_scans(void) {
    memset(malloc(number_argument(0) * MIB), 1, number_argument(0) * MIB);
    for (size_t i = 0; i < 256 * MIB / 2000; i++) free(malloc(2000));
    printf("%zu", figure("sweeps"));
}

// ---- Memory that is hard to scan.

static void *remap_for_ever(void *unused) {
    for (;;) {
        char *pages = memset(MAP(MIB, MAP_PRIVATE), 1, MIB);
        mprotect(pages + MIB / 4, MIB / 4, PROT_NONE), munmap(pages + MIB / 2, MIB / 4), sched_yield();
        munmap(pages, MIB / 2), munmap(pages + MIB - MIB / 4, MIB / 4);
    }
}

static void mappings_come_and_go(void) {
    start_thread(remap_for_ever, NULL);
    dangle(&global, 0);
    EXPECT(!is_reused_within(30));
}

// A scan takes many calls, so holes appear between its listing of a mapping and its reading.
static void a_pointer_lies_beyond_holes(void) {
    size_t page = getpagesize(), len = 16 * MIB;
    char *pages = memset(MAP(len, MAP_PRIVATE), 1, len);
    dangle((char **)(pages + len) - 1, 0);
    for (size_t end = figure("sweeps") + 6, i = 0; figure("sweeps") < end; i++) {
        char *hole = pages + i * 37 % (len / page - 1) * page;
        i % 2 ? mprotect(hole, page, PROT_NONE) : munmap(hole, page);
        for (int j = 0; j < 40; j++) EXPECT(!next_block_overlaps());
        EXPECT(mmap(hole, page, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == hole);
        *hole = 1;
    }
}

static void a_mapped_file_shrinks(void) {
    int file = memfd_create("shrinks", 0);
    EXPECT(!ftruncate(file, MIB));
    memset(mmap(NULL, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE, file, 0), 1, MIB);
    EXPECT(!ftruncate(file, 0));
    in_data();
}

static size_t pages_in_memory(void *start, size_t len) {
    static unsigned char states[64 * KIB];
    size_t count = 0;
    EXPECT(!mincore(start, len, states));
    for (size_t i = 0; i < len / getpagesize(); i++) count += states[i] & 1;
    return count;
}

static void *scan_a_while(void *unused) { return run_scans(4), NULL; }

static void untouched_pages_stay_out(void) {
    size_t len = 64 * MIB;
    char *mapping = MAP(len, MAP_PRIVATE), *block = (char *)((uintptr_t)calloc(1, 2 * len) + 4 * MIB & -MIB);
    // The scanning thread's stack ends where a shared mapping starts, whose pages a read would allocate.
    char *stack = MAP(2 * MIB, MAP_PRIVATE), *shared = stack + MIB;
    EXPECT(mmap(shared, MIB, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == shared);
    pthread_attr_t attributes;
    pthread_t thread;
    pthread_attr_init(&attributes), pthread_attr_setstack(&attributes, stack, MIB);
    EXPECT(!pthread_create(&thread, &attributes, scan_a_while, NULL) && !pthread_join(thread, NULL));
    EXPECT(!pages_in_memory(mapping, len) && !pages_in_memory(block, len) && !pages_in_memory(shared, MIB));
}

// As a daemon is once it has changed its user. It may not open its own page map.
static void stop_being_dumpable(void) {
    EXPECT(getuid() ? !prctl(PR_SET_DUMPABLE, 0) : !setuid(65534));
}

static void close_all_descriptors(void) {
    for (int i = 3; i < 1024; i++) close(i);
}

// Second argument: what the scan has to do without.
static void is_hindered(void) {
    switch (number_argument(1)) {
    case 0: stop_being_dumpable(); break;
    case 1: close_all_descriptors(); break;
    case 2: close_all_descriptors(), stop_being_dumpable(); break;
    case 3: refuse_call(SYS_ioctl, ENOTTY), restart_once(); break;
    case 4: EXPECT(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, 0})); return in_data();
    }
    char *untouched = MAP(64 * MIB, MAP_PRIVATE | MAP_NORESERVE);
    in_a_file_page_made_read_only();
    EXPECT(!pages_in_memory(untouched, 64 * MIB));
}

// Rounds would be rare, and much would be held, if the holes counted as work.
static void a_sparse_reservation_costs_little(void) {
    size_t len = 64 * KIB * MIB;
    pid_t child = fork();
    if (child) return expect_success(child);
    char **root = (char **)((char *)MAP(len, MAP_PRIVATE | MAP_NORESERVE) + len / 2);
    stop_being_dumpable(), dangle(root, 0), expect_held();
    for (int i = 0; i < 40000; i++) free(malloc(1000));
    EXPECT(figure("held_bytes") < 8 * MIB);
}

static void lies_among_many_mappings(void) {
    size_t page = getpagesize();
    char *pages = MAP(20000 * page, MAP_PRIVATE);
    for (int i = 0; i < 20000; i += 2) EXPECT(!mprotect(pages + i * page, page, PROT_NONE));
    expect_held_by((char **)(pages + 12345 * page), 0);
}

// Scans open nothing, so they cannot take the lowest descriptor from under another thread.
static void opens_nothing_after_start_up(void) {
    refuse_call(SYS_openat, EPERM), in_data();
    for (int i = 3; i < 10; i++) EXPECT(fcntl(i, F_GETFD) < 0);
}

// The program puts files of its own at every number, and keeps them.
static void its_descriptors_are_replaced(void) {
    int null = (run_scans(1), open("/dev/null", O_RDONLY));
    for (int i = 600; i < 700; i++) EXPECT(dup2(null, i) == i);
    in_data();
    for (int i = 600; i < 700; i++) EXPECT(fcntl(i, F_GETFD) == 0);
}

static void its_page_map_shows_no_physical_address(void) {
    uint64_t state = 0, maps = 0;
    for (int i = 3; i < 1024; i++) {
        if (pread(i, &state, 8, (uintptr_t)&state / getpagesize() * 8) != 8 || !(state >> 63)) continue;
        EXPECT(state << 9 == 0), maps++;
    }
    EXPECT(maps == 1);
}

static void *outlive_main(void *main_thread) {
    pthread_join((pthread_t)main_thread, NULL);
    in_data(), exit(0);
}

static void the_first_thread_has_exited(void) { start_thread(outlive_main, (void *)pthread_self()), pthread_exit(NULL); }

// ---- When it cannot scan.

static void expect_all_held(void) {
    dangle(NULL, 0);
    for (size_t i = 0; i < 16 * MIB / size; i++) EXPECT(!next_block_overlaps());
    EXPECT(figure("sweeps") == 0 && figure("held_bytes") >= 15 * MIB);
}

static void may_not_read_itself(void) { refuse_call(SYS_process_vm_readv, EPERM), expect_all_held(); }
static void has_no_proc(void) { close_all_descriptors(), refuse_call(SYS_openat, ENOENT), expect_all_held(); }
static void sees_no_mappings(void) { refuse_call(SYS_pread64, 0), expect_all_held(); }

static void runs_out_of_descriptors_for_a_while(void) {
    struct rlimit before;
    close_all_descriptors();
    getrlimit(RLIMIT_NOFILE, &before), setrlimit(RLIMIT_NOFILE, &(struct rlimit){0, before.rlim_max});
    expect_all_held();
    setrlimit(RLIMIT_NOFILE, &before), run_scans(3);
    EXPECT(figure("held_bytes") < 8 * MIB);
}

// ---- Limits and forks.

// The blocks are linked in disguise, so that no link holds the next.
FRAME size_t fill_memory_and_free_it(void) {
    uintptr_t last = ~(uintptr_t)0;
    size_t count = 0;
    for (uintptr_t *block; (block = malloc(size)); count++) *block = last, last = ~(uintptr_t)block;
    for (uintptr_t *block; (block = (uintptr_t *)~last);) last = *block, free(block);
    return count;
}

static void fills_its_limit_again_and_again(void) {
    size = number_argument(0);
    setrlimit(RLIMIT_AS, &(struct rlimit){128 * MIB, 128 * MIB}), restart_once();
    size_t first = fill_memory_and_free_it();
    EXPECT(first * size > 32 * MIB);
    for (int i = 0; i < 2; i++) EXPECT(fill_memory_and_free_it() > first - first / 8);
}

// The freed blocks are too few to start a round.
static void scans_before_malloc_fails(void) {
    setrlimit(RLIMIT_AS, &(struct rlimit){128 * MIB, 128 * MIB}), restart_once();
    size = 20000;
    uintptr_t spare[20];
    for (size_t i = 0; i < COUNT(spare); i++) spare[i] = ~(uintptr_t)new_block();
    while (malloc(size)) continue;
    for (size_t i = 0; i < COUNT(spare); i++) free((void *)~spare[i]);
    scrub_stack();
    EXPECT(figure("sweeps") == 0 && malloc(size) && figure("sweeps") == 1);
}

static void holds_even_at_its_limit(void) {
    setrlimit(RLIMIT_AS, &(struct rlimit){128 * MIB, 128 * MIB}), restart_once();
    dangle(&global, 0);
    for (char *block; (block = malloc(size));) EXPECT(labs(block - global) >= size);
}

static void an_absurd_request_costs_no_scan(void) {
    dangle(&global, 0);
    for (int i = 0; i < 10; i++) EXPECT(!malloc((size_t)1 << 60));
    EXPECT(figure("sweeps") == 0);
}

static void *churn_for_ever(void *unused) {
    for (size_t i = 0;; i++) free(malloc(i % 1000 ? i % 600 : MIB));
}

// The other thread is often in the middle of a round.
static void forks(void) {
    dangle(&global, 0);
    start_thread(churn_for_ever, NULL);
    for (int i = 0; i < 4; i++) {
        pid_t child = fork();
        if (!child) expect_held(), _exit(0);
        expect_success(child);
    }
    expect_held();
}

static void holds_among_threads(void) {
    dangle(&global, 0);
    for (int i = 0; i < 3; i++) start_thread(churn_for_ever, NULL);
    expect_held();
}

// The table keeps a pointer to every block. The second round replaces those, and so reuses them.
static void held_slots_give_up_their_pages(void) {
    size = number_argument(0);
    size_t count = 200 * MIB / size;
    char *volatile *table = calloc(count, sizeof *table);
    for (int round = 0; round < 2; round++) {
        for (size_t i = 0; i < count; i++) table[i] = memset(new_block(), 1, size);
        for (size_t i = 0; i < count; i++) free(table[i]);
        EXPECT(figure("held_bytes") > 190 * MIB && resident_mib() < 60);
    }
}

CASES(CASE(in_data), CASE(in_bss), CASE(in_tls), CASE(in_a_small_block), CASE(in_a_large_block),
      CASE(in_a_mapping), CASE(in_the_break), CASE(to_the_middle), CASE(just_past_the_end), CASE(on_the_stack),
      CASE(in_a_mapped_file), CASE(in_a_read_only_mapping), CASE(on_another_threads_stack),
      CASE(in_another_threads_tls), CASE(in_a_register), CASE(left_by_realloc), CASE(only_in_freed_blocks),
      CASE(frees_again_much_later), CASE(a_held_large_block_has_no_pages), CASE(counts), CASE(counts_scans),
      CASE(mappings_come_and_go), CASE(a_pointer_lies_beyond_holes), CASE(a_mapped_file_shrinks),
      CASE(untouched_pages_stay_out), CASE(is_hindered), CASE(the_first_thread_has_exited),
      CASE(may_not_read_itself), CASE(has_no_proc), CASE(sees_no_mappings), CASE(runs_out_of_descriptors_for_a_while),
      CASE(fills_its_limit_again_and_again), CASE(holds_even_at_its_limit), CASE(an_absurd_request_costs_no_scan),
      CASE(scans_before_malloc_fails), CASE(forks), CASE(holds_among_threads), CASE(held_slots_give_up_their_pages),
      CASE(in_a_file_page_made_read_only), CASE(in_a_block_that_keeps_moving), CASE(writes_to_a_held_block_and_exits),
      CASE(a_sparse_reservation_costs_little), CASE(lies_among_many_mappings), CASE(opens_nothing_after_start_up),
      CASE(its_descriptors_are_replaced), CASE(its_page_map_shows_no_physical_address))
