//! A *pass* is one flow's permission to bypass the host's firewall. While we carry the flow, we keep
//! its entry in conntrack as its packets would have.

use std::os::fd::RawFd;
use std::time::Duration;

use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use sidewire_control::{Reason, Unavailable, settings};
use sidewire_engine::{Engine, clock};
use sidewire_host::conntrack::Entry;
use sidewire_host::firewall::{
    Direction, Flow, Objection, Packets, Rules, Tracking, Transport, WayBack,
};
use sidewire_host::{RouteQuery, sysctl};
use sidewire_stack::{Instant, Opening};
use sidewire_sys::filter::LOOPBACK;
use sidewire_sys::kernel;

use super::Network;

/// How long a connection's entry outlives a process that is killed with its guardian. Linux's
/// five days would let a new connection in on the same ports, whatever the rules then say.
const TCP_LEASE: Duration = Duration::from_secs(300);
/// Conntrack's own default for TIME-WAIT.
const TCP_AFTER_CLOSE: Duration = Duration::from_secs(120);
/// An entry is renewed when this share of its time has passed.
const RENEWALS: u32 = 3;
/// An entry outlasts its pass by this, so that an audit at the last moment still finds it.
const MARGIN: Duration = Duration::from_secs(2);
/// A flow without an entry is kept for as long as conntrack would by default.
const UNTRACKED_UDP: Duration = Duration::from_secs(30);
/// Conntrack takes an answered UDP flow for a stream once it has gone on for this long.
const UDP_STREAM: Duration = Duration::from_secs(2);

pub struct Pass {
    flow: Flow,
    owner: (u32, u32),
    entry: Option<Entry>,
    began: Instant,
    /// When it ends, unless it is renewed.
    expires: Instant,
    next_renewal: Instant,
}

impl Pass {
    /// For a flow of the kernel socket `fd`. It is worth nothing until it has been judged.
    pub fn new(fd: RawFd, flow: Flow) -> Self {
        Self {
            flow,
            owner: kernel::socket_owner(fd).unwrap_or_default(),
            entry: None,
            began: clock::now(),
            expires: Instant::default(),
            next_renewal: Instant::default(),
        }
    }

    pub fn is_tracked(&self) -> bool {
        self.entry.is_some()
    }

    /// The process was stopped for so long that the entry may have gone by our own fault.
    fn has_lapsed(&self) -> bool {
        self.flow.transport == Transport::Tcp && clock::now() >= self.expires
    }

    pub fn flow(&self) -> &Flow {
        &self.flow
    }

    pub fn next_renewal(&self) -> Instant {
        self.next_renewal
    }

    /// Puts the next look off until the pass ends, and gives that time. `None` if it has ended.
    pub fn let_run_out(&mut self, now: Instant) -> Option<Instant> {
        (now < self.expires).then(|| {
            self.next_renewal = self.expires;
            self.expires
        })
    }
}

/// How long conntrack keeps an idle UDP flow: a brief or unanswered one, and a stream.
#[derive(Default)]
pub(super) struct UdpTimeouts {
    times: [Duration; 2],
    read_again: Instant,
}

impl UdpTimeouts {
    fn get(&mut self, is_stream: bool) -> Duration {
        const FRESH: Duration = Duration::from_secs(1);
        if clock::now() >= self.read_again {
            self.read_again = clock::now() + FRESH;
            self.times = [("", 30), ("_stream", 120)].map(|(suffix, default)| {
                let seconds =
                    sysctl::number(&format!("netfilter/nf_conntrack_udp_timeout{suffix}"));
                Duration::from_secs(seconds.unwrap_or(default).max(1))
            });
        }
        self.times[usize::from(is_stream)]
    }
}

impl Network {
    /// Whether a connection that we take from the kernel needs a pass. Even where the firewall is
    /// skipped, it may have been translated.
    pub fn needs_pass(&self, ipv6: bool) -> bool {
        let matters = |rules: &Rules| rules.tracks(ipv6) || rules.hidden_translation().is_some();
        self.screens() || self.rules().map_or(true, matters)
    }

