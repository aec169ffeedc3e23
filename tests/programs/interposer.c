// Wraps `send`, and says so for a send with MSG_DONTROUTE.

static void *find_next(const char *name);
#define FINDER find_next
#include "finder.c"

#include <stdio.h>
#include <sys/socket.h>

ssize_t send(int fd, const void *bytes, size_t length, int flags) {
    typeof(send) *next = FINDER("send");
    if (flags & MSG_DONTROUTE)
        puts("interposed");
    return next(fd, bytes, length, flags);
}
