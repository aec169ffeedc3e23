//! Packets that do not belong, written by hand on the lab's link.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::slice;
use std::time::Instant;

use etherparse::TcpHeader;
use sidewire_tests::{Lab, Phantom, Program, assert_bypassed};

use crate::conversation::converse;
use crate::report::count;
use crate::rig::{PORT, Setup, address, dial, ready};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn(&Setup)> = cases![
    segments_that_are_merely_in_the_window_are_challenged,
    initial_sequence_numbers_cannot_be_guessed,
    damaged_and_impossible_packets_are_dropped_and_counted,
    no_frame_carries_bytes_of_an_earlier_one,
    a_client_connects_through_100_000_syns,
];

fn scene(setup: &Setup) -> (Lab, Phantom, Program) {
    let lab = setup.lab();
    let mut command = setup.subject(&format!("survive {}", address(&lab.near)));
    // A connection paces the floods, so it has to stay on the listener's queue.
    command.env("SIDEWIRE_STACKS", "process");
    let phantom = Phantom::new(&lab, PORT);
    let subject = ready(Program::start(&lab.near, &mut command));
    (lab, phantom, subject)
}

/// The number of the SYN-ACK that answers a SYN numbered 0.
fn ask(phantom: &Phantom, port: u16) -> u32 {
    phantom.send(&phantom.segment(None, phantom.syn(port, 0), &[]));
    let (answer, _) = phantom.next_segment(port);
    assert!(answer.syn && answer.acknowledgment_number == 1);
    answer.sequence_number
}

fn reset(phantom: &Phantom, port: u16, seq: u32) -> TcpHeader {
    TcpHeader {
        rst: true,
        ..phantom.header(port, seq, None)
    }
}

/// The next segment that repeats no SYN-ACK.
fn next_of_connection(phantom: &Phantom, port: u16) -> (TcpHeader, Vec<u8>) {
    let mut segments = std::iter::repeat_with(|| phantom.next_segment(port));
    segments.find(|(header, _)| !header.syn).unwrap()
}

/// RFC 5961. Each connection answers one in half a second, so each segment has its own.
fn segments_that_are_merely_in_the_window_are_challenged(setup: &Setup) {
    let (lab, phantom, subject) = scene(setup);
    let send = |header, data: &[u8]| phantom.send(&phantom.segment(None, header, data));
    for port in 1..=4 {
        let next = ask(&phantom, port).wrapping_add(1);
        send(phantom.header(port, 1, Some(next)), &[]);
        match port {
            1 => send(reset(&phantom, port, 1000), &[]),
            2 => send(phantom.syn(port, 1000), &[]),
            3 => send(
                phantom.header(port, 1, Some(next.wrapping_add(9))),
                b"forged",
            ),
            _ => send(
                phantom.header(port, 1, Some(next.wrapping_sub(9))),
                b"forged",
            ),
        }
        let (challenge, data) = next_of_connection(&phantom, port);
        let numbers = (challenge.sequence_number, challenge.acknowledgment_number);
        assert_eq!((numbers, challenge.rst, data.len()), ((next, 1), false, 0));

        send(phantom.header(port, 1, Some(next)), b"real");
        let mut data = std::iter::repeat_with(|| phantom.next_segment(port).1);
        assert_eq!(data.find(|data| !data.is_empty()).unwrap(), b"real");
    }
    assert_eq!(count(&subject, "drops", "unacceptable"), 4);
    assert!(!subject.stdout().contains("echo:"));
    send(reset(&phantom, 1, 5), &[]);
    subject.wait_for_output(&format!("echo: errno {}.", libc::ECONNRESET));
    assert_bypassed(&lab.near, 20);
}

