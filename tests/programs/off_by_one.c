// Accesses that miss a block by one byte. Argument: the block's size.
#include <sys/random.h>
#include <sys/syscall.h>

#include "scenario.h"

#define FRAME static __attribute__((noinline))

static volatile char *block(void) { return malloc(number_argument(0)); }

FRAME void reads_past_the_end(void) { block()[number_argument(0)]; }

FRAME void reads_before_the_start(void) { block()[-1]; }

FRAME void writes_past_the_end(void) {
    volatile char *bytes = block();
    bytes[number_argument(0)] = 'x', free((void *)bytes);
}

FRAME void writes_before_the_start(void) {
    volatile char *bytes = block();
    bytes[-1] = 'x', free((void *)bytes);
}

FRAME void writes_after_free(void) {
    volatile char *bytes = block();
    free((void *)bytes), bytes[0] = 'x';
}

// No guard page reports these: it makes the call fail.
FRAME void kernel_writes_past_the_end(void) {
    char *bytes = (char *)block();
    getrandom(bytes + number_argument(0), 8, 0), free(bytes);
}

FRAME void kernel_writes_after_free(void) {
    char *bytes = (char *)block();
    free(bytes);
    if (getrandom(bytes, 8, 0) < 0) perror("getrandom");
}

FRAME void loops_past_the_end_and_never_frees(void) {
    volatile char *bytes = block();
    for (long at = 0; at <= number_argument(0); at++) bytes[at] = 0;
}

FRAME void copies_from_past_the_end(void) {
    memcpy(malloc(number_argument(0) + 1), (char *)block(), number_argument(0) + 1);
}

// The kernel tries the read, so that one process can try many.
static int is_readable(const char *address) {
    static int ends[2];
    char byte;
    EXPECT(ends[1] || !pipe(ends));
    return syscall(SYS_write, ends[1], address, 1) == 1 && read(ends[0], &byte, 1) == 1;
}

// Every size up to two pages and a bit, and then a spread, from each function that gives a block.
static void expect_traps(int is_after) {
    char *grown = NULL;
    for (size_t size = 1; size < 40 * MIB; size += size < 8300 ? 1 : 1 + size / 7) {
        EXPECT(grown = realloc(grown, size));
        char *blocks[] = {malloc(size), calloc(1, size), grown};
        // A long block that is resized gets room to grow.
        for (size_t i = 0; i < COUNT(blocks) - (size >= 64 * KIB); i++) {
            EXPECT(is_readable(blocks[i]) && is_readable(blocks[i] + size - 1));
            EXPECT(!is_readable(is_after ? blocks[i] + size : blocks[i] - 1));
        }
        free(blocks[0]), free(blocks[1]);
    }
}

static void always_traps_reads_past_the_end(void) { expect_traps(1); }

static void always_traps_reads_before_the_start(void) { expect_traps(0); }

CASES(CASE(reads_past_the_end), CASE(reads_before_the_start), CASE(writes_past_the_end),
      CASE(writes_before_the_start), CASE(writes_after_free), CASE(always_traps_reads_past_the_end),
      CASE(always_traps_reads_before_the_start), CASE(kernel_writes_past_the_end), CASE(kernel_writes_after_free),
      CASE(loops_past_the_end_and_never_frees), CASE(copies_from_past_the_end))
