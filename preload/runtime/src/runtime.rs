//! All the state behind the lock, and the loop that moves frames, timers and events through it.

mod eager;
mod endpoints;
mod stop;

use std::time::Duration;

use libc::pollfd;
use rustix::io::Errno;
use sidewire_stack::{Config, Event, Instant, Readiness, Stack};
use slab::Slab;

pub(crate) use eager::{Catcher, Pace};

pub(crate) use endpoints::Endpoint;

use crate::clock::{self, NEVER};
use crate::epoll::Set;
use crate::hand_over::Sharing;
use crate::network::{Network, Received};
use crate::service::Service;
use crate::socket::{FrozenSockets, MixedSockets, Senders, Socket, Warming};
use crate::table::{Key, SocketKey};
use crate::uring::Rings;
use crate::view::Reasons;
use crate::wait::Sleepers;
use crate::{events, start};

/// Frames taken from a device before our answers to them go out.
const BURST: usize = 64;
/// Enough to empty any receive queue, yet a flood cannot hold a call for ever.
const MOST_BURSTS: usize = 128;
/// How soon output that the device had no room for is offered again.
const RETRY: Duration = Duration::from_micros(50);
/// A reply that follows a look at the device this closely goes out without another.
const STILL_FRESH: Duration = Duration::from_micros(5);

pub(crate) struct Runtime {
    /// The clock, as last read.
    pub(crate) now: Instant,
    pub(crate) stack: Stack,
    pub(crate) network: Network,
    pub(crate) sockets: Slab<Socket>,
    pub(crate) sets: Slab<Set>,
    pub(crate) rings: Rings,
    /// By token.
    pub(crate) endpoints: Slab<Endpoint>,
    pub(crate) sleepers: Sleepers,
    pub(crate) service: Service,
    pub(crate) sharing: Sharing,
    pub(crate) senders: Senders,
    pub(crate) frozen: FrozenSockets,
    pub(crate) mixed: MixedSockets,
    pub(crate) reasons: Reasons,
    /// `--strict` with `--only`
    pub(crate) is_strict: bool,
    /// Why the last `fork` could not hand every connection back.
    pub(crate) stranded_by: Option<Errno>,
    /// Counted, so that a waiter looks again only when something has happened.
    pub(crate) wake_ups: u64,
    /// Counts the times that the program's threads have driven the stack.
    pub(crate) drives: u64,
    /// The current call has moved accelerated traffic.
    pub(crate) traffic: bool,
    pub(crate) last_traffic: Instant,
    /// The spin budget, in nanoseconds.
    pub(crate) spin: u64,
    /// Lists kept for `poll` and `select`, which must not allocate each time.
    pub(crate) spare_lists: Vec<Vec<pollfd>>,
    pub(crate) warming: Warming,
    /// The connections that owe transmit timestamps.
    pub(crate) marked: Vec<SocketKey>,
    fresh_until: Instant,
    /// The last drive left nothing in the devices.
    was_empty: bool,
}

impl Runtime {
    #[cold]
    pub(crate) fn new() -> Self {
        let now = clock::now();
        Self {
            now,
            stack: Stack::new(Config::default(), now),
            network: Network::default(),
            sockets: Slab::new(),
            sets: Slab::new(),
            rings: Rings::default(),
            endpoints: Slab::new(),
            sleepers: Sleepers::default(),
            service: Service::default(),
            sharing: Sharing::default(),
            senders: Senders::default(),
            frozen: FrozenSockets::default(),
            mixed: MixedSockets::default(),
            reasons: Reasons::default(),
            is_strict: start::settings().insists_on_sockets(),
            stranded_by: None,
            wake_ups: 0,
            drives: 0,
            traffic: false,
            last_traffic: Instant::default(),
            spin: start::settings()
                .spin()
                .as_nanos()
                .try_into()
                .unwrap_or(u64::MAX),
            spare_lists: Vec::new(),
            warming: Warming::new(),
            marked: Vec::new(),
            fresh_until: Instant::default(),
            was_empty: false,
        }
    }

