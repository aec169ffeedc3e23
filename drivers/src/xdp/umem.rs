//! The memory that holds a socket's frames, in chunks of one size. A chunk is
//! the kernel's from our putting it in a ring until it comes back in another.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::net::sockopt::set_xdp_umem_reg;
use rustix::net::xdp::{XdpUmemReg, XdpUmemRegFlags};

use crate::mapping::Mapping;

/// `XDP_PACKET_HEADROOM`, which the kernel leaves before a received frame.
pub(super) const HEADROOM: usize = 256;

pub(super) struct Umem {
    memory: Mapping,
    chunk_size: usize,
}

impl Umem {
    /// Locks the memory, and fails with `ENOBUFS` beyond the user's limit.
    pub(super) fn register(
        socket: BorrowedFd<'_>,
        chunks: u32,
        chunk_size: usize,
    ) -> Result<Self, Errno> {
        let memory = Mapping::anonymous(chunks as usize * chunk_size)?;
        let registration = XdpUmemReg {
            addr: memory.at::<u8>(0) as u64,
            len: memory.length() as u64,
            chunk_size: chunk_size as u32,
            headroom: 0,
            flags: XdpUmemRegFlags::empty(),
            tx_metadata_len: 0,
        };
        set_xdp_umem_reg(socket, registration)?;
        Ok(Self { memory, chunk_size })
    }

    #[inline]
    pub(super) fn chunk_size(&self) -> usize {
        self.chunk_size
    }

    /// The address of the chunk with this number.
    pub(super) fn chunk(&self, number: u32) -> u64 {
        u64::from(number) * self.chunk_size as u64
    }

    /// Bytes of a chunk that is ours at the moment. Empty if they are out of bounds.
    #[inline]
    pub(super) fn bytes(&mut self, address: u64, length: usize) -> &mut [u8] {
        if address.saturating_add(length as u64) > self.memory.length() as u64 {
            return &mut [];
        }
        // SAFETY: the range is inside the mapping, and the kernel writes only
        // to chunks in a fill ring.
        unsafe { std::slice::from_raw_parts_mut(self.memory.at(address), length) }
    }
}
