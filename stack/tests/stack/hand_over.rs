//! Snapshots, imports and strays. The simulation also moves connections at random.

use sidewire_stack::{Arrival, FinState, Snapshot, TcpError, TcpOptions, TcpState};
use sidewire_stack_harness::script::{CONNECTION, OFFER, Script, options};
use sidewire_stack_harness::{byte_at, packet};
use std::net::Shutdown;
use std::time::Duration;

/// Takes the snapshot and forgets the connection.
fn export(script: &mut Script) -> Snapshot {
    let snapshot = script.stack.snapshot(script.now, script.id()).unwrap();
    script.stack.forget(script.id());
    snapshot
}

fn import(script: &mut Script, snapshot: &Snapshot) -> Result<(), TcpError> {
    let options = TcpOptions::default();
    script.id = Some(
        script
            .stack
            .import(script.now, snapshot, &options, CONNECTION)?,
    );
    Ok(())
}

#[test]
fn a_snapshot_holds_both_queues_and_forgetting_leaves_no_trace() {
    let mut script = Script::established();
    script.write(12_000);
    script.inject("F. 1:31 ack 1");
    assert_eq!(script.read(10), Ok(10));
    script.sent();
    let snapshot = export(&mut script);
    assert_eq!(
        snapshot.outgoing,
        (0..12_000).map(byte_at).collect::<Vec<_>>()
    );
    assert_eq!(snapshot.unread, (10..30).map(byte_at).collect::<Vec<_>>());
    assert_eq!(
        snapshot.outgoing_start,
        script.local.initial.wrapping_add(1)
    );
    assert_eq!(snapshot.unread_start, script.peer.initial.wrapping_add(11));
    assert_eq!((snapshot.sent, snapshot.fin_received), (10_000, true));
    script.expect(&[]);
    assert_eq!(
        (script.events(), script.stack.next_deadline()),
        (vec![], None)
    );
}

#[test]
fn an_import_takes_acks_of_what_the_other_stack_sent_after_the_snapshot() {
    let mut script = Script::established();
    script.write(13_000);
    script.sent();
    let snapshot = export(&mut script);
    import(&mut script, &snapshot).unwrap();
    script.exchange(". 1 ack 12001", &["P. 12001:13001 ack 1"]);
}

#[test]
fn an_import_that_owes_nothing_is_silent() {
    let mut script = Script::established();
    let snapshot = Snapshot {
        owes_ack: false,
        ..export(&mut script)
    };
    import(&mut script, &snapshot).unwrap();
    script.expect(&[]);
}

#[test]
fn a_syn_for_no_listener_is_refused_unless_it_is_diverted() {
    let mut script = Script::new();
    script.inject("S 0");
    assert_eq!((script.sent().len(), script.stack.poll_stray()), (1, None));
    script.stack.divert_openings();
    script.inject("S 0");
    assert_eq!(script.sent().len(), 0);
    let stray = script.stack.poll_stray().unwrap();
    assert!(sidewire_stack::Opening::of(&stray).unwrap().is_tcp);
}

#[test]
fn the_timestamp_clock_runs_on_between_snapshot_and_import() {
    let offer = format!("{OFFER} ts 1:0");
    let mut script = Script::new()
        .connecting(&TcpOptions::default())
        .answered(&offer);
    let before = script.last_segment().timestamp.unwrap().tsval;
    let snapshot = export(&mut script);
    script.wait(70);
    import(&mut script, &snapshot).unwrap();
    script.expect(&[". 1 ack 1"]);
    assert_eq!(
        script.last_segment().timestamp.unwrap().tsval,
        before.wrapping_add(70)
    );
    assert_eq!(import(&mut script, &snapshot), Err(TcpError::AddressInUse));
}

#[test]
fn an_orphan_is_listed_and_a_reset_connection_cannot_be_imported() {
    let mut script = Script::established();
    assert_eq!(script.stack.orphans(), []);
    script.close();
    assert_eq!(script.stack.orphans(), [(script.id(), CONNECTION)]);
    assert_eq!(export(&mut script).fin, FinState::Queued);
    assert!(script.events().is_empty());

    let mut script = Script::established();
    script.inject("R 1");
    let snapshot = export(&mut script);
    assert_eq!(
        (snapshot.aborted, snapshot.error),
        (true, Some(TcpError::Reset))
    );
    assert_eq!(import(&mut script, &snapshot), Err(TcpError::NotConnected));
}

#[test]
fn strays_are_kept_whole_for_a_while() {
    let mut script = Script::new();
    script.stack.divert_strays(true);
    let datagram = packet::udp("[fd00::2]:1", "[fd00::1]:2", b"odd");
    for (packet, checksum) in [(script.packet("P. 1:10 ack 1"), 36), (datagram, 46)] {
        let mut unfinished = [&packet[..], &[0; 6]].concat();
        unfinished[checksum] ^= 0xff;
        let arrival = Arrival {
            interface: 1,
            checksums_verified: true,
        };
        script.stack.handle_packet(script.now, &unfinished, arrival);
        assert_eq!(script.stack.poll_stray(), Some(packet));
    }
    script.expect_after(5, &[]);
    script.stack.divert_strays(false);
    script.exchange(". 1 ack 1", &["R 1"]);
    assert_eq!(script.stack.poll_stray(), None);
}

#[test]
fn a_paused_listener_finishes_its_handshakes_and_starts_none() {
    let deferring = options(|it| it.defer_accept = Some(Duration::from_secs(30)));
    let mut script = Script::new().listening(0, &deferring);
    let listener = script.listener.unwrap();
    script.exchange("S 0", &["S. 0 ack 1"]);
    script.exchange(". 1 ack 1", &[]);
    script.stack.pause_listener(listener);
    assert_eq!(script.stack.half_open(listener), 1);
    script.wait(0);
    script.expect(&["S. 0 ack 1"]);
    script.exchange(". 1 ack 1", &[]);
    assert!(script.accept() && script.stack.half_open(listener) == 0);
    script.peer.address.set_port(9);
    script.exchange("S 0", &[]);
    assert_eq!(script.stack.poll_stray(), Some(script.packet("S 0")));
}

#[test]
fn an_import_takes_the_ack_of_a_fin_that_the_other_stack_sent_after_the_snapshot() {
    let mut script = Script::established();
    script.write(13_000);
    script.shutdown(Shutdown::Write).unwrap();
    script.sent();
    let snapshot = export(&mut script);
    assert_eq!(snapshot.fin, FinState::Queued);
    import(&mut script, &snapshot).unwrap();
    script.sent();
    script.exchange(". 1 ack 13002", &[]);
    assert_eq!(script.state(), TcpState::FinWait2);
}
