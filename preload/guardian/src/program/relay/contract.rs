//! What the library and the relay's program agree on. Both compile this file.

use core::ffi::CStr;

/// What `ps` calls a relay.
pub const NAME: &CStr = c"sidewire-relay";

// The relay's only descriptors.
/// The program's old socket, which leads to the peer.
pub(crate) const PEER: usize = 0;
/// Our end of the pair, which leads to the program.
pub(crate) const PROGRAM: usize = 1;
/// An epoll set that reports each change in those two, once.
pub(crate) const CHANGES: usize = 2;
/// A file of a [`Header`], the unread bytes and the unsent ones.
pub(crate) const BACKLOG: usize = 3;

/// Its fields are those of the library's `Backlog`.
#[repr(C)]
pub(crate) struct Header {
    pub(crate) after: u64,
    /// How many bytes of it are in the file.
    pub(crate) unread: u64,
    pub(crate) duplicates: u64,
    pub(crate) is_reset: u64,
    /// For how many milliseconds an end that takes nothing is waited for, once the other has closed.
    pub(crate) stall_limit: u64,
}
