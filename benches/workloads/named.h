// The main function of a program that holds several workloads.
#pragma once
#include <stdio.h>
#include <string.h>

struct workload { const char *name; void (*run)(void); };

// Runs the workload that the one argument names. The list ends with an empty entry.
static int run_named(const struct workload *list, int argc, char **argv) {
    for (const struct workload *it = list; argc == 2 && it->name; it++)
        if (!strcmp(argv[1], it->name)) {
            it->run();
            puts("done");
            return 0;
        }
    fprintf(stderr, "usage: %s ", argv[0]);
    for (; list->name; list++) fprintf(stderr, "%s%c", list->name, list[1].name ? '|' : '\n');
    return 2;
}
