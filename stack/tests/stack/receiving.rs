//! Reading, acknowledging, and the window that we offer.

use sidewire_stack::{DropReason, ReceiveMode, TcpError, TcpOptions};
use sidewire_stack_harness::byte_at;
use sidewire_stack_harness::script::{OFFER, Script};
use std::io::IoSliceMut;

/// A connection on which the program has answered once.
fn interactive() -> Script {
    let mut script = Script::established();
    script.exchange("P. 1:11 ack 1", &[". 1 ack 11"]);
    assert_eq!(script.read(10), Ok(10));
    script.write(10);
    script.expect(&["P. 1:11 ack 11"]);
    script
}

#[test]
fn an_answer_carries_the_ack() {
    let mut script = interactive();
    script.inject("P. 11:21 ack 11");
    assert_eq!(script.read(100), Ok(10));
    assert!(!script.stack.has_output());
    script.write(10);
    script.expect(&["P. 11:21 ack 21"]);
}

#[test]
fn an_ack_waits_40_ms_for_an_answer_and_then_stops_waiting() {
    let mut script = interactive();
    script.inject("P. 11:21 ack 11");
    script.expect_after(40, &[". 11 ack 21"]);
    script.exchange("P. 21:31 ack 11", &[". 11 ack 31"]);
}

#[test]
fn every_second_full_segment_is_acknowledged() {
    let mut script = interactive();
    script.exchange(". 11:1011 ack 11", &[]);
    script.exchange(". 1011:2011 ack 11", &[". 11 ack 2011"]);
}

#[test]
fn quick_ack_releases_the_ack() {
    let mut script = interactive();
    script.exchange("P. 11:21 ack 11", &[]);
    assert!(!script.stack.is_quick_ack(script.id()));
    script.stack.quick_ack(script.now, script.id(), true);
    script.expect(&[". 11 ack 21"]);
}

#[test]
fn each_arrival_is_an_edge() {
    let mut script = Script::established();
    assert_eq!(script.read(0), Err(TcpError::WouldBlock));
    for segment in ["P. 1:11 ack 1", "P. 11:21 ack 1"] {
        script.inject(segment);
        assert_eq!(script.events(), ["IN PRI"]);
        assert_eq!(script.readiness(), "IN OUT");
    }
    assert_eq!((script.read(0), script.read(99)), (Ok(0), Ok(20)));
    assert_eq!(script.readiness(), "OUT");
}

#[test]
fn gaps_are_reported_newest_first() {
    let mut script = Script::established();
    script.exchange(". 101:201 ack 1", &[". 1 ack 1 sack 101:201"]);
    script.exchange(". 301:401 ack 1", &[". 1 ack 1 sack 301:401 101:201"]);
    script.exchange(
        ". 501:601 ack 1",
        &[". 1 ack 1 sack 501:601 301:401 101:201"],
    );
    script.exchange(". 201:301 ack 1", &[". 1 ack 1 sack 101:401 501:601"]);
    assert!(script.events().is_empty());
    script.exchange(". 1:101 ack 1", &[". 1 ack 401 sack 501:601"]);
    script.exchange(". 351:551 ack 1", &[". 1 ack 601 sack 351:401"]);
    assert_eq!(script.read(1000), Ok(600));
}

#[test]
fn duplicates_are_reported() {
    let mut script = Script::established();
    script.exchange(". 1:101 ack 1", &[". 1 ack 101"]);
    script.exchange(". 101:201 ack 1", &[". 1 ack 201"]);
    script.exchange(". 1:101 ack 1", &[". 1 ack 201 sack 1:101"]);
    script.exchange(". 301:501 ack 1", &[". 1 ack 201 sack 301:501"]);
    script.exchange(". 301:401 ack 1", &[". 1 ack 201 sack 301:401 301:501"]);
}

#[test]
fn a_peer_without_sack_gets_one_duplicate_ack_for_each_segment() {
    let mut script = Script::new()
        .connecting(&TcpOptions::default())
        .answered("mss 1000");
    for segment in [". 11:21 ack 1", ". 21:31 ack 1", ". 31:41 ack 1"] {
        script.inject(segment);
    }
    script.expect(&[". 1 ack 1"; 3]);
}

