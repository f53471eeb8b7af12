// `fork` while another thread allocates under a lock of glibc's, which `fork` takes after the handlers.
#include <semaphore.h>

#include "scenario.h"

void *__libc_realloc(void *block, size_t size);

static sem_t may_fork;
static __thread int is_worker;
static volatile int finished;

// glibc grows its lists through this. The pause lets the other thread get as far as it can.
void *realloc(void *block, size_t size) {
    if (is_worker && block) sem_post(&may_fork), usleep(20000), free(malloc(MIB));
    return __libc_realloc(block, size);
}

static void *work_and_finish(void *work) {
    is_worker = 1, ((void (*)(void))work)(), is_worker = 0;
    finished = 1, sem_post(&may_fork);
    return NULL;
}

static void fork_beside(void (*work)(void)) {
    int forks = 0;
    sem_init(&may_fork, 0, 0);
    pthread_t worker = start_thread(work_and_finish, work);
    do {
        sem_wait(&may_fork);
        pid_t child = fork();
        if (!child) churn((void *)300), _exit(0);
        expect_success(child), forks++;
    } while (!finished);
    pthread_join(worker, NULL);
    EXPECT(forks > 1 || !sem_trywait(&may_fork));
}

static void register_handlers(void) {
    for (int i = 0; i < 150; i++) EXPECT(!pthread_atfork(NULL, NULL, NULL));
}

// Each child of `popen` gets a list of the other pipes to close.
static void open_pipes(void) {
    for (int i = 0; i < 10; i++) EXPECT(popen("exit", "r"));
}

static void a_thread_registers_handlers(void) { fork_beside(register_handlers); }
static void a_thread_opens_pipes(void) { fork_beside(open_pipes); }

CASES(CASE(a_thread_registers_handlers), CASE(a_thread_opens_pipes))
