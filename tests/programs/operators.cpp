// C++'s operators. REPLACE_... builds replace some of them, and -shared makes a plug-in of the cases.
#include <dlfcn.h>

#include <exception>
#include <initializer_list>
#include <new>

#include "scenario.h"

static const std::align_val_t WIDE{256};
static const size_t TOO_MUCH = SIZE_MAX / 4;

// Calls that reached the program's own definitions.
static long own_allocations, own_frees;

// These put a header before each block, so that a call that goes round them is an invalid free.
#if defined REPLACE_SINGLE || defined REPLACE_ARRAY || defined REPLACE_ALIGNED
static void *with_header(size_t size) {
    for (;;) {
        if (char *block = (char *)memalign(256, size + 256)) return own_allocations++, block + 256;
        if (!std::get_new_handler()) throw std::bad_alloc();
        std::get_new_handler()();
    }
}
static void free_with_header(void *block) {
    if (block) own_frees++, free((char *)block - 256);
}
#endif

#if defined REPLACE_SINGLE
void *operator new(size_t size) { return with_header(size); }
void operator delete(void *block) noexcept { free_with_header(block); }
#elif defined REPLACE_ARRAY
void *operator new[](size_t size) { return with_header(size); }
void operator delete[](void *block) noexcept { free_with_header(block); }
#elif defined REPLACE_ALIGNED
void *operator new(size_t size, std::align_val_t) { return with_header(size); }
void operator delete(void *block, std::align_val_t) noexcept { free_with_header(block); }
#elif defined REPLACE_DELETE
void operator delete(void *block) noexcept { own_frees++, free(block); }
#elif defined REPLACE_SIZED_DELETE
void operator delete(void *block, size_t) noexcept { own_frees++, free(block); }
#elif defined REPLACE_NOTHROW_NEW
void *operator new(size_t size, const std::nothrow_t &) noexcept { return own_allocations++, malloc(size + 8); }
#elif defined REPLACE_MALLOC
// A bump allocator, whose blocks no other `free` would accept.
extern "C" {
void *aligned_alloc(size_t align, size_t size) {
    alignas(4096) static char heap[64 * MIB];
    static size_t used;
    size_t start = (used + align) / align * align;
    if (size > sizeof heap - start) return NULL;
    return own_allocations++, used = start + size, heap + start;
}
void *malloc(size_t size) { return aligned_alloc(16, size); }
void *calloc(size_t count, size_t each) { return malloc(count * each); }
void *realloc(void *old, size_t size) { return old ? memmove(malloc(size), old, size) : malloc(size); }
void free(void *block) { own_frees += !!block; }
}
#endif

#ifdef TAKE_ADDRESSES
// Without PIE, this gives each an address inside the executable.
extern "C" void take_addresses(void *volatile *out) {
    *out = (void *)malloc, *out = (void *)free, *out = (void *)(void *(*)(size_t))operator new;
    *out = (void *)(void (*)(void *))operator delete;
}
#endif

static void free_with_a_size(void) {
    ((void (*)(void *, size_t))dlsym(RTLD_DEFAULT, "free_sized"))(malloc(100), number_argument(0));
}

static void *used(void *block, size_t size, size_t align = 16) {
    EXPECT(block && (uintptr_t)block % align == 0);
    return memset(block, 1, size);
}

static void every_pair(void) {
    using std::nothrow;
    own_allocations = own_frees = 0;
    for (size_t size : {0, 1, 24, 1000, 70000, 1000000}) {
        operator delete(used(operator new(size), size));
        operator delete(used(operator new(size), size), size);
        operator delete(used(operator new(size, nothrow), size), nothrow);
        operator delete[](used(operator new[](size), size));
        operator delete[](used(operator new[](size), size), size);
        operator delete[](used(operator new[](size, nothrow), size), nothrow);
        operator delete(used(operator new(size, WIDE), size, 256), WIDE);
        operator delete(used(operator new(size, WIDE), size, 256), size, WIDE);
        operator delete(used(operator new(size, WIDE, nothrow), size, 256), WIDE, nothrow);
        operator delete[](used(operator new[](size, WIDE), size, 256), WIDE);
        operator delete[](used(operator new[](size, WIDE), size, 256), size, WIDE);
        operator delete[](used(operator new[](size, WIDE, nothrow), size, 256), WIDE, nothrow);
    }
    long allocations = own_allocations, frees = own_frees;
    operator delete(nullptr), operator delete[](nullptr, size_t{8}), operator delete(nullptr, WIDE);
    printf("%ld %ld\n", allocations, frees);
}

