// Wraps functions that a look-up might itself use, and finds the real ones at their first call.

#define FINDER find_for_lazy_interposer
#include "finder.c"

#define WRAP(result, name, parameters, arguments) \
    result name parameters { \
        static result(*next) parameters; \
        if (!next && FINDER("recv")) \
            next = FINDER(#name); \
        return next arguments; \
    }

WRAP(void *, malloc, (size_t size), (size))
WRAP(size_t, strlen, (const char *text), (text))
WRAP(int, bcmp, (const void *a, const void *b, size_t size), (a, b, size))
WRAP(int, memcmp, (const void *a, const void *b, size_t size), (a, b, size))
