//! Repairing losses. The handshake has measured a round trip of 10 ms.

use sidewire_stack::{CongestionState, TcpError, TcpOptions};
use sidewire_stack_harness::script::{OFFER, RTT, Script};

/// `count` segments were sent one round trip ago.
fn in_flight(offer: &str, count: usize) -> Script {
    let mut script = Script::new()
        .connecting(&TcpOptions::default())
        .answered(offer);
    script.write(count * script.info().send_mss as usize);
    assert_eq!(script.sent().len(), count);
    script.wait(RTT);
    script
}

#[test]
fn three_sacked_segments_prove_a_loss() {
    let mut script = in_flight(OFFER, 10);
    script.exchange(". 1 ack 1 sack 1001:3001", &[]);
    script.exchange(". 1 ack 1 sack 1001:4001", &[". 1:1001 ack 1"]);
    assert_eq!(script.info().congestion_state, CongestionState::Recovery);
    script.exchange(". 1 ack 1 sack 1001:10001", &[]);
    script.exchange(". 1 ack 10001", &[]);
    let info = script.info();
    assert_eq!(
        (info.congestion_state, info.congestion_window),
        (CongestionState::Open, 7)
    );
}

#[test]
fn one_sacked_segment_does_after_a_quarter_of_a_round_trip() {
    let mut script = in_flight(OFFER, 2);
    script.inject(". 1 ack 1 sack 1001:2001");
    script.expect_after(3, &[". 1:1001 ack 1"]);
}

#[test]
fn a_segment_that_was_only_late_is_not_sent_again() {
    let mut script = in_flight(OFFER, 2);
    script.inject(". 1 ack 1 sack 1001:2001");
    script.wait(2);
    script.inject(". 1 ack 2001");
    script.expect_after(1000, &[]);
}

#[test]
fn several_holes_are_filled_in_one_round_trip() {
    let mut script = in_flight(OFFER, 10);
    script.exchange(
        ". 1 ack 1 sack 6001:10001 3001:5001 1001:2001",
        &[". 1:1001 ack 1", ". 2001:3001 ack 1", ". 5001:6001 ack 1"],
    );
}

#[test]
fn a_lost_retransmission_is_found_without_a_timeout() {
    let mut script = in_flight(OFFER, 5);
    script.exchange(". 1 ack 1 sack 1001:5001", &[". 1:1001 ack 1"]);
    script.write(1000);
    script.expect(&["P. 5001:6001 ack 1"]);
    script.wait(RTT);
    script.exchange(". 1 ack 1 sack 1001:6001", &[". 1:1001 ack 1"]);
    script.expect_after(22, &[". 1:1001 ack 1"]);
    assert_eq!(script.stack.counters().retransmission_timeouts, 0);
}

#[test]
fn a_probe_reveals_a_lost_tail() {
    let mut script = in_flight(OFFER, 3);
    script.expect_after(12, &["P. 2001:3001 ack 1"]);
    script.wait(RTT);
    script.exchange(
        ". 1 ack 1 sack 2001:3001",
        &[". 1:1001 ack 1", ". 1001:2001 ack 1"],
    );
}

#[test]
fn a_probe_is_new_data_if_there_is_any() {
    let mut script = in_flight(OFFER, 10);
    script.write(2000);
    script.expect_after(12, &[". 10001:11001 ack 1"]);
}

#[test]
fn a_lone_segment_is_probed_once_a_delayed_ack_is_overdue() {
    in_flight(OFFER, 1).expect_after(60, &["P. 1:1001 ack 1"]);
}

#[test]
fn timeouts_double_until_linux_would_give_up() {
    let mut script = in_flight("mss 1000", 2);
    script.expect_after(200, &[". 1:1001 ack 1"]);
    script.expect_after(420, &[". 1:1001 ack 1"]);
    script.expect_after(840, &[". 1:1001 ack 1"]);
    assert_eq!(script.wait_for_end() / 1000, 933);
    assert_eq!(script.info().total_retransmissions, 15);
    assert_eq!(script.readiness(), "IN OUT ERR HUP RDHUP");
    assert_eq!(script.read(1), Err(TcpError::TimedOut));
}

#[test]
fn after_a_timeout_the_rest_follows_in_slow_start() {
    let mut script = in_flight("mss 1000", 5);
    script.expect_after(200, &[". 1:1001 ack 1"]);
    script.exchange(
        ". 1 ack 1001 win 9000",
        &[". 1001:2001 ack 1", ". 2001:3001 ack 1"],
    );
}

#[test]
fn a_timeout_that_the_timestamps_prove_needless_is_undone() {
    let mut script = in_flight("mss 1012 ts 1:0", 5);
    let stamp = script.last_segment().timestamp.unwrap().tsval;
    script.expect_after(200, &[". 1:1001 ack 1"]);
    script.exchange(&format!(". 1 ack 1001 win 9000 ts 2:{stamp}"), &[]);
    let info = script.info();
    assert_eq!(
        (info.congestion_state, info.congestion_window),
        (CongestionState::Open, 10)
    );
}

#[test]
fn a_retransmission_reported_as_a_duplicate_is_undone_and_widens_the_allowance() {
    let mut script = in_flight(OFFER, 5);
    script.exchange(". 1 ack 1 sack 1001:5001", &[". 1:1001 ack 1"]);
    script.exchange(". 1 ack 5001", &[]);
    script.exchange(". 1 ack 5001 sack 1:1001", &[]);
    assert_eq!(script.info().congestion_window, 10);
    script.write(5000);
    script.sent();
    script.wait(RTT);
    script.inject(". 1 ack 5001 sack 6001:10001");
    script.expect_after(5, &[". 5001:6001 ack 1"]);
}

