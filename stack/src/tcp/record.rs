//! The numbers by which another process can finish a connection once this one has died. The
//! guardian's program compiles this file too, so it uses nothing but `core`.
//!
//! The process may die between any two instructions. So each field is written in one store, and is
//! right whatever the others hold.

use core::sync::atomic::{AtomicU32, AtomicU64};

/// Any bytes are a valid value.
#[repr(C, align(64))]
pub struct Record {
    /// The oldest unacknowledged sequence number in the upper half, and in the lower where its byte
    /// lies in the block.
    pub front: AtomicU64,
    /// The sequence number after the last byte that the program has written.
    pub written: AtomicU32,
    /// Nothing at or after this sequence number has left. It counts the FIN.
    pub sent: AtomicU32,
    /// The sequence number after the last byte that has come in order. It does not count the FIN.
    pub received: AtomicU32,
    /// How many of those the program has not read.
    pub unread: AtomicU32,
    /// The ring of bytes: its offset in their file, plus the logarithm of its size. 0 if they are in
    /// the process's own memory.
    pub block: AtomicU64,
    /// Unless it has [`Record::LIVE`], the other fields mean nothing.
    pub flags: AtomicU32,
    /// Ours and the peer's, in network order. An IPv4 address is mapped.
    pub addresses: [[AtomicU32; 4]; 2],
    pub ports: [AtomicU32; 2],
    /// The only interface that it may use, or 0.
    pub interface: AtomicU32,
    pub tos: AtomicU32,
    pub ttl: AtomicU32,
    pub mss: AtomicU32,
    /// The peer's window shift, and ours in the upper half.
    pub shifts: AtomicU32,
    /// What our timestamps add to the monotonic clock's milliseconds.
    pub timestamp_offset: AtomicU32,
    /// Not 0 if it is known to have been opened from here, so that no listener has or wants its port.
    pub is_outgoing: AtomicU32,
}

impl Record {
    pub const LIVE: u32 = 1;
    /// A close would reset it, even with nothing unread.
    pub const RESETS: u32 = 2;
    pub const FIN_RECEIVED: u32 = 4;
    pub const SACK: u32 = 8;
    pub const TIMESTAMPS: u32 = 16;

    /// The bits of `block` that hold the logarithm.
    pub const SIZE_BITS: u64 = 63;
}
