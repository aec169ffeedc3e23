//! One end of a connection that has shared memory. Each direction is carried by the kernel, then by
//! the ring, and then by the kernel again.
//!
//! Each method that takes `fd` is given the kernel's socket. In the child of a `vfork` that number may
//! name another file, so no direction changes its carrier there.

mod leaving;
mod starting;
mod transfer;

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{POLLRDHUP, c_int};
use rustix::io::Errno;
use sidewire_engine::{clock, service};
use sidewire_ring::{Broken, End, Memory, Word};
use sidewire_stack::Instant;
use sidewire_sys::kernel;

pub(crate) use leaving::Remains;

use super::channel::{Channel, Left};
use super::kernel_stream::{self, Incoming};
use super::mapping::{Mapping, Sentry};
use super::meeting::{Ends, Meeting};
use super::probes::{self, Probes};
use crate::{events, identity};

/// How often a call spends a system call on whether the peer has died. It takes longer than this to
/// kill a process and learn of its end.
const LOOK_INTERVAL: Duration = Duration::from_micros(50);
/// The kernel's buffers hold more than the ring, so a ring that stays full this long is left.
const LONGEST_STALL: Duration = Duration::from_millis(80);
/// How often the service thread looks at a ring that has been full.
const STALL_TICK: Duration = Duration::from_millis(20);

/// How long a reset that we report may take to reach the kernel's socket.
const ECHO_TIME: Duration = Duration::from_millis(2);
/// What Linux first offers a peer.
const FIRST_WINDOW: usize = 64 << 10;

const HUNG_UP: u32 = (libc::EPOLLRDHUP | libc::EPOLLHUP) as u32;

#[derive(Clone, Copy, PartialEq, Eq)]
enum Input {
    /// A call may be reading in the kernel, so the peer must not start.
    Uninvited,
    /// The kernel has the next bytes, and the peer may start.
    Invited,
    Ring,
    /// The kernel has all the rest.
    Over,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Output {
    NotStarted,
    Ring,
    /// The kernel has yet to take our bytes from this position on, and gets no others before them.
    Resending(u64),
    Over,
}

pub(crate) struct Ring {
    end: End<Mapping>,
    input: Input,
    output: Output,
    /// Why we have left, once we have.
    cause: Option<&'static str>,
    /// No more may be outstanding than the kernel would take back at once.
    limit: usize,
    /// Some writer has found too little room, and has not been told of more.
    is_full: bool,
    /// A direction has changed its carrier, and nobody has been told.
    has_changed: bool,
    /// How many bytes had arrived at the last edge.
    announced: u64,
    next_look: Instant,
    channel: Channel,
    ends: Ends,
    is_tagged: bool,
    is_accepted: bool,
    probes: Option<Probes>,
    began: Instant,
    /// Whether no call may be reading, and writing, in the kernel.
    is_clear: [bool; 2],
    /// How many duplicates have been taken from the kernel.
    discarded: u64,
    /// What the next call reports in the kernel's place, once there is nothing to read.
    error: Option<Errno>,
    /// While it is full: how much the peer had consumed, and since when.
    stall: Option<(u64, Instant)>,
    /// How much had been written at the last call of [`Ring::tend`].
    written_before: u64,
}

impl Ring {
    pub(crate) fn new(meeting: Meeting, fd: RawFd, is_accepted: bool) -> Result<Self, Errno> {
        let ends = *meeting.ends();
        let (mut channel, mapping, is_tagged) = meeting.finish(fd)?;
        channel.refuse_descriptors();
        Ok(Self {
            end: End::new(mapping),
            input: Input::Uninvited,
            output: Output::NotStarted,
            cause: None,
            limit: 0,
            is_full: false,
            has_changed: false,
            announced: 0,
            next_look: Instant::default(),
            channel,
            ends,
            is_tagged,
            is_accepted,
            probes: Some(Probes::start(fd)),
            began: clock::now(),
            is_clear: [false; 2],
            discarded: 0,
            error: None,
            stall: None,
            written_before: 0,
        })
    }

    pub(crate) fn ends(&self) -> &Ends {
        &self.ends
    }

