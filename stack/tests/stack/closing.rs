//! Half-close, close, resets and TIME-WAIT.

use sidewire_stack::{ReceiveMode, TcpError, TcpOptions, TcpState};
use sidewire_stack_harness::script::{OFFER, Script};
use std::io::IoSliceMut;
use std::net::Shutdown;

#[test]
fn the_peer_closes_first() {
    let mut script = Script::established();
    script.exchange("F. 1:11 ack 1", &[". 1 ack 12"]);
    assert_eq!(script.events(), ["all"]);
    assert_eq!(
        (script.state(), script.readiness()),
        (TcpState::CloseWait, "IN OUT RDHUP".into())
    );
    assert_eq!((script.read(99), script.read(99)), (Ok(10), Ok(0)));
    script.write(5);
    script.close();
    script.expect(&["P. 1:6 ack 12", "F. 6 ack 12"]);
    assert!(script.events().is_empty());
    script.exchange(". 12 ack 7", &[]);
    assert_eq!(script.events(), ["finished"]);
    assert_eq!(script.stack.next_deadline(), None);
}

#[test]
fn we_shut_down_first_and_go_on_reading() {
    let mut script = Script::established();
    assert_eq!(script.shutdown(Shutdown::Write), Ok(()));
    assert_eq!(
        (script.state(), script.readiness()),
        (TcpState::FinWait1, "OUT".into())
    );
    assert_eq!(script.try_write(1, false), Err(TcpError::BrokenPipe));
    script.expect(&["F. 1 ack 1"]);
    script.exchange("P. 1:11 ack 2", &[". 2 ack 11"]);
    assert_eq!(script.state(), TcpState::FinWait2);
    script.exchange("F. 11 ack 2", &[". 2 ack 12"]);
    assert_eq!(
        (script.state(), script.readiness()),
        (TcpState::Closed, "IN OUT HUP RDHUP".into())
    );
    assert_eq!(script.shutdown(Shutdown::Both), Err(TcpError::NotConnected));
    assert_eq!((script.read(99), script.read(99)), (Ok(10), Ok(0)));
}

