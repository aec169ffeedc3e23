//! Streams between an accelerated program and the kernel, over a link that loses or delays packets.

use std::io::Write;
use std::net::TcpStream;
use std::time::{Duration, Instant};
use std::{slice, thread};

use sidewire_tests::{Lab, Loss, Program, assert_bypassed};

use crate::conversation::{converse, expect, hang_up};
use crate::rig::{Setup, Side};
use crate::subject::payload::Payload;
use crate::{Cases, cases};

/// These make a link of their own, which has no place for the emulated ConnectX.
pub(crate) const ON_A_LONG_LINK: Cases<fn(&Setup)> =
    cases![a_stream_crosses_a_long_link_and_survives_loss_on_it];
pub(crate) const CASES: Cases<fn(&Setup)> = cases![
    a_stream_survives_1_percent_loss,
    a_stream_survives_3_percent_loss,
    a_stream_survives_10_percent_loss,
    short_messages_survive_10_percent_loss,
];

fn a_stream_survives_1_percent_loss(setup: &Setup) {
    with_loss(setup, Side::Server, 1, |peer| echo_stream(peer, 8 << 20));
}

fn a_stream_survives_3_percent_loss(setup: &Setup) {
    with_loss(setup, Side::Client, 3, |peer| echo_stream(peer, 2 << 20));
}

fn a_stream_survives_10_percent_loss(setup: &Setup) {
    with_loss(setup, Side::Server, 10, |peer| echo_stream(peer, 256 << 10));
}

fn short_messages_survive_10_percent_loss(setup: &Setup) {
    with_loss(setup, Side::Client, 10, |peer| {
        converse(slice::from_ref(peer), 80);
    });
}

fn a_stream_crosses_a_long_link_and_survives_loss_on_it(setup: &Setup) {
    let round_trip = Duration::from_millis(20);
    let lab = Lab::with_round_trip(round_trip).unwrap();
    lab.set_offloads(setup.offloads).unwrap();
    let (subject, peer) = setup.connect_one(&lab, Side::Server, "echo");
    let start = Instant::now();
    echo_stream(&peer, 1);
    assert!(start.elapsed() >= round_trip, "the link is short");
    echo_stream(&peer, 4 << 20);
    // The windows are wide open by now, so one flight has many gaps.
    let loss = Loss::start(&lab.far, 3, 3);
    echo_stream(&peer, 256 << 10);
    loss.end();
    finish(&lab, subject, &peer);
}

fn echo_stream(mut peer: &TcpStream, length: usize) {
    let message = &Payload::bytes(1, length);
    thread::scope(|scope| {
        scope.spawn(move || peer.write_all(message).unwrap());
        expect(peer, message);
    });
}

fn with_loss(setup: &Setup, side: Side, percent: u32, talk: impl Fn(&TcpStream)) {
    let lab = setup.lab();
    let (subject, peer) = setup.connect_one(&lab, side, "echo");
    let loss = Loss::start(&lab.far, percent, percent);
    // With offloads a stream is so few packets that all may get through.
    let has_lost = (0..20).any(|_| {
        talk(&peer);
        loss.has_struck()
    });
    assert!(has_lost, "nothing was lost");
    loss.end();
    finish(&lab, subject, &peer);
}

fn finish(lab: &Lab, subject: Program, peer: &TcpStream) {
    hang_up(slice::from_ref(peer));
    subject.wait_for_output("done");
    assert_bypassed(&lab.near, 100);
    subject.succeed();
}
