//! ICMP errors and changes of the path's MTU.

use sidewire_stack::{DropReason, TcpError, TcpOptions, TcpState};
use sidewire_stack_harness::packet;
use sidewire_stack_harness::script::{OFFER, Script};

fn ipv6() -> Script {
    Script::between("[fd00::1]:80", "[fd00::2]:5000")
}

/// Reports an error about the last segment sent.
fn report(script: &mut Script, kind: u8, code: u8, mtu: u32) {
    let quoted = &script.last[..packet::addresses(&script.last).2 + 8];
    let mut message = [&[kind, code, 0, 0], &mtu.to_be_bytes()[..], quoted].concat();
    let local = script.local.address.ip();
    if local.is_ipv6() {
        return script.stack.handle_icmpv6(script.now, &message);
    }
    let checksum = packet::checksum(&message);
    message[2..4].copy_from_slice(&checksum);
    let packet = packet::ip([10, 0, 0, 254].into(), local, packet::ICMP, &message);
    script.stack.handle_icmp(script.now, &packet);
}

#[test]
fn an_error_ends_a_connection_attempt() {
    for (script, kind, code, error) in [
        (Script::new(), 3, 0, TcpError::NetworkUnreachable),
        (Script::new(), 3, 1, TcpError::HostUnreachable),
        (Script::new(), 3, 3, TcpError::Refused),
        (Script::new(), 11, 0, TcpError::HostUnreachable),
        (ipv6(), 1, 1, TcpError::Prohibited),
        (ipv6(), 1, 3, TcpError::HostUnreachable),
    ] {
        let mut script = script.connecting(&TcpOptions::default());
        report(&mut script, kind, code, 0);
        assert_eq!(script.events(), ["all"]);
        assert_eq!(
            (script.state(), script.error()),
            (TcpState::Closed, Some(error))
        );
    }
}

#[test]
fn only_some_errors_end_a_half_open_request() {
    for (script, kind, code, survives) in [
        (Script::new(), 3, 0, false),
        (Script::new(), 3, 1, false),
        (Script::new(), 11, 0, false),
        (Script::new(), 3, 3, true),
        (Script::new(), 3, 13, true),
        (ipv6(), 1, 1, false),
        (ipv6(), 1, 4, false),
        (ipv6(), 1, 0, true),
        (ipv6(), 1, 3, true),
        (ipv6(), 3, 0, true),
    ] {
        let mut script = script.listening(1, &TcpOptions::default());
        script.exchange("S 0", &["S. 0 ack 1"]);
        report(&mut script, kind, code, 0);
        script.exchange(". 1 ack 1", if survives { &[] } else { &["R 1"] });
        assert_eq!(script.accept(), survives, "type {kind}, code {code}");
    }
}

#[test]
fn an_established_connection_reports_the_error_only_if_it_times_out() {
    let mut script = Script::established();
    script.write(10);
    script.sent();
    report(&mut script, 3, 1, 0);
    assert_eq!(script.readiness(), "OUT");
    script.wait_for_end();
    assert_eq!(script.error(), Some(TcpError::HostUnreachable));
}

#[test]
fn an_error_about_a_segment_that_is_not_in_flight_is_ignored() {
    let mut script = Script::established();
    script.write(1000);
    script.sent();
    script.inject(". 1 ack 1001");
    report(&mut script, 3, 4, 600);
    script.expect(&[]);
    assert_eq!(
        (
            script.info().path_mtu,
            script.dropped(DropReason::Unacceptable)
        ),
        (1500, 1)
    );
}

#[test]
fn a_smaller_mtu_is_used_at_once_and_forgotten_after_ten_minutes() {
    for (script, kind, code, mtu) in [(Script::new(), 3, 4, 1280), (ipv6(), 2, 0, 1300)] {
        let mut script = script
            .connecting(&TcpOptions::default())
            .answered("mss 1400");
        script.write(1400);
        script.sent();
        report(&mut script, kind, code, mtu);
        script.expect(&[". 1:1241 ack 1", "P. 1241:1401 ack 1"]);
        assert_eq!(script.info().congestion_window, 10);
        script.inject(". 1 ack 1401 win 9000");
        script.wait(600_000);
        script.write(1400);
        script.expect(&["P. 1401:2801 ack 1"]);
    }
}

#[test]
fn an_absurd_mtu_is_raised_to_the_least_that_linux_accepts() {
    let mut script = Script::established();
    script.write(1000);
    script.sent();
    report(&mut script, 3, 4, 68);
    script.expect(&[". 1:513 ack 1", "P. 513:1001 ack 1"]);
}

#[test]
fn segments_follow_the_wires_mtu_both_ways() {
    let mut script = Script::new()
        .connecting(&TcpOptions::default())
        .answered(OFFER);
    script.wire.path.mtu = 640;
    script.write(1200);
    script.expect(&[". 1:601 ack 1", "P. 601:1201 ack 1"]);
    script.wire.path.mtu = 9000;
    script.write(1000);
    script.expect(&["P. 1201:2201 ack 1"]);
}
