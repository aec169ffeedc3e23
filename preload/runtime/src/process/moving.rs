//! A stack for each thread: moving sockets to the other shards, and back.
//!
//! The two shards' locks are held just to move the socket itself, and not while its flow rules change.

mod shards;
mod spans;

use std::net::SocketAddr;
use std::os::fd::RawFd;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use sidewire_control::Reason;
use sidewire_engine::{SocketKey, align, clock};
use sidewire_host::RouteQuery;
use sidewire_network::{Lease, Network, OldRules, Place};
use sidewire_stack::{Absent, Instant, Token};
use slotmap::SecondaryMap;

use super::Process;
use crate::file::epoll::ShardSet;
use crate::shard::{Guard, Shard};
use crate::table::{HOME, Key, SetKey};
use crate::thread::Thread;
use crate::{faults, watch};

/// A thread that keeps waiting on a set is sent its idle members too, unless there are more than these.
const MOST_IDLE_MEMBERS: usize = 64;

/// Sockets leave home only while moves have taken less than `1 / TIME_SHARE` of the time.
const TIME_SHARE: u32 = 50;
/// How far back that time is counted, so that a program's first sockets can all move at once.
const SAVINGS: Duration = Duration::from_secs(10);

/// Counts the moves, so that a call which visits several shards can tell that it may have missed one.
static MOVES: AtomicU64 = AtomicU64::new(0);

pub(crate) fn moves() -> u64 {
    MOVES.load(Relaxed)
}

#[derive(Default)]
pub(super) struct Others {
    /// The thread that each shard was given to, from shard 1 on.
    threads: Vec<u32>,
    away: SecondaryMap<SocketKey, Away>,
    /// The shards that have a part of each set that has any there.
    parts: SecondaryMap<SetKey, ShardSet>,
    /// Why the last thread that wanted a shard of its own has none.
    obstacle: Option<String>,
    /// No socket leaves home before then.
    rests_until: Instant,
    has_new_spans: bool,
}

/// What the process knows of a socket that is on another shard, none of which changes there.
pub(super) struct Away {
    shard: usize,
    absent: Absent,
    token: Token,
    descriptors: Vec<RawFd>,
    /// What a connection is routed by.
    query: Option<RouteQuery>,
    places: Vec<Place>,
    next_audit: Option<Instant>,
    shared_address: Option<SocketAddr>,
    /// The claims beside its endpoint's.
    claims: Vec<usize>,
}

fn overlap(one: Option<SocketAddr>, other: Option<SocketAddr>) -> bool {
    one.zip(other).is_some_and(|(one, other)| {
        let [one_ip, other_ip] = [one, other].map(|it| it.ip().to_canonical());
        one.port() == other.port()
            && (one_ip == other_ip || one_ip.is_unspecified() || other_ip.is_unspecified())
    })
}

impl Others {
    fn pay_for_move(&mut self, start: Instant) {
        let now = clock::now();
        let earliest =
            Instant::from_nanos(now.as_nanos().saturating_sub(SAVINGS.as_nanos() as u64));
        self.rests_until =
            self.rests_until.max(earliest) + now.saturating_duration_since(start) * TIME_SHARE;
    }

    pub(super) fn each(&self, mut work: impl FnMut(&mut Shard)) {
        (1..=self.threads.len()).for_each(|number| work(&mut Guard::other(number)));
    }

    pub(super) fn away(&self) -> impl Iterator<Item = &Away> {
        self.away.values()
    }

    pub(super) fn keys(&self) -> Vec<SocketKey> {
        self.away.keys().collect()
    }

    pub(super) fn get(&self, key: SocketKey) -> Option<&Away> {
        self.away.get(key)
    }
}

impl Away {
    pub(super) fn is_on_port(&self, ports: &[u16]) -> bool {
        matches!(self.absent, Absent::DatagramPort(port) if ports.contains(&port))
    }

    pub(super) fn token(&self) -> Token {
        self.token
    }

    pub(super) fn descriptors(&self) -> &[RawFd] {
        &self.descriptors
    }

    pub(super) fn query(&self) -> Option<RouteQuery> {
        self.query
    }

    pub(super) fn places(&self) -> &[Place] {
        &self.places
    }

