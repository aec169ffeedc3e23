//! The contract between the runtime and every back end: a [`Device`] steers flows, and its
//! [`Queue`]s carry the frames.
//!
//! The device and each queue may be used by different threads at the same time, and dropped in
//! any order. A rule change, however slow, holds up no queue.

use std::net::{IpAddr, SocketAddr};
use std::num::NonZeroU64;
use std::os::fd::{BorrowedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use sidewire_host::Interface;

use crate::PortOverruns;

/// One interface's flow rules, which end when it is dropped.
pub trait Device: Send {
    /// A further queue, or `None` if the driver has no more to give. Its buffers are held until
    /// both it and the device are dropped. This needs the capabilities that opening the device did.
    fn open_queue(&mut self) -> Result<Option<NewQueue>, DeviceError> {
        Ok(None)
    }

    /// Takes a flow from the kernel to `queue`, from the moment this returns. The rule ends with
    /// `release`, with the device, or with its `anchors`. A flow steered twice is released twice.
    ///
    /// - A connection's rule wins over a port's, also across queues: the port's queue gets no copy.
    /// - A flow that is steered to several queues reaches each of them once, in order, whether it
    ///   is unicast or multicast. So a flow moves without loss if it is steered to the new queue
    ///   before the old rule is released. softnic does this, and so does an mlx5 going by its
    ///   kernel driver, which adds a second destination to the same entry. xdp and ud have one
    ///   queue. The copies of a datagram have the same timestamp on softnic, from a moment after
    ///   the second queue was opened. Those of a TCP segment on a veth, or on a NIC, may not.
    /// - During `steer` or `release`, a frame may reach both the queue that gains it and the one
    ///   that loses it, but never neither, and never the kernel while a rule still covers it.
    /// - While a UDP flow or a connection is first taken from the kernel, a frame may reach both
    ///   us and the kernel, but never neither.
    /// - Of a multicast group's frames the kernel keeps a copy, or else this fails. A rule for one
    ///   of a group's senders does not keep frames from a rule for the whole group.
    /// - From a UDP flow's first datagram in fragments or with extension headers until `release`,
    ///   a driver may leave the whole flow to the kernel.
    fn steer(&mut self, flow: &Flow, queue: QueueId) -> Result<FlowId, DeviceError>;

    /// `steer` for a multicast group, of whose frames the kernel then gets none.
    /// One group is not steered in both ways at once. A frame that matches both a rule for its
    /// sender and one for the whole group may go to either rule's queue alone.
    fn steer_exclusively(&mut self, _group: &Flow, _queue: QueueId) -> Result<FlowId, DeviceError> {
        Err(DeviceError::of("keeping a group from the kernel")(
            Errno::OPNOTSUPP,
        ))
    }

    /// Ends a rule. Frames that have arrived under it stay in their queue.
    fn release(&mut self, flow: FlowId);

    /// The descriptors that keep its rules in force. While another process has them open, the rules
    /// outlast this one, and drop what they match. A further queue may add to them.
    fn anchors(&self) -> Vec<RawFd>;

    /// Where its flow rules fall short of a NIC's.
    fn gaps(&self) -> Gaps {
        Gaps::default()
    }

    /// Tells the driver the interface's new name. One that knows the interface by its name
    /// hides no flow from the kernel until then.
    fn follow_rename(&mut self, _name: &str) -> Result<(), DeviceError> {
        Ok(())
    }

    /// Whether the device must be opened again to serve the interface as it now is, because it
    /// was opened for another MAC address or for shorter frames.
    fn is_outgrown_by(&self, interface: &Interface) -> bool;

    /// Whether opening the interface again may cure a failure.
    fn can_reopen(&self) -> bool {
        true
    }

    /// Whether the kernel loses its own way to the peers when this device fails.
    fn kernel_needs_it(&self) -> bool {
        false
    }
}

/// A queue, and the name by which flows are steered to it.
pub type NewQueue = (QueueId, Box<dyn Queue>);

/// A device and its first queue.
pub(crate) type Parts = (Box<dyn Device>, Box<dyn Queue>);

/// Names a queue to the device that it came from.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct QueueId(pub(crate) usize);

impl QueueId {
    /// The queue that comes with the device.
    pub const FIRST: Self = Self(0);

    /// Its place among a device's `count` queues.
    pub(crate) fn index(self, count: usize) -> Result<usize, DeviceError> {
        let index = Some(self.0).filter(|&index| index < count);
        index.ok_or(DeviceError::of("finding the queue")(Errno::INVAL))
    }
}

/// Frames, in and out. Receiving and transmitting neither allocate nor make a system call,
/// except for the kick that a device needs. Each queue reports a failure of the device itself.
pub trait Queue: Send {
    /// What the device does for us. Constant for the queue's life.
    fn offloads(&self) -> Offloads;

    /// No more frames than this can be waiting.
    fn capacity(&self) -> usize {
        8192
    }

    /// The oldest waiting frame. Housekeeping such as reposting waits for the second call in a row
    /// that finds none, unless the queue runs low. About one in a million such calls asks the kernel
    /// whether the device is still there.
    fn next_frame(&mut self) -> Result<Option<Frame<'_>>, DeviceError>;

    /// Hands at most `limit` waiting frames to `deliver`, and says how many.
    fn receive(
        &mut self,
        limit: usize,
        deliver: &mut dyn FnMut(Frame<'_>),
    ) -> Result<usize, DeviceError> {
        for count in 0..limit {
            let Some(frame) = self.next_frame()? else {
                return Ok(count);
            };
            deliver(frame);
        }
        Ok(limit)
    }

    /// Room for the next frame: exactly `length` bytes, all of which the caller
    /// overwrites. The driver pads a short frame with zeros.
    fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError>;

    /// Queues the frame last reserved. It leaves at the next `flush` or sooner.
    fn commit(&mut self, checksums: Checksums);

    /// Like `reserve`, for a TCP packet of up to `longest_burst` bytes that
    /// the device cuts into frames and gives its checksums.
    fn reserve_burst(&mut self, _length: usize, _cut: Cut) -> Result<&mut [u8], TransmitError> {
        Err(TransmitError::TooLong)
    }

    /// Sends the burst just reserved, after every frame queued before it.
    fn commit_burst(&mut self) -> Result<(), DeviceError> {
        Ok(())
    }

    /// The most that `reserve_burst` takes now. It is 0 without segmentation offload, and where
    /// a plain frame has to go first.
    fn longest_burst(&self) -> usize {
        0
    }

    /// Gives every queued frame to the device. Cheap when there is none.
    fn flush(&mut self) -> Result<(), DeviceError>;

    /// `commit` and `flush`, for the price of one call.
    fn commit_and_flush(&mut self, checksums: Checksums) -> Result<(), DeviceError> {
        self.commit(checksums);
        self.flush()
    }

    /// Has frames stamped from now on, and says by which clock, if the device has one.
    fn start_timestamps(&mut self) -> Option<Clock> {
        None
    }

    /// Whether received frames are stamped by [`Clock::System`] even before that.
    fn always_stamps(&self) -> bool {
        false
    }

    /// `flush`, which then waits a moment for the timestamp of the last frame that was queued.
    fn flush_timed(&mut self) -> Result<Option<NonZeroU64>, DeviceError> {
        self.flush().map(|()| None)
    }

    /// Clears earlier wake-ups, and makes `descriptor` readable when the next
    /// frame arrives. Arm, `receive` once more, then sleep. Never blocks.
    fn arm(&mut self) -> Result<(), DeviceError>;

    /// What to sleep on after `arm`. It also wakes the sleeper if the device
    /// fails, which the next `arm` reports. It may or may not stay readable once
    /// `receive` has taken every waiting frame.
    fn descriptor(&self) -> BorrowedFd<'_>;

    /// Totals since the queue was opened. May make system calls.
    fn counters(&mut self) -> Counters;

    /// The same, for a caller that holds up traffic. What would take a wait
    /// for firmware or another process is left out, and named if it can be.
    fn counters_at_once(&mut self) -> (Counters, Option<PortOverruns>) {
        (self.counters(), None)
    }
}

/// What a device does in place of software.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Offloads {
    /// `Checksums::Device` is allowed, for TCP and UDP over IPv4 and IPv6.
    pub transmit_checksums: bool,
    /// The longest frame, Ethernet header included, in either direction.
    pub max_frame: usize,
}

/// The moments at which the kernel may get a steered flow's frames.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Gaps {
    /// During `steer` and `release` of UDP or a connection, a frame may reach both it and us.
    pub while_steering: bool,
    /// From the renaming of the interface until `follow_rename`, every frame does.
    pub after_rename: bool,
    /// At any moment, a frame may reach it in place of us: the interface has a way in beside the device.
    pub always: bool,
    /// How much later than us it may get a frame that arrived at the same time.
    pub lag: Duration,
}

