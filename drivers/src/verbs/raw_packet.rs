//! The driver for raw-packet queue pairs. Each queue has a verbs context of its own.

use std::num::NonZeroU64;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use rdma_sys::{ibv_device_cap_flags, ibv_flow};
use rustix::io::Errno;
use sidewire_host::Interface;

use super::context::Context;
use super::entry_points::Owned;
use super::objects::{Objects, Shape};
use super::queue_pair::Transport;
use super::queues::Queues;
use super::rings::{ReceiveRing, SendRing};
use super::sizing::{self, Depth};
use super::{flow, mlx5, portable};
use crate::driver::Parts;
use crate::headers::ETHERNET_HEADER;
use crate::steered::Steered;
use crate::{
    Checksums, Clock, Counters, Cut, Device, DeviceError, Flow, FlowId, Frame, Gaps, NewQueue,
    Offloads, OpenError, PortOverruns, Queue, QueueId, TransmitError,
};

/// What each queue of a device is opened for.
#[derive(Clone, Copy)]
pub(super) struct Plan {
    /// The address that the flow rules name, or else zero.
    pub(super) mac: Option<[u8; 6]>,
    pub(super) mtu: u32,
    pub(super) depth: Depth,
    /// Whether to take the direct path, where the provider has one.
    pub(super) is_direct: bool,
}

pub(super) fn open(context: Context, plan: Plan) -> Result<Parts, OpenError> {
    let (objects, queue) = open_queue(context, plan, true)?;
    let device = RawPacketDevice {
        flows: Steered::new(),
        queues: vec![objects],
        plan,
    };
    Ok((Box::new(device), queue))
}

type OpenQueue = (Arc<Objects>, Box<dyn Queue>);

fn open_queue(context: Context, plan: Plan, is_first: bool) -> Result<OpenQueue, OpenError> {
    let context = Arc::new(context);
    let shape = Shape {
        transport: Transport::RawPacket,
        max_frame: ETHERNET_HEADER + plan.mtu as usize,
        depth: 0,
    };
    let opened = sizing::fit(plan.depth, shape, |shape| {
        let (device, buffers) = (&context.port().device, shape.depth);
        if plan.is_direct && context.mlx5().is_some() {
            let objects = Objects::new(&context, shape, mlx5::stamps(&context))?;
            // SAFETY: the objects are new, and the queue keeps them.
            if let Ok(rings) = unsafe { mlx5::rings(&objects) } {
                tracing::info!("{device} is driven directly, with {buffers} receive buffers");
                // SAFETY: the rings are theirs.
                return RawPacketQueue::open(
                    unsafe { Queues::open(objects, rings) }?,
                    plan,
                    is_first,
                );
            }
        }
        let objects = Objects::new(&context, shape, portable::stamps(&context))?;
        tracing::info!("{device} is driven through verbs, with {buffers} receive buffers");
        // SAFETY: the objects are new, and the queue keeps them.
        let queues = unsafe {
            let rings = portable::rings(&objects);
            Queues::open(objects, rings)
        };
        RawPacketQueue::open(queues?, plan, is_first)
    });
    let unsupported = DeviceError::of("ibv_create_qp")(Errno::OPNOTSUPP).into();
    opened.map_err(|error| match error == unsupported {
        true => OpenError::NoRawPacket {
            device: context.port().device.clone(),
        },
        false => error,
    })
}

struct RawPacketDevice {
    /// First, since a queue pair cannot be destroyed while it has rules.
    flows: Steered<Owned<ibv_flow>>,
    /// By `QueueId`. Never empty.
    queues: Vec<Arc<Objects>>,
    plan: Plan,
}

impl RawPacketDevice {
    fn attach(&mut self, flow: &Flow, queue: QueueId, shared: bool) -> Result<FlowId, DeviceError> {
        // The kernel's sockets discard their copies of a group, and one may be the only copy.
        if flow.local_address.is_multicast() && self.gaps().always {
            return Err(DeviceError::of("steering a group below its interface")(
                Errno::OPNOTSUPP,
            ));
        }
        let objects = &self.queues[queue.index(self.queues.len())?];
        let attach = || flow::attach(objects, self.plan.mac.unwrap_or_default(), flow, shared);
        self.flows.add(flow, queue, attach)
    }

    fn context(&self) -> &Context {
        self.queues[0].context()
    }
}

