//! What a call gave, in a form that reads well in a transcript.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::{self, Debug, Formatter};
use std::hash::{DefaultHasher, Hash, Hasher};

pub(crate) type Outcome<T> = Result<T, Errno>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Errno(pub(crate) c_int);

impl Errno {
    pub(super) fn last() -> Self {
        Self(std::io::Error::last_os_error().raw_os_error().unwrap())
    }
}

unsafe extern "C" {
    safe fn strerrorname_np(errno: c_int) -> *const c_char;
}

impl Debug for Errno {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        let name = strerrorname_np(self.0);
        if name.is_null() {
            return write!(formatter, "{}", self.0);
        }
        // SAFETY: glibc's names are static C strings.
        formatter.write_str(&unsafe { CStr::from_ptr(name) }.to_string_lossy())
    }
}

/// Calls a C function that fails with -1 and `errno`.
///
/// Pointer arguments either outlive the call or are ones that Linux refuses with `EFAULT`.
macro_rules! call {
    ($function:ident($($argument:expr),* $(,)?)) => {
        $crate::kit::watching_errno(stringify!($function), || {
            // SAFETY: see the macro's rule on pointers.
            i64::try_from(unsafe { $function($($argument),*) }).unwrap()
        })
    };
}
pub(crate) use call;

/// Runs a call, and writes to the transcript if it changed `errno` although it succeeded.
pub(crate) fn watching_errno(name: &str, function: impl FnOnce() -> i64) -> Outcome<i64> {
    const UNTOUCHED: c_int = libc::EDOM;
    // SAFETY: the thread's own errno is always writable.
    unsafe { *libc::__errno_location() = UNTOUCHED };
    let result = function();
    let errno = Errno::last();
    if result == -1 {
        return Err(errno);
    }
    if errno.0 != UNTOUCHED {
        super::transcript::observe(&format!("errno after a successful {name}"), &errno);
    }
    Ok(result)
}

/// Received data: shown as text when short, else by length and hash.
#[derive(PartialEq)]
pub(crate) struct Bytes(pub(crate) Vec<u8>);

impl Debug for Bytes {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        if self.0.len() <= 40 {
            return write!(formatter, "\"{}\"", self.0.escape_ascii());
        }
        let mut hasher = DefaultHasher::new();
        self.0.hash(&mut hasher);
        write!(formatter, "{} bytes #{:x}", self.0.len(), hasher.finish())
    }
}

/// Data in which a lost, repeated or moved piece shows.
pub(crate) fn pattern(length: usize) -> Vec<u8> {
    let byte = |index: usize| ((index as u32).wrapping_mul(2_654_435_761) >> 24) as u8;
    (0..length).map(byte).collect()
}

/// A set of bits, shown by name.
#[derive(Clone, Copy, PartialEq)]
pub(crate) struct Flags {
    pub(crate) bits: c_int,
    pub(super) names: &'static [(c_int, &'static str)],
}

impl Debug for Flags {
    fn fmt(&self, formatter: &mut Formatter) -> fmt::Result {
        let set = self.names.iter().filter(|(bit, _)| self.bits & bit != 0);
        let mut words: Vec<_> = set.map(|(_, name)| name.to_string()).collect();
        let unnamed = self
            .names
            .iter()
            .fold(self.bits, |rest, (bit, _)| rest & !bit);
        if unnamed != 0 || words.is_empty() {
            words.push(format!("{unnamed:#x}"));
        }
        formatter.write_str(&words.join("|"))
    }
}

/// C structures for which all zeros is a value.
pub(crate) trait Plain: Copy {
    fn zeroed() -> Self {
        // SAFETY: implemented only for types made of integers and raw pointers.
        unsafe { std::mem::zeroed() }
    }
}

impl Plain for c_int {}
impl Plain for libc::fd_set {}
impl Plain for libc::linger {}
impl Plain for libc::msghdr {}
impl Plain for libc::sigaction {}
impl Plain for libc::sigset_t {}
impl Plain for libc::sockaddr_storage {}
impl Plain for libc::stat {}
impl Plain for libc::aiocb {}
impl Plain for libc::timespec {}
impl Plain for libc::timeval {}
impl Plain for libc::ucontext_t {}
