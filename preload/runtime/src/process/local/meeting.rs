//! Taking a local connection through its [`Meeting`], by the program's calls or by the service thread.
//! Until a peer has answered, that takes no thread, no scan and no search of `/proc`.

use libc::{EPOLLIN, EPOLLRDHUP};
use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};
use sidewire_control::{Reason, Unavailable};
use sidewire_engine::{SocketKey, clock, service};
use sidewire_repair::Info;
use sidewire_stack::TcpState;

use crate::local::{Ends, Meeting, Turn};
use crate::process::Process;
use crate::socket::{Local, Socket};
use crate::table::Key;
use crate::{headroom, identity, inline};

/// Rings and meetings have a descriptor each, and together at most this part of the limit.
const SHARE_OF_DESCRIPTORS: u64 = 8;
/// Each connection with a plain peer listens in vain.
const MOST_MEETINGS: usize = 512;
/// After so many failures the service thread leaves the next attempt to the program's calls.
const MOST_UNASKED_TRIES: u32 = 64;
/// Searches of `/proc` take at most this part of the time.
const SEARCH_SHARE: u32 = 20;

/// Why a meeting has ended without a ring.
enum Failure {
    /// Another may succeed. The reason is worth showing, if there is one.
    ForNow(Option<Reason>),
    ForGood(Reason),
}

impl From<Reason> for Failure {
    fn from(reason: Reason) -> Self {
        match reason {
            Reason::Firewall(_)
            | Reason::System(..)
            | Reason::Shared
            | Reason::TooManyRings
            | Reason::Unavailable(Unavailable::Firewall(_) | Unavailable::Thread(_)) => {
                Self::ForNow(Some(reason))
            }
            _ => Self::ForGood(reason),
        }
    }
}

impl From<Errno> for Failure {
    fn from(errno: Errno) -> Self {
        match errno {
            // The other end has given up, or another holder of this one is listening.
            Errno::PROTO | Errno::PIPE | Errno::CONNRESET | Errno::AGAIN | Errno::ADDRINUSE => {
                Self::ForNow(None)
            }
            errno => Reason::System("meeting its peer", errno).into(),
        }
    }
}

impl Process {
    fn local(&mut self, key: SocketKey) -> Option<&mut Local> {
        self.home.sockets.get_mut(key)?.local()
    }

    /// For a call that has found its connection's count of calls run out. The socket may leave the table.
    pub(crate) fn meet_in_a_call(&mut self, key: SocketKey) {
        self.local(key).into_iter().for_each(Local::note_calls);
        if service::bell().is_none() {
            self.hasten_meeting(key);
        }
        self.meet(key);
    }

    /// Takes the next step, if the socket is local. It may leave the table.
    pub(super) fn meet(&mut self, key: SocketKey) {
        // An error of ours would be lost if it left the table.
        if self.local(key).is_none() || self.sockets[key].fd() < 0 || self.sockets[key].has_error()
        {
            return;
        }
        // The first scan may find that it was closed.
        self.sockets[key].file_mut().pin();
        let outcome = match identity::is_owner() {
            true => self.step(key),
            false => Ok(()),
        };
        let spread = (self.sockets[key].fd() ^ sidewire_sys::kernel::process_id()) as u64;
        match (outcome, self.local(key)) {
            (Err(Failure::ForNow(reason)), Some(local)) => {
                local.note_failure(reason.clone(), spread);
                if local.failures() < MOST_UNASKED_TRIES {
                    self.plan_meeting(key);
                }
                reason
                    .into_iter()
                    .for_each(|it| self.publish_reason(key, it));
            }
            (Err(Failure::ForGood(reason)), Some(_)) => _ = self.leave_to_kernel(key, reason),
            _ => {}
        }
        self.sockets[key].let_calls_pass();
        self.unpin(Key::Socket(key));
    }

    /// For `stat`, which may find no service thread to ask.
    fn publish_reason(&mut self, key: SocketKey, reason: Reason) {
        if service::bell().is_none() {
            let fd = self.sockets[key].fd();
            self.network.reasons_mut().record(fd, &reason);
        }
    }