impl Device for RawPacketDevice {
    fn open_queue(&mut self) -> Result<Option<NewQueue>, DeviceError> {
        let opened = open_queue(self.context().open_another()?, self.plan, false);
        let (objects, queue) = match opened.map_err(OpenError::into_device_error) {
            Err(error) if error.errno == Errno::NOSPC => return Ok(None),
            opened => opened?,
        };
        self.queues.push(objects);
        Ok(Some((QueueId(self.queues.len() - 1), queue)))
    }

    fn steer(&mut self, flow: &Flow, queue: QueueId) -> Result<FlowId, DeviceError> {
        self.attach(flow, queue, flow.local_address.is_multicast())
    }

    fn steer_exclusively(&mut self, group: &Flow, queue: QueueId) -> Result<FlowId, DeviceError> {
        self.attach(group, queue, false)
    }

    fn release(&mut self, flow: FlowId) {
        self.flows.remove(flow);
    }

    fn anchors(&self) -> Vec<RawFd> {
        let contexts = self.queues.iter().map(|it| it.context());
        contexts.flat_map(Context::anchors).collect()
    }

    fn gaps(&self) -> Gaps {
        Gaps {
            always: self.context().port().is_below,
            ..self.context().gaps()
        }
    }

    fn follow_rename(&mut self, name: &str) -> Result<(), DeviceError> {
        self.context().follow_rename(name)
    }

    fn is_outgrown_by(&self, interface: &Interface) -> bool {
        interface.mtu > self.plan.mtu || self.plan.mac.is_some_and(|mac| mac != interface.mac)
    }
}

struct RawPacketQueue<Receives, Sends> {
    queues: Queues<Receives, Sends>,
    offloads: Offloads,
    always_stamps: bool,
}

impl<Receives: ReceiveRing, Sends: SendRing> RawPacketQueue<Receives, Sends> {
    fn open(
        mut queues: Queues<Receives, Sends>,
        plan: Plan,
        is_first: bool,
    ) -> Result<OpenQueue, OpenError> {
        let objects = Arc::clone(queues.objects());
        let context = objects.context();
        queues.ignore_multicast_from(plan.mac);
        if !is_first {
            queues.leave_out_port_overruns();
        }
        let queue = Self {
            always_stamps: context.verbs().clock == Clock::System
                && queues.start_receive_timestamps(),
            queues,
            offloads: Offloads {
                transmit_checksums: context.has(ibv_device_cap_flags::IBV_DEVICE_RAW_IP_CSUM)?,
                max_frame: objects.shape().max_frame,
            },
        };
        Ok((objects, Box::new(queue)))
    }
}

impl<Receives: ReceiveRing, Sends: SendRing> Queue for RawPacketQueue<Receives, Sends> {
    fn capacity(&self) -> usize {
        // softnic's ring holds twice as many as its queue.
        2 * self.queues.objects().shape().depth
    }

    fn offloads(&self) -> Offloads {
        self.offloads
    }

    fn next_frame(&mut self) -> Result<Option<Frame<'_>>, DeviceError> {
        self.queues.next_frame()
    }

    fn reserve(&mut self, length: usize) -> Result<&mut [u8], TransmitError> {
        self.queues.reserve(length)
    }

    #[inline]
    fn commit(&mut self, checksums: Checksums) {
        self.queues.commit(checksums);
    }

    fn reserve_burst(&mut self, length: usize, cut: Cut) -> Result<&mut [u8], TransmitError> {
        self.queues.reserve_burst(length, cut)
    }

    fn commit_burst(&mut self) -> Result<(), DeviceError> {
        self.queues.commit_burst()
    }

    fn longest_burst(&self) -> usize {
        self.queues.longest_burst()
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), DeviceError> {
        self.queues.flush()
    }

    fn commit_and_flush(&mut self, checksums: Checksums) -> Result<(), DeviceError> {
        self.queues.commit_and_flush(checksums)
    }

    fn start_timestamps(&mut self) -> Option<Clock> {
        self.queues.start_timestamps()
    }

    fn always_stamps(&self) -> bool {
        self.always_stamps
    }

    fn flush_timed(&mut self) -> Result<Option<NonZeroU64>, DeviceError> {
        self.queues.flush_timed()
    }

    fn arm(&mut self) -> Result<(), DeviceError> {
        self.queues.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.descriptor()
    }

    fn counters_at_once(&mut self) -> (Counters, Option<PortOverruns>) {
        self.queues.counters_at_once()
    }

    fn counters(&mut self) -> Counters {
        self.queues.counters()
    }
}
