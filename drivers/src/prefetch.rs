//! Asking for memory ahead of its use. Rings are larger than the caches, so each buffer is cold.

const LINE: usize = 64;
/// Enough for a small message behind its headers.
const LINES: usize = 4;

/// Starts loading the first lines of a buffer. Any address will do.
#[inline(always)]
pub(crate) fn buffer(start: *const u8) {
    for offset in (0..LINES).map(|line| line * LINE) {
        line(start.wrapping_add(offset));
    }
}

/// Starts loading `length` bytes. Any address will do.
pub fn range(start: *const u8, length: usize) {
    for offset in (0..length + start.addr() % LINE).step_by(LINE) {
        line(start.wrapping_add(offset));
    }
}

pub fn value<T: ?Sized>(value: &T) {
    range(std::ptr::from_ref(value).cast(), size_of_val(value));
}

#[inline(always)]
pub(crate) fn line(address: *const u8) {
    // SAFETY: a prefetch changes nothing and never faults.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        std::arch::x86_64::_mm_prefetch(address.cast(), std::arch::x86_64::_MM_HINT_T0);
        #[cfg(target_arch = "aarch64")]
        std::arch::asm!("prfm pldl1keep, [{}]", in(reg) address, options(nostack, readonly));
    }
}
