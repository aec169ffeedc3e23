//! One context of a device, and the objects made from it.

use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rdma_sys::ibv_qp_cap;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::thread::{CapabilitySet, capabilities};
use sidewire_host::Interface;
use slab::Slab;

use super::completion::Completion;
use super::lock;
use super::queue_pair::{Parents, QueuePair, Shared};
use super::regions::Regions;
use super::wire::{Steering, Wire};
use crate::verbs::PortDrops;

pub(super) struct Nic {
    pub(super) interface: Interface,
    steering: Arc<Mutex<Steering>>,
    pub(super) domains: Slab<()>,
    pub(super) shared: Shared,
    pub(super) pairs: Slab<QueuePair>,
    /// Whether an event has said that the interface is gone.
    pub(super) removal_reported: bool,
}

impl Nic {
    pub(super) fn new(interface: Interface, steering: Arc<Mutex<Steering>>) -> Self {
        Self {
            interface,
            steering,
            domains: Slab::new(),
            shared: Shared {
                regions: Regions::default(),
                queues: Slab::new(),
            },
            pairs: Slab::new(),
            removal_reported: false,
        }
    }

    pub(super) fn free_domain(&mut self, domain: u32) -> Result<(), Errno> {
        let has_pairs = self
            .pairs
            .iter()
            .any(|(_, pair)| pair.parents.domain == domain);
        if has_pairs || self.shared.regions.any_in(domain) {
            return Err(Errno::BUSY);
        }
        self.domains.try_remove(domain as usize).ok_or(Errno::INVAL)
    }

    pub(super) fn create_pair(
        &mut self,
        parents: Parents,
        limits: ibv_qp_cap,
        signal_all: bool,
    ) -> Result<usize, Errno> {
        require_net_raw()?;
        let wire = Wire::open(&self.interface, &self.steering, limits.max_recv_wr as usize)?;
        let handle = self.pairs.vacant_key();
        Ok(self
            .pairs
            .insert(QueuePair::new(handle, parents, limits, signal_all, wire)))
    }

    pub(super) fn destroy_pair(&mut self, handle: usize) -> Result<(), Errno> {
        if lock(&self.steering).has_rules_for(self.pairs[handle].wire.number()) {
            return Err(Errno::BUSY);
        }
        self.pairs.remove(handle).reset(&mut self.shared);
        Ok(())
    }

    pub(super) fn destroy_queue(&mut self, handle: usize) -> Result<(), Errno> {
        let uses =
            |parents: Parents| parents.send_queue == handle || parents.receive_queue == handle;
        if self.pairs.iter().any(|(_, pair)| uses(pair.parents)) {
            return Err(Errno::BUSY);
        }
        // Here libibverbs would wait for ever.
        if self.shared.queues[handle].unacknowledged > 0 {
            return Err(Errno::DEADLK);
        }
        self.shared.queues.remove(handle);
        Ok(())
    }

    #[inline]
    pub(super) fn poll(&mut self, handle: usize) -> Result<Option<Completion>, Errno> {
        if self.shared.queues[handle].is_empty() {
            for (_, pair) in &mut self.pairs {
                if pair.parents.receive_queue == handle {
                    pair.work(&mut self.shared);
                }
            }
        }
        let queue = &mut self.shared.queues[handle];
        #[cfg(feature = "inject-faults")]
        if super::faults::strike(queue) {
            return Ok(None);
        }
        if queue.ruined {
            return Err(Errno::OVERFLOW);
        }
        let completion = queue.pop();
        if let Some(completion) = &completion {
            self.pairs[completion.pair].retire(&self.shared.regions, completion);
        }
        Ok(completion)
    }

    /// Makes `channel`, an epoll set, readable once: when a frame waits for the
    /// queue, or at once if the queue has fired already.
    pub(super) fn watch(&self, handle: usize, channel: BorrowedFd<'_>) -> Result<(), Errno> {
        let fired = self.shared.queues[handle].fired;
        // A packet socket is always writable, which stands in for an eventfd.
        let interest = EventFlags::ONESHOT
            | if fired {
                EventFlags::OUT
            } else {
                EventFlags::IN
            };
        let feeds = |parents: Parents| {
            parents.receive_queue == handle || (fired && parents.send_queue == handle)
        };
        for (number, pair) in self.pairs.iter().filter(|(_, pair)| feeds(pair.parents)) {
            let (socket, data) = (pair.wire.as_fd(), EventData::new_u64(number as u64));
            match epoll::modify(channel, socket, data, interest) {
                Err(Errno::NOENT) => epoll::add(channel, socket, data, interest)?,
                result => result?,
            }
        }
        Ok(())
    }

    /// Names the queue, if any, for which a pair's socket woke `channel`, and disarms it.
    pub(super) fn take_event(
        &mut self,
        pair: usize,
        flags: EventFlags,
        channel: usize,
    ) -> Option<usize> {
        let pair = self.pairs.get(pair)?;
        if flags.contains(EventFlags::ERR) {
            pair.wire.clear_error();
        }
        let Parents {
            send_queue,
            receive_queue,
            ..
        } = pair.parents;
        let queues = &mut self.shared.queues;
        let handle = [send_queue, receive_queue].into_iter().find(|&handle| {
            let queue = &queues[handle];
            queue.channel == channel && (queue.fired || (queue.armed && handle == receive_queue))
        })?;
        let queue = &mut queues[handle];
        if !std::mem::take(&mut queue.fired) {
            queue.armed = false;
        }
        queue.unacknowledged += 1;
        Some(handle)
    }

    pub(super) fn drops(&self) -> PortDrops {
        let each = self.pairs.iter().map(|(_, pair)| pair.wire.drops());
        each.fold(PortDrops::default(), |sum, drops| PortDrops {
            out_of_buffer: sum.out_of_buffer + drops.out_of_buffer,
            receive_errors: sum.receive_errors + drops.receive_errors,
            transmit_errors: sum.transmit_errors + drops.transmit_errors,
        })
    }
}

/// The kernel asks at each call, so a process that drops root gets no new flows.
pub(super) fn require_net_raw() -> Result<(), Errno> {
    match capabilities(None)?
        .effective
        .contains(CapabilitySet::NET_RAW)
    {
        true => Ok(()),
        false => Err(Errno::PERM),
    }
}
