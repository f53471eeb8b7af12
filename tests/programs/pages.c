// Programs that manage the pages of their own large blocks, and shapes that must not be cliffs.
#include <signal.h>
#include <sys/shm.h>

#include "scenario.h"

#define PAGE ((size_t)getpagesize())
enum { GUARD_INSTALL = 102 };

static const size_t SIZES[] = {200000, 128 * KIB, 384 * KIB, 3 * MIB + 5};

static char *filled(size_t size) {
    char *block = malloc(size);
    EXPECT(block);
    return memset(block, 7, size);
}

static char *aligned(size_t align, size_t size) {
    void *block;
    EXPECT(!posix_memalign(&block, align, size));
    return block;
}

static char *page_after(char *address) { return (char *)(((uintptr_t)address + PAGE - 1) & -PAGE); }

static long page_faults(void) {
    struct rusage usage;
    getrusage(RUSAGE_SELF, &usage);
    return usage.ru_minflt;
}

// The first argument puts the heap in one of the states in which it holds large blocks differently.
static void prepare(void) {
    mallopt(M_MMAP_THRESHOLD, 128 * KIB), mallopt(M_TOP_PAD, 0);
    if (!strcmp(arguments[2], "pinned")) mallopt(M_MMAP_MAX, 0);
    if (!strcmp(arguments[2], "crowded"))
        for (int i = 0; i < 15500; i++) EXPECT(malloc(130000));
}

// Alters the whole of an aligned block, or a part of a plain one, and ends it in each way.
static void alter_and_end(void (*alter)(char *, size_t), void (*verify)(size_t)) {
    prepare();
    size_t sizes = strcmp(arguments[2], "crowded") ? COUNT(SIZES) : 1;
    for (size_t kind = 0; kind < 8 * sizes; kind++) {
        size_t size = SIZES[kind / 8], len = kind % 2 ? (size + PAGE - 1) & -PAGE : PAGE;
        for (int i = 0; i < 4; i++) free(filled(size));
        char *block = kind % 2 ? aligned(PAGE, size) : filled(size);
        alter(kind % 2 ? block : page_after(block + size * 3 / 4), len);
        size_t resized[] = {0, size * 3 / 4 + 100, size + PAGE, 3 * size};
        if (kind / 2 % 4) EXPECT((block = realloc(block, resized[kind / 2 % 4])));
        free(block);
        char *later[4];
        for (size_t i = 0; i < COUNT(later); i++) later[i] = filled(size);
        verify(len);
        for (size_t i = 0; i < COUNT(later); i++) free(later[i]);
    }
}

static char *other_view;

static void map_a_file(char *start, size_t len) {
    int file = memfd_create("data", 0), access = PROT_READ | PROT_WRITE;
    EXPECT(file >= 0 && !ftruncate(file, len));
    EXPECT(mmap(start, len, access, MAP_SHARED | MAP_FIXED, file, 0) == start);
    other_view = memset(mmap(NULL, len, access, MAP_SHARED, file, 0), 'd', len);
    close(file);
}

static void attach_a_segment(char *start, size_t len) {
    int segment = shmget(IPC_PRIVATE, len, 0600);
    EXPECT(segment >= 0 && shmat(segment, start, SHM_REMAP) == start);
    other_view = memset(shmat(segment, NULL, 0), 'd', len);
    shmctl(segment, IPC_RMID, NULL);
}

static void is_unchanged(size_t len) { EXPECT(is_filled(other_view, len, 'd') && !munmap(other_view, len)); }
static void lock(char *start, size_t len) { EXPECT(!mlock(start, len)); }
static void is_unlocked(size_t len) { EXPECT(!status_kib("VmLck:")); }
static void advise(char *start, size_t len) { EXPECT(!madvise(start, len, MADV_SEQUENTIAL)); }
static void protect(char *start, size_t len) { EXPECT(!mprotect(start, len, PROT_NONE)); }
static void discard(char *start, size_t len) { EXPECT(!madvise(start, len, MADV_DONTNEED)); }
static void mark(char *start, size_t len) { madvise(start, len, GUARD_INSTALL); }
static void could_be_filled(size_t len) {}

static void is_not_advised(size_t len) {
    FILE *smaps = fopen("/proc/self/smaps", "r");
    for (char line[512]; fgets(line, sizeof line, smaps);) EXPECT(strncmp(line, "VmFlags:", 8) || !strstr(line, " sr"));
    fclose(smaps);
}

static void a_file_is_left_alone(void) { alter_and_end(map_a_file, is_unchanged); }
static void a_shared_segment_is_left_alone(void) { alter_and_end(attach_a_segment, is_unchanged); }
static void a_lock_ends_with_its_block(void) { alter_and_end(lock, is_unlocked); }
static void advice_ends_with_its_block(void) { alter_and_end(advise, is_not_advised); }
static void protection_ends_with_its_block(void) { alter_and_end(protect, could_be_filled); }
static void markers_end_with_their_block(void) { alter_and_end(mark, could_be_filled); }
static void discarding_is_no_overflow(void) { alter_and_end(discard, could_be_filled); }

