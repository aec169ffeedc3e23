// usage: client ADDRESS PORT PLUG_IN FILE
// Talks to an echo server by each way that differs on an old glibc, and prints what it finds.
// FILE is executable, and of no known format.
#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <gnu/libc-version.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

typedef ssize_t (*Send)(int, const void *, size_t, int);

static void talk(int socket, Send sender) {
    for (int round = 0; round < 100; round++) {
        int echo = -1;
        assert(sender(socket, &round, sizeof round, 0) == sizeof round);
        assert(recv(socket, &echo, sizeof echo, MSG_WAITALL) == sizeof echo && echo == round);
    }
}

static void *find(const char *library, const char *name) {
    void *handle = dlopen(library, RTLD_NOW | RTLD_LOCAL);
    assert(handle);
    return dlsym(handle, name);
}

static void spawn(const char *name, typeof(posix_spawn) *spawner, char *path) {
    char *arguments[] = {path, NULL};
    int child, status = -1, error = spawner(&child, path, NULL, NULL, arguments, environ);
    if (!error) {
        waitpid(child, &status, 0);
    }
    printf("%s: %s, status %d\n", name, strerror(error), status);
}

int main(int count, char **arguments) {
    if (count == 1) {
        return 0;
    }
    setbuf(stdout, NULL);
    printf("glibc %s\n", gnu_get_libc_version());
    struct sockaddr_in server = {AF_INET, htons(atoi(arguments[2])), {inet_addr(arguments[1])}};
    int ours = socket(AF_INET, SOCK_STREAM | SOCK_CLOEXEC, 0);
    assert(connect(ours, (struct sockaddr *)&server, sizeof server) == 0);
    talk(ours, send);
    talk(ours, find("libc.so.6", "send"));
    talk(ours, find("libpthread.so.0", "send"));

    spawn("posix_spawn of itself", posix_spawn, arguments[0]);
    spawn("posix_spawn", posix_spawn, arguments[4]);
    spawn("posix_spawnp", posix_spawnp, arguments[4]);
    int (*read_asynchronously)(const char *) = find(arguments[3], "read_asynchronously");
    printf("aio_read: %d\n", read_asynchronously(arguments[4]));
    void *recent = dlsym(RTLD_DEFAULT, "close_range");
    printf("close_range: %s, %s\n", recent ? "found" : "missing", dlerror() ? "error" : "no error");
    talk(ours, send);

    // Only the guardian can end the stream now.
    puts("ready");
    getchar();
    raise(SIGKILL);
}