    /// It becomes readable when the peer wakes us, and hangs up when the peer leaves or dies.
    pub(crate) fn channel(&self) -> RawFd {
        self.channel.fd()
    }

    pub(crate) fn cause(&self) -> Option<&'static str> {
        self.cause
    }

    /// Whether the ring carries both directions, so that the kernel's socket need not be watched.
    #[inline]
    pub(crate) fn is_steady(&self) -> bool {
        self.input == Input::Ring && self.output == Output::Ring
    }

    /// Whether the kernel's socket has all of the connection again.
    pub(crate) fn is_over(&self) -> bool {
        self.input == Input::Over && self.output == Output::Over && self.error.is_none()
    }

    #[inline]
    pub(crate) fn has_changed(&self) -> bool {
        self.has_changed
    }

    pub(crate) fn take_change(&mut self) -> bool {
        std::mem::take(&mut self.has_changed)
    }

    /// Brings [`Ring::totals`] and [`Ring::queues`] up to date.
    pub(crate) fn count(&mut self, fd: RawFd) {
        self.look(fd);
        if self.cause.is_none() {
            let outcome = self.end.unread().and_then(|_| self.end.outstanding());
            self.check(fd, outcome);
        }
    }

    /// The bytes that the ring has carried in, and out.
    pub(crate) fn totals(&self) -> [u64; 2] {
        [self.end.arrived(), self.end.written()]
    }

    /// The bytes that were in the ring at the last look, coming in and going out.
    pub(crate) fn queues(&self) -> [u64; 2] {
        let unread = self.end.arrived() - self.end.consumed();
        [unread, self.end.most_outstanding() as u64]
    }

    /// Publishes our processor, and says whether the peer last ran on the same.
    #[inline]
    pub(crate) fn shares_processor(&mut self) -> bool {
        // SAFETY: it has no precondition.
        let number = unsafe { libc::sched_getcpu() };
        number >= 0 && self.end.shares_processor(number as u32)
    }

    /// Follows what the peer has published.
    #[inline]
    pub(crate) fn advance(&mut self, fd: RawFd) {
        if !self.is_steady() || self.end.has_peer_left() {
            self.switch(fd);
        }
    }

    #[cold]
    fn switch(&mut self, fd: RawFd) {
        if !identity::is_owner() {
            return;
        }
        let before = (self.input, self.output == Output::Over, self.is_steady());
        if self.end.has_peer_left() {
            self.leave(fd, "its peer has");
        }
        let outcome = self.start(fd).and_then(|()| self.finish(fd));
        self.check(fd, outcome);
        self.has_changed |= before != (self.input, self.output == Output::Over, self.is_steady());
    }

    /// A peer that has published nonsense loses its connection.
    #[inline]
    fn check<T: Default>(&mut self, fd: RawFd, outcome: Result<T, Broken>) -> T {
        outcome.unwrap_or_else(|Broken| (self.abort(fd), T::default()).1)
    }

    /// Asks the kernel whether the peer has died, or the connection ended. The last `excused` bytes
    /// may have been written after that.
    fn look_excusing(&mut self, fd: RawFd, excused: usize) {
        self.next_look = clock::now() + LOOK_INTERVAL;
        let mut entries = [fd, self.channel()].map(|it| kernel::poll_entry(it, POLLRDHUP));
        if self.cause.is_none() && kernel::poll(&mut entries, Some(Duration::ZERO)).unwrap_or(0) > 0
        {
            self.outlive_peer(fd, excused);
        }
        self.advance(fd);
    }

    pub(crate) fn look(&mut self, fd: RawFd) {
        self.look_excusing(fd, 0);
    }

    /// For when the channel is readable. Whoever has seen that would have seen it hang up.
    pub(crate) fn hear(&mut self, fd: RawFd, now: Instant) {
        self.next_look = now + LOOK_INTERVAL;
        if identity::is_owner() && self.channel.drain() == Left::Descriptors {
            self.abort(fd);
        }
        self.advance(fd);
    }

    /// How many may be outstanding while it is writable. Linux's share is the same.
    #[inline]
    fn low_mark(&self) -> usize {
        self.limit - self.limit / 3
    }

    /// If it is not, the peer will wake us when it is.
    #[inline]
    fn has_room(&mut self, fd: RawFd) -> bool {
        self.end.most_outstanding() <= self.low_mark() || self.has_room_now(fd)
    }

