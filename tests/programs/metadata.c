// The life of the ledger's server, and the reach of the protection key.
#include <dirent.h>
#include <setjmp.h>
#include <signal.h>

#include "seccomp.h"

static void use_heap(void) {
    static char *blocks[12000];
    for (size_t i = 0; i < COUNT(blocks); i++) EXPECT((blocks[i] = memset(malloc(100), 1, 100)));
    for (size_t i = 0; i < COUNT(blocks); i++) free(blocks[i]);
    churn((void *)500);
}

// Makes this process the parent of every server that its descendants start from now on.
static void adopt_servers(void) {
    free(malloc(1));
    EXPECT(!prctl(PR_SET_CHILD_SUBREAPER, 1));
}

// Runs `body` in a child, and returns once that has a server.
static pid_t start_child(void (*body)(void)) {
    int ready[2];
    char byte;
    EXPECT(!pipe(ready));
    pid_t child = fork();
    if (!child) close(ready[1]), body(), _exit(0);
    close(ready[1]), read(ready[0], &byte, 1), close(ready[0]);
    return child;
}

// The server that this process has adopted.
static pid_t adopted_server(void) {
    pid_t server = 0, pid, its_parent;
    DIR *processes = opendir("/proc");
    for (struct dirent *entry; (entry = readdir(processes));) {
        char path[300];
        snprintf(path, sizeof path, "/proc/%s/stat", entry->d_name);
        FILE *stat = fopen(path, "r");
        if (!stat) continue;
        if (fscanf(stat, "%d (guarder-ledger) %*c %d", &pid, &its_parent) == 2 && its_parent == getpid()) server = pid;
        fclose(stat);
    }
    closedir(processes);
    EXPECT(server);
    return server;
}

// Blocks until the child's server has left of its own accord.
static void expect_server_to_leave(void (*body)(void), int signal) {
    adopt_servers();
    pid_t child = start_child(body), server = adopted_server();
    if (signal) kill(child, signal);
    expect_success(server);
    kill(child, SIGKILL);
    EXPECT(waitpid(child, NULL, 0) == child && wait(NULL) == -1 && errno == ECHILD);
}

static void crash(void) { use_heap(), *(volatile int *)0 = 0; }
static void wait_for_ever(void) { for (use_heap();;) pause(); }
static void become_another_program(void) { use_heap(), execle("/bin/sleep", "sleep", "1000", NULL, (char *[]){NULL}); }
static void leaves_on_exit(void) { expect_server_to_leave(use_heap, 0); }
static void leaves_on_crash(void) { expect_server_to_leave(crash, 0); }
static void leaves_on_kill(void) { expect_server_to_leave(wait_for_ever, SIGKILL); }
static void leaves_on_exec(void) { expect_server_to_leave(become_another_program, 0); }

static pthread_t main_thread;
static void *outlive_main(void *unused) {
    pthread_join(main_thread, NULL);
    for (int i = 0; i < 5; i++) usleep(20000), use_heap();
    return unused;
}
static void stays_after_the_first_thread(void) {
    use_heap();
    main_thread = pthread_self();
    start_thread(outlive_main, NULL);
    pthread_exit(NULL);
}

static void expect_no_child(void) {
    sigset_t pending;
    use_heap();
    EXPECT(wait(NULL) == -1 && errno == ECHILD);
    EXPECT(!sigpending(&pending) && !sigismember(&pending, SIGCHLD));
}
static void block_sigchld(void) {
    sigset_t set;
    sigemptyset(&set), sigaddset(&set, SIGCHLD), sigprocmask(SIG_BLOCK, &set, NULL);
}
static void is_invisible(void) { block_sigchld(), expect_success(start_child(expect_no_child)); }
static void is_invisible_to_a_reaper(void) {
    block_sigchld();
    EXPECT(!prctl(PR_SET_CHILD_SUBREAPER, 1));
    expect_no_child();
}

static void needs_no_descriptor(void) {
    EXPECT(!setrlimit(RLIMIT_NOFILE, &(struct rlimit){16, 16}));
    while (dup(0) >= 0) {}
    pid_t child = fork();
    for (int file = 0; file < 16; file++) close(file);
    use_heap();
    if (child) expect_success(child);
}

static int go[2];
static void wait_then_use_heap(void) {
    char byte;
    read(go[0], &byte, 1), use_heap();
}
static pid_t start_waiting_child(void) {
    EXPECT(!pipe(go));
    adopt_servers();
    return start_child(wait_then_use_heap);
}

