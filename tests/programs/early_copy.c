// A library that copies while the loader relocates it, which is before a preloaded one's turn.
#include <string.h>

static char text[8];

static void nothing(void) {}

static void *choose(void) {
    memmove(memcpy(memset(text, 0, 8), "early", 5) + 1, text, 5);
    return nothing;
}

static void chosen(void) __attribute__((ifunc("choose")));

__attribute__((constructor)) static void check(void) {
    chosen();
    if (strcmp(text, "eearly")) __builtin_trap();
}