    fn step(&mut self, key: SocketKey) -> Result<(), Failure> {
        let fd = self.sockets[key].fd();
        self.sockets[key].check_not_parting()?;
        let meeting = match self.local(key).and_then(Local::take_meeting) {
            Some(meeting) => meeting,
            None => match self.begin(key)? {
                Some(meeting) => meeting,
                None => return Ok(()),
            },
        };
        let before = meeting.fd();
        let meeting = match meeting.step(fd)? {
            Turn::Wait(meeting) => meeting,
            Turn::Greet(meeting) => {
                self.prepare(key, meeting.ends())?;
                self.local(key).into_iter().for_each(Local::note_progress);
                meeting.greet(fd)?
            }
            Turn::Finish(meeting) => {
                // Nothing more comes through its channel, so that is not watched anew.
                if let (Some(meeting), Some(local)) = (self.enter(key, meeting)?, self.local(key)) {
                    local.keep_meeting(meeting);
                }
                return Ok(());
            }
        };
        if meeting.fd() != before {
            self.local(key).into_iter().for_each(Local::note_progress);
        }
        self.keep_meeting(key, meeting)
    }

    fn keep_meeting(&mut self, key: SocketKey, meeting: Meeting) -> Result<(), Failure> {
        let (fd, is_listening) = (meeting.fd(), meeting.is_listening());
        let is_lonely = self.local(key).is_some_and(|it| it.keep_meeting(meeting));
        if is_lonely && is_listening {
            self.local(key)
                .into_iter()
                .for_each(|it| it.set_reason(Reason::PlainPeer));
            self.publish_reason(key, Reason::PlainPeer);
        }
        if service::bell().is_some() {
            let _ = self.locals.watch(fd, EPOLLIN, key);
        }
        Ok(())
    }

    fn begin(&mut self, key: SocketKey) -> Result<Option<Meeting>, Failure> {
        let (fd, ruled_out) = (self.sockets[key].fd(), self.sharing.ruled_out().cloned());
        ruled_out.map_or(Ok(()), Err)?;
        let Some(local) = self.local(key).filter(|it| clock::now() >= it.retry_at()) else {
            self.plan_meeting(key);
            return Ok(None);
        };
        let would_wait = local.is_worth_waiting();
        let ends = Ends::of(fd).map_err(|errno| match errno {
            Errno::NOTCONN | Errno::NOENT if is_opening(fd) => Failure::ForNow(None),
            Errno::NOENT if Info::get(fd).is(TcpState::Established) => Reason::Translated.into(),
            Errno::NOTCONN if Info::get(fd).is(TcpState::Established) => Failure::ForNow(None),
            Errno::NOTCONN | Errno::NOENT => Reason::Closing.into(),
            errno => Failure::from(errno),
        })?;
        self.sockets[key].check_selected(&ends)?;
        self.make_room()?;
        let meeting = Meeting::begin(ends, would_wait)?;
        self.locals.meeting.extend(meeting.as_ref().map(|_| key));
        Ok(meeting)
    }

    /// Ends the oldest meeting that is only listening, if there are too many.
    fn make_room(&mut self) -> Result<(), Reason> {
        let limit = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / SHARE_OF_DESCRIPTORS;
        let room = (limit as usize)
            .saturating_sub(self.home.rings().len())
            .min(MOST_MEETINGS);
        let sockets = &mut self.home.sockets;
        let mut stage = |key| Some(sockets.get_mut(key)?.local()?.meeting()?.is_listening());
        let mut seen = std::collections::HashSet::new();
        (self.locals.meeting).retain(|&key| stage(key).is_some() && seen.insert(key));
        if self.locals.meeting.len() >= room {
            let oldest = self
                .locals
                .meeting
                .iter()
                .position(|&key| stage(key) == Some(true));
            let oldest = self
                .locals
                .meeting
                .remove(oldest.ok_or(Reason::TooManyRings)?);
            self.sockets[oldest].abandon_meeting();
            self.sockets[oldest].let_calls_pass();
        }
        Ok(())
    }

    /// Fails unless every call of the program's will reach us, and a thread will answer the peer.
    pub(super) fn prepare_process(&mut self, key: SocketKey) -> Result<(), Reason> {
        if !inline::has_scanned() {
            self.scan_for(key)?;
        }
        self.sharing.ruled_out().cloned().map_or(Ok(()), Err)?;
        (self.network.start_service()).map_err(|it| Unavailable::Thread(it).into())
    }

