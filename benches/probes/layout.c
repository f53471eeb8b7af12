// What the heap's layout gives away, seen from outside the allocator.
#include <math.h>
#include <sys/personality.h>
#include <sys/syscall.h>

#include "addresses.h"

// Pages or slots in address order, each marked or not.
struct strip { char marked[1 << 20]; size_t length; };

static void push(struct strip *strip, int marked) {
    EXPECT(strip->length < sizeof strip->marked);
    strip->marked[strip->length++] = marked;
}

// Prints the share that is marked, then that share at the best of 128 distances from a mark. A period makes it 1.
static void describe(const struct strip *strip) {
    enum { FARTHEST = 128 };
    size_t marks = 0, again[FARTHEST + 1] = {0}, best = 0;
    EXPECT(strip->length > FARTHEST);
    for (size_t at = 0; at < strip->length - FARTHEST; at++) {
        if (!strip->marked[at]) continue;
        marks++;
        for (int distance = 1; distance <= FARTHEST; distance++)
            if ((again[distance] += strip->marked[at + distance]) > best) best = again[distance];
    }
    printf("%.4f %.4f\n", (double)marks / (strip->length - FARTHEST), marks ? (double)best / marks : 0);
}

// The kernel refuses to copy from an inaccessible page, with no signal.
static int faults(intptr_t address) {
    static int ends[2];
    char byte;
    if (!ends[1]) EXPECT(!pipe(ends));
    return syscall(SYS_write, ends[1], address, 1) < 0 || read(ends[0], &byte, 1) < 0;
}

static intptr_t *sorted_blocks(size_t count, size_t size) {
    intptr_t *blocks = allocate(count, size);
    sort(blocks, count);
    return blocks;
}

// Usage: layout guards SIZE BLOCKS     Describes the inaccessible memory between that many live blocks.
static void guards(void) {
    static struct strip strip;
    intptr_t size = number_argument(0), count = number_argument(1), page = getpagesize();
    // Among large blocks a guard is several pages in a row, which is no period. So look less than once a slot.
    intptr_t *blocks = sorted_blocks(count, size), stride = size < page ? page : (2 * size / page + 1) * page;
    for (intptr_t *block = blocks, at = *block; block + 1 < blocks + count; block++) {
        if (block[1] - block[0] > 32 * stride) at = block[1];  // the next mapping
        for (; at < block[1]; at += stride) push(&strip, faults(at));
    }
    describe(&strip);
}

// Usage: layout unused BLOCKS     Describes the slots that were passed over between that many small blocks.
static void unused(void) {
    enum { SIZE = 24 };  // any offset is under half a slot, so a step can be rounded to whole slots
    static struct strip strip;
    intptr_t count = number_argument(0), *blocks = sorted_blocks(count, SIZE), page = getpagesize();
    intptr_t slot = commonest_step(blocks, count - 1).value;
    for (intptr_t *block = blocks; block + 1 < blocks + count; block++)
        if (block[0] / page == block[1] / page)  // a guard or another bag could lie between two pages
            for (intptr_t left = (block[1] - block[0] + slot / 2) / slot; left; left--) push(&strip, left > 1);
    describe(&strip);
}

static const size_t SIZES[] = {24, 56, 120, 248, 504, 1016, 2040, 4088};
enum { KINDS = COUNT(SIZES) };

// With ASLR off, prints the address of a first block, then the ranks by address of first blocks of eight sizes.
static void order(void) {
    EXPECT(personality(ADDR_NO_RANDOMIZE) != -1);
    restart_once();
    char *first[KINDS];
    for (int kind = 0; kind < KINDS; kind++) first[kind] = malloc(SIZES[kind]);
    printf("%zu ", (size_t)first[0]);
    for (int kind = 0; kind < KINDS; kind++) {
        int below = 0;
        for (int other = 0; other < KINDS; other++) below += first[other] < first[kind];
        printf("%d", below);
    }
    puts("");
}

// Prints how often a block's size, one of eight, is guessed right from its place in a page, having seen as many
// other blocks; then from the nearest of eight blocks of known size, one of each.
static void sizes(void) {
    enum { BLOCKS = 80000, PLACES = 4096 / 16 };
    static int seen[PLACES][KINDS];
    intptr_t *blocks = scratch(BLOCKS);
    for (int i = 0; i < BLOCKS; i++) blocks[i] = (intptr_t)malloc(SIZES[i % KINDS]);
    for (int i = 0; i < BLOCKS / 2; i++) seen[blocks[i] / 16 % PLACES][i % KINDS]++;
    int by_place = 0, by_nearest = 0;
    for (int i = BLOCKS / 2; i < BLOCKS; i++) {
        int *counts = seen[blocks[i] / 16 % PLACES], likeliest = 0, nearest = 0;
        intptr_t *known = blocks + rand() % (BLOCKS / 2 / KINDS) * KINDS;
        for (int kind = 1; kind < KINDS; kind++) {
            if (counts[kind] > counts[likeliest]) likeliest = kind;
            if (labs(known[kind] - blocks[i]) < labs(known[nearest] - blocks[i])) nearest = kind;
        }
        by_place += likeliest == i % KINDS, by_nearest += nearest == i % KINDS;
    }
    printf("%.3f %.3f\n", by_place / (BLOCKS / 2.0), by_nearest / (BLOCKS / 2.0));
}

// Reads the eight bytes behind adjacent blocks. Prints how many of the 64 bits differ in 45% to 55% of pairs,
// as a bit does that the other canary says nothing about.
static void canaries(void) {
    enum { PAIRS = 20000, SIZE = 104 };
    intptr_t *blocks = sorted_blocks(PAIRS + 1, SIZE);
    int differing[64] = {0}, unrelated = 0;
    for (int i = 0; i < PAIRS; i++) {
        uint64_t difference = *(uint64_t *)(blocks[i] + SIZE) ^ *(uint64_t *)(blocks[i + 1] + SIZE);
        for (int bit = 0; bit < 64; bit++) differing[bit] += difference >> bit & 1;
    }
    for (int bit = 0; bit < 64; bit++) unrelated += fabs((double)differing[bit] / PAIRS - 0.5) < 0.05;
    printf("%d\n", unrelated);
}

CASES(CASE(guards), CASE(unused), CASE(order), CASE(sizes), CASE(canaries))
