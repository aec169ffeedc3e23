//! An AF_XDP socket on one of the NIC's queues, and receiving from it.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd};

use rustix::io::Errno;
use rustix::net::xdp::{
    SocketAddrXdp, SocketAddrXdpFlags, XDP_PGOFF_RX_RING, XDP_UMEM_PGOFF_FILL_RING, XdpDesc,
    XdpDescOptions,
};
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType, sockopt};
use sidewire_sys::{PrivateFd, kernel};

use super::layout::Layout;
use super::ring::{Consumer, Producer, Ring};
use super::umem::Umem;
use crate::Counters;

pub(super) struct Socket {
    socket: PrivateFd,
    received: Consumer<XdpDesc>,
    fill: Producer<u64>,
    /// Chunks have been added since the driver was last woken.
    has_new_chunks: bool,
    /// The last frame's chunks are in the fill ring, but the kernel has not been told.
    has_lent_chunks: bool,
    /// The chunks for receiving, then any for transmitting.
    umem: Umem,
}

impl Socket {
    /// A socket that is not bound yet, with every chunk for receiving posted.
    pub(super) fn new(layout: &Layout, transmit_chunks: u32) -> Result<Self, Errno> {
        let flags = SocketFlags::CLOEXEC;
        let socket = net::socket_with(AddressFamily::XDP, SocketType::RAW, flags, None)?;
        let socket = PrivateFd::new(socket)?;
        let (fd, chunks) = (socket.as_fd(), layout.receive_chunks);
        let umem = Umem::register(fd, chunks + transmit_chunks, layout.chunk_size)?;
        let capacity = chunks.next_power_of_two();
        // Twice what it can hold, since the kernel is late to say what it has taken.
        let fill_capacity = 2 * capacity;
        sockopt::set_xdp_rx_ring_size(fd, capacity)?;
        sockopt::set_xdp_umem_fill_ring_size(fd, fill_capacity)?;
        // Linux wants a completion ring even of a socket that never transmits.
        sockopt::set_xdp_umem_completion_ring_size(fd, transmit_chunks.max(1))?;
        let offsets = sockopt::xdp_mmap_offsets(fd)?;
        // SAFETY: these are the rings that were just sized, with their entries' types.
        let (received, fill) = unsafe {
            (
                Ring::map(fd, XDP_PGOFF_RX_RING, offsets.rx, capacity)?,
                Ring::map(fd, XDP_UMEM_PGOFF_FILL_RING, offsets.fr, fill_capacity)?,
            )
        };
        let mut fill = Producer::new(fill);
        (0..chunks).for_each(|number| fill.push(umem.chunk(number)));
        fill.publish();
        Ok(Self {
            socket,
            received: Consumer::new(received),
            fill,
            has_new_chunks: true,
            has_lent_chunks: false,
            umem,
        })
    }

    pub(super) fn bind(
        &self,
        interface: u32,
        number: u32,
        flags: SocketAddrXdpFlags,
    ) -> Result<(), Errno> {
        net::bind(self, &SocketAddrXdp::new(flags, interface, number))
    }

    #[inline]
    pub(super) fn umem(&mut self) -> &mut Umem {
        &mut self.umem
    }

    /// Where the next frame lies, which holds until the next call. One that came in several chunks
    /// is put together in `joined`, and cut short at its capacity.
    #[inline]
    pub(super) fn take(&mut self, joined: &mut Vec<u8>) -> Option<*const [u8]> {
        if std::mem::take(&mut self.has_lent_chunks) {
            self.fill.publish();
            self.has_new_chunks = true;
        }
        let first = self.received.pop()?;
        self.has_lent_chunks = true;
        if continues(first) {
            self.join(first, joined);
            return Some(joined.as_slice());
        }
        self.fill.push(first.addr);
        Some(self.umem.bytes(first.addr, first.len as usize))
    }

    /// The kernel publishes all the parts of a frame at once.
    #[cold]
    fn join(&mut self, first: XdpDesc, joined: &mut Vec<u8>) {
        joined.clear();
        let mut next = Some(first);
        while let Some(part) = next {
            let length = (part.len as usize).min(joined.capacity() - joined.len());
            joined.extend_from_slice(self.umem.bytes(part.addr, length));
            self.fill.push(part.addr);
            next = continues(part).then(|| self.received.pop()).flatten();
        }
    }

    /// A zero-copy driver that ran out of chunks waits to be told of new ones. It goes on asking for
    /// as long as its ring is not full, which no wake-up can mend.
    #[inline]
    pub(super) fn wake_if_starved(&mut self) {
        if self.has_new_chunks && self.fill.needs_wakeup() {
            self.has_new_chunks = false;
            self.wake();
        }
    }

    /// Has the driver run soon, if it has asked for that. With busy polling only `poll` does so:
    /// `recv` and `send` run it themselves, or do nothing if it is running elsewhere.
    #[cold]
    pub(super) fn wake(&self) {
        kernel::readiness(self.as_fd().as_raw_fd(), libc::POLLIN);
    }

    /// Runs the driver once, on a socket that is set for busy polling.
    #[inline]
    pub(super) fn busy_poll(&self) {
        let _ = net::recv(self, &mut [0; 0], RecvFlags::DONTWAIT);
    }

    #[cfg(test)]
    pub(super) fn pretend_starved(&self, is_starved: bool) {
        self.fill.set_needs_wakeup(is_starved);
    }

    /// Adds the frames that the kernel dropped on the way to or from this socket.
    pub(super) fn count_drops(&self, counters: &mut Counters) {
        let Ok(kernel) = sockopt::xdp_statistics(self) else {
            return;
        };
        // `rx_dropped` has both the frames that found no chunk and those too long for one.
        let no_chunk = kernel.rx_fill_ring_empty_descs.unwrap_or(0);
        let no_chunk = no_chunk.min(kernel.rx_dropped);
        counters.receive_overruns += no_chunk + kernel.rx_ring_full.unwrap_or(0);
        counters.receive_errors += kernel.rx_dropped - no_chunk;
        counters.transmit_errors += kernel.tx_invalid_descs;
    }
}

impl AsFd for Socket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.socket.as_fd()
    }
}

#[inline]
pub(super) fn continues(part: XdpDesc) -> bool {
    part.options.contains(XdpDescOptions::XDP_PKT_CONTD)
}