    pub(super) fn next_audit(&self) -> Option<Instant> {
        self.next_audit
    }
}

impl Process {
    pub(crate) fn shard_count(&self) -> usize {
        1 + self.others.threads.len()
    }

    pub(crate) fn shard_of(&self, key: SocketKey) -> usize {
        self.others.get(key).map_or(HOME, |it| it.shard)
    }

    /// Why threads share a shard, if they have wanted their own.
    pub(crate) fn obstacle_to_shards(&self) -> Option<String> {
        self.others.obstacle.clone()
    }

    /// Lends `work` the shard that has the socket, with the network. The socket stays there.
    pub(crate) fn inspect<T>(&self, key: SocketKey, work: impl FnOnce(&Shard, &Network) -> T) -> T {
        match self.shard_of(key) {
            HOME => work(&self.home, &self.network),
            number => work(&Guard::other(number), &self.network),
        }
    }

    /// For a socket that `thread` keeps using, or a set that it keeps waiting on.
    pub(crate) fn send_to(&mut self, thread: &Thread, key: Key) {
        match key {
            Key::Socket(key) => self.send_socket_to(thread, key),
            Key::Set(key) if self.sets.contains(key) => self.send_idle_member_to(thread, key),
            Key::Set(_) => {}
        }
    }

    fn send_socket_to(&mut self, thread: &Thread, key: SocketKey) {
        if clock::now() < self.others.rests_until && !faults::moves_are_eager() {
            return;
        }
        self.bring_home(key);
        let (start, Some(away)) = (clock::now(), self.prepare_departure(key)) else {
            return;
        };
        let outcome = self
            .equip(thread, key)
            .and_then(|shard| self.move_out(key, Away { shard, ..away }));
        self.others.pay_for_move(start);
        if let Err(reason) = outcome {
            tracing::info!("a socket stays on the first stack: {reason}");
            if matches!(reason, Reason::OneQueue(_)) && self.others.threads.is_empty() {
                watch::set(watch::FOLLOW, false);
            }
            self.others.obstacle = Some(reason.to_string());
        }
    }

    /// Sends one member that no other thread uses.
    fn send_idle_member_to(&mut self, thread: &Thread, set: SetKey) {
        let is_idle = |&key: &SocketKey| {
            let socket = &self.sockets[key];
            !socket.file().is_used_by_other_than(thread.id())
                && !socket.file().has_been_moved()
                && socket.absence(&self.engine).is_some()
        };
        let mut sockets = self.sets.members(set).filter_map(|it| match it {
            Key::Socket(key) => Some(key),
            Key::Set(_) => None,
        });
        let chosen =
            (self.sets.count_accelerated(set) <= MOST_IDLE_MEMBERS).then(|| sockets.find(is_idle));
        drop(sockets);
        if let Some(key) = chosen.flatten() {
            self.send_socket_to(thread, key);
        }
    }

    /// `None` for a socket that has to stay.
    fn prepare_departure(&mut self, key: SocketKey) -> Option<Away> {
        self.drive();
        self.sockets.get_mut(key)?.file_mut().start_new_streak(true);
        let socket = self
            .sockets
            .get(key)
            .filter(|it| self.sets.lets_go(it.file()))?;
        let mut others = self.sockets.iter().filter(|it| it.0 != key);
        let address = socket.shared_address();
        if address.is_some() && others.any(|it| overlap(address, it.1.shared_address())) {
            return None;
        }
        let is_calm = !self.sharing.is_spawning() && self.network.check_privileges().is_ok();
        Some(Away {
            shard: HOME,
            absent: socket
                .absence(&self.engine)
                .filter(|_| is_calm && !self.engine.links.is_empty())?,
            token: socket.token()?,
            descriptors: socket.file().descriptors().to_vec(),
            query: socket.route_query(&self.engine),
            places: socket.places().collect(),
            next_audit: socket.next_audit(),
            shared_address: address,
            claims: socket.leases().filter_map(Lease::claim_id).collect(),
        })
    }

