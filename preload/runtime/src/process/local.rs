//! Which connections are [local](crate::local), and what the service thread does for them.

mod leaving;
mod lingering;
mod meeting;

use std::collections::BTreeSet;
use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use libc::{
    EPOLL_CTL_ADD, EPOLL_CTL_MOD, EPOLLET, EPOLLIN, EPOLLRDHUP, POLLIN, epoll_event, pollfd,
};
use sidewire_control::{Reason, settings};
use sidewire_engine::clock::{self, NEVER};
use sidewire_engine::{SocketKey, service};
use sidewire_stack::Instant;
use sidewire_sys::{PrivateFd, kernel};
use slotmap::{Key as _, KeyData};

use super::Process;
use crate::local::{self, Firewall};
use crate::socket::{self, Socket};
use crate::{identity, local_calls, table};

/// How often the service thread tends each ring, and looks for unannounced changes to the firewall.
const TICK: Duration = Duration::from_millis(400);
/// More new connections than this within that time are a rush.
const RUSH: (u32, Duration) = (4, Duration::from_millis(50));
/// How long a peer is given to send our unread bytes again, before it counts as stopped.
const ANSWER_TIME: Duration = Duration::from_millis(200);

#[derive(Default)]
pub(super) struct Locals {
    /// An epoll set of what the service thread has to hear of, by the socket's key: the next step of a
    /// meeting, and the end of a ring's channel or connection.
    alarms: Option<PrivateFd>,
    /// Those that may be in a meeting, oldest first.
    meeting: Vec<SocketKey>,
    /// Those for which the service thread begins one, and when.
    due: BTreeSet<(Instant, SocketKey)>,
    /// `None` until it is needed, and while the service thread reads it.
    firewall: Option<Box<Firewall>>,
    is_firewall_away: bool,
    next_tick: Instant,
    /// Calls under way that start a program.
    launches: u32,
    /// `/proc` is not searched for holders before this.
    next_search: Instant,
    lingering: lingering::Lingering,
    /// The count of new connections, and when it ends.
    rush: (u32, Instant),
    mailbox: leaving::Mailbox,
    entries: u64,
    exits: u64,
    relays: u64,
}

impl Locals {
    fn watch(&mut self, fd: RawFd, events: i32, key: SocketKey) -> Result<(), rustix::io::Errno> {
        let alarms = match &self.alarms {
            Some(alarms) => alarms,
            None => {
                service::nudge();
                self.alarms.insert(kernel::own_epoll_set()?)
            }
        };
        let (events, data) = ((events | EPOLLET) as u32, key.data().as_ffi());
        let control = |it| kernel::epoll_control(alarms.as_raw_fd(), it, fd, events, data);
        control(EPOLL_CTL_MOD).or_else(|_| control(EPOLL_CTL_ADD))
    }
}

impl Process {
    /// Follows the connection as a local one, if such are followed. Says whether they are.
    pub(crate) fn follow_as_local(&mut self, key: SocketKey) -> bool {
        let follows = self.manage(key).follows_local();
        if follows {
            self.manage(key).become_local();
            self.plan_first_meeting(key);
        }
        follows
    }

    /// For one that has just become local. Those that come in a rush are mostly too short to repay a
    /// meeting, and wait a little.
    pub(crate) fn plan_first_meeting(&mut self, key: SocketKey) {
        if !settings::current().shares_memory_at_once() {
            return;
        }
        let (now, (count, until)) = (clock::now(), &mut self.locals.rush);
        if now >= *until {
            *count = if *count > RUSH.0 && now < *until + RUSH.1 {
                RUSH.0
            } else {
                0
            };
            *until = now + RUSH.1;
        }
        *count += 1;
        if let Some(local) = self.home.sockets[key].local().filter(|_| *count > RUSH.0) {
            local.put_off(*until + RUSH.1);
            self.sockets[key].let_calls_pass();
        }
        self.hasten_meeting(key);
    }

