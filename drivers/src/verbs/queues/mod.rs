//! A queue pair with its memory, completions and wake-ups: all that carrying
//! frames takes, whatever the transport.

pub(crate) mod datagram;

use std::num::NonZeroU64;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, OnceLock};

use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RESET, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::{ibv_ah, ibv_cq, ibv_qp};
use rustix::io::Errno;

use super::PortDrops;
use super::burst::{self, Bursts};
use super::completion::{Channel, CompletionQueue};
use super::context::Context;
use super::entry_points::Owned;
use super::events::{Events, Source};
use super::pool::Pool;
use super::queue_pair::{QueuePair, RECEIVE_DEPTH, SEND_DEPTH, Transport};
use super::receiver::Receiver;
use super::sender::Sender;
use crate::{
    Checksums, Clock, Counters, Cut, DeviceError, Frame, OpenError, PortOverruns, TransmitError,
};

/// A spinning caller never arms, so it looks for events once in this many empty polls.
const POLLS_BETWEEN_CHECKS: u32 = 1 << 20;
const CACHE_LINE: usize = 64;

/// The verbs objects behind `Queues`, in the order in which verbs lets them be destroyed. A queue
/// pair must outlive its flow rules, so whoever holds those shares these.
pub(super) struct Objects {
    pair: Owned<ibv_qp>,
    /// A datagram queue pair's destination.
    route: OnceLock<Owned<ibv_ah>>,
    _completions: [Owned<ibv_cq>; 2],
    channel: Channel,
    _pool: Pool,
    device: Context,
}

impl Objects {
    #[inline]
    pub(super) fn pair(&self) -> *mut ibv_qp {
        self.pair.as_ptr()
    }

    #[inline]
    pub(super) fn context(&self) -> &Context {
        &self.device
    }
}

// SAFETY: only the thread that has the `Queues` posts, polls and reads events. Others make and
// destroy flow rules, which verbs allows at the same time.
unsafe impl Sync for Objects {}

/// Aligned so that no two threads' queues share a cache line, or a pair that is fetched together.
#[repr(align(128))]
pub(crate) struct Queues {
    events: Events,
    pair: QueuePair,
    sender: Sender,
    receiver: Receiver,
    objects: Arc<Objects>,
    /// What the port had dropped at opening. `None` if another queue reports that.
    drops_before: Option<PortDrops>,
    overruns: Option<PortOverruns>,
    empty_polls: u32,
    /// Once set, the answer to every call.
    failure: Option<DeviceError>,
}

