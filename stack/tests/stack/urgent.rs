//! Urgent data from the peer.

use sidewire_stack::{ReceiveMode, TcpError};
use sidewire_stack_harness::byte_at;
use sidewire_stack_harness::script::{CONNECTION, Script};
use std::io::IoSliceMut;

/// Reads, and says which bytes of the stream came, by their sequence numbers.
fn take(script: &mut Script, skip: usize, mode: ReceiveMode) -> Result<Vec<usize>, TcpError> {
    let mut bytes = [0; 20];
    let count = script.receive(&mut [IoSliceMut::new(&mut bytes)], skip, mode)?;
    let number = |byte: &u8| 1 + (0..20).position(|it| byte_at(it) == *byte).unwrap();
    Ok(bytes[skip..skip + count].iter().map(number).collect())
}

fn read(script: &mut Script) -> Result<Vec<usize>, TcpError> {
    take(script, 0, ReceiveMode::Consume)
}

fn out_of_band(script: &mut Script) -> Result<Option<u8>, TcpError> {
    script.stack.receive_urgent(script.id(), false)
}

/// Five bytes, of which the third is urgent.
fn marked() -> Script {
    let mut script = Script::established();
    script.inject("P. 1:6 ack 1 urg 3");
    script
}

#[test]
fn reads_stop_at_the_mark_and_leave_the_byte_out() {
    let mut script = marked();
    assert_eq!(script.events(), ["urgent", "IN PRI"]);
    assert_eq!(script.readiness(), "IN PRI OUT");
    assert_eq!(script.stack.readable_before_mark(script.id()), 2);
    assert_eq!(read(&mut script), Ok(vec![1, 2]));
    assert!(script.stack.is_at_mark(script.id()));
    assert_eq!(take(&mut script, 2, ReceiveMode::Consume), Ok(vec![]));
    assert_eq!(out_of_band(&mut script), Ok(Some(byte_at(2))));
    assert_eq!(out_of_band(&mut script), Err(TcpError::NoUrgentData));
    assert_eq!(script.readiness(), "IN OUT");
    assert_eq!(take(&mut script, 0, ReceiveMode::Peek), Ok(vec![4, 5]));
    assert_eq!(take(&mut script, 1, ReceiveMode::Peek), Ok(vec![5]));
    assert_eq!(read(&mut script), Ok(vec![4, 5]));
    assert!(!script.stack.is_at_mark(script.id()));
}

#[test]
fn an_inline_byte_starts_the_read_after_the_mark() {
    let mut script = marked();
    script.set(|it| it.urgent_inline = true);
    assert_eq!(out_of_band(&mut script), Err(TcpError::NoUrgentData));
    assert_eq!(script.stack.readable_before_mark(script.id()), 5);
    assert_eq!(read(&mut script), Ok(vec![1, 2]));
    assert_eq!(read(&mut script), Ok(vec![3, 4, 5]));
    assert_eq!(script.readiness(), "OUT");
}

#[test]
fn a_pointer_may_come_before_its_byte_and_the_byte_before_the_data() {
    let mut script = Script::established();
    script.inject(". 1 ack 1 urg 3");
    assert_eq!(script.events(), ["urgent"]);
    assert_eq!(out_of_band(&mut script), Err(TcpError::WouldBlock));
    script.inject("P. 3:4 ack 1");
    assert_eq!(script.readiness(), "OUT");
    assert_eq!(out_of_band(&mut script), Err(TcpError::WouldBlock));
    script.events();
    script.inject("P. 1:3 ack 1 urg 3");
    assert_eq!(script.events(), ["IN PRI"]);
    assert_eq!(read(&mut script), Ok(vec![1, 2]));
    assert_eq!(script.readiness(), "PRI OUT");
    assert_eq!(read(&mut script), Err(TcpError::WouldBlock));
    assert_eq!(out_of_band(&mut script), Err(TcpError::NoUrgentData));
}

#[test]
fn filling_the_gap_announces_the_byte_whatever_the_low_water_mark() {
    let mut script = Script::established();
    script.set(|it| it.receive_low_water = 100);
    script.inject("P. 3:4 ack 1 urg 1");
    script.events();
    script.inject("P. 1:3 ack 1");
    assert_eq!(script.events(), ["PRI"]);
    assert_eq!(out_of_band(&mut script), Ok(Some(byte_at(2))));
}

