// What the test programs share, in C and C++: a table of named cases, and a view of the process.
//
//     static void double_free(void) { ... }
//     CASES(CASE(double_free), CASE(control))
#pragma once
#include <errno.h>
#include <malloc.h>
#include <pthread.h>
#include <stddef.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#define KIB ((size_t)1 << 10)
#define MIB ((size_t)1 << 20)
#define COUNT(array) (sizeof(array) / sizeof *(array))
#define EXPECT(condition) ((condition) ? (void)0 : fail(__FILE__, __LINE__, #condition))

struct test_case { const char *name; void (*run)(void); };
#define CASE(function) {#function, function}

// Defines `main`, which runs the case named by the first argument, or lists them all.
#define CASES(...)                                               \
    int main(int argc, char **argv) {                            \
        static const struct test_case cases[] = {__VA_ARGS__};   \
        return dispatch(cases, COUNT(cases), argv);              \
    }

// The program's `argv`: a case's own arguments start at index 2.
static char **arguments;

static void fail(const char *file, int line, const char *condition) {
    char text[512];
    write(2, text, snprintf(text, sizeof text, "%.200s:%d: expected %.250s\n", file, line, condition));
    _exit(1);
}

static int dispatch(const struct test_case *cases, size_t count, char **argv) {
    arguments = argv;
    for (size_t i = 0; i < count; i++) {
        if (!argv[1]) puts(cases[i].name);
        else if (!strcmp(argv[1], cases[i].name)) return cases[i].run(), 0;
    }
    EXPECT(!argv[1] && "a known case");
    return 0;
}

// A case's own argument, counted from 0, as a number.
static size_t number_argument(int index) { return strtoull(arguments[2 + index], NULL, 0); }

static size_t resident_mib(void) {
    size_t pages = 0;
    FILE *statm = fopen("/proc/self/statm", "r");
    EXPECT(statm && fscanf(statm, "%*u %zu", &pages) == 1);
    fclose(statm);
    return pages * getpagesize() / MIB;
}

static size_t status_kib(const char *field) {
    size_t kib = SIZE_MAX;
    FILE *status = fopen("/proc/self/status", "r");
    for (char line[256]; fgets(line, sizeof line, status);)
        if (!strncmp(line, field, strlen(field))) kib = atol(line + strlen(field));
    fclose(status);
    EXPECT(kib != SIZE_MAX);
    return kib;
}

// Under qemu-user, threads and forks are slow, and resident memory is the emulator's.
static int emulated(void) { return !!getenv("GUARDER_TEST_QEMU"); }

static size_t mapping_count(void) {
    size_t lines = 0;
    FILE *maps = fopen("/proc/self/maps", "r");
    EXPECT(maps);
    for (int c; (c = getc(maps)) != EOF;) lines += c == '\n';
    fclose(maps);
    return lines;
}

static int is_filled(const void *block, size_t size, char byte) {
    const char *bytes = (const char *)block;
    return !size || (bytes[0] == byte && !memcmp(bytes, bytes + 1, size - 1));
}

// Allocates and frees mixed sizes up to 2 MiB. Every block is checked for zeroes, then dirtied.
static void *churn(void *rounds) {
    void *held[64] = {0};
    unsigned seed = (uintptr_t)held;
    for (uintptr_t i = 0; i < (uintptr_t)rounds; i++) {
        size_t most = i % 16 ? 600 : i % 256 ? 70000 : 2 * MIB;
        size_t at = rand_r(&seed) % COUNT(held), size = 1 + rand_r(&seed) % most;
        free(held[at]);
        EXPECT((held[at] = calloc(1, size)) && is_filled(held[at], size, 0));
        memset(held[at], 0xAB, size);
    }
    for (size_t i = 0; i < COUNT(held); i++) free(held[i]);
    return NULL;
}

static pthread_t start_thread(void *(*body)(void *), void *argument) {
    pthread_t thread;
    EXPECT(!pthread_create(&thread, NULL, body, argument));
    return thread;
}

static void run_thread(void *(*body)(void *), void *argument) {
    EXPECT(!pthread_join(start_thread(body, argument), NULL));
}

static void expect_success(pid_t child) {
    int status;
    EXPECT(child > 0 && waitpid(child, &status, 0) == child && status == 0);
}

// Starts this case again in a new process image, so that limits set so far hold from its first instruction.
static void restart_once(void) {
    if (getenv("SCENARIO_RESTARTED")) return;
    setenv("SCENARIO_RESTARTED", "1", 1);
    execv(arguments[0], arguments);
    EXPECT(!"execv");
}
