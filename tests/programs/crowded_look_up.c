// Has an opened library look a function up, here and in forked children, while another thread
// keeps doing the same with the lock of the loader's list held.
#define _GNU_SOURCE
#include <dlfcn.h>
#include <link.h>
#include <pthread.h>
#include <sys/wait.h>
#include <unistd.h>

static void *(*find)(const char *);

static int visit(struct dl_phdr_info *object, size_t size, void *unused) {
    return find("close") != NULL;
}

static void *crowd(void *unused) {
    for (;;) {
        dl_iterate_phdr(visit, NULL);
        usleep(1);
    }
}

int main(int count, char **arguments) {
    pthread_t thread;
    int status = 0;
    find = dlsym(dlopen(arguments[1], RTLD_NOW), "find");
    pthread_create(&thread, NULL, crowd, NULL);
    for (int round = 0; round < 2000 && status == 0; round++) {
        status = find("close") == NULL;
        if (round % 20 == 0 && fork() == 0) {
            alarm(20);
            _exit(find("close") == NULL);
        }
        if (round % 20 == 0)
            wait(&status);
    }
    _exit(status != 0);
}
