//! Two stacks, a program on each, and the link between them.

use super::link::{Conditions, Link, pick};
use super::program::{Plan, Program};
use fastrand::Rng;
use sidewire_stack::{
    Binding, Config, Event, Instant, ListenerId, Stack, TcpOptions, TcpState, Token,
};
use sidewire_stack_harness::packet;
use sidewire_stack_harness::wire::Capture;
use std::fmt;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::net::SocketAddr;
use std::time::Duration;

const LISTENER: Token = Token(0);
const CONNECTION: Token = Token(1);
const DAY: u64 = 86_400_000_000_000;

#[derive(Clone, Debug, Default)]
pub(crate) struct Scenario {
    pub(crate) plans: [Plan; 2],
    /// From each host to the other.
    pub(crate) links: [Conditions; 2],
    pub(crate) ipv6: bool,
    /// Both ends connect, and neither listens.
    pub(crate) simultaneous: bool,
    /// The wire is often busy, at times down, and its MTU changes.
    pub(crate) fickle_wire: bool,
    /// Each connection is often exported and imported again.
    pub(crate) moving: bool,
    /// Each connection often moves, whole, to its host's other stack.
    pub(crate) migrating: bool,
    /// Options that the link blanks in each SYN, as a peer without them would.
    pub(crate) hidden_options: &'static [u8],
    /// This host's sequence numbers start just short of this one.
    pub(crate) wrap: Option<(usize, u32)>,
    /// Both stacks are at their limit on memory.
    pub(crate) starved: bool,
    /// No short way is tried.
    pub(crate) general_ways: bool,
}

impl Scenario {
    fn addresses(&self) -> [SocketAddr; 2] {
        match self.ipv6 {
            true => ["[fd00::1]:40000", "[fd00::2]:80"],
            false => ["10.0.0.1:40000", "10.0.0.2:80"],
        }
        .map(|address| address.parse().unwrap())
    }

    /// Initial sequence numbers follow the clock, so the starting time decides where they wrap.
    fn start(&self, configs: &[Config; 2], rng: &mut Rng) -> u64 {
        let start = DAY + rng.u64(..100 * DAY);
        let Some((side, boundary)) = self.wrap else {
            return start;
        };
        let is_passive = side == 1 && !self.simultaneous;
        let now = Instant::from_nanos(start + u64::from(is_passive) * self.links[0].delay);
        let (addresses, mut wire) = (self.addresses(), Capture::new());
        let (local, remote) = (addresses[side], addresses[1 - side]);
        let mut stack = Stack::new(configs[side].clone(), now);
        (stack.connect(now, local, remote, &TcpOptions::default(), CONNECTION)).unwrap();
        stack.transmit(now, &mut wire);
        let initial = packet::segment_mut(&mut wire.packets[0]).seq_number().0 as u32;
        let wanted = boundary.wrapping_sub(rng.u32(..self.plans[side].length as u32 + 3));
        start + 64 * u64::from(wanted.wrapping_sub(initial))
    }

    pub(crate) fn random(rng: &mut Rng) -> Self {
        Self {
            plans: [Plan::random(rng), Plan::random(rng)],
            links: [Conditions::random(rng), Conditions::random(rng)],
            ipv6: rng.bool(),
            simultaneous: rng.u8(..10) == 0,
            fickle_wire: rng.u8(..4) == 0,
            moving: rng.u8(..4) == 0,
            hidden_options: pick::<&[u8]>(rng, &[&[], &[], &[], &[], &[3], &[4], &[8], &[3, 4, 8]]),
            wrap: (rng.u8(..3) == 0).then(|| (rng.usize(..2), pick(rng, &[0, 1 << 31]))),
            starved: rng.u8(..8) == 0,
            migrating: rng.u8(..3) == 0,
            general_ways: false,
        }
    }
}

pub(crate) struct Host {
    pub(crate) stack: Stack,
    /// The stack that the connection is not in.
    spare: Stack,
    pub(crate) program: Program,
    wire: Capture,
    inbound: Link,
    listener: Option<ListenerId>,
    pub(crate) finishes: u32,
    /// A bit for each half of the sequence space in which it has sent data.
    pub(crate) halves_used: u8,
}

pub(crate) struct World {
    pub(crate) hosts: [Host; 2],
    pub(crate) start: u64,
    /// Of each packet sent so far, with its time.
    pub(crate) digests: Vec<u64>,
    scenario: Scenario,
    is_traced: bool,
    now: u64,
    rng: Rng,
}

