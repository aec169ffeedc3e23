//! A connection within this host: while the kernel has it and it looks for its peer, and on a ring.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{SOL_SOCKET, SOL_TCP, c_int};
use rustix::io::Errno;
use sidewire_control::settings::{self, Candidate};
use sidewire_control::{Reason, view};
use sidewire_drivers::Protocol;
use sidewire_engine::{Engine, clock};
use sidewire_stack::Instant;
use sidewire_sys::address::Family;
use sidewire_sys::{PrivateFd, kernel};

use super::frozen::private_copy;
use super::{Manager, Origin, Socket, State};
use crate::file::epoll::Sets;
use crate::holders::marks;
use crate::local::{Ends, Meeting, Ring};
use crate::local_calls::{self, Kind};
use crate::outcome::{Outcome, Stop};
use crate::table::{self, Note, SetKey};
use crate::thread::stacks;

/// A connection is busy once it has had so many reads and writes within [`BUSY_TIME`]. A meeting
/// costs as much as a dozen of them.
const BUSY_CALLS: u32 = 128;
const BUSY_TIME: Duration = Duration::from_secs(1);
/// During a meeting, the calls between two steps double from here.
const FEWEST_CALLS: u32 = 4;
const MOST_CALLS: u32 = 1024;
/// The pause after a failure doubles from the first of these to the second.
const PAUSES: [Duration; 2] = [Duration::from_micros(200), Duration::from_secs(1)];
/// So long on a ring makes up for earlier failures.
const WORTHWHILE: Duration = Duration::from_secs(1);

/// What is kept of a local connection that the kernel has.
#[derive(Default)]
pub(crate) struct Local {
    meeting: Option<Box<Meeting>>,
    /// When the present count of calls began.
    since: Instant,
    is_busy: bool,
    /// Steps of the meeting that have found nothing new.
    idle_steps: u32,
    failures: u32,
    retry_at: Instant,
    /// The count of the process's births at which no other process held it.
    alone_at: Option<u64>,
    reason: Option<Box<Reason>>,
}

impl Local {
    pub(crate) fn meeting(&self) -> Option<&Meeting> {
        self.meeting.as_deref()
    }

    pub(crate) fn take_meeting(&mut self) -> Option<Meeting> {
        self.meeting.take().map(|it| *it)
    }

    /// Says whether it has waited so long that the peer is unlikely to come, and no other reason is known.
    pub(crate) fn keep_meeting(&mut self, meeting: Meeting) -> bool {
        self.idle_steps = self.idle_steps.saturating_add(1);
        self.meeting = Some(Box::new(meeting));
        self.idle_steps == 4 && self.reason.is_none()
    }

    pub(crate) fn note_progress(&mut self) {
        self.idle_steps = 0;
    }

    pub(crate) fn retry_at(&self) -> Instant {
        self.retry_at
    }

    pub(crate) fn failures(&self) -> u32 {
        self.failures
    }

    /// Puts the next meeting off. The two ends' pauses differ by `spread`, so that they fall out of step.
    pub(crate) fn note_failure(&mut self, reason: Option<Reason>, spread: u64) {
        let pause = PAUSES[0].saturating_mul(2_u32.saturating_pow(self.failures));
        let extra = Duration::from_micros(spread % 8 * 25);
        self.retry_at = self
            .retry_at
            .max(clock::now() + pause.min(PAUSES[1]) + extra);
        self.failures = self.failures.saturating_add(1);
        self.reason = reason.map(Box::new).or(self.reason.take());
    }

    pub(crate) fn put_off(&mut self, until: Instant) {
        (self.retry_at, self.failures) = (until, 1);
    }

    pub(crate) fn set_reason(&mut self, reason: Reason) {
        self.reason = Some(Box::new(reason));
    }

    /// For the end of a count of calls.
    pub(crate) fn note_calls(&mut self) {
        let now = clock::now();
        self.is_busy |= now < std::mem::replace(&mut self.since, now) + BUSY_TIME;
    }

    pub(crate) fn is_worth_waiting(&self) -> bool {
        self.is_busy || settings::current().shares_memory_at_once()
    }

    /// How many calls may pass before the next step.
    fn calls_to_pass(&self) -> u32 {
        let doubled = |first: u32, times| first.saturating_mul(2_u32.saturating_pow(times));
        match &self.meeting {
            Some(_) => doubled(FEWEST_CALLS, self.idle_steps).min(MOST_CALLS),
            // A child's first call has it take up what it has inherited.
            None if settings::current().shares_memory_at_once() && self.failures == 0 => 0,
            None => doubled(BUSY_CALLS, self.idle_steps / 2).min(MOST_CALLS),
        }
    }
}

