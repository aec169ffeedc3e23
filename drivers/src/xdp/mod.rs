//! The AF_XDP driver: a socket on each of the NIC's receive queues, and an XDP
//! program that sends our flows to them.

mod busy_poll;
mod flows;
mod key;
mod layout;
mod monitor;
mod nic;
mod plan;
mod program;
mod retry;
mod ring;
mod setup;
mod sleep;
mod socket;
#[cfg(test)]
mod tests;
mod transmit;
mod umem;
mod unfinished;

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, RawFd};
use std::sync::Arc;

use rustix::io::Errno;
use sidewire_host::{Interface, InterfaceKind};
use sidewire_sys::PrivateFd;

use self::busy_poll::BusyPoller;
use self::flows::Flows;
use self::monitor::Monitor;
use self::plan::Plan;
use self::sleep::Wakers;
use self::socket::Socket;
use self::transmit::Transmitter;
use self::unfinished::has_unfinished_checksum;
use crate::driver::Parts;
use crate::{
    Checksums, Counters, Device, DeviceError, Flow, FlowId, Frame, Offloads, OpenError, Queue,
    QueueId, TransmitError,
};

pub(crate) use self::plan::Modes;

const IDLE_CALLS_PER_CHECK: u32 = 1 << 20;
const BAD_FRAMES_PER_CALL: usize = 64;

/// Whether `open` is expected to work. It cannot see a queue that is taken
/// while the hook is free.
pub(crate) fn probe(interface: &Interface, modes: Modes) -> Result<(), OpenError> {
    setup::load(&Plan::new(interface, modes)?, &Flows::new()?, &[]).map(drop)
}

pub(crate) fn open(interface: &Interface, modes: Modes) -> Result<Parts, OpenError> {
    let (plan, flows) = (Plan::new(interface, modes)?, Flows::new()?);
    let queue = Xdp::open(plan, &flows)?;
    let link = Arc::clone(&queue.link);
    Ok((Box::new(XdpDevice { flows, link }), Box::new(queue)))
}

struct XdpDevice {
    flows: Flows,
    link: Arc<PrivateFd>,
}

impl Device for XdpDevice {
    fn steer(&mut self, flow: &Flow, queue: QueueId) -> Result<FlowId, DeviceError> {
        if flow.local_address.is_multicast() {
            // XDP cannot copy a frame.
            let call = "sharing a group through XDP, without --exclusive-multicast,";
            return Err(DeviceError::of(call)(Errno::OPNOTSUPP));
        }
        self.steer_exclusively(flow, queue)
    }

    fn steer_exclusively(&mut self, group: &Flow, queue: QueueId) -> Result<FlowId, DeviceError> {
        queue.index(1)?;
        self.flows.add(group)
    }

    fn release(&mut self, flow: FlowId) {
        self.flows.remove(flow);
    }

    fn anchors(&self) -> Vec<RawFd> {
        vec![self.link.as_raw_fd()]
    }

    /// It copes with a new address and a larger MTU. Opening it again would leave a gap in which
    /// the kernel resets our connections.
    fn is_outgrown_by(&self, _: &Interface) -> bool {
        false
    }

    /// It fails only when its interface goes, or its program is detached.
    fn can_reopen(&self) -> bool {
        false
    }
}

struct Xdp {
    /// Keeps the program attached. First, so that it is detached before the sockets close.
    link: Arc<PrivateFd>,
    /// Never empty. The first one also transmits.
    queues: Vec<Socket>,
    /// The queue to look at first. It moves on, so that a busy one starves no other.
    current: usize,
    transmitter: Transmitter,
    busy_poller: Option<BusyPoller>,
    wakers: Wakers,
    monitor: Monitor,
    /// Room for a frame that came in parts, and a byte more to show one too long.
    joined: Vec<u8>,
    max_frame: usize,
    capacity: usize,
    is_veth: bool,
    was_empty: bool,
    idle_calls: u32,
    counters: Counters,
}

