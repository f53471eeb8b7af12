// One call that comes upon much damage. Each case's argument is how many freed blocks it spoils.
#define _GNU_SOURCE
#include <dlfcn.h>

#include "scenario.h"

static char *blocks[8000];
static size_t reported;

// Uses the heap, so the call that found the faults must have let go of the thread's lists.
static void count(const void *fault) {
    reported++;
    for (size_t size = 1; size < 2000; size += 50) free(malloc(size));
}

// The blocks of a partition that is not used again are checked only as their pages go.
static void spoil_freed_blocks(int after_release) {
    void (*set_hook)(void (*)(const void *)) = dlsym(RTLD_DEFAULT, "guarder_set_fault_hook");
    void *(*malloc_in)(uint16_t, size_t) = dlsym(RTLD_DEFAULT, "guarder_malloc_in");
    size_t (*object_size)(const void *) = dlsym(RTLD_DEFAULT, "guarder_object_size");
    EXPECT(set_hook && malloc_in && object_size);
    set_hook(count);
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT((blocks[i] = malloc_in(1, 5000)));
    // Blocks that stay live keep their bags mapped, so the stray writes do not fault.
    size_t spoilt = 0, wanted = number_argument(0);
    char *victims[64], *keepers[64];
    for (size_t i = 0; i < COUNT(blocks) && spoilt < wanted; i += 100) {
        for (size_t j = 1; j < COUNT(blocks); j += 2) {
            uintptr_t a = (uintptr_t)blocks[i], b = (uintptr_t)blocks[j];
            if (!a || !b || a >> 16 != b >> 16 || (a > b ? a - b : b - a) < 16 * KIB) continue;
            victims[spoilt] = blocks[i], keepers[spoilt++] = blocks[j];
            blocks[j] = NULL;
            break;
        }
    }
    EXPECT(spoilt == wanted);
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    if (after_release) malloc_trim(0);
    for (size_t i = 0; i < spoilt; i++) {
        EXPECT(object_size(victims[i]) == 0);
        *(volatile char *)victims[i] ^= 1;
    }
    for (size_t i = 0; i < spoilt; i++) free(keepers[i]);
}

static void one_trim_reports_each(void) {
    spoil_freed_blocks(0);
    malloc_trim(0);
    EXPECT(reported == number_argument(0));
}

static void unmapping_at_a_limit_reports_each(void) {
    spoil_freed_blocks(1);
    struct rlimit limit;
    EXPECT(!getrlimit(RLIMIT_AS, &limit));
    limit.rlim_cur = 256 * MIB;
    EXPECT(!setrlimit(RLIMIT_AS, &limit));
    while (malloc(MIB)) {}
    EXPECT(reported == number_argument(0));
}

static void tally(const void *fault) { reported++; }

static void a_steady_overflow_costs_no_memory(void) {
    void (*set_hook)(void (*)(const void *)) = dlsym(RTLD_DEFAULT, "guarder_set_fault_hook");
    set_hook(tally);
    size_t before = resident_mib();
    for (size_t i = 0; i < 30000; i++) {
        volatile char *block = malloc(1000);
        block[999 + !!number_argument(0)] ^= 1;
        free((char *)block);
    }
    EXPECT(reported == 30000 * !!number_argument(0) && resident_mib() < before + 12);
}

CASES(CASE(a_steady_overflow_costs_no_memory), CASE(one_trim_reports_each), CASE(unmapping_at_a_limit_reports_each))