/// RFC 6528: a clock, plus a hash of the flow and of a secret that each process has to itself.
fn initial_sequence_numbers_cannot_be_guessed(setup: &Setup) {
    let survey = || {
        let start = Instant::now();
        let (lab, phantom, _subject) = scene(setup);
        let numbers: Vec<u32> = (1..=64).map(|port| ask(&phantom, port)).collect();
        phantom.send(&phantom.segment(None, reset(&phantom, 1, 1), &[]));
        let mut again = std::iter::repeat_with(|| ask(&phantom, 1));
        let advance = again
            .find(|&it| it != numbers[0])
            .unwrap()
            .wrapping_sub(numbers[0]);
        assert!(u128::from(advance) <= start.elapsed().as_nanos() / 64 + 1);
        assert_bypassed(&lab.near, 128);
        numbers
    };
    let (first, second) = (survey(), survey());
    let differences = first.iter().zip(second).map(|(a, b)| a.wrapping_sub(b));
    for numbers in [differences.collect(), first] {
        let sixteenths: HashSet<u32> = numbers.iter().map(|number| number >> 28).collect();
        assert!(sixteenths.len() > 8, "{numbers:x?}");
    }
}

fn damaged_and_impossible_packets_are_dropped_and_counted(setup: &Setup) {
    const TIME_TO_LIVE: usize = 22;
    let (lab, phantom, subject) = scene(setup);
    let both = |source| {
        let syn = phantom.segment(source, phantom.syn(1, 0), b"unwelcome");
        [syn, phantom.datagram(source, 1, b"unwelcome")]
    };
    for frame in both(None) {
        for index in [TIME_TO_LIVE, frame.len() - 1] {
            let mut damaged = frame.clone();
            damaged[index] ^= 1;
            phantom.send(&damaged);
        }
    }
    let group = Ipv4Addr::new(224, 0, 0, 1);
    let sources = [
        Ipv4Addr::UNSPECIFIED,
        Ipv4Addr::LOCALHOST,
        Ipv4Addr::BROADCAST,
        group,
    ];
    for source in sources.into_iter().chain([lab.near.ipv4()]) {
        both(Some(source)).iter().for_each(|it| phantom.send(it));
    }
    phantom.send(&phantom.datagram(None, 1, b"welcome"));
    assert_eq!(phantom.next_datagram(), b"welcome");
    for (reason, expected) in [("checksum", 4), ("impossible_address", 10)] {
        assert_eq!(count(&subject, "drops", reason), expected, "{reason}");
    }
    assert_bypassed(&lab.near, 16);
}

/// Short frames follow long ones through every buffer of the device. The phantom checks the padding.
fn no_frame_carries_bytes_of_an_earlier_one(setup: &Setup) {
    let (lab, phantom, _subject) = scene(setup);
    let lengths = [1400, 150, 1].repeat(15);
    for round in 1..=50 {
        for &length in &lengths {
            phantom.send(&phantom.datagram(None, 1, &vec![0xa7; length]));
        }
        let mut echoes: Vec<_> = lengths.iter().map(|_| phantom.next_datagram()).collect();
        echoes.retain(|echo| echo.len() == 1);
        assert_eq!(echoes, [[0xa7]; 15]);
        ask(&phantom, round);
    }
    assert_bypassed(&lab.near, 4000);
}

fn a_client_connects_through_100_000_syns(setup: &Setup) {
    let (lab, phantom, subject) = scene(setup);
    let client = || dial(&lab.far, address(&lab.near));
    let (early, mut paces) = (client(), 0);
    converse(slice::from_ref(&early), 1);
    let memory = || subject.memory("RssAnon").unwrap();
    let before = memory();
    phantom.flood(100_000, || {
        paces += 1;
        converse(slice::from_ref(&early), 1);
        if paces % 50 == 0 {
            converse(&[client()], 3);
        }
    });
    // All but a backlog's worth were answered with nothing remembered.
    assert!(count(&subject, "counters", "syn_cookies_sent") > 90_000);
    assert!(count(&subject, "limits", "path_cache") > 0);
    let growth = memory().saturating_sub(before);
    println!("{setup}: memory grew by {growth} KiB");
    assert!(growth < 4096);
    assert_bypassed(&lab.near, 190_000);
}
