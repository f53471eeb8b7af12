// Makes each checked call on blocks that are just long enough, or not quite, and prints all that it did.
#include <dlfcn.h>
#include <fcntl.h>
#include <limits.h>
#include <netinet/in.h>
#include <stdarg.h>
#include <sys/socket.h>
#include <sys/syscall.h>
#include <wchar.h>

#include "calls.h"
#include "scenario.h"

enum kind { ARRAY, FILL, CLEAR, STRING, FIELD, SUFFIX, FORMAT, INPUT, LINE, OUTPUT };
#define ROW(name, kind, letters) {#name, kind, letters},
static const struct function { const char *name; enum kind kind; const char *letters; } functions[] = {FUNCTIONS(ROW)};

// The lengths are in characters, and the spare room in the two blocks is in bytes.
static struct { size_t offset, length, limit, seed; long spare_to, spare_from; } given;

#define MIN(a, b) ((a) < (b) ? (a) : (b))
// More of each type than there are registers.
#define PATTERN "%s %m %d%d%d%d%d%d%d%d %g%g%g%g%g%g%g%g%g %Lg"
#define VALUES(text) text, 1, 2, 3, 4, 5, 6, 7, 8, .1, .2, .3, .4, .5, .6, .7, .8, .9, 1.5L

static unsigned char data[1 << 17], outside[1 << 17];

// A block of that size, whose contents begin with `bytes`. Only loops touch it.
static char *block_of(long size, const unsigned char *bytes, size_t count) {
    char *block = malloc(given.offset + size);
    for (long at = 0; at < size; at++) block[given.offset + at] = at < count ? bytes[at] : '#';
    return block + given.offset;
}

static unsigned hash(const char *bytes, long count) {
    unsigned hash = 0;
    for (long at = 0; at < count; at++) hash = 31 * hash + bytes[at];
    return hash;
}

static long with_list(long (*call)(), long *words, int count, ...) {
    va_list list;
    va_start(list, count);
    if (count == 3) return call(words[0], words[1], list);
    if (count == 4) return call(words[0], words[1], words[2], list);
    if (count == 5) return call(words[0], words[1], words[2], words[3], list);
    return call(words[0], words[1], words[2], words[3], words[4], list);
}

static long with_values(long (*call)(long, ...), long *words, int count) {
    if (count == 2) return call(words[0], words[1], VALUES(data));
    if (count == 3) return call(words[0], words[1], words[2], VALUES(data));
    if (count == 4) return call(words[0], words[1], words[2], words[3], VALUES(data));
    return call(words[0], words[1], words[2], words[3], words[4], VALUES(data));
}

