//! The host's settings take effect.

use sidewire_stack::{BlackHoles, Config, TcpError, TcpOptions};
use sidewire_stack_harness::packet;
use sidewire_stack_harness::script::{OFFER, Script};
use std::time::Duration;

const EVERY_OPTION: &str = "mss 1000 sackok shift 7 ts 1:0";

fn established(change: impl FnOnce(&mut Config)) -> Script {
    let script = Script::configured(change);
    script.connecting(&TcpOptions::default()).answered(OFFER)
}

/// The kinds of the last segment's options, in order.
fn option_kinds(script: &Script) -> Vec<u8> {
    let (mut options, mut kinds) = (&packet::payload(&script.last)[20..], Vec::new());
    while let Some(&kind) = options.first() {
        kinds.push(kind);
        options = &options[if kind == 1 { 1 } else { options[1].into() }..];
    }
    kinds
}

#[test]
fn a_syn_has_the_options_that_are_on_in_the_order_that_linux_has_them() {
    type Change = fn(&mut Config);
    let table: [(Change, &[u8]); 4] = [
        (|_| {}, &[2, 4, 8, 1, 3]),
        (|it| it.timestamps = false, &[2, 1, 1, 4, 1, 3]),
        (|it| it.sack = false, &[2, 1, 1, 8, 1, 3]),
        (|it| it.window_scaling = false, &[2, 4, 8]),
    ];
    for (change, kinds) in table {
        let active = Script::configured(change).connecting(&TcpOptions::default());
        assert_eq!(option_kinds(&active), kinds);
        let info = active.answered(EVERY_OPTION).info();
        let agreed = [info.sack, info.timestamps, info.window_scale.is_some()];
        assert_eq!(agreed, [4, 8, 3].map(|kind| kinds.contains(&kind)));
        let mut passive = Script::configured(change).listening(1, &TcpOptions::default());
        passive.exchange(&format!("S 0 {EVERY_OPTION}"), &["S. 0 ack 1"]);
        assert_eq!(option_kinds(&passive), kinds);
    }
}

#[test]
fn duplicates_go_unreported() {
    let mut script = established(|it| it.duplicate_sack = false);
    script.exchange("P. 1:11 ack 1", &[". 1 ack 11"]);
    script.exchange("P. 1:11 ack 1", &[". 1 ack 11"]);
}

#[test]
fn without_tail_probes_a_loss_waits_for_the_timeout() {
    let mut script = established(|it| it.tail_probes = false);
    script.write(2000);
    script.sent();
    script.expect_after(210, &[". 1:1001 ack 1"]);
}

#[test]
fn without_cookies_a_flood_is_dropped() {
    let script = Script::configured(|it| it.syn_cookies = false);
    let mut script = script.listening(0, &TcpOptions::default());
    script.exchange("S 0", &["S. 0 ack 1"]);
    script.peer.address.set_port(5001);
    script.exchange("S 0", &[]);
}

#[test]
fn a_full_queue_resets_the_next_client() {
    let script = Script::configured(|it| it.abort_on_overflow = true);
    let mut script = script.listening(1, &TcpOptions::default());
    let begin = |script: &mut Script, port| {
        script.peer.address.set_port(port);
        script.exchange("S 0", &["S. 0 ack 1"]);
        (script.local, script.peer)
    };
    begin(&mut script, 5000);
    script.exchange(". 1 ack 1", &[]);
    let late = begin(&mut script, 5001);
    begin(&mut script, 5002);
    script.exchange(". 1 ack 1", &[]);
    (script.local, script.peer) = late;
    script.exchange(". 1 ack 1", &["R 1"]);
}

#[test]
fn time_wait_outlives_a_reset() {
    let mut script = established(|it| it.time_wait_ignores_resets = true).time_wait();
    script.exchange("R 2", &[]);
    script.exchange("F. 1 ack 2", &[". 2 ack 2"]);
}

#[test]
fn the_peer_cannot_ask_for_segments_below_the_least() {
    let script = Script::configured(|it| it.min_mss = 536).connecting(&TcpOptions::default());
    assert_eq!(script.answered("mss 100").info().send_mss, 536);
}

#[test]
fn buffers_start_at_the_hosts_size_and_may_stay_there() {
    let mut script = established(|it| (it.send_buffer, it.grows_receive_buffer) = (300_000, false));
    for start in (1..500_000).step_by(1000) {
        script.inject(&format!(". {start}:{} ack 1", start + 1000));
        assert_eq!(script.read(1000), Ok(1000));
        script.wait(u64::from(start % 100_000 == 1) * 10);
    }
    let info = script.info();
    assert_eq!((info.send_buffer, info.receive_buffer), (300_000, 131_072));
}

#[test]
fn the_hosts_unsent_low_water_mark_yields_to_the_sockets() {
    let mut script = established(|it| it.unsent_low_water = Some(1));
    assert_eq!(script.try_write(80_000, false), Ok(42_000));
    script.set(|it| it.unsent_low_water = Some(1 << 20));
    script.write(38_000);
}

#[test]
fn segments_shrink_until_they_pass_a_black_hole() {
    let script = Script::configured(|it| it.black_holes = Some(BlackHoles::default()));
    let mut script = script
        .connecting(&TcpOptions::default())
        .answered("mss 1400");
    script.write(1400);
    script.sent();
    for (doublings, end) in [1401, 1401, 1401, 1401, 1025, 513].into_iter().enumerate() {
        let push = if end == 1401 { "P" } else { "" };
        script.expect_after(210 << doublings, &[&format!("{push}. 1:{end} ack 1")]);
    }
    script.exchange(
        ". 1 ack 513 win 9000",
        &[". 513:1025 ack 1", "P. 1025:1401 ack 1"],
    );
}

fn with_short_timeouts(change: impl FnOnce(&mut Config)) -> Script {
    established(|config| {
        config.min_retransmission_timeout = Duration::from_millis(5);
        change(config);
    })
}

#[test]
fn a_shorter_timeout_does_not_make_a_connection_give_up_sooner() {
    let mut script = with_short_timeouts(|it| it.retries = 5);
    script.write(1000);
    script.wait(12_600);
    assert_eq!(script.error(), None);
    script.wait(30_000);
    assert_eq!(script.error(), Some(TcpError::TimedOut));
}

#[test]
fn a_shorter_timeout_does_not_make_a_black_hole_of_a_pause() {
    let mut script = with_short_timeouts(|it| it.black_holes = Some(BlackHoles::default()));
    script.write(1000);
    script.wait(3000);
    assert_eq!(script.info().send_mss, 1000);
}

#[test]
fn an_ack_is_not_delayed_for_as_long_as_the_least_timeout() {
    let mut script = with_short_timeouts(|_| {});
    script.stack.quick_ack(script.now, script.id(), false);
    script.exchange("P. 1:11 ack 1", &[]);
    script.expect_after(4, &[". 1 ack 11"]);
}

#[test]
fn segments_fit_a_window_that_is_below_the_least_size() {
    let mut script = Script::configured(|it| it.min_mss = 536).connecting(&TcpOptions::default());
    script.exchange("S. 0 ack 1 win 300 mss 1000", &[". 1 ack 1"]);
    script.write(900);
    script.expect(&[". 1:301 ack 1"]);
    script.exchange(". 1 ack 301 win 300", &[". 301:601 ack 1"]);
}