impl Xdp {
    fn open(plan: Plan, flows: &Flows) -> Result<Self, OpenError> {
        let (sockets, link) = setup::start(&plan, flows)?;
        let sources = sockets.queues.iter().map(AsFd::as_fd);
        let wakers = Wakers::new(sources.chain([plan.watch.as_fd()]));
        let wakers = wakers.map_err(DeviceError::of("making an epoll set"))?;
        let (interface, layout) = (&plan.interface, plan.layout);
        tracing::info!(
            interface.name,
            layout.queues,
            sockets.zero_copy,
            "opened AF_XDP"
        );
        let mut xdp = Self {
            link: Arc::new(link),
            queues: sockets.queues,
            current: 0,
            transmitter: sockets.transmitter,
            busy_poller: None,
            wakers,
            monitor: Monitor::new(plan.watch, interface.mac),
            joined: Vec::with_capacity(layout.max_frame + 1),
            max_frame: layout.max_frame,
            capacity: layout.queues as usize * layout.receive_chunks as usize,
            is_veth: interface.kind == InterfaceKind::Veth,
            was_empty: true,
            idle_calls: 0,
            counters: Counters::default(),
        };
        if sockets.zero_copy
            && let Err(errno) = xdp.start_busy_polling()
        {
            tracing::info!("frames will wait for interrupts: no busy polling ({errno})");
        }
        Ok(xdp)
    }

    fn start_busy_polling(&mut self) -> Result<(), Errno> {
        self.busy_poller = Some(BusyPoller::new(&self.queues)?);
        self.transmitter.note_busy_polling();
        Ok(())
    }

    /// Runs the driver for one queue, and delivers what that brings.
    #[inline]
    fn busy_poll(&mut self) -> Option<*const [u8]> {
        let queue = self.busy_poller.as_mut()?.next_queue()?;
        self.queues[queue].busy_poll();
        self.take(queue)
    }

    /// Where the queue's next good frame lies, which holds until the next call.
    #[inline(always)]
    fn take(&mut self, number: usize) -> Option<*const [u8]> {
        // Bounded, or a flood of bad frames would keep us here.
        for _ in 0..BAD_FRAMES_PER_CALL {
            let frame = self.queues[number].take(&mut self.joined)?;
            // SAFETY: it has only just been taken.
            let bytes = unsafe { &*frame };
            if bytes.len() <= self.max_frame && self.monitor.is_addressed_to_us(bytes) {
                (self.busy_poller.iter_mut()).for_each(|it| it.note_frames(number));
                return Some(frame);
            }
            self.counters.receive_errors += 1;
        }
        None
    }

    /// Starts at the queue after the one that gave the last frame.
    #[inline(always)]
    fn take_from_any(&mut self) -> Option<*const [u8]> {
        (0..self.queues.len()).find_map(|_| {
            let number = self.current;
            self.current = if number + 1 < self.queues.len() {
                number + 1
            } else {
                0
            };
            self.take(number)
        })
    }

    fn do_idle_work(&mut self) -> Result<(), DeviceError> {
        self.transmitter.reclaim();
        self.queues.iter_mut().for_each(Socket::wake_if_starved);
        self.flush()
    }
}

impl Queue for Xdp {
    fn capacity(&self) -> usize {
        self.capacity
    }

    fn offloads(&self) -> Offloads {
        Offloads {
            transmit_checksums: false,
            max_frame: self.max_frame,
        }
    }

    fn next_frame(&mut self) -> Result<Option<Frame<'_>>, DeviceError> {
        let was_empty = std::mem::take(&mut self.was_empty);
        let Some(frame) = self
            .take_from_any()
            .or_else(|| was_empty.then(|| self.busy_poll())?)
        else {
            self.was_empty = true;
            if was_empty {
                self.do_idle_work()?;
                self.idle_calls = self.idle_calls.wrapping_add(1);
                if self.idle_calls.is_multiple_of(IDLE_CALLS_PER_CHECK) {
                    self.monitor.check()?;
                }
            }
            return Ok(None);
        };
        self.counters.received += 1;
        // SAFETY: the frame borrows the whole driver, so nothing is taken while it is in use.
        let bytes = unsafe { &*frame };
        Ok(Some(Frame {
            bytes,
            checksums_verified: self.is_veth && has_unfinished_checksum(bytes),
            timestamp: None,
        }))
    }

    fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        self.transmitter.reserve(&mut self.queues[0], length)
    }

    fn commit(&mut self, checksums: Checksums) {
        debug_assert_eq!(checksums, Checksums::Filled);
        self.transmitter.commit(&mut self.queues[0]);
    }

    fn flush(&mut self) -> Result<(), DeviceError> {
        self.transmitter.flush(&mut self.queues[0])
    }

    fn arm(&mut self) -> Result<(), DeviceError> {
        self.monitor.check()?;
        self.do_idle_work()?;
        let retry = self.wakers.set_retry(self.transmitter.has_backlog());
        retry.map_err(DeviceError::of("timerfd_settime"))
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.wakers.as_fd()
    }

    fn counters(&mut self) -> Counters {
        let mut counters = self.counters;
        self.transmitter.count(&mut counters);
        for queue in &self.queues {
            queue.count_drops(&mut counters);
        }
        counters
    }
}
