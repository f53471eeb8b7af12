// A use after free, for the walk through a report in docs/debugging.md.
#include <stdio.h>
#include <stdlib.h>

struct account { int id; int requests; };

static struct account *open_account(int id) {
    struct account *account = calloc(1, sizeof *account);
    account->id = id;
    return account;
}

static void close_account(struct account *account) {
    free(account);
}

static void handle_request(struct account *account) {
    close_account(account);
    account->requests++;
}

int main(void) {
    handle_request(open_account(7));
    for (int id = 0; id < 100000; id++) close_account(open_account(id));
    puts("done");
}
