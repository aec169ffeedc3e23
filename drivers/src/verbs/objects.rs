//! The verbs objects behind one queue, made to fit what the device and the host allow.

use std::sync::{Arc, OnceLock};

use rdma_sys::{ibv_ah, ibv_cq, ibv_qp};
use rustix::io::Errno;

use super::burst;
use super::clock::CycleClock;
use super::completion::{self, Channel, Stamps};
use super::context::Context;
use super::entry_points::Owned;
use super::pool::{Pool, Slots};
use super::queue_pair::{QueuePair, Transport};
use super::rings::SEND_DEPTH;
use crate::{DeviceError, OpenError};

const CACHE_LINE: usize = 64;

#[derive(Clone, Copy)]
pub(super) struct Shape {
    pub(super) transport: Transport,
    pub(super) max_frame: usize,
    /// How many receive buffers there are: a power of two.
    pub(super) depth: usize,
}

impl Shape {
    /// Leaves room for two VLAN tags, which the port admits beyond its MTU: a frame
    /// that overflows its buffer stops the queue pair. An odd number of cache lines
    /// spreads the headers over all of the cache's sets.
    fn slot(self) -> usize {
        let bytes = self.transport.headroom() + self.max_frame;
        ((bytes + 8).div_ceil(CACHE_LINE) | 1) * CACHE_LINE
    }

    /// The bytes of all buffers but those for bursts.
    pub(super) fn frames(self) -> usize {
        (self.depth + SEND_DEPTH) * self.slot()
    }
}

/// A queue pair and its completion queues, in the order in which verbs lets them be destroyed.
struct Queues {
    pair: QueuePair,
    receives: Owned<ibv_cq>,
    sends: Owned<ibv_cq>,
    stamps: Stamps,
    cuts: bool,
}

/// In the order in which verbs lets them be destroyed. A queue pair must outlive its flow rules, so
/// whoever holds those shares these.
pub(super) struct Objects {
    queues: Queues,
    /// A datagram queue pair's destination.
    route: OnceLock<Owned<ibv_ah>>,
    channel: Channel,
    pool: Pool,
    device: Arc<Context>,
    shape: Shape,
}

// SAFETY: only the thread that has the rings posts, polls and reads events. Others make and
// destroy flow rules, which verbs allows at the same time.
unsafe impl Sync for Objects {}

impl Objects {
    /// Takes the first kind of timestamp that the device allows, and segmentation offload if it
    /// does. Neither can be added later, and only making a queue pair tells for certain.
    pub(super) fn new(
        device: &Arc<Context>,
        shape: Shape,
        stamps: &[Stamps],
    ) -> Result<Self, OpenError> {
        let offers_cuts = shape.transport == Transport::RawPacket && device.cuts(burst::LONGEST)?;
        let bursts = usize::from(offers_cuts) * burst::COUNT * burst::LONGEST;
        let (pool, channel) = (
            Pool::new(device, shape.frames() + bursts)?,
            Channel::new(device)?,
        );
        let make = |stamps, cuts| -> Result<_, DeviceError> {
            // Each has room for its whole queue, which a failure completes at once.
            let receives = completion::create(device, shape.depth, Some(&channel), stamps)?;
            let sends = completion::create(device, SEND_DEPTH, None, stamps)?;
            let completions = [sends.as_ptr(), receives.as_ptr()];
            Ok(Queues {
                // SAFETY: the queue pair is dropped before both queues.
                pair: unsafe {
                    QueuePair::new(device, shape.transport, shape.depth, cuts, completions)
                }?,
                receives,
                sends,
                stamps,
                cuts,
            })
        };
        let cuts = [true, false].into_iter().filter(|&it| offers_cuts || !it);
        let mut queues = Err(DeviceError::of("ibv_create_cq_ex")(Errno::INVAL));
        for (&stamps, cuts) in stamps
            .iter()
            .flat_map(|it| std::iter::repeat(it).zip(cuts.clone()))
        {
            if queues.as_ref().is_err_and(DeviceError::is_refusal) {
                queues = make(stamps, cuts);
            }
        }
        Ok(Self {
            queues: queues?,
            route: OnceLock::new(),
            channel,
            pool,
            device: Arc::clone(device),
            shape,
        })
    }

    pub(super) fn shape(&self) -> Shape {
        self.shape
    }

    pub(super) fn context(&self) -> &Context {
        &self.device
    }

    pub(super) fn channel(&self) -> &Channel {
        &self.channel
    }

    pub(super) fn queue_pair(&self) -> &QueuePair {
        &self.queues.pair
    }

    pub(super) fn pair(&self) -> *mut ibv_qp {
        self.queues.pair.as_ptr()
    }

    pub(super) fn number(&self) -> u32 {
        self.queues.pair.number()
    }

    pub(super) fn max_inline(&self) -> usize {
        self.queues.pair.max_inline()
    }

    pub(super) fn receive_completions(&self) -> *mut ibv_cq {
        self.queues.receives.as_ptr()
    }

    pub(super) fn send_completions(&self) -> *mut ibv_cq {
        self.queues.sends.as_ptr()
    }

    pub(super) fn stamps(&self) -> Stamps {
        self.queues.stamps
    }

    /// Where timestamps count cycles, and the kernel says how to read them.
    pub(super) fn cycle_clock(&self) -> Option<CycleClock> {
        (self.stamps() == Stamps::Cycles).then(|| CycleClock::new(&self.device))?
    }

    pub(super) fn receive_slots(&self) -> Slots {
        self.pool.slots(0, self.shape.slot(), self.shape.depth)
    }

    pub(super) fn send_slots(&self) -> Slots {
        let slot = self.shape.slot();
        self.pool.slots(self.shape.depth * slot, slot, SEND_DEPTH)
    }

    /// Where the queue pair has segmentation offload.
    pub(super) fn burst_slots(&self) -> Option<Slots> {
        let slots = (self.pool).slots(self.shape.frames(), burst::LONGEST, burst::COUNT);
        self.queues.cuts.then_some(slots)
    }

    pub(super) fn keep_route(&self, route: Owned<ibv_ah>) {
        let _ = self.route.set(route);
    }
}
