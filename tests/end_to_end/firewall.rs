//! A host with a firewall, as its user meets it: what passes, what `stat` says, and `--firewall`.

use std::io::{ErrorKind, Read};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::process::Command;
use std::time::Duration;

use sidewire_tests::{
    Counters, Firewall, GUARDED_PORTS, Lab, Program, Protocol, TIME_LIMIT, assert_bypassed,
    assert_bypassed_since, counters, lab, run, sidewire, wait_until,
};

use crate::conversation::{FRAMES, ROUNDS, converse};
use crate::launcher::assert_refused;
use crate::puppet::{Puppet, assert_accelerated, assert_reason, socket};
use crate::rig::{PORT, Setup, address, dial};
use crate::{Cases, cases, subject};

pub(crate) const ONCE: Cases<fn()> = cases![a_bad_value_is_named];
pub(crate) const ON_EACH_DRIVER: Cases<fn(&Setup)> = cases![
    sockperf_server_is_accelerated,
    subscriber_is_accelerated,
    a_closed_port_stays_closed,
    an_adopted_connection_shows_in_ss,
    stat_names_a_translation,
    stat_names_the_chain_of_a_rule,
    stat_names_a_qdisc,
    skip_passes_a_closed_port,
    skip_keeps_a_redirected_connection,
    a_killed_process_leaves_no_established_entry,
    answers_by_an_excluded_link_are_handed_back,
];

const GUARDED_PORT: u16 = *GUARDED_PORTS.start();
/// Redirected to [`PORT`].
const PUBLIC_PORT: u16 = 80;

/// `program` under `sidewire run`, with more `flags`.
fn launch(setup: &Setup, flags: &str, program: &str) -> Command {
    let (usual, mut command) = (setup.accelerated(program), sidewire());
    command.arg("run").args(flags.split_whitespace());
    command.args(usual.get_args().skip(1));
    command
}

fn puppet(setup: &Setup, lab: &Lab, flags: &str) -> Puppet {
    let command = launch(setup, flags, subject::path().to_str().unwrap());
    Puppet::start_as(&lab.near, command)
}

/// Has the puppet listen on `port`, and echo a connection that the far host makes to `dialled`.
fn serve(puppet: &Puppet, lab: &Lab, port: u16, dialled: u16) -> (i32, [TcpStream; 1]) {
    let listener = puppet.order(format_args!("listen 0.0.0.0:{port}"));
    let peer = dial(&lab.far, (lab.near.ipv4(), dialled).into());
    let fd = puppet.order(format_args!("accept {listener}"));
    puppet.order(format_args!("echo {fd}"));
    (fd, [peer])
}

/// What the near kernel counts during a conversation.
fn talk(lab: &Lab, peer: &[TcpStream]) -> Counters {
    let earlier = counters(&lab.near);
    converse(peer, ROUNDS);
    counters(&lab.near) - earlier
}

#[track_caller]
fn assert_talks_past_the_kernel(lab: &Lab, peer: &[TcpStream]) {
    let earlier = counters(&lab.near);
    converse(peer, ROUNDS);
    assert_bypassed_since(&lab.near, earlier, FRAMES);
}

#[track_caller]
fn assert_left_to_the_kernel(puppet: &Puppet, fd: i32, cause: &str) {
    let has_moved = |report: &_| socket(report, fd)["accelerated"] == false;
    assert_reason(&puppet.stat_when("the kernel has it", has_moved), fd, cause);
}

fn redirect(lab: &Lab) {
    let rule = format!("tcp dport {PUBLIC_PORT} redirect to :{PORT}");
    let chain = format!("chain redirects {{ type nat hook prerouting priority dstnat; {rule}; }}");
    run(&lab.near, &format!("nft table ip public {{ {chain}; }}"));
}

fn sockperf_server_is_accelerated(setup: &Setup) {
    let lab = setup.lab();
    let firewall = Firewall::load(&lab.near);
    let place = format!("--tcp --ip {} --port {PORT}", lab.near.ipv4());
    let mut sockperf = setup.accelerated("sockperf");
    let server = Program::start(&lab.near, sockperf.arg("server").args(place.split(' ')));
    server.wait_for_port(Protocol::Tcp, PORT);
    let client = format!("sockperf ping-pong --data-integrity --time 1 --mps 20000 {place}");
    let report = run(&lab.far, &client);
    assert!(!report.to_lowercase().contains("error"), "{report}");
    firewall.assert_bypassed(FRAMES);
    assert_eq!(
        counters(&lab.near).tcp_passive_opens,
        1,
        "the rules judged it"
    );
}

