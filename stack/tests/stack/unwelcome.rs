//! Segments that do not belong (RFC 5961), and packets that cannot be right.

use sidewire_stack::{DropReason, TcpError, TcpState};
use sidewire_stack_harness::script::Script;

#[test]
fn a_segment_that_is_merely_in_the_window_is_challenged() {
    for segment in [
        "R 2",
        "R 60000",
        "S 1",
        "S 500",
        "S. 5 ack 1",
        ". 1:11 ack 2",
        ". 1:11 ack -9",
    ] {
        let mut script = Script::established();
        script.exchange(segment, &[". 1 ack 1"]);
        assert_eq!(script.dropped(DropReason::Unacceptable), 1, "{segment}");
        assert_eq!(script.read(1), Err(TcpError::WouldBlock));
    }
}

#[test]
fn a_reset_outside_the_window_and_data_without_an_ack_are_ignored() {
    let mut script = Script::established();
    for segment in ["R 0", "R 200000", "R 2147483649", "P 1:11", "F 1"] {
        script.exchange(segment, &[]);
    }
    assert_eq!(
        (script.state(), script.readiness()),
        (TcpState::Established, "OUT".into())
    );
}

#[test]
fn challenges_are_half_a_second_apart() {
    let mut script = Script::established();
    script.exchange("R 2", &[". 1 ack 1"]);
    script.wait(499);
    script.exchange("S 2", &[]);
    script.wait(1);
    script.exchange("S 2", &[". 1 ack 1"]);
}

#[test]
fn an_ack_of_data_that_has_not_left_frees_nothing() {
    let mut script = Script::established();
    script.write(20_000);
    script.sent();
    script.exchange(". 1 ack 15001", &[". 10001 ack 1"]);
    script.exchange(". 1 ack 1 sack 5001:15001", &[]);
    assert_eq!(script.stack.unacknowledged(script.id()), 20_000);
    assert_eq!(script.info().sacked_segments, 0);
}

#[test]
fn a_reset_is_never_answered() {
    let mut script = Script::new();
    script.exchange("R. 1 ack 1", &[]);
    script.exchange("F 1:11", &["R. 0 ack 12"]);
    assert_eq!(script.dropped(DropReason::NoSocket), 2);
}

#[test]
fn damage_is_counted_under_its_reason() {
    let mut script = Script::established();
    let packet = script.packet("P. 1:11 ack 1");
    for index in [8, packet.len() - 1] {
        let mut damaged = packet.clone();
        damaged[index] ^= 1;
        script.deliver(&damaged);
    }
    script.deliver(&packet[..packet.len() - 1]);
    assert_eq!(script.dropped(DropReason::Checksum), 2);
    assert_eq!(script.dropped(DropReason::Malformed), 1);
    script.deliver(&[&packet[..], &[0xee; 9]].concat());
    assert_eq!(script.read(99), Ok(10));
}

#[test]
fn impossible_addresses_get_no_answer() {
    let (v4, v6) = ("10.0.0.1:80", "[fd00::1]:80");
    for (local, peer) in [
        (v4, "0.0.0.0:1"),
        (v4, "127.0.0.1:1"),
        (v4, "10.0.0.1:1"),
        (v4, "224.0.0.1:1"),
        (v4, "255.255.255.255:1"),
        ("224.0.0.1:80", "10.0.0.2:1"),
        (v6, "[::1]:1"),
        (v6, "[ff02::1]:1"),
        (v6, "[::ffff:10.0.0.2]:1"),
    ] {
        let mut script = Script::between(local, peer);
        script.exchange("S 0", &[]);
        assert_eq!(script.dropped(DropReason::ImpossibleAddress), 1, "{peer}");
    }
}
