// `fork` among busy threads and other libraries' handlers.
#include <signal.h>
#include <sys/time.h>

#include "seccomp.h"

static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;
static void lock(void) { pthread_mutex_lock(&library_lock); }
static void unlock(void) { pthread_mutex_unlock(&library_lock); }
static void allocate(void) { free(malloc(100)), free(malloc(MIB)); }

enum { CHILDREN = 6, DRAWS = 8 };
static void *drawn[DRAWS];
static void draw(void) {
    for (int i = 0; i < DRAWS; i++) drawn[i] = malloc(number_argument(0));
}

// Registers handlers before any constructor has run, and before the first allocation.
static void earliest(int argc, char **argv) {
    if (argc < 2) return;
    if (!strcmp(argv[1], "handlers_allocate")) pthread_atfork(allocate, allocate, allocate);
    if (!strcmp(argv[1], "heap_starts_inside_fork")) pthread_atfork(allocate, allocate, allocate);
    if (!strcmp(argv[1], "many_handlers_before_the_first_call"))
        for (int i = 0; i < 100; i++) pthread_atfork(allocate, NULL, NULL);
    if (!strcmp(argv[1], "handler_waits_for_a_thread_that_allocates")) pthread_atfork(lock, unlock, unlock);
    if (!strcmp(argv[1], "a_stalled_fork_lets_others_allocate")) pthread_atfork(lock, unlock, unlock);
    if (!strcmp(argv[1], "children_draw_their_own_addresses")) pthread_atfork(NULL, draw, draw);
}
__attribute__((section(".preinit_array"), used)) static void *const run_earliest = earliest;

static void *fork_repeatedly(void *times) {
    for (uintptr_t i = 0; i < (emulated() ? 2 : (uintptr_t)times); i++) {
        void *inherited = malloc(1 + i * 50);
        pid_t child = fork();
        if (!child) free(inherited), churn((void *)100), malloc_trim(0), _exit(0);
        expect_success(child);
        free(inherited);
    }
    return NULL;
}

static void handlers_allocate(void) {
    allocate();
    pthread_atfork(allocate, allocate, allocate);
    for (int i = 0; i < 3; i++) start_thread(churn, (void *)-1);
    fork_repeatedly((void *)40);
}

// The handlers make the first calls of the process, inside `fork`.
static void heap_starts_inside_fork(void) {
    pid_t child = fork();
    run_thread(churn, (void *)1000);
    if (child) expect_success(child);
}

// From the 49th on, glibc allocates to store a handler, under a lock.
static void many_handlers_before_the_first_call(void) { fork_repeatedly((void *)2); }

static void threads_fork_at_once(void) {
    pthread_t threads[4];
    for (size_t i = 0; i < COUNT(threads); i++) threads[i] = start_thread(fork_repeatedly, (void *)20);
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

static void *allocate_under_the_lock(void *unused) {
    for (;; usleep(50)) lock(), usleep(200), allocate(), unlock();
}

static void handler_waits_for_a_thread_that_allocates(void) {
    start_thread(allocate_under_the_lock, NULL);
    fork_repeatedly((void *)40);
}

static void *allocate_under_a_stream_lock(void *unused) {
    for (;; usleep(50)) flockfile(stdout), usleep(200), allocate(), funlockfile(stdout);
}
static void *flush_all_streams(void *unused) {
    for (;; usleep(50)) fflush(NULL);
}

// `fork` takes the list of streams, whose holder waits for a stream, whose holder allocates.
static void streams_are_busy(void) {
    start_thread(allocate_under_a_stream_lock, NULL), start_thread(flush_all_streams, NULL);
    fork_repeatedly((void *)40);
    _exit(0);
}

static void children_start_threads_and_fork_again(void) {
    run_thread(churn, (void *)1000);
    for (int generation = 0; generation < 4; generation++) {
        pid_t child = fork();
        if (child) expect_success(child), _exit(0);
        run_thread(churn, (void *)1000), fflush(NULL), churn((void *)1000);
    }
}

// The first draws are made inside a fork handler. Eight alike by chance is out of the question.
static void children_draw_their_own_addresses(void) {
    if (number_argument(1)) refuse_call(SYS_getrandom, ENOSYS), restart_once();
    for (int i = 0; i < 1000; i++) free(malloc(number_argument(0)));
    void *(*seen)[DRAWS] = mmap(NULL, 4096, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_ANONYMOUS, -1, 0);
    int first_draws_alike = 0;
    for (int i = 0; i < CHILDREN; i++) {
        pid_t child = fork();
        if (!child) memcpy(seen[i], drawn, sizeof drawn), _exit(0);
        expect_success(child);
        first_draws_alike += seen[i][0] == drawn[0];
        EXPECT(memcmp(seen[i], drawn, sizeof drawn));
        for (int j = 0; j < i; j++) EXPECT(memcmp(seen[i], seen[j], sizeof drawn));
    }
    EXPECT(first_draws_alike < CHILDREN - 1);
}

static volatile sig_atomic_t forks, is_child;

static void fork_and_wait(int signal) {
    int saved = errno;
    pid_t child = fork();
    if (child) expect_success(child), forks++;
    else if (number_argument(0)) is_child = 1;
    else _exit(0);
    errno = saved;
}

// The argument is whether each child returns into the interrupted call, and goes on allocating.
static void fork_in_a_signal_handler(void) {
    signal(SIGVTALRM, fork_and_wait);
    EXPECT(!setitimer(ITIMER_VIRTUAL, &(struct itimerval){{0, 1000}, {0, 1000}}, NULL));
    while (forks < (emulated() ? 10 : 200) && !is_child) churn((void *)300);
    if (is_child) churn((void *)300), _exit(0);
}

static void *allocate_once_fork_waits(void *started) {
    lock(), pthread_barrier_wait(started), usleep(20000), allocate(), unlock();
    return NULL;
}

// The handler that waits must be older than the allocator's.
static void a_stalled_fork_lets_others_allocate(void) {
    pthread_barrier_t started;
    pthread_barrier_init(&started, NULL, 2);
    start_thread(churn, (void *)-1);
    pthread_t holder = start_thread(allocate_once_fork_waits, &started);
    pthread_barrier_wait(&started);
    fork_repeatedly((void *)1);
    pthread_join(holder, NULL);
}

CASES(CASE(handlers_allocate), CASE(heap_starts_inside_fork), CASE(many_handlers_before_the_first_call),
      CASE(threads_fork_at_once), CASE(handler_waits_for_a_thread_that_allocates),
      CASE(streams_are_busy), CASE(children_start_threads_and_fork_again), CASE(children_draw_their_own_addresses),
      CASE(fork_in_a_signal_handler), CASE(a_stalled_fork_lets_others_allocate))