static void c_calls_follow_a_replaced_malloc(void) {
    extern void free_sized(void *, size_t) __asm__("free_sized") __attribute__((weak));
    free_sized(reallocarray(malloc(8), 10, 10), 100);
    EXPECT(own_frees == 1);
}

static bool throws_bad_alloc(void *(*allocate)()) {
    try {
        allocate();
    } catch (const std::bad_alloc &error) {
        return !strcmp(error.what(), "std::bad_alloc");
    }
    return false;
}

static void expect_every_new_to_fail(void (*before_each)()) {
    using std::nothrow;
    EXPECT((before_each(), throws_bad_alloc([] { return operator new(TOO_MUCH); })));
    EXPECT((before_each(), throws_bad_alloc([] { return operator new[](TOO_MUCH); })));
    EXPECT((before_each(), throws_bad_alloc([] { return operator new(TOO_MUCH, WIDE); })));
    EXPECT((before_each(), throws_bad_alloc([] { return operator new[](TOO_MUCH, WIDE); })));
    EXPECT((before_each(), !operator new(TOO_MUCH, nothrow)));
    EXPECT((before_each(), !operator new[](TOO_MUCH, nothrow)));
    EXPECT((before_each(), !operator new(TOO_MUCH, WIDE, nothrow)));
    EXPECT((before_each(), !operator new[](TOO_MUCH, WIDE, nothrow)));
}

static void failure_throws(void) { expect_every_new_to_fail([] {}); }

static int handled;

static void handler_runs_until_it_gives_up(void) {
    expect_every_new_to_fail([] { std::set_new_handler([] { if (++handled % 3 == 0) std::set_new_handler(nullptr); }); });
    EXPECT(handled >= 7 * 3);
}

static void handler_may_throw(void) {
    struct counted : std::bad_alloc {
        ~counted() { handled++; }
    };
    expect_every_new_to_fail([] { std::set_new_handler([] { throw counted(); }); });
    EXPECT(handled >= 7 && !std::uncaught_exceptions());
}

static void handler_may_make_room(void) {
    static rlimit roomy;
    EXPECT(!getrlimit(RLIMIT_AS, &roomy));
    std::set_new_handler([] { handled++, setrlimit(RLIMIT_AS, &roomy); });
    rlimit tight{MIB, roomy.rlim_max};
    EXPECT(!setrlimit(RLIMIT_AS, &tight));
    operator delete[](operator new[](500 * MIB), 500 * MIB);
    EXPECT(!setrlimit(RLIMIT_AS, &tight));
    operator delete(operator new(900 * MIB, std::nothrow), 900 * MIB);
    EXPECT(handled == 2);
}

static void delete_with_a_size(void) { operator delete(operator new(100), number_argument(0)); }
static void array_with_single_delete(void) { operator delete(operator new[](100)); }
static void malloc_with_delete(void) { operator delete(malloc(100)); }
static void new_with_free(void) { free(operator new(100)); }

CASES(CASE(every_pair), CASE(c_calls_follow_a_replaced_malloc), CASE(failure_throws),
      CASE(handler_runs_until_it_gives_up), CASE(handler_may_throw), CASE(handler_may_make_room),
      CASE(delete_with_a_size), CASE(array_with_single_delete), CASE(malloc_with_delete), CASE(new_with_free),
      CASE(free_with_a_size))

extern "C" int run_as_plugin(char **argv) { return main(2, argv); }
extern "C" int *make_in_plugin() { return new int; }
extern "C" void delete_in_plugin(int *made) { delete made; }