    fn rules(&self) -> Result<&Rules, Reason> {
        let rules = self.firewall.rules().as_ref();
        rules.map_err(|&errno| Unavailable::Firewall(errno).into())
    }

    fn look_up(&mut self, flow: &Flow) -> Result<Option<Entry>, Reason> {
        self.open_conntrack();
        let conntrack = self.firewall.conntrack().as_ref().map_err(|&errno| errno);
        (conntrack.and_then(|it| it.entry(flow)))
            .map_err(|errno| Reason::System("asking conntrack", errno))
    }

    /// Fails if a rule that we have yet to read has translated the connection of `fd`.
    pub fn check_late_translation(&mut self, fd: RawFd, flow: &Flow) -> Result<(), Reason> {
        let ipv6 = flow.local.is_ipv6();
        let level = if ipv6 { libc::SOL_IPV6 } else { libc::SOL_IP };
        // This option fails for a connection without an entry, and loads no module to find out.
        let has_entry = || kernel::option(fd, level, libc::SO_ORIGINAL_DST, &mut [0; 28]).is_ok();
        match !self.tracks(ipv6) && has_entry() {
            true => self.look_up(flow)?.map_or(Ok(()), |it| check_plain(&it)),
            false => Ok(()),
        }
    }

    /// Reads the flow's entry, and fails if only the kernel can carry such a flow.
    pub fn consult_conntrack(&mut self, pass: &mut Pass) -> Result<(), Reason> {
        let rules = self.rules()?;
        // Where the rules are obeyed, judging the flow finds such a rule if it fits.
        let hidden = (!settings::current().obeys_firewall()).then(|| rules.hidden_translation());
        hidden.flatten().map_or(Ok(()), Err)?;
        if !rules.tracks(pass.flow.local.is_ipv6()) {
            pass.entry = None;
            return Ok(());
        }
        let found = self.look_up(&pass.flow)?;
        pass.entry = match (found, pass.entry, self.firewall.conntrack()) {
            (None, Some(old), Ok(conntrack)) if pass.has_lapsed() => {
                let created = conntrack.create(&pass.flow, &old, TCP_LEASE);
                created.ok().map(|()| old)
            }
            _ => found,
        };
        pass.entry.iter().try_for_each(check_plain)?;
        match pass.entry {
            // Conntrack has picked the connection up from one side's segments.
            Some(entry) if pass.flow.transport == Transport::Tcp && !entry.tracking.replied => {
                Err(Objection::Untracked.into())
            }
            _ => Ok(()),
        }
    }

    fn judge(&self, pass: &Pass, direction: Direction, interface: u32) -> Result<(), Reason> {
        if !settings::current().obeys_firewall() {
            return Ok(());
        }
        Ok(self.rules()?.judge(&Packets {
            flow: pass.flow,
            direction,
            interface: self.interface(interface).ok_or(Reason::NoDevice)?,
            tracking: pass.entry.map(|entry| entry.tracking),
            owner: pass.owner,
        })?)
    }

    pub fn judge_departure(&self, pass: &Pass, interface: u32) -> Result<(), Reason> {
        self.judge(pass, Direction::Outbound, interface)
    }

    /// `way_out` is the interface of the route back to the peer.
    pub(super) fn judge_arrival(
        &self,
        pass: &Pass,
        interface: u32,
        way_out: Option<u32>,
    ) -> Result<(), Reason> {
        self.judge(pass, inbound(interface, way_out), interface)
    }

    fn passes_start(&self, flow: Flow, direction: Direction, interface: u32) -> bool {
        let (Ok(rules), Some(interface)) = (self.rules(), self.interface(interface)) else {
            return false;
        };
        let tracking = Tracking {
            ours: direction == Direction::Outbound,
            ..Tracking::default()
        };
        let packets = Packets {
            flow,
            direction,
            interface,
            tracking: self.tracks(flow.local.is_ipv6()).then_some(tracking),
            owner: (geteuid().as_raw(), getegid().as_raw()),
        };
        rules.judge_first(&packets).is_ok()
    }

