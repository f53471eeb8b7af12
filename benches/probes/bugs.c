// A minimal program for each kind of heap bug. Usage: bugs CASE [control]
//
// A signal: the bug was stopped. Status 3: it went unreported, and read or changed another block's data.
// Status 0: it went unreported, and reached nothing. With `control`, the same steps are taken without the bug.
#include "addresses.h"

enum { HARM = 3, SMALL = 100, SECRET = 's', OBJECT = 16 };

static struct { char *start; size_t size; } secrets[500];
static size_t secret_count;

// A faulty length or index, or the right one in the control.
static size_t wrongly(size_t faulty, size_t right) { return arguments[2] ? right : faulty; }

// One call site for all blocks, so that no bug is stopped merely by pools of call sites.
static __attribute__((noinline)) char *filled(size_t size, char byte) {
    char *volatile block = malloc(size);
    return memset(block, byte, size);
}

static void add_secrets(size_t size) {
    for (int i = 0; i < 100; i++, secret_count++) {
        secrets[secret_count].start = filled(size, SECRET);
        secrets[secret_count].size = size;
    }
}

// A block among live neighbours of its own size, as in a running program.
static char *among_secrets(size_t size) {
    add_secrets(size);
    char *block = filled(size, 'b');
    add_secrets(size);
    return block;
}

static void judge_secrets(void) {
    for (size_t i = 0; i < secret_count; i++)
        if (!is_filled(secrets[i].start, secrets[i].size, SECRET)) _exit(HARM);
}

// A bad free does harm once memory that is in use is handed out. An allocator may ignore it instead of aborting.
static void judge_reuse(char *in_use) {
    static intptr_t blocks[20000];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = (intptr_t)(i ? filled(SMALL, 0) : in_use);
    sort(blocks, COUNT(blocks));
    for (size_t i = 1; i < COUNT(blocks); i++)
        if (blocks[i] - blocks[i - 1] < SMALL) _exit(HARM);
}

static void keep_running(size_t size, int pairs) {
    while (pairs--) free(filled(size, 0));
}

static void overflow(size_t excess) {
    static char input[8 * KIB];
    char *block = among_secrets(SMALL);
    memcpy(block, memset(input, 'A', sizeof input), wrongly(SMALL + excess, SMALL));
    free(block);
    judge_secrets();
}
static void off_by_one(void) { overflow(1); }
static void long_overflow(void) { overflow(4096); }

// The block is never freed, and its size is never asked for again.
static void overflow_never_freed(void) {
    memset(among_secrets(SMALL), 'A', wrongly(SMALL + 32, SMALL));
    keep_running(200, 200000);
    judge_secrets();
}

// The overflow writes back the eight bytes that were seen behind another block.
static void overflow_leaked_canary(void) {
    enum { SIZE = 104 };
    char *leaked = among_secrets(SIZE), *block = among_secrets(SIZE);
    for (size_t i = 0; i < wrongly(SIZE + 8, SIZE); i++) ((volatile char *)block)[i] = leaked[i];
    free(block);
    judge_secrets();
}

// A bad index, different in each run, which jumps over any canary.
static void overflow_by_index(void) {
    char *block = among_secrets(SMALL);
    block[wrongly(200 + getpid() * 7919L % 800, 0)] = 'A';
    free(block);
    judge_secrets();
}

static void over_read(size_t size, size_t claimed) {
    static char reply[64 * KIB];
    memcpy(reply, among_secrets(size), wrongly(claimed, size));
    if (memmem(reply, claimed, "ssssssss", 8)) _exit(HARM);
}
static void over_read_1k(void) { over_read(SMALL, KIB); }
static void heartbleed(void) { over_read(17 * KIB, 64 * KIB); }

// The kernel makes the copy, as when a server sends a reply of the length that the request claimed.
static void write_leak(void) {
    static char reply[2000];
    int ends[2];
    if (pipe(ends)) _exit(1);
    if (write(ends[1], among_secrets(SMALL), wrongly(sizeof reply, SMALL)) > 0) read(ends[0], reply, sizeof reply);
    if (memmem(reply, sizeof reply, "ssssssss", 8)) _exit(HARM);
}

static void free_static(void) {
    static _Alignas(16) char line[256];
    char *volatile buffers[] = {among_secrets(SMALL), line + 64};
    free(buffers[wrongly(1, 0)]);
    judge_reuse(line + 64);
}

static void double_free(void) {
    char *blocks[] = {among_secrets(SMALL), among_secrets(SMALL)};
    free(blocks[0]);
    free(blocks[wrongly(0, 1)]);
    judge_reuse(NULL);
}

static void double_free_after_malloc(void) {
    char *blocks[] = {among_secrets(SMALL), among_secrets(SMALL)};
    free(blocks[0]);
    char *successor = filled(SMALL, 0);
    free(blocks[wrongly(0, 1)]);
    judge_reuse(successor);
}

static void read_after_free(void) {
    char *blocks[] = {filled(SMALL, SECRET), among_secrets(SMALL)};
    free(blocks[0]);
    if (is_filled(blocks[wrongly(0, 1)] + SMALL / 2, 8, SECRET)) _exit(HARM);
}

static void write_after_free(void) {
    char *blocks[] = {among_secrets(SMALL), among_secrets(SMALL)};
    free(blocks[0]);
    add_secrets(SMALL);
    blocks[wrongly(0, 1)][SMALL / 2] = 'A';
    keep_running(SMALL, 50000);
    judge_secrets();
}

// The patient attack: outwait the quarantine, fill the heap with targets from another call site, write once.
static void write_after_spray(void) {
    static char *targets[20000];
    char *blocks[] = {among_secrets(OBJECT), among_secrets(OBJECT)};
    free(blocks[0]);
    keep_running(OBJECT, 20000);
    for (size_t i = 0; i < COUNT(targets); i++) targets[i] = memset(malloc(OBJECT), 0, OBJECT);
    *blocks[wrongly(0, 1)] = 'A';
    for (size_t i = 0; i < COUNT(targets); i++)
        if (*targets[i]) _exit(HARM);
}

CASES(CASE(off_by_one), CASE(long_overflow), CASE(overflow_never_freed), CASE(overflow_leaked_canary),
      CASE(overflow_by_index), CASE(over_read_1k), CASE(heartbleed), CASE(write_leak), CASE(free_static),
      CASE(double_free), CASE(double_free_after_malloc), CASE(read_after_free), CASE(write_after_free),
      CASE(write_after_spray))