// `start_child` would wait for ever if the server had a copy of its pipe.
static void holds_no_descriptor(void) {
    pid_t child = start_waiting_child();
    write(go[1], "", 1);
    expect_success(child);
}

static void ignores_signals(void) {
    static const int signals[] = {SIGINT, SIGQUIT, SIGHUP, SIGTERM, SIGTSTP, SIGTTIN, SIGTTOU, SIGPIPE, SIGUSR1};
    pid_t child = start_waiting_child(), server = adopted_server();
    EXPECT(getsid(server) != getsid(child));
    for (size_t i = 0; i < COUNT(signals); i++) EXPECT(!kill(server, signals[i]));
    write(go[1], "", 1);
    expect_success(child);
}

static void die_as(pid_t child) {
    int status;
    EXPECT(waitpid(child, &status, 0) == child && WIFSIGNALED(status));
    raise(WTERMSIG(status));
}
static void server_is_killed(void) {
    pid_t child = start_waiting_child(), server = adopted_server();
    kill(server, SIGKILL), waitpid(server, NULL, 0);
    write(go[1], "", 1);
    die_as(child);
}
static void server_is_killed_while_awaited(void) {
    pid_t child = start_waiting_child(), server = adopted_server();
    kill(server, SIGSTOP), waitpid(server, NULL, WUNTRACED);
    write(go[1], "", 1);
    usleep(100000);
    kill(server, SIGKILL);
    die_as(child);
}

// Its argument is the system call that is refused.
static void start_in_a_sandbox(void) {
    refuse_call(number_argument(0), EPERM);
    restart_once();
    use_heap();
}

// Each generation frees a part of what it inherited, and finds the rest as it was.
static void pass_on_blocks(pid_t (*split)(void)) {
    static char *blocks[10000];
    for (size_t i = 0; i < COUNT(blocks); i++) blocks[i] = memset(malloc(1 + i % 700), i, 1 + i % 700);
    for (size_t generation = 0; generation < 3; generation++) {
        pid_t child = split();
        for (size_t i = generation; i < COUNT(blocks); i += 3) free(blocks[i]), blocks[i] = NULL;
        use_heap(), malloc_trim(0), use_heap();
        for (size_t i = 0; i < COUNT(blocks); i++) EXPECT(!blocks[i] || is_filled(blocks[i], 1 + i % 700, i));
        if (child) return expect_success(child);
    }
}
static pid_t fork_without_handlers(void) { return syscall(SYS_clone, SIGCHLD, 0, 0, 0, 0); }
static void children_have_their_own_ledger(void) { pass_on_blocks(fork); }
static void children_without_handlers(void) { pass_on_blocks(fork_without_handlers); }
static void children_where_advice_is_ignored(void) {
    refuse_call(SYS_madvise, 0);
    restart_once();
    pass_on_blocks(fork);
}

// The child's new server has heard of those blocks only from its copy of the heap.
static void a_child_puts_slots_where_large_blocks_were(void) {
    static void *large[3000];
    for (size_t i = 0; i < COUNT(large); i++) EXPECT((large[i] = malloc(130000 + i % 97 * 16)));
    pid_t child = fork();
    if (child) return expect_success(child);
    for (size_t i = 0; i < COUNT(large); i++) free(large[i]);
    malloc_trim(0);
    for (int i = 0; i < 2000000; i++) EXPECT(malloc(100));
    _exit(0);
}

static void become_a_daemon(void) {
    char *kept = strdup("kept");
    EXPECT(!daemon(0, 0));
    usleep(50000), use_heap();
    EXPECT(!strcmp(kept, "kept"));
    free(kept);
}
static void daemonises(void) {
    adopt_servers();
    start_child(become_a_daemon);
    int status, ended = 0;
    for (; wait(&status) > 0; ended++) EXPECT(status == 0);
    EXPECT(ended == 4 && "two processes and their servers");
}

static void *churn_a_while(void *unused) { return churn((void *)1000); }
static void many_threads(void) {
    pthread_t threads[12];
    for (size_t i = 0; i < COUNT(threads); i++) threads[i] = start_thread(churn_a_while, NULL);
    for (int i = 0; i < 3; i++) expect_success(start_child(use_heap));
    for (size_t i = 0; i < COUNT(threads); i++) pthread_join(threads[i], NULL);
}

