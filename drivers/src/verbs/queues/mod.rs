//! A queue pair with its memory, completions and wake-ups: all that carrying
//! frames takes, whatever the transport.

pub(crate) mod datagram;

use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::Arc;

use rdma_sys::ibv_qp_state::{self, IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rustix::io::Errno;

use super::events::{Events, Source};
use super::objects::Objects;
use super::receiver::{Obstacle, Receiver};
use super::rings::{ReceiveRing, SendRing};
use super::sender::Sender;
use super::{PortDrops, portable};
use crate::{Checksums, Clock, Counters, Cut, DeviceError, Frame, PortOverruns, TransmitError};

/// A spinning caller never arms, so it looks for events once in this many empty polls.
const POLLS_BETWEEN_CHECKS: u32 = 1 << 20;

/// Aligned so that no two threads' queues share a cache line, or a pair that is fetched together.
#[repr(align(128))]
pub(crate) struct Queues<Receives = portable::Receives, Sends = portable::Sends> {
    events: Events,
    /// How many the completion channel has given.
    completion_events: u32,
    sender: Sender<Sends>,
    receiver: Receiver<Receives>,
    objects: Arc<Objects>,
    /// What the port had dropped at opening. `None` if another queue reports that.
    drops_before: Option<PortDrops>,
    overruns: Option<PortOverruns>,
    empty_polls: u32,
    /// Once set, the answer to every call.
    failure: Option<DeviceError>,
}

impl<Receives: ReceiveRing, Sends: SendRing> Queues<Receives, Sends> {
    /// # Safety
    /// The rings are those of the objects.
    pub(super) unsafe fn open(
        objects: Objects,
        (receives, sends): (Receives, Sends),
    ) -> Result<Self, DeviceError> {
        let device = objects.context();
        device.keep_mappings_from_children()?;
        let mut queues = Self {
            events: Events::new()?,
            completion_events: 0,
            // SAFETY: the objects are dropped after the sender.
            sender: unsafe { Sender::new(sends, &objects) },
            // SAFETY: and after the receiver.
            receiver: unsafe { Receiver::new(receives, &objects) },
            drops_before: Some(device.drops()),
            overruns: PortOverruns::start(&device.port().device, device.port().number),
            objects: Arc::new(objects),
            empty_polls: 0,
            failure: None,
        };
        queues.start()?;
        Ok(queues)
    }

    #[inline]
    pub(super) fn objects(&self) -> &Arc<Objects> {
        &self.objects
    }

    pub(super) fn ignore_multicast_from(&mut self, mac: Option<[u8; 6]>) {
        self.receiver.ignore_multicast_from(mac);
    }

    /// Says whether received frames will have timestamps.
    pub(super) fn start_receive_timestamps(&mut self) -> bool {
        self.receiver.ring().start_timestamps()
    }

    pub(super) fn start_timestamps(&mut self) -> Option<Clock> {
        self.sender.start_timestamps();
        let started = self.receiver.ring().start_timestamps();
        started.then_some(self.objects.context().verbs().clock)
    }

    pub(super) fn flush_timed(&mut self) -> Result<Option<NonZeroU64>, DeviceError> {
        self.guarded(|queues| queues.sender.flush_timed())
    }

    pub(super) fn longest_burst(&self) -> usize {
        self.sender.longest_burst()
    }

    fn start(&mut self) -> Result<(), DeviceError> {
        self.events
            .watch(self.objects.channel().as_fd(), Source::Completions)?;
        self.events
            .watch(self.objects.context().events(), Source::Device)?;
        self.make_ready()
    }

    /// libmlx5 writes its own count of receives over ours as the queue pair becomes ready for them.
    fn make_ready(&mut self) -> Result<(), DeviceError> {
        self.enter(IBV_QPS_INIT)?;
        self.enter(IBV_QPS_RTR)?;
        self.receiver.refill()?;
        self.enter(IBV_QPS_RTS)
    }

    fn enter(&self, state: ibv_qp_state::Type) -> Result<(), DeviceError> {
        (self.objects.queue_pair()).enter(self.objects.context(), state)
    }

    #[inline(always)]
    pub(crate) fn next_frame(&mut self) -> Result<Option<Frame<'_>>, DeviceError> {
        if self.failure.is_some() || self.receiver.is_running_low() {
            return self.next_frame_after(Obstacle::Dropped);
        }
        match self.receiver.take() {
            Ok(frame) => Ok(Some(frame)),
            Err(Obstacle::Empty) => self.find_nothing(),
            Err(obstacle) => self.next_frame_after(obstacle),
        }
    }

    #[cold]
    #[inline(never)]
    fn next_frame_after(
        &mut self,
        mut obstacle: Obstacle,
    ) -> Result<Option<Frame<'_>>, DeviceError> {
        loop {
            match obstacle {
                Obstacle::Empty => return self.find_nothing(),
                Obstacle::Dropped => self.repost()?,
                Obstacle::Failure(error) => self.guarded(|queues| queues.recover(error))?,
            }
            match self.receiver.take() {
                Ok(frame) => return Ok(Some(frame)),
                Err(next) => obstacle = next,
            }
        }
    }

    #[inline(never)]
    fn find_nothing(&mut self) -> Result<Option<Frame<'_>>, DeviceError> {
        if self.receiver.is_idle() {
            self.guarded(Self::do_idle_work)?;
        }
        Ok(None)
    }

    /// Gives the device the buffers of the frames that have been taken.
    pub(crate) fn repost(&mut self) -> Result<(), DeviceError> {
        self.guarded(|queues| queues.receiver.refill())
    }

    /// A frame that overflows its buffer stops the queue pair, and one can once the
    /// MTU has been raised. The flows survive a reset; frames in the queues are lost.
    #[cold]
    fn recover(&mut self, error: DeviceError) -> Result<(), DeviceError> {
        if error.errno != Errno::MSGSIZE {
            return Err(error);
        }
        self.objects.queue_pair().reset(self.objects.context())?;
        self.receiver.restart();
        self.sender.restart();
        self.make_ready()
    }

    #[inline(always)]
    fn do_idle_work(&mut self) -> Result<(), DeviceError> {
        self.receiver.refill()?;
        self.receiver.prefetch_next();
        self.sender.reap_if_due()?;
        self.empty_polls = self.empty_polls.wrapping_add(1);
        if self.empty_polls.is_multiple_of(POLLS_BETWEEN_CHECKS) {
            self.check_device()?;
        }
        Ok(())
    }

    #[inline(always)]
    pub(crate) fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        match self.failure.is_none() && self.sender.has_room_for(length) {
            // SAFETY: it has just said so.
            true => Ok(unsafe { self.sender.reserve_unchecked(length) }),
            false => self.reserve_carefully(length),
        }
    }

    #[inline(never)]
    fn reserve_carefully(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        self.reserve_by(|sender| sender.reserve(length))
    }

    pub(super) fn reserve_burst(
        &mut self,
        length: usize,
        cut: Cut,
    ) -> Result<&mut [u8], TransmitError> {
        self.reserve_by(|sender| sender.reserve_burst(length, cut))
    }

    #[inline]
    fn reserve_by<'a>(
        &'a mut self,
        reserve: impl FnOnce(&'a mut Sender<Sends>) -> Result<&'a mut [u8], TransmitError>,
    ) -> Result<&'a mut [u8], TransmitError> {
        if let Some(failure) = self.failure {
            return Err(failure.into());
        }
        reserve(&mut self.sender).inspect_err(|error| {
            if let TransmitError::Device(failure) = error {
                self.failure = Some(*failure);
            }
        })
    }

    pub(super) fn commit_burst(&mut self) -> Result<(), DeviceError> {
        self.guarded(|queues| queues.sender.commit_burst())
    }

    #[inline]
    pub(crate) fn commit(&mut self, checksums: Checksums) {
        self.sender.commit(checksums);
    }

    /// A reservation is granted only while there is no failure, and nothing else came in between.
    #[inline(always)]
    pub(super) fn commit_and_flush(&mut self, checksums: Checksums) -> Result<(), DeviceError> {
        match self.sender.send_alone(checksums) {
            Some(sent) => sent.inspect_err(|failure| self.failure = Some(*failure)),
            None => self.commit_and_flush_all(checksums),
        }
    }

    #[inline(never)]
    fn commit_and_flush_all(&mut self, checksums: Checksums) -> Result<(), DeviceError> {
        self.commit(checksums);
        self.flush()
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) -> Result<(), DeviceError> {
        self.guarded(
            #[inline(always)]
            |queues| queues.sender.flush(),
        )
    }

    pub(crate) fn arm(&mut self) -> Result<(), DeviceError> {
        self.guarded(|queues| {
            let has_event = queues.check_device()?;
            let (channel, verbs) = (queues.objects.channel(), queues.objects.context().verbs());
            if has_event && channel.clear(verbs)? {
                queues.completion_events = queues.completion_events.wrapping_add(1);
            }
            channel.with(|_| queues.receiver.ring().arm(queues.completion_events))
        })
    }

    /// Fails if the device or a send has, and says whether the completion channel is ready.
    #[cold]
    fn check_device(&mut self) -> Result<bool, DeviceError> {
        let ready = self.events.ready()?;
        if ready.has(Source::Device) {
            self.objects.context().check_events()?;
        }
        if ready.has(Source::Gateway) {
            return Err(DeviceError::of("the gateway")(Errno::CONNRESET));
        }
        self.sender.reap()?;
        Ok(ready.has(Source::Completions))
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    pub(crate) fn counters(&self) -> Counters {
        self.counters_with(
            self.drops_before
                .map(|it| (it, self.objects.context().drops())),
        )
    }

    pub(crate) fn counters_at_once(&self) -> (Counters, Option<PortOverruns>) {
        match &self.overruns {
            Some(overruns) => (self.counters_with(None), Some(overruns.clone())),
            None => (self.counters(), None),
        }
    }

    /// A NIC counts overruns for its whole port, so just one of its queues should report them.
    pub(super) fn leave_out_port_overruns(&mut self) {
        if self.overruns.take().is_some() {
            self.drops_before = None;
        }
    }

    fn counters_with(&self, drops: Option<(PortDrops, PortDrops)>) -> Counters {
        let (before, now) = drops.unwrap_or_default();
        let lost = now.transmit_errors.saturating_sub(before.transmit_errors);
        Counters {
            received: self.receiver.received(),
            transmitted: self.sender.posted().saturating_sub(lost),
            receive_overruns: now.out_of_buffer.saturating_sub(before.out_of_buffer),
            receive_errors: self.receiver.errors()
                + now.receive_errors.saturating_sub(before.receive_errors),
            transmit_errors: self.sender.unsent() + lost,
        }
    }

    #[inline(always)]
    pub(crate) fn guarded<T>(
        &mut self,
        call: impl FnOnce(&mut Self) -> Result<T, DeviceError>,
    ) -> Result<T, DeviceError> {
        if let Some(failure) = self.failure {
            return Err(failure);
        }
        call(self).inspect_err(|failure| self.failure = Some(*failure))
    }
}
