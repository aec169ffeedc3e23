//! A *link*: an interface with its open device.

use std::collections::BTreeMap;
use std::mem;

use sidewire_control::{Reason, log, settings};
use sidewire_drivers::{
    Device, DeviceError, DriverKind, Flow, FlowId, FragmentMarker, OpenError, Opened, Protocol,
    Queue, QueueId,
};
use sidewire_engine::clock;
use sidewire_host::Interface;
use sidewire_stack::Instant;

use super::unsteerable::Watches;

pub(super) struct Link {
    /// As it was when last seen.
    interface: Interface,
    device: Box<dyn Device>,
    kind: DriverKind,
    /// The longest frame that its queues carry.
    max_frame: usize,
    /// The queues of the engines after the first, by the number of their engine.
    queues: BTreeMap<usize, QueueId>,
    /// The first engine's queue, before it is given to that engine and after it is taken back.
    spare_queue: Option<Box<dyn Queue>>,
    /// Made for the first group that we share with the kernel. `Some(None)` if that failed.
    fragment_marker: Option<Option<FragmentMarker>>,
    watches: Option<Watches>,
    /// When it last took a UDP flow from the kernel.
    steered_at: Instant,
}

impl Link {
    pub(super) fn open(kind: DriverKind, interface: &Interface) -> Result<Self, OpenError> {
        let Opened {
            device,
            queue,
            kind,
            passed_over,
        } = sidewire_drivers::open_tuned(kind, interface, settings::current().tuning())?;
        for (better, why) in passed_over {
            let line = format!("{} does not use the {better} driver: {why}", interface.name);
            match why {
                // `sidewire doctor` opens no queue, and so may have promised that driver.
                OpenError::LockedMemory { .. } if better == DriverKind::Verbs => log::say(line),
                _ => tracing::info!("{line}"),
            }
        }
        tracing::info!("{} uses the {kind} driver", interface.name);
        let unwatched = |errno: &_| {
            log::say(format_args!(
                "a connection will stall if its segments reach {} in IP fragments: a packet socket cannot be opened ({errno})",
                interface.name
            ));
        };
        Ok(Self {
            watches: Watches::open(interface.index).inspect_err(unwatched).ok(),
            interface: interface.clone(),
            device,
            kind,
            max_frame: queue.offloads().max_frame,
            queues: BTreeMap::new(),
            spare_queue: Some(queue),
            fragment_marker: None,
            steered_at: Instant::default(),
        })
    }

    /// Takes in a change that the device can live through.
    pub(super) fn follow(&mut self, interface: Interface) {
        let name = &interface.name;
        if *name != self.interface.name {
            if let Err(error) = self.device.follow_rename(name) {
                log::say(format_args!(
                    "the kernel may reset connections on {name}: {error}"
                ));
            }
            if let Some(Some(marker)) = &mut self.fragment_marker
                && let Err(errno) = marker.follow_rename(name)
            {
                tracing::warn!("fragmented multicast may be lost on {name}: nftables says {errno}");
            }
        }
        self.interface = interface;
    }

    pub(super) fn interface(&self) -> &Interface {
        &self.interface
    }

    pub(super) fn kind(&self) -> DriverKind {
        self.kind
    }

    pub(super) fn max_frame(&self) -> usize {
        self.max_frame
    }

    pub(super) fn device(&self) -> &dyn Device {
        &*self.device
    }

    pub(super) fn watches(&self) -> Option<&Watches> {
        self.watches.as_ref()
    }

    /// Keeps the first engine's queue, or none, and gives the one that it had.
    pub(super) fn replace_spare_queue(
        &mut self,
        queue: Option<Box<dyn Queue>>,
    ) -> Option<Box<dyn Queue>> {
        mem::replace(&mut self.spare_queue, queue)
    }

    pub(super) fn has_queue(&self, engine_number: usize) -> bool {
        self.queues.contains_key(&engine_number)
    }

    pub(super) fn open_queue(&mut self, engine_number: usize) -> Result<Box<dyn Queue>, Reason> {
        let opened = self.device.open_queue().map_err(|it| match it.call {
            "ibv_reg_mr" => Reason::NoLockedMemory,
            call => Reason::System(call, it.errno),
        })?;
        let (id, queue) = opened.ok_or(Reason::OneQueue(self.kind.name()))?;
        self.queues.insert(engine_number, id);
        Ok(queue)
    }

    pub(super) fn forget_queue(&mut self, engine_number: usize) {
        self.queues.remove(&engine_number);
    }

    pub(super) fn steer(
        &mut self,
        flow: &Flow,
        engine_number: usize,
    ) -> Result<FlowId, DeviceError> {
        // A link that is new has only the first queue.
        let queue = self
            .queues
            .get(&engine_number)
            .map_or(QueueId::FIRST, |&it| it);
        let rule =
            match flow.local_address.is_multicast() && settings::current().exclusive_multicast() {
                true => self.device.steer_exclusively(flow, queue),
                false => self.device.steer(flow, queue),
            };
        if flow.protocol == Protocol::Udp {
            self.steered_at = clock::now();
        }
        rule
    }

    /// When the kernel has got the datagrams that came before `time`, and before the latest rule.
    pub(super) fn kernel_catches_up(&self, time: Instant) -> Instant {
        self.steered_at.max(time) + self.device.gaps().lag
    }

    pub(super) fn release(&mut self, rule: FlowId) {
        self.device.release(rule);
    }

    pub(super) fn mark_fragments(&mut self) {
        (self.fragment_marker).get_or_insert_with(|| mark_fragments(&self.interface.name));
    }
}

fn mark_fragments(interface: &str) -> Option<FragmentMarker> {
    let explain = |errno: &_| {
        tracing::warn!(
            "fragmented multicast that fits the MTU of {interface} will be lost: nftables says \
             {errno}; grant CAP_NET_ADMIN, or use --exclusive-multicast"
        );
    };
    FragmentMarker::new(interface).inspect_err(explain).ok()
}