    /// For a socket that is about to connect to a loopback address. Says whether it has become a note.
    pub(crate) fn reduce_to_note(&mut self, key: SocketKey) -> bool {
        let (fd, births) = (self.sockets[key].fd(), self.sockets[key].births_for_note());
        let is_enough =
            !settings::current().shares_memory_at_once() && self.manage(key).follows_local();
        let births = births.filter(|_| is_enough);
        if let Some(births) = births {
            self.detach(fd);
            socket::note_local(fd, false, births);
        }
        births.is_some()
    }

    /// Makes a socket of the note at `fd`, if there is one.
    #[inline]
    pub(super) fn expand_note(&mut self, fd: RawFd) {
        if table::note(fd).is_some()
            && identity::is_owner()
            && let Some(note) = table::hold_note(fd)
        {
            let is_due = local_calls::is_due(fd);
            self.add_socket(fd, Socket::of_note(note));
            if is_due {
                local_calls::open(fd, 0);
            }
        }
    }

    /// For a connection that no device is going to carry. Says whether it has become local.
    pub(super) fn follow_if_local(&mut self, key: SocketKey) -> bool {
        let fd = self.sockets[key].fd();
        let is_local =
            || kernel::peer_address(fd).is_some_and(|it| local::is_on_this_host(it.ip()));
        self.sockets[key].is_idle()
            && self.manage(key).follows_local()
            && is_local()
            && self.follow_as_local(key)
    }

    /// For a connection that a kernel listener has just given out.
    pub(crate) fn add_local(&mut self, fd: RawFd, socket: Socket) {
        let key = self.add_socket(fd, socket);
        if !self.follow_as_local(key) {
            self.detach(fd);
        }
    }

    /// Under the `latency` profile, has the service thread begin a meeting without waiting for traffic.
    fn hasten_meeting(&mut self, key: SocketKey) {
        if settings::current().shares_memory_at_once() {
            match self.prepare_process(key) {
                Ok(()) => self.plan_meeting(key),
                Err(reason) => self.sockets[key]
                    .local()
                    .into_iter()
                    .for_each(|it| it.set_reason(reason.clone())),
            }
        }
    }

    fn plan_meeting(&mut self, key: SocketKey) {
        if let Some(local) = self.home.sockets[key].local()
            && settings::current().shares_memory_at_once()
        {
            let time = local.retry_at();
            self.locals.due.insert((time, key));
            service::wake_by(time);
        }
    }

    /// Has the service thread see to the socket at once.
    fn refer_to_service(&mut self, key: SocketKey) {
        self.locals.due.insert((clock::now(), key));
        service::nudge();
    }

    /// A program that is being started may come to hold any socket, and cannot be found yet.
    pub(crate) fn count_launch(&mut self, has_begun: bool) {
        let launches = &mut self.locals.launches;
        *launches = launches.saturating_add_signed(if has_begun { 1 } else { -1 });
    }

    /// Brings a ring's counts up to date.
    pub(crate) fn refresh_ring(&mut self, key: SocketKey) {
        if let Some(socket) = self.home.sockets.get_mut(key)
            && let Some((ring, fd)) = socket.ring()
        {
            ring.count(fd);
            self.report_ring(key);
        }
    }

