//! The steps of the audit, which brings each socket into line with the host's firewall and routes
//! after a change, and renews the conntrack entries of the flows that we carry. The service thread
//! gives up the lock between any two.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sidewire_control::{Reason, log};
use sidewire_engine::{SocketKey, clock, connection_query};
use sidewire_host::RouteQuery;
use sidewire_network::{Doubts, Pass};
use sidewire_stack::{ConnectionId, TcpState, Token};

use crate::process::Process;
use crate::sharing::Impossible;
use crate::socket::{Socket, State};

/// How soon we try again to hand back a connection that the kernel has refused.
const RETRY: Duration = Duration::from_millis(250);
/// For this long the program runs between the hand-backs of an audit. Any that are left then go
/// all at once, so that a rule is obeyed in time however many connections it stops.
pub(crate) const GENTLE: Duration = Duration::from_millis(200);

/// A connection that the kernel has to carry from now on.
pub(crate) struct Rejected {
    key: SocketKey,
    token: Token,
    reason: Reason,
}

impl Process {
    /// Gives the sockets that [`Process::audit_socket`] then has to be shown.
    pub(crate) fn begin_audit(&mut self, doubts: &Doubts) -> Vec<SocketKey> {
        self.engine.now = clock::now();
        if doubts.cover_everything() {
            self.bring_all_home();
            let (network, engine) = self.network();
            engine.stack.share_listeners(network.needs_shelters());
            if network.screens() {
                engine.stack.divert_openings();
                network.retire_free_ports(engine);
            }
            self.suspend_the_unjudged();
        }
        let joined = || {
            let away = self
                .others
                .away()
                .flat_map(|it| it.places().iter().copied());
            self.home
                .sockets
                .values()
                .flat_map(Socket::places)
                .chain(away)
                .collect()
        };
        let changed = self.network.audit_senders(doubts, joined);
        self.follow_senders(&Vec::from_iter(changed));
        [self.open_sockets(), self.others.keys()].concat()
    }

    pub(crate) fn audit_socket(&mut self, key: SocketKey, doubts: &Doubts) -> Option<Rejected> {
        let is_thorough = doubts.cover_everything();
        match self
            .others
            .get(key)
            .map(|it| (it.token(), it.query(), it.next_audit()))
        {
            Some((token, Some(query), _)) if !is_thorough => {
                return self.audit_connection(key, token, query, doubts);
            }
            Some((_, _, None)) if !is_thorough => return None,
            Some((_, _, Some(due))) if doubts.is_empty() && self.engine.now < due => {
                self.network.plan_audit(due);
                return None;
            }
            _ => self.bring_home(key),
        }
        let socket = self.home.sockets.get(key).filter(|it| it.fd() >= 0)?;
        if is_thorough
            && socket.is_ours()
            && let Err(reason) = (self.network.check_owner(socket.fd()))
                .and_then(|()| self.network.check_priority(socket.fd()))
        {
            self.leave_to_kernel(key, reason);
            return None;
        }
        match socket.state() {
            State::Connection(it) => {
                let rejected = self.audit_connection(
                    key,
                    it.token(),
                    socket.route_query(&self.engine)?,
                    doubts,
                );
                if is_thorough && rejected.is_none() {
                    self.manage(key).shelter();
                }
                return rejected;
            }
            State::Listener(_) if is_thorough => self.manage(key).filter_listener(),
            State::Datagram(_) => self.manage(key).audit_datagram_socket(doubts),
            State::Pending(_) if is_thorough => self.reconsider_afresh(key),
            _ => {}
        }
        None
    }

    fn audit_connection(
        &mut self,
        key: SocketKey,
        token: Token,
        query: RouteQuery,
        doubts: &Doubts,
    ) -> Option<Rejected> {
        let verdict = self.slowly(Some(key), |network, engine| {
            network.audit_connection(engine, token, query, doubts)
        });
        // The kernel routes from an address that has returned before we have read its announcement.
        if matches!(verdict, Err(Reason::NotLocal(_))) && self.network.has_unread_changes() {
            self.network.repeat_audit(self.engine.now + RETRY);
            return None;
        }
        verdict.err().map(|reason| Rejected { key, token, reason })
    }

