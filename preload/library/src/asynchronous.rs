//! POSIX asynchronous I/O, which the C library does by calls that cannot be interposed.

use libc::{aiocb, c_int, c_void};
use sidewire_runtime::{Errno, calls};

use crate::hook::fail;

/// # Safety
/// Each of the `count` blocks is null or readable.
unsafe fn release(blocks: *const *const aiocb, count: c_int) -> Result<(), Errno> {
    // SAFETY: the index is within the list, and each block is null or readable.
    let mut blocks =
        (0..count.max(0) as usize).filter_map(|index| unsafe { (*blocks.add(index)).as_ref() });
    blocks.try_for_each(|block| calls::before_asynchronous_call(block.aio_fildes))
}

wrap! {
    fn aio_read(block: *const aiocb) -> c_int = |real| release(&block, 1).map_or_else(fail, |()| real!());
    fn aio_read64(block: *const aiocb) -> c_int = |real| release(&block, 1).map_or_else(fail, |()| real!());
    fn aio_write(block: *const aiocb) -> c_int = |real| release(&block, 1).map_or_else(fail, |()| real!());
    fn aio_write64(block: *const aiocb) -> c_int = |real| release(&block, 1).map_or_else(fail, |()| real!());
    fn lio_listio(mode: c_int, blocks: *const *const aiocb, count: c_int, event: *mut c_void) -> c_int =
        |real| release(blocks, count).map_or_else(fail, |()| real!());
    fn lio_listio64(mode: c_int, blocks: *const *const aiocb, count: c_int, event: *mut c_void) -> c_int =
        |real| release(blocks, count).map_or_else(fail, |()| real!());
}
