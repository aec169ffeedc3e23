//! Whether a program that is about to start will load this library, and so can be a borrower. A wrong
//! "yes" breaks the sockets that it inherits, and a wrong "no" only moves them.

use std::ffi::{CStr, c_char};
use std::mem::MaybeUninit;
use std::os::unix::ffi::OsStringExt;
use std::sync::OnceLock;

use rustix::fs::{self, Access, FileType, Mode, OFlags};
use rustix::io::Errno;
use rustix::process::{getegid, geteuid, getgid, getuid};
use sidewire_sys::syscall;

use crate::{memory, table};

/// Linux's limit on scripts that interpret scripts.
const MOST_INTERPRETERS: usize = 4;
/// A loader's name follows the program headers.
const HEAD: usize = 2048;

/// The entry of `LD_PRELOAD` by which we were loaded.
static LIBRARY: OnceLock<Vec<u8>> = OnceLock::new();

unsafe extern "C" {
    static environ: *const *const c_char;
}

/// The arguments of a call that starts a program.
#[derive(Clone, Copy)]
pub struct Program {
    path: *const c_char,
    /// A name without a slash is looked for in `PATH`.
    is_searched: bool,
    /// `None` for the process's own.
    environment: Option<*const *const c_char>,
}

impl Program {
    /// One that we cannot tell.
    pub const UNKNOWN: Self = Self::at(std::ptr::null());
    pub const SHELL: Self = Self::at(c"/bin/sh".as_ptr());

    pub const fn at(path: *const c_char) -> Self {
        Self {
            path,
            is_searched: false,
            environment: None,
        }
    }

    pub const fn named(name: *const c_char) -> Self {
        Self {
            is_searched: true,
            ..Self::at(name)
        }
    }

    pub const fn with(self, environment: *const *const c_char) -> Self {
        Self {
            environment: Some(environment),
            ..self
        }
    }

    /// `may_change_folder` says that a relative path may come to mean another file.
    ///
    /// # Safety
    /// Its pointers are the program's own arguments to that call.
    pub(crate) unsafe fn will_load_us(self, may_change_folder: bool) -> bool {
        // SAFETY: the path is a C string, and each environment a list of them that ends in null.
        let (path, preloads, folders) = unsafe {
            (
                text(self.path),
                variable(self.environment.unwrap_or(environ), b"LD_PRELOAD="),
                variable(environ, b"PATH="),
            )
        };
        let path = match path {
            Some(name) if self.is_searched && !name.contains(&b'/') => search(name, folders),
            path => path.map(<[u8]>::to_vec),
        };
        let is_preloaded = |library: &Vec<u8>| {
            entries(preloads.unwrap_or_default()).any(|it| it == library)
                && fs::access(&library[..], Access::READ_OK).is_ok()
        };
        // The loader distrusts the environment whenever the real and the effective user differ.
        LIBRARY.get().is_some_and(is_preloaded)
            && (getuid(), getgid()) == (geteuid(), getegid())
            && path.is_some_and(|path| {
                (path.starts_with(b"/") || !may_change_folder) && uses_our_loader(path).is_some()
            })
    }
}

/// Fails as `exec` would if there is no such file. A program that tries each folder of `PATH` must not
/// have its sockets moved for every miss.
pub(crate) fn check_program(path: *const c_char) -> Result<(), Errno> {
    let mut status = MaybeUninit::<libc::stat>::uninit();
    // SAFETY: the kernel checks the path, and writes one `stat`.
    let mut look =
        || unsafe { syscall!(SYS_newfstatat, libc::AT_FDCWD, path, status.as_mut_ptr(), 0) };
    // SAFETY: the kernel has just read the path. Another preloaded library may give it a meaning.
    let is_known = || unsafe { libc::access(path, libc::F_OK) } == 0;
    match !table::is_empty() && look() == Err(Errno::NOENT) && !is_known() {
        true => Err(Errno::NOENT),
        false => Ok(()),
    }
}