fn subscriber_is_accelerated(setup: &Setup) {
    const GROUP: Ipv4Addr = Ipv4Addr::new(239, 1, 0, 1);
    let lab = setup.lab();
    let firewall = Firewall::load(&lab.near);
    let mut command = setup.accelerated(subject::path());
    // That driver cannot share a group.
    if setup.to_string().starts_with("xdp") {
        command.env("SIDEWIRE_EXCLUSIVE_MULTICAST", "1");
    }
    let puppet = Puppet::start_as(&lab.near, command);
    let fd = puppet.order(format_args!("bind 0.0.0.0:{PORT}"));
    assert_eq!(
        puppet.order(format_args!("join {fd} {GROUP} {}", lab.near.ipv4())),
        0
    );
    puppet.order(format_args!("echo-datagrams {fd}"));

    let publisher = lab.far.run(|| UdpSocket::bind(address(&lab.far))).unwrap();
    publisher.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let tick = || {
        publisher.send_to(b"tick", (GROUP, PORT)).unwrap();
        assert_eq!(publisher.recv(&mut [0; 9]).unwrap(), 4);
    };
    // The second answer finds the neighbour resolved.
    (0..2).for_each(|_| tick());
    assert_eq!(firewall.udp_flows(), 2, "the rules judged both directions");
    let earlier = counters(&lab.near);
    (0..ROUNDS).for_each(|_| tick());
    let seen = counters(&lab.near) - earlier;
    assert!(
        seen.kernel_carried() == 0 && seen.frames() >= FRAMES,
        "{seen:?}"
    );
}

fn a_closed_port_stays_closed(setup: &Setup) {
    let lab = setup.lab();
    Firewall::load(&lab.near);
    let puppet = puppet(setup, &lab, "");
    let (_, open) = serve(&puppet, &lab, PORT, PORT);
    assert_talks_past_the_kernel(&lab, &open);
    puppet.order(format_args!("listen 0.0.0.0:{GUARDED_PORT}"));
    let closed = SocketAddr::from((lab.near.ipv4(), GUARDED_PORT));
    let limit = Duration::from_millis(500);
    let attempt = lab.far.run(|| TcpStream::connect_timeout(&closed, limit));
    assert_eq!(attempt.unwrap_err().kind(), ErrorKind::TimedOut);
}

fn an_adopted_connection_shows_in_ss(setup: &Setup) {
    let lab = setup.lab();
    Firewall::load(&lab.near);
    let puppet = puppet(setup, &lab, "");
    let (fd, peer) = serve(&puppet, &lab, PORT, PORT);
    assert_talks_past_the_kernel(&lab, &peer);
    assert_accelerated(&puppet.stat(), fd);
    let listing = run(&lab.near, "ss -Htn state established");
    assert!(
        listing.contains(&peer[0].local_addr().unwrap().to_string()),
        "{listing}"
    );
}

fn stat_names_a_translation(setup: &Setup) {
    let lab = setup.lab();
    Firewall::load(&lab.near);
    redirect(&lab);
    let puppet = puppet(setup, &lab, "");
    let (fd, peer) = serve(&puppet, &lab, PORT, PUBLIC_PORT);
    assert!(talk(&lab, &peer).tcp_in >= ROUNDS as u64);
    assert_left_to_the_kernel(&puppet, fd, "translate");
}

/// A connection is the kernel's from `change` until `undo`, and `stat` gives the `cause`.
fn moves_for_a_while(setup: &Setup, [change, undo]: [&str; 2], cause: &str) {
    let lab = setup.lab();
    let in_host = |line: &str| run(&lab.near, &line.replace("LINK", &lab.near.interface().name));
    Firewall::load(&lab.near);
    let puppet = puppet(setup, &lab, "");
    let (fd, peer) = serve(&puppet, &lab, PORT, PORT);
    assert_talks_past_the_kernel(&lab, &peer);
    in_host(change);
    assert_left_to_the_kernel(&puppet, fd, cause);
    assert!(talk(&lab, &peer).tcp_in >= ROUNDS as u64);
    in_host(undo);
    wait_until("it is accelerated again", || {
        talk(&lab, &peer).kernel_packets() == 0
    });
    assert_accelerated(&puppet.stat(), fd);
}