impl World {
    pub(crate) fn new(scenario: &Scenario, mut rng: Rng) -> Self {
        let configs = [0, 1].map(|_| Config {
            secret: rng.u128(..).to_ne_bytes(),
            may_grow: [|_| true, |_| false][usize::from(scenario.starved)],
            ..Config::default()
        });
        let start = scenario.start(&configs, &mut rng);
        let hosts = [0, 1].map(|side| Host {
            stack: Stack::new(configs[side].clone(), Instant::from_nanos(start)),
            spare: Stack::new(configs[side].clone(), Instant::from_nanos(start)),
            program: Program::new(scenario.plans[side].clone(), scenario.general_ways),
            wire: Capture {
                longest_burst: pick(&mut rng, &[0, 0, 9000, 65_522]),
                ..Capture::new()
            },
            inbound: Link::new(scenario.links[1 - side]),
            listener: None,
            finishes: 0,
            halves_used: 0,
        });
        let mut world = Self {
            hosts,
            start,
            digests: Vec::new(),
            scenario: scenario.clone(),
            is_traced: std::env::var_os("SIMULATION_TRACE").is_some(),
            now: start,
            rng,
        };
        world.open();
        world
    }

    fn open(&mut self) {
        let [client, server] = self.scenario.addresses();
        self.hosts[0].connect(self.now, client, server);
        match self.scenario.simultaneous {
            true => self.hosts[1].connect(self.now, server, client),
            false => self.hosts[1].listen(server),
        }
    }

    /// Runs until no packet, timer or program has anything left to do.
    pub(crate) fn run(&mut self) {
        loop {
            self.turn(0);
            self.turn(1);
            let next = self.hosts.iter().filter_map(|host| host.next(self.now));
            let Some(next) = next.min() else { return };
            self.now = self.now.max(next);
            assert!(self.now < self.start + DAY, "still busy after a day");
        }
    }

    /// Closes what is still open, lets that run its course, and gives the stacks.
    pub(crate) fn close(mut self) -> [Stack; 2] {
        let now = Instant::from_nanos(self.now);
        for host in &mut self.hosts {
            if let Some(id) = host.program.id.take() {
                host.stack.close(now, id);
            }
            if let Some(listener) = host.listener.take() {
                host.stack.close_listener(now, listener);
            }
        }
        self.run();
        self.hosts.map(|host| host.stack)
    }

    fn turn(&mut self, side: usize) {
        let (host, rng) = (&mut self.hosts[side], &mut self.rng);
        if self.scenario.fickle_wire {
            host.wire.room = rng.usize(..6);
            host.wire.is_down = rng.u8(..50) == 0;
            if rng.u8(..) == 0 {
                host.wire.path.mtu = pick(rng, &[1280, 1500, 9000]);
            }
        }
        host.wire.hint = host.wire.path.mtu as u64;
        if self.scenario.moving && rng.u8(..50) == 0 {
            host.move_connection(Instant::from_nanos(self.now));
        }
        host.turn(self.now, self.scenario.migrating, rng);
        let is_stuck = host.stack.next_deadline().is_none() && !host.stack.has_output();
        let is_done = host.stack.is_flushed() && !host.stack.has_lingering_ports();
        assert!(!is_stuck || is_done, "no timer: {self:?}");
        for mut packet in std::mem::take(&mut self.hosts[side].wire.packets) {
            self.hosts[side].note_half(&mut packet);
            let hasher = BuildHasherDefault::<DefaultHasher>::default();
            self.digests.push(hasher.hash_one((self.now, &packet)));
            if self.is_traced {
                let time = Duration::from_nanos(self.now - self.start);
                println!(
                    "{time:?} host {side} {}",
                    sidewire_stack_harness::notation::parse(&packet)
                );
            }
            hide_options(&mut packet, self.scenario.hidden_options);
            self.hosts[1 - side]
                .inbound
                .send(self.now, packet, &mut self.rng);
        }
    }
}

impl fmt::Debug for World {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.hosts
            .iter()
            .try_for_each(|Host { stack, program, .. }| {
                let info = program
                    .id
                    .map(|id| stack.info(Instant::from_nanos(self.now), id));
                write!(out, "\n{info:?}\n{:?}", stack.counters())
            })
    }
}

