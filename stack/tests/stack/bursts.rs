//! With segmentation offload, the same segments leave in fewer calls.

use sidewire_stack_harness::script::Script;
use std::net::Shutdown;

fn cutting(longest_burst: usize) -> Script {
    let mut script = Script::established();
    script.wire.longest_burst = longest_burst;
    script
}

#[test]
fn a_short_tail_goes_with_its_burst_and_holds_up_the_next() {
    let mut script = cutting(65_000);
    script.write(2500);
    script.expect(&[". 1:1001 ack 1", ". 1001:2001 ack 1", "P. 2001:2501 ack 1"]);
    script.write(2500);
    script.expect(&[". 2501:3501 ack 1", "P. 3501:4501 ack 1"]);
    assert_eq!(script.wire.bursts, [3, 2]);
    script.exchange(". 1 ack 2501", &["P. 4501:5001 ack 1"]);
}

#[test]
fn a_short_tail_counts_against_the_congestion_window() {
    let mut script = cutting(65_000);
    script.write(10_500);
    assert_eq!(
        (script.sent().len(), &script.wire.bursts[..]),
        (10, &[10][..])
    );
}

#[test]
fn the_segments_of_a_burst_with_a_tail_are_told_apart() {
    let mut script = cutting(65_000);
    script.write(5500);
    script.sent();
    script.wait(10);
    script.exchange(". 1 ack 1001 sack 2001:5501", &[". 1001:2001 ack 1"]);
}

#[test]
fn a_burst_stays_within_the_device_and_both_windows() {
    let mut script = cutting(7100);
    script.write(80_000);
    assert_eq!(script.sent().len(), 10);
    script.inject(". 1 ack 10001 win 32");
    assert_eq!(script.sent().len(), 4);
    assert_eq!(script.wire.bursts, [7, 3, 4]);
}

#[test]
fn one_segment_of_a_burst_is_resent_alone() {
    let mut script = cutting(65_000);
    script.write(6000);
    assert_eq!(
        (script.sent().len(), &script.wire.bursts[..]),
        (6, &[6][..])
    );
    script.wait(10);
    script.exchange(". 1 ack 1001 sack 2001:6001", &[". 1001:2001 ack 1"]);
}

#[test]
fn a_fin_leaves_with_the_last_segment() {
    let mut script = cutting(65_000);
    script.write(13_000);
    script.shutdown(Shutdown::Write).unwrap();
    script.sent();
    script.inject(". 1 ack 10001");
    assert_eq!(script.sent()[2..], ["FP. 12001:13001 ack 1"]);
}