fn stat_names_the_chain_of_a_rule(setup: &Setup) {
    let limit = "nft table inet limits { chain throttle { type filter hook input priority 10; \
                 limit rate over 100000/second burst 1000 packets drop; }; }";
    moves_for_a_while(setup, [limit, "nft delete table inet limits"], "throttle");
}

fn stat_names_a_qdisc(setup: &Setup) {
    let shape = "tc qdisc add dev LINK root tbf rate 1gbit burst 1m latency 1s";
    moves_for_a_while(setup, [shape, "tc qdisc del dev LINK root"], "tbf");
}

fn skip_passes_a_closed_port(setup: &Setup) {
    let lab = setup.lab();
    Firewall::load(&lab.near);
    let puppet = puppet(setup, &lab, "--firewall skip");
    let (_, peer) = serve(&puppet, &lab, GUARDED_PORT, GUARDED_PORT);
    converse(&peer, ROUNDS);
    assert_bypassed(&lab.near, FRAMES);
}

/// `SO_REUSEPORT` keeps the listener with the kernel, so its connections are offered for adoption.
fn skip_keeps_a_redirected_connection(setup: &Setup) {
    for dialled in [PUBLIC_PORT, PORT] {
        let lab = setup.lab();
        Firewall::load(&lab.near);
        redirect(&lab);
        let mut socat = launch(setup, "--firewall skip", "socat");
        socat.args([&format!("TCP4-LISTEN:{PORT},reuseport"), "PIPE"]);
        let server = Program::start(&lab.near, &mut socat);
        server.wait_for_port(Protocol::Tcp, PORT);
        let peer = [dial(&lab.far, (lab.near.ipv4(), dialled).into())];
        converse(&peer, 1);
        match dialled {
            PORT => assert_talks_past_the_kernel(&lab, &peer),
            _ => assert!(talk(&lab, &peer).tcp_in >= ROUNDS as u64),
        }
    }
}

fn a_killed_process_leaves_no_established_entry(setup: &Setup) {
    let lab = setup.lab();
    Firewall::load(&lab.near);
    let puppet = puppet(setup, &lab, "");
    let peers = [serve(&puppet, &lab, PORT, PORT).1, puppet.echoing(&lab)];
    for peer in &peers {
        assert_talks_past_the_kernel(&lab, peer);
    }
    let established = || run(&lab.near, "conntrack -L -p tcp --state ESTABLISHED");
    assert_eq!(established().lines().count(), peers.len());
    puppet.program.process.signal(libc::SIGKILL).unwrap();
    for [mut peer] in peers {
        assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    }
    wait_until("no entry is established", || established().is_empty());
}

fn answers_by_an_excluded_link_are_handed_back(setup: &Setup) {
    let mut lab = setup.lab();
    let second = lab.add_link().unwrap().near.ipv4;
    let puppet = puppet(
        setup,
        &lab,
        &format!("--interface {}", lab.near.interface().name),
    );
    let (fd, peer) = serve(&puppet, &lab, PORT, PORT);
    assert_talks_past_the_kernel(&lab, &peer);
    run(
        &lab.far,
        &format!("ip route add {} via {second}", lab.near.ipv4()),
    );
    converse(&peer, ROUNDS);
    assert_eq!(socket(&puppet.stat(), fd)["accelerated"], false);
    assert_eq!(counters(&lab.near).tcp_resets_out, 0);
}

fn a_bad_value_is_named() {
    let lab = lab();
    let finish = |command: &mut Command| Program::start(&lab.near, command).finish();
    let by_flag = finish(sidewire().args(["run", "--firewall", "ignore", "echo", "ran"]));
    let mut command = sidewire();
    let by_variable = finish(
        command
            .env("SIDEWIRE_FIREWALL", "ignore")
            .args(["run", "echo", "ran"]),
    );
    for finished in [by_flag, by_variable] {
        assert_refused(&finished, &["ignore", "obey", "skip"]);
    }
}