impl Queues {
    pub(crate) fn open(
        device: Context,
        transport: Transport,
        max_frame: usize,
    ) -> Result<Self, OpenError> {
        let slot = slot_size(transport.headroom() + max_frame);
        let frames = (RECEIVE_DEPTH + SEND_DEPTH) * slot;
        let cuts = transport == Transport::RawPacket && device.cuts(burst::LONGEST)?;
        let bursts = usize::from(cuts) * burst::COUNT * burst::LONGEST;
        let pool = Pool::new(&device, frames + bursts)?;
        let (events, channel) = (Events::new()?, Channel::new(&device)?);
        // SAFETY: the three owners go into `objects`, which these queues keep.
        let ((receives, receives_owner), (sends, sends_owner), (pair, pair_owner)) = unsafe {
            // Each has room for its whole queue, which a failure completes at once.
            let receives = CompletionQueue::new(&device, RECEIVE_DEPTH, Some(&channel))?;
            let sends = CompletionQueue::new(&device, SEND_DEPTH, None)?;
            let pair = QueuePair::new(&device, transport, cuts, &sends.0, &receives.0)?;
            (receives, sends, pair)
        };
        let bursts = cuts.then(|| Bursts::new(pool.slots(frames, burst::LONGEST)));
        // SAFETY: the pool has just these slots, and is dropped after both queues.
        let (receiver, sender) = unsafe {
            let send_slots = pool.slots(RECEIVE_DEPTH * slot, slot);
            (
                Receiver::new(
                    receives,
                    pool.slots(0, slot),
                    transport.headroom(),
                    max_frame,
                ),
                Sender::new(sends, send_slots, max_frame, pair.max_inline(), bursts),
            )
        };
        let mut queues = Self {
            events,
            pair,
            sender,
            receiver,
            drops_before: Some(device.drops()),
            overruns: PortOverruns::start(&device.port().device, device.port().number),
            objects: Arc::new(Objects {
                pair: pair_owner,
                route: OnceLock::new(),
                _completions: [sends_owner, receives_owner],
                channel,
                _pool: pool,
                device,
            }),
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
        self.receiver.start_timestamps()
    }

    pub(super) fn start_timestamps(&mut self) -> Option<Clock> {
        self.sender.start_timestamps();
        let started = self.receiver.start_timestamps();
        started.then_some(self.objects.device.verbs().clock)
    }

    pub(super) fn flush_timed(&mut self) -> Result<Option<NonZeroU64>, DeviceError> {
        self.guarded(|queues| queues.sender.flush_timed(&queues.pair))
    }

    pub(super) fn longest_burst(&self) -> usize {
        self.sender.longest_burst()
    }

    fn start(&mut self) -> Result<(), DeviceError> {
        self.events
            .watch(self.objects.channel.as_fd(), Source::Completions)?;
        self.events
            .watch(self.objects.device.events(), Source::Device)?;
        self.make_ready()
    }

    fn make_ready(&mut self) -> Result<(), DeviceError> {
        self.pair.enter(&self.objects.device, IBV_QPS_INIT)?;
        self.receiver.refill(&self.pair)?;
        self.pair.enter(&self.objects.device, IBV_QPS_RTR)?;
        self.pair.enter(&self.objects.device, IBV_QPS_RTS)
    }

    #[inline]
    pub(crate) fn receive(
        &mut self,
        limit: usize,
        deliver: &mut dyn FnMut(Frame<'_>),
    ) -> Result<usize, DeviceError> {
        self.guarded(
            #[inline(always)]
            |queues| {
                let before = queues.receiver.received();
                if let Err(error) = queues.receiver.receive(&queues.pair, limit, deliver) {
                    queues.recover(error)?;
                }
                let count = (queues.receiver.received() - before) as usize;
                if count == 0 {
                    queues.do_idle_work()?;
                }
                Ok(count)
            },
        )
    }

    /// A frame that overflows its buffer stops the queue pair, and one can once the
    /// MTU has been raised. The flows survive a reset; frames in the queues are lost.
    #[cold]
    fn recover(&mut self, error: DeviceError) -> Result<(), DeviceError> {
        if error.errno != Errno::MSGSIZE {
            return Err(error);
        }
        self.pair.enter(&self.objects.device, IBV_QPS_RESET)?;
        self.receiver.restart();
        self.sender.restart();
        self.make_ready()
    }

    #[inline]
    fn do_idle_work(&mut self) -> Result<(), DeviceError> {
        self.receiver.refill(&self.pair)?;
        self.receiver.prefetch_next();
        self.sender.reap()?;
        self.empty_polls = self.empty_polls.wrapping_add(1);
        if self.empty_polls.is_multiple_of(POLLS_BETWEEN_CHECKS) {
            self.read_events()?;
        }
        Ok(())
    }

    #[inline]
    pub(crate) fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        self.reserve_by(|sender, pair| sender.reserve(pair, length))
    }

    pub(super) fn reserve_burst(
        &mut self,
        length: usize,
        cut: Cut,
    ) -> Result<&mut [u8], TransmitError> {
        self.reserve_by(|sender, pair| sender.reserve_burst(pair, length, cut))
    }

    #[inline]
    fn reserve_by<'a>(
        &'a mut self,
        reserve: impl FnOnce(&'a mut Sender, &QueuePair) -> Result<&'a mut [u8], TransmitError>,
    ) -> Result<&'a mut [u8], TransmitError> {
        if let Some(failure) = self.failure {
            return Err(failure.into());
        }
        reserve(&mut self.sender, &self.pair).inspect_err(|error| {
            if let TransmitError::Device(failure) = error {
                self.failure = Some(*failure);
            }
        })
    }

    pub(super) fn commit_burst(&mut self) -> Result<(), DeviceError> {
        self.guarded(|queues| queues.sender.commit_burst(&queues.pair))
    }

    #[inline]
    pub(crate) fn commit(&mut self, checksums: Checksums) {
        self.sender.commit(checksums);
    }

    #[inline(always)]
    pub(crate) fn flush(&mut self) -> Result<(), DeviceError> {
        self.guarded(
            #[inline(always)]
            |queues| queues.sender.flush(&queues.pair),
        )
    }

    pub(crate) fn arm(&mut self) -> Result<(), DeviceError> {
        self.guarded(|queues| {
            if queues.read_events()? {
                queues
                    .objects
                    .channel
                    .clear(queues.objects.device.verbs())?;
            }
            queues.objects.channel.arm(queues.receiver.completions())
        })
    }

    /// Fails if the device has, and says whether the completion channel is ready.
    fn read_events(&self) -> Result<bool, DeviceError> {
        let ready = self.events.ready()?;
        if ready.has(Source::Device) {
            self.objects.device.check_events()?;
        }
        if ready.has(Source::Gateway) {
            return Err(DeviceError::of("the gateway")(Errno::CONNRESET));
        }
        Ok(ready.has(Source::Completions))
    }

    pub(crate) fn descriptor(&self) -> BorrowedFd<'_> {
        self.events.as_fd()
    }

    pub(crate) fn counters(&self) -> Counters {
        self.counters_with(
            self.drops_before
                .map(|it| (it, self.objects.device.drops())),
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
            transmit_errors: self.sender.too_long() + lost,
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

/// Leaves room for two VLAN tags, which the port admits beyond its MTU: a frame
/// that overflows its buffer stops the queue pair. An odd number of cache lines
/// spreads the headers over all of the cache's sets.
fn slot_size(bytes: usize) -> usize {
    ((bytes + 8).div_ceil(CACHE_LINE) | 1) * CACHE_LINE
}
