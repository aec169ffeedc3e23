//! The driver for a raw-packet queue pair.

use std::num::NonZeroU64;
use std::os::fd::BorrowedFd;

use rdma_sys::{ibv_device_cap_flags, ibv_flow};
use rustix::io::Errno;
use sidewire_host::Interface;

use super::device::Device;
use super::discovery::Port;
use super::entry_points::Owned;
use super::queue_pair::Transport;
use super::queues::Queues;
use super::{EntryPoints, burst, flow};
use crate::Gaps;
use crate::headers::ETHERNET_HEADER;
use crate::steered::Steered;
use crate::{
    Checksums, Clock, Counters, Cut, DeviceError, Driver, Flow, FlowId, Frame, Offloads, OpenError,
    TransmitError,
};

pub(crate) struct RawPacketDriver {
    /// First, since a queue pair cannot be destroyed while it has rules.
    flows: Steered<Owned<ibv_flow>>,
    queues: Queues,
    mac: [u8; 6],
    offloads: Offloads,
    always_stamps: bool,
}

impl RawPacketDriver {
    pub(crate) fn open(
        verbs: &EntryPoints,
        port: Port,
        interface: &Interface,
    ) -> Result<Self, OpenError> {
        let name = port.device.clone();
        let device = Device::open(verbs, port)?;
        let offloads = Offloads {
            transmit_checksums: device.has(ibv_device_cap_flags::IBV_DEVICE_RAW_IP_CSUM)?,
            max_frame: ETHERNET_HEADER + interface.mtu as usize,
        };
        let unsupported = DeviceError::of("ibv_create_qp")(Errno::OPNOTSUPP);
        let mut queues =
            Queues::open(device, Transport::RawPacket, offloads.max_frame).map_err(|error| {
                match error == unsupported.into() {
                    true => OpenError::NoRawPacket { device: name },
                    false => error,
                }
            })?;
        let always_stamps =
            verbs.clock == Clock::System && queues.receiver.completions.start_timestamps();
        Ok(Self {
            always_stamps,
            flows: Steered::new(),
            queues,
            mac: interface.mac,
            offloads,
        })
    }
}

impl Driver for RawPacketDriver {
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
        let bursts = self.queues.sender.bursts.as_ref();
        bursts.map_or(0, |_| burst::LONGEST)
    }

    #[inline(always)]
    fn flush(&mut self) -> Result<(), DeviceError> {
        self.queues.flush()
    }

    fn start_timestamps(&mut self) -> Option<Clock> {
        let queues = &mut self.queues;
        queues.sender.completions.start_timestamps();
        let started = queues.receiver.completions.start_timestamps();
        started.then_some(queues.device.verbs.clock)
    }

    fn always_stamps(&self) -> bool {
        self.always_stamps
    }

    fn flush_timed(&mut self) -> Result<Option<NonZeroU64>, DeviceError> {
        self.queues
            .guarded(|queues| queues.sender.flush_timed(&queues.pair))
    }

    fn steer(&mut self, flow: &Flow) -> Result<FlowId, DeviceError> {
        let shared = flow.local_address.is_multicast();
        let attach = || flow::attach(&self.queues, self.mac, flow, shared);
        self.flows.add(flow, attach)
    }

    fn steer_exclusively(&mut self, group: &Flow) -> Result<FlowId, DeviceError> {
        let attach = || flow::attach(&self.queues, self.mac, group, false);
        self.flows.add(group, attach)
    }

    fn release(&mut self, flow: FlowId) {
        self.flows.remove(flow);
    }

    fn gaps(&self) -> Gaps {
        self.queues.device.gaps()
    }

    fn follow_rename(&mut self, name: &str) -> Result<(), DeviceError> {
        self.queues.device.follow_rename(name)
    }

    fn arm(&mut self) -> Result<(), DeviceError> {
        self.queues.arm()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.queues.descriptor()
    }

    fn counters_at_once(&mut self) -> (Counters, Option<crate::PortOverruns>) {
        self.queues.counters_at_once()
    }

    fn counters(&mut self) -> Counters {
        self.queues.counters()
    }
}
