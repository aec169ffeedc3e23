// The only part of the client that needs librt.
#include <aio.h>
#include <errno.h>
#include <fcntl.h>
#include <stddef.h>

int read_asynchronously(const char *path) {
    char room[4];
    struct aiocb block = {.aio_fildes = open(path, O_RDONLY), .aio_buf = room, .aio_nbytes = sizeof room};
    const struct aiocb *blocks[] = {&block};
    if (aio_read(&block) != 0 || aio_suspend(blocks, 1, NULL) != 0) {
        return -errno;
    }
    return aio_return(&block);
}