    /// For a connection that the program had closed when the list was made.
    pub(crate) fn audit_orphan(&mut self, (id, token): (ConnectionId, Token), doubts: &Doubts) {
        let stack = &self.engine.stack;
        if !stack.is_orphan(id, token) || stack.state(id) == TcpState::Closed {
            return;
        }
        let (local, remote) = stack.endpoints(id);
        let (query, lacks_pass) = (
            connection_query(local, remote, stack.options(id)),
            self.lacks_pass(id, token),
        );
        let (network, engine) = self.network();
        if lacks_pass
            || network
                .audit_connection(engine, token, query, doubts)
                .is_err()
        {
            match network.hand_back_orphan(engine, id, token) {
                Ok(None) => {}
                Ok(Some(listener)) => self.suspend(vec![(listener, Reason::Screened)]),
                Err(_) => network.repeat_audit(engine.now + RETRY),
            }
        }
    }

    pub(crate) fn suspend_rejected(&mut self, mut rejected: Vec<Rejected>) {
        rejected.iter().for_each(|it| self.bring_home(it.key));
        rejected.retain(|it| {
            let socket = self.sockets.get(it.key);
            socket.is_some_and(|socket| socket.token() == Some(it.token) && socket.fd() >= 0)
        });
        self.suspend(rejected.into_iter().map(|it| (it.key, it.reason)).collect());
    }

    /// Hands back the listeners and connections from before the firewall, all in one go.
    fn suspend_the_unjudged(&mut self) {
        let (mut keys, obstacle) = (self.open_sockets(), self.network.obstacle_to_listeners());
        keys.retain(|&key| match self.sockets[key].state() {
            State::Listener(_) => obstacle.is_some(),
            State::Connection(it) => self.lacks_pass(it.id(), it.token()),
            _ => false,
        });
        let reason = obstacle.unwrap_or(Reason::Screened);
        self.suspend(keys.into_iter().map(|key| (key, reason.clone())).collect());
    }

    fn lacks_pass(&self, id: ConnectionId, token: Token) -> bool {
        self.network.screens()
            && self.engine.stack.state(id) != TcpState::Closed
            && self.network.pass(token).is_none()
    }

    /// Leaves the sockets to the kernel until they can be adopted again.
    fn suspend(&mut self, mut sockets: Vec<(SocketKey, Reason)>) {
        let Some((_, reason)) = sockets.first().cloned() else {
            return;
        };
        let keys: Vec<_> = sockets.iter().map(|it| it.0).collect();
        let tokens: Vec<_> = keys
            .iter()
            .filter_map(|&key| self.sockets[key].token())
            .collect();
        if !tokens
            .iter()
            .all(|&it| self.network.pass(it).is_some_and(Pass::is_tracked))
        {
            self.network.keep_quiet(&mut self.home.engine);
        }
        let listeners = tokens
            .iter()
            .filter_map(|&it| self.network.covering_listener(self.network.lease(it)));
        sockets.extend(listeners.map(|key| (key, reason.clone())));
        if let Err(errno) = self.hand_back_at_once(&keys) {
            static SAID: AtomicBool = AtomicBool::new(false);
            if !SAID.swap(true, Relaxed) {
                log::say(format_args!(
                    "a connection has to go to the kernel, since {reason}, but {}",
                    Impossible(errno)
                ));
            }
            self.network.repeat_audit(self.engine.now + RETRY);
        }
        for (key, reason) in sockets {
            let socket = &self.sockets[key];
            if matches!(socket.state(), State::Shared) && !socket.has_leftovers() {
                self.manage(key).become_pending(reason);
                self.manage(key).retry_at_next_call();
            }
        }
    }

    /// For when these UDP `ports` start or cease to get datagrams that no flow rule can match.
    pub(crate) fn follow_unsteerable_datagrams(&mut self, ports: &[u16]) {
        self.bring_home_where(|away| away.is_on_port(ports));
        (self.open_sockets().into_iter())
            .for_each(|key| self.manage(key).follow_unsteerable(ports));
    }
}
