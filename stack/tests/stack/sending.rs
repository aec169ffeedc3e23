//! What leaves, and when a writer must wait.

use sidewire_stack::{TcpError, TcpState};
use sidewire_stack_harness::byte_at;
use sidewire_stack_harness::script::Script;
use std::io::IoSlice;

#[test]
fn a_write_is_cut_into_segments_and_leaves_within_the_call() {
    let mut script = Script::established();
    script.write(2500);
    assert_eq!(script.wire.packets.len(), 3);
    script.expect(&[". 1:1001 ack 1", ". 1001:2001 ack 1", "P. 2001:2501 ack 1"]);
    assert_eq!(
        (script.stack.unflushed(), script.stack.is_flushed()),
        (2500, false)
    );
    script.exchange(". 1 ack 2501", &[]);
    assert!(script.stack.is_flushed());
}

#[test]
fn skip_counts_across_buffers() {
    let mut script = Script::established();
    let stream: Vec<u8> = (0..30).map(byte_at).collect();
    let first = [&[0; 2], &stream[..10]].concat();
    let data = [&[0; 5], &[][..], &first, &stream[10..]].map(IoSlice::new);
    let sent = script
        .stack
        .send(script.now, script.id(), &data, 7, false, &mut script.wire);
    assert_eq!(sent, Ok(30));
    script.expect(&["P. 1:31 ack 1"]);
    assert_eq!(script.try_write(0, false), Ok(0));
}

#[test]
fn a_short_segment_waits_for_the_short_one_before_it() {
    let mut script = Script::established();
    script.write(10);
    script.write(10);
    script.write(10);
    script.expect(&["P. 1:11 ack 1"]);
    script.exchange(". 1 ack 11", &["P. 11:31 ack 1"]);
}

#[test]
fn a_message_stays_in_one_segment_where_the_buffers_wrap() {
    let mut script = Script::established_with(|it| it.no_delay = true);
    for start in (1..20_000).step_by(300) {
        script.write(300);
        script.expect(&[&format!("P. {start}:{} ack 1", start + 300)]);
        script.exchange(&format!(". 1 ack {start}"), &[]);
    }
}

#[test]
fn the_window_starts_at_ten_segments_and_doubles() {
    let mut script = Script::established();
    script.write(80_000);
    assert_eq!(script.sent().len(), 10);
    script.inject(". 1 ack 10001");
    assert_eq!(script.sent().len(), 20);
    script.inject(". 1 ack 30001");
    assert_eq!(script.sent().len(), 40);
}

#[test]
fn the_window_falls_back_after_a_pause() {
    let mut script = Script::established();
    script.write(10_000);
    script.inject(". 1 ack 10001");
    script.wait(500);
    script.sent();
    script.write(50_000);
    assert_eq!(script.sent().len(), 10);
}

#[test]
fn a_closed_window_is_probed_for_as_long_as_the_peer_answers() {
    let mut script = Script::established();
    script.inject(". 1 ack 1 win 0");
    script.write(100);
    for doublings in 0..30 {
        script.expect_after((210 << doublings).min(120_000), &[". 0 ack 1"]);
        script.exchange(". 1 ack 1 win 0", &[]);
    }
    script.exchange(". 1 ack 1", &["P. 1:101 ack 1"]);
}

#[test]
fn a_window_that_keeps_closing_has_the_whole_flight_repeated_only_once() {
    let mut script = Script::established();
    script.write(10_000);
    script.sent();
    for repeated in [10, 1, 1] {
        script.inject(". 1 ack 1 win 0");
        script.inject(". 1 ack 1");
        assert_eq!(script.sent().len(), repeated);
    }
}

#[test]
fn unanswered_probes_end_the_connection() {
    let mut script = Script::established();
    script.inject(". 1 ack 1 win 0");
    script.write(100);
    script.wait_for_end();
    assert_eq!(script.sent().len(), 15);
    assert_eq!(script.error(), Some(TcpError::TimedOut));
}

#[test]
fn a_small_window_is_filled_only_after_a_timeout() {
    let mut script = Script::established();
    script.inject(". 1 ack 1 win 0");
    script.inject(". 1 ack 1 win 10");
    script.write(3000);
    script.expect(&[". 1:1001 ack 1"]);
    script.exchange(". 1 ack 1001 win 2", &[]);
    script.expect_after(209, &[". 1001:1257 ack 1"]);
    script.exchange(". 1 ack 1257 win 2", &[]);
    script.exchange(". 1 ack 1257 win 8", &[". 1257:2257 ack 1"]);
}

#[test]
fn a_full_buffer_wakes_the_writer_once_a_third_is_free() {
    let mut script = Script::established_with(|it| it.send_buffer = Some(9000));
    assert_eq!(script.try_write(20_000, false), Ok(9000));
    assert_eq!(script.try_write(1, false), Err(TcpError::WouldBlock));
    script.inject(". 1 ack 3001");
    assert_eq!((script.readiness(), script.events()), ("".into(), vec![]));
    assert_eq!(script.stack.send_room(script.id()), 3000);
    script.inject(". 1 ack 4001");
    assert_eq!(script.readiness(), "OUT");
    assert_eq!(script.events(), ["OUT"]);
    script.inject(". 1 ack 9001");
    assert!(script.events().is_empty());
}

#[test]
fn output_waits_for_a_busy_wire() {
    let mut script = Script::established();
    script.wire.room = 1;
    script.write(2000);
    script.expect(&[". 1:1001 ack 1"]);
    assert!(script.stack.has_output());
    assert_eq!(script.stack.unsent(script.id()), 1000);
    script.wire.room = 9;
    script.expect(&["P. 1001:2001 ack 1"]);
    assert!(!script.stack.has_output());
}

#[test]
fn a_segment_that_the_wire_drops_unseen_is_sent_again() {
    let mut script = Script::established();
    script.wire.is_down = true;
    script.write(10);
    script.wire.is_down = false;
    script.expect_after(70, &["P. 1:11 ack 1"]);
    script.exchange(". 1 ack 11", &[]);
    assert_eq!(script.state(), TcpState::Established);
}

#[test]
fn checksums_are_left_to_a_device_that_computes_them() {
    let mut script = Script::established();
    script.wire.path.checksum_offload = true;
    script.write(10);
    let packet = &script.wire.packets[0];
    assert_eq!([&packet[10..12], &packet[36..38]], [[0, 0]; 2]);
}

#[test]
fn a_gap_in_what_we_receive_does_not_hold_up_what_we_send() {
    let mut script = Script::established_with(|it| it.receive_buffer = Some(16_384));
    script.inject(". 1:5001 ack 1");
    script.inject(". 6001:7001 ack 1");
    script.sent();
    script.write(10_000);
    assert_eq!(script.sent().len(), 10);
}
