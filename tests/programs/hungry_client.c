// Opens many connections to an echo server. After a line of input it takes all the memory that it
// can get, and uses them. usage: hungry_client ADDRESS PORT

#include <arpa/inet.h>
#include <assert.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { CONNECTIONS = 900, LENGTH = 30000 };

static char sent[LENGTH], received[LENGTH];

int main(int count, char **arguments) {
    assert(count == 3);
    struct sockaddr_in server = {AF_INET, htons(atoi(arguments[2])), {inet_addr(arguments[1])}};
    int fds[CONNECTIONS];
    for (int index = 0; index < CONNECTIONS; index++) {
        fds[index] = socket(AF_INET, SOCK_STREAM, 0);
        assert(connect(fds[index], (struct sockaddr *)&server, sizeof server) == 0);
        assert(write(fds[index], "x", 1) == 1 && read(fds[index], received, 1) == 1);
    }
    puts("ready");
    fflush(stdout);
    getchar();
    while (mmap(NULL, 4096, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0) != MAP_FAILED) {
    }
    for (int index = 0; index < CONNECTIONS; index++) {
        memset(sent, index, LENGTH);
        assert(write(fds[index], sent, LENGTH) == LENGTH);
    }
    for (int index = 0; index < CONNECTIONS; index++) {
        memset(sent, index, LENGTH);
        assert(recv(fds[index], received, LENGTH, MSG_WAITALL) == LENGTH);
        assert(memcmp(sent, received, LENGTH) == 0);
    }
}