#[test]
fn the_allowance_narrows_again_after_sixteen_real_losses() {
    let mut script = in_flight(OFFER, 5);
    script.exchange(". 1 ack 1 sack 1001:5001", &[". 1:1001 ack 1"]);
    script.inject(". 1 ack 5001");
    script.inject(". 1 ack 5001 sack 1:1001");
    for loss in 0..17 {
        let [first, second, end] = [5001, 6001, 7001].map(|seq| seq + 2000 * loss);
        script.write(2000);
        script.sent();
        script.wait(RTT);
        script.inject(&format!(". 1 ack {first} sack {second}:{end}"));
        let allowance = if loss < 16 { 5 } else { 3 };
        script.expect_after(allowance, &[&format!(". {first}:{second} ack 1")]);
        script.wait(RTT);
        script.inject(&format!(". 1 ack {end}"));
    }
}

#[test]
fn without_sack_duplicate_and_partial_acks_drive_recovery() {
    let mut script = in_flight("mss 1000", 6);
    script.exchange(". 1 ack 1 win 65535", &[]);
    script.exchange(". 1 ack 1 win 65535", &[]);
    script.exchange(". 1 ack 1 win 65535", &[". 1:1001 ack 1"]);
    script.exchange(". 1 ack 3001 win 65535", &[". 3001:4001 ack 1"]);
}

#[test]
fn data_that_the_peer_reported_and_then_dropped_is_sent_again() {
    let mut script = in_flight(OFFER, 4);
    script.exchange(". 1 ack 1 sack 1001:4001", &[". 1:1001 ack 1"]);
    script.inject(". 1 ack 1001");
    script.expect_after(10, &[". 1001:2001 ack 1"]);
    script.exchange(". 1 ack 2001", &[". 2001:3001 ack 1", "P. 3001:4001 ack 1"]);
}

#[test]
fn a_path_that_becomes_slow_stops_causing_retransmissions() {
    let mut script = Script::established();
    let mut counts = (1..=20).map(|round| {
        script.write(10);
        script.wait(700);
        script.inject(&format!(". 1 ack {}", 10 * round + 1));
        script.sent().len()
    });
    assert!(counts.next() > Some(1));
    assert_eq!(counts.last(), Some(1));
}

#[test]
fn retransmissions_after_a_timeout_do_not_inflate_the_estimate() {
    let mut script = in_flight("mss 1000", 10);
    script.wait(200);
    for ack in (1001..=10_001).step_by(1000) {
        script.wait(1);
        script.inject(&format!(". 1 ack {ack} win 65535"));
    }
    assert!(script.info().rtt.as_millis() < 15);
}

#[test]
fn timestamps_time_a_handshake_that_had_two_syn_acks_or_a_cookie() {
    for uses_cookie in [false, true] {
        let mut script = Script::new().listening(0, &TcpOptions::default());
        let syn = format!("S 0 {OFFER} ts 1:0");
        script.exchange(&syn, &["S. 0 ack 1"]);
        if uses_cookie {
            script.peer.address.set_port(9);
            script.exchange(&syn, &["S. 0 ack 1"]);
        } else {
            script.expect_after(1000, &["S. 0 ack 1"]);
        }
        let echo = script.last_segment().timestamp.unwrap().tsval;
        script.wait(RTT);
        script.exchange(&format!(". 1 ack 1 ts 2:{echo}"), &[]);
        assert!(script.accept());
        script.write(10);
        script.expect(&["P. 1:11 ack 1"]);
        script.expect_after(2 * RTT + 50, &["P. 1:11 ack 1"]);
    }
}

#[test]
fn the_timeout_counts_from_the_first_probe() {
    let mut script = Script::new().connecting(&Default::default());
    script.wait(100 - RTT);
    let mut script = script.answered(OFFER);
    script.write(4000);
    script.sent();
    script.expect_after(202, &["P. 3001:4001 ack 1"]);
    script.expect_after(300, &[". 1:1001 ack 1"]);
}

#[test]
fn the_blocks_of_an_overtaken_ack_count() {
    let mut script = Script::established();
    script.write(6000);
    script.sent();
    script.wait(RTT);
    script.exchange(". 1 ack 1001", &[]);
    script.exchange(". 1 ack 1 sack 2001:5001", &[". 1001:2001 ack 1"]);
    script.wait(RTT);
    script.exchange(". 1 ack 6001", &[]);
    assert!(script.info().congestion_window < 10);
    script.exchange(". 1 ack 5001 sack 1001:2001", &[]);
    assert!(script.info().congestion_window >= 10);
}

#[test]
fn a_probe_does_not_put_off_the_repair_of_what_the_peer_has_dropped() {
    let mut script = Script::new().connecting(&Default::default());
    script.sent();
    script.wait(1);
    script.exchange("S. 0 ack 1 win 60000 mss 1000 sackok", &[". 1 ack 1"]);
    script.write(4000);
    script.sent();
    script.wait(1);
    script.exchange(". 1 ack 1 win 60000 sack 1001:2001", &[]);
    script.exchange(". 1 ack 1001 win 60000", &[]);
    script.expect_after(4, &["P. 3001:4001 ack 1"]);
    script.expect_after(6, &[". 1001:2001 ack 1"]);
}
