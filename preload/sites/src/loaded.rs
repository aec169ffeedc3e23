//! Going through the objects of this process, each once.

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, OsStr, c_int, c_long, c_void};
use std::ops::Range;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::{Mutex, PoisonError};
use std::{ptr, slice};

use libc::dl_phdr_info;

use crate::image::Segment;
use crate::pages::{self, Stubs};
use crate::x86::Patches;
use crate::{Handler, Image, Machine, Obstacle, breakpoints, generated, x86};

/// The C library's calls come through the exports, and the others make none that matters.
const EXEMPT: [&str; 6] = [
    "libc.so.",
    "libpthread.so.",
    "librt.so.",
    "ld-linux",
    "ld.so",
    "linux-vdso",
];

/// An object with a site that matters and stays as it is.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{} {} system calls without the C library, and {obstacle}",
    object.display(),
    if matches!(obstacle, Obstacle::Unreadable | Obstacle::Writable) { "may make" } else { "makes" }
)]
pub struct Failure {
    pub object: PathBuf,
    pub obstacle: Obstacle,
}

/// What a look at the new objects has changed.
#[derive(Debug, Default, PartialEq, Eq)]
pub struct Redirected {
    /// Their addresses.
    sites: Vec<u64>,
    /// Those of [`Handler::NOTABLE`] that one of them can make.
    notable_calls: Vec<&'static [c_long]>,
}

impl Redirected {
    /// Whether a site can make one of `calls`, which is a kind in [`Handler::NOTABLE`].
    pub fn may_call(&self, calls: &[c_long]) -> bool {
        self.notable_calls.contains(&calls)
    }

    pub fn and(mut self, more: Self) -> Self {
        self.sites.extend(more.sites);
        self.notable_calls.extend(more.notable_calls);
        self
    }

    pub fn sites(&self) -> &[u64] {
        &self.sites
    }
}

/// An object that has been changed.
struct Rewritten {
    /// They tell the object from a later one at the same address.
    changes: BTreeMap<u64, u8>,
    _stubs: Stubs,
}

struct Progress {
    /// The loader's count of the objects that it has loaded, as of the last look.
    loads: u64,
    rewritten: Vec<Rewritten>,
}

/// Remembers which objects it has seen.
pub struct Rewriter {
    /// Taken only under the loader's lock, so nobody waits for it.
    progress: Mutex<Progress>,
}

impl Rewriter {
    #[allow(clippy::new_without_default, reason = "it is only ever a static")]
    pub const fn new() -> Self {
        Self {
            progress: Mutex::new(Progress {
                loads: 0,
                rewritten: Vec::new(),
            }),
        }
    }

    /// Redirects the sites of the objects that are new since the last call. Unless it
    /// `may_rewrite`, any site is a failure. The caller's own object is left alone.
    pub fn catch_up<H: Handler>(&self, may_rewrite: bool) -> Result<Redirected, Failure> {
        with_objects_loaded(|loads| {
            let mut progress = self.progress.lock().unwrap_or_else(PoisonError::into_inner);
            let before = std::mem::replace(&mut progress.loads, loads);
            match loads - before {
                0 => Ok(Redirected::default()),
                new => progress.visit_last::<H>(new as usize, before == 0, may_rewrite),
            }
        })
        .unwrap_or(Ok(Redirected::default()))
    }
}

impl Progress {
    /// New objects join the end of the loader's list.
    fn visit_last<H: Handler>(
        &mut self,
        count: usize,
        is_first: bool,
        may_rewrite: bool,
    ) -> Result<Redirected, Failure> {
        let mut objects = Vec::new();
        each_object(|info| {
            // SAFETY: our caller holds the loader's lock for longer than the list lives.
            objects.push(unsafe { Object::new(info) });
            true
        });
        self.rewritten
            .retain(|it| objects.iter().any(|object| object.has(&it.changes)));
        let has_code_in =
            |it: &Segment<'_>, range: &Range<u64>| it.address < range.end && range.start < it.end();
        let code = || objects.iter().flat_map(|it| it.image.code());
        // Later, our own stubs would look like generated code.
        let has_generated_code = is_first
            && H::heeds_generated_code()
            && generated::exists(|range| code().any(|it| has_code_in(it, range)));
        let mut redirected = Redirected::default();
        for object in &objects[objects.len().saturating_sub(count)..] {
            if !object.is_exempt() && !self.rewritten.iter().any(|it| object.has(&it.changes)) {
                let more = self
                    .visit::<H>(object, may_rewrite, has_generated_code)
                    .map_err(|obstacle| Failure {
                        object: object.name(),
                        obstacle,
                    })?;
                redirected = redirected.and(more);
            }
        }
        Ok(redirected)
    }

