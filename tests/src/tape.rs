//! Endless streams whose every byte can be checked, and counts of them that outlive a process.

use std::fs::File;
use std::ptr;
use std::sync::LazyLock;
use std::sync::atomic::AtomicU64;

use rustix::mm::{MapFlags, ProtFlags, mmap};

use crate::Random;

/// Every stream goes round this from a start of its own. Its length is prime.
pub static TAPE: LazyLock<Vec<u8>> = LazyLock::new(|| {
    let mut random = Random::new(0);
    (0..1_000_003).map(|_| random.below(256) as u8).collect()
});

/// A stream from `position`, as far as the end of the tape.
pub fn tape_from(position: u64) -> &'static [u8] {
    &TAPE[position as usize % TAPE.len()..]
}

/// The numbers at the start of a file that several processes map.
pub fn counts_in<const N: usize>(file: &File) -> &'static [AtomicU64; N] {
    let (access, length) = (ProtFlags::READ | ProtFlags::WRITE, 8 * N);
    // SAFETY: the kernel chooses the address, and the mapping is never removed.
    unsafe { &*(mmap(ptr::null_mut(), length, access, MapFlags::SHARED, file, 0).unwrap()).cast() }
}
