// A client that has libffi generate code, and with -DALLOCATOR a library that replaces `mmap` as
// tcmalloc does.

#define _GNU_SOURCE
#include <arpa/inet.h>
#include <assert.h>
#include <link.h>
#include <pthread.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <sys/wait.h>
#include <unistd.h>

#ifdef ALLOCATOR

int mappings, executable_mappings;

void *mmap(void *start, size_t length, int rights, int flags, int fd, off_t offset) {
    mappings++;
    executable_mappings += (rights & PROT_EXEC) != 0;
    return (void *)syscall(SYS_mmap, start, length, rights, flags, fd, offset);
}

// It runs before sidewire's.
__attribute__((constructor)) static void map_early(void) {
    void *(*volatile first)(void *, size_t, int, int, int, off_t) = mmap;
    int before = mappings;
    first(NULL, 4096, PROT_READ, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    assert(mappings == before + 1);
}

#else

extern int executable_mappings;
void *ffi_closure_alloc(size_t size, void **code);

static pthread_barrier_t barrier;

static void generate(void) {
    void *code;
    assert(ffi_closure_alloc(1 << 16, &code) && executable_mappings > 0);
}

static int pause_within(struct dl_phdr_info *info, size_t size, void *unused) {
    pthread_barrier_wait(&barrier);
    pthread_barrier_wait(&barrier);
    return 1;
}

static void *hold_the_loaders_lock(void *unused) {
    dl_iterate_phdr(pause_within, NULL);
    return NULL;
}

// The child's copy of that lock stays taken.
static void generate_in_a_child(void) {
    pthread_t holder;
    int status;
    pthread_barrier_init(&barrier, NULL, 2);
    pthread_create(&holder, NULL, hold_the_loaders_lock, NULL);
    pthread_barrier_wait(&barrier);
    if (fork() == 0) {
        alarm(20);
        generate();
        _exit(0);
    }
    assert(wait(&status) > 0 && status == 0);
    pthread_barrier_wait(&barrier);
    pthread_join(holder, NULL);
}

int main(int count, char **arguments) {
    generate_in_a_child();
    generate();
    struct sockaddr_in server = {AF_INET, htons(7000), {inet_addr(arguments[1])}};
    int fd = socket(AF_INET, SOCK_STREAM, 0);
    assert(connect(fd, (struct sockaddr *)&server, sizeof server) == 0);
    for (int echo, round = 0; round < 200; round++) {
        assert(write(fd, &round, 4) == 4 && read(fd, &echo, 4) == 4 && echo == round);
    }
}

#endif
