// Blocks that are lost, and blocks that only seem to be.
#include <dlfcn.h>
#include <semaphore.h>
#include <signal.h>
#include <ucontext.h>

#include "scenario.h"

#define FRAME __attribute__((noinline))
#define MAP(flags) mmap(NULL, MIB, PROT_READ | PROT_WRITE, (flags) | MAP_ANONYMOUS, -1, 0)

static void *volatile roots[16];
static __thread void *volatile thread_local_root;
static sem_t ready;

// A block whose first word is `next`.
FRAME void **node(size_t size, void *next) {
    void **block = calloc(1, size);
    *block = next;
    return block;
}

// Runs `make` below the frames of `exit`, where what it leaves on the stack is no root.
FRAME static void deep_down(void (*make)(void)) {
    volatile char depth[4 * KIB] = {0};
    make(), depth[0];
}

static void *run_deep_down(void *make) { return deep_down(make), NULL; }

// ---- Lost.

FRAME void lose_three(void) { node(24, NULL), node(24, NULL), node(24, NULL); }
FRAME void lose_a_list(void) { node(100, node(40, node(40, NULL))); }
static void lose_some(void) { lose_three(), lose_a_list(); }
static void some(void) { deep_down(lose_some), puts("done"); }

static void lose_each_size(void) {
    for (size_t size = 0; size < 20 * MIB; size = 3 * size + 1) EXPECT(malloc(size) && calloc(size, 2));
    EXPECT(aligned_alloc(4096, 8192) && realloc(malloc(10), 70000));
    node(5 * MIB, NULL)[4 * MIB / 8] = node(20000, node(8, NULL));
}

static void **cycle(size_t size) {
    void **last = node(size, NULL);
    return *last = node(size, node(size, last));
}

static void lose_cycles(void) {
    void **itself = node(32, NULL);
    *itself = itself;
    for (int i = 0; i < 20; i++) cycle(48);
}

// A block that points into a cycle is the only direct leak, wherever the cycle lies.
static void lose_cycles_with_heads(void) {
    for (int i = 0; i < 50; i++) {
        void **head = node(64, NULL);
        *head = cycle(64);
    }
}

static void lose_by_freeing(void) {
    free(node(64, node(56, NULL))), free(node(40000, node(56, NULL))), free(node(MIB, node(56, NULL)));
    void **shrinking = node(MIB, NULL);
    shrinking[MIB / 8 - 1] = node(72, NULL);
    roots[0] = realloc(shrinking, MIB / 2);
}

static void lose_with_interior_pointers(void) { node(16, node(80, NULL) + 5); }
static void lose_many_sizes(void) { for (size_t size = 1; size <= 130; size++) EXPECT(malloc(size)); }

static void lose_a_long_list(void) {
    void *head = NULL;
    for (int i = 0; i < 20000; i++) head = node(16, head), roots[0] = node(16, roots[0]);
}

static void each_size(void) { deep_down(lose_each_size); }
static void cycles(void) { deep_down(lose_cycles); }
static void cycles_with_heads(void) { deep_down(lose_cycles_with_heads); }
static void by_freeing(void) { deep_down(lose_by_freeing); }
static void with_interior_pointers(void) { deep_down(lose_with_interior_pointers); }
static void many_sizes(void) { deep_down(lose_many_sizes); }
static void a_long_list(void) { deep_down(lose_a_long_list); }
static void in_a_thread_that_has_ended(void) { run_thread(run_deep_down, lose_some); }
static void and_closes_stderr(void) { deep_down(lose_some), fclose(stderr); }

// ---- Kept.

static void keep_everywhere(void) {
    pthread_key_t key;
    roots[0] = node(8, node(20000, node(MIB, node(8, NULL))));
    roots[1] = (char *)node(100, node(8, NULL)) + 99;
    roots[2] = (char *)node(MIB, node(8, NULL)) + MIB / 2;
    roots[3] = malloc(0);
    roots[4] = cycle(24);
    thread_local_root = node(8, NULL);
    pthread_key_create(&key, NULL), pthread_setspecific(key, node(8, NULL));
    ((void **)MAP(MAP_PRIVATE))[MIB / 16] = node(8, NULL);
    EXPECT(!putenv(strdup("KEPT=1")) && fopen("/dev/null", "r") && dlopen("libresolv.so.2", RTLD_NOW));
}

