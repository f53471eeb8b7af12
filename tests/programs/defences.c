// One heap bug to a case: CASE SIZE GUILTY [COUNT]. With GUILTY 0 a case does the same, minus the bug.
#include <dlfcn.h>
#include <sys/syscall.h>

#include "scenario.h"

#define SIZE number_argument(0)
#define GUILTY number_argument(1)
#define MANY number_argument(2)
#define PAGE ((uintptr_t)getpagesize())

// One call site, so that separating sites separates nothing here.
__attribute__((noinline)) static char *take(size_t size) {
    char *block = malloc(size);
    EXPECT(block);
    return block;
}

// A large block that starts a page has a guard before it, and no byte to check.
static char *victim(void) {
    char *block = take(SIZE);
    while (SIZE >= 124 * KIB && (uintptr_t)block % PAGE == 0) block = take(SIZE);
    return memset(block, 'v', SIZE);
}

// Prints the address that the report must name.
static void *blamed(void *address) {
    char text[32];
    write(1, text, snprintf(text, sizeof text, "%p", address));
    return address;
}

static void flip(char *byte) {
    if (GUILTY) *(volatile char *)blamed(byte) ^= 1;
}

// A `memset` that is not checked, so that the bug is left for other defences to find.
static void fill(volatile char *bytes, char value, size_t size) {
    while (size--) *bytes++ = value;
}

static int is_readable(const void *address) {
    static int ends[2];
    char byte;
    EXPECT(ends[1] || !pipe(ends));
    return syscall(SYS_write, ends[1], address, 1) == 1 && read(ends[0], &byte, 1) == 1;
}

static int by_address(const void *a, const void *b) {
    return (*(char **)a > *(char **)b) - (*(char **)a < *(char **)b);
}

static char **sorted_blocks(size_t count) {
    char **blocks = calloc(count, sizeof *blocks);
    for (size_t i = 0; i < count; i++) blocks[i] = take(SIZE);
    qsort(blocks, count, sizeof *blocks, by_address);
    return blocks;
}

// Freeing what is not a block.

static void *free_there(void *block) { return free(block), NULL; }

static void double_free(void) {
    char *block = victim();
    if (GUILTY) free(blamed(block));
    free(block);
}

static void double_free_after_others(void) {
    char *block = victim(), **others = sorted_blocks(20);
    if (GUILTY) free(blamed(block));
    for (int i = 0; i < 20; i++) free(others[i]);
    free(block);
}

static void double_free_from_a_thread(void) {
    char *block = victim();
    if (GUILTY) free(blamed(block));
    run_thread(free_there, block);
}

static void realloc_after_free(void) {
    char *block = victim();
    if (GUILTY) free(blamed(block));
    EXPECT(realloc(block, SIZE + 1));
}

static void free_after_realloc(void) {
    char *block = victim(), *moved = realloc(block, 40 * MIB);
    free(GUILTY ? blamed(block) : moved);
}

static void free_inside(void) { free(blamed(victim() + GUILTY)); }
static void free_aligned_inside(void) { free(blamed(victim() + GUILTY * (SIZE > 16 ? 16 : 8))); }
static void realloc_inside(void) { EXPECT(realloc(blamed(victim() + GUILTY), SIZE + 1)); }

static void free_foreign(void) {
    static _Alignas(16) char in_data[16];
    _Alignas(16) char on_stack[16];
    char *mapped = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *block = victim();
    void *foreign[] = {in_data, on_stack, mapped, (void *)16, (void *)-16, (void *)((uintptr_t)block | 1UL << 60)};
    free(GUILTY ? blamed(foreign[MANY]) : block);
}

// Writing just outside a block.

static void overflow(void) {
    char *block = victim();
    flip(block + SIZE);
    free(block);
}

static void overflow_by_nul(void) {
    char *block = victim();
    *(char *)blamed(block + SIZE - 1 + GUILTY) = 0;
    free(block);
}

static void overflow_then_realloc(void) {
    char *block = victim();
    flip(block + SIZE);
    EXPECT(realloc(block, SIZE + 1));
}

static void overflow_after_shrinking(void) {
    char *block = realloc(take(SIZE + 3), SIZE);
    flip(block + SIZE);
    free(block);
}

static void overflow_after_growing(void) {
    char *block = realloc(take(SIZE - 1), SIZE);
    flip(block + SIZE);
    free(block);
}

static void overflow_when_aligned(void) {
    char *block = memalign(MANY, SIZE);
    flip(block + SIZE);
    free(block);
}

static void underflow(void) {
    char *block = victim();
    flip(block - 1);
    free(block);
}

static void underflow_then_realloc(void) {
    char *block = victim();
    flip(block - 1);
    EXPECT(realloc(block, SIZE + 1));
}

