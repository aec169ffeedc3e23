//! Debuggers and uprobes put `int3` over the first byte of an instruction. Decoding would go astray
//! there, so such code is read from its file instead.

use std::collections::BTreeSet;
use std::fs::File;
use std::os::unix::fs::FileExt;
use std::path::Path;

use crate::image::Segment;
use crate::pages::PAGE;

const BREAKPOINT: u8 = 0xcc;

/// A segment's bytes as its file has them, and where memory has breakpoints instead.
pub(crate) struct Original {
    pub(crate) bytes: Vec<u8>,
    pub(crate) breakpoints: BTreeSet<u64>,
}

/// `None` if the segment is as it was loaded, or differs from the file by more than breakpoints.
pub(crate) fn original(code: &Segment<'_>, file: &Path) -> Option<Original> {
    has_private_pages(code)?.then_some(())?;
    let mut bytes = vec![0; code.bytes.len()];
    File::open(file)
        .ok()?
        .read_exact_at(&mut bytes, code.offset)
        .ok()?;
    let pairs = (code.address..).zip(code.bytes.iter().zip(&bytes));
    let changes = pairs.filter(|(_, (now, before))| now != before);
    let breakpoints = changes.map(|(address, (&now, _))| (now == BREAKPOINT).then_some(address));
    Some(Original {
        breakpoints: breakpoints.collect::<Option<_>>()?,
        bytes,
    })
}

/// A page that has been written to is in memory or swapped, and no longer the file's.
fn has_private_pages(code: &Segment<'_>) -> Option<bool> {
    let (first, end) = (code.address / PAGE, code.end().div_ceil(PAGE));
    let mut entries = vec![0; 8 * (end - first) as usize];
    let map = File::open("/proc/self/pagemap").ok()?;
    map.read_exact_at(&mut entries, 8 * first).ok()?;
    let mut states = entries
        .as_chunks()
        .0
        .iter()
        .map(|&it| u64::from_ne_bytes(it) >> 61);
    Some(states.any(|state| state != 0 && state & 1 == 0))
}
