//! Hand-overs and adoptions at random moments in two-way transfers with a kernel peer.

mod stream;
pub(crate) mod subject;

use crate::Test;
use sidewire_tests::{Lab, Program, TIME_LIMIT, accelerated, counters, drivers, product, setting};
use std::net::{IpAddr, SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::sync::atomic::AtomicBool;
use std::{env, fs, thread};
use stream::{End, Totals};

/// The first argument with which this program is started again, under sidewire.
pub(crate) const AS_SUBJECT: &str = "--as-subject";
/// How many hand-overs, each followed by an adoption, the tests here make between them.
const MOVES: &str = "TEST_MOVES";
/// Chooses the sizes, the pauses and the moments.
const SEED: &str = "TEST_SEED";

const CONNECTIONS: usize = 12;
const FIRST_PORT: u16 = 7100;

/// The first of [`drivers`] gets a link with offloads and one without, and so does the last.
pub(crate) const TESTS: &[Test] = &[
    ("stress::offloads_on", || stress(&drivers()[0], true, 0)),
    ("stress::offloads_off", || {
        stress(&drivers().pop().unwrap(), false, 0)
    }),
    ("stress::offloads_on_under_loss", || {
        stress(&drivers().pop().unwrap(), true, 2)
    }),
    ("stress::offloads_off_under_loss", || {
        stress(&drivers()[0], false, 2)
    }),
];

/// The connections take the families, and the two ways to connect, in turn.
struct Route {
    subject_listens: bool,
    /// The listener's address, as the subject writes it.
    address: SocketAddr,
}

impl Route {
    fn of(index: usize, [near, far]: [[IpAddr; 2]; 2]) -> Self {
        let subject_listens = index % 2 == 1;
        let ip = match (index % 3, if subject_listens { near } else { far }) {
            (0, [ipv4, _]) => ipv4,
            (1, [IpAddr::V4(ipv4), _]) => ipv4.to_ipv6_mapped().into(),
            (_, [_, ipv6]) => ipv6,
        };
        Self {
            subject_listens,
            address: (ip, FIRST_PORT + index as u16).into(),
        }
    }

    fn on_the_wire(&self) -> SocketAddr {
        (self.address.ip().to_canonical(), self.address.port()).into()
    }
}

fn stress(driver: &str, offloads: bool, loss_percent: u32) {
    product();
    let lab = Lab::new().unwrap();
    lab.set_offloads(offloads).unwrap();
    // Each move copies the queues, and Linux would let them grow to many megabytes.
    for limits in ["tcp_rmem", "tcp_wmem"] {
        let path = format!("/proc/sys/net/ipv4/{limits}");
        let limit = || fs::write(&path, "4096 131072 524288");
        lab.near.run(limit).unwrap();
    }
    let seed = setting(SEED, 1) ^ u64::from(loss_percent << 17 | u32::from(offloads) << 16);
    let rounds = setting(MOVES, 480).div_ceil((TESTS.len() * CONNECTIONS) as u64);
    let (subject, peers) = connect(&lab, driver, seed, rounds);
    if loss_percent > 0 {
        lose(&lab, loss_percent);
    }
    let totals = converse(&lab, &subject, peers, seed, rounds);
    let report = subject.succeed();
    let moves = rounds * CONNECTIONS as u64;
    assert!(report.contains(&format!("{moves} each way\n")), "{report}");
    for (index, Totals { sent, received }) in totals.iter().enumerate() {
        let mirrored = format!("connection {index} sent {received} and received {sent}\n");
        assert!(report.contains(&mirrored), "not {mirrored}{report}");
    }
    let resent = counters(&lab.far).tcp_retransmitted;
    assert!(loss_percent == 0 || resent > 0, "nothing was lost");
    let bytes: u64 = totals.iter().map(|end| end.sent + end.received).sum();
    println!(
        "{moves} hand-overs, {moves} adoptions, {bytes} bytes, {resent} segments resent by the peer"
    );
}

fn connect(lab: &Lab, driver: &str, seed: u64, rounds: u64) -> (Program, Vec<TcpStream>) {
    let hosts = [&lab.near, &lab.far].map(|host| [host.ipv4().into(), host.ipv6().into()]);
    let routes: Vec<_> = (0..CONNECTIONS)
        .map(|index| Route::of(index, hosts))
        .collect();
    let listen = |route: &Route| {
        let bind = || TcpListener::bind(route.on_the_wire()).unwrap();
        (!route.subject_listens).then(|| lab.far.run(bind))
    };
    let listeners: Vec<_> = routes.iter().map(listen).collect();
    let mut command = accelerated(driver, env::current_exe().unwrap());
    command
        .args([AS_SUBJECT, &seed.to_string(), &rounds.to_string()])
        .args(hosts.as_flattened().iter().map(IpAddr::to_string));
    // So that a failure shows why a connection stayed with the kernel.
    let level = env::var("SIDEWIRE_LOG").unwrap_or("info".into());
    let subject = Program::start(&lab.near, command.env("SIDEWIRE_LOG", level));
    subject.wait_for_output("listening");
    let join = |(route, listener): (&Route, Option<TcpListener>)| match listener {
        Some(listener) => listener.accept().unwrap().0,
        None => lab
            .far
            .run(|| TcpStream::connect(route.on_the_wire()).unwrap()),
    };
    let peers = routes.iter().zip(listeners).map(join).collect();
    (subject, peers)
}

/// Loses frames in both directions. A drop on the way out would be reported to the peer's TCP,
/// which would not count the segment as sent, so those frames go to nobody's address instead.
fn lose(lab: &Lab, percent: u32) {
    let device = &lab.far.interface().name;
    let some = format!("meta l4proto tcp numgen random mod 100 < {percent}");
    let rules = format!(
        "table netdev loss {{
            chain in {{ type filter hook ingress device {device} priority 0; {some} drop; }}
            chain out {{ type filter hook egress device {device} priority 0; {some} ether daddr set 02:00:00:00:00:99; }}
        }}"
    );
    let nft = Program::start(
        &lab.far,
        Command::new("/usr/sbin/nft").args(["-f", "/dev/stdin"]),
    );
    nft.tell(&rules);
    nft.succeed();
}

