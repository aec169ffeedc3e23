//! The loop that moves frames and timers through a stack.

mod eager;
mod merging;
mod moving;
mod parking;

use std::mem;
use std::time::Duration;

use sidewire_stack::{Instant, Readiness, Stack, Token};
use slotmap::DefaultKey;

pub use eager::{Catcher, Pace};
pub use moving::align;

use crate::clock::{self, NEVER};
use crate::keyed::Keyed;
use crate::keys::{SocketKey, key_of};
use crate::links::{Links, Received};
use crate::service::{self, ATTENTIVE_TICK, Activity};
use crate::sleepers::Sleepers;

/// Frames taken from a queue before our answers to them go out.
const BURST: usize = 64;
/// How soon output that the device had no room for is offered again.
const RETRY: Duration = Duration::from_micros(50);
/// A reply that follows a look at the queues this closely goes out without another.
const STILL_FRESH: Duration = Duration::from_micros(5);
/// A parked service thread is woken by every frame, so this many drives send it back to ticking.
const DRIVES_TO_UNPARK: u64 = 32;

/// Its parts are public, so that a caller can borrow several at once. Each guards its own state.
pub struct Engine {
    /// The clock, as last read.
    pub now: Instant,
    pub stack: Stack,
    pub links: Links,
    pub sleepers: Sleepers,
    activity: &'static Activity,
    merging: merging::Merging,
    is_lent: bool,
    parking: Option<Box<parking::Parking>>,
    /// By token: the socket that gets its events.
    owners: Keyed<DefaultKey, SocketKey>,
    /// Counts the *drives*: the turns that the program's threads have made.
    drives: u64,
    /// `u64::MAX` unless the service thread is parked on the queues.
    unpark_at_drive: u64,
    /// The current call has moved accelerated traffic.
    traffic: bool,
    last_traffic: Instant,
    fresh_until: Instant,
    /// The last drive left nothing in the queues.
    was_empty: bool,
    /// When the last turn began that emptied the queues.
    emptied_at: Instant,
}

/// What has happened to one of the program's sockets.
pub enum Event {
    Ready(SocketKey, Readiness),
    /// The peer has announced urgent data.
    Urgent(SocketKey),
}

impl Engine {
    pub fn new(stack: Stack, links: Links, activity: &'static Activity) -> Self {
        Self {
            now: clock::now(),
            stack,
            links,
            sleepers: Sleepers::default(),
            activity,
            merging: merging::Merging::default(),
            is_lent: false,
            parking: None,
            owners: Keyed::default(),
            drives: 0,
            unpark_at_drive: u64::MAX,
            traffic: false,
            last_traffic: Instant::default(),
            fresh_until: Instant::default(),
            was_empty: false,
            emptied_at: Instant::default(),
        }
    }