pub(crate) fn has_environment() -> bool {
    // SAFETY: only the pointer is read.
    !unsafe { environ }.is_null()
}

/// For the start of the process, whose environment may change later.
pub(crate) fn note_library() {
    let preloads = std::env::var_os("LD_PRELOAD")
        .unwrap_or_default()
        .into_vec();
    let is_ours = |entry: &&[u8]| {
        let name = entry.rsplit(|&it| it == b'/').next().unwrap_or_default();
        entry.starts_with(b"/") && name.starts_with(b"libsidewire")
    };
    if let Some(entry) = entries(&preloads).find(is_ours) {
        LIBRARY.get_or_init(|| entry.to_vec());
    }
}

fn entries(preloads: &[u8]) -> impl Iterator<Item = &[u8]> {
    preloads.split(|it| b": ".contains(it))
}

unsafe fn text<'a>(start: *const c_char) -> Option<&'a [u8]> {
    // SAFETY: the caller's pointer is null or a C string.
    memory::is_plausible(start, 1).then(|| unsafe { CStr::from_ptr(start) }.to_bytes())
}

/// The loader goes by the last of several.
unsafe fn variable<'a>(list: *const *const c_char, prefix: &[u8]) -> Option<&'a [u8]> {
    // SAFETY: the caller's list is null, or ends in a null pointer.
    let entry = |index| unsafe { text(memory::read(list.wrapping_add(index)).ok()?) };
    let values = (0..)
        .map_while(entry)
        .filter_map(|it| it.strip_prefix(prefix));
    values.last()
}

fn search(name: &[u8], folders: Option<&[u8]>) -> Option<Vec<u8>> {
    let folders = folders?.split(|&it| it == b':');
    let mut paths = folders.map(|it| [if it.is_empty() { b"." } else { it }, b"/", name].concat());
    paths.find(|path| fs::access(&path[..], Access::EXEC_OK).is_ok())
}

/// A program for another processor or C library names another loader, and a static one none.
fn uses_our_loader(mut path: Vec<u8>) -> Option<()> {
    let loader = our_loader()?.to_bytes_with_nul();
    for _ in 0..=MOST_INTERPRETERS {
        let mode = fs::stat(&path[..]).ok()?.st_mode;
        let is_plain = FileType::from_raw_mode(mode) == FileType::RegularFile
            && mode & (libc::S_ISUID | libc::S_ISGID) == 0
            && fs::getxattr(&path[..], "security.capability", &mut [0; 0]).is_err();
        is_plain.then_some(())?;
        let file = fs::open(&path[..], OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
        let mut head = [0; HEAD];
        rustix::io::read(file, &mut head).ok()?;
        let Some(line) = head.strip_prefix(b"#!") else {
            let names_it = head.windows(loader.len()).any(|it| it == loader);
            return (head.starts_with(b"\x7fELF") && names_it).then_some(());
        };
        let mut words = line.split(|it| b" \t\n".contains(it));
        path = (words
            .find(|it| !it.is_empty())
            .filter(|it| it.starts_with(b"/"))?)
        .to_vec();
    }
    None
}

/// As this process's own program names it.
fn our_loader() -> Option<&'static CStr> {
    // SAFETY: the kernel gives the place and number of the program's headers, which stay mapped, as
    // does the C string that one of them describes.
    unsafe {
        let (start, count) = (
            libc::getauxval(libc::AT_PHDR),
            libc::getauxval(libc::AT_PHNUM),
        );
        let headers = memory::slice(start as *const libc::Elf64_Phdr, count as usize).ok()?;
        let address = |kind| Some(headers.iter().find(|it| it.p_type == kind)?.p_vaddr);
        let name = start - address(libc::PT_PHDR)? + address(libc::PT_INTERP)?;
        Some(CStr::from_ptr(name as *const c_char))
    }
}