    /// Whether the rules are sure to let a peer start `flow`.
    pub fn admits(&self, flow: Flow, interface: u32) -> bool {
        self.passes_start(flow, inbound(interface, self.way_back(&flow)), interface)
    }

    /// Whether they are sure to let us start it in the peer's name, through loopback.
    pub fn admits_replayed(&self, flow: Flow) -> bool {
        let (local, remote) = (flow.remote, flow.local);
        self.passes_start(flow, Direction::Inbound(WayBack::Same), LOOPBACK)
            && self.passes_start(
                Flow {
                    local,
                    remote,
                    ..flow
                },
                Direction::Outbound,
                LOOPBACK,
            )
    }

    /// Whether the kernel may have, through loopback, a packet that came by one of our links.
    pub(super) fn admits_stray(&self, opening: Opening) -> bool {
        let flow = flow_of(opening);
        (self.links.iter()).all(|link| self.admits(flow, link.interface().index))
            && self.admits_replayed(flow)
            // The rest of the handshake would not get past our flow rule.
            && !(opening.is_tcp && self.claims_connection(flow.local, flow.remote))
    }

    /// Whether the rules are sure to pass what we give the kernel in the name of the flow's peer.
    pub fn passes_loopback(&mut self, mut pass: Pass) -> bool {
        if self.consult_conntrack(&mut pass).is_err()
            || self.judge_arrival(&pass, LOOPBACK, Some(LOOPBACK)).is_err()
        {
            return false;
        }
        std::mem::swap(&mut pass.flow.local, &mut pass.flow.remote);
        pass.entry
            .iter_mut()
            .for_each(|it| it.tracking.ours ^= true);
        self.judge_departure(&pass, LOOPBACK).is_ok()
    }

    /// The interface by which an answer to the flow would leave. Opens no link there.
    pub fn way_back(&self, flow: &Flow) -> Option<u32> {
        let query = RouteQuery {
            source: Some(flow.local.ip()).filter(|local| !local.is_multicast()),
            ..RouteQuery::to(flow.remote.ip())
        };
        Some(self.host.as_ref()?.route(&query).ok()?.interface)
    }

    /// The links on which the flow may be steered. Fails if there is none.
    pub fn entrances(&self, pass: &Pass, way_out: Option<u32>) -> Result<Vec<u32>, Reason> {
        let (mut passed, mut objection) = (Vec::new(), Reason::NoDevice);
        for interface in self.links.iter().map(|link| link.interface().index) {
            match self.judge_arrival(pass, interface, way_out) {
                Ok(()) => passed.push(interface),
                Err(reason) if objection == Reason::NoDevice || way_out == Some(interface) => {
                    objection = reason;
                }
                Err(_) => {}
            }
        }
        (!passed.is_empty()).then_some(passed).ok_or(objection)
    }

    /// Judges both directions of a connection that is routed by `query`, and gives its entrances.
    pub fn judge_connection(
        &mut self,
        engine: &mut Engine,
        pass: &mut Pass,
        query: RouteQuery,
    ) -> Result<Vec<u32>, Reason> {
        self.consult_conntrack(pass)?;
        if clock::now() >= pass.next_renewal && pass.expires != Instant::default() {
            self.renew(pass);
        }
        let route = match self.route(engine, query) {
            // As on Linux, it waits for a route. Until then the kernel cannot take it, so what the
            // rules object to is left to its frozen socket, which discards it.
            Err(Reason::NoRoute(_)) => return Ok(self.entrances(pass, None).unwrap_or_default()),
            route => route?,
        };
        let way_out = engine.links.interface_of(&route).ok_or(Reason::NoDevice)?;
        self.judge_departure(pass, way_out)?;
        let entrances = self.entrances(pass, Some(way_out))?;
        let detours = self
            .detours
            .between(pass.flow.local.ip(), pass.flow.remote.ip());
        for interface in detours
            .chain([way_out])
            .filter(|it| !entrances.contains(it))
        {
            self.judge_arrival(pass, interface, Some(way_out))?;
        }
        self.watch_links_other_than(&entrances);
        Ok(entrances)
    }

