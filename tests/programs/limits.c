// Correct programs at the limits of memory, address space and mappings.
#include "scenario.h"

static void limit(int resource, size_t bytes) { EXPECT(!setrlimit(resource, &(struct rlimit){bytes, bytes})); }

static size_t status_mib(const char *field) { return status_kib(field) / KIB; }

// Not `ru_maxrss`, which starts at the parent's.
static size_t peak_mib(void) { return status_mib("VmHWM:"); }

static void **hold(size_t size, size_t most, size_t *held) {
    void **chain = NULL, **block;
    for (*held = 0; *held < most && (block = malloc(size)); *held += size) *block = chain, chain = block;
    return chain;
}

static void **hold_all(size_t size, size_t bytes) {
    size_t held;
    void **chain = hold(size, bytes, &held);
    EXPECT(held >= bytes);
    return chain;
}

static void *release(void *chain) {
    for (void **block = chain; block; block = chain) chain = *block, free(block);
    return NULL;
}

// What one size has given back must serve the next.
static void exhaust_and_recover(void) {
    static const size_t sizes[] = {1000, 3 * MIB, 20000, 200, 60 * MIB, 1000};
    for (size_t i = 0; i < COUNT(sizes); i++) {
        size_t held;
        void **chain = hold(sizes[i], SIZE_MAX, &held);
        EXPECT(errno == ENOMEM);
        release(chain);
        printf("%zu: %zu MiB\n", sizes[i], held / MIB), fflush(stdout);
        EXPECT(held > 100 * MIB);
    }
    churn((void *)3000);
}

static void address_limit_from_the_start(void) {
    limit(RLIMIT_AS, 400 * MIB), restart_once();
    exhaust_and_recover();
}

static void address_limit_set_later(void) {
    churn((void *)3000);
    limit(RLIMIT_AS, 400 * MIB);
    exhaust_and_recover();
}

static void data_limit(void) {
    limit(RLIMIT_DATA, 400 * MIB), restart_once();
    exhaust_and_recover();
}

static void small_program_in_64_mib(void) {
    limit(RLIMIT_AS, 64 * MIB), restart_once();
    for (size_t size = 1; size < 4000; size += 1 + size / 4) hold_all(8 + size, 20 * KIB);
    release(hold_all(MIB, 4 * MIB));
}

static pthread_barrier_t meeting;

static void *first_call_after_the_meeting(void *unused) {
    pthread_barrier_wait(&meeting);
    for (size_t size = 1; size < MIB; size *= 3) free(malloc(size));
    pthread_barrier_wait(&meeting), pthread_barrier_wait(&meeting);
    return churn((void *)1000);
}

static void thread_starts_while_memory_is_out(void) {
    size_t held;
    pthread_barrier_init(&meeting, NULL, 2);
    pthread_t thread = start_thread(first_call_after_the_meeting, NULL);
    limit(RLIMIT_AS, 300 * MIB);
    void **chain = hold(3000, SIZE_MAX, &held);
    while (mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) {}
    pthread_barrier_wait(&meeting), pthread_barrier_wait(&meeting);
    release(chain);
    pthread_barrier_wait(&meeting);
    pthread_join(thread, NULL);
}

// Prints which sizes far above this machine's memory are granted, to be compared with glibc's answers.
static void absurd_sizes(void) {
    size_t memory = sysconf(_SC_PHYS_PAGES) * getpagesize();
    for (size_t size = 16 * memory; size < SIZE_MAX / 8; size *= 8) {
        void *blocks[] = {malloc(size), calloc(1, size), realloc(malloc(MIB), size), memalign(MIB, size)};
        for (size_t i = 0; i < COUNT(blocks); i++) putchar(blocks[i] ? 'y' : 'n'), free(blocks[i]);
        if (blocks[0]) return;  // vm.overcommit_memory is 1
    }
    EXPECT(peak_mib() < 32);
}

