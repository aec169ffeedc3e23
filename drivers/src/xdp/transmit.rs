//! Sending frames, all through one queue so that they keep their order.

use std::os::fd::AsFd;
use std::sync::atomic::{Ordering, fence};

use rustix::io::Errno;
use rustix::net::xdp::{
    XDP_PGOFF_TX_RING, XDP_UMEM_PGOFF_COMPLETION_RING, XdpDesc, XdpDescOptions,
};
use rustix::net::{self, SendFlags, sockopt};

use super::layout::Layout;
use super::ring::{Consumer, Producer, Ring};
use super::socket::{Socket, continues};
use crate::headers::SHORTEST_FRAME;
use crate::{Counters, DeviceError, TransmitError};

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    /// The kernel has, or is sure to fetch, every frame.
    Idle,
    /// Frames wait for a kick.
    Waiting,
    /// The interface is switched off.
    Down,
}

/// Every method takes the queue that it was made for.
pub(super) struct Transmitter {
    ring: Producer<XdpDesc>,
    completed: Consumer<u64>,
    /// The chunk that came back last is on top, and likeliest to be in the cache.
    free: Vec<u64>,
    /// Where a frame of several chunks is written before it is split.
    long_frame: Box<[u8]>,
    /// The padded length of the frame that awaits `commit`, or zero.
    reserved: usize,
    max_frame: usize,
    zero_copy: bool,
    /// A kick then runs the driver, whose interrupts may be deferred.
    is_busy_polled: bool,
    state: State,
    queued: u64,
    refused: u64,
    /// Queued, but never sent.
    lost: u64,
}

impl Transmitter {
    /// Adds the transmit rings to a queue that is not bound yet.
    pub(super) fn new(queue: &mut Socket, layout: &Layout, zero_copy: bool) -> Result<Self, Errno> {
        let (fd, chunks) = (queue.as_fd(), layout.transmit_chunks);
        sockopt::set_xdp_tx_ring_size(fd, chunks)?;
        let offsets = sockopt::xdp_mmap_offsets(fd)?;
        // SAFETY: both rings were given this size, and these are their entries' types.
        let (ring, completed) = unsafe {
            (
                Ring::map(fd, XDP_PGOFF_TX_RING, offsets.tx, chunks)?,
                Ring::map(fd, XDP_UMEM_PGOFF_COMPLETION_RING, offsets.cr, chunks)?,
            )
        };
        let numbers = layout.receive_chunks..layout.receive_chunks + chunks;
        Ok(Self {
            ring: Producer::new(ring),
            completed: Consumer::new(completed),
            free: numbers.map(|number| queue.umem().chunk(number)).collect(),
            long_frame: vec![0; layout.max_frame].into(),
            reserved: 0,
            max_frame: layout.max_frame,
            zero_copy,
            is_busy_polled: false,
            state: State::Idle,
            queued: 0,
            refused: 0,
            lost: 0,
        })
    }

    pub(super) fn note_busy_polling(&mut self) {
        self.is_busy_polled = true;
    }

