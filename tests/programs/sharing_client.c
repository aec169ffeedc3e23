// Shares a socket by an inline call before it is connected. One holder then connects it, and the
// other talks to an echo server on it.
//
// FORK is the number of the call, or else CHANNEL is the type of a Unix socket to pass it on.
// With SWAP it goes the other way, and takes the number of a socket that the C library has made.
// LARGE gives the program too much code to be searched at its first socket.
//
// usage: sharing_client HOST WAY, or sharing_client receive

#include <arpa/inet.h>
#include <assert.h>
#include <signal.h>
#include <stdio.h>
#include <string.h>
#include <sys/un.h>
#include <sys/wait.h>
#include <unistd.h>

#include "inline_calls.c"

#ifdef LARGE
__asm__(".pushsection .text; .fill 200000, 1, 0xcc; .popsection");
#endif

static const struct sockaddr_un RECEIVER = {AF_UNIX, "receiver"};
static struct sockaddr_in peer;

static void join(int fd) { assert(connect(fd, (struct sockaddr *)&peer, sizeof peer) == 0); }

static void talk(int fd) {
    for (int order = 0, echo; order < 300; order++) {
        assert(send(fd, &order, sizeof order, MSG_NOSIGNAL) == sizeof order);
        assert(recv(fd, &echo, sizeof echo, MSG_WAITALL) == sizeof echo && echo == order);
    }
}

static void say_and_wait(const char *word) {
    puts(word);
    fflush(stdout);
    getchar();
}

#ifdef FORK

static void share(int fd, const char *way) {
    int turns[2], status;
    assert(pipe(turns) == 0);
    int is_child = transfer(FORK, SIGCHLD, NULL, 0, 0) == 0;
    if (is_child == (strcmp(way, "child_connects") == 0)) {
        join(fd);
        assert(write(turns[1], "x", 1) == 1);
    } else {
        assert(read(turns[0], &status, 1) == 1);
        talk(fd);
    }
    assert(is_child || (wait(&status) > 0 && status == 0));
}

#else

static char byte;
static struct iovec data = {&byte, 1};
static struct {
    struct cmsghdr header;
    int fd;
} rights = {{CMSG_LEN(sizeof(int)), SOL_SOCKET, SCM_RIGHTS}};
static struct msghdr message = {NULL, 0, &data, 1, &rights, sizeof rights};

static void share(int fd, const char *way) {
    int channel = socket(AF_UNIX, CHANNEL, 0);
    assert(connect(channel, (struct sockaddr *)&RECEIVER, sizeof RECEIVER) == 0);
#ifdef SWAP
    transfer(SYS_close, fd, NULL, 0, 0);
    assert(transfer(SYS_recvmsg, channel, &message, 0, 0) == 1 && rights.fd == fd);
#else
    rights.fd = fd;
    assert(transfer(SYS_sendmsg, channel, &message, 0, 0) == 1);
#endif
    if (strcmp(way, "closing") == 0)
        close(channel);
    else if (strcmp(way, "closing_a_range") == 0)
        closefrom(channel);
    else if (strcmp(way, "replacing") == 0)
        dup2(STDIN_FILENO, channel);
    else if (strcmp(way, "open") != 0)
        transfer(SYS_close, channel, NULL, 0, 0);
    say_and_wait("sent");
    join(fd);
    say_and_wait("connected");
}

static void receive(void) {
    int listener = socket(AF_UNIX, CHANNEL, 0);
    assert(bind(listener, (struct sockaddr *)&RECEIVER, sizeof RECEIVER) == 0);
    assert(CHANNEL == SOCK_DGRAM || listen(listener, 1) == 0);
    say_and_wait("listening");
    int channel = CHANNEL == SOCK_DGRAM ? listener : accept(listener, NULL, NULL);
    say_and_wait("accepted");
#ifdef SWAP
    rights.fd = socket(AF_INET, SOCK_STREAM, 0);
    assert(sendmsg(channel, &message, 0) == 1);
#else
    assert(recvmsg(channel, &message, 0) == 1);
#endif
    say_and_wait("received");
    talk(rights.fd);
}

#endif

int main(int count, char **arguments) {
#ifndef FORK
    if (count == 2)
        return receive(), 0;
#endif
    peer = (struct sockaddr_in){AF_INET, htons(7000), {inet_addr(arguments[1])}};
    int fd = strcmp(arguments[2], "made_inline") == 0
                 ? transfer(SYS_socket, AF_INET, (void *)SOCK_STREAM, 0, 0)
                 : socket(AF_INET, SOCK_STREAM, 0);
    if (strcmp(arguments[2], "unshared") == 0) {
        join(fd);
        talk(fd);
        say_and_wait("talked");
    } else {
        share(fd, arguments[2]);
    }
}
