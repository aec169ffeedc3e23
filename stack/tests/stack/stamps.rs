//! When data arrived, and how far what was written has come.

use sidewire_stack::Stamp;
use sidewire_stack_harness::script::Script;

fn at(time: u64) -> Stamp {
    Stamp {
        software: time,
        hardware: 1000 * time,
        earliest: time,
    }
}

fn inject_at(script: &mut Script, time: u64, segment: &str) {
    script.stack.stamp_arrivals(at(time));
    script.inject(segment);
}

fn read(script: &mut Script, length: usize) -> Stamp {
    assert_eq!(script.read(length), Ok(length));
    script.stack.arrival(script.id(), 0)
}

#[test]
fn a_read_has_the_stamp_of_its_last_byte() {
    let mut script = Script::established();
    script.inject(". 1:11 ack 1");
    inject_at(&mut script, 2, ". 11:21 ack 1");
    inject_at(&mut script, 3, ". 21:31 ack 1");
    inject_at(&mut script, 4, "F. 31:41 ack 1");
    assert_eq!(script.stack.arrival(script.id(), 21), at(3));
    assert_eq!(read(&mut script, 10), Stamp::default());
    let stamps = [1, 9, 11, 9].map(|length| read(&mut script, length));
    assert_eq!(stamps, [2, 2, 4, 4].map(at));
}

#[test]
fn data_beyond_a_gap_is_stamped_when_it_becomes_readable() {
    let mut script = Script::established();
    inject_at(&mut script, 1, ". 11:21 ack 1");
    inject_at(&mut script, 2, ". 1:11 ack 1");
    inject_at(&mut script, 3, ". 1:11 ack 1");
    assert_eq!(read(&mut script, 20), at(2));
}

#[test]
fn only_so_many_unread_segments_have_a_stamp_of_their_own() {
    let mut script = Script::established();
    for byte in 1..=2000 {
        inject_at(&mut script, byte, &format!(". {byte}:{} ack 1", byte + 1));
    }
    let stamps = [1023, 1, 976].map(|length| read(&mut script, length));
    assert_eq!(stamps, [1023, 2000, 2000].map(at));
}

#[test]
fn progress_follows_each_byte_and_a_copy_changes_nothing() {
    let mut script = Script::established();
    let (id, start) = (script.id(), script.stack.progress(script.id()).written);
    script.write(1500);
    script.write(20);
    script.sent();
    script.inject(". 1 ack 1001");
    let progress = script.stack.progress(id);
    assert_eq!(
        [progress.acknowledged, progress.sent, progress.written].map(|it| it - start),
        [1000, 1500, 1520]
    );
    let everything = start..progress.written;
    (script.stack).copy_segment(script.now, id, everything, &mut script.wire);
    script.expect(&["P. 1001:1501 ack 1"]);
    assert_eq!(script.info().total_retransmissions, 0);
}
