//! The early probe of a lone segment, on a link with a round trip of 100 µs.

use sidewire_stack::{Config, CongestionState, Stack, TcpOptions};
use sidewire_stack_harness::script::{OFFER, Script};
use std::time::Duration;

const ROUND_TRIP: Duration = Duration::from_micros(100);
const INITIAL_WINDOW: u32 = 10;

fn connected(offer: &str, handshake: Duration) -> Script {
    let mut script = Script::new();
    let config = Config {
        early_probes: true,
        ..Config::default()
    };
    script.stack = Stack::new(config, script.now);
    let mut script = script.connecting(&TcpOptions::default());
    script.now = script.now + handshake;
    script.exchange(&format!("S. 0 ack 1 win 65535 {offer}"), &[". 1 ack 1"]);
    script
}

/// Writes the order with this number, counting from 0, and gives its segment and its end.
fn order(script: &mut Script, number: usize) -> (String, usize) {
    let (start, end) = (1 + 10 * number, 11 + 10 * number);
    let segment = format!("P. {start}:{end} ack 1");
    script.write(10);
    script.expect(&[&segment]);
    (segment, end)
}

fn answered_order(script: &mut Script, number: usize) {
    let (_, end) = order(script, number);
    script.now = script.now + ROUND_TRIP;
    script.exchange(&format!(". 1 ack {end}"), &[]);
}

#[track_caller]
fn expect_one_probe(script: &mut Script, segment: &str) {
    script.wait(3);
    script.expect(&[segment]);
}

#[track_caller]
fn assert_window_is_whole(script: &Script) {
    let info = script.info();
    assert_eq!(
        (info.congestion_state, info.congestion_window),
        (CongestionState::Open, INITIAL_WINDOW)
    );
    assert!(info.slow_start_threshold > INITIAL_WINDOW);
}

#[test]
fn a_lone_lost_segment_is_sent_again_within_two_milliseconds() {
    for offer in [OFFER, "mss 1000"] {
        let mut script = connected(offer, ROUND_TRIP);
        let (segment, _) = order(&mut script, 0);
        script.expect_after(2, &[&segment]);
        assert_eq!(script.stack.counters().tail_probes, 1);
    }
}

#[test]
fn a_slow_answer_in_the_past_does_not_hold_the_probe_up() {
    let mut script = connected(OFFER, Duration::from_millis(40));
    answered_order(&mut script, 0);
    let (segment, _) = order(&mut script, 1);
    script.expect_after(3, &[&segment]);
}

#[test]
fn a_long_path_is_given_its_round_trips() {
    let mut script = connected(OFFER, Duration::from_millis(40));
    let (segment, _) = order(&mut script, 0);
    script.expect_after(81, &[&segment]);
}

#[test]
fn an_order_that_is_answered_in_time_is_sent_once() {
    let mut script = connected(OFFER, ROUND_TRIP);
    answered_order(&mut script, 0);
    script.expect_after(1000, &[]);
}

/// As Linux does: the duplicate ends the delay, and is reported.
#[test]
fn a_peer_that_delays_its_ack_costs_one_duplicate_and_no_window() {
    let mut script = connected(OFFER, ROUND_TRIP);
    for number in 0..50 {
        let (segment, end) = order(&mut script, number);
        expect_one_probe(&mut script, &segment);
        script.exchange(&format!(". 1 ack {end} sack {}:{end}", end - 10), &[]);
        script.expect_after(100, &[]);
        assert_window_is_whole(&script);
    }
}

#[test]
fn so_does_one_that_neither_reports_the_duplicate_nor_hurries_for_it() {
    for offer in [OFFER, "mss 1000"] {
        let mut script = connected(offer, ROUND_TRIP);
        for number in 0..50 {
            let (segment, end) = order(&mut script, number);
            expect_one_probe(&mut script, &segment);
            script.expect_after(37, &[]);
            script.exchange(&format!(". 1 ack {end}"), &[]);
            assert_window_is_whole(&script);
        }
    }
}

#[test]
fn so_does_one_whose_ack_crosses_the_probe() {
    let mut script = connected(OFFER, ROUND_TRIP);
    for number in (0..50).step_by(2) {
        let (segment, end) = order(&mut script, number);
        expect_one_probe(&mut script, &segment);
        script.exchange(&format!(". 1 ack {end}"), &[]);
        let (_, next) = order(&mut script, number + 1);
        script.exchange(&format!(". 1 ack {end} sack {}:{end}", end - 10), &[]);
        script.exchange(&format!(". 1 ack {next}"), &[]);
        assert_window_is_whole(&script);
    }
}

#[test]
fn a_real_loss_is_congestion_if_the_peer_would_have_reported_a_duplicate() {
    let mut script = connected(OFFER, ROUND_TRIP);
    for (number, answer) in [". 1 ack 11 sack 1:11", ". 1 ack 21"].iter().enumerate() {
        let (segment, _) = order(&mut script, number);
        script.expect_after(2, &[&segment]);
        script.exchange(answer, &[]);
    }
    answered_order(&mut script, 2);
    assert_eq!(script.info().congestion_window, 7);
}

#[test]
fn a_lost_probe_is_followed_by_the_usual_ones() {
    let mut script = connected(OFFER, ROUND_TRIP);
    let (segment, _) = order(&mut script, 0);
    script.expect_after(2, &[&segment]);
    script.expect_after(50, &[&segment]);
}
