// The malloc family as glibc has it.
#include <dlfcn.h>

#include "scenario.h"

// Functions that this C library may lack, or hide from new programs.
#define NAMED(result, name, ...) ((result (*)(__VA_ARGS__))named(#name))
static void *named(const char *name) {
    void *function = dlsym(RTLD_DEFAULT, name);
    EXPECT(function);
    return function;
}

#define EXPECT_FAILURE(call, error) EXPECT((errno = 0, !(call)) && errno == (error))

static void failures_set_errno(void) {
    char *kept = strdup("kept");
    void *out = kept;
    for (size_t gap = 0; gap < 300000; gap += gap < 64 ? 1 : 4093) {
        for (size_t top = SIZE_MAX; top >= SIZE_MAX / 4; top /= 2) {
            size_t size = top - gap;
            EXPECT_FAILURE(malloc(size), ENOMEM);
            EXPECT_FAILURE(calloc(1, size), ENOMEM);
            EXPECT_FAILURE(realloc(kept, size), ENOMEM);
            EXPECT_FAILURE(memalign(4096, size), ENOMEM);
            EXPECT_FAILURE(aligned_alloc(64, size), ENOMEM);
            EXPECT_FAILURE(valloc(size), ENOMEM);
            EXPECT_FAILURE(pvalloc(size), ENOMEM);
            EXPECT(posix_memalign(&out, 64, size) == ENOMEM);
        }
    }
    EXPECT_FAILURE(calloc(SIZE_MAX / 2 + 2, 2), ENOMEM);
    EXPECT_FAILURE(reallocarray(kept, SIZE_MAX / 2 + 2, 2), ENOMEM);
    EXPECT_FAILURE(memalign(SIZE_MAX / 2 + 1, 1), ENOMEM);
    EXPECT_FAILURE(memalign(SIZE_MAX / 2 + 2, 1), EINVAL);
    for (size_t align = 0; align < 32; align += align == 7 || align == 15 ? 2 : 1)
        EXPECT(posix_memalign(&out, align, 8) == EINVAL);
    EXPECT(out == kept && !strcmp(kept, "kept"));
    free(kept);
}

static void success_leaves_errno_alone(void) {
    for (size_t size = 1; size < 256 * MIB; size *= 7) {
        errno = EBADF;
        free(realloc(malloc(size), 2 * size));
        EXPECT(errno == EBADF);
    }
}

static void null_and_zero(void) {
    free(NULL);
    EXPECT(malloc_usable_size(NULL) == 0);
    EXPECT(!realloc(malloc(10), 0) && !reallocarray(malloc(10), 0, 8));
    void *empty[3000];
    for (size_t i = 0; i < COUNT(empty); i++) {
        empty[i] = i % 4 == 0 ? malloc(0) : i % 4 == 1 ? calloc(0, 8) : i % 4 == 2 ? realloc(NULL, 0) : memalign(256, 0);
        EXPECT(empty[i] && (uintptr_t)empty[i] % (i % 4 == 3 ? 256 : 16) == 0);
        for (size_t j = 0; j < i; j++) EXPECT(empty[j] != empty[i]);
    }
    for (size_t i = 0; i < COUNT(empty); i++) free(i % 3 ? empty[i] : memset(realloc(empty[i], 9), 1, 9));
}

static void every_alignment(void) {
    for (size_t align = 1; align <= 256 * MIB; align *= 2) {
        for (size_t size = 1; size < 3 * MIB; size = size * 5 + 3) {
            char *blocks[3] = {aligned_alloc(align, size), memalign(align - align / 4, size)};
            EXPECT(!posix_memalign((void **)&blocks[2], align < 8 ? 8 : align, size));
            for (size_t i = 0; i < COUNT(blocks); i++) {
                EXPECT(blocks[i] && (uintptr_t)blocks[i] % (align < 16 ? 16 : align) == 0);
                blocks[i][size - 1] = 1;
                EXPECT((blocks[i] = realloc(blocks[i], size + 100)) && blocks[i][size - 1] == 1);
                free(blocks[i]);
            }
        }
    }
}

static void page_aligned_blocks_may_be_protected(void) {
    size_t page = getpagesize();
    for (int round = 0; round < 50; round++) {
        char *blocks[] = {valloc(page), pvalloc(1), pvalloc(page + 1), memalign(page, 100 * page)};
        for (size_t i = 0; i < COUNT(blocks); i++)
            EXPECT(malloc_usable_size(blocks[i]) >= page && !mprotect(blocks[i], page, PROT_NONE));
        for (int i = 0; i < 200; i++) free(malloc(page + i)), free(valloc(page));
        for (size_t i = 0; i < COUNT(blocks); i++) {
            EXPECT(!mprotect(blocks[i], page, PROT_READ | PROT_WRITE));
            free(blocks[i]);
        }
    }
}

// glibc unmaps so large a block, so its protection does not pass to the next.
static void huge_blocks_may_be_freed_read_only(void) {
    uintptr_t page = getpagesize(), size = 33 * MIB;
    for (int round = 0; round < 4; round++) {
        char *block = memset(malloc(size), 1, size), *first = (char *)((uintptr_t)block & -page);
        EXPECT(!mprotect(first, block + size + 8 - first, PROT_READ));
        free(block);
    }
}