    /// Gives the pass another while, and says how long. Leaves its entry alone.
    pub fn prolong(&mut self, pass: &mut Pass) -> Duration {
        let time = match (pass.flow.transport, pass.entry) {
            (Transport::Tcp, _) => TCP_LEASE,
            (Transport::Udp, Some(entry)) => self.udp_timeouts.get(entry.is_assured()),
            (Transport::Udp, None) => UNTRACKED_UDP,
        };
        let now = clock::now();
        (pass.expires, pass.next_renewal) = (now + time, now + time / RENEWALS);
        self.plan_audit(pass.next_renewal);
        time
    }

    /// Keeps the pass and its entry for another while.
    pub fn renew(&mut self, pass: &mut Pass) {
        if pass.flow.transport == Transport::Tcp || clock::now() > pass.began + UDP_STREAM {
            pass.entry.iter_mut().for_each(Entry::assure);
        }
        let time = self.prolong(pass) + MARGIN;
        if let (Ok(conntrack), Some(entry)) = (self.firewall.conntrack(), &pass.entry)
            && let Err(errno) = conntrack.renew(&pass.flow, entry, time)
        {
            tracing::debug!("conntrack will not keep {:?}: {errno}", pass.flow);
            self.doubts.add_flows([pass.flow]);
        }
    }

    /// For a connection that the kernel is about to carry again. Its entry's sequence numbers are
    /// stale, which would have conntrack time it out as stalled, and only a new entry has none.
    pub(super) fn return_entry(&self, pass: &Pass) {
        if let (Ok(conntrack), Some(entry)) = (self.firewall.conntrack(), &pass.entry)
            && check_plain(entry).is_ok()
        {
            let created = match conntrack.delete(&pass.flow) {
                // Whoever deleted it wants the rules to judge the flow anew.
                Err(Errno::NOENT) if !pass.has_lapsed() => Ok(()),
                _ => conntrack.create(&pass.flow, entry, TCP_LEASE),
            };
            if let Err(errno) = created {
                tracing::warn!("conntrack will not take {:?} back: {errno}", pass.flow);
            }
        }
    }

    /// Gives a connection from before the firewall an entry, without which conntrack would find
    /// the segments that we replay invalid. Says whether there is one to [`Self::recall_entry`].
    pub(super) fn lend_entry(&self, flow: &Flow) -> bool {
        let conntrack = self.firewall.conntrack().as_ref();
        self.tracks(flow.local.is_ipv6())
            && conntrack.is_ok_and(|it| it.create(flow, &Entry::ESTABLISHED, MARGIN).is_ok())
    }

    /// The rules then judge the connection's next segment, as they would have on Linux.
    pub(super) fn recall_entry(&self, flow: &Flow) {
        let _ = self.firewall.conntrack().as_ref().map(|it| it.delete(flow));
    }

    /// For a connection that has ended in our stack.
    pub(super) fn close_entry(&self, pass: &Pass) {
        if let (Ok(conntrack), true) = (self.firewall.conntrack(), pass.is_tracked()) {
            let _ = conntrack.close(&pass.flow, TCP_AFTER_CLOSE);
        }
    }
}

pub(super) fn flow_of(opening: Opening) -> Flow {
    let transport = match opening.is_tcp {
        true => Transport::Tcp,
        false => Transport::Udp,
    };
    Flow::new(transport, (opening.destination, opening.source))
}

fn inbound(interface: u32, way_out: Option<u32>) -> Direction {
    Direction::Inbound(match way_out {
        Some(way_out) if way_out == interface => WayBack::Same,
        Some(_) => WayBack::Elsewhere,
        None => WayBack::Unroutable,
    })
}

/// Fails if only the kernel can carry the flow of this entry.
pub fn check_plain(entry: &Entry) -> Result<(), Reason> {
    match (entry.translated, entry.helped) {
        (true, _) => Err(Reason::Translated),
        (_, true) => Err(Reason::Helped),
        _ => Ok(()),
    }
}