/// Each frame of a burst gets a copy of the first `headers` bytes, and `segment` bytes of the rest.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Cut {
    pub headers: u16,
    pub segment: u16,
}

/// A received Ethernet frame. It may end in padding.
#[derive(Clone, Copy, Debug)]
pub struct Frame<'a> {
    pub bytes: &'a [u8],
    /// The device vouches for the IP and transport checksums.
    pub checksums_verified: bool,
    /// When it reached the device, in nanoseconds, if frames are being stamped.
    pub timestamp: Option<NonZeroU64>,
}

/// What a device's timestamps are read from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Clock {
    /// `CLOCK_REALTIME`, by software.
    System,
    /// The NIC's own, which is right only if something keeps it so.
    Hardware,
}

/// Who fills in a frame's IP and transport checksums.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checksums {
    /// They are already there.
    Filled,
    /// The device does, whatever the fields hold.
    Device,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Protocol {
    Tcp,
    Udp,
}

/// The untagged, unfragmented frames for one local port, or for one connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Flow {
    pub protocol: Protocol,
    /// Never unspecified: the host may be forwarding the same port for others.
    pub local_address: IpAddr,
    pub local_port: u16,
    pub remote: Option<SocketAddr>,
}

/// Names a steered flow to the device that returned it.
#[derive(Debug, PartialEq, Eq)]
pub struct FlowId(pub(crate) usize);

