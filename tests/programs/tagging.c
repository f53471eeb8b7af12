// Bugs that only memory tags stop, and correct programs that tags must leave alone.
#include <fcntl.h>
#include <sched.h>
#include <signal.h>

#include "scenario.h"

#define ADDRESS(pointer) ((uintptr_t)(pointer) & ~((uintptr_t)0xff << 56))
#define TAG(pointer) ((uintptr_t)(pointer) >> 56)

// The arguments of a bug: the size of its block, and whether to commit it or to be its control.
static size_t size(void) { return number_argument(0); }
static int is_bad(void) { return number_argument(1); }

static void touch(const char *at) { *(const volatile char *)at; }
static size_t granules(size_t bytes) { return (bytes + 15) & ~15; }

static uintptr_t tag_at(const char *at) {
    __asm__ volatile(".arch armv8.5-a+memtag; ldg %0, [%0]" : "+r"(at));
    return TAG(at);
}

// One call site for every block.
__attribute__((noinline)) static char *make(void) {
    char *block = malloc(size());
    EXPECT(block && TAG(block));
    return block;
}

static char *among_others(void) {
    char *first = make();
    for (size_t i = 0; i < 1000 && i * size() < MIB; i++) make();
    return first;
}

// Frees `stale`, and returns the first block that takes its place.
static char *successor(char *stale) {
    free(stale);
    // A large block's addresses wait for many frees, and these are quick ones.
    for (int i = 0; i < 256 && size() > 124 * KIB; i++) free(valloc(128 * KIB));
    for (;;) {
        char *next = make();
        if (labs(ADDRESS(next) - ADDRESS(stale)) < size()) return next;
        // The pages of a large one would serve the next call, at new addresses.
        if (size() < 124 * KIB) free(next);
    }
}

static void read_after(void) { touch(among_others() + (is_bad() ? granules(size()) : size() - 1)); }

static void read_before(void) { touch(among_others() - (is_bad() ? 16 : 0)); }

static void read_freed(void) {
    char *freed = make(), *kept = among_others();
    free(freed);
    touch(is_bad() ? freed : kept);
}

static void read_reused(void) {
    char *stale = make(), *next = successor(stale);
    touch((is_bad() ? stale : next) + size() / 2);
}

static void free_reused(void) {
    char *stale = make(), *next = successor(stale);
    free(is_bad() ? stale : next);
}

static void resize_reused(void) {
    char *stale = make(), *next = successor(stale);
    EXPECT(realloc(is_bad() ? stale : next, size() + 1));
}

static void copy_to_reused(void) {
    char *stale = make(), *next = successor(stale);
    memcpy(is_bad() ? stale : next, "1234567", 8);
}

static void measure_reused(void) {
    char *stale = make(), *next = successor(stale);
    EXPECT(malloc_usable_size(is_bad() ? stale : next) == size());
}

static void send_too_much(void) { write(open("/dev/null", O_WRONLY), make(), size() + is_bad()); }

// The byte shares its granule with the block, whose size is no multiple of 16.
static void write_one_more(void) {
    char *block = make();
    block[size() - !is_bad()] = 'x';
    free(block);
}

static void read_what_shrank(void) {
    char *block = realloc(make(), size() - 32);
    touch(block + size() - (is_bad() ? 17 : 33));
}

static void read_what_moved(void) {
    char *old = make(), *moved = realloc(old, 20 * size());
    touch(is_bad() ? old : moved);
}

static void *read_after_in(void *unused) { return read_after(), unused; }
static void read_after_in_a_thread(void) { run_thread(read_after_in, NULL); }

static void read_after_in_a_child(void) {
    char *block = make();
    int status;
    if (!fork()) touch(block + (is_bad() ? granules(size()) : 0)), _exit(0);
    EXPECT(wait(&status) > 0);
    if (status) raise(WTERMSIG(status));
}

// What a refused call leaves behind must still be a block.
static void carries_on(void) {
    char *stale = make(), *next = successor(stale);
    __attribute__((weak)) void free_sized(void *, size_t);
    memset(next, 7, size());
    free(stale);
    free_sized(next, size() + 1);
    EXPECT(is_filled(next, size(), 7));
    touch(next + granules(size()));
    free(next);
}

static void expect_own_tags(const char *block, size_t size) {
    EXPECT(TAG(block) && tag_at(block) == TAG(block) && tag_at(block + size - 1) == TAG(block));
    // Another page may be a guard.
    EXPECT(ADDRESS(block) % 4096 == 0 || tag_at(block - 1) != TAG(block));
    EXPECT(ADDRESS(block + granules(size)) % 4096 == 0 || tag_at(block + granules(size)) != TAG(block));
}

static void *crowd(void *seed) {
    static __thread char *held[500];
    for (int i = 0; i < 20000; i++) {
        size_t at = rand_r((unsigned *)&seed) % COUNT(held);
        if (held[at]) expect_own_tags(held[at], 8);
        free(held[at]);
        held[at] = malloc(8);
    }
    return NULL;
}

