// A library that leaves a block of SIZE bytes behind.
#include <stdlib.h>

void *entry(void) { return malloc(SIZE); }
