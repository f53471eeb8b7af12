// A library to preload, which hooks the copying functions and allocates in each.
#include <dlfcn.h>
#include <stdlib.h>

size_t hooked_calls[6];

#define HOOK(index, name)                                                \
    void *hook_##name(void *, size_t, size_t, size_t) __asm__(#name);    \
    void *hook_##name(void *to, size_t second, size_t len, size_t room) { \
        hooked_calls[index]++;                                           \
        free(realloc(calloc(1, 30), 300));                               \
        typeof(&hook_##name) next = dlsym(RTLD_NEXT, #name);             \
        return next(to, second, len, room);                              \
    }

HOOK(0, memcpy) HOOK(1, memmove) HOOK(2, memset)
HOOK(3, __memcpy_chk) HOOK(4, __memmove_chk) HOOK(5, __memset_chk)
