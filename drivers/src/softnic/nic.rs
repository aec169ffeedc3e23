//! One context of a device, and the objects made from it.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};
use std::sync::{Arc, Mutex};

use rdma_sys::ibv_event_type;
use rustix::event::Timespec;
use rustix::event::epoll::{self, EventData, EventFlags};
use rustix::io::Errno;
use rustix::net::{self, RecvFlags, netdevice};
use rustix::thread::{CapabilitySet, capabilities};
use sidewire_host::Interface;
use slab::Slab;

use super::completion::{Completion, CompletionQueue};
use super::lock;
use super::queue_pair::{Options, Parents, QueuePair, Shared};
use super::regions::Regions;
use super::wire::{Steering, Wire};
use crate::verbs::{AsyncEvent, PortDrops};

pub(super) struct Nic {
    interface: Interface,
    steering: Arc<Mutex<Steering>>,
    domains: Slab<()>,
    shared: Shared,
    pairs: Slab<QueuePair>,
    /// Whether an event has said that the interface is gone.
    removal_reported: bool,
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

    #[inline]
    pub(super) fn interface(&self) -> &Interface {
        &self.interface
    }

    pub(super) fn regions(&mut self) -> &mut Regions {
        &mut self.shared.regions
    }

    #[inline]
    pub(super) fn queue(&mut self, handle: usize) -> &mut CompletionQueue {
        &mut self.shared.queues[handle]
    }

    #[inline]
    pub(super) fn pair(&mut self, handle: usize) -> (&mut QueuePair, &mut Shared) {
        (&mut self.pairs[handle], &mut self.shared)
    }

    pub(super) fn add_queue(&mut self, queue: CompletionQueue) -> usize {
        self.shared.queues.insert(queue)
    }

    pub(super) fn alloc_domain(&mut self) -> u32 {
        self.domains.insert(()) as u32
    }

    pub(super) fn free_domain(&mut self, domain: u32) -> Result<(), Errno> {
        let has_pairs = self
            .pairs
            .iter()
            .any(|(_, pair)| pair.parents().domain == domain);
        if has_pairs || self.shared.regions.any_in(domain) {
            return Err(Errno::BUSY);
        }
        self.domains.try_remove(domain as usize).ok_or(Errno::INVAL)
    }

    /// Gives its handle, and the number of its wire.
    pub(super) fn create_pair(
        &mut self,
        parents: Parents,
        options: Options,
    ) -> Result<(usize, u8), Errno> {
        require_net_raw()?;
        let wire = Wire::open(
            &self.interface,
            &self.steering,
            options.limits.max_recv_wr as usize,
        )?;
        let (handle, number) = (self.pairs.vacant_key(), wire.number());
        self.pairs
            .insert(QueuePair::new(handle, parents, options, wire));
        Ok((handle, number))
    }

    pub(super) fn destroy_pair(&mut self, handle: usize) -> Result<(), Errno> {
        if lock(&self.steering).has_rules_for(self.pairs[handle].wire().number()) {
            return Err(Errno::BUSY);
        }
        self.pairs.remove(handle).reset(&mut self.shared);
        Ok(())
    }

    pub(super) fn destroy_queue(&mut self, handle: usize) -> Result<(), Errno> {
        let uses =
            |parents: Parents| parents.send_queue == handle || parents.receive_queue == handle;
        if self.pairs.iter().any(|(_, pair)| uses(pair.parents())) {
            return Err(Errno::BUSY);
        }
        // Here libibverbs would wait for ever.
        if self.shared.queues[handle].has_unacknowledged_events() {
            return Err(Errno::DEADLK);
        }
        self.shared.queues.remove(handle);
        Ok(())
    }

    #[inline]
    pub(super) fn poll(&mut self, handle: usize) -> Result<Option<Completion>, Errno> {
        if self.shared.queues[handle].is_empty() {
            for (_, pair) in &mut self.pairs {
                if pair.parents().receive_queue == handle {
                    pair.receive(&mut self.shared);
                }
            }
        }
        let queue = &mut self.shared.queues[handle];
        #[cfg(feature = "inject-faults")]
        if super::faults::inject(queue) {
            return Ok(None);
        }
        if queue.has_overrun() {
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
        let fired = self.shared.queues[handle].has_fired();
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
        for (number, pair) in self.pairs.iter().filter(|(_, pair)| feeds(pair.parents())) {
            let (socket, data) = (pair.wire().as_fd(), EventData::new_u64(number as u64));
            match epoll::modify(channel, socket, data, interest) {
                Err(Errno::NOENT) => epoll::add(channel, socket, data, interest)?,
                result => result?,
            }
        }
        Ok(())
    }

    /// The next completion queue that has an event on `channel`, whose descriptor is `set`.
    pub(super) fn next_fired(
        &mut self,
        set: BorrowedFd<'_>,
        channel: usize,
    ) -> Result<Option<usize>, Errno> {
        let mut buffer = [MaybeUninit::<epoll::Event>::uninit()];
        let (&mut [event], _) = epoll::wait(set, &mut buffer, Some(&Timespec::default()))? else {
            return Ok(None);
        };
        let fired = self.take_event({ event.data }.u64() as usize, event.flags, channel);
        // The epoll set has disabled the socket, which other completion queues may be waiting on.
        for (handle, queue) in &self.shared.queues {
            if queue.channel() == channel
                && (queue.has_fired() || (queue.is_armed() && Some(handle) != fired))
            {
                self.watch(handle, set)?;
            }
        }
        Ok(fired)
    }

    /// The next asynchronous event. `notices` is a netlink socket that hears of changes to links.
    pub(super) fn next_event(
        &mut self,
        notices: BorrowedFd<'_>,
    ) -> Result<Option<AsyncEvent>, Errno> {
        let mut queues = self.shared.queues.iter_mut();
        if let Some(element) = queues.find_map(|(_, it)| it.report_overrun().then(|| it.address()))
        {
            let kind = ibv_event_type::IBV_EVENT_CQ_ERR as u32;
            return Ok(Some(AsyncEvent { element, kind }));
        }
        // Asking is surer than reading the notices, some of which an overflow loses.
        while let Ok(_) | Err(Errno::NOBUFS) = net::recv(notices, &mut [0], RecvFlags::DONTWAIT) {}
        if netdevice::index_to_name(notices, self.interface.index) != Err(Errno::NODEV) {
            return Ok(None);
        }
        if std::mem::replace(&mut self.removal_reported, true) {
            return Err(Errno::IO);
        }
        let kind = ibv_event_type::IBV_EVENT_DEVICE_FATAL as u32;
        Ok(Some(AsyncEvent { element: 0, kind }))
    }

    /// Names the queue, if any, for which a pair's socket woke `channel`, and disarms it.
    fn take_event(&mut self, pair: usize, flags: EventFlags, channel: usize) -> Option<usize> {
        let pair = self.pairs.get(pair)?;
        if flags.contains(EventFlags::ERR) {
            pair.wire().clear_error();
        }
        let Parents {
            send_queue,
            receive_queue,
            ..
        } = pair.parents();
        let queues = &mut self.shared.queues;
        let handle = [send_queue, receive_queue].into_iter().find(|&handle| {
            let queue = &queues[handle];
            queue.channel() == channel
                && (queue.has_fired() || (queue.is_armed() && handle == receive_queue))
        })?;
        queues[handle].take_event();
        Some(handle)
    }

    pub(super) fn drops(&self) -> PortDrops {
        let each = self.pairs.iter().map(|(_, pair)| pair.wire().drops());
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
