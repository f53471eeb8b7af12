// Things that real programs do and glibc's allocator bears.
#include <ucontext.h>

#include "scenario.h"

#define AT_MOST(value, most) \
    ({ long seen = (value); if (seen > (long)(most)) printf("%ld\n", seen), fflush(stdout); EXPECT((#value, seen <= (long)(most))); })

static char *filled(size_t size) {
    char *block = malloc(size);
    EXPECT(block);
    return memset(block, 0xAB, size);
}

static char *first_whole_page(char *block) { return (char *)(((uintptr_t)block + getpagesize() - 1) & -(uintptr_t)getpagesize()); }
static size_t whole_pages(char *block, size_t size) { return (block + size - first_whole_page(block)) & -(size_t)getpagesize(); }

static long page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt + usage.ru_majflt;
}

static void become_an_ordinary_user(void) {
    EXPECT(!setrlimit(RLIMIT_MEMLOCK, &(struct rlimit){8 * MIB, 8 * MIB}));
    EXPECT(geteuid() || !setuid(65534));
}

static void lock_everything(void) {
    EXPECT(!mlockall(MCL_CURRENT | MCL_FUTURE));
}

static void call_in_every_way(void) {
    static char *held[64];
    for (unsigned i = 0, seed = 1; i < 30000; i++) {
        seed = seed * 1103515245 + 12345;
        char **block = &held[seed >> 26];
        size_t size = 1 + (seed >> 4) % (i % 256 ? i % 16 ? 600 : 70000 : 2 * MIB);
        if (i % 3 == 0) *block = realloc(*block, size);
        else free(*block), *block = i % 5 == 1 ? calloc(1, size) : i % 5 == 2 ? memalign(64 << i % 8, size) : malloc(size);
    }
}

// Link with `-z now`: the loader's lazy binding takes more stack than any allocator.
static void *measure_the_stack(void *unused) {
    static char stack[64 * KIB];
    static ucontext_t outer, inner;
    memset(stack, 0x5A, sizeof stack);
    getcontext(&inner);
    inner.uc_stack = (stack_t){.ss_sp = stack, .ss_size = sizeof stack}, inner.uc_link = &outer;
    makecontext(&inner, call_in_every_way, 0);
    swapcontext(&outer, &inner);
    size_t untouched = 0;
    while (stack[untouched] == 0x5A) untouched++;
    AT_MOST(sizeof stack - untouched, (arguments[2] ? number_argument(0) : 2) * KIB);
    return unused;
}

static void a_coroutine_needs_little_stack(void) { free(malloc(1)), measure_the_stack(NULL); }
static void a_threads_first_call_needs_little_stack(void) { free(malloc(1)), run_thread(measure_the_stack, NULL); }

static void mlockall_locks_every_live_block(void) {
    static char *held[400];
    for (size_t i = 0; i < COUNT(held); i++) EXPECT((held[i] = malloc(50000)));
    lock_everything();
    long before = page_faults();
    for (size_t i = 0; i < COUNT(held); i++) memset(held[i], 1, 50000);
    AT_MOST(page_faults() - before, 10);
}

static void mlockall_fits_the_usual_limit(void) {
    become_an_ordinary_user();
    for (size_t size = 16; size <= 64 * KIB; size *= 2) filled(size);
    EXPECT(!mlockall(MCL_CURRENT | MCL_FUTURE));
    for (int i = 0; i < 20000; i++) free(filled(16 + i % 500 * (i % 16 ? 1 : 64)));
}

static void use_every_size(void) {
    for (size_t size = 16; size <= 40 * MIB; size += size / 2)
        for (int i = 0; i < (size < MIB ? 100 : 3); i++) free(filled(size));
}

// Lock, forbid giving memory back, and warm up by doing the work a few times.
static void the_real_time_recipe_takes_no_page_fault(void) {
    lock_everything();
    EXPECT(mallopt(M_TRIM_THRESHOLD, -1) == 1 && mallopt(M_MMAP_MAX, 0) == 1);
    free(filled(64 * MIB));
    for (int round = 0; round < 3; round++) use_every_size();
    long before = page_faults();
    for (int round = 0; round < 3; round++) use_every_size();
    AT_MOST(page_faults() - before, 0);
}

static long locked_kib(void) {
    long kib = -1;
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; fgets(line, sizeof line, status);) sscanf(line, "VmLck: %ld", &kib);
    fclose(status);
    EXPECT(kib >= 0);
    return kib;
}

static void locked_blocks_use_up_no_limit_once_freed(void) {
    become_an_ordinary_user();
    for (int i = 0; i < 40; i++) {
        char *block = filled(MIB);
        EXPECT(!mlock(block, MIB));
        if (i % 2) EXPECT((block = realloc(block, 2 * MIB)) && is_filled(block, MIB, 0xAB));
        free(block);
    }
    EXPECT(!munlockall());
    AT_MOST(locked_kib(), 0);
}

// A coroutine library makes a guard page inside a stack, and frees the stack without undoing it.
static void a_block_is_freed_with_a_protected_page_inside(void) {
    static const size_t sizes[] = {128 * KIB, 200000, 300000, 3 * MIB};
    // glibc would otherwise raise its threshold at the first of these frees.
    mallopt(M_MMAP_THRESHOLD, 128 * KIB), mallopt(M_TOP_PAD, 0);
    for (size_t i = 0; i < COUNT(sizes); i++) {
        char *stack = filled(sizes[i]);
        EXPECT(!mprotect(first_whole_page(stack) + getpagesize(), getpagesize(), PROT_NONE));
        free(stack);
        for (size_t done = 0; done < 200 * MIB; done += sizes[i]) free(filled(sizes[i]));
    }
}

static void advice_ends_with_its_block(void) {
    static const int advice[] = {MADV_WIPEONFORK, MADV_DONTFORK};
    static const size_t sizes[] = {MIB, 40 * MIB};
    mallopt(M_MMAP_THRESHOLD, 128 * KIB);
    for (size_t kind = 0; kind < COUNT(advice) * COUNT(sizes); kind++) {
        size_t size = sizes[kind / COUNT(advice)];
        for (int i = 0; i < 10; i++) {
            char *secret = filled(size), *start = secret - (uintptr_t)secret % getpagesize();
            // Half of them as a whole, which leaves the mapping in one piece.
            if (i < 5) EXPECT(!madvise(first_whole_page(secret), whole_pages(secret, size), advice[kind % COUNT(advice)]));
            else EXPECT(!madvise(start, secret + size - start, advice[kind % COUNT(advice)]));
            free(secret);
            char *plain = filled(size);
            pid_t child = fork();
            if (!child) _exit(!is_filled(plain, size, 0xAB));
            expect_success(child);
            free(plain);
        }
    }
}

// Under `vm.overcommit_memory=2` the machine's limit comes before the one that is set here.
static void blocks_are_freed_while_the_kernel_grants_nothing(void) {
    static char *held[600];
    static struct { void *start; size_t size; } hoard[4096];
    size_t hoarded = 0;
    EXPECT(!setrlimit(RLIMIT_DATA, &(struct rlimit){4096 * MIB, 4096 * MIB}));
    for (size_t i = 0; i < COUNT(held); i++) held[i] = filled(100 << i % 15);
    for (size_t i = 0; i < COUNT(held); i++) {
        for (size_t size = 64 * MIB; size >= 4 * KIB && hoarded < COUNT(hoard);) {
            void *start = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
            if (start == MAP_FAILED) size /= 4;
            else hoard[hoarded].start = start, hoard[hoarded++].size = size;
        }
        size_t size = 100 << i % 15;
        if (i % 4 == 0) held[i] = realloc(held[i], 2 * size) ?: held[i];
        EXPECT(is_filled(held[i], size, 0xAB));
        free(held[i]);
        char *again = malloc(size);
        EXPECT(again || errno == ENOMEM);
        if (again) free(memset(again, 1, size));
    }
    EXPECT(hoarded < COUNT(hoard));
    while (hoarded--) munmap(hoard[hoarded].start, hoard[hoarded].size);
    churn((void *)3000);
}

static void a_partly_locked_block_is_freed(void) {
    for (int i = 0; i < 50; i++) {
        char *block = filled(20000);
        EXPECT(!mlock(block + 10000, 100));
        free(block);
    }
}

// The kernel rounds the length up, over the end of the block.
static void an_aligned_block_is_discarded_whole(void) {
    void *block;
    EXPECT(!posix_memalign(&block, getpagesize(), 300000));
    EXPECT(!madvise(memset(block, 1, 300000), 300000, MADV_DONTNEED));
    free(block);
    EXPECT(!posix_memalign(&block, getpagesize(), 300000));
    EXPECT(!madvise(memset(block, 1, 300000), 300000, MADV_DONTNEED));
    free(memset(block, 2, 300000));
}

static void a_block_is_protected_whole_for_a_while(void) {
    char *block = filled(200000), *start = block - (uintptr_t)block % getpagesize();
    EXPECT(!mprotect(start, block + 200000 - start, PROT_NONE));
    for (int i = 0; i < 1000000; i++) free(filled(16));
    EXPECT(!mprotect(start, block + 200000 - start, PROT_READ | PROT_WRITE));
    free(block);
}

static void a_child_works_beside_blocks_kept_from_it(void) {
    static const int advice[] = {MADV_WIPEONFORK, MADV_DONTFORK};
    mallopt(M_MMAP_THRESHOLD, 128 * KIB);
    for (size_t kind = 0; kind < COUNT(advice); kind++) {
        char *secret = filled(MIB), *start = secret - (uintptr_t)secret % getpagesize();
        EXPECT(!madvise(start, secret + MIB - start, advice[kind]));
    }
    pid_t child = fork();
    for (int i = 0; !child && i < 1000000; i++) free(filled(16));
    if (!child) _exit(0);
    expect_success(child);
}

CASES(CASE(a_partly_locked_block_is_freed), CASE(an_aligned_block_is_discarded_whole),
      CASE(a_child_works_beside_blocks_kept_from_it), CASE(a_block_is_protected_whole_for_a_while),
      CASE(a_coroutine_needs_little_stack), CASE(a_threads_first_call_needs_little_stack),
      CASE(mlockall_locks_every_live_block), CASE(mlockall_fits_the_usual_limit),
      CASE(the_real_time_recipe_takes_no_page_fault), CASE(locked_blocks_use_up_no_limit_once_freed),
      CASE(a_block_is_freed_with_a_protected_page_inside), CASE(advice_ends_with_its_block),
      CASE(blocks_are_freed_while_the_kernel_grants_nothing))
