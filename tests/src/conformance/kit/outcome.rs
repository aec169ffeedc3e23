//! What a call gave, in a form that reads well in a transcript.

use std::ffi::{CStr, c_char, c_int};
use std::fmt::{self, Debug, Formatter};
use std::hash::{DefaultHasher, Hash, Hasher};

pub type Outcome<T> = Result<T, Errno>;

#[derive(Clone, Copy, PartialEq)]
pub struct Errno(pub c_int);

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

/// Received data: shown as text when short, else by length and hash.
#[derive(PartialEq)]
pub struct Bytes(pub Vec<u8>);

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
pub fn pattern(length: usize) -> Vec<u8> {
    let byte = |index: usize| ((index as u32).wrapping_mul(2_654_435_761) >> 24) as u8;
    (0..length).map(byte).collect()
}

/// A set of bits, shown by name.
#[derive(Clone, Copy, PartialEq)]
pub struct Flags {
    pub bits: c_int,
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
pub trait Plain: Copy {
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
