// Looks a function up from whichever object this is built into.

#define _GNU_SOURCE
#include <dlfcn.h>
#include <stddef.h>

#ifdef __x86_64__
#define FIRST_VERSION "GLIBC_2.2.5"
#else
#define FIRST_VERSION "GLIBC_2.17"
#endif

#ifndef WHERE
#define WHERE RTLD_NEXT
#endif
#define LIBC dlopen("libc.so.6", RTLD_LAZY)

void *FINDER(const char *name) {
#ifdef VERSION
    return dlvsym(WHERE, name, VERSION);
#else
    return dlsym(WHERE, name);
#endif
}
