// A library to preload, which hooks every checked function and counts its calls. Built with
// -DFOREIGN and a version of its own, it must get none.
#include <dlfcn.h>
#include <stdlib.h>

#include "calls.h"

#define NUMBER(name, kind, letters) number_of_##name,
enum { FUNCTIONS(NUMBER) COUNT };

#ifdef FOREIGN
#define BODY(name) abort();
#else
size_t hooked_calls[COUNT];
#define BODY(name)                                                                  \
    void *arguments = __builtin_apply_args();                                       \
    hooked_calls[number_of_##name]++;                                               \
    free(realloc(calloc(1, 30), 300));                                              \
    __builtin_return(__builtin_apply(dlsym(RTLD_NEXT, #name), arguments, 128));
#endif

#define HOOK(name, kind, letters)            \
    long hook_##name() __asm__(#name);       \
    long hook_##name() { BODY(name) }

FUNCTIONS(HOOK)
