// Allocation patterns with almost no other work. Usage: patterns NAME
#include <pthread.h>
#include <sched.h>
#include <stdatomic.h>

#include "named.h"
#include "sizes.h"

static void replace_at_random(uint64_t seed, size_t live, long rounds) {
    char **slots = calloc(live, sizeof *slots);
    for (long i = 0; i < rounds; i++) {
        size_t at = next(&seed) % live;
        free(slots[at]);
        slots[at] = used(skewed_size(&seed, 9));
    }
    for (size_t i = 0; i < live; i++) free(slots[i]);
    free(slots);
}

static void on_two_threads(void *(*first)(void *), void *(*second)(void *)) {
    pthread_t other;
    pthread_create(&other, NULL, first, (void *)1);
    second((void *)2);
    pthread_join(other, NULL);
}

static void pair(void) {
    for (long i = 0; i < 20000000; i++) free(used(16 + (i & 3) * 24));
}

static void *churn_thread(void *seed) {
    replace_at_random((uintptr_t)seed, 20000, 8000000);
    return NULL;
}
static void churn(void) { churn_thread(NULL); }
static void churn2(void) { on_two_threads(churn_thread, churn_thread); }

static void build(void) {
    enum { COUNT = 2000000 };
    char **all = malloc(COUNT * sizeof *all);
    uint64_t seed = 1;
    for (int round = 0; round < 3; round++) {
        for (int i = 0; i < COUNT; i++) all[i] = used(8 + skewed_size(&seed, 5));
        for (int i = 0; i < COUNT; i++) free(all[i]);
    }
    free(all);
}

enum { RING = 4096, MESSAGES = 5000000 };
static _Atomic(char *) ring[RING];
static void *produce(void *seed) {
    uint64_t state = (uintptr_t)seed;
    for (long i = 0; i < MESSAGES; i++) {
        char *message = used(16 + next(&state) % 240);
        while (atomic_load_explicit(&ring[i % RING], memory_order_acquire)) sched_yield();
        atomic_store_explicit(&ring[i % RING], message, memory_order_release);
    }
    return NULL;
}
static void *consume(void *unused) {
    for (long i = 0; i < MESSAGES; i++) {
        char *message;
        while (!(message = atomic_load_explicit(&ring[i % RING], memory_order_acquire))) sched_yield();
        atomic_store_explicit(&ring[i % RING], NULL, memory_order_release);
        free(message);
    }
    return unused;
}
static void handoff(void) { on_two_threads(produce, consume); }

static void *brief_thread(void *seed) {
    replace_at_random((uintptr_t)seed, 100, 1000);
    return NULL;
}
static void spawn(void) {
    for (int i = 0; i < 2000; i++) on_two_threads(brief_thread, brief_thread);
}

// I/O buffers of 4 KiB to 256 KiB, filled whole.
static void buffers(void) {
    char *slots[32] = {0};
    uint64_t seed = 1;
    for (int i = 0; i < 300000; i++) {
        size_t at = next(&seed) % 32, size = 512 * skewed_size(&seed, 6);
        free(slots[at]);
        slots[at] = memset(used(size), 2, size);
    }
    for (int i = 0; i < 32; i++) free(slots[i]);
}

// Vectors that grow by half, most to 4 KiB and a few to 32 MiB.
static void grow(void) {
    for (int i = 0; i < 200000; i++) {
        size_t limit = i % 20000 ? 4096 : 32 << 20, filled = 0;
        char *vector = NULL;
        for (size_t size = 16; size < limit; filled = size, size += size / 2) {
            if (!(vector = realloc(vector, size))) abort();
            memset(vector + filled, 3, size - filled);
        }
        free(vector);
    }
}

// Images of 5 to 25 MiB, replaced at random and filled whole.
static void large(void) {
    char *slots[20] = {0};
    uint64_t seed = 1;
    for (int i = 0; i < 200; i++) {
        size_t at = next(&seed) % 20, size = (5 << 20) + next(&seed) % (20 << 20);
        free(slots[at]);
        slots[at] = memset(used(size), 4, size);
    }
    for (int i = 0; i < 20; i++) free(slots[i]);
}

int main(int argc, char **argv) {
    static const struct workload patterns[] = {
        {"pair", pair},       {"churn", churn}, {"churn2", churn2},   {"build", build},
        {"handoff", handoff}, {"spawn", spawn}, {"buffers", buffers}, {"grow", grow},
        {"large", large},     {0},
    };
    return run_named(patterns, argc, argv);
}
