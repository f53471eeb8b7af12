// Programs whose system calls are filtered.
#include <setjmp.h>
#include <signal.h>

#include "seccomp.h"

static void exercise(void) {
    static __thread void *blocks[50000]; // Too big for a thread's stack on musl.
    churn((void *)30000);
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT((blocks[i] = memset(malloc(500), 1, 500)));
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    char *growing = memset(malloc(1000), 7, 1000);
    for (size_t size = 2000; size < 200 * MIB; size *= 3)
        EXPECT((growing = realloc(growing, size)) && is_filled(growing, 1000, 7));
    free(growing), malloc_trim(0), mallinfo2();
    churn((void *)10000);
}

static pthread_barrier_t done;

// The filter binds this thread alone, from before its first call.
static void *exercise_in_a_sandbox(void *unused) {
    static const int allowed[] = {SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_futex,
                                  SYS_write, SYS_exit_group};
    filter_calls(allowed, COUNT(allowed), SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
    exercise();
    if (pthread_barrier_wait(&done)) _exit(0);
    for (;;) pthread_barrier_wait(&done);
}

static void only_memory_calls_after_start_up(void) {
    pthread_barrier_init(&done, NULL, 3);
    for (int i = 0; i < 2; i++) start_thread(exercise_in_a_sandbox, NULL);
    exercise_in_a_sandbox(NULL);
}

// Arguments: the errno, or 0 for a false success; and whether that holds from the start.
static void exercise_without(int call) {
    if (!number_argument(1)) churn((void *)5000);
    refuse_call(call, number_argument(0));
    if (number_argument(1)) restart_once();
    exercise();
}

static void without_madvise(void) { exercise_without(SYS_madvise); }
static void without_mremap(void) { exercise_without(SYS_mremap); }
static void without_getrandom(void) { exercise_without(SYS_getrandom); }

// Runs once the loader has opened its last file, and before the first allocation.
static void earliest(int argc, char **argv) {
    if (argc < 2 || strcmp(argv[1], "without_files")) return;
    refuse_call(SYS_openat, EACCES), refuse_call(SYS_readlinkat, EACCES), refuse_call(SYS_getrandom, ENOSYS);
}
__attribute__((section(".preinit_array"), used)) static void *const run_earliest = earliest;

static void without_files(void) { exercise(); }

// Makes `call` end in `verdict` unless one of its arguments, under a mask, is among `values`.
static void filter_argument(int call, int index, unsigned mask, const unsigned *values, size_t count, unsigned verdict) {
    struct sock_filter program[20] = {
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, nr)),
        BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, call, 0, count + 3),
        BPF_STMT(BPF_LD | BPF_W | BPF_ABS, offsetof(struct seccomp_data, args) + 8 * index),
        BPF_STMT(BPF_ALU | BPF_AND | BPF_K, mask),
    };
    for (size_t i = 0; i < count; i++) program[4 + i] = (struct sock_filter)BPF_JUMP(BPF_JMP | BPF_JEQ | BPF_K, values[i], count - i, 0);
    program[4 + count] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, verdict);
    program[5 + count] = (struct sock_filter)BPF_STMT(BPF_RET | BPF_K, SECCOMP_RET_ALLOW);
    struct sock_fprog filter = {count + 6, program};
    EXPECT(!prctl(PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0) && !prctl(PR_SET_SECCOMP, SECCOMP_MODE_FILTER, &filter));
}

// Enters a sandbox that allows the kinds of advice given as further arguments. The first is the
// errno for all others, or 0 to be killed.
static void advice_is_filtered(void) {
    unsigned allowed[14], count = 0, error = number_argument(0);
    while (arguments[3 + count]) allowed[count] = number_argument(1 + count), count++;
    churn((void *)1000);
    filter_argument(SYS_madvise, 2, -1, allowed, count, error ? SECCOMP_RET_ERRNO | error : SECCOMP_RET_KILL_PROCESS);
    exercise();
}

// The argument is the flags of `mmap` that do not kill. Nothing may be made executable either.
static void mappings_are_filtered(void) {
    static const unsigned none[] = {0};
    churn((void *)1000);
    filter_argument(SYS_mmap, 3, ~number_argument(0), none, 1, SECCOMP_RET_KILL_PROCESS);
    filter_argument(SYS_mmap, 2, PROT_EXEC, none, 1, SECCOMP_RET_KILL_PROCESS);
    filter_argument(SYS_mprotect, 2, PROT_EXEC, none, 1, SECCOMP_RET_KILL_PROCESS);
    exercise();
}

// The argument is "bug" for a double free in the sandbox, "guard" for a read of a freed large
// block, or anything else for no fault. A handler of the program's own has to work there too.
static sigjmp_buf recovery;
static void recover(int number) { siglongjmp(recovery, 1); }

static void may_only_write(void) {
    static const int allowed[] = {SYS_mmap, SYS_munmap, SYS_mremap, SYS_mprotect, SYS_madvise, SYS_futex,
                                  SYS_write, SYS_exit_group, SYS_rt_sigreturn};
    printf("%d", getpid()), fflush(stdout);
    sigaction(SIGSEGV, &(struct sigaction){.sa_handler = recover, .sa_flags = SA_NODEFER}, NULL);
    filter_calls(allowed, COUNT(allowed), SECCOMP_RET_ALLOW, SECCOMP_RET_KILL_PROCESS);
    if (!sigsetjmp(recovery, 0)) *(volatile char *)8 = 1;
    churn((void *)2000);
    char *volatile small = malloc(48), *volatile large = malloc(64 * MIB);
    free(small), free(large);
    if (!strcmp(arguments[2], "bug")) free(small);
    if (!strcmp(arguments[2], "guard") && !sigsetjmp(recovery, 0)) *(volatile char *)large;
    churn((void *)2000);
}

CASES(CASE(may_only_write), CASE(only_memory_calls_after_start_up), CASE(without_madvise), CASE(without_mremap), CASE(without_getrandom),
      CASE(without_files), CASE(advice_is_filtered), CASE(mappings_are_filtered))
