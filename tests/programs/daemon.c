// What daemons do before they meet a bug. With DAEMON_WAITS set, a case then says "ready" and waits for its input to end.
#include "seccomp.h"
#include <fcntl.h>
#include <signal.h>
#include <sys/prctl.h>

#ifdef OWN_MALLOC
static char arena[1 << 20] __attribute__((aligned(16))), *unused = arena;
void *malloc(size_t size) { return (unused += (size + 15) & ~15) - ((size + 15) & ~15); }
void *calloc(size_t count, size_t size) { return malloc(count * size); }
void *realloc(void *old, size_t size) { return old ? memmove(malloc(size), old, size) : malloc(size); }
void free(void *block) {}
#endif

static void wait_if_asked(void) {
    char text[32];
    if (!getenv("DAEMON_WAITS")) return;
    write(1, text, sprintf(text, "ready %d\n", getpid()));
    while (read(0, text, 1) > 0) {}
}

__attribute__((noinline)) static void frees_twice(void) {
    void *volatile block = malloc(48);
    free(block), free(block);
    wait_if_asked();
}

__attribute__((noinline)) static void frees_twice_elsewhere(void) {
    void *volatile block = malloc(48);
    free(block), free(block), getpid();
}

static void idles(void) { wait_if_asked(); }

// Holds as many blocks as its first argument says, of the size that its second says.
static void holds(void) {
    for (size_t i = 0; i < number_argument(0); i++) EXPECT(malloc(number_argument(1)));
    free(malloc(64 * MIB));
    wait_if_asked();
}

static void *idle_thread(void *unused) { sleep(1), wait_if_asked(), exit(0); }
static void loses_its_first_thread(void) { start_thread(idle_thread, NULL), pthread_exit(NULL); }

static void overflows_and_frees(void) {
    size_t size = number_argument(0);
    volatile char *block = malloc(size);
    block[size] ^= 1;
    free((void *)block);
}

// Other calls come upon the damage: those of `churn`, or of this function.
static void overflows_and_keeps(void) {
    volatile char *block = malloc(48);
    block[48] ^= 1;
    if (number_argument(0)) churn((void *)1000000);
    for (int i = 0; i < 10000000; i++) free(malloc(48));
}

// One bug, which meets blocks of many sizes. The argument is the offset of the field that it writes.
static void writes_to_freed_blocks(void) {
    for (size_t size = 40; size < 400; size += 30) {
        volatile char *block = malloc(size);
        free((void *)block);
        block[number_argument(0)] ^= 1;
        for (int i = 0; i < 20000; i++) free(malloc(size));
    }
}

static void takes_an_odd_name(void) { prctl(PR_SET_NAME, "a\"\\\n\xff\x1b"), frees_twice(); }

// Takes the steps that its arguments name, and then fails.
static void settles(void) {
    free(malloc(1));
    for (char **step = arguments + 2; *step; step++) {
        if (!strcmp(*step, "user")) EXPECT(!setgid(65534) && !setuid(65534));
        else if (!strcmp(*step, "folder")) EXPECT(!chdir("/"));
        else if (!strcmp(*step, "root")) EXPECT(!chroot("jail") && !chdir("/"));
        else if (!strcmp(*step, "rotate")) EXPECT(!rename("heap.log", "heap.log.1"));
        else if (!strcmp(*step, "silence")) dup2(open("/dev/null", O_WRONLY), 2);
        else if (!strcmp(*step, "close")) for (int file = 2; file < 1024; file++) close(file);
        else if (!strcmp(*step, "reuse")) for (int file = open("data", O_WRONLY | O_CREAT, 0600), i = 9; i < 1000; i++) dup2(file, i);
        else if (!strcmp(*step, "sandbox")) filter_calls((int[]){SYS_socket, SYS_openat, SYS_fstat}, 3, SECCOMP_RET_KILL_PROCESS, SECCOMP_RET_ALLOW);
        else if (!strcmp(*step, "lenient")) refuse_call(SYS_ptrace, EPERM);
        else if (!strcmp(*step, "full")) EXPECT(!setrlimit(RLIMIT_FSIZE, &(struct rlimit){0, 0}));
        else if (!strcmp(*step, "unread")) { int ends[2]; EXPECT(!pipe(ends) && !close(ends[0]) && dup2(ends[1], 2) == 2), signal(SIGPIPE, SIG_DFL); }
        else EXPECT(!"a known step");
    }
    frees_twice();
}

static void floods_and_forks(void) {
    for (volatile int i = 0; i < 10; i++) free(arguments);
    pid_t child = fork();
    if (!child) wait_if_asked(), exit(0);
    expect_success(child);
}

// Arguments: an offset in the status record, the byte to put there, and how many times.
static void damages_its_record(void) {
    char line[512], *start, *end, *record = NULL;
    FILE *maps = fopen("/proc/self/maps", "r");
    while (!record && fgets(line, sizeof line, maps))
        if (strstr(line, "rw-p") && strstr(line, "libguarder") && sscanf(line, "%p-%p", &start, &end))
            record = memmem(start, end - start, "guarder status", 14);
    EXPECT(record);
    memset(record - 1 + number_argument(0), number_argument(1), number_argument(2));
    wait_if_asked();
}

CASES(CASE(frees_twice), CASE(frees_twice_elsewhere), CASE(idles), CASE(loses_its_first_thread),
      CASE(overflows_and_frees), CASE(overflows_and_keeps), CASE(takes_an_odd_name), CASE(settles),
      CASE(floods_and_forks), CASE(damages_its_record), CASE(holds), CASE(writes_to_freed_blocks))