/// Plays the far end of every connection until the subject has ended them.
fn converse(
    lab: &Lab,
    subject: &Program,
    peers: Vec<TcpStream>,
    seed: u64,
    rounds: u64,
) -> Vec<Totals> {
    let ends = peers.into_iter().enumerate();
    let ends: Vec<_> = ends
        .map(|(index, peer)| End::new(peer, seed, index, false))
        .collect();
    let never = AtomicBool::new(false);
    thread::scope(|scope| {
        let running: Vec<_> = ends
            .iter()
            .map(|end| scope.spawn(|| end.run(&never)))
            .collect();
        let _unblock = Abandon(&ends);
        subject.tell("start");
        for round in 0..rounds {
            subject.wait_for_output(&format!("round {round}\n"));
        }
        for round in 0..rounds {
            subject.wait_for_output(&format!("forking {round}\n"));
        }
        subject.wait_for_output("no stream has stalled");
        let while_shared = counters(&lab.near).kernel_packets();
        assert!(while_shared >= rounds, "the kernel carried nothing");
        assert_accelerated_again(lab, &ends);
        subject.tell("stop");
        assert!(
            subject.process.wait(TIME_LIMIT).unwrap().is_some(),
            "the streams never ended"
        );
        running.into_iter().map(|end| end.join().unwrap()).collect()
    })
}

/// Every connection must move bytes both ways while the kernel counts nothing.
fn assert_accelerated_again(lab: &Lab, ends: &[End]) {
    // Until it is emptied, a frozen socket may send again what it had sent before its adoption.
    let queues_are_empty = || {
        let sockets = sidewire_tests::run(&lab.near, "ss -Htn state established");
        let mut queues = sockets.lines().map(|line| line.split_whitespace().nth(1));
        queues.all(|sent| sent == Some("0"))
    };
    sidewire_tests::wait_until("the kernel holds nothing to send", queues_are_empty);
    let before = counters(&lab.near);
    let earlier: Vec<_> = ends.iter().map(End::totals).collect();
    sidewire_tests::wait_until("every connection has made progress", || {
        ends.iter()
            .zip(&earlier)
            .all(|(end, earlier)| end.is_past(earlier))
    });
    let seen = counters(&lab.near) - before;
    assert!(
        seen.kernel_packets() == 0,
        "the kernel carried traffic: {seen:?}"
    );
}

/// Ends the peer's blocked calls when a test fails.
struct Abandon<'a>(&'a [End]);

impl Drop for Abandon<'_> {
    fn drop(&mut self) {
        if thread::panicking() {
            self.0.iter().for_each(End::abandon);
        }
    }
}