static void usable_size_is_usable(void) {
    for (size_t size = 1; size < 9 * MIB; size += 1 + size / 9) {
        char *block = malloc(size);
        size_t usable = malloc_usable_size(block);
        EXPECT(usable >= size);
        memset(block, 7, usable);
        EXPECT((block = realloc(block, 2 * usable + 40)) && is_filled(block, usable, 7));
        EXPECT((block = realloc(block, size / 2 + 1)) && is_filled(block, size / 2 + 1, 7));
        free(block);
    }
}

static void growing_in_tiny_steps_copies_little(void) {
    char *block = NULL;
    size_t moved = 0;
    for (size_t size = 8; size <= 4 * MIB; size += 8) {
        char *old = block;
        EXPECT((block = realloc(block, size)));
        block[size - 1] = 1;
        if (block != old) moved += size;
    }
    EXPECT(moved < 20 * 4 * MIB);
}

static void other_names_share_the_heap(void) {
    free(NAMED(void *, __libc_malloc, size_t)(10));
    free(NAMED(void *, __libc_calloc, size_t, size_t)(10, 10));
    free(NAMED(void *, __libc_realloc, void *, size_t)(malloc(10), 1000));
    free(NAMED(void *, __libc_realloc, void *, size_t)(NULL, 1000));
    free(NAMED(void *, __libc_memalign, size_t, size_t)(64, 10));
    free(NAMED(void *, __libc_valloc, size_t)(10));
    free(NAMED(void *, __libc_pvalloc, size_t)(10));
    NAMED(void, __libc_free, void *)(malloc(10));
    NAMED(void, cfree, void *)(malloc(10));
    NAMED(void, free_sized, void *, size_t)(malloc(10), 10);
    NAMED(void, free_sized, void *, size_t)(NULL, 10);
    NAMED(void, free_aligned_sized, void *, size_t, size_t)(aligned_alloc(64, 128), 64, 128);
    EXPECT(NAMED(int, __libc_mallopt, int, int)(M_ARENA_MAX, 1) == 1 && mallopt(M_TRIM_THRESHOLD, MIB) == 1);
    EXPECT(NAMED(struct mallinfo, __libc_mallinfo, void)().uordblks == mallinfo().uordblks);
}

static size_t in_use(void) {
    struct mallinfo2 figures = mallinfo2();
    EXPECT(figures.arena == figures.uordblks + figures.fordblks);
    EXPECT(mallinfo().uordblks == figures.uordblks && mallinfo().hblkhd == figures.hblkhd);
    return figures.uordblks + figures.hblkhd;
}

static void figures_are_true(void) {
    static void *small[10000];
    size_t before = in_use(), added = COUNT(small) * 1000 + 40 * MIB;
    for (size_t i = 0; i < COUNT(small); i++) small[i] = malloc(1000);
    void *large = malloc(40 * MIB);
    // A small block counts as its slot.
    EXPECT(in_use() - before >= added && in_use() - before < added + 3 * MIB && mallinfo2().hblks == 1);
    malloc_stats();
    EXPECT(malloc_info(0, stdout) == 0 && malloc_info(1, stdout) != 0);
    for (size_t i = 0; i < COUNT(small); i++) free(small[i]);
    free(large);
    EXPECT(in_use() < before + 64 * KIB);
}

static void trim_releases_memory(void) {
    static void *blocks[20000];
    size_t before = resident_mib();
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = memset(malloc(64 + i % 8000), 1, 64 + i % 8000);
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    size_t untrimmed = resident_mib();
    EXPECT(malloc_trim(0) == 1 && resident_mib() < untrimmed && resident_mib() <= before + 6);
    // A pool that was used since the last trim, here by `resident_mib`, is spared once.
    malloc_trim(0), malloc_trim(0);
    EXPECT(malloc_trim(0) == 0);
    churn((void *)5000);
}

static void large_blocks_move_and_grow(void) {
    char *held[8] = {0};
    for (unsigned i = 0, seed = 1; i < 300; i++) {
        size_t at = rand_r(&seed) % COUNT(held), size = (270000 + rand_r(&seed) % 500000) * (1 + i % 4);
        if (i % 3 == 0) free(held[at]), held[at] = NULL;
        EXPECT((held[at] = realloc(held[at], size)));
        held[at][size - 1] = 1;
    }
}

static void read_an_empty_block(void) { *(volatile char *)malloc(number_argument(0)); }
static void free_with_a_size(void) { NAMED(void, free_sized, void *, size_t)(malloc(100), number_argument(0)); }

CASES(CASE(failures_set_errno), CASE(success_leaves_errno_alone), CASE(null_and_zero), CASE(every_alignment),
      CASE(page_aligned_blocks_may_be_protected), CASE(huge_blocks_may_be_freed_read_only),
      CASE(usable_size_is_usable), CASE(large_blocks_move_and_grow),
      CASE(growing_in_tiny_steps_copies_little), CASE(other_names_share_the_heap), CASE(figures_are_true),
      CASE(trim_releases_memory), CASE(read_an_empty_block), CASE(free_with_a_size))
