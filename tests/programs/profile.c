// Programs whose heap profiles are known.
#include <dlfcn.h>
#include <fcntl.h>

#include "scenario.h"

// A function that stays on the stack, under its own name.
#define SITE __attribute__((noinline, noclone))

SITE void small_blocks(void) { for (size_t i = 0; i < 100 * MIB / 64; i++) EXPECT(malloc(64)); }
SITE void pages(void) { for (size_t i = 0; i < 50 * MIB / 4096; i++) EXPECT(malloc(4096)); }
SITE void large_blocks(void) { for (size_t i = 0; i < 25; i++) EXPECT(malloc(MIB)); }
SITE void short_lived(void) { for (size_t i = 0; i < 100 * MIB / 1000; i++) free(malloc(1000)); }

static void three_sites(void) { small_blocks(), pages(), large_blocks(), short_lived(); }

SITE void *first(size_t size) { return malloc(size); }
SITE void *resized(void *block, size_t size) { return realloc(block, size); }
SITE void refused(void *block) { EXPECT(!realloc(block, (size_t)1 << 60)); }
SITE void *aligned(size_t size) { return aligned_alloc(64, size); }
SITE void *zeroed(size_t size) { return calloc(2, size / 2); }

// Leaves 1000 blocks of each site, which `resized` has grown in place, moved and shrunk.
static void every_call(void) {
    for (int i = 0; i < 1000; i++) {
        refused(first(100));
        EXPECT(resized(resized(resized(first(200), 201), 6000), 300) && aligned(128) && zeroed(400));
        free(aligned(128)), free(zeroed(400)), resized(first(200), 0);
    }
}

SITE void *in_parent(void) { return malloc(4 * MIB); }
SITE void *in_child(void) { return malloc(8 * MIB); }
SITE void *after_the_fork(void) { return malloc(2 * MIB); }

static void *churn_for_ever(void *unused) {
    for (;;) churn((void *)1000);
}

// The child frees one of the two blocks that it inherits. Prints the parent's ID, then the child's.
static void forks(void) {
    void *blocks[] = {in_parent(), in_parent()};
    pid_t child = fork();
    if (!child) free(blocks[0]), in_child(), exit(0);
    expect_success(child);
    after_the_fork();
    printf("%d %d", getpid(), child);
}

static void forks_among_threads(void) {
    start_thread(churn_for_ever, NULL), start_thread(churn_for_ever, NULL);
    for (int i = 0; i < 20; i++) {
        pid_t child = fork();
        if (!child) churn((void *)100), _exit(0);
        expect_success(child);
    }
}

// Loads each library in turn under the one path that comes first, and so at the same address.
static void reloads(void) {
    for (char **build = arguments + 3; *build; build++) {
        unlink(arguments[2]);
        EXPECT(!symlink(*build, arguments[2]));
        void *library = dlopen(arguments[2], RTLD_NOW);
        EXPECT(library && ((void *(*)(void))dlsym(library, "entry"))() && !dlclose(library));
    }
}

static void many_blocks(void) { for (size_t i = number_argument(0); i; i--) first(16); }

// Says that it is ready, and works until its input is closed.
static void serves(void) {
    large_blocks();
    start_thread(churn_for_ever, NULL), start_thread(churn_for_ever, NULL);
    EXPECT(write(1, "\n", 1) == 1);
    getchar();
}

// Writes its profile to the file that is named, and prints the answer.
static void writes(void) {
    int (*write_profile)(int) = dlsym(RTLD_DEFAULT, "guarder_write_profile");
    large_blocks();
    printf("%d", write_profile(open(arguments[2], O_WRONLY | O_CREAT, 0600)));
}

void *oddly_named(void) __asm__("\"</text><script>a;b & 12\"");
SITE void *oddly_named(void) { return malloc(2 * MIB); }
static void odd_name(void) { EXPECT(oddly_named()); }

CASES(CASE(three_sites), CASE(every_call), CASE(forks), CASE(forks_among_threads), CASE(reloads),
      CASE(many_blocks), CASE(serves), CASE(writes), CASE(odd_name))