// Writes that skip the canary, or the byte before the block. COUNT is how many bytes they skip.
static void overflow_with_a_gap(void) {
    char *block = victim();
    flip(block + SIZE + MANY);
    free(block);
}

static void underflow_with_a_gap(void) {
    char *block = victim();
    flip(block - 1 - MANY);
    free(block);
}

static void write_to_the_last_page(void) {
    char *block = victim();
    flip((char *)((uintptr_t)block + SIZE + 7 | PAGE - 1));
    free(block);
}

static void write_to_the_first_page(void) {
    char *block = victim();
    flip((char *)((uintptr_t)block & -PAGE));
    free(block);
}

// The byte before a block may be the last of another slot, whose own life must not erase the damage.
static void underflow_then_free_the_rest(void) {
    char **blocks = sorted_blocks(MANY);
    size_t closest = 1;
    for (size_t i = 1; i < MANY; i++)
        if (blocks[i] - blocks[i - 1] < blocks[closest] - blocks[closest - 1]) closest = i;
    flip(blocks[closest] - 1);
    for (size_t i = 0; i < MANY; i++) free(blocks[i]);
}

static void underflow_then_allocate(void) {
    char *blocks[20];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = take(SIZE);
    qsort(blocks, COUNT(blocks), sizeof *blocks, by_address);
    flip(blocks[10] - 1);
    for (size_t i = 0; i < MANY; i++) take(SIZE);
    free(blocks[10]);
}

// Using a freed block.

static void reuse(char *freed) {
    for (size_t i = 0; i < 100000; i++) {
        char *block = take(SIZE);
        if (block < freed + SIZE && freed < block + SIZE) return;
        free(block);
    }
}

static void write_after_free(void) {
    char *block = victim();
    free(block);
    flip(block + SIZE / 2);
    reuse(block);
}

static void fill_after_free(void) {
    char *block = victim();
    free(block);
    if (GUILTY) fill(block, MANY, SIZE);
    reuse(block);
}

static void write_before_release(void) {
    char **blocks = sorted_blocks(MANY);
    for (size_t i = 0; i < MANY; i++) {
        free(blocks[i]);
        if (GUILTY) blocks[i][SIZE / 2] ^= 1;
    }
}

// Nothing is allocated after the write, and too little is freed for any page to be released.
static void write_before_hand_in(void) {
    char **blocks = sorted_blocks(200);
    for (size_t i = 0; i < 200; i++) {
        free(blocks[i]);
        if (i == 100) flip(blocks[i] + SIZE / 2);
    }
    _exit(0);
}

static void null_after_free(void) {
    char *block = victim();
    free(block);
    if (GUILTY) fill(block + (SIZE / 2 & -8), 0, SIZE < 8 ? SIZE : 8);
    reuse(block);
}

static void size_after_free(void) {
    char *block = victim();
    if (GUILTY) free(blamed(block));
    EXPECT(malloc_usable_size(block) == SIZE);
}

static void size_inside(void) { EXPECT(malloc_usable_size(blamed(victim() + GUILTY)) == SIZE); }

static void size_of_foreign(void) {
    static _Alignas(16) char in_data[16];
    char *mapped = mmap(NULL, PAGE, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0), *block = victim();
    void *foreign[] = {in_data, &block, mapped, (void *)16, (void *)-16};
    for (size_t i = 0; i < COUNT(foreign); i++) EXPECT(malloc_usable_size(foreign[i]) == 0);
}

static void touch_after_free(void) {
    volatile char *block = victim();
    if (GUILTY) free((char *)block);
    EXPECT(block[SIZE / 2] == 'v');
}

// Damage to a block that is never freed.

static void overflow_beside_a_free(void) {
    char **blocks = sorted_blocks(MANY);
    for (size_t i = 0; GUILTY && i < MANY; i += 2) blocks[i][SIZE] ^= 1;
    for (size_t i = 1; i < MANY; i += 2) free(blocks[i]);
}

// No later call, and no check at exit, can find it.
static void overflow_beside_one_free(void) {
    char **blocks = sorted_blocks(MANY);
    size_t first = 0;
    for (size_t i = 0; i + 1 < MANY; i++)
        if (blocks[i + 1] - blocks[i] < blocks[first + 1] - blocks[first]) first = i;
    flip(blocks[first] + SIZE);
    free(blocks[first + 1]);
    _exit(0);
}

static void overflow_beside_a_malloc(void) {
    for (size_t i = 0; i < MANY; i++) take(SIZE)[SIZE - 1 + GUILTY] ^= 1;
}

// A live block that starts a page is left alone, since a program may have protected it.
static char *inspectable_victim(void) {
    char *block = victim();
    while (SIZE > 3000 && (uintptr_t)block % PAGE == 0) block = victim();
    return block;
}