    fn visit<H: Handler>(
        &mut self,
        object: &Object<'_>,
        may_rewrite: bool,
        has_generated_code: bool,
    ) -> Result<Redirected, Obstacle> {
        if object.has_hidden_code {
            return Err(Obstacle::Unreadable);
        } else if object.has_writable_code && H::heeds_generated_code() {
            return Err(Obstacle::Writable);
        }
        let originals: Vec<_> = (object.image.segments.iter())
            .map(|it| {
                it.is_code
                    .then(|| breakpoints::original(it, object.file()))?
            })
            .collect();
        let (mut image, mut breakpoints) = (object.image.clone(), BTreeSet::new());
        for (segment, original) in image.segments.iter_mut().zip(&originals) {
            if let Some(original) = original {
                segment.bytes = &original.bytes;
                breakpoints.extend(&original.breakpoints);
            }
        }
        let image = &image;
        let sites = crate::find(image, H::matters);
        if sites.is_empty() {
            return Ok(Redirected::default());
        } else if !may_rewrite {
            return Err(Obstacle::Off);
        } else if object.has_writable_code {
            return Err(Obstacle::Writable);
        } else if has_generated_code
            && !x86::possible_calls(image, &sites, &[generated::MAPPING]).is_empty()
        {
            return Err(Obstacle::Generated);
        }
        let entry = entry::<H>().ok_or(Obstacle::Processor)?;
        let redirected = Redirected {
            sites: sites.iter().map(|site| site.address).collect(),
            notable_calls: x86::possible_calls(image, &sites, H::NOTABLE),
        };
        let plan = |prefers_borrowing| {
            let mut patches = Patches::new(entry, breakpoints.clone());
            for site in sites.iter().rev() {
                let code = image.segment_at(site.address).ok_or(Obstacle::Unreadable)?;
                patches.redirect(code, site, prefers_borrowing)?;
            }
            Ok(patches)
        };
        let (stubs, changes) = plan(false).or_else(|_: Obstacle| plan(true))?.seal()?;
        // SAFETY: a site and its jump slot are neighbours, and so in one run of pages.
        let replaced = unsafe { pages::replace(image, object.path, &changes) };
        match replaced {
            Ok(()) => self.rewritten.push(Rewritten {
                changes,
                _stubs: stubs,
            }),
            // Some sites may lead to them all the same.
            Err(_) => std::mem::forget(stubs),
        }
        replaced.map(|()| redirected).map_err(Obstacle::Refused)
    }
}

#[cfg(target_arch = "x86_64")]
use crate::entry::address as entry;

#[cfg(not(target_arch = "x86_64"))]
fn entry<H: Handler>() -> Option<u64> {
    None
}

struct Object<'a> {
    path: &'a CStr,
    image: Image<'a>,
    has_hidden_code: bool,
    has_writable_code: bool,
}

impl<'a> Object<'a> {
    /// # Safety
    /// The object stays loaded for as long as the value lives.
    unsafe fn new(info: &dl_phdr_info) -> Self {
        // SAFETY: the loader describes the object with these.
        unsafe {
            let headers = slice::from_raw_parts(info.dlpi_phdr, info.dlpi_phnum.into());
            Self::at(info.dlpi_addr, CStr::from_ptr(info.dlpi_name), headers)
        }
    }