    pub fn activity(&self) -> &'static Activity {
        self.activity
    }

    /// Reads the clock and makes a turn, on one of the program's threads.
    #[inline]
    pub fn drive(&mut self) {
        self.now = clock::now();
        self.drive_now();
    }

    /// [`Engine::drive`], unless the call before has only just done so. Says whether it did.
    #[inline]
    pub fn drive_before_sending(&mut self) -> bool {
        self.now = clock::now();
        let is_due = !self.is_fresh();
        if is_due {
            self.drive_now();
        }
        self.fresh_until = Instant::default();
        is_due
    }

    /// For a send that has called [`Engine::drive_before_sending`], and now goes another way.
    #[inline]
    pub fn spare_next_send_a_drive(&mut self) {
        self.fresh_until = self.now + STILL_FRESH;
    }

    /// Whether the queues had only just been found empty when the clock was last read.
    #[inline(always)]
    pub fn is_fresh(&self) -> bool {
        self.now <= self.fresh_until
    }

    fn drive_now(&mut self) {
        self.count_drive();
        self.note_emptied();
        self.turn();
    }

    #[inline]
    fn count_drive(&mut self) {
        self.drives += 1;
        self.activity.note_drive(self.now);
        if self.drives >= self.unpark_at_drive {
            self.unpark_at_drive = u64::MAX;
            service::nudge();
        }
    }

    pub fn drives(&self) -> u64 {
        self.drives
    }

    #[inline]
    fn note_emptied(&mut self) {
        (self.was_empty, self.fresh_until) = (true, self.now + STILL_FRESH);
    }

    /// A *turn* takes the frames that have come, runs the timers that are due, and answers both. A
    /// process that has been stopped may have missed the host's first firewall rules, so then this
    /// only sets [`crate::News::is_overdue`].
    #[inline]
    pub fn turn(&mut self) {
        if self.activity.is_service_overdue(self.now) {
            self.was_empty = false;
            return self.links.news().is_overdue = true;
        }
        if self.is_doorbell_ringing() {
            self.answer_doorbell();
        }
        self.take_frames();
    }

    #[inline]
    fn take_frames(&mut self) {
        if self.parking.is_some() && self.take_frames_if_lent() {
            return;
        }
        self.links.note_turn();
        let now = self.now;
        for _ in 0..self.most_bursts() {
            let (stack, doorbell) = (&mut self.stack, self.merging.doorbell());
            if !(self.links).receive(BURST, doorbell, |it| deliver(stack, now, it)) {
                self.emptied_at = now;
                break;
            }
            self.transmit();
        }
        self.conclude_turn();
    }

    /// Enough to empty any receive queue, yet a flood cannot hold a call for ever.
    #[inline]
    fn most_bursts(&self) -> usize {
        self.links.capacity().max(8192) / BURST
    }

    /// Whether every frame that came before `time` has been taken.
    pub fn was_emptied_after(&self, time: Instant) -> bool {
        self.emptied_at > time
    }

    /// Takes the waiting frames, up to more than any queue holds, and gives the stack those that
    /// `is_wanted` chooses.
    #[cold]
    pub fn sift_frames(&mut self, mut is_wanted: impl FnMut(&Received<'_>) -> bool) {
        self.sift_parked(&mut is_wanted);
        self.sift_queued(|_, received| is_wanted(received));
    }

    fn sift_queued(&mut self, mut is_wanted: impl FnMut(&mut Stack, &Received<'_>) -> bool) {
        let bursts = 8 * self.most_bursts();
        let (stack, doorbell, now) = (&mut self.stack, self.merging.doorbell(), self.now);
        (0..bursts).all(|_| {
            self.links.receive(BURST, doorbell, |received| {
                if is_wanted(stack, &received) {
                    deliver(stack, now, received);
                }
            })
        });
    }

    #[inline]
    fn is_timer_due(&self) -> bool {
        (self.stack.next_deadline()).is_some_and(|due| due <= self.now)
    }

    #[inline(always)]
    fn conclude_turn(&mut self) {
        if self.is_timer_due() {
            self.stack.handle_timeouts(self.now);
        }
        self.transmit();
    }

    /// Sends what the stack has to send.
    #[inline(always)]
    pub fn transmit(&mut self) {
        if self.stack.has_output() {
            self.stack.transmit(self.now, &mut self.links);
        }
        self.links.flush();
    }

    /// Has the events of the stack's socket reported for `owner`, or for nobody.
    pub fn set_owner(&mut self, token: Token, owner: Option<SocketKey>) {
        match owner {
            Some(owner) => self.owners.insert(key_of(token), owner),
            None => _ = self.owners.remove(key_of(token)),
        }
    }

    /// The end of a stack's socket is not given here, but added to the [`crate::News`].
    #[inline]
    pub fn next_event(&mut self) -> Option<Event> {
        loop {
            let owner = |token| self.owners.get(key_of(token)).copied();
            let event = match self.stack.poll_event()? {
                sidewire_stack::Event::Ready { token, edges } => {
                    owner(token).map(|key| Event::Ready(key, edges))
                }
                sidewire_stack::Event::Urgent(token) => owner(token).map(Event::Urgent),
                sidewire_stack::Event::Finished(token) => {
                    self.links.news().finished.push(token);
                    None
                }
            };
            if event.is_some() {
                return event;
            }
        }
    }

    /// Whether there are events, news or stray packets. During a loan, strays are left to the lender.
    #[inline]
    pub fn needs_attention(&self) -> bool {
        self.links.has_news() || self.stack.has_events() || self.stack.has_strays() && !self.is_lent
    }

    /// When the stack next needs a turn, if no frame comes.
    #[inline]
    pub fn deadline(&self) -> Instant {
        if self.stack.has_output() {
            return self.now + RETRY;
        }
        self.stack.next_deadline().unwrap_or(NEVER)
    }

    /// Has the service thread make a turn by the deadline. Call it before releasing the lock.
    #[inline]
    pub fn publish_deadline(&self) {
        let deadline = self.deadline();
        self.activity.set_deadline(deadline);
        service::wake_for(deadline);
    }

    /// Sees to it that frames are taken for a sleeper that does not watch the queues.
    pub fn rely_on_service(&self) {
        if self.unpark_at_drive == u64::MAX {
            service::wake_by(self.now + ATTENTIVE_TICK);
        }
    }

    /// Says whether the service thread is about to sleep on the queues.
    pub fn set_parked(&mut self, is_parked: bool) {
        self.unpark_at_drive = match is_parked {
            true => self.drives + DRIVES_TO_UNPARK,
            false => u64::MAX,
        };
    }

    /// Returns once no thread is using the numbers of the engine's descriptors. It sleeps rather
    /// than yields, since those threads may have a lower priority.
    pub fn recall_sleepers(&mut self) {
        service::count_recall();
        self.sleepers.wake(u64::MAX);
        service::nudge();
        while self.activity.is_polled() {
            let _ = sidewire_sys::kernel::poll(&mut [], Some(RETRY));
        }
    }

    /// The current call has moved accelerated traffic, if `did`.
    #[inline(always)]
    pub fn note_traffic(&mut self, did: bool) {
        self.traffic |= did;
    }

    /// The present time, if there has been traffic since this was last called.
    #[inline]
    pub fn take_traffic(&mut self) -> Option<Instant> {
        mem::take(&mut self.traffic).then(|| {
            self.last_traffic = self.now;
            self.now
        })
    }

    #[inline]
    pub fn last_traffic(&self) -> Instant {
        self.last_traffic
    }
}

#[inline(always)]
fn deliver(stack: &mut Stack, now: Instant, received: Received<'_>) {
    if let Some(stamp) = received.stamp {
        stack.stamp_arrivals(stamp);
    }
    stack.handle_packet(now, received.packet, received.arrival);
}