    /// Has the socket's frames come to `shard` too. Gives the old rules, for when it has moved.
    fn redirect(
        &mut self,
        key: SocketKey,
        away: &Away,
        shard: usize,
    ) -> (Result<(), Reason>, OldRules) {
        let mut old = OldRules::default();
        let outcome = self.slowly(Some(key), |network, engine| {
            network.redirect_endpoint(engine, away.token, &away.claims, shard, &mut old)
        });
        (outcome, old)
    }

    fn move_out(&mut self, key: SocketKey, away: Away) -> Result<(), Reason> {
        let (number, absent) = (away.shard, away.absent);
        // A connection goes ahead of its rule, which may leave the home queue no copies. A UDP
        // socket follows its rule, since each datagram must be taken from one queue only.
        if let Absent::Connection(..) = absent {
            self.transfer(key, absent, &mut Guard::other(number), true);
        }
        let (redirected, old) = self.redirect(key, &away, number);
        let mut other = Guard::other(number);
        match absent {
            Absent::Connection(local, remote) => {
                self.home.engine.forward((local, remote), &mut other.engine)
            }
            Absent::DatagramPort(_) => self.transfer(key, absent, &mut other, true),
        }
        other.dispatch();
        drop(other);
        self.others.away.insert(key, away);
        if redirected.is_err() {
            self.bring_home(key);
        }
        self.slowly(None, |network, engine| network.release_old(engine, old));
        redirected
    }

    /// Does nothing to a socket that is at home, or gone.
    pub(crate) fn bring_home(&mut self, key: SocketKey) {
        let Some(away) = self.others.away.remove(key) else {
            return;
        };
        let start = clock::now();
        if self.engine.activity().is_service_overdue(start) {
            self.recover_from_stop();
        }
        let (redirected, old) = self.redirect(key, &away, HOME);
        if let Err(reason) = redirected {
            sidewire_control::log::say(format_args!(
                "the kernel gets an accelerated flow: {reason}"
            ));
        }
        self.transfer(key, away.absent, &mut Guard::other(away.shard), false);
        self.slowly(None, |network, engine| network.release_old(engine, old));
        self.others.pay_for_move(start);
    }

    /// Moves the socket itself, once the shard that has it has taken all that has come for it.
    fn transfer(&mut self, key: SocketKey, absent: Absent, other: &mut Shard, is_leaving: bool) {
        let number = other.number();
        let (from, to) = match is_leaving {
            true => (&mut *self.home, other),
            false => (other, &mut *self.home),
        };
        if is_leaving {
            from.engine.stack.ignore(absent);
        }
        from.engine.catch_up();
        to.engine.now = from.engine.now;
        if let Absent::DatagramPort(port) = absent {
            align(&mut from.engine, &mut to.engine, port);
        }
        from.dispatch();
        let sets = from.sockets[key].file().sets();
        from.give(key, to);
        MOVES.fetch_add(1, Relaxed);
        for &set in &sets {
            let both = from
                .sets
                .shards(set)
                .union(to.sets.shards(set))
                .with(number, true);
            for Shard { sets, engine, .. } in [&mut *from, &mut *to] {
                sets.set_shards(set, both.with(HOME, true), &mut engine.sleepers);
            }
        }
        if !is_leaving {
            to.engine.stack.heed(absent);
        }
        to.engine.transmit();
        to.dispatch();
        for set in sets {
            let parts = self.others.parts.get(set).copied().unwrap_or_default();
            self.others.parts.insert(set, parts.with(number, true));
        }
        // The sets' other parts are told at the end of the section.
        self.others.has_new_spans = true;
        self.engine.links.news();
    }

    pub(super) fn bring_home_where(&mut self, is_wanted: impl Fn(&Away) -> bool) {
        for key in self.others.keys() {
            if self.others.get(key).is_some_and(&is_wanted) {
                self.bring_home(key);
            }
        }
    }

    /// For a socket at home whose [shared address](crate::socket::Socket::shared_address) may be new.
    pub(super) fn bring_home_sharers(&mut self, key: SocketKey) {
        if let address @ Some(_) = self.sockets[key].shared_address() {
            self.bring_home_where(|away| overlap(address, away.shared_address));
        }
    }

    pub(crate) fn bring_all_home(&mut self) {
        self.bring_home_where(|_| true);
    }
}