static void sparse_calloc_stays_cheap(void) {
    for (size_t size = 256 * MIB; size <= 2048 * MIB; size *= 2) {
        char *block = calloc(1, size);
        EXPECT(block);
        for (size_t at = 0; at < size; at += 4 * MIB) EXPECT(!block[at]++);
        EXPECT((block = realloc(block, size + size / 2)) && block[4 * MIB] == 1);
        free(block);
    }
    EXPECT(peak_mib() < 64);
}

static void small_blocks_spare_mappings(void) {
    hold_all(1000, 1024 * MIB);
    EXPECT(mapping_count() < 33000);
}

static void large_blocks_spare_mappings(void) {
    static void *blocks[70000];
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT((blocks[i] = malloc(300000)));
    EXPECT(mapping_count() < 33000);
    for (size_t i = 0; i < COUNT(blocks); i += 2) free(blocks[i]);
    EXPECT(mapping_count() < 33000);
}

static int uses_only_guard_markers(void) {
    enum { GUARD_INSTALL = 102 };
    return !madvise(NULL, 0, GUARD_INSTALL) && strstr(getenv("GUARDER_OPTIONS"), "guard_markers=on");
}

static void program_takes_nearly_every_mapping(void) {
    static void *pages[65530];
    size_t count = 0;
    churn((void *)1000);
    for (; count < COUNT(pages); count++) {
        pages[count] = mmap(NULL, 1, count % 2 ? PROT_READ : PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
        if (pages[count] == MAP_FAILED) break;
    }
    for (size_t spared = uses_only_guard_markers() ? 1000 : 32000; spared; spared--) munmap(pages[--count], 1);
    release(hold_all(1000, 100 * MIB));
    churn((void *)20000);
}

static void locked_blocks_come_back_zeroed(void) {
    for (size_t size = 5000; size < 4 * MIB; size *= 3) {
        for (int i = 0; i < 40; i++) {
            char *block = calloc(1, size);
            EXPECT(block && is_filled(block, size, 0));
            mlock(memset(block, 9, size), size);
            free(block);
        }
    }
    malloc_trim(0);
    churn((void *)5000);
}

static void everything_locked(void) {
    churn((void *)1000);
    EXPECT(!mlockall(MCL_CURRENT | MCL_FUTURE));
    churn((void *)10000);
    release(hold_all(100, 20 * MIB));
    EXPECT(peak_mib() < 400);
}

// A core dump holds the readable private mappings that lack the "dd" flag.
static void core_dump_stays_small(void) {
    churn((void *)10000);
    FILE *smaps = fopen("/proc/self/smaps", "r");
    size_t kib = 0, dumped = 0;
    for (char line[512]; fgets(line, sizeof line, smaps);)
        if (!sscanf(line, "Size: %zu", &kib) && strstr(line, "VmFlags: rd") && !strstr(line, " dd")) dumped += kib;
    printf("%zu MiB\n", dumped / KIB);
    EXPECT(dumped > 0 && dumped < 512 * KIB);
}

static void memory_goes_back_from_any_thread(void) {
    release(hold_all(400, 200 * MIB));
    EXPECT(resident_mib() < 50);
    void **chain = hold_all(400, 200 * MIB);
    EXPECT(malloc(400));
    run_thread(release, chain);
    EXPECT(resident_mib() < 50);
}

static void drifting_sizes_reuse_memory(void) {
    for (size_t size = 64; size < 2 * MIB; size += size / 2) {
        void **chain = hold_all(size, 30 * MIB);
        for (void **block = chain; block; block = *block) memset(block + 1, 1, size - sizeof *block);
        release(chain);
    }
    EXPECT(peak_mib() < 130);
}

static void **in_transit;

static void *consume(void *unused) {
    while (pthread_barrier_wait(&meeting), in_transit) release(in_transit), pthread_barrier_wait(&meeting);
    return unused;
}

static void producer_and_consumer_stay_level(void) {
    pthread_barrier_init(&meeting, NULL, 2);
    start_thread(consume, NULL);
    for (int round = 0; round < 300; round++) {
        in_transit = hold_all(500, MIB);
        pthread_barrier_wait(&meeting), pthread_barrier_wait(&meeting);
    }
    EXPECT(peak_mib() < 32);
}

static void *allocate_a_little_and_wait(void *unused) {
    for (size_t size = 16; size < 5000; size *= 2) free(memset(malloc(size), 1, size));
    pthread_barrier_wait(&meeting), pause();
    return unused;
}

static void quiet_threads_stay_cheap(void) {
    pthread_barrier_init(&meeting, NULL, 501);
    for (int i = 0; i < 500; i++) start_thread(allocate_a_little_and_wait, NULL);
    pthread_barrier_wait(&meeting);
    EXPECT(resident_mib() < 50);
}

static size_t page_faults(void) {
    struct rusage usage;
    EXPECT(!getrusage(RUSAGE_SELF, &usage));
    return usage.ru_minflt;
}

// Prints a figure, for whoever has to learn why it is out of bounds.
static size_t shown(size_t figure) { return dprintf(1, "%zu\n", figure), figure; }

static void untouched_blocks_stay_out_of_memory(void) {
    static const size_t sizes[] = {100000, 250000, 300000, 3 * MIB};
    static void *blocks[1000];
    for (size_t round = 0; round < 2 * COUNT(sizes); round++) {
        for (size_t i = 0; i < COUNT(blocks); i++) EXPECT((blocks[i] = malloc(sizes[round / 2])));
        for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    }
    EXPECT(shown(peak_mib()) < 32);
}

static size_t fill_and_release(size_t size) {
    size_t held;
    release(hold(size, SIZE_MAX, &held));
    return held / MIB;
}

// Each size gets nearly as much as it does in a child that has used no other.
static void each_phase_gets_the_whole_limit(void) {
    static const size_t sizes[] = {1000, MIB, 200, 20000, 300000, 3000};
    size_t *alone = mmap(NULL, sizeof sizes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    limit(RLIMIT_AS, 200 * MIB), restart_once();
    for (size_t i = 0; i < COUNT(sizes); i++) {
        pid_t child = fork();
        if (!child) alone[i] = fill_and_release(sizes[i]), _exit(0);
        expect_success(child);
    }
    for (size_t i = 0; i < COUNT(sizes); i++)
        EXPECT(shown(alone[i]) > 90 && shown(fill_and_release(sizes[i])) > alone[i] * 4 / 5);
}

// Grows a block to `most` or until that is refused. Copying it at each step would fault it in anew.
static size_t grow_without_copying(size_t most) {
    size_t size = 0, step = 64 * KIB, before = page_faults();
    char *block = NULL;
    for (char *grown; size < most && (grown = realloc(block, size + step)); size += step)
        memset((block = grown) + size, 1, step);
    EXPECT(is_filled(block, size, 1) && shown(page_faults() - before) < 3 * size / getpagesize());
    free(block);
    return size;
}

static void growth_is_linear(void) { EXPECT(grow_without_copying(32 * MIB) == 32 * MIB); }

static void growth_is_linear_after_a_refusal(void) {
    limit(RLIMIT_AS, 200 * MIB), restart_once();
    for (int round = 0; round < 3; round++) EXPECT(shown(grow_without_copying(SIZE_MAX) / MIB) > 80);
}

static void page_tables_go_back_as_sizes_drift(void) {
    for (size_t size = 20000; size < 64 * MIB; size += size / 8) release(hold_all(size, 300 * size));
    EXPECT(shown(status_mib("VmPTE:")) < 8);
}

static void huge_blocks_outnumber_mappings(void) {
    for (int i = 0; i < 34000; i++) EXPECT(malloc(32 * MIB));
    EXPECT(shown(mapping_count()) < 33000);
}

// Strict overcommit charges these mappings, and a core file holds them.
static void one_block_of_each_size_maps_little(void) {
    for (size_t size = 16; size < MIB; size += size / 8) free(memset(malloc(size), 1, size));
    EXPECT(shown(status_mib("VmData:")) < 50);
}

// Bags and their records compete for the last of a limit. If bags won, some would stay unusable, and
// a higher limit could hold less than a lower one. The steps are shorter than a chunk of records.
static void a_higher_limit_never_holds_less(void) {
    size_t *held = mmap(NULL, sizeof *held, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    size_t first = (status_mib("VmSize:") + 10) * MIB, most = 0;
    for (size_t bytes = first; bytes < first + 8 * MIB; bytes += 128 * KIB) {
        pid_t child = fork();
        if (!child) limit(RLIMIT_AS, bytes), hold(8, SIZE_MAX, held), _exit(0);
        int status;
        EXPECT(waitpid(child, &status, 0) == child && status == 0);
        // Guards and unused slots are random, and take their share too.
        EXPECT(shown(*held) > most / 8 * 7);
        most = *held > most ? *held : most;
    }
    EXPECT(most > 4 * MIB);
}

static void *work_with_every_size(void *unused) {
    for (size_t size = 16; size < 100000; size += size / 2) {
        void **chain = hold_all(size, 256 * KIB);
        for (void **block = chain; block; block = *block) memset(block + 1, 1, size - sizeof *block);
        release(chain);
    }
    return unused;
}

static pthread_mutex_t turn = PTHREAD_MUTEX_INITIALIZER;

static void *take_a_turn(void *unused) {
    pthread_mutex_lock(&turn), work_with_every_size(NULL), pthread_mutex_unlock(&turn);
    pthread_barrier_wait(&meeting), pthread_barrier_wait(&meeting);
    return unused;
}

// All the threads are alive at once, and each has been busy. Beside its stack, one may hold little.
static void threads_that_take_turns_share_memory(void) {
    static pthread_t threads[100];
    work_with_every_size(NULL), work_with_every_size(NULL);
    size_t alone = shown(resident_mib());
    pthread_barrier_init(&meeting, NULL, COUNT(threads) + 1);
    for (size_t i = 0; i < COUNT(threads); i++) threads[i] = start_thread(take_a_turn, NULL);
    pthread_barrier_wait(&meeting);
    EXPECT(shown(resident_mib()) < alone + COUNT(threads) / 4);
    pthread_barrier_wait(&meeting);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

static void *hold_until_the_meeting(void *unused) {
    void **chain = hold_all(400, 2 * MIB);
    pthread_barrier_wait(&meeting), pthread_barrier_wait(&meeting);
    return release(chain);
}

static void memory_goes_back_when_threads_exit(void) {
    static pthread_t threads[100];
    pthread_barrier_init(&meeting, NULL, COUNT(threads) + 1);
    for (size_t i = 0; i < COUNT(threads); i++) threads[i] = start_thread(hold_until_the_meeting, NULL);
    pthread_barrier_wait(&meeting);
    EXPECT(resident_mib() > 200);
    pthread_barrier_wait(&meeting);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
    EXPECT(shown(resident_mib()) < 50);
    size_t before = resident_mib();
    for (int i = 0; i < 1000; i++) run_thread(release, hold_all(400, 64 * KIB));
    EXPECT(shown(resident_mib()) <= before + 2);
}

CASES(CASE(address_limit_from_the_start), CASE(address_limit_set_later), CASE(data_limit),
      CASE(small_program_in_64_mib), CASE(thread_starts_while_memory_is_out), CASE(absurd_sizes),
      CASE(sparse_calloc_stays_cheap), CASE(small_blocks_spare_mappings), CASE(large_blocks_spare_mappings),
      CASE(program_takes_nearly_every_mapping), CASE(locked_blocks_come_back_zeroed), CASE(everything_locked),
      CASE(core_dump_stays_small), CASE(memory_goes_back_from_any_thread), CASE(drifting_sizes_reuse_memory),
      CASE(producer_and_consumer_stay_level), CASE(quiet_threads_stay_cheap),
      CASE(untouched_blocks_stay_out_of_memory), CASE(each_phase_gets_the_whole_limit), CASE(growth_is_linear),
      CASE(growth_is_linear_after_a_refusal), CASE(page_tables_go_back_as_sizes_drift),
      CASE(huge_blocks_outnumber_mappings), CASE(one_block_of_each_size_maps_little),
      CASE(a_higher_limit_never_holds_less), CASE(threads_that_take_turns_share_memory), CASE(memory_goes_back_when_threads_exit))
