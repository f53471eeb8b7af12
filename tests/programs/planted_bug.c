// A library to preload into a server: it frees a block twice whenever a client connects.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <sys/socket.h>

static int planted_bug(int client) {
    if (client >= 0) {
        void *volatile block = malloc(48);
        free(block);
        free(block);
    }
    return client;
}

int accept4(int server, struct sockaddr *address, socklen_t *length, int flags) {
    int (*next)(int, struct sockaddr *, socklen_t *, int) = dlsym(RTLD_NEXT, "accept4");
    return planted_bug(next(server, address, length, flags));
}

int accept(int server, struct sockaddr *address, socklen_t *length) { return accept4(server, address, length, 0); }