    /// Brings every socket up to date, on one of the program's threads.
    #[inline]
    pub(crate) fn drive(&mut self) {
        self.now = clock::now();
        self.drive_now();
    }

    /// [`Runtime::drive`], unless the call before has only just done so.
    #[inline]
    pub(crate) fn drive_before_sending(&mut self) {
        self.now = clock::now();
        if self.now > self.fresh_until {
            self.drive_now();
        }
        self.fresh_until = Instant::default();
    }

    fn drive_now(&mut self) {
        self.count_drive();
        self.note_emptied();
        self.turn();
    }

    #[inline]
    fn count_drive(&mut self) {
        self.drives += 1;
        self.service.note_drive(self.now, self.drives);
    }

    #[inline]
    fn note_emptied(&mut self) {
        (self.was_empty, self.fresh_until) = (true, self.now + STILL_FRESH);
    }

    /// Takes the frames that have come, runs the timers that are due, and answers both.
    #[inline]
    pub(crate) fn turn(&mut self) {
        self.notice_stop();
        if self.network.doorbell.is_ringing() {
            self.answer_doorbell();
        }
        self.network.note_turn();
        let now = self.now;
        let emptied = (0..MOST_BURSTS).any(|_| {
            let stack = &mut self.stack;
            let more = self.network.receive(BURST, |it| deliver(stack, now, it));
            if more {
                self.pump();
            }
            !more
        });
        self.conclude_turn(emptied);
    }

    #[inline]
    fn is_timer_due(&self) -> bool {
        self.stack
            .next_deadline()
            .is_some_and(|due| due <= self.now)
    }

    #[inline]
    fn conclude_turn(&mut self, emptied: bool) {
        if self.is_timer_due() {
            self.stack.handle_timeouts(self.now);
        }
        self.pump();
        if self.sharing.strays_until.is_some() || self.stack.has_strays() {
            self.pass_on_strays(emptied);
        }
        if self.network.has_news() {
            self.follow_network();
        }
    }

    /// Sends what the stack has to send, then wakes whom it has to wake.
    #[inline]
    pub(crate) fn pump(&mut self) {
        if self.stack.has_output() {
            self.stack.transmit(self.now, &mut self.network);
        }
        self.network.flush();
        if !self.marked.is_empty() {
            self.follow_marks();
        }
        while let Some(event) = self.stack.poll_event() {
            self.dispatch(event);
        }
    }

    fn dispatch(&mut self, event: Event) {
        match event {
            Event::Ready { token, edges } => {
                let endpoint = self.endpoints.get(token.0 as usize);
                if let Some(owner) = endpoint.and_then(|endpoint| endpoint.owner) {
                    self.guard_queue(owner);
                    if edges.contains(Readiness::HUP) {
                        self.release_if_ended(owner);
                    }
                    self.wake(Key::Socket(owner), events::of(edges));
                }
            }
            Event::Urgent(token) => self.signal_urgent_data(token),
            Event::Finished(token) => self.remove_endpoint(token),
        }
    }

    /// When the stack next needs a turn, if no frame comes.
    #[inline]
    pub(crate) fn deadline(&self) -> Instant {
        if self.stack.has_output() {
            return self.now + RETRY;
        }
        self.stack.next_deadline().unwrap_or(NEVER)
    }

    /// Leaves nothing undone that must not wait for the program's next call.
    #[inline]
    pub(crate) fn settle(&mut self) {
        if self.network.has_news() {
            self.follow_network();
        }
        let deadline = self.deadline().min(self.sharing.next_review);
        self.service.cover(deadline);
    }
}

#[inline(always)]
fn deliver(stack: &mut Stack, now: Instant, received: Received<'_>) {
    if let Some(stamp) = received.stamp {
        stack.stamp_arrivals(stamp);
    }
    stack.handle_packet(now, received.packet, received.arrival);
}