#[test]
fn both_ends_close_at_once() {
    let mut script = Script::established();
    script.close();
    script.expect(&["F. 1 ack 1"]);
    script.exchange("F. 1 ack 1", &[". 2 ack 2"]);
    assert_eq!(script.state(), TcpState::Closing);
    script.exchange(". 2 ack 2", &[]);
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn the_fin_rides_on_data_that_was_held_back() {
    let mut script = Script::established_with(|it| it.cork = true);
    script.write(10);
    script.close();
    script.expect(&["FP. 1:11 ack 1"]);
    script.expect_after(70, &["FP. 1:11 ack 1"]);
}

#[test]
fn after_shutting_the_read_half_data_still_arrives() {
    let mut script = Script::established();
    assert_eq!(script.shutdown(Shutdown::Read), Ok(()));
    assert_eq!(script.events(), ["all"]);
    assert_eq!(
        (script.readiness(), script.read(9)),
        ("IN OUT RDHUP".into(), Ok(0))
    );
    script.exchange("P. 1:6 ack 1", &[". 1 ack 6"]);
    assert_eq!(script.read(9), Ok(5));
}

#[test]
fn closing_with_unread_data_resets_and_finishes_once_the_reset_has_left() {
    let mut script = Script::established();
    script.exchange("P. 1:11 ack 1", &[". 1 ack 11"]);
    script.wire.room = 0;
    script.close();
    script.expect(&[]);
    assert!(script.events().is_empty() && !script.stack.is_flushed());
    script.wire.room = 1;
    script.expect(&["R. 1 ack 11"]);
    script.close();
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn lingering_for_no_time_resets() {
    let mut script = Script::established_with(|it| it.abort_on_close = true);
    script.write(10);
    script.close();
    script.expect(&["P. 1:11 ack 1", "R. 11 ack 1"]);
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn data_for_a_closed_socket_is_answered_with_a_reset() {
    let mut script = Script::established().fin_wait_2();
    script.close();
    script.exchange("P. 1:11 ack 2", &["R. 2 ack 1"]);
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn data_that_came_with_the_ack_of_our_fin_is_answered_with_an_acceptable_reset() {
    let mut script = Script::established();
    script.close();
    script.expect(&["F. 1 ack 1"]);
    script.exchange("P. 1:11 ack 2", &["R. 2 ack 1"]);
}

#[test]
fn a_reset_is_reported_after_the_data_before_it() {
    let mut script = Script::established();
    script.inject("P. 1:11 ack 1");
    script.exchange("R 11", &[]);
    assert_eq!(script.readiness(), "IN OUT ERR HUP RDHUP");
    assert_eq!(script.read(99), Ok(10));
    let partly_filled = &mut [0; 20];
    let resumed = script.receive(
        &mut [IoSliceMut::new(partly_filled)],
        10,
        ReceiveMode::Consume,
    );
    assert_eq!(resumed, Err(TcpError::Reset));
    assert_eq!(
        (script.read(99), script.read(99)),
        (Err(TcpError::Reset), Ok(0))
    );
    assert_eq!(script.readiness(), "IN OUT HUP RDHUP");
    assert_eq!(script.try_write(1, false), Err(TcpError::BrokenPipe));
    script.close();
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn a_reset_after_the_fin_is_a_broken_pipe_that_reading_does_not_see() {
    let mut script = Script::close_wait();
    script.exchange("R 2", &[]);
    assert_eq!(script.read(1), Ok(0));
    assert_eq!(script.error(), Some(TcpError::BrokenPipe));
}

#[test]
fn only_a_closed_socket_stops_waiting_for_the_peers_fin() {
    let mut script = Script::established().fin_wait_2();
    script.wait(1_000_000);
    script.close();
    script.wait(59_999);
    assert!(script.events().is_empty());
    script.expect_after(1, &[]);
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn a_closed_socket_gives_up_on_a_window_that_never_opens() {
    let mut script = Script::established();
    script.inject(". 1 ack 1 win 0");
    script.write(10);
    script.close();
    for _ in 0..500 {
        script.wait(1000);
        script.inject(". 1 ack 1 win 0");
    }
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn time_wait_lasts_a_minute_from_the_last_fin() {
    let mut script = Script::established().time_wait();
    script.wait(59_000);
    script.exchange("F. 1 ack 2", &[". 2 ack 2"]);
    script.wait(59_000);
    script.exchange(". 2 ack 2", &[]);
    script.wait(1000);
    script.exchange(". 2 ack 2", &["R 2"]);
}

#[test]
fn only_a_newer_syn_reopens_a_flow_in_time_wait() {
    let defaults = TcpOptions::default();
    let mut script = Script::established().time_wait().listening(5, &defaults);
    let old = script.local.initial;
    script.exchange("S -5", &[". 2 ack 2"]);
    script.exchange("S 100", &["S. 0 ack 101"]);
    assert!(script.local.initial.wrapping_sub(old) > 65_535);
}

#[test]
fn we_reuse_a_flow_in_time_wait_only_if_it_had_timestamps() {
    let defaults = TcpOptions::default();
    assert_eq!(
        Script::established().time_wait().connect(&defaults),
        Err(TcpError::AddressInUse)
    );
    let stamped = Script::new()
        .connecting(&defaults)
        .answered(&format!("{OFFER} ts 1:0"));
    let mut script = stamped.time_wait().connecting(&defaults).answered(OFFER);
    script.wait(61_000);
    script.exchange("P. 1:2 ack 1", &[". 1 ack 2"]);
}

#[test]
fn the_id_of_a_finished_connection_does_not_name_its_successor() {
    let mut script = Script::established();
    let old = script.id();
    script.stack.abort(script.now, old);
    script.expect(&["R. 1 ack 1"]);
    script.close();
    let mut script = script.connecting(&TcpOptions::default()).answered(OFFER);
    script.stack.close(script.now, old);
    script.expect(&[]);
    assert_eq!(script.stack.state(old), TcpState::Closed);
}
