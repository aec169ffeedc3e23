//! Memory for stubs, and replacing pages of code under running threads. No page is ever writable
//! and executable at once, and a host that forbids making code is obeyed.

use std::collections::BTreeMap;
use std::ffi::{CStr, c_void};
use std::ops::{Range, RangeInclusive};
use std::ptr;

use rustix::fs::{Mode, OFlags};
use rustix::io::Errno;
use rustix::mm::{self, MapFlags, MprotectFlags, MremapFlags, ProtFlags};
use rustix::process::{Resource, getrlimit};

use crate::Image;

pub(crate) const PAGE: u64 = 4096;
/// Linux's usual `vm.mmap_min_addr`. Root may map below it, and null pointers must still fault.
const LOWEST: u64 = 1 << 16;
/// What Linux leaves for the main stack, whatever its limit.
const STACK_ROOM: RangeInclusive<u64> = 128 << 20..=1 << 40;
const WRITABLE: ProtFlags = ProtFlags::READ.union(ProtFlags::WRITE);
const EXECUTABLE: MprotectFlags = MprotectFlags::READ.union(MprotectFlags::EXEC);

pub(crate) fn pointer(address: u64) -> *mut c_void {
    ptr::with_exposed_provenance_mut(address as usize)
}

/// Pages at addresses that jumps dictate. They are unmapped when this is dropped.
pub(crate) struct Stubs {
    /// How much of each page is used, from its start.
    pages: BTreeMap<u64, u64>,
    /// Above this the main stack may grow.
    ceiling: u64,
}

impl Stubs {
    pub(crate) fn new() -> Self {
        // SAFETY: it has no precondition. The name that it points to is at the top of the stack.
        let top = unsafe { libc::getauxval(libc::AT_EXECFN) };
        let limit = getrlimit(Resource::Stack).current.unwrap_or(u64::MAX);
        let room = limit.clamp(*STACK_ROOM.start(), *STACK_ROOM.end());
        Self {
            pages: BTreeMap::new(),
            ceiling: top.saturating_sub(room),
        }
    }

    /// Room that begins at one of `starts`, in a page that we have already.
    pub(crate) fn reserve_mapped(
        &mut self,
        starts: RangeInclusive<u64>,
        length: usize,
    ) -> Option<u64> {
        let mut pages = self
            .pages
            .range_mut(starts.start() & !(PAGE - 1)..=*starts.end());
        pages.find_map(|(&page, used)| {
            let start = (page + *used).max(*starts.start());
            let end = start - page + length as u64;
            (starts.contains(&start) && end <= PAGE).then(|| (*used = end, start).1)
        })
    }

    /// The same in any page that is free. `starts` spans two pages at most.
    pub(crate) fn reserve(&mut self, starts: RangeInclusive<u64>, length: usize) -> Option<u64> {
        [*starts.start(), *starts.end()]
            .into_iter()
            .find_map(|address| {
                // A page that stayed empty would still cost every `fork` a microsecond.
                let page = address & !(PAGE - 1);
                if page.max(*starts.start()) - page + length as u64 <= PAGE {
                    self.map(page);
                }
                self.reserve_mapped(starts.clone(), length)
            })
    }

    fn map(&mut self, page: u64) {
        if (LOWEST..self.ceiling).contains(&page) && !self.pages.contains_key(&page) {
            let flags = MapFlags::PRIVATE | MapFlags::FIXED_NOREPLACE;
            // SAFETY: the flag keeps it from replacing anything. Where it is not known, as under
            // valgrind, the page may land elsewhere and is given back.
            unsafe {
                match mm::mmap_anonymous(pointer(page), PAGE as usize, WRITABLE, flags) {
                    Ok(start) if start == pointer(page) => _ = self.pages.insert(page, 0),
                    Ok(start) => _ = mm::munmap(start, PAGE as usize),
                    Err(_) => {}
                }
            }
        }
    }

    /// For room that was reserved, before [`Stubs::seal`].
    pub(crate) fn write(&mut self, address: u64, bytes: &[u8]) {
        let used = self.pages.get(&(address & !(PAGE - 1)));
        assert!(used.is_some_and(|&used| address % PAGE + bytes.len() as u64 <= used));
        // SAFETY: the bytes lie in a page of ours.
        unsafe { ptr::copy_nonoverlapping(bytes.as_ptr(), pointer(address).cast(), bytes.len()) };
    }

    pub(crate) fn seal(&mut self) -> Result<(), Errno> {
        // SAFETY: the pages are ours.
        let seal = |&page: &u64| unsafe { mm::mprotect(pointer(page), PAGE as usize, EXECUTABLE) };
        self.pages.keys().try_for_each(seal)
    }
}

impl Drop for Stubs {
    fn drop(&mut self) {
        for &page in self.pages.keys() {
            // SAFETY: the page is ours, and the code that jumped to it is gone.
            let _ = unsafe { mm::munmap(pointer(page), PAGE as usize) };
        }
    }
}

/// Changes bytes of a loaded object. Each run of pages is copied, changed, and put in the old one's
/// place by one `mremap`, so a thread that runs in it sees all of a change or none.
///
/// # Safety
/// `image` is loaded, and its code is as good with the changes to any of the runs as without.
pub(crate) unsafe fn replace(
    image: &Image<'_>,
    path: &CStr,
    bytes: &BTreeMap<u64, u8>,
) -> Result<(), Errno> {
    let mut runs: Vec<Range<u64>> = Vec::new();
    for page in bytes.keys().map(|address| address & !(PAGE - 1)) {
        match runs.last_mut() {
            Some(run) if page <= run.end => run.end = page + PAGE,
            _ => runs.push(page..page + PAGE),
        }
    }
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok();
    for run in runs {
        let length = (run.end - run.start) as usize;
        let changes = bytes.range(run.clone());
        let segment = changes
            .clone()
            .find_map(|(&address, _)| image.segment_at(address));
        let offset = segment.and_then(|it| (it.offset + run.start).checked_sub(it.address));
        // With the file behind the copy, profilers still find its symbols.
        let backing = file.as_ref().zip(offset).filter(|(file, offset)| {
            let last_page = offset + length as u64 - PAGE;
            rustix::fs::fstat(file).is_ok_and(|status| status.st_size as u64 > last_page)
        });
        // SAFETY: the run is loaded, the copy is new and as long, and the code is sound once changed.
        unsafe {
            let (anywhere, flags) = (ptr::null_mut(), MapFlags::PRIVATE);
            let copy = match backing {
                Some((file, offset)) => mm::mmap(anywhere, length, WRITABLE, flags, file, offset),
                None => mm::mmap_anonymous(anywhere, length, WRITABLE, flags),
            }?;
            ptr::copy_nonoverlapping(pointer(run.start).cast::<u8>(), copy.cast(), length);
            for (&address, &byte) in changes {
                copy.cast::<u8>()
                    .add((address - run.start) as usize)
                    .write(byte);
            }
            let flags = MremapFlags::MAYMOVE;
            mm::mprotect(copy, length, EXECUTABLE)
                .and_then(|()| mm::mremap_fixed(copy, length, length, flags, pointer(run.start)))
                .inspect_err(|_| _ = mm::munmap(copy, length))?;
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_page_is_mapped_for_room_that_would_cross_its_end() {
        let (mut stubs, page) = (Stubs::new(), 1 << 37);
        let (late, early) = (page + PAGE - 34, page + PAGE - 35);
        assert_eq!(stubs.reserve(late..=late, 35), None);
        assert!(stubs.pages.is_empty());
        assert_eq!(stubs.reserve(early..=early, 35), Some(early));
    }
}