static void overflow_and_exit(void) { flip(inspectable_victim() + SIZE); }

static void write_after_free_and_exit(void) {
    char *block = victim();
    free(block);
    flip(block + SIZE / 2);
}

static void write_after_two_frees_and_exit(void) {
    char *block = victim(), *later = take(SIZE / 2);
    free(block), free(later);
    flip(block + 4095);
}

static void write_after_free_during_clean_up(void) {
    char *block = victim(), **others = sorted_blocks(MANY);
    free(block);
    for (size_t i = 0; i < MANY; i++) free(others[i]);
    flip(block + SIZE / 2);
}

static void keep_busy(void) {
    for (size_t i = MANY; i > 0; i--) free(take(40));
}

static size_t check_heap(void) { return ((size_t (*)(void))dlsym(RTLD_DEFAULT, "guarder_check_heap"))(); }

static void overflow_and_carry_on(void) { overflow_and_exit(), keep_busy(); }
static void write_after_free_and_carry_on(void) { write_after_free_and_exit(), keep_busy(); }
static void overflow_and_check(void) { overflow_and_exit(), check_heap(); }
static void write_after_free_and_check(void) { write_after_free_and_exit(), check_heap(); }

static void count_faults(void) {
    char *blocks[] = {inspectable_victim(), inspectable_victim(), inspectable_victim()};
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i][SIZE] ^= GUILTY;
    EXPECT(check_heap() == GUILTY * COUNT(blocks));
    EXPECT(check_heap() == 0);
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
}

// Running into a guard.

static void read_between_blocks(void) {
    char **blocks = sorted_blocks(MANY);
    for (size_t i = 1; i < MANY; i++) {
        // What is shorter than this cannot be a gap between two bags.
        if (blocks[i] - blocks[i - 1] >= 60 * KIB) continue;
        char *end = GUILTY ? blocks[i] : blocks[i - 1] + SIZE;
        for (volatile char *byte = blocks[i - 1]; byte < end; byte += 1024) *byte;
    }
}

static void read_far_past(void) { ((volatile char *)victim())[SIZE - 1 + GUILTY * (PAGE + 8)]; }
static void read_far_before(void) { *(volatile char *)(victim() - GUILTY * PAGE); }
static void write_to_empty(void) { *(volatile char *)take(!GUILTY) = 1; }

// What gives no report, but makes a bug harder to use. These fail an expectation if it is missing.

static void is_erased(void) {
    char *block = victim();
    free(block);
    EXPECT(!is_readable(block) || !memmem(block, SIZE, "vvvvvvvv", 8));
}

static void is_poisoned(void) {
    char *block = victim();
    free(block);
    EXPECT(!memchr(block, 0, SIZE) && !memmem(block, SIZE, "vvvvvvvv", 8));
    for (size_t at = 0; at + 8 <= SIZE; at += 8) EXPECT(!is_readable(*(void **)(block + at)));
}

// Counts the allocations until a freed block's middle is covered again. No count may be common.
static void is_overlapped_at_no_set_time(void) {
    static char *seen[4000];
    static size_t times[COUNT(seen)];
    for (size_t i = 0; i < COUNT(seen); i++) free(seen[i] = take(SIZE));
    for (size_t i = 0; i < COUNT(seen) / 2; i++) {
        size_t next = i + 1;
        while (next < COUNT(seen) && (size_t)(seen[i] + SIZE / 2 - seen[next]) >= SIZE) next++;
        EXPECT(next > i + 1 && (next == COUNT(seen) || ++times[next - i] < 40));
    }
}

static void lost_tail_is_erased(void) {
    char *block = victim();
    size_t kept = SIZE - SIZE / 8;
    realloc(block, kept);
    for (char *tail = block + kept + 8; tail + 8 <= block + SIZE; tail += 512)
        EXPECT(!is_readable(tail) || !is_readable(tail + 7) || memcmp(tail, "vvvvvvvv", 8));
}

static void has_many_addresses(void) {
    size_t rounds = 8 * MANY, distinct = 1;
    char **seen = calloc(rounds, sizeof *seen);
    for (size_t i = 0; i < rounds; i++) free(seen[i] = take(SIZE));
    qsort(seen, rounds, sizeof *seen, by_address);
    for (size_t i = 1; i < rounds; i++) distinct += seen[i] != seen[i - 1];
    EXPECT(distinct >= MANY);
}

static void waits(void) {
    char **recent = calloc(MANY, sizeof *recent);
    for (size_t round = 0; round < 30000; round++) {
        char *block = take(SIZE);
        for (size_t i = 0; i < MANY; i++) EXPECT(block != recent[i]);
        free(recent[round % MANY] = block);
    }
}

