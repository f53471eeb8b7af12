// Heaps that a tool reads from end to end.
#include <signal.h>

#include "scenario.h"

enum { BLOCKS = 20000 };

// Each block starts with a text that is nowhere else in the process.
static void fill(void) {
    for (int i = 0; i < BLOCKS; i++) {
        char *block = malloc(100);
        for (int at = 0; at < 12; at++) block[at] = "mjwf!cmpdl!$"[at] - 1;
    }
}

static void stop_for_the_debugger(void) { fill(), raise(SIGTRAP); }

// As a conservative collector looks for roots.
static void read_every_writable_mapping(void) {
    static char maps[16 * MIB];
    fill();
    EXPECT(fread(maps, 1, sizeof maps - 1, fopen("/proc/self/maps", "r")) < sizeof maps - 1);
    size_t found = 0;
    for (char *line = strtok(maps, "\n"); line; line = strtok(NULL, "\n")) {
        char *start, *end, access[5];
        EXPECT(sscanf(line, "%p-%p %4s", &start, &end, access) == 3);
        if (strcmp(access, "rw-p")) continue;
        for (char *at = start; at < end; at += 16) found += at[0] == 'l' && at[5] == 'b' && at[11] == '#';
    }
    EXPECT(found >= BLOCKS);
}

CASES(CASE(stop_for_the_debugger), CASE(read_every_writable_mapping))
