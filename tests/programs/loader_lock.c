// Makes a threaded program's first exchange while it holds the lock of the loader's list.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <link.h>
#include <pthread.h>
#include <unistd.h>

static void *idle(void *unused) {
    pause();
    return unused;
}

static int exchange(struct dl_phdr_info *object, size_t size, void *host) {
    struct sockaddr_in peer = {AF_INET, htons(7000), {inet_addr(host)}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    char byte;
    if (connect(fd, (struct sockaddr *)&peer, sizeof peer) != 0)
        return -1;
    for (int round = 0; round < 200; round++)
        if (write(fd, "x", 1) != 1 || read(fd, &byte, 1) != 1)
            return -1;
    return 1;
}

int main(int count, char **arguments) {
    pthread_t thread;
    pthread_create(&thread, NULL, idle, NULL);
    return dl_iterate_phdr(exchange, arguments[1]) != 1;
}
