//! What the library and the guardian's program agree on. Both compile this file.

use core::ffi::CStr;

/// What `ps` calls a guardian.
pub const NAME: &CStr = c"sidewire-guard";

// The guardian's only descriptors.
/// A pipe that nobody writes to. It ends when the guarded process dies or calls `exec`.
pub(crate) const LIFELINE: usize = 0;
/// A file of [`Entry`].
pub(crate) const TABLE: usize = 1;
/// Raw sockets that take whole IP packets.
pub(crate) const IPV4: usize = 2;
pub(crate) const IPV6: usize = 3;

/// One connection. Any bytes are a valid value.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct Entry {
    /// 4 or 6, and 0 in a free entry.
    pub(crate) version: u8,
    pub(crate) local: End,
    pub(crate) remote: End,
}

/// In network order. An IPv4 address takes the last four bytes.
#[derive(Clone, Copy)]
#[repr(C)]
pub(crate) struct End {
    pub(crate) address: [u8; 16],
    pub(crate) port: [u8; 2],
}
