// A library that copies and reads while the loader relocates it, which is before a preloaded one's turn.
#include <fcntl.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

static char text[16], *end, zero = 1;
static wchar_t wide[4];

static void nothing(void) {}

static void *choose(void) {
    memmove(memcpy(memset(text, 0, 8), "early", 5) + 1, text, 5);
    end = stpcpy(strncat(text, " birds", 5) + 11, "s");
    wcsncpy(wmemset(wide, L'w', 4), L"a", 3);
    read(open("/dev/zero", O_RDONLY), &zero, 1);
    return nothing;
}

static void chosen(void) __attribute__((ifunc("choose")));

__attribute__((constructor)) static void check(void) {
    chosen();
    if (strcmp(text, "eearly birds") || end != text + 12 || wmemcmp(wide, L"a\0\0w", 4) || zero) __builtin_trap();
}
