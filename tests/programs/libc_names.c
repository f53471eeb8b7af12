// Reaches for the C library's own `malloc` family. Built with -DPLUGIN, it is the library that it loads.
#ifdef PLUGIN
#include <dlfcn.h>
#include <stdlib.h>

void *make_in_plugin(void) { return aligned_alloc(64, 64); }
void free_in_plugin(void *block) { free(block); }
void *malloc_after_plugin(size_t size) { return ((typeof(&malloc))dlsym(RTLD_NEXT, "malloc"))(size); }

#else
#include <dlfcn.h>
#include <gnu/lib-names.h>
#include <link.h>

#include "scenario.h"

#define LIBC(name) ((typeof(&name))dlsym(dlopen(LIBC_SO, RTLD_LAZY), #name))
#define IN_PLUGIN(name) ((typeof(&name))dlsym(dlopen(getenv("PLUGIN"), RTLD_LAZY | RTLD_DEEPBIND), #name))

void *make_in_plugin(void);
void free_in_plugin(void *block);
void *__libc_malloc(size_t size);

#ifdef OWN_MALLOC
void *malloc(size_t size) { return __libc_malloc(size); }
#endif

static void blocks_pass_to_and_from_libcs_functions(void) {
    void *blocks[] = {
        LIBC(malloc)(5),      LIBC(calloc)(1, 5),    LIBC(realloc)(malloc(1), 5), LIBC(aligned_alloc)(64, 5),
        LIBC(valloc)(5),      LIBC(memalign)(64, 5), LIBC(pvalloc)(5),            LIBC(reallocarray)(malloc(1), 1, 5),
        NULL,
    };
    EXPECT(!LIBC(posix_memalign)(&blocks[COUNT(blocks) - 1], 64, 5));
    for (size_t i = 0; i < COUNT(blocks); i++) {
        EXPECT(malloc_usable_size(blocks[i]) >= 5 && malloc_usable_size(blocks[i]) == LIBC(malloc_usable_size)(blocks[i]));
        free(blocks[i]);
    }
    LIBC(free)(strdup("text"));
}

// The argument is how often the library frees one block.
static void a_deeply_bound_library_frees(void) {
    typeof(&free_in_plugin) release = IN_PLUGIN(free_in_plugin);
    free(IN_PLUGIN(make_in_plugin)());
    void *block = malloc(100);
    for (size_t i = 0; i < number_argument(0); i++) release(block);
}

// No `dlopen` comes first.
static void a_later_library_finds_our_malloc(void) {
    void *(*next_malloc)(size_t) = dlsym(RTLD_DEFAULT, "malloc_after_plugin");
    free(next_malloc(10));
}

static void *early_block;

#ifdef EARLY
// Comes before the constructor of a guarder that is linked from the archive.
__attribute__((constructor(101))) static void make_early(void) { early_block = IN_PLUGIN(make_in_plugin)(); }
#endif

static void the_library_frees_its_own_block(void) {
    IN_PLUGIN(free_in_plugin)(early_block ?: IN_PLUGIN(make_in_plugin)());
}

static void libcs_malloc_is_its_own(void) {
    Dl_info module;
    EXPECT(dladdr(LIBC(malloc), &module) && strstr(module.dli_fname, LIBC_SO));
}

// The argument is how many bytes of the symbol to write.
static void write_to_a_symbol_of_libc(void) {
    Dl_info module;
    char *symbol;
    EXPECT(dladdr1(LIBC(qsort), &module, (void **)&symbol, RTLD_DL_SYMENT) && symbol);
    memset(symbol, *symbol, number_argument(0));
}

static void load_guarder_late(void) {
    EXPECT(dlopen(arguments[2], RTLD_NOW | RTLD_GLOBAL));
    libcs_malloc_is_its_own();
}

CASES(CASE(blocks_pass_to_and_from_libcs_functions), CASE(a_deeply_bound_library_frees),
      CASE(the_library_frees_its_own_block), CASE(libcs_malloc_is_its_own), CASE(write_to_a_symbol_of_libc),
      CASE(load_guarder_late), CASE(a_later_library_finds_our_malloc))
#endif
