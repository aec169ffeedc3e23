//! Executable memory that belongs to no object.

use std::ops::Range;

/// Whether there is any. `is_loaded` says whether an object has code at those addresses.
pub(crate) fn exists(is_loaded: impl Fn(&Range<u64>) -> bool) -> bool {
    let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    (maps.lines().filter_map(generated_code)).any(|range| !is_loaded(&range))
}

/// The addresses in a line of `maps`, if they are executable and have no lasting file. A mapping of
/// such a file may be an object that the loader has yet to list.
fn generated_code(line: &str) -> Option<Range<u64>> {
    let mut fields = line.split_ascii_whitespace();
    let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
    let has_no_file = fields.nth(3).is_none_or(|name| {
        let kinds = [
            "[anon",
            "[heap]",
            "/memfd:",
            "/dev/zero",
            "/SYSV",
            "/anon_hugepage",
        ];
        kinds.iter().any(|kind| name.starts_with(kind))
    });
    let address = |digits| u64::from_str_radix(digits, 16).ok();
    (rights.contains('x') && has_no_file).then_some(address(start)?..address(end)?)
}