static size_t resident_kib_of(pid_t process) {
    char path[40];
    size_t pages = 0;
    snprintf(path, sizeof path, "/proc/%d/statm", process);
    FILE *statm = fopen(path, "r");
    EXPECT(statm && fscanf(statm, "%*u %zu", &pages) == 1);
    return fclose(statm), pages * getpagesize() / KIB;
}
static void use_heap_and_stop(void) { use_heap(), raise(SIGSTOP); }
static void keeps_no_copy_of_the_heap(void) {
    for (int i = 0; i < 50000; i++) memset(malloc(1000), 1, 1000);
    memset(malloc(50 * MIB), 1, 50 * MIB);
    adopt_servers();
    pid_t child = start_child(use_heap_and_stop);
    waitpid(child, NULL, WUNTRACED);
    size_t resident = resident_kib_of(adopted_server());
    kill(child, SIGKILL);
    EXPECT(resident < 10 * KIB);
}

static sigjmp_buf refused;
static void on_fault(int signal) { siglongjmp(refused, 1); }
static int is_writable(volatile char *place) {
    signal(SIGSEGV, on_fault);
    if (sigsetjmp(refused, 1)) return 0;
    return *place = *place, 1;
}

// The program shares three mappings with the server, and can write only to that of requests.
static void replies_are_read_only(void) {
    char line[400], access[5];
    size_t start, end, writable = 0, read_only = 0;
    use_heap();
    FILE *maps = fopen("/proc/self/maps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%zx-%zx %4s", &start, &end, access) == 3 && access[0] == 'r' && access[3] == 's')
            *(is_writable((char *)start) ? &writable : &read_only) += end - start;
    EXPECT(writable && writable < MIB && read_only);
}

// Counts the writable mappings that have a protection key, none of which a write may reach.
static size_t keyed_mappings(void) {
    char line[400], access[5] = "";
    size_t start = 0, found, end, count = 0;
    int key;
    FILE *maps = fopen("/proc/self/smaps", "r");
    while (fgets(line, sizeof line, maps))
        if (sscanf(line, "%zx-%zx %4s", &found, &end, access) == 3) start = found;
        else if (sscanf(line, "ProtectionKey: %d", &key) == 1 && key && access[1] == 'w') {
            EXPECT(!is_writable((char *)start));
            count++;
        }
    return fclose(maps), count;
}
static void *use_heap_and_probe(void *unused) { return use_heap(), EXPECT(keyed_mappings()), unused; }

static void key_covers_every_chunk(void) {
    use_heap_and_probe(NULL);
    size_t before = keyed_mappings();
    for (int i = 0; i < 2000000; i++) EXPECT(malloc(8));
    EXPECT(keyed_mappings() > before);
}

static void in_handler(int signal) {
    void *block = malloc(33);
    EXPECT(malloc_usable_size(block) == 33);
    free(block), use_heap_and_probe(NULL);
}
static void key_in_a_signal_handler(void) {
    use_heap(), signal(SIGUSR1, in_handler), raise(SIGUSR1);
    use_heap_and_probe(NULL);
}

// Starting a thread allocates, so one that is older than the key is made by the rights it would have.
static void *as_an_older_thread(void *unused) {
    for (int key = 1; key < 16; key++) pkey_set(key, PKEY_DISABLE_ACCESS);
    return use_heap_and_probe(unused);
}
static void key_in_other_threads(void) {
    run_thread(use_heap_and_probe, NULL), run_thread(as_an_older_thread, NULL);
}

static void key_leaves_the_programs_keys_alone(void) {
    use_heap();
    int open = pkey_alloc(0, 0), shut = pkey_alloc(0, PKEY_DISABLE_WRITE);
    use_heap();
    EXPECT(pkey_get(open) == 0 && pkey_get(shut) == PKEY_DISABLE_WRITE);
}

static void has_keys(void) { exit(pkey_alloc(0, 0) < 0); }

CASES(CASE(use_heap), CASE(leaves_on_exit), CASE(leaves_on_crash), CASE(leaves_on_kill), CASE(leaves_on_exec),
      CASE(stays_after_the_first_thread), CASE(is_invisible), CASE(is_invisible_to_a_reaper),
      CASE(holds_no_descriptor), CASE(needs_no_descriptor), CASE(ignores_signals), CASE(server_is_killed),
      CASE(server_is_killed_while_awaited), CASE(start_in_a_sandbox), CASE(children_have_their_own_ledger),
      CASE(a_child_puts_slots_where_large_blocks_were),
      CASE(children_without_handlers), CASE(children_where_advice_is_ignored), CASE(daemonises),
      CASE(many_threads), CASE(keeps_no_copy_of_the_heap), CASE(replies_are_read_only),
      CASE(key_covers_every_chunk), CASE(key_in_a_signal_handler), CASE(key_in_other_threads),
      CASE(key_leaves_the_programs_keys_alone), CASE(has_keys))
