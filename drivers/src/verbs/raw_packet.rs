//! The driver for raw-packet queue pairs. Each queue has a verbs context of its own.

use std::num::NonZeroU64;
use std::os::fd::{BorrowedFd, RawFd};
use std::sync::Arc;

use rdma_sys::{ibv_device_cap_flags, ibv_flow};
use rustix::io::Errno;
use sidewire_host::Interface;

use super::context::Context;
use super::discovery::Port;
use super::entry_points::Owned;
use super::queue_pair::Transport;
use super::queues::{Objects, Queues};
use super::{EntryPoints, flow};
use crate::driver::Parts;
use crate::headers::ETHERNET_HEADER;
use crate::steered::Steered;
use crate::{
    Checksums, Clock, Counters, Cut, Device, DeviceError, Flow, FlowId, Frame, Gaps, NewQueue,
    Offloads, OpenError, PortOverruns, Queue, QueueId, TransmitError,
};

/// The flow rules name `mac`. Without one they name the address zero, which softnic takes for
/// whatever address the interface has at the time.
pub(crate) fn open(
    verbs: &EntryPoints,
    port: Port,
    interface: &Interface,
    mac: Option<[u8; 6]>,
) -> Result<Parts, OpenError> {
    let queue = RawPacketQueue::open(Context::open(verbs, port)?, mac, interface.mtu)?;
    let device = RawPacketDevice {
        flows: Steered::new(),
        queues: vec![Arc::clone(queue.queues.objects())],
        mac,
        mtu: interface.mtu,
    };
    Ok((Box::new(device), Box::new(queue)))
}

struct RawPacketDevice {
    /// First, since a queue pair cannot be destroyed while it has rules.
    flows: Steered<Owned<ibv_flow>>,
    /// By `QueueId`. Never empty.
    queues: Vec<Arc<Objects>>,
    mac: Option<[u8; 6]>,
    mtu: u32,
}

impl RawPacketDevice {
    fn attach(&mut self, flow: &Flow, queue: QueueId, shared: bool) -> Result<FlowId, DeviceError> {
        let objects = &self.queues[queue.index(self.queues.len())?];
        let attach = || flow::attach(objects, self.mac.unwrap_or_default(), flow, shared);
        self.flows.add(flow, queue, attach)
    }

    fn context(&self) -> &Context {
        self.queues[0].context()
    }
}

impl Device for RawPacketDevice {
    fn open_queue(&mut self) -> Result<Option<NewQueue>, DeviceError> {
        let opened = RawPacketQueue::open(self.context().open_another()?, self.mac, self.mtu);
        let mut queue = match opened.map_err(OpenError::into_device_error) {
            Err(error) if error.errno == Errno::NOSPC => return Ok(None),
            opened => opened?,
        };
        queue.queues.leave_out_port_overruns();
        let id = QueueId(self.queues.len());
        self.queues.push(Arc::clone(queue.queues.objects()));
        Ok(Some((id, Box::new(queue))))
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
        self.context().gaps()
    }

    fn follow_rename(&mut self, name: &str) -> Result<(), DeviceError> {
        self.context().follow_rename(name)
    }

    fn is_outgrown_by(&self, interface: &Interface) -> bool {
        interface.mtu > self.mtu || self.mac.is_some_and(|mac| mac != interface.mac)
    }
}

struct RawPacketQueue {
    queues: Queues,
    offloads: Offloads,
    always_stamps: bool,
}

impl RawPacketQueue {
    fn open(context: Context, mac: Option<[u8; 6]>, mtu: u32) -> Result<Self, OpenError> {
        let (name, clock) = (context.port().device.clone(), context.verbs().clock);
        let offloads = Offloads {
            transmit_checksums: context.has(ibv_device_cap_flags::IBV_DEVICE_RAW_IP_CSUM)?,
            max_frame: ETHERNET_HEADER + mtu as usize,
        };
        let unsupported = DeviceError::of("ibv_create_qp")(Errno::OPNOTSUPP);
        let mut queues =
            Queues::open(context, Transport::RawPacket, offloads.max_frame).map_err(|error| {
                match error == unsupported.into() {
                    true => OpenError::NoRawPacket { device: name },
                    false => error,
                }
            })?;
        queues.ignore_multicast_from(mac);
        Ok(Self {
            always_stamps: clock == Clock::System && queues.start_receive_timestamps(),
            queues,
            offloads,
        })
    }
}

impl Queue for RawPacketQueue {
    fn offloads(&self) -> Offloads {
        self.offloads
    }

    fn receive(
        &mut self,
        limit: usize,
        deliver: &mut dyn FnMut(Frame<'_>),
    ) -> Result<usize, DeviceError> {
        self.queues.receive(limit, deliver)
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
