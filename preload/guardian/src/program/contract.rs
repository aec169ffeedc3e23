//! What the library and the guardian's program agree on. Both compile this file.

use core::ffi::CStr;

/// What `ps` calls a guardian.
pub const NAME: &CStr = c"sidewire-guard";
/// How the name of a Unix socket begins that a guardian has while it takes connections over.
pub const BUSY: &str = "sidewire/guardian/";

// The guardian's only descriptors.
/// A stream that ends when the guarded process dies or calls `exec`. It carries the orders below.
pub(crate) const LIFELINE: usize = 0;
/// A file of records, and one of the blocks that they name.
pub(crate) const RECORDS: usize = 1;
pub(crate) const BLOCKS: usize = 2;
/// A socket in whose queue lie the descriptors that keep the process's flow rules.
pub(crate) const RULES: usize = 3;
/// One in whose queue lies the kernel socket that a connection is moving into or out of.
pub(crate) const TRANSIT: usize = 4;

/// The order to exit and do nothing.
pub(crate) const DISMISS: u8 = b'd';
/// The order to keep only the capabilities for [`SENDING`].
pub(crate) const DEMOTE: u8 = b'u';

/// `CAP_NET_BIND_SERVICE` and `CAP_NET_RAW`
pub(crate) const SENDING: u32 = 1 << 10 | 1 << 13;
/// Those and `CAP_NET_ADMIN`.
pub(crate) const CAPABILITIES: u32 = SENDING | 1 << 12;