/// Frames carried, and frames dropped by reason.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Counters {
    pub received: u64,
    pub transmitted: u64,
    /// Arrived while the receive queue was full, where the device tells. A NIC counts for its
    /// whole port, and the first queue reports that.
    pub receive_overruns: u64,
    /// Completed in error, or longer than `Offloads::max_frame`.
    pub receive_errors: u64,
    /// Refused as too long, or lost by the device.
    pub transmit_errors: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum TransmitError {
    #[error("the send queue is full")]
    Full,
    #[error("the frame is longer than the device carries")]
    TooLong,
    #[error(transparent)]
    Device(#[from] DeviceError),
}

/// A device call that failed. From `receive`, `reserve`, `flush` or `arm` it
/// means that the queue is finished; a link that is merely down is no error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{call} failed: {errno}")]
pub struct DeviceError {
    pub call: &'static str,
    pub errno: Errno,
}

impl DeviceError {
    /// Names the failed call, for `map_err`.
    pub(crate) fn of(call: &'static str) -> impl Fn(Errno) -> Self {
        move |errno| Self { call, errno }
    }

    /// The device does not do what was asked, though it might do less.
    pub(crate) fn is_refusal(&self) -> bool {
        matches!(self.errno, Errno::INVAL | Errno::OPNOTSUPP | Errno::NOSYS)
    }

    /// The process or the host is out of descriptors or memory, which is no fault of the device.
    pub(crate) fn is_exhaustion(&self) -> bool {
        matches!(self.errno, Errno::MFILE | Errno::NFILE | Errno::NOMEM)
    }
}
