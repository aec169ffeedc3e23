// Talks to an echo server by a `send` that `find` has looked up, and prints what it is like.
//
// usage: look_up_client HOST [LIBRARY]

#include <arpa/inet.h>
#include <assert.h>
#include <dlfcn.h>
#include <stdio.h>
#include <string.h>

__attribute__((weak)) void *find(const char *name);

static typeof(send) *found;

#ifdef EARLY
static void before_constructors(void) { found = find("send"); }
__attribute__((section(".preinit_array"))) void (*early)(void) = before_constructors;
#endif

int main(int count, char **arguments) {
    struct sockaddr_in peer = {AF_INET, htons(7000), {inet_addr(arguments[1])}};
    int fd = socket(AF_INET, SOCK_STREAM, 0), pair[2];
    assert(connect(fd, (struct sockaddr *)&peer, sizeof peer) == 0);

    typeof(find) *finder = count > 2 ? dlsym(dlopen(arguments[2], RTLD_NOW), "find") : find;
    if (!found) {
        found = finder("send");
        printf("found: %d, error: %d\n", found != NULL, dlerror() != NULL);
    }
    if (!found)
        found = send;
    assert(socketpair(AF_UNIX, SOCK_DGRAM, 0, pair) == 0);
    assert(found(pair[0], "x", 1, MSG_DONTROUTE) == 1);

    for (int order = 0, echo; order < 300; order++) {
        assert(found(fd, &order, sizeof order, MSG_NOSIGNAL) == sizeof order);
        assert(recv(fd, &echo, sizeof echo, MSG_WAITALL) == sizeof echo && echo == order);
    }
}
