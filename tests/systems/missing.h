// What glibc 2.31 or musl does not declare. The preloaded library supplies the functions.
#include <malloc.h>

#define FIGURES(number) { number arena, ordblks, smblks, hblks, hblkhd, usmblks, fsmblks, uordblks, fordblks, keepcost; }

#if !defined __GLIBC__ || __GLIBC_MINOR__ < 33
struct mallinfo2 FIGURES(size_t);
__attribute__((weak)) struct mallinfo2 mallinfo2(void);
#endif

#ifndef __GLIBC__
#include <stdio.h>

enum { M_TRIM_THRESHOLD = -1, M_ARENA_MAX = -8 };
struct mallinfo FIGURES(int);
__attribute__((weak)) struct mallinfo mallinfo(void);
__attribute__((weak)) int malloc_trim(size_t), mallopt(int, int), malloc_info(int, FILE *);
__attribute__((weak)) void malloc_stats(void), *pvalloc(size_t);
#endif
