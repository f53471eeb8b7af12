// A libFuzzer target with a write after free, for the recipe in docs/debugging.md.
#include <guarder.h>
#include <stdlib.h>

static void parse(const uint8_t *data, size_t size) {
    volatile int *depth = calloc(1, sizeof *depth);
    free((void *)depth);
    if (size > 1 && data[0] == '(' && data[1] == ')') *depth = -1;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size) {
    parse(data, size);
    guarder_check_heap(); // Finds the damage while the fuzzer still holds the input that did it.
    return 0;
}
