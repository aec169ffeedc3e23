// A library that makes its system calls itself.

#include <sys/syscall.h>

static inline long transfer(long number, int fd, void *bytes, int length, int flags) {
#ifdef __x86_64__
    register long r10 __asm__("r10") = flags, r8 __asm__("r8") = 0, r9 __asm__("r9") = 0;
    __asm__ volatile("syscall"
                     : "+a"(number)
                     : "D"(fd), "S"(bytes), "d"((long)length), "r"(r10), "r"(r8), "r"(r9)
                     : "rcx", "r11", "memory");
    return number;
#else
#error "inline calls are redirected only on x86-64"
#endif
}

int inline_send(int fd, void *bytes, int length, int flags) {
    return transfer(SYS_sendto, fd, bytes, length, flags);
}

int inline_recv(int fd, void *bytes, int length, int flags) {
    return transfer(SYS_recvfrom, fd, bytes, length, flags);
}