#[test]
fn a_repeated_segment_does_not_bring_the_mark_back() {
    let mut script = marked();
    script.events();
    while read(&mut script).is_ok() {}
    script.inject("P. 1:8 ack 1 urg 3");
    assert_eq!(script.events(), ["IN PRI"]);
    assert_eq!(read(&mut script), Ok(vec![6, 7]));
}

#[test]
fn a_later_mark_returns_the_earlier_byte_to_the_stream_unless_it_was_reached() {
    let mut script = marked();
    script.inject("P. 6:8 ack 1 urg 2");
    assert_eq!(read(&mut script), Ok(vec![1, 2, 3, 4, 5, 6]));
    script.inject("P. 8:10 ack 1 urg 2");
    assert_eq!(read(&mut script), Ok(vec![8]));
    assert_eq!(out_of_band(&mut script), Ok(Some(byte_at(8))));
}

#[test]
fn the_mark_moves_with_the_connection() {
    let mut script = marked();
    let snapshot = script.stack.snapshot(script.now, script.id()).unwrap();
    assert_eq!(snapshot.unread_around_mark().map(<[u8]>::len), [2, 1, 2]);
    let options = script.stack.options(script.id()).clone();
    script.stack.forget(script.id());
    let imported = (script.stack).import(script.now, &snapshot, &options, CONNECTION);
    script.id = imported.ok();
    assert_eq!(out_of_band(&mut script), Ok(Some(byte_at(2))));
    assert_eq!(read(&mut script), Ok(vec![1, 2]));
    assert_eq!(read(&mut script), Ok(vec![4, 5]));
}

/// Reads and peeks of any size, between segments that overlap, come out of order and point anywhere.
fn read_under_random_marks(seed: u64, inline: bool) {
    const LENGTH: usize = 20_000;
    let mut random = fastrand::Rng::with_seed(seed);
    let mut script = Script::established_with(|it| it.urgent_inline = inline);
    let mut position = 0;
    for _ in 0..5000 {
        let id = script.id();
        // Of the urgent bytes that arrive, only one at which the reader stands may be left out.
        let may_skip = !inline && script.stack.is_at_mark(id);
        let unread = script.stack.unread(id);
        let arrived = position + unread;
        if random.bool() && arrived < LENGTH {
            let start = (arrived + random.usize(..600)).saturating_sub(400);
            let end = (start + random.usize(..900)).min(LENGTH);
            let pointer = match random.u8(..4) {
                0 => format!(" urg {}", random.u16(..1200)),
                _ => String::new(),
            };
            let before = script.info().bytes_received;
            script.inject(&format!(
                ". {}:{} ack 1{pointer}",
                start.min(end) + 1,
                end + 1
            ));
            let added = (script.info().bytes_received - before) as usize;
            let skipped = unread + added - script.stack.unread(id);
            assert!(skipped <= may_skip.into(), "seed {seed}");
            position += skipped;
            script.sent();
            continue;
        }
        let mode = [ReceiveMode::Consume, ReceiveMode::Peek][random.usize(..2)];
        let (mut bytes, readiness) = (vec![0; random.usize(1..700)], script.readiness());
        let outcome = script.receive(&mut [IoSliceMut::new(&mut bytes)], 0, mode);
        assert_eq!(outcome.is_ok(), readiness.contains("IN"), "seed {seed}");
        assert_ne!(outcome, Ok(0), "seed {seed}");
        let start = position + usize::from(may_skip && unread > 0);
        let count = outcome.unwrap_or(0);
        let expected: Vec<_> = (start..start + count).map(byte_at).collect();
        assert_eq!(bytes[..count], expected, "seed {seed}");
        if mode == ReceiveMode::Consume {
            position = start + count;
        }
        if position == LENGTH {
            return;
        }
    }
    panic!("seed {seed} stalls at {position}");
}

#[test]
fn no_pointer_costs_the_stream_more_than_its_own_byte() {
    (0..200).for_each(|seed| read_under_random_marks(seed, seed % 2 == 0));
}
