//! The program's pointers. Those that cannot be memory give `EFAULT`; to test the rest would cost
//! a system call. The caller of each function promises that a plausible pointer is a valid one.

use std::slice;

use libc::{c_void, socklen_t};
use rustix::io::Errno;
use sidewire_sys::kernel;

/// Linux maps nothing in the first page.
const LOWEST: usize = 4096;
/// The end of user space, with five levels of page tables.
const END: usize = 1 << 56;
/// AArch64 ignores an address's top byte.
const ADDRESS_BITS: usize = if cfg!(target_arch = "aarch64") {
    END - 1
} else {
    usize::MAX
};

#[inline]
pub(crate) fn is_plausible<T>(pointer: *const T, count: usize) -> bool {
    // In this form, a constant count leaves one comparison.
    let offset = (pointer.addr() & ADDRESS_BITS).wrapping_sub(LOWEST);
    let last =
        (count.checked_mul(size_of::<T>())).and_then(|size| (END - LOWEST).checked_sub(size));
    last.is_some_and(|last| offset <= last)
}

#[inline]
pub(crate) unsafe fn slice<'a, T>(pointer: *const T, count: usize) -> Result<&'a [T], Errno> {
    match count {
        0 => Ok(&[]),
        // SAFETY: it is not null, the size fits, and a plausible pointer has `count` readable values.
        _ if is_plausible(pointer, count) => Ok(unsafe { slice::from_raw_parts(pointer, count) }),
        _ => Err(Errno::FAULT),
    }
}

#[inline]
pub(crate) unsafe fn slice_mut<'a, T>(pointer: *mut T, count: usize) -> Result<&'a mut [T], Errno> {
    match count {
        0 => Ok(&mut []),
        _ if is_plausible(pointer, count) => {
            // SAFETY: it is not null, the size fits, and the program lends us `count` values.
            Ok(unsafe { slice::from_raw_parts_mut(pointer, count) })
        }
        _ => Err(Errno::FAULT),
    }
}

/// Whether this is plausible and of an ordinary length, which takes fewer steps to tell.
#[inline(always)]
fn is_plausible_and_short(pointer: *const u8, length: usize) -> bool {
    const LONGEST: usize = i32::MAX as usize;
    (1..=LONGEST).contains(&length) && is_plausible(pointer, LONGEST)
}

/// For a short way. It declines some slices that are valid, and all that are empty.
#[inline(always)]
pub(crate) unsafe fn short_slice<'a>(pointer: *const u8, length: usize) -> Option<&'a [u8]> {
    // SAFETY: as in `slice`.
    is_plausible_and_short(pointer, length)
        .then(|| unsafe { slice::from_raw_parts(pointer, length) })
}

#[inline(always)]
pub(crate) unsafe fn short_slice_mut<'a>(pointer: *mut u8, length: usize) -> Option<&'a mut [u8]> {
    // SAFETY: as in `slice_mut`.
    is_plausible_and_short(pointer, length)
        .then(|| unsafe { slice::from_raw_parts_mut(pointer, length) })
}

#[inline]
pub(crate) unsafe fn read<T>(pointer: *const T) -> Result<T, Errno> {
    // SAFETY: it is read only if plausible, and then holds a `T`, at any alignment.
    is_plausible(pointer, 1)
        .then(|| unsafe { pointer.read_unaligned() })
        .ok_or(Errno::FAULT)
}

#[inline]
pub(crate) unsafe fn read_optional<T>(pointer: *const T) -> Result<Option<T>, Errno> {
    // SAFETY: a pointer that is not null is the program's, and holds a `T` if it is plausible.
    (!pointer.is_null())
        .then(|| unsafe { read(pointer) })
        .transpose()
}

#[inline]
pub(crate) unsafe fn write<T>(pointer: *mut T, value: T) -> Result<(), Errno> {
    // SAFETY: it is written only if plausible, and then has room for a `T`, at any alignment.
    is_plausible(pointer, 1)
        .then(|| unsafe { pointer.write_unaligned(value) })
        .ok_or(Errno::FAULT)
}

/// For an address that need not be valid. `T` is made of integers. Gives nothing if some of it
/// cannot be read, or there is more than any list of descriptors.
#[cold]
pub(crate) fn copy_of<T: Copy + Default>(address: usize, count: usize) -> Vec<T> {
    const MOST: usize = 1 << 20;
    if !(1..=MOST).contains(&count) {
        return Vec::new();
    }
    let mut copy = vec![T::default(); count];
    let length = size_of_val(&copy[..]);
    let (to, from) = ([copy.as_mut_ptr() as usize, length], [address, length]);
    let (to, from, thread) = (&raw const to, &raw const from, kernel::thread_id());
    // SAFETY: the kernel writes to the copy only.
    match unsafe { sidewire_sys::syscall!(SYS_process_vm_readv, thread, to, 1, from, 1) } {
        Ok(copied) if copied == length => copy,
        Ok(_) | Err(Errno::FAULT) => Vec::new(),
        // SAFETY: where a sandbox refuses that call, the program's word is all that we have.
        Err(_) => unsafe { slice(address as *const T, count) }
            .unwrap_or_default()
            .to_vec(),
    }
}

/// Copies as much of `value` as fits in `room` bytes, and says how much that is.
#[inline]
pub(crate) unsafe fn fill(pointer: *mut c_void, room: usize, value: &[u8]) -> Result<usize, Errno> {
    let copy = |value: &[u8]| {
        // SAFETY: `pointer` has `room` bytes, and `value` has been cut to fit them.
        unsafe { slice_mut(pointer.cast(), value.len()) }?.copy_from_slice(value);
        Ok(value.len())
    };
    // With an arm of its own, a whole value of constant length is copied without a call.
    match value.get(..room).filter(|part| part.len() < value.len()) {
        Some(part) => copy(part),
        None => copy(value),
    }
}

/// The room that the program offers for a name or an option.
#[inline]
pub(crate) unsafe fn room(length: *const socklen_t) -> Result<usize, Errno> {
    // SAFETY: `length` points to the program's `socklen_t`.
    usize::try_from(unsafe { read(length) }? as i32).map_err(|_| Errno::INVAL)
}
