// Three threads each check an echo server, and hand their result on through the connection alone,
// which a race detector must accept. First a child does, and a timer's signal comes throughout.
// usage: checked_client ADDRESS PORT [STACK_BYTES]

#include <arpa/inet.h>
#include <errno.h>
#include <pthread.h>
#include <signal.h>
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/epoll.h>
#include <sys/time.h>
#include <sys/wait.h>
#include <unistd.h>

enum { THREADS = 3, ROUNDS = 100, LENGTH = 1000 };

static struct sockaddr_in server = {.sin_family = AF_INET};
static pthread_attr_t attributes;

#ifdef OWN_OPTIONS
const char *__asan_default_options(void) { return "detect_leaks=1"; }
#endif

static void check(int holds, const char *what) {
    if (!holds) {
        perror(what);
        exit(1);
    }
}

static int connected(int kind) {
    int fd = socket(AF_INET, kind, 0);
    check(connect(fd, (struct sockaddr *)&server, sizeof server) == 0, "connect");
    return fd;
}

static void echo(int fd) {
    char *sent = malloc(LENGTH), *received = malloc(LENGTH);
    int set = epoll_create1(0);
    struct epoll_event event = {.events = EPOLLIN};
    check(epoll_ctl(set, EPOLL_CTL_ADD, fd, &event) == 0, "epoll_ctl");
    for (int round = 0; round < ROUNDS; round++) {
        memset(sent, round, LENGTH);
        check(write(fd, sent, LENGTH) == LENGTH, "write");
        while (epoll_wait(set, &event, 1, -1) != 1)
            check(errno == EINTR, "epoll_wait");
        check(recv(fd, received, LENGTH, MSG_WAITALL) == LENGTH, "recv");
        check(memcmp(sent, received, LENGTH) == 0, "the echo");
    }
    close(set);
    free(sent);
    free(received);
}

struct Job {
    int fd, done;
};

static void *announce(void *argument) {
    struct Job *job = argument;
    job->done = 1;
    check(write(job->fd, "!", 1) == 1, "write");
    return NULL;
}

static void *work(void *unused) {
    int stream = connected(SOCK_STREAM), datagrams = connected(SOCK_DGRAM);
    echo(stream);
    echo(datagrams);
    struct Job job = {.fd = stream};
    pthread_t other;
    char byte;
    check(pthread_create(&other, &attributes, announce, &job) == 0, "pthread_create");
    check(read(stream, &byte, 1) == 1 && job.done, "the announcement");
    pthread_join(other, NULL);
    close(stream);
    close(datagrams);
    return unused;
}

static atomic_int signals;

static void count_signal(int number) { signals += number == SIGALRM; }

static void in_a_child(void) {
    int status, fd = connected(SOCK_DGRAM);
    echo(fd);
    close(fd);
    if (fork() == 0) {
        echo(connected(SOCK_STREAM));
        exit(0);
    }
    check(wait(&status) > 0 && status == 0, "the child");
}

// Threads that share nothing but the numbers of their descriptors.
static void *churn(void *unused) {
    for (int round = 0; round < 200; round++) {
        close(epoll_create1(0));
        usleep(50);
    }
    return unused;
}

static void in_threads(void *(*job)(void *)) {
    pthread_t threads[THREADS];
    for (int index = 0; index < THREADS; index++)
        check(pthread_create(&threads[index], &attributes, job, NULL) == 0, "pthread_create");
    for (int index = 0; index < THREADS; index++)
        pthread_join(threads[index], NULL);
}

int main(int count, char **arguments) {
    inet_pton(AF_INET, arguments[1], &server.sin_addr);
    server.sin_port = htons(atoi(arguments[2]));
    pthread_attr_init(&attributes);
    if (count > 3)
        check(pthread_attr_setstacksize(&attributes, atoi(arguments[3])) == 0, "the stack");
    in_a_child();
    in_threads(churn);
    sigaction(SIGALRM, &(struct sigaction){.sa_handler = count_signal, .sa_flags = SA_RESTART}, NULL);
    setitimer(ITIMER_REAL, &(struct itimerval){{0, 2000}, {0, 1}}, NULL);
    in_threads(work);
    return signals == 0;
}
