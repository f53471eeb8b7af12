// Fills a block, and with TOO_MANY set, one byte more. Built with -DEARLY, it does so as a library loads.
#include <link.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#ifdef EARLY
__attribute__((constructor)) static
#define main early
#endif
// A constructor may run before libc has set `environ`.
int main(int count, char **arguments, char **variables) {
    size_t extra = 0;
    for (; *variables; variables++) extra |= !strcmp(*variables, "TOO_MANY=1");
#ifdef R_DEBUG
    if (!_r_debug.r_version) abort();
#endif
    char *block = malloc(5);
    sprintf(block, "%d", 1234);
    memcpy(block, "hello", 5 + extra);
    _exit(write(1, block, 5) != 5);
}
