//! Executable memory that belongs to no object.

use std::ffi::c_long;
use std::ops::Range;

/// The calls that can make it.
pub(crate) const MAPPING: &[c_long] = &[
    libc::SYS_mmap,
    libc::SYS_mprotect,
    libc::SYS_pkey_mprotect,
    libc::SYS_shmat,
];

/// Whether there is any. `is_loaded` says whether an object has code at those addresses.
pub(crate) fn exists(is_loaded: impl Fn(&Range<u64>) -> bool) -> bool {
    let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    (maps.lines().filter_map(executable)).any(|range| !is_loaded(&range))
}

/// The addresses in a line of `maps`, if they are executable and the kernel has not made them so.
fn executable(line: &str) -> Option<Range<u64>> {
    let mut fields = line.split_ascii_whitespace();
    let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
    let is_kernels = matches!(fields.nth(3), Some("[vsyscall]" | "[uprobes]" | "[stack]"));
    let address = |digits| u64::from_str_radix(digits, 16).ok();
    (rights.contains('x') && !is_kernels).then_some(address(start)?..address(end)?)
}