    fn has_room_now(&mut self, fd: RawFd) -> bool {
        let outcome = self.end.outstanding();
        self.check(fd, outcome) <= self.low_mark() || self.note_full(fd)
    }

    /// Says whether there is room after all.
    fn note_full(&mut self, fd: RawFd) -> bool {
        if !std::mem::replace(&mut self.is_full, true) {
            service::wake_by(clock::now() + 2 * STALL_TICK);
        }
        let outcome = self.end.await_room(self.low_mark());
        self.check(fd, outcome) <= self.low_mark()
    }

    /// How much a write would take now, if that can be told.
    pub(crate) fn room(&self) -> Option<usize> {
        let room = self.limit.saturating_sub(self.end.most_outstanding());
        (self.output == Output::Ring && room >= self.limit / 3).then_some(room)
    }

    /// The bytes that count as not yet sent. Until it is full, all count as being in the peer's buffer.
    pub(crate) fn unsent(&mut self, fd: RawFd) -> usize {
        self.advance(fd);
        let is_full = self.output == Output::Ring && !self.has_room(fd);
        match self.output {
            Output::Ring if is_full => self.end.most_outstanding().saturating_sub(self.limit / 3),
            Output::Resending(position) => (self.end.written() - position) as usize,
            _ => 0,
        }
    }

    /// The bytes that can be read now.
    pub(crate) fn unread(&mut self, fd: RawFd) -> usize {
        self.advance(fd);
        let (kernels, has_more) = match self.input {
            Input::Ring => (0, true),
            _ => self.unread_in_kernel(fd),
        };
        let outcome = has_more.then(|| self.end.unread()).transpose();
        kernels + self.check(fd, outcome).unwrap_or(0)
    }

    /// Also says whether the ring's bytes follow them at once.
    fn unread_in_kernel(&self, fd: RawFd) -> (usize, bool) {
        let incoming = Incoming::of(fd);
        let start = self
            .end
            .peers_start()
            .filter(|_| self.input == Input::Invited);
        let is_next = start.is_some_and(|it| incoming.received >= it) && !self.end.has_peer_left();
        (incoming.unread, is_next)
    }

    /// Its poll events.
    #[inline]
    pub(crate) fn readiness(&mut self, fd: RawFd, low_water: usize) -> u32 {
        let has_enough = self.unread(fd) >= low_water.max(1);
        let has_room = self.output == Output::Ring && self.has_room(fd);
        let with = |is_so, events| if is_so { events } else { 0 };
        let ours = with(has_enough, events::READABLE) | with(has_room, events::WRITABLE);
        if self.is_steady() {
            return ours;
        }
        let kernels = kernel::readiness(fd, !0) as u16 as u32;
        let has_ended = kernels & HUNG_UP != 0;
        let hidden = with(self.input == Input::Ring && !has_ended, events::READABLE)
            | with(
                !matches!(self.output, Output::NotStarted | Output::Over),
                events::WRITABLE,
            );
        let failed = events::READABLE | events::WRITABLE | events::ERROR | HUNG_UP;
        ours | kernels & !hidden | with(self.error.is_some(), failed)
    }

    /// Those of `events` that the kernel's socket has to be watched for. `None` if it need not be.
    pub(crate) fn kernel_events(&self, events: i16) -> Option<i16> {
        let (writable, is_resending) = (
            events::WRITABLE as i16,
            matches!(self.output, Output::Resending(_)),
        );
        let events = if self.output == Output::Ring {
            events & !writable
        } else {
            events
        };
        (!self.is_steady()).then_some(events | if is_resending { writable } else { 0 })
    }

    /// The poll events for which it has had a wake-up since the last call.
    #[inline]
    pub(crate) fn take_edges(&mut self, fd: RawFd) -> u32 {
        self.advance(fd);
        if self.input != Input::Over {
            let outcome = self.end.unread();
            self.check(fd, outcome);
        }
        let mut edges = 0;
        if std::mem::replace(&mut self.announced, self.end.arrived()) != self.end.arrived() {
            edges |= events::READABLE;
        }
        if self.is_full && (self.output != Output::Ring || self.has_room(fd)) {
            (self.is_full, edges) = (false, edges | events::WRITABLE);
        }
        edges
    }