static __attribute__((noinline)) void make_call(const struct function *function) {
    const char *name = function->name, *letters = function->letters;
    enum kind kind = function->kind;
    size_t unit = strstr(name, "wc") || strstr(name, "wm") ? sizeof(wchar_t) : 1, item = strchr(letters, 'i') ? 3 : 1;
    size_t length = given.length, limit = strchr(letters, 'n') ? given.limit : SIZE_MAX;
    if (kind == ARRAY || kind == FILL || kind == CLEAR || kind == OUTPUT) limit = length;
    if (kind == FIELD) limit = MIN(limit, 10000);

    // Input holds NULs and newlines. A string holds neither.
    unsigned seed = given.seed;
    for (size_t at = 0; at < length * unit * item; at++) data[at] = kind >= INPUT && seed ? rand_r(&seed) % 50 : 'a' + at % 26;
    for (size_t at = 0; at < unit; at++) data[length * unit * item + at] = 0;

    size_t taken = MIN(length, limit), kept = kind == SUFFIX ? taken / 2 : 0, written = taken * item, read = written;
    if (kind == STRING || kind == FIELD || kind == SUFFIX) written = kept + taken + 1, read = MIN(length + 1, limit);
    if (kind == FIELD) written = limit;
    if (kind == FORMAT) errno = EDOM, written = strlen(strerror(EDOM)) + length + 43, written = MIN(written, limit);
    if (kind == LINE) {
        unsigned char *end = memchr(data, '\n', length);
        written = MIN((end ? end - data + 1 : length) + 1, limit);
    }
    long size = written * unit + given.spare_to;
    char *to = kind == OUTPUT ? NULL : block_of(size, data, kept * unit);
    if (kind == SUFFIX) for (size_t at = 0; at < unit; at++) to[kept * unit + at] = 0;
    char *from = strchr(letters, 'f') ? block_of(read * unit + given.spare_from, data, sizeof data) : NULL;

    int ends[2] = {-1, -1};
    FILE *stream = NULL;
    if (kind >= INPUT) {
        if (strstr(name, "recv") || strstr(name, "send")) EXPECT(!socketpair(AF_UNIX, SOCK_DGRAM, 0, ends));
        else ends[1] = dup(ends[0] = memfd_create("calls", 0));
        if (kind != OUTPUT) syscall(SYS_write, ends[1], data, length * item), lseek(ends[0], 0, SEEK_SET);
        if (strchr(letters, 's')) stream = fdopen(ends[0], "r+");
    }

    long words[7] = {0}, (*call)() = dlsym(RTLD_DEFAULT, name), result;
    int count = strlen(letters);
    for (int at = 0; at < count; at++) {
        long values[] = {(long)to, (long)from, limit, item, LONG_MAX, ends[0], (long)stream, 0x01020304, 0, (long)PATTERN, 0};
        words[at] = values[strchr("tfnirdsv0pl", letters[at]) - "tfnirdsv0pl"];
    }
    size_t *hooked = dlsym(RTLD_DEFAULT, "hooked_calls"), before = hooked ? hooked[function - functions] : 0;
    errno = EDOM;
    if (kind != FORMAT) result = call(words[0], words[1], words[2], words[3], words[4], words[5], words[6]);
    else result = (int)(strchr(letters, 'l') ? with_list(call, words, count, VALUES(data)) : with_values((void *)call, words, count));
    int error = errno;
    EXPECT(!hooked || hooked[function - functions] == before + 1);

    if (kind == CLEAR) result = 0;
    else if ((kind < FORMAT || kind == LINE) && result) result -= (long)to - 1;
    printf("%s gave %ld with errno %d", name, result, error);
    if (stream) printf(", at %ld, end %d", ftell(stream), feof(stream)), fflush(stream);
    if (kind == OUTPUT) {
        lseek(ends[1], 0, SEEK_SET);
        size = syscall(SYS_read, ends[1], to = (char *)outside, sizeof outside);
    }
    // What a carried-out overflow wrote counts too.
    printf(", left %x\n", hash(to, size - (kind == OUTPUT ? 0 : MIN(given.spare_to, 0))));
    if (stream) fclose(stream);
    else close(ends[0]);
    close(ends[1]);
}

// Arguments: a function or "all", and then the fields of `given`.
static void calls(void) {
    given = (typeof(given)){number_argument(1), number_argument(2), number_argument(3),
                            number_argument(4), number_argument(5), number_argument(6)};
    for (size_t i = 0; i < COUNT(functions); i++)
        if (!strcmp(arguments[2], "all") || !strcmp(arguments[2], functions[i].name)) make_call(&functions[i]);
    // No later check may take the credit.
    fflush(stdout), _exit(0);
}

static void lists_functions(void) {
    for (size_t i = 0; i < COUNT(functions); i++) printf("%s %s\n", functions[i].name, functions[i].letters);
}

static void sprintf_appends_to_its_own_text(void) {
    char *text = strcpy(malloc(2002), "x");
    for (int i = 0; i < 1000; i++) EXPECT(sprintf(text, "%s%s", text, "xx") == 2 * i + 3);
    EXPECT(is_filled(text, 2001, 'x') && !text[2001]);
}

static void failures_are_libcs(void) {
    char *block = calloc(1, 10);
    EXPECT(read(-1, block, 1000) == -1 && errno == EBADF);
    EXPECT(recv(1, block, 1000, 0) == -1 && errno == ENOTSOCK);
    EXPECT(!fgets(block, 1000, stdout) && !fread(block, 1, 1000, stdout) && errno == EBADF);
    EXPECT(sprintf(block, "%ls", (wchar_t[]){0xd800, 0}) == -1 && errno == EILSEQ);
    EXPECT(!fgets(block, -1, stdin) && !fread(block, 0, 1000, stdin) && is_filled(block, 10, 0));
}

