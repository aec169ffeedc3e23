//! The order in which the adapter and we see each other's writes. No emulation checks these. Each
//! is the instruction that rdma-core 44 has for it, under the name given, in `util/udma_barrier.h`.

use std::arch::asm;

/// Descriptors reach memory before the record that covers them: `udma_to_device_barrier`.
#[inline(always)]
pub(super) fn before_record() {
    // SAFETY: a barrier only waits.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb st", options(nostack, preserves_flags));
    }
}

/// A completion is read only after its owner's bit: `udma_from_device_barrier`.
#[inline(always)]
pub(super) fn after_ownership() {
    // SAFETY: a barrier only waits.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("lfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb ld", options(nostack, preserves_flags));
    }
}

/// Before a doorbell, so that it follows its record, and after it, so that it leaves the processor's
/// write-combining buffer: `mmio_wc_start` and `mmio_flush_writes`.
#[inline(always)]
pub(super) fn around_doorbell() {
    // SAFETY: a barrier only waits.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("sfence", options(nostack, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("dsb st", options(nostack, preserves_flags));
    }
}
