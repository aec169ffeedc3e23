//! Sites in code that has been generated at run time. Its maker may move it or write over it, so it
//! is never changed.

use std::ffi::c_long;
use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use crate::image::Segment;
use crate::pages::pointer;
use crate::{Obstacle, aarch64, x86};

/// How many pages are looked at in one step. Runtimes reserve gigabytes, and touch little of them.
const PAGES: usize = 1 << 14;
/// And how many are copied at once.
const COPIED: usize = 32;

/// Fails if such code has a site that matters. `is_loaded` says whether an object has code there.
pub(crate) fn check(
    is_loaded: impl Fn(&Range<u64>) -> bool,
    matters: impl Fn(c_long) -> bool,
) -> Result<(), Obstacle> {
    let maps = std::fs::read("/proc/thread-self/maps").unwrap_or_default();
    let maps = String::from_utf8_lossy(&maps);
    for range in maps.lines().filter_map(generated_code) {
        let has_site =
            !is_loaded(&range) && has_site(range, &matters).map_err(|_| Obstacle::Unreadable)?;
        if has_site {
            return Err(Obstacle::Generated);
        }
    }
    Ok(())
}

/// The addresses in a line of `maps`, if they are executable and have no lasting file. A mapping of
/// such a file may be an object that the loader has yet to list.
fn generated_code(line: &str) -> Option<Range<u64>> {
    let mut fields = line.split_ascii_whitespace();
    let ((start, end), rights) = (fields.next()?.split_once('-')?, fields.next()?);
    let has_no_file = fields.nth(3).is_none_or(|name| {
        let kinds = ["[anon", "[heap]", "/memfd:", "/dev/zero", "/anon_hugepage"];
        kinds.iter().any(|kind| name.starts_with(kind))
    });
    let address = |digits| u64::from_str_radix(digits, 16).ok();
    (rights.contains('x') && has_no_file).then_some(address(start)?..address(end)?)
}

fn has_site(range: Range<u64>, matters: &impl Fn(c_long) -> bool) -> io::Result<bool> {
    let memory = File::open("/proc/thread-self/mem").ok();
    let page = rustix::param::page_size() as u64;
    let (mut residence, mut copy) = (vec![0; PAGES], Vec::new());
    for first in range.clone().step_by(PAGES * page as usize) {
        let length = (range.end - first).min(PAGES as u64 * page);
        let residence = &mut residence[..(length / page) as usize];
        // SAFETY: there is a byte for each page. The call fails if some have been unmapped since.
        if unsafe { libc::mincore(pointer(first), length as usize, residence.as_mut_ptr()) } != 0 {
            residence.fill(1);
        }
        for (index, pages) in residence.chunks(COPIED).enumerate() {
            let is_resident = |state: &u8| state & 1 == 1;
            let mut start = first + (index * COPIED) as u64 * page;
            for run in pages.chunk_by(|one, other| is_resident(one) == is_resident(other)) {
                let end = start + run.len() as u64 * page;
                // A site's instructions may begin on the page before, and end on the next.
                let wanted =
                    range.start.max(start.saturating_sub(x86::RUN_UP))..range.end.min(end + 16);
                if is_resident(&run[0]) && read(memory.as_ref(), wanted.clone(), &mut copy)? {
                    let code = Segment {
                        address: wanted.start,
                        bytes: &copy,
                        is_code: true,
                        offset: 0,
                    };
                    if is_in(&code, matters) {
                        return Ok(true);
                    }
                }
                start = end;
            }
        }
    }
    Ok(false)
}

fn is_in(code: &Segment<'_>, matters: &impl Fn(c_long) -> bool) -> bool {
    if cfg!(target_arch = "x86_64") {
        return x86::has_generated_site(code, matters);
    }
    let mut sites = Vec::new();
    aarch64::find(code, matters, &mut sites);
    !sites.is_empty()
}

/// The kernel copies it, since another thread may unmap it meanwhile. Says whether it was there.
/// `memory` also gives execute-only pages, but a process that is not dumpable cannot open it.
fn read(memory: Option<&File>, range: Range<u64>, copy: &mut Vec<u8>) -> io::Result<bool> {
    copy.resize((range.end - range.start) as usize, 0);
    let copied = match memory {
        Some(memory) => memory.read_at(copy, range.start),
        None => {
            let [to, from] = [copy.as_mut_ptr().cast(), pointer(range.start)].map(|iov_base| {
                let iov_len = copy.len();
                libc::iovec { iov_base, iov_len }
            });
            let thread = rustix::thread::gettid().as_raw_pid();
            // SAFETY: the kernel writes to the copy only.
            let copied = unsafe { libc::process_vm_readv(thread, &to, 1, &from, 1, 0) };
            usize::try_from(copied).map_err(|_| io::Error::last_os_error())
        }
    };
    match copied {
        Ok(length) => Ok((copy.truncate(length), true).1),
        Err(error) if matches!(error.raw_os_error(), Some(libc::EFAULT | libc::EIO)) => Ok(false),
        Err(error) => Err(error),
    }
}