    #[inline]
    pub(super) fn reserve<'a>(
        &'a mut self,
        queue: &'a mut Socket,
        length: usize,
    ) -> Result<&'a mut [u8], TransmitError> {
        self.reserved = 0;
        if length > self.max_frame {
            self.refused += 1;
            return Err(TransmitError::TooLong);
        }
        let (padded, chunk_size) = (length.max(SHORTEST_FRAME), queue.umem().chunk_size());
        let chunks = if padded <= chunk_size {
            1
        } else {
            padded.div_ceil(chunk_size)
        };
        if self.free.len() < chunks || self.state == State::Down {
            self.make_room(queue, chunks)?;
        }
        let room = match self.free.last() {
            Some(&chunk) if chunks == 1 => queue.umem().bytes(chunk, padded),
            _ => &mut self.long_frame[..padded],
        };
        let (frame, padding) = room
            .split_at_mut_checked(length)
            .ok_or(TransmitError::Full)?;
        if !padding.is_empty() {
            padding.fill(0);
        }
        self.reserved = padded;
        Ok(frame)
    }

    #[cold]
    fn make_room(&mut self, queue: &mut Socket, chunks: usize) -> Result<(), TransmitError> {
        if self.state != State::Idle {
            self.kick(queue)?;
        }
        self.reclaim();
        match self.free.len() >= chunks || self.state == State::Down {
            true => Ok(()),
            false => Err(TransmitError::Full),
        }
    }

    #[inline]
    pub(super) fn commit(&mut self, queue: &mut Socket) {
        let length = std::mem::take(&mut self.reserved);
        if length == 0 {
            return;
        }
        self.queued += 1;
        if self.state == State::Down {
            self.lost += 1;
            return;
        }
        self.state = State::Waiting;
        if length > queue.umem().chunk_size() {
            self.split(queue, length);
        } else if let Some(chunk) = self.free.pop() {
            self.ring.push(part(chunk, length, false));
        }
    }

    #[cold]
    fn split(&mut self, queue: &mut Socket, length: usize) {
        let umem = queue.umem();
        let mut pieces = self.long_frame[..length].chunks(umem.chunk_size());
        while let Some(piece) = pieces.next()
            && let Some(chunk) = self.free.pop()
        {
            umem.bytes(chunk, piece.len()).copy_from_slice(piece);
            self.ring.push(part(chunk, piece.len(), pieces.len() > 0));
        }
    }

    #[inline]
    pub(super) fn flush(&mut self, queue: &mut Socket) -> Result<(), DeviceError> {
        match self.state {
            State::Waiting => self.kick(queue),
            State::Idle | State::Down => Ok(()),
        }
    }

    /// Whether frames are left that the device was too busy for.
    pub(super) fn has_backlog(&self) -> bool {
        self.state == State::Waiting
    }

    /// Takes back the chunks of sent frames, unless that would change the reserved one.
    #[inline]
    pub(super) fn reclaim(&mut self) {
        while self.reserved == 0
            && self.free.len() < self.free.capacity()
            && let Some(chunk) = self.completed.pop()
        {
            self.free.push(chunk);
        }
    }

    /// In copy mode the kernel sends inside the call, a few dozen frames at
    /// most. In zero-copy mode the call only wakes a driver that has asked for it,
    /// or with busy polling runs it.
    fn kick(&mut self, queue: &mut Socket) -> Result<(), DeviceError> {
        self.ring.publish();
        if self.zero_copy && !self.is_busy_polled && self.state != State::Down {
            // The driver sets the flag and then looks at the ring; we do the reverse.
            fence(Ordering::SeqCst);
            if !self.ring.needs_wakeup() {
                self.update_state();
                return Ok(());
            }
        }
        loop {
            let before = self.ring.waiting().len();
            match net::send(&*queue, &[], SendFlags::DONTWAIT | SendFlags::NOSIGNAL) {
                Ok(_) | Err(Errno::AGAIN | Errno::NOBUFS | Errno::NOMEM | Errno::INTR) => {}
                // The device dropped a frame, as it does without a carrier.
                Err(Errno::BUSY) => self.lost += u64::from(!self.zero_copy),
                Err(Errno::NETDOWN) => {
                    self.go_down(queue);
                    return Ok(());
                }
                // Some drivers answer so while they reset. Removal has its own notice.
                Err(Errno::NXIO | Errno::INVAL) if self.zero_copy => {}
                Err(errno) => return Err(DeviceError::of("sendto")(errno)),
            }
            let left = self.update_state();
            if left == before && left > 0 && self.is_busy_polled && self.ring.needs_wakeup() {
                // The call could not run the driver, and has not woken it either.
                queue.wake();
            }
            if left == 0 || left == before || self.zero_copy {
                return Ok(());
            }
        }
    }

    /// Says how many entries the kernel has yet to take. They are kicked again
    /// in either mode, since a driver may go to sleep before it has them all.
    fn update_state(&mut self) -> usize {
        let left = self.ring.waiting().len();
        self.state = if left == 0 {
            State::Idle
        } else {
            State::Waiting
        };
        left
    }

    /// A published frame cannot be withdrawn, and would leave whenever the
    /// interface comes back, however stale. Addressed to its sender, it reaches nobody.
    #[cold]
    fn go_down(&mut self, queue: &mut Socket) {
        if std::mem::replace(&mut self.state, State::Down) == State::Down {
            return;
        }
        let mut starts_frame = true;
        for part in self.ring.waiting() {
            let header = queue.umem().bytes(part.addr, 12).first_chunk_mut::<12>();
            if starts_frame && let Some(addresses) = header {
                addresses.copy_within(6.., 0);
                self.lost += 1;
            }
            starts_frame = !continues(part);
        }
    }

    pub(super) fn count(&self, counters: &mut Counters) {
        counters.transmitted += self.queued.saturating_sub(self.lost);
        counters.transmit_errors += self.refused + self.lost;
    }
}

#[inline]
fn part(chunk: u64, length: usize, continues: bool) -> XdpDesc {
    let mut options = XdpDescOptions::empty();
    options.set(XdpDescOptions::XDP_PKT_CONTD, continues);
    XdpDesc {
        addr: chunk,
        len: length as u32,
        options,
    }
}