    /// Fails unless the socket may move now.
    fn prepare(&mut self, key: SocketKey, ends: &Ends) -> Result<(), Failure> {
        self.prepare_process(key)?;
        if self.local(key).is_none() || self.sockets[key].fd() < 0 {
            return Err(Failure::ForNow(None));
        }
        headroom::check(self.home.rings().len(), 0)?;
        self.check_alone(key)?;
        self.manage(key).check_for_ring()?;
        Ok(self.check_firewall(self.sockets[key].fd(), ends)?)
    }

    fn check_alone(&mut self, key: SocketKey) -> Result<(), Reason> {
        let (births, socket) = (identity::births(), &self.sockets[key]);
        let is_known =
            socket.is_known_to_be_alone(births) && !self.sets.is_in_a_shared_set(socket.file());
        let is_alone = self.locals.launches == 0
            && !self.sharing.is_spawning()
            && (is_known || self.search_for_holders(births).contains(&key));
        is_alone.then_some(()).ok_or(Reason::Shared)
    }

    /// Gives the local connections that have turned out to be only ours. One search serves them all.
    fn search_for_holders(&mut self, births: u64) -> Vec<SocketKey> {
        let start = clock::now();
        if start < self.locals.next_search {
            return Vec::new();
        }
        let mut keys = self.open_sockets();
        keys.retain(|&key| {
            let socket = &self.sockets[key];
            socket.is_local()
                && (!socket.is_known_to_be_alone(births)
                    || self.sets.is_in_a_shared_set(socket.file()))
        });
        let alone = self.held_alone(keys);
        let alone = self.outside_shared_sets(alone);
        alone
            .iter()
            .for_each(|&key| self.sockets[key].note_alone(births));
        self.locals.next_search =
            start + clock::now().saturating_duration_since(start) * SEARCH_SHARE;
        alone
    }

    /// Gives the meeting back if a call in the kernel has to end first.
    fn enter(&mut self, key: SocketKey, meeting: Meeting) -> Result<Option<Meeting>, Failure> {
        self.prepare_process(key)?;
        if self.sockets[key].may_be_changing() {
            if let Some(local) = self.home.sockets[key].local()
                && clock::now() >= local.retry_at()
            {
                local.note_failure(None, 0);
                self.locals.due.insert((local.retry_at(), key));
                service::wake_by(local.retry_at());
            }
            return Ok(Some(meeting));
        }
        self.prepare(key, meeting.ends())?;
        let home = &mut *self.home;
        if home.sets.may_fire_unseen(home.sockets[key].file()) {
            return Ok(Some(meeting));
        }
        self.locals.mailbox.open();
        let (fd, channel) = (self.sockets[key].fd(), meeting.fd());
        // The end that makes the offer has yet to hear that the other has taken it.
        let first = if meeting.makes_offer() { EPOLLIN } else { 0 };
        self.locals.watch(channel, EPOLLRDHUP | first, key)?;
        self.locals.watch(fd, EPOLLRDHUP, key)?;
        let number = self.home.rings().add(key);
        let entered = self.manage(key).enter_ring(meeting, number);
        entered.inspect_err(|_| self.home.rings().remove(number, fd))?;
        self.locals.entries += 1;
        tracing::debug!("descriptor {fd} has moved to shared memory");
        self.heat_ring(key);
        self.report_ring(key);
        service::wake_by(self.locals.next_tick);
        Ok(None)
    }

    /// For before a `fork`, and a call that could see a tag.
    pub(crate) fn abandon_meeting(&mut self, key: SocketKey) {
        let socket: Option<&mut Socket> = self.home.sockets.get_mut(key);
        if let Some(socket) = socket.filter(|it| it.is_local()) {
            socket.abandon_meeting();
            socket
                .local()
                .into_iter()
                .for_each(|it| it.note_failure(None, 0));
            self.plan_meeting(key);
        }
    }
}

/// The program's `connect` may not even have reached the kernel.
fn is_opening(fd: std::os::fd::RawFd) -> bool {
    let info = Info::get(fd);
    info.is(TcpState::SynSent) || info.is(TcpState::Closed) && info.bytes_received() == 0
}
