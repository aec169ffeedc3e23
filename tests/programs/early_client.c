/* Connects, and starts itself again. The library in that program writes before `main`. */
#include <arpa/inet.h>
#include <spawn.h>
#include <stdlib.h>
#include <sys/wait.h>
#include <unistd.h>

enum { INHERITED = 9 };

#ifdef LIBRARY
__attribute__((constructor)) static void write_early(void) {
    if (getenv("EARLY"))
        _exit(write(INHERITED, "early", 5) != 5);
}
#else
extern char **environ;

int main(int count, char **words) {
    struct sockaddr_in server = {AF_INET, htons(7000), {inet_addr(words[count - 1])}};
    int fd = dup2(socket(AF_INET, SOCK_STREAM, 0), INHERITED), status = 1;
    char echo[5];
    pid_t child;
    setenv("EARLY", "1", 1);
    return connect(fd, (struct sockaddr *)&server, sizeof server) ||
           posix_spawn(&child, words[0], NULL, NULL, words, environ) ||
           waitpid(child, &status, 0) != child || status ||
           recv(fd, echo, 5, MSG_WAITALL) != 5 || write(1, echo, 5) != 5;
}
#endif
