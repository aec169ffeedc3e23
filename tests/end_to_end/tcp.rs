//! Connections between an accelerated program and the kernel.

use std::io::{Read, Write};
use std::net::TcpStream;
use std::os::fd::AsRawFd;
use std::slice;

use sidewire_tests::{Program, assert_bypassed, assert_bypassed_before_exit, counters, wait_until};

use crate::conversation::{converse, expect, hang_up};
use crate::rig::{Setup, Side, address, ready};
use crate::subject::payload::{self, EXCHANGED_BYTES, Exchanged, Payload};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn(&Setup)> = cases![
    a_client_exchanges_100_mb,
    a_server_exchanges_100_mb,
    two_accelerated_ends_exchange_100_mb,
    a_client_holds_200_connections_under_epoll,
    a_server_holds_200_connections_under_epoll,
    a_client_holds_200_connections_on_threads,
    a_server_holds_200_connections_on_threads,
    a_connection_is_refused,
    a_sleeping_client_acknowledges,
    a_sleeping_server_acknowledges,
    what_a_client_wrote_before_exit_arrives,
    what_a_server_wrote_before_exit_arrives,
];

/// Even with segmentation offload.
const FRAMES_OF_AN_EXCHANGE: u64 = 2 * EXCHANGED_BYTES as u64 / (1 << 16);

fn a_client_exchanges_100_mb(setup: &Setup) {
    exchange(setup, Side::Client);
}

fn a_server_exchanges_100_mb(setup: &Setup) {
    exchange(setup, Side::Server);
}

fn exchange(setup: &Setup, side: Side) {
    let lab = setup.lab();
    let (subject, peer) = setup.connect_one(&lab, side, "exchange");
    let exchanged = payload::exchange(&peer).unwrap();
    subject.wait_for_output("done");
    assert_bypassed(&lab.near, FRAMES_OF_AN_EXCHANGE);
    assert_mirrored(&exchanged, subject);
}

fn two_accelerated_ends_exchange_100_mb(setup: &Setup) {
    let lab = setup.lab();
    let task = format!("{} 1 exchange", address(&lab.near));
    let server = ready(setup.start(&lab.near, &format!("listen {task}")));
    let client = setup.start(&lab.far, &format!("connect {task}"));
    server.wait_for_output("done");
    client.wait_for_output("done");
    assert_bypassed(&lab.near, FRAMES_OF_AN_EXCHANGE);
    assert_bypassed(&lab.far, FRAMES_OF_AN_EXCHANGE);
    assert_mirrored(&Exchanged::parse(&client.succeed()), server);
}

fn assert_mirrored(exchanged: &Exchanged, other_end: Program) {
    let reported = Exchanged::parse(&other_end.succeed());
    assert_eq!(reported.to_string(), exchanged.mirrored().to_string());
}

fn a_client_holds_200_connections_under_epoll(setup: &Setup) {
    hold_200_connections(setup, Side::Client, "echo-with-epoll");
}

fn a_server_holds_200_connections_under_epoll(setup: &Setup) {
    hold_200_connections(setup, Side::Server, "echo-with-epoll");
}

fn a_client_holds_200_connections_on_threads(setup: &Setup) {
    hold_200_connections(setup, Side::Client, "echo");
}

fn a_server_holds_200_connections_on_threads(setup: &Setup) {
    hold_200_connections(setup, Side::Server, "echo");
}

fn hold_200_connections(setup: &Setup, side: Side, script: &str) {
    let lab = setup.lab();
    let (subject, peers) = setup.connect(&lab, side, 200, script);
    converse(&peers, 5);
    hang_up(&peers);
    subject.wait_for_output("done");
    assert_bypassed(&lab.near, 200 * 5 * 2);
    subject.succeed();
}

fn a_connection_is_refused(setup: &Setup) {
    let lab = setup.lab();
    let subject = setup.start(&lab.near, &format!("refused {}", address(&lab.far)));
    subject.wait_for_output("done");
    assert_bypassed(&lab.near, 2);
    assert!(counters(&lab.far).tcp_resets_out > 0);
    assert_eq!(subject.succeed(), "ConnectionRefused\ndone\n");
}

fn a_sleeping_client_acknowledges(setup: &Setup) {
    acknowledge_while_sleeping(setup, Side::Client);
}

fn a_sleeping_server_acknowledges(setup: &Setup) {
    acknowledge_while_sleeping(setup, Side::Server);
}

fn acknowledge_while_sleeping(setup: &Setup, side: Side) {
    let lab = setup.lab();
    let (subject, mut peer) = setup.connect_one(&lab, side, "sleep-then-echo");
    subject.wait_for_output("sleeping");
    let message = Payload::bytes(1, 30_000);
    for part in message.chunks(10_000) {
        peer.write_all(part).unwrap();
        wait_until("all is acknowledged", || unacknowledged(&peer) == 0);
    }
    subject.tell("wake up");
    expect(&peer, &message);
    hang_up(slice::from_ref(&peer));
    assert_bypassed(&lab.near, 6);
    subject.succeed();
}

fn unacknowledged(stream: &TcpStream) -> libc::c_int {
    let mut bytes = 0;
    // SAFETY: this request writes one integer.
    let result = unsafe { libc::ioctl(stream.as_raw_fd(), libc::TIOCOUTQ, &mut bytes) };
    assert_eq!(result, 0);
    bytes
}

fn what_a_client_wrote_before_exit_arrives(setup: &Setup) {
    write_and_exit(setup, Side::Client);
}

fn what_a_server_wrote_before_exit_arrives(setup: &Setup) {
    write_and_exit(setup, Side::Server);
}

/// The peer reads nothing until the subject is on its way out, with its send buffer full.
fn write_and_exit(setup: &Setup, side: Side) {
    let lab = setup.lab();
    let (subject, mut peer) = setup.lingering().connect_one(&lab, side, "fill-and-exit");
    subject.wait_for_output(" written\n");
    assert_bypassed(&lab.near, 3);
    let mut received = Vec::new();
    peer.read_to_end(&mut received).unwrap();
    drop(peer);
    assert!(
        subject
            .succeed()
            .ends_with(&format!("{} written\n", received.len()))
    );
    assert!(received == Payload::bytes(0, received.len()));
    assert_bypassed_before_exit(&lab.near, 3);
}
