//! The audit, in which the service thread brings each socket into line with the host's firewall
//! and routes after a change, and renews the conntrack entries of the flows that we carry.

use std::mem;
use std::os::fd::AsRawFd;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::pollfd;
use sidewire_host::firewall::{Flow, Transport};
use sidewire_stack::{ConnectionId, Instant, TcpState, Token};

use crate::clock::{self, NEVER};
use crate::hand_over::Impossible;
use crate::log;
use crate::network::{Doubts, connection_query};
use crate::reason::Reason;
use crate::runtime::{Endpoint, Runtime};
use crate::section::Section;
use crate::socket::Role;
use crate::table::SocketKey;
use crate::wait::doze;

/// After an audit, so that a script of many rules costs a few audits and not one for each.
const REST: Duration = Duration::from_millis(50);
/// How soon we try again to hand back a connection that the kernel has refused.
const RETRY: Duration = Duration::from_millis(250);
/// For this long the program runs between the hand-backs of an audit. Any that are left then go
/// all at once, so that a rule is obeyed in time however many connections it stops.
const GENTLE: Duration = Duration::from_millis(200);

/// A connection that the kernel has to carry from now on.
struct Rejected {
    key: SocketKey,
    id: ConnectionId,
    reason: Reason,
}

/// The service thread's own.
#[derive(Default)]
pub(crate) struct Auditor {
    rests_until: Instant,
}

impl Auditor {
    /// Does what is due, after a sleep on `list`. Says when to come again at the latest.
    pub(crate) fn attend(&mut self, runtime: &mut Section, list: &[pollfd]) -> Instant {
        let ready = |fd| list.iter().any(|it| it.fd == fd && it.revents != 0);
        let (unsteerable_due, udp_ports) = runtime.network.find_unsteerable(ready);
        if !udp_ports.is_empty() {
            runtime.follow_unsteerable_datagrams(&udp_ports);
        }
        let next = (runtime.follow_firewall(ready).min(unsteerable_due))
            .min(runtime.end_last_acks())
            .min(runtime.network.find_detours(ready))
            .min(runtime.review_mixed_sockets())
            .min(runtime.tend_frozen_sockets(ready));
        if self.due(&runtime.network.doubts) <= clock::now() {
            let mut doubts = mem::take(&mut runtime.network.doubts);
            doubts.everything |= doubts.retry;
            runtime.audit(&doubts);
            self.rests_until = clock::now() + REST;
        }
        runtime.now = clock::now();
        next.min(self.due(&runtime.network.doubts))
    }

    fn due(&self, doubts: &Doubts) -> Instant {
        match doubts.is_empty() {
            true => doubts.due.unwrap_or(NEVER).max(self.rests_until),
            false => self.rests_until,
        }
    }
}

impl Section {
    /// Reads the rules again if they have changed. Says when to come again.
    fn follow_firewall(&mut self, ready: impl Fn(i32) -> bool) -> Instant {
        let Some(watcher) = self.network.watcher() else {
            return NEVER;
        };
        let now = clock::now();
        self.now = now;
        self.notice_stop();
        self.network.note_service(now);
        let is_announced = (watcher.get().descriptors()).any(|fd| ready(fd.as_raw_fd()));
        let mut has_changed = is_announced && watcher.get().take_notices();
        if !has_changed && now >= self.network.next_firewall_poll() {
            has_changed = self.network.begin_firewall_poll(now)
                || doze(self, || watcher.get().has_unannounced_changes());
            self.network.end_screening_if_calm();
        }
        if has_changed {
            // Unless flows are screened, a new one must not start before the rules are known.
            let rules = match self.network.screens() {
                true => doze(self, || watcher.get().read()),
                false => watcher.get().read(),
            };
            self.network.take_rules(&watcher, rules);
        }
        self.network.follow_conntrack(ready);
        self.network.next_firewall_poll()
    }

