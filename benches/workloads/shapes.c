// Habits of ordinary programs that cost little on glibc, and can cost a hardened allocator dearly.
// Usage: shapes NAME
#include <malloc.h>
#include <stdio.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "named.h"
#include "sizes.h"

enum { KIB = 1 << 10, MIB = 1 << 20 };

static uint64_t seed = 1;

static size_t between(size_t low, size_t high) { return low + next(&seed) % (high - low); }

// What a server keeps for its whole life: a list of small records.
static void load_records(int count) {
    static void *volatile newest;
    while (count--) {
        void **record = (void **)used(between(16, 416));
        *record = newest;
        newest = record;
    }
}

static void answer(void) {
    enum { FIELDS = 48 };
    char *fields[FIELDS];
    for (int i = 0; i < FIELDS; i++) fields[i] = used(between(16, 2 * KIB));
    for (int i = FIELDS; i--;) free(fields[i]);
}

// Video frames that the program fills with zeroes itself, in place of calling calloc.
static void zeroed(void) {
    enum { POOL = 12 };
    char *frames[POOL] = {0};
    for (int i = 0; i < 500; i++) {
        char **frame = &frames[between(0, POOL)];
        size_t size = between(4 * MIB, 20 * MIB);
        free(*frame);
        *frame = memset(used(size), 0, size);
    }
    for (int i = 0; i < POOL; i++) free(frames[i]);
}

// Each request gets a buffer for the longest possible reply, and writes a short one.
static void scratch(void) {
    for (int request = 0; request < 50000; request++) {
        size_t size = 64 * KIB << between(0, 5);
        char *reply = malloc(size);
        if (!reply) abort();
        snprintf(reply, size, "200 OK %d", request);
        answer();
        free(reply);
    }
}

// A big parent forks a worker for each request.
static void forks(void) {
    load_records(1000000);
    for (int request = 0, status; request < 100; request++) {
        pid_t worker = fork();
        if (worker == 0) {
            answer();
            _exit(0);
        }
        if (worker < 0 || waitpid(worker, &status, 0) < 0 || status) abort();
    }
}

// The size of a big heap is read for a dashboard, every hundred requests.
static void polled(void) {
    load_records(1000000);
    for (int reading = 0; reading < 500; reading++) {
        for (int request = 0; request < 100; request++) answer();
        mallinfo2();
    }
}

// The program asks for free memory to be given back after every request.
static void trimmed(void) {
    load_records(100000);
    for (int request = 0; request < 10000; request++) {
        answer();
        malloc_trim(0);
    }
}

// A cache with no limit but that on address space. It drops its oldest entries when malloc fails.
static void evicting(void) {
    struct entry { struct entry *newer; char text[1000]; } *oldest = NULL, **end = &oldest;
    if (setrlimit(RLIMIT_AS, &(struct rlimit){256 * MIB, 256 * MIB})) abort();
    for (int i = 0; i < 200000; i++) {
        struct entry *added;
        while (!(added = malloc(between(KIB, 9 * KIB)))) {
            struct entry *dropped = oldest;
            if (!dropped || !(oldest = dropped->newer)) abort();
            free(dropped);
        }
        *added = (struct entry){.text = "cached"};
        *end = added;
        end = &added->newer;
    }
    for (struct entry *newer; oldest; oldest = newer) {
        newer = oldest->newer;
        free(oldest);
    }
}

int main(int argc, char **argv) {
    static const struct workload shapes[] = {
        {"zeroed", zeroed},   {"scratch", scratch},   {"forks", forks}, {"polled", polled},
        {"trimmed", trimmed}, {"evicting", evicting}, {0},
    };
    return run_named(shapes, argc, argv);
}