    pub(crate) fn ring_counters(&self) -> [(&'static str, u64); 3] {
        [
            ("ring_entries", self.locals.entries),
            ("ring_exits", self.locals.exits),
            ("ring_relays", self.locals.relays),
        ]
    }

    /// Lists what the service thread sleeps on for them.
    pub(crate) fn watch_locals(&mut self, list: &mut Vec<pollfd>) {
        let alarms = self.locals.alarms.iter();
        list.extend(alarms.map(|it| kernel::poll_entry(it.as_raw_fd(), POLLIN)));
        self.locals.lingering.watch(list);
        if self.has_rings() {
            self.locals.firewall.iter().for_each(|it| it.watch(list));
        }
    }

    /// Takes the alarms, and gives those that are not a ring's.
    fn answer_rings(&mut self) -> Vec<SocketKey> {
        let (mut others, mut room) = (Vec::new(), [epoll_event { events: 0, u64: 0 }; 256]);
        let set = self.locals.alarms.as_ref().map(AsRawFd::as_raw_fd);
        let count = set.map_or(0, |it| kernel::epoll_events(it, &mut room));
        for event in &room[..count] {
            let key = SocketKey::from(KeyData::from_ffi(event.u64));
            let Some((ring, _)) = self.home.sockets.get_mut(key).and_then(Socket::ring) else {
                others.push(key);
                continue;
            };
            // Only the first wake-up is ours, which says that the peer has its ring too.
            if event.events == EPOLLIN as u32 {
                let _ = self.locals.watch(ring.channel(), EPOLLRDHUP, key);
            }
            self.hear_ring(key, event.events);
        }
        others
    }

    /// For the service thread. Says when to come again.
    pub(crate) fn serve_locals(&mut self) -> Instant {
        let (mut keys, now) = (self.answer_rings(), clock::now());
        while let Some(&(time, key)) = self.locals.due.first()
            && time <= now
        {
            keys.extend(self.locals.due.pop_first().map(|_| key));
        }
        for key in keys {
            if self.sockets.contains_key(key) {
                self.follow_ring(key);
            }
            self.meet(key);
        }
        let is_tick = now >= self.locals.next_tick;
        if is_tick {
            self.locals.next_tick = now + TICK;
        }
        // A page that is freed has to be faulted in again.
        let frees_memory = !settings::current().shares_memory_at_once();
        let mut next = self.locals.due.first().map_or(NEVER, |it| it.0);
        for key in self.home.rings().keys() {
            let (socket, engine) = self.home.socket(key);
            let soon = socket.with_ring(engine, |ring, fd| {
                if is_tick {
                    ring.tend(fd, now, frees_memory);
                }
                ring.watch_for_stall(fd, now)
            });
            next = next.min(soon.flatten().unwrap_or(self.locals.next_tick));
            if is_tick || soon.flatten().is_some() {
                self.report_ring(key);
            }
        }
        self.attend();
        next.min(self.locals.lingering.tend())
    }

    /// Gives the service thread the firewall, to read without the lock, and says whether a thorough
    /// look is due.
    pub(crate) fn lend_firewall(&mut self) -> Option<(Box<Firewall>, bool)> {
        let is_needed = self.has_rings();
        let firewall = self.locals.firewall.take_if(|_| is_needed)?;
        self.locals.is_firewall_away = true;
        Some((firewall, clock::now() >= self.locals.next_tick))
    }

    pub(crate) fn return_firewall(&mut self, firewall: Box<Firewall>, has_changed: bool) {
        (self.locals.firewall, self.locals.is_firewall_away) = (Some(firewall), false);
        if has_changed {
            self.judge_rings();
        }
    }

    /// For when the rules have changed.
    fn judge_rings(&mut self) {
        for key in self.home.rings().keys() {
            let (firewall, (socket, engine)) = (&self.locals.firewall, self.home.socket(key));
            socket.with_ring(engine, |ring, fd| {
                if firewall
                    .as_ref()
                    .is_some_and(|it| it.judge(fd, ring.ends()).is_err())
                {
                    ring.leave(fd, "the host's rules have changed");
                }
            });
        }
    }

    /// Fails unless the host's rules, as they are now, are sure to pass the connection.
    fn check_firewall(&mut self, fd: RawFd, ends: &local::Ends) -> Result<(), Reason> {
        if !settings::current().obeys_firewall() {
            return Ok(());
        }
        let failed = |errno| Reason::System("reading the firewall", errno);
        match &mut self.locals.firewall {
            None if self.locals.is_firewall_away => return Err(failed(rustix::io::Errno::AGAIN)),
            None => self.locals.firewall = Some(Box::new(Firewall::open().map_err(failed)?)),
            Some(firewall) => {
                if firewall.update(true) {
                    self.judge_rings();
                }
            }
        }
        (self.locals.firewall.iter()).try_for_each(|it| it.judge(fd, ends))
    }
}