#[test]
fn data_beyond_too_many_gaps_is_dropped_and_taken_later() {
    let mut script = Script::established();
    let segment = |index: usize| format!(". {}:{} ack 1", 10 * index + 1, 10 * index + 11);
    (1..80)
        .step_by(2)
        .for_each(|index| script.inject(&segment(index)));
    assert_eq!(script.dropped(DropReason::TooManyGaps), 8);
    (0..80).for_each(|index| script.inject(&segment(index)));
    assert_eq!(script.read(1000), Ok(800));
}

#[test]
fn a_fin_that_overtakes_data_is_kept() {
    let mut script = Script::established();
    script.exchange("F. 101 ack 1", &[". 1 ack 1 sack 101:102"]);
    assert_eq!(script.readiness(), "OUT");
    script.exchange(". 1:101 ack 1", &[". 1 ack 102"]);
    assert_eq!((script.read(200), script.read(1)), (Ok(100), Ok(0)));
}

#[test]
fn the_window_closes_and_reading_opens_it() {
    let mut script = Script::established_with(|it| it.receive_buffer = Some(8000));
    script.exchange(". 1:1001 ack 1", &[". 1 ack 1001"]);
    assert_eq!(script.last_segment().window_len, 5000);
    script.exchange(". 1001:7001 ack 1", &[". 1 ack 6001"]);
    script.exchange(". 6000 ack 1", &[". 1 ack 6001"]);
    assert_eq!(script.last_segment().window_len, 0);
    assert_eq!(script.read(100), Ok(100));
    script.expect(&[]);
    assert_eq!(script.read(2000), Ok(2000));
    script.expect(&[". 1 ack 6001"]);
    assert_eq!(script.last_segment().window_len, 2100);
}

#[test]
fn small_segments_cannot_stretch_the_window_for_ever() {
    let mut script = Script::established();
    let mut next = 1;
    while script.last_segment().window_len > 0 {
        script.inject(&format!(". {next}:{} ack 1", next + 100));
        script.wait(40);
        script.sent();
        next += 100;
        assert!(next < 140_000);
    }
    assert_eq!(script.read(140_000), Ok(next - 1));
}

#[test]
fn peeking_and_discarding_cross_the_wrap_of_the_buffer() {
    let mut script = Script::established();
    script.inject(". 1:4001 ack 1");
    assert_eq!(
        script.receive(&mut [], 0, ReceiveMode::Discard(3990)),
        Ok(3990)
    );
    script.inject(". 4001:4301 ack 1");
    let mut bytes = [0; 400];
    let (first, second) = bytes.split_at_mut(50);
    let buffers = &mut [IoSliceMut::new(first), IoSliceMut::new(second)];
    assert_eq!(
        script.receive(&mut buffers[..1], 0, ReceiveMode::Peek),
        Ok(50)
    );
    assert_eq!(script.receive(buffers, 50, ReceiveMode::Peek), Ok(260));
    assert_eq!(
        script.receive(buffers, 310, ReceiveMode::Peek),
        Err(TcpError::WouldBlock)
    );
    assert!((3990..4300).map(byte_at).eq(bytes[..310].iter().copied()));
    assert_eq!(script.read(400), Ok(310));
}

#[test]
fn the_timestamp_of_the_oldest_unacknowledged_segment_is_echoed() {
    let offer = format!("{OFFER} ts 100:0");
    let mut script = Script::new()
        .connecting(&TcpOptions::default())
        .answered(&offer);
    script.inject(". 1:11 ack 1 ts 105:0");
    script.exchange(". 11:21 ack 1 ts 110:0", &[". 1 ack 21"]);
    assert_eq!(script.last_segment().timestamp.unwrap().tsecr, 105);
    script.exchange(". 21:31 ack 1 ts 90:0", &[". 1 ack 21"]);
    assert_eq!(script.dropped(DropReason::OldTimestamp), 1);
}

#[test]
fn the_part_of_a_segment_that_was_held_beyond_a_gap_is_reported_as_a_duplicate() {
    let mut script = Script::established();
    script.exchange(". 101:201 ack 1", &[". 1 ack 1 sack 101:201"]);
    script.exchange(". 1:251 ack 1", &[". 1 ack 251 sack 101:201"]);
    script.exchange(". 401:501 ack 1", &[". 1 ack 251 sack 401:501"]);
    script.exchange(". 351:451 ack 1", &[". 1 ack 251 sack 401:451 351:501"]);
}