static void a_probe_of_one_byte_is_refused_quietly(void) {
    char *block = malloc(MIB);
    free(block);
    EXPECT(write(memfd_create("probe", 0), block, 1) == -1 && errno == EFAULT);
}

// TCP drops what it is told to truncate, and a datagram's whole length comes back.
static void truncation_stores_less_than_it_returns(void) {
    struct sockaddr_in address = {AF_INET, 0, {htonl(INADDR_LOOPBACK)}};
    socklen_t size = sizeof address;
    int server = socket(AF_INET, SOCK_STREAM, 0), client = socket(AF_INET, SOCK_STREAM, 0), ends[2];
    char *block = strdup("unchanged");
    memset(data, 'x', 500);
    EXPECT(!bind(server, (void *)&address, size) && !listen(server, 1) && !getsockname(server, (void *)&address, &size));
    EXPECT(!connect(client, (void *)&address, size) && send(client, data, 500, 0) == 500);
    EXPECT(recv(accept(server, 0, 0), block, 500, MSG_TRUNC | MSG_WAITALL) == 500 && !strcmp(block, "unchanged"));
    EXPECT(!socketpair(AF_UNIX, SOCK_DGRAM, 0, ends) && send(ends[0], data, 500, 0) == 500);
    EXPECT(recv(ends[1], block, 10, MSG_TRUNC | MSG_PEEK) == 500 && is_filled(block, 10, 'x'));
    if (arguments[2]) recv(ends[1], block, 11, MSG_TRUNC);
}

static int silent[2], cleaned;
static void clean_up(void *unused) { cleaned++; }

static void *wait_for_input(void *way) {
    size_t limit = (uintptr_t)way & 1 ? 10 : 1000;
    pthread_cleanup_push(clean_up, NULL);
    if ((uintptr_t)way / 2 == 0) read(silent[0], malloc(10), limit);
    if ((uintptr_t)way / 2 == 1) recv(silent[0], malloc(10), limit, 0);
    if ((uintptr_t)way / 2 == 2) fread(malloc(10), 1, limit, fdopen(silent[0], "r"));
    if ((uintptr_t)way / 2 == 3) fgets(malloc(10), limit, fdopen(silent[0], "r"));
    pthread_cleanup_pop(0);
    return NULL;
}

static void waiting_calls_can_be_cancelled(void) {
    EXPECT(!socketpair(AF_UNIX, SOCK_STREAM, 0, silent));
    for (uintptr_t way = 0; way < 8; way++) {
        void *result;
        pthread_t thread = start_thread(wait_for_input, (void *)way);
        EXPECT(!pthread_cancel(thread) && !pthread_join(thread, &result) && result == PTHREAD_CANCELED && cleaned == way + 1);
    }
}

// Goes far beyond the slot, as only `on_error=log` survives.
static void overflows_far(void) {
    int file = memfd_create("far", 0);
    char *block = malloc(8), *text = memset(data, 'x', 60000);
    EXPECT(strcpy(block, text) == block && !strcmp(block, "xxxxxxx"));
    EXPECT(sprintf(block, "y%s", text) == 60001 && !strcmp(block, "yxxxxxx"));
    EXPECT(write(file, block, 60000) == 60000 && pread(file, outside, 60000, 0) == 60000);
    EXPECT(!strcmp(outside, "yxxxxxx") && is_filled(outside + 7, 60000 - 7, 0));
    EXPECT(pwrite(file, text, 60000, 0) == 60000 && pread(file, block, 60000, 0) == 60000 && is_filled(block, 8, 'x'));
    EXPECT(fgets(block, INT_MAX, fmemopen(text, 60000, "r")) == block && !strcmp(block, "xxxxxxx"));
    free(block);
}

static void sends_too_much(void) {
    write(1, strdup("text"), 6);
}

CASES(CASE(calls), CASE(lists_functions), CASE(sprintf_appends_to_its_own_text), CASE(failures_are_libcs),
      CASE(a_probe_of_one_byte_is_refused_quietly), CASE(truncation_stores_less_than_it_returns),
      CASE(waiting_calls_can_be_cancelled), CASE(overflows_far), CASE(sends_too_much))