static void pages_stay_put_after_mallopt(void) {
    prepare();
    mallopt(M_MMAP_MAX, 0), mallopt(M_TRIM_THRESHOLD, -1);
    for (size_t size = 40000; size < 8 * MIB; size *= 3) {
        for (size_t resized = size / 3; resized < 4 * size; resized *= 3) {
            char *block = filled(size), *page = page_after(block + size / 2);
            free(realloc(block, resized));
            for (int i = 0; i < 20; i++) free(filled(size));
            unsigned char resident;
            EXPECT(!mincore(page, PAGE, &resident) && resident & 1);
        }
    }
}

static void open_on_demand(int number, siginfo_t *fault, void *context) {
    mprotect((void *)((uintptr_t)fault->si_addr & -PAGE), PAGE, PROT_READ | PROT_WRITE);
}

static void a_former_address_is_the_programs(void) {
    char *block = filled(40 * MIB), *wanted = page_after(block + MIB);
    free(block);
    if (number_argument(0)) EXPECT(mmap(wanted, MIB, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == wanted);
    sigaction(SIGSEGV, &(struct sigaction){.sa_sigaction = open_on_demand, .sa_flags = SA_SIGINFO}, NULL);
    memset(wanted, 1, MIB);
}

// The usual bug of rounding a length up for I/O, in a block that has had advice.
static void fill_an_advised_blocks_last_page(void) {
    void *block;
    EXPECT(!posix_memalign(&block, getpagesize(), 200000) && !madvise(block, 200000, MADV_DONTDUMP));
    for (size_t at = 200000; number_argument(0) && at % getpagesize(); at++) ((volatile char *)block)[at] = 'A';
    free(block);
}

// Takes a size, a size to resize to or 0, and how many bytes too many to clear.
static void clear_an_aligned_block(void) {
    size_t size = number_argument(1) ?: number_argument(0);
    volatile char *block = aligned(PAGE, number_argument(0));
    if (number_argument(1)) block = realloc((void *)block, size);
    for (size_t at = 0; at < size + number_argument(2); at++) block[at] = 0;
    free((void *)block);
}

static void resizing_among_many_blocks_copies_little(void) {
    prepare();
    size_t size = 16 * MIB, copied = 0;
    char *block = filled(size);
    for (int step = 0; step < 2 * 3840; step++) {
        char *old = block;
        EXPECT((block = realloc(block, size += step < 3840 ? -4 * KIB : 4 * KIB)));
        if (block != old) copied += size;
    }
    EXPECT(is_filled(block, MIB, 7) && copied < 128 * MIB);
}

static void barely_used_buffers_fault_little(void) {
    unsigned seed = 1;
    long before = 0;
    for (int i = 0; i < 1500; i++) {
        if (i == 1000) before = page_faults();
        size_t least = 128 * KIB << rand_r(&seed) % 6;
        free(memset(malloc(least + rand_r(&seed) % least), 1, 1));
    }
    // They have 500 pages on average.
    EXPECT(page_faults() - before < 500 * 10);
}

// Marks a thousand rounds in steady use with calls of `getppid`.
static void recycle_between_marks(void) {
    for (int i = -300; i < 1000; i++) {
        if (i == 0) getppid();
        free(filled(200000 + i % 3 * 10000));
    }
    getppid();
}

static void sector_aligned_pages_waste_little(void) {
    for (size_t held = 0; held < 32 * MIB; held += 4096) memset(aligned(512, 4096), 1, 4096);
    EXPECT(resident_mib() < 48);
}

static void a_huge_alignment_costs_nothing(void) {
    for (int i = 0; i < 8; i++) {
        char *block = aligned(1UL << 40, 100);
        EXPECT((uintptr_t)memset(block, 1, 100) % (1UL << 40) == 0);
        if (i % 2) free(block);
    }
    EXPECT(resident_mib() < 16);
}

// The blocks take 27 GiB of it.
static void address_space_goes_back(void) {
    static char *blocks[72000];
    unsigned seed = 1;
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT((blocks[i] = malloc(300000)));
    for (size_t left = COUNT(blocks); left; left--) {
        size_t at = rand_r(&seed) % left;
        free(blocks[at]), blocks[at] = blocks[left - 1];
    }
    EXPECT(status_kib("VmSize:") < 256 * KIB);
}

CASES(CASE(a_file_is_left_alone), CASE(a_shared_segment_is_left_alone), CASE(a_lock_ends_with_its_block),
      CASE(advice_ends_with_its_block), CASE(protection_ends_with_its_block), CASE(markers_end_with_their_block),
      CASE(discarding_is_no_overflow), CASE(pages_stay_put_after_mallopt), CASE(a_former_address_is_the_programs),
      CASE(fill_an_advised_blocks_last_page),
      CASE(clear_an_aligned_block), CASE(resizing_among_many_blocks_copies_little),
      CASE(barely_used_buffers_fault_little), CASE(sector_aligned_pages_waste_little),
      CASE(a_huge_alignment_costs_nothing), CASE(address_space_goes_back), CASE(recycle_between_marks))