    /// The program's threads get their turn between any two sockets, so a key may have come to
    /// name another socket, which an audit does no harm.
    fn audit(&mut self, doubts: &Doubts) {
        self.now = clock::now();
        let gentle_until = self.now + GENTLE;
        if doubts.everything {
            let shares = self.network.needs_shelters();
            self.stack.share_listeners(shares);
            if self.network.screens() {
                self.stack.divert_openings();
                self.network.retire_free_ports();
            }
            self.suspend_the_unjudged();
        }
        self.audit_senders(doubts);
        let mut keys = self.open_sockets();
        if doubts.everything {
            keys = self.reconsider_listeners(keys);
        }
        let mut rejected = Vec::new();
        for key in keys {
            if self.sockets.get(key).is_some_and(|it| it.file.fd() >= 0) {
                rejected.extend(self.audit_socket(key, doubts));
            }
            self.yield_lock();
        }
        let mut rejected = rejected.into_iter();
        while clock::now() < gentle_until
            && let Some(next) = rejected.next()
        {
            self.suspend_rejected(vec![next]);
            self.yield_lock();
        }
        // Only now, since the program may have closed any of the connections above.
        self.audit_orphans(doubts, gentle_until);
        if rejected.len() > 0 {
            // What the devices keep for them meanwhile comes too late to be passed on.
            self.keep_quiet();
            self.suspend_rejected(rejected.collect());
        }
    }

    fn audit_orphans(&mut self, doubts: &Doubts, gentle_until: Instant) {
        for (id, token) in self.stack.orphans() {
            if self.stack.is_orphan(id, token)
                && (self.lacks_pass(id, token) || self.audit_connection(id, token, doubts).is_err())
            {
                match self.hand_back_orphan(id, token) {
                    Ok(None) => {}
                    Ok(Some(listener)) => self.suspend(vec![(listener, Reason::Screened)]),
                    Err(_) => self.plan_retry(),
                }
            }
            if clock::now() < gentle_until {
                self.yield_lock();
            }
        }
    }
}

impl Runtime {
    fn suspend_rejected(&mut self, rejected: Vec<Rejected>) {
        let is_current = |it: &Rejected| {
            let socket = self.sockets.get(it.key);
            socket.is_some_and(|socket| socket.connection() == Some(it.id) && socket.file.fd() >= 0)
        };
        let sockets = rejected.into_iter().filter(is_current);
        self.suspend(sockets.map(|it| (it.key, it.reason)).collect());
    }

    fn plan_retry(&mut self) {
        self.network.doubts.retry = true;
        self.network.plan_audit(self.now + RETRY);
    }

    /// Hands back the listeners and connections from before the firewall, all in one go.
    fn suspend_the_unjudged(&mut self) {
        let (mut keys, obstacle) = (self.open_sockets(), self.network.obstacle_to_listeners());
        keys.retain(|&key| match &self.sockets[key].role {
            Role::Listener(_) => obstacle.is_some(),
            Role::Connection(it) => self.lacks_pass(it.id, it.token),
            _ => false,
        });
        let reason = obstacle.unwrap_or(Reason::Screened);
        self.suspend(keys.into_iter().map(|key| (key, reason.clone())).collect());
    }

    fn lacks_pass(&self, id: ConnectionId, token: Token) -> bool {
        self.network.screens()
            && self.stack.state(id) != TcpState::Closed
            && self.endpoints[token.0 as usize].pass.is_none()
    }

    fn endpoint_of(&self, key: SocketKey) -> Option<&Endpoint> {
        match self.sockets[key].role {
            Role::Connection(it) => Some(&self.endpoints[it.token.0 as usize]),
            _ => None,
        }
    }

    fn is_tracked(&self, key: SocketKey) -> bool {
        let pass = self.endpoint_of(key).and_then(|it| it.pass.as_ref());
        pass.is_some_and(|pass| pass.is_tracked())
    }