/// A socket's half that is a ring.
pub(crate) struct OnRing {
    ring: Ring,
    /// Its place among the shard's rings.
    number: usize,
    /// The epoll sets that watch its channel.
    sets: Vec<SetKey>,
    /// The kernel's socket, for calls that have outlasted the last `close`.
    kept: Option<PrivateFd>,
    since: Instant,
    /// What it was before, for when it is so again.
    local: Local,
}

/// The present, as a [`Note`] has it: in sixteenths of [`BUSY_TIME`].
fn note_time() -> u32 {
    let time = clock::now().as_nanos() / (BUSY_TIME.as_nanos() as u64 / 16);
    time as u32 % (1 << Note::TIME_BITS)
}

/// Follows a local connection by a note alone. It has been only ours since that count of
/// `births`. The table has nothing at `fd`.
pub(crate) fn note_local(fd: RawFd, is_accepted: bool, births: u32) {
    stacks::note_local_calls();
    local_calls::open(fd, BUSY_CALLS);
    table::set_note(
        fd,
        Note {
            is_accepted,
            births,
            time: note_time(),
        },
    );
}

/// Whether the option may change while a ring has the stream.
fn suits_a_ring(level: c_int, name: c_int) -> bool {
    use libc::*;
    super::is_frequent_option(level, name)
        || matches!(
            (level, name),
            (
                SOL_SOCKET,
                SO_LINGER | SO_REUSEADDR | SO_PRIORITY | SO_BUSY_POLL
            ) | (SOL_TCP, TCP_USER_TIMEOUT | TCP_INQ)
                | (SOL_IP, IP_TOS)
                | (SOL_IPV6, IPV6_TCLASS)
        )
}

impl Socket {
    /// A local one. Its family is found out if it becomes busy.
    pub(crate) fn of_note(note: Note) -> Self {
        let age = note_time().wrapping_sub(note.time) % (1 << Note::TIME_BITS);
        let since = if age < 16 {
            clock::now()
        } else {
            Instant::default()
        };
        Self {
            state: State::Local(Local {
                since,
                ..Local::default()
            }),
            accepted: note.is_accepted,
            origin: Origin::Made(note.births.into()),
            ..Self::new(Family::Ipv4, Protocol::Tcp, false)
        }
    }

