//! What the library in a program and the device have agreed on.
//!
//! Each context is a file in [`CONTEXTS`]. Its first pages are those that the provider maps. From
//! [`LOG`] on, the library appends a [`Call`] for each command, and the device reads and writes the
//! caller's memory as the kernel would. The file's last close, mappings included, ends the context.

use std::ffi::CStr;

use crate::bytes::Fields;

pub const NODE: &CStr = c"/dev/infiniband/uverbs0";
pub const MAJOR: u32 = 231;
pub const MINOR: u32 = 192;
pub const CONTEXTS: &str = "/sys/class/emulated_contexts";
/// No other file has this sticky mode, and no usual `umask` changes it.
pub const FILE_MODE: u32 = 0o1600;
pub const LOG: u64 = 8 << 20;
/// With this variable, the provider's rings lie in shared memory. The device then completes a frame
/// by a plain store, where a system call would outlast the answer. Such a program must not fork.
pub const SHARED_RINGS: &str = "CONNECTX_SHARED_RINGS";
/// A call's result is negative until the device has answered.
pub const PENDING: i32 = -1;

pub(crate) const GET_CONTEXT: u32 = 0;
pub(crate) const CREATE_COMP_CHANNEL: u32 = 17;

/// The library makes a pipe for such a command, in which the device will write events.
pub fn gives_a_descriptor(command: u32) -> bool {
    matches!(command, GET_CONTEXT | CREATE_COMP_CHANNEL)
}

#[derive(Clone, Copy)]
pub struct Call {
    pub thread: i32,
    pub pipe: i32,
    /// The address and the length of what was written.
    pub command: u64,
    pub length: u32,
    /// The address of an `i32` for the errno.
    pub result: u64,
}

impl Call {
    pub const LENGTH: usize = 32;

    pub fn encode(self) -> [u8; Self::LENGTH] {
        let mut bytes = [0; Self::LENGTH];
        bytes.put(0, self.thread.to_ne_bytes());
        bytes.put(4, self.pipe.to_ne_bytes());
        bytes.put(8, self.command.to_ne_bytes());
        bytes.put(16, self.length.to_ne_bytes());
        bytes.put(24, self.result.to_ne_bytes());
        bytes
    }

    pub(crate) fn decode(bytes: &[u8; Self::LENGTH]) -> Self {
        Self {
            thread: bytes.u32(0) as i32,
            pipe: bytes.u32(4) as i32,
            command: bytes.u64(8),
            length: bytes.u32(16),
            result: bytes.u64(24),
        }
    }
}