static void skips_slots(void) {
    char **blocks = sorted_blocks(MANY);
    size_t single_gaps = 0;
    for (size_t i = 1; i < MANY; i++) single_gaps += blocks[i] - blocks[i - 1] == 32;
    EXPECT(single_gaps > MANY / 16);
}

static void has_offsets(void) {
    unsigned offsets = 0;
    for (int i = 0; i < 1000; i++) offsets |= 1 << (uintptr_t)take(SIZE) % 128 / 16;
    EXPECT(offsets == 0xff);
}

// From 9 bytes up a slot is longer than 16, so two addresses that near are offsets in one slot.
static void is_shifted(void) {
    char **seen = calloc(MANY, sizeof *seen);
    size_t overlaps = 0;
    for (size_t i = 0; i < MANY; i++) free(seen[i] = take(SIZE));
    qsort(seen, MANY, sizeof *seen, by_address);
    for (size_t i = 1; i < MANY; i++) overlaps += seen[i] - seen[i - 1] == 16;
    EXPECT(overlaps > 0);
}

static void has_its_own_canary(void) {
    char **blocks = sorted_blocks(20);
    for (size_t i = 1; i < 20; i++) EXPECT(memcmp(blocks[i] + SIZE, blocks[0] + SIZE, 8));
    for (size_t i = 0; i < 20; i++) EXPECT(strnlen(blocks[i] + SIZE, 8) < 8);
}

// Prints how many of so many blocks had a new address, although freed slots were waiting.
static void count_fresh_slots(void) {
    static char *seen[8192];
    size_t known = 0, fresh = 0;
    for (size_t call = 0; call < 3 * MANY; call++) {
        char *block = take(SIZE);
        size_t at = 0;
        while (at < known && seen[at] != block) at++;
        if (at == known) seen[known++] = block, fresh += call >= 2 * MANY;
        free(block);
    }
    printf("%zu\n", fresh);
}

// Overwrites every page that has one of its blocks, and goes on using the heap.
static void outlives_a_flood(void) {
    char **blocks = sorted_blocks(MANY);
    for (size_t i = 0; i < MANY; i++) {
        uintptr_t first = (uintptr_t)blocks[i] & -PAGE, end = (uintptr_t)blocks[i] + SIZE + PAGE - 1 & -PAGE;
        fill((char *)first, 'A', end - first);
    }
    for (size_t i = 0; i < MANY; i++) EXPECT(malloc_usable_size(blocks[i]) == SIZE), free(blocks[i]);
    blocks = sorted_blocks(MANY);
    for (size_t i = 1; i < MANY; i++) EXPECT(blocks[i - 1] + SIZE <= blocks[i]), memset(blocks[i], 0, SIZE);
}

CASES(CASE(double_free), CASE(double_free_after_others), CASE(double_free_from_a_thread),
      CASE(realloc_after_free), CASE(free_after_realloc), CASE(free_inside), CASE(free_aligned_inside),
      CASE(realloc_inside), CASE(free_foreign), CASE(overflow), CASE(overflow_by_nul),
      CASE(overflow_then_realloc), CASE(overflow_after_shrinking), CASE(overflow_after_growing),
      CASE(overflow_when_aligned), CASE(underflow), CASE(underflow_then_realloc),
      CASE(underflow_then_free_the_rest), CASE(underflow_then_allocate), CASE(write_after_free),
      CASE(fill_after_free), CASE(write_before_release), CASE(touch_after_free),
      CASE(overflow_beside_a_free), CASE(overflow_beside_a_malloc), CASE(overflow_and_exit),
      CASE(write_after_two_frees_and_exit), CASE(write_after_free_during_clean_up),
      CASE(overflow_beside_one_free), CASE(count_fresh_slots),
      CASE(write_after_free_and_exit), CASE(overflow_and_carry_on), CASE(write_after_free_and_carry_on),
      CASE(overflow_and_check), CASE(write_after_free_and_check), CASE(count_faults),
      CASE(read_between_blocks), CASE(read_far_past), CASE(read_far_before), CASE(write_to_empty),
      CASE(is_erased), CASE(lost_tail_is_erased), CASE(has_many_addresses), CASE(waits), CASE(skips_slots),
      CASE(has_offsets), CASE(has_its_own_canary), CASE(outlives_a_flood), CASE(overflow_with_a_gap),
      CASE(underflow_with_a_gap), CASE(write_to_the_last_page), CASE(write_to_the_first_page),
      CASE(write_before_hand_in), CASE(null_after_free), CASE(size_after_free), CASE(size_inside),
      CASE(size_of_foreign), CASE(is_poisoned), CASE(is_overlapped_at_no_set_time), CASE(is_shifted))