static void everywhere(void) { deep_down(keep_everywhere); }

static void share(void) { ((void **)MAP(MAP_SHARED))[MIB / 16] = node(8, NULL); }
static void in_shared_memory(void) { deep_down(share); }

static void protect(void) {
    roots[0] = aligned_alloc(4096, 4096), roots[1] = aligned_alloc(4096, 4096);
    *(void **)roots[0] = node(8, NULL);
    EXPECT(!mprotect(roots[0], 4096, PROT_READ) && !mprotect(roots[1], 4096, PROT_NONE));
}

static void though_protected(void) { deep_down(protect); }

static void keep_ends(void) {
    for (size_t i = 0, size = 8; size < 20 * MIB; size *= 5) roots[i++] = (char *)malloc(size) + size;
}

static void by_their_ends(void) { deep_down(keep_ends); }

static void by_the_caller_of_exit(void) {
    void *volatile local = node(8, NULL);
    exit(!local);
}

// Freed only by a destructor, and until then known only in disguise.
static volatile uintptr_t disguised;
static void disguise(void) { disguised = ~(uintptr_t)node(8, NULL); }
static void until_a_destructor(void) { deep_down(disguise); }
__attribute__((destructor)) static void destructor(void) { if (disguised) free((void *)~disguised); }

static void *hold_and_sleep(void *unused) {
    void *volatile local = node(8, NULL);
    sigset_t all;
    thread_local_root = node(8, NULL);
    sigfillset(&all), pthread_sigmask(SIG_BLOCK, &all, NULL);
    sem_post(&ready), sleep(1000);
    _exit(3);
}

static void *hold_in_a_register(void *unused) {
    volatile uintptr_t hidden = ~(uintptr_t)node(8, NULL);
    char dead[64 * KIB];
    explicit_bzero(dead, sizeof dead);
    uintptr_t kept = ~hidden;
    __asm__ volatile("" : "+r"(kept));
    for (sem_post(&ready);;) __asm__ volatile("" : "+r"(kept));
}

static void by_other_threads(void) {
    start_thread(hold_and_sleep, NULL), start_thread(hold_in_a_register, NULL);
    sem_wait(&ready), sem_wait(&ready);
}

// Moves its only pointers about, and is mostly inside the allocator.
static void *juggle(void *size) {
    void **volatile holder = node(8, node(8, NULL));
    for (size_t turn = 0;; turn++) {
        if (turn == 100) sem_post(&ready);
        void *inner = *holder;
        free(holder), holder = node((size_t)size, inner);
        holder = realloc(holder, 8 + turn % 3 * (size_t)size);
    }
}

static void *start_threads(void *unused) {
    for (sem_post(&ready);;) run_thread(churn, (void *)3);
}

static void by_busy_threads(void) {
    size_t sizes[] = {24, 500, 20000, MIB};
    for (size_t i = 0; i < COUNT(sizes); i++) start_thread(juggle, (void *)sizes[i]), sem_wait(&ready);
    start_thread(start_threads, NULL), sem_wait(&ready);
}

static void *outlive(void *first) { return pthread_join((pthread_t)first, NULL), everywhere(), exit(0), NULL; }
static void after_the_first_thread(void) { start_thread(outlive, (void *)pthread_self()), pthread_exit(NULL); }

static void on_a_stack_from_malloc(void) {
    static ucontext_t context;
    getcontext(&context);
    context.uc_stack = (stack_t){.ss_sp = malloc(64 * KIB), .ss_size = 64 * KIB};
    makecontext(&context, by_the_caller_of_exit, 0), setcontext(&context);
}

static void in_a_child(void) {
    everywhere();
    pid_t child = fork();
    if (child) expect_success(child);
}

CASES(CASE(some), CASE(each_size), CASE(cycles), CASE(cycles_with_heads), CASE(by_freeing),
      CASE(with_interior_pointers), CASE(many_sizes), CASE(a_long_list), CASE(in_a_thread_that_has_ended),
      CASE(and_closes_stderr), CASE(everywhere), CASE(by_their_ends), CASE(by_the_caller_of_exit),
      CASE(until_a_destructor), CASE(by_other_threads), CASE(by_busy_threads), CASE(after_the_first_thread),
      CASE(on_a_stack_from_malloc), CASE(in_a_child), CASE(though_protected), CASE(in_shared_memory))