    /// Leaves the sockets to the kernel until they can be adopted again.
    fn suspend(&mut self, mut sockets: Vec<(SocketKey, Reason)>) {
        let Some((_, reason)) = sockets.first().cloned() else {
            return;
        };
        let keys: Vec<_> = sockets.iter().map(|it| it.0).collect();
        if !keys.iter().all(|&key| self.is_tracked(key)) {
            self.keep_quiet();
        }
        let listeners =
            (keys.iter()).filter_map(|&key| self.covering_listener(&self.endpoint_of(key)?.lease));
        sockets.extend(listeners.map(|key| (key, reason.clone())));
        if let Err(errno) = self.hand_back(&keys) {
            static SAID: AtomicBool = AtomicBool::new(false);
            if !SAID.swap(true, Relaxed) {
                log::say(format_args!(
                    "a connection has to go to the kernel, since {reason}, but {}",
                    Impossible(errno)
                ));
            }
            self.plan_retry();
        }
        for (key, reason) in sockets {
            let socket = &self.sockets[key];
            if matches!(socket.role, Role::Shared) && !socket.has_leftovers() {
                self.become_pending(key, reason);
                self.retry_at_next_call(key);
            }
        }
    }

    fn audit_socket(&mut self, key: SocketKey, doubts: &Doubts) -> Option<Rejected> {
        let socket = &self.sockets[key];
        if doubts.everything
            && socket.is_ours()
            && let Err(reason) = (self.network.check_owner(socket.file.fd()))
                .and_then(|()| self.network.check_priority(socket.file.fd()))
        {
            self.leave_to_kernel(key, reason);
            return None;
        }
        match socket.role {
            Role::Connection(it) => match self.audit_connection(it.id, it.token, doubts) {
                Ok(()) if doubts.everything => self.shelter(key),
                Ok(()) => {}
                Err(reason) => {
                    return Some(Rejected {
                        key,
                        id: it.id,
                        reason,
                    });
                }
            },
            Role::Listener(_) if doubts.everything => self.filter_listener(key),
            Role::Datagram(_) => self.audit_datagram_socket(key, doubts),
            Role::Pending(_) if doubts.everything => self.reconsider_afresh(key),
            _ => {}
        }
        None
    }

    /// Fails if the kernel has to carry the connection from now on.
    fn audit_connection(
        &mut self,
        id: ConnectionId,
        token: Token,
        doubts: &Doubts,
    ) -> Result<(), Reason> {
        if self.stack.state(id) == TcpState::Closed {
            return Ok(());
        }
        let (local, remote) = self.stack.endpoints(id);
        let flow = Flow::new(Transport::Tcp, (local, remote));
        let endpoint = &mut self.endpoints[token.0 as usize];
        let renewal = endpoint.pass.as_ref().map(|pass| pass.next_renewal);
        if !doubts.cover(&flow) && renewal.is_none_or(|due| self.now < due) {
            renewal
                .into_iter()
                .for_each(|due| self.network.plan_audit(due));
            return Ok(());
        }
        self.network.serve_detours(local.ip(), remote.ip())?;
        let query = connection_query(local, remote, self.stack.options(id));
        self.network.check_metrics(query)?;
        let verdict = match &mut endpoint.pass {
            Some(pass) => {
                let entrances = self.network.judge_connection(pass, query);
                self.network.plan_audit(pass.next_renewal);
                entrances.and_then(|links| self.network.confine(&endpoint.lease, links))
            }
            // A raw socket can carry what leaves by no link of ours, but not by its ports' route.
            None if self.network.routes_by_port() => match self.network.route(query) {
                Err(Reason::NoRoute(_)) => Ok(()),
                route => route.map(drop),
            },
            None => Ok(()),
        };
        // The kernel routes from an address that has returned before we have read its announcement.
        if matches!(verdict, Err(Reason::NotLocal(_))) && self.network.has_unread_changes() {
            self.plan_retry();
            return Ok(());
        }
        verdict
    }
}