    /// Has the peer wake us with its next byte. Says whether any has come since the last look.
    pub(crate) fn arm(&mut self, fd: RawFd) -> bool {
        let outcome = (self.input != Input::Over).then(|| self.end.await_data());
        let has_come = self.check(fd, outcome.transpose()) == Some(true);
        has_come || self.has_changed || self.cause.is_none() && self.end.has_peer_left()
    }

    /// One that sees the next byte come, or else room. `None` unless it [is steady](Self::is_steady).
    pub(crate) fn sentry(&self, is_for_room: bool) -> Option<Sentry> {
        let (word, value) = match is_for_room {
            true => (
                Word::Head,
                self.end.written().saturating_sub(self.low_mark() as u64),
            ),
            false => (Word::Tail, self.end.arrived().saturating_add(1)),
        };
        (self.is_steady()).then(|| self.end.memory().sentry(word, value, self.end.consumed()))
    }

    /// Reports the error that we hold. The kernel's is then its echo.
    pub(crate) fn take_error(&mut self, fd: RawFd) -> Option<Errno> {
        let error = self.error.take()?;
        // A dying peer may not have closed its socket yet.
        let mut entry = [kernel::poll_entry(fd, 0)];
        if kernel::poll(&mut entry, Some(ECHO_TIME)) != Ok(1) {
            kernel_stream::reset(fd);
        }
        kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_ERROR);
        self.has_changed = true;
        Some(error)
    }

    /// The program's value of an option that we have borrowed.
    pub(crate) fn borrowed_option(&self, level: c_int, name: c_int) -> Option<c_int> {
        self.probes.as_ref()?.programs_value(level, name)
    }

    /// Does `work` while the socket has the program's own options for keep-alive.
    pub(crate) fn without_probes<T>(&mut self, fd: RawFd, work: impl FnOnce() -> T) -> T {
        let were_on = self.probes.take().map(|it| it.stop(fd));
        let result = work();
        self.probes = were_on.map(|()| Probes::start(fd));
        result
    }

    /// For the service thread, often. Leaves if the ring has stalled, and says when to come again
    /// if that is soon.
    pub(crate) fn watch_for_stall(&mut self, fd: RawFd, now: Instant) -> Option<Instant> {
        let is_stuck = self.is_full && self.output == Output::Ring && !self.has_room(fd);
        let taken = self.end.written() - self.end.most_outstanding() as u64;
        let earlier = self.stall.filter(|it| it.0 == taken);
        self.stall = is_stuck.then_some(earlier.unwrap_or((taken, now)));
        if self.stall.is_some_and(|it| now >= it.1 + LONGEST_STALL) {
            self.leave(fd, "its peer had stopped reading");
        }
        (self.is_full || matches!(self.output, Output::Resending(_))).then(|| now + STALL_TICK)
    }

    /// For the service thread, a few times a second.
    pub(crate) fn tend(&mut self, fd: RawFd, now: Instant, frees_memory: bool) {
        if self.cause.is_some() {
            return;
        } else if probes::are_unanswered(fd, now.saturating_duration_since(self.began)) {
            return self.leave(fd, "the kernel's packets had stopped getting through");
        }
        let was_idle =
            std::mem::replace(&mut self.written_before, self.end.written()) == self.end.written();
        let outcome = (was_idle && frees_memory).then(|| self.end.take_used());
        if let Some(Some(used)) = self.check(fd, outcome.transpose()) {
            self.end.memory().free(used);
        }
    }

    /// What the kernel would take at once, with a margin for its bookkeeping.
    fn limit_of(fd: RawFd) -> usize {
        let (size, taken) = kernel_stream::send_buffer(fd);
        let limit = (size.saturating_sub(taken) / 4 * 3).min(Mapping::CAPACITY);

        // Such a program wants to hear early that its peer is behind. The peer's window would hold some too.
        match kernel::int_option(fd, libc::SOL_TCP, libc::TCP_NOTSENT_LOWAT) {
            unsent @ 1.. => limit.min(unsent as usize + FIRST_WINDOW),
            _ => limit,
        }
    }
}