static void neighbours_never_share_a_tag(void) {
    pthread_t other = start_thread(crowd, (void *)1);
    crowd((void *)2);
    pthread_join(other, NULL);
}

static void resizing_keeps_tags_and_contents(void) {
    char *block = NULL;
    size_t length = 0, stayed = 0;
    for (int i = 0; i < 260; i++) {
        size_t next = i < 130 ? length + length / 12 + 3 : length - length / 14 - 1;
        char *old = block;
        EXPECT((block = realloc(block, next)) && is_filled(block, next < length ? next : length, i - 1));
        if (ADDRESS(block) == ADDRESS(old)) EXPECT(block == old), stayed++;
        expect_own_tags(block, next);
        EXPECT(!realloc(block, (size_t)1 << 50) && malloc_usable_size(block) == next);
        memset(block, i, length = next);
    }
    EXPECT(stayed > 20);
    free(block);
}

static void strings_end_with_their_blocks(void) {
    int ends[2];
    EXPECT(!pipe(ends));
    for (size_t length = 0; length < 300; length++) {
        char *text = malloc(length + 1), *copy = malloc(length + 1);
        memset(text, 'a', length);
        text[length] = 0;
        for (size_t skip = 0; skip <= length && skip < 17; skip++) {
            char *rest = text + skip;
            EXPECT(strlen(rest) == length - skip && strnlen(rest, 999) == length - skip);
            EXPECT(!strchr(rest, 'b') && !strrchr(rest, 'b') && !strstr(rest, "ab") && !strpbrk(rest, "bc"));
            EXPECT(!strcmp(strcpy(copy, rest), rest) && !strncmp(rest, copy, 999) && memchr(rest, 0, 999));
            EXPECT(sprintf(copy, "%s", rest) == length - skip);
        }
        EXPECT(write(ends[1], text, length + 1) == length + 1 && read(ends[0], copy, length + 1) == length + 1);
        free(text), free(copy);
    }
}

static void pages_come_and_go(void) {
    static char *blocks[2000];
    for (int round = 0; round < 3; round++) {
        for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = memset(malloc(i + 1), 1, i + 1);
        for (size_t i = 0; i < COUNT(blocks); i++) if (i % 50) free(blocks[i]);
        malloc_trim(0);
        for (size_t i = 0; i < COUNT(blocks); i += 50) EXPECT(is_filled(blocks[i], i + 1, 1)), free(blocks[i]);
        // Each takes the pages of the one before, and only every other one has a tag.
        for (int i = 0; i < 6; i++) free(memset(i % 2 ? valloc(300 * KIB) : malloc(300 * KIB), 1, 300 * KIB));
    }
}

static void the_program_alters_its_pages(void) {
    size_t page = getpagesize();
    for (size_t length = 4 * page; length < 4 * MIB; length *= 8) {
        char *block = memset(malloc(length), 1, length), *aligned = valloc(length);
        char *inner = (char *)(((uintptr_t)block + page) & -page);
        EXPECT(!madvise(inner, page, MADV_DONTNEED) && !madvise(aligned, length, MADV_DONTNEED));
        inner[5] = aligned[5] = 2;
        EXPECT(length < 200 * KIB || !mprotect(inner, page, PROT_NONE));
        free(block), free(aligned);
    }
}

static void a_huge_block_stays_sparse(void) {
    char *block = calloc(1, 256 * MIB);
    EXPECT(block && !TAG(block) && tag_at(block + 100 * MIB) == 0);
    free(block);
}

static char *volatile kept;

static void a_tagged_pointer_holds_its_block_back(void) {
    free(kept = make());
    for (size_t freed = 0; freed < 8 * MIB; freed += size()) {
        char *next = make();
        EXPECT(labs(ADDRESS(next) - ADDRESS(kept)) >= size());
        free(next);
    }
}

static void tagged_pointers_reach_their_blocks(void) {
    kept = make();
    *(char **)kept = make();
}

// `pthread_create` would start the heap first.
static void a_thread_precedes_the_heap(void) {
    static _Alignas(16) char stack[1 << 16];
    if (is_bad()) EXPECT(clone((int (*)(void *))pause, stack + sizeof stack, CLONE_VM | CLONE_SIGHAND | CLONE_THREAD, NULL) > 0);
    make();
}

CASES(CASE(a_thread_precedes_the_heap),
      CASE(read_after), CASE(read_before), CASE(read_freed), CASE(read_reused), CASE(free_reused),
      CASE(resize_reused), CASE(copy_to_reused), CASE(measure_reused), CASE(send_too_much), CASE(write_one_more),
      CASE(read_what_shrank), CASE(read_what_moved), CASE(read_after_in_a_thread), CASE(read_after_in_a_child),
      CASE(carries_on), CASE(neighbours_never_share_a_tag), CASE(resizing_keeps_tags_and_contents),
      CASE(strings_end_with_their_blocks), CASE(pages_come_and_go), CASE(the_program_alters_its_pages),
      CASE(a_huge_block_stays_sparse), CASE(a_tagged_pointer_holds_its_block_back),
      CASE(tagged_pointers_reach_their_blocks))
