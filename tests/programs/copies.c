// Copies that stay within their blocks and copies that do not.
#include <dlfcn.h>
#include <fcntl.h>
#include <guarder.h>
#include <link.h>

#include "scenario.h"

#define FRAME static __attribute__((noinline))

void *__memcpy_chk(void *, const void *, size_t, size_t);
void *__memmove_chk(void *, const void *, size_t, size_t);
void *__memset_chk(void *, int, size_t, size_t);

static char outside[4 * MIB];

// Called through pointers, so that the compiler cannot turn one form into another.
FRAME void touch(const char *how, char *block, size_t length) {
    int is_fortified = strstr(how, "_chk") != NULL;
    void *(*volatile copy)() = strstr(how, "move") ? (is_fortified ? (void *)__memmove_chk : memmove)
                                                   : (is_fortified ? (void *)__memcpy_chk : memcpy);
    void *(*volatile fill)() = is_fortified ? (void *)__memset_chk : memset;
    if (strstr(how, "set")) EXPECT(fill(block, 'x', length, SIZE_MAX) == block);
    else if (strstr(how, "from")) EXPECT(copy(outside, block, length, SIZE_MAX) == outside);
    else EXPECT(copy(block, outside, length, SIZE_MAX) == block);
}

// Arguments: the block's size, the offset, the length, and how to touch it.
static void touches(void) {
    touch(arguments[5], (char *)malloc(number_argument(0)) + number_argument(1), number_argument(2));
}

static void copies_a_freed_block(void) {
    char *block = malloc(number_argument(0));
    free(block);
    touch("memcpy from", block, 1);
}

static void exceeds_what_the_compiler_knows(void) {
    void *(*volatile copy)() = (void *)__memcpy_chk;
    copy(malloc(64), outside, 9, 8);
}

// Heartbleed: the peer says how much of its message to send back.
static void echoes_too_much(void) {
    char *message = memset(malloc(16), 'm', 16), *reply = calloc(1, 64 * KIB);
    memcpy(reply, message, 64 * KIB);
    EXPECT(is_filled(reply, 16, 'm') && is_filled(reply + 16, 64 * KIB - 16, 0));
    memset(message, 'x', 4096);
    free(message);
}

static void copies_correctly(void) {
    char *text = strdup("0123456789");
    memmove(text + 2, text, 6);
    memmove(text, text + 1, 3);
    memcpy(text + 11, malloc(0), 0);
    EXPECT(!strcmp(text, "1011234589"));
    for (size_t size = 16; size < 8 * MIB; size += size / 3) {
        EXPECT(text = realloc(text, size));
        memset(text + 11, 1, size - 11);
    }
    EXPECT(!strcmp(realloc(text, 11), "1011234589"));
    pthread_t other = start_thread(churn, (void *)5000);
    churn((void *)5000);
    pthread_join(other, NULL);
}

// The hook of `copy_hook.c` counts the calls that reach it.
static void reaches_a_hook(void) {
    volatile size_t *calls = dlsym(RTLD_DEFAULT, "hooked_calls");
    const char *forms[] = {"memcpy", "memmove", "memset", "memcpy_chk", "memmove_chk", "memset_chk"};
    EXPECT(calls);
    for (size_t i = 0; i < COUNT(forms); i++) {
        size_t before = calls[i];
        touch(forms[i], malloc(100), 100);
        EXPECT(calls[i] == before + 1);
    }
    size_t before = 0, after = 0;
    for (size_t i = 0; i < COUNT(forms); i++) before += calls[i];
    for (size_t size = 1; size < 8 * MIB; size += 1 + size / 3) free(realloc(calloc(1, size), 2 * size));
    for (size_t i = 0; i < COUNT(forms); i++) after += calls[i];
    EXPECT(after == before);
}

// The heap still knows a freed block's addresses, but they are the program's to map.
static void maps_where_a_block_was(void) {
    char *block = malloc(64 * MIB), *page = (char *)((uintptr_t)(block + MIB) & -MIB);
    free(block);
    malloc_trim(0);
    EXPECT(mmap(page, MIB, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_FIXED, -1, 0) == page);
    touch("memset", page, MIB), touch("memcpy from", page, MIB);
    EXPECT(is_filled(outside, MIB, 'x'));
}

static void knows_object_sizes(void) {
    for (size_t size = 0; size < 8 * MIB; size += 1 + size / 3) {
        char *block = malloc(size);
        for (size_t at = 0; at < size; at += 1 + at / 2) EXPECT(guarder_object_size(block + at) == size - at);
        EXPECT(guarder_object_size(block + size) == 0);
        free(block);
        EXPECT(guarder_object_size(block) == 0);
    }
    char local;
    const void *elsewhere[] = {NULL, &local, outside, (void *)-1};
    for (size_t i = 0; i < COUNT(elsewhere); i++) EXPECT(guarder_object_size(elsewhere[i]) == SIZE_MAX);
}

// Counts the words of guarder's data that point to the named function of libc. None may be writable.
static int count_targets(struct dl_phdr_info *module, size_t size, void *count) {
    void *target = dlsym(dlopen("libc.so.6", RTLD_NOW), arguments[2]);
    int zeroes = open("/dev/zero", O_RDONLY);
    for (int i = 0; i < module->dlpi_phnum && strstr(module->dlpi_name, "libguarder"); i++) {
        const ElfW(Phdr) *segment = &module->dlpi_phdr[i];
        void **words = (void **)((module->dlpi_addr + segment->p_vaddr) & -8);
        for (size_t at = 0; segment->p_type == PT_LOAD && segment->p_flags & PF_W && at < segment->p_memsz / 8; at++)
            if (words[at] == target) {
                EXPECT(read(zeroes, &words[at], 1) == -1);
                ++*(int *)count;
            }
    }
    return 0;
}

static void targets_are_read_only(void) {
    int count = 0;
    dl_iterate_phdr(count_targets, &count);
    EXPECT(count > 0);
}

CASES(CASE(touches), CASE(copies_a_freed_block), CASE(exceeds_what_the_compiler_knows),
      CASE(echoes_too_much), CASE(copies_correctly), CASE(knows_object_sizes), CASE(reaches_a_hook),
      CASE(maps_where_a_block_was), CASE(targets_are_read_only))