    /// For a fresh one: the count of births for its [`Note`], if that would say all that matters.
    pub(crate) fn births_for_note(&self) -> Option<u32> {
        let is_plain = matches!(self.state, State::Fresh)
            && self.file.descriptors().len() == 1
            && !self.file.is_in_a_set()
            && !self.file.is_pinned()
            && self.error.is_none()
            && self.parting_reason.is_none();
        match self.origin {
            Origin::Made(births) if is_plain => births.try_into().ok(),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_local(&self) -> bool {
        matches!(self.state, State::Local(_))
    }

    #[inline]
    pub(crate) fn is_on_ring(&self) -> bool {
        matches!(self.state, State::Ring(_))
    }

    pub(crate) fn local(&mut self) -> Option<&mut Local> {
        match &mut self.state {
            State::Local(local) => Some(local),
            _ => None,
        }
    }

    /// With the kernel's socket.
    #[inline]
    pub(crate) fn ring(&mut self) -> Option<(&mut Ring, RawFd)> {
        let State::Ring(half) = &mut self.state else {
            return None;
        };
        if half.ring.awaits_calls() {
            let is_in_kernel = |kind| local_calls::has_any(self.file.descriptors(), kind);
            half.ring
                .note_calls([Kind::Read, Kind::Write].map(is_in_kernel));
        }
        let fd = (half.kept.as_ref()).map_or(self.file.fd(), AsRawFd::as_raw_fd);
        Some((&mut half.ring, fd))
    }

    pub(crate) fn ring_number(&self) -> Option<usize> {
        match &self.state {
            State::Ring(half) => Some(half.number),
            _ => None,
        }
    }

    /// Lets `work` use the ring, and leaves any change of its carriers to the process.
    #[inline]
    pub(crate) fn with_ring<T>(
        &mut self,
        engine: &mut Engine,
        work: impl FnOnce(&mut Ring, RawFd) -> T,
    ) -> Option<T> {
        let (ring, fd) = self.ring()?;
        let result = work(ring, fd);
        self.refer_ring(engine);
        Some(result)
    }

    #[inline]
    pub(crate) fn refer_ring(&self, engine: &mut Engine) {
        if matches!(&self.state, State::Ring(half) if half.ring.has_changed()) {
            self.refer(engine);
        }
    }

    /// The ring asks its kernel socket itself, whose own events may be those of duplicates.
    #[inline(never)]
    pub(super) fn ring_readiness(&mut self) -> u32 {
        let low_water = self.options.tcp().receive_low_water;
        self.ring()
            .map_or(0, |(ring, fd)| ring.readiness(fd, low_water))
    }

    /// The sets that it has joined and that do not yet watch its channel.
    pub(crate) fn take_new_sets(&mut self, sets: &Sets) -> Vec<SetKey> {
        let State::Ring(half) = &mut self.state else {
            return Vec::new();
        };
        let new = self.file.sets_among(|set| !half.sets.contains(&set));
        if !new.is_empty() {
            half.sets.retain(|&it| sets.contains(it));
            half.sets.extend(&new);
        }
        new
    }

    /// For a ring whose last descriptor is about to close under calls in progress. Says whether it can
    /// go on for them.
    pub(crate) fn keep_ring_open(&mut self) -> bool {
        let (fd, State::Ring(half)) = (self.file.fd(), &mut self.state) else {
            return false;
        };
        half.kept = private_copy(fd);
        half.kept.is_some()
    }

    /// Lets the next calls go straight to the kernel, if it is local.
    pub(crate) fn let_calls_pass(&self) {
        if let State::Local(local) = &self.state {
            stacks::note_local_calls();
            // One with an error of ours has to report that first.
            let descriptors = self
                .file
                .descriptors()
                .iter()
                .filter(|_| self.error.is_none());
            descriptors.for_each(|&fd| local_calls::open(fd, local.calls_to_pass()));
        }
    }

    pub(crate) fn stop_calls(&self) {
        let descriptors = self.file.descriptors().iter();
        descriptors.for_each(|&fd| local_calls::close(fd));
    }

    /// Whether a call that is in the kernel may change it. Later calls take the lock.
    pub(crate) fn may_be_changing(&self) -> bool {
        self.stop_calls();
        local_calls::has_any(self.file.descriptors(), Kind::Other)
    }

    pub(crate) fn abandon_meeting(&mut self) {
        let fd = self.file.fd();
        if let Some(meeting) = self.local().and_then(Local::take_meeting) {
            meeting.abandon(fd);
        }
    }

    /// Whether no process has been made since it was last known to be only ours.
    pub(crate) fn is_known_to_be_alone(&self, births: u64) -> bool {
        let was_found = matches!(&self.state, State::Local(it) if it.alone_at == Some(births));
        was_found || self.origin == Origin::Made(births)
    }

    pub(crate) fn note_alone(&mut self, births: u64) {
        self.local()
            .into_iter()
            .for_each(|it| it.alone_at = Some(births));
    }

    pub(crate) fn check_selected(&self, ends: &Ends) -> Result<(), Reason> {
        let (client, server) = match self.accepted {
            true => (ends.remote.ip(), ends.local),
            false => (ends.local.ip(), ends.remote),
        };
        let selection = settings::current().selection();
        selection.check(Candidate::Connection { client, server })
    }

    pub(crate) fn has_call_in_kernel_on(&self, fd: RawFd) -> bool {
        Kind::ALL
            .into_iter()
            .any(|it| local_calls::has_any(&[fd], it))
    }

    pub(crate) fn note_uncounted_call(&mut self) {
        let feature = "a call on a duplicate that has been closed";
        self.parting_reason = Some(Box::new(Reason::Feature(feature)));
    }

    /// For one that a relay feeds from now on.
    pub(crate) fn note_relayed(&mut self) {
        self.parting_reason = Some(Box::new(Reason::Relayed));
    }

    /// `setsockopt` on a ring. `None` if it has to leave first.
    pub(crate) fn set_ring_option(
        &mut self,
        engine: &mut Engine,
        (level, name): (c_int, c_int),
        value: &[u8],
    ) -> Option<Outcome<()>> {
        let (ring, fd) = self.ring()?;
        let set = || kernel::set_option(fd, level, name, value);
        let outcome = match ring.borrowed_option(level, name) {
            Some(_) => ring.without_probes(fd, set),
            None => suits_a_ring(level, name).then(set)?,
        };
        if outcome.is_ok() {
            self.options.read_back(fd, level, name, value);
        }
        if (level, name) == (SOL_SOCKET, libc::SO_RCVLOWAT) {
            self.refer(engine);
        }
        Some(outcome.map_err(Stop::from))
    }

    /// `getsockopt` on a ring. `None` if the kernel's answer is right.
    pub(super) fn ring_option(
        &mut self,
        engine: &mut Engine,
        level: c_int,
        name: c_int,
    ) -> Option<Vec<u8>> {
        let int = |value: c_int| value.to_ne_bytes().to_vec();
        let read = |ring: &mut Ring, fd| match (level, name) {
            (SOL_SOCKET, libc::SO_ERROR) => {
                ring.look(fd);
                ring.take_error(fd).map(|it| int(it.raw_os_error()))
            }
            (SOL_SOCKET, libc::SO_MAX_PACING_RATE) => Some(u64::MAX.to_ne_bytes().to_vec()),
            (SOL_TCP, libc::TCP_INFO) => {
                ring.count(fd);
                super::info::with_totals(fd, ring.totals())
            }
            _ => ring.borrowed_option(level, name).map(int),
        };
        self.with_ring(engine, read)?
    }

    /// For one that is local or on a ring.
    pub(super) fn describe_local(&self, socket: &mut view::Socket) -> Result<(), Reason> {
        let ring = match &self.state {
            State::Ring(half) => &half.ring,
            State::Local(local) => {
                let reason = self.parting_reason.as_ref().or(local.reason.as_ref());
                return Err(match (reason, local.is_worth_waiting()) {
                    (Some(reason), _) => Reason::clone(reason),
                    (None, true) => Reason::PlainPeer,
                    (None, false) => Reason::NotBusy,
                });
            }
            _ => return Err(Reason::Unused),
        };
        let ([unread, outstanding], [received, sent]) = (ring.queues(), ring.totals());
        socket.receive_queue += unread;
        socket.send_queue += outstanding;
        if let Some(tcp) = &mut socket.tcp {
            tcp.bytes_received += received;
            tcp.bytes_sent += sent;
        }
        ring.cause()
            .map_or(Ok(()), |it| Err(Reason::LeftRing(it)))?;
        socket.accelerated = true;
        socket.via = vec![view::Via {
            interface: "lo".into(),
            driver: "ring".into(),
        }];
        Ok(())
    }
}

impl Manager<'_> {
    /// Whether a connection that stays on this host is followed any further.
    pub(crate) fn follows_local(&self) -> bool {
        let settings = settings::current();
        settings.same_host()
            && !settings.insists_on_sockets()
            && self.sharing.ruled_out().is_none()
            && self.socket.protocol == Protocol::Tcp
            && self.socket.departures.is_none()
    }

    pub(crate) fn become_local(&mut self) {
        self.socket.known_since = None;
        self.set_state(State::Local(Local {
            since: clock::now(),
            ..Local::default()
        }));
    }

    /// Fails unless a ring can carry the socket as it now is. Its tag must be off.
    pub(crate) fn check_for_ring(&mut self) -> Result<(), Reason> {
        let (fd, socket) = (self.socket.fd(), &mut *self.socket);
        socket.check_not_parting()?;
        let is_out_of_sight = match socket.origin {
            Origin::Received => marks::is_kernel_only(fd),
            _ => marks::is_marked(fd),
        };
        let is_tcp = Socket::of_kernel(fd).filter(|it| it.protocol == Protocol::Tcp);
        socket.family = is_tcp.ok_or(Reason::Feature("another protocol"))?.family;
        if is_out_of_sight {
            return Err(Reason::OutOfSight);
        } else if kernel::readiness(fd, libc::POLLRDHUP) != 0 {
            return Err(Reason::Closing);
        }
        // The options that cannot be read back concern only the kernel's packets.
        let origin = std::mem::replace(&mut socket.origin, Origin::Received);
        let read = self.read_options();
        self.socket.origin = origin;
        read?;
        match self.socket.options.timestamps().is_on() {
            true => Err(Reason::Feature("timestamps")),
            false => Ok(()),
        }
    }

    /// `number` is its place among the shard's rings.
    pub(crate) fn enter_ring(&mut self, meeting: Meeting, number: usize) -> Result<(), Errno> {
        let ring = Ring::new(meeting, self.socket.fd(), self.socket.accepted)?;
        let local = self.socket.local().map(std::mem::take).unwrap_or_default();
        self.set_state(State::Ring(Box::new(OnRing {
            ring,
            number,
            sets: Vec::new(),
            kept: None,
            since: clock::now(),
            local,
        })));
        Ok(())
    }

    /// For a ring of which the kernel's socket has all.
    pub(crate) fn end_ring(&mut self) {
        let State::Ring(half) = &mut self.socket.state else {
            return;
        };
        let mut local = std::mem::take(&mut half.local);
        if clock::now() > half.since + WORTHWHILE {
            local.failures = 0;
        }
        (local.idle_steps, local.is_busy, local.since) = (0, false, clock::now());
        local.note_failure(
            half.ring.cause().map(Reason::LeftRing),
            half.ring.ends().cookie,
        );

        self.set_state(State::Local(local));
    }
}
