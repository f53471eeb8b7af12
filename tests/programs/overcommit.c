// A heap on a machine that has promised more memory than `vm.overcommit_memory=2` now allows, so that
// even replacing a mapping fails. It changes a setting of the kernel: run it only in a virtual machine.
#include <fcntl.h>

#include "scenario.h"

static void set_ratio(int setting, const char *percent) { EXPECT(pwrite(setting, percent, strlen(percent), 0) > 0); }

static char *filled(size_t size) {
    char *block = malloc(size);
    EXPECT(block);
    return memset(block, 7, size);
}

static void use_blocks_over_the_limit(int setting) {
    static char *held[300], *many[5000];
    // So many large blocks that the later ones get no mapping of their own.
    for (size_t i = 0; i < COUNT(many) && (many[i] = malloc(270000)); i++) many[i][0] = 1;
    for (size_t i = 0; i < 1000; i++) free(many[i]), many[i] = NULL;
    for (size_t i = 0; i < COUNT(held); i++) held[i] = filled(100 << i % 16);
    churn((void *)3000);
    set_ratio(setting, "0");
    EXPECT(mmap(NULL, 64 * MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) == MAP_FAILED);
    for (size_t i = 0; i < COUNT(held); i++) {
        size_t size = 100 << i % 16;
        if (i % 3 == 0) held[i] = realloc(held[i], i % 2 ? 2 * size : size / 2) ?: held[i];
        EXPECT(is_filled(held[i], size / 2, 7));
        free(held[i]);
        char *again = malloc(size);
        EXPECT(again || errno == ENOMEM);
        if (again) free(memset(again, 1, size));
    }
    for (size_t i = 0; i < COUNT(many); i++) free(many[i]);
    malloc_trim(0);
    set_ratio(setting, "50");
    for (size_t i = 0; i < 2000; i++) free(filled(100 << i % 14));
}

// The parent puts the setting back, even after a crash.
static void blocks_are_freed_over_the_commit_limit(void) {
    int status, setting = open("/proc/sys/vm/overcommit_ratio", O_WRONLY);
    EXPECT(setting >= 0);
    pid_t child = fork();
    if (!child) use_blocks_over_the_limit(setting), _exit(0);
    EXPECT(waitpid(child, &status, 0) == child);
    set_ratio(setting, "50");
    if (status) printf("wait status %d\n", status), fflush(stdout);
    EXPECT(!status);
}

CASES(CASE(blocks_are_freed_over_the_commit_limit))