impl Host {
    fn connect(&mut self, now: u64, local: SocketAddr, remote: SocketAddr) {
        let (now, options) = (Instant::from_nanos(now), &self.program.plan.options);
        let id = self.stack.connect(now, local, remote, options, CONNECTION);
        self.program.id = Some(id.unwrap());
    }

    fn note_half(&mut self, packet: &mut [u8]) {
        let mut segment = packet::segment_mut(packet);
        if !segment.payload_mut().is_empty() {
            self.halves_used |= 1 << u8::from(segment.seq_number().0 < 0);
        }
    }

    fn move_connection(&mut self, now: Instant) {
        let is_live = |id: &_| self.stack.state(*id) != TcpState::Closed;
        if let Some(id) = self.program.id.filter(is_live)
            && let Some(snapshot) = self.stack.snapshot(now, id)
        {
            self.stack.forget(id);
            let imported =
                self.stack
                    .import(now, &snapshot, &self.program.plan.options, CONNECTION);
            self.program.id = Some(imported.unwrap());
            self.program.edges |= self.stack.readiness(imported.unwrap());
        }
    }

    /// Moves the connection to the spare stack, at one call in ten.
    fn migrate(&mut self, now: Instant, rng: &mut Rng) {
        let Some(id) = self.program.id.filter(|_| rng.u8(..10) == 0) else {
            return;
        };
        let info = self.stack.info(now, id);
        let moved = self.stack.take_connection(id);
        std::mem::swap(&mut self.stack, &mut self.spare);
        let id = self.stack.put_connection(now, moved);
        self.program.id = Some(id);
        assert_eq!(self.stack.info(now, id), info);
        // Resets and SYN-ACKs belong to no connection. They are lost, as the link may lose them.
        let (old, mut wire) = (&mut self.spare, Capture::new());
        old.transmit(now, &mut wire);
        assert!(!old.has_connections() && !old.has_lingering_ports());
        assert_eq!((old.poll_event(), old.next_deadline()), (None, None));
    }

    fn listen(&mut self, address: SocketAddr) {
        let binding = Binding {
            address,
            v6_only: false,
            interface: None,
        };
        let options = &self.program.plan.options;
        self.listener = Some(self.stack.listen(binding, 1, options, LISTENER));
    }

    fn turn(&mut self, now: u64, migrating: bool, rng: &mut Rng) {
        let at = Instant::from_nanos(now);
        while let Some(packet) = self.inbound.receive(now) {
            self.program.deliver(at, &mut self.stack, &packet);
        }
        self.stack.handle_timeouts(at);
        loop {
            if migrating {
                self.migrate(at, rng);
            }
            self.take_events(at);
            if !self.program.step(now, &mut self.stack, &mut self.wire, rng) {
                self.stack.transmit(at, &mut self.wire);
                // Now and then: neither doing so nor leaving it may change anything.
                if now.is_multiple_of(3) {
                    self.stack.catch_up();
                }
                if !self.take_events(at) {
                    return;
                }
            }
        }
    }

    fn take_events(&mut self, now: Instant) -> bool {
        let mut any = false;
        while let Some(event) = self.stack.poll_event() {
            any = true;
            match event {
                Event::Ready {
                    token: LISTENER, ..
                } => {
                    let listener = self.listener.take().unwrap();
                    self.program.id = self.stack.accept(listener, CONNECTION);
                    self.stack.close_listener(now, listener);
                }
                Event::Ready { edges, .. } => self.program.edges |= edges,
                Event::Urgent(_) => panic!("neither end sends urgent data"),
                Event::Finished(_) => self.finishes += 1,
            }
        }
        any
    }

    fn next(&self, now: u64) -> Option<u64> {
        let times = [
            self.inbound.next_arrival(),
            self.stack.next_deadline().map(Instant::as_nanos),
            self.stack.has_output().then_some(now + 2_000),
            self.program.resting_until,
        ];
        times.into_iter().flatten().min()
    }
}

/// Overwrites options of a SYN with NOPs, and mends the checksum.
fn hide_options(packet: &mut [u8], kinds: &[u8]) {
    let mut segment = packet::segment_mut(packet);
    if !segment.syn() {
        return;
    }
    let mut options = segment.options_mut();
    while let [kind, ..] = *options {
        let option;
        (option, options) = options.split_at_mut(if kind == 1 { 1 } else { options[1].into() });
        if kinds.contains(&kind) {
            option.fill(1);
        }
    }
    packet::seal(packet);
}