    /// # Safety
    /// The same, and its addresses count from `base`.
    unsafe fn at(base: u64, name: &'a CStr, headers: &[libc::Elf64_Phdr]) -> Self {
        let machine = match cfg!(target_arch = "x86_64") {
            true => Machine::X86_64,
            false => Machine::Aarch64,
        };
        let mut object = Self {
            path: if name.is_empty() {
                c"/proc/self/exe"
            } else {
                name
            },
            image: Image::new(machine),
            has_hidden_code: false,
            has_writable_code: false,
        };
        for header in headers {
            let address = base.wrapping_add(header.p_vaddr);
            let is_code = header.p_flags & libc::PF_X != 0;
            match header.p_type {
                libc::PT_GNU_EH_FRAME => object.image.unwind_index = Some(address),
                libc::PT_LOAD if header.p_flags & libc::PF_R == 0 => {
                    object.has_hidden_code |= is_code
                }
                libc::PT_LOAD if is_code || header.p_flags & libc::PF_W == 0 => {
                    object.has_writable_code |= header.p_flags & libc::PF_W != 0;
                    let start = ptr::with_exposed_provenance(address as usize);
                    object.image.segments.push(Segment {
                        address,
                        // SAFETY: the loader has mapped so much there.
                        bytes: unsafe { slice::from_raw_parts(start, header.p_filesz as usize) },
                        is_code,
                        offset: header.p_offset,
                    });
                }
                _ => {}
            }
        }
        object
    }

    fn file(&self) -> &Path {
        Path::new(OsStr::from_bytes(self.path.to_bytes()))
    }

    fn name(&self) -> PathBuf {
        match self.file().starts_with("/proc") {
            true => self
                .file()
                .read_link()
                .unwrap_or_else(|_| self.file().into()),
            false => self.file().into(),
        }
    }

    fn is_exempt(&self) -> bool {
        let name = self.file().file_name().unwrap_or_default().as_bytes();
        let own_code = Rewriter::new as *const () as u64;
        EXEMPT
            .iter()
            .any(|start| name.starts_with(start.as_bytes()))
            || self.image.segment_at(own_code).is_some()
    }

    fn has(&self, changes: &BTreeMap<u64, u8>) -> bool {
        let byte_at = |address| self.image.from(address)?.first();
        changes
            .iter()
            .all(|(&address, byte)| byte_at(address) == Some(byte))
    }
}

/// Whether the program's own file has at most `most` bytes of code, and a site there can make one of
/// `calls`. It takes no lock.
pub fn small_program_may_call(most: usize, calls: &[c_long]) -> bool {
    // SAFETY: it has no precondition.
    let [table, count] = [libc::AT_PHDR, libc::AT_PHNUM].map(|it| unsafe { libc::getauxval(it) });
    let first = ptr::with_exposed_provenance::<libc::Elf64_Phdr>(table as usize);
    // SAFETY: those are the program's headers, which stay mapped.
    let headers = unsafe { slice::from_raw_parts(first, count as usize) };
    let Some(own) = headers.iter().find(|it| it.p_type == libc::PT_PHDR) else {
        return false;
    };
    // SAFETY: the program is never unloaded, and that is where it lies.
    let program = unsafe { Object::at(table.wrapping_sub(own.p_vaddr), c"", headers) };
    program.image.code().map(|it| it.bytes.len()).sum::<usize>() <= most
        && !crate::find(&program.image, |number| calls.contains(&number)).is_empty()
}

/// Does `work` under the loader's lock, which is recursive and keeps every object loaded. It is
/// told how many the loader has ever loaded.
pub fn with_objects_loaded<T>(work: impl FnOnce(u64) -> T) -> Option<T> {
    let (mut work, mut result) = (Some(work), None);
    each_object(|first| {
        result = work.take().map(|work| work(first.dlpi_adds));
        false
    });
    result
}

/// Goes on for as long as `visit` says so.
fn each_object<F: FnMut(&dl_phdr_info) -> bool>(mut visit: F) {
    unsafe extern "C" fn call<F: FnMut(&dl_phdr_info) -> bool>(
        info: *mut dl_phdr_info,
        _: usize,
        visit: *mut c_void,
    ) -> c_int {
        // SAFETY: the loader passes its description, and the pointer that it was given.
        c_int::from(!unsafe { (*visit.cast::<F>())(&*info) })
    }
    // SAFETY: the closure outlives the call.
    unsafe { libc::dl_iterate_phdr(Some(call::<F>), (&raw mut visit).cast()) };
}
