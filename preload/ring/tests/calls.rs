//! Each call's results, with both ends on one thread.

use std::cell::{Cell, RefCell};
use std::io::{IoSlice, IoSliceMut};
use std::rc::Rc;
use std::sync::atomic::Ordering;

use sidewire_ring::{Broken, Direction, End, Memory, Moved, Word};

use crate::stream::{leave, receive, send, stream};

/// What one end writes.
#[derive(Default)]
struct Half {
    /// Each store so far.
    stores: RefCell<Vec<(Word, u64)>>,
    resume: Cell<u64>,
    buffer: RefCell<[u8; Plain::CAPACITY]>,
}

struct Plain {
    ours: Rc<Half>,
    theirs: Rc<Half>,
}

impl Plain {
    fn half(&self, direction: Direction) -> &Half {
        match direction {
            Direction::Incoming => &self.theirs,
            Direction::Outgoing => &self.ours,
        }
    }
}

impl Half {
    fn history(&self, word: Word) -> Vec<u64> {
        let stores = self.stores.borrow();
        (stores.iter().filter(|it| it.0 == word).map(|it| it.1)).collect()
    }
}

impl Memory for Plain {
    const CAPACITY: usize = 32;
    const PAGE: usize = 8;
    const PIECE: usize = 12;

    fn store(&self, word: Word, value: u64, _: Ordering) {
        self.ours.stores.borrow_mut().push((word, value));
    }

    fn load(&self, word: Word, _: Ordering) -> u64 {
        self.theirs.history(word).pop().unwrap_or(0)
    }

    fn agree(&self, direction: Direction, value: u64) -> u64 {
        let resume = &self.half(direction).resume;
        resume.update(|old| if old == 0 { value } else { old });
        resume.get()
    }

    fn agreed(&self, direction: Direction, _: Ordering) -> u64 {
        self.half(direction).resume.get()
    }

    fn fence(&self, _: Ordering) {}

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.ours.buffer.borrow_mut()[offset..][..bytes.len()].copy_from_slice(bytes);
    }

    fn read(&self, direction: Direction, offset: usize, room: &mut [u8]) {
        room.copy_from_slice(&self.half(direction).buffer.borrow()[offset..][..room.len()]);
    }
}

fn pair() -> [End<Plain>; 2] {
    let halves: [Rc<Half>; 2] = Default::default();
    [0, 1].map(|side| {
        let (ours, theirs) = (halves[side].clone(), halves[1 - side].clone());
        End::new(Plain { ours, theirs })
    })
}

/// A writer and a reader that have got this far.
fn pair_at(written: u64, consumed: usize) -> [End<Plain>; 2] {
    let [mut writer, mut reader] = pair();
    assert_eq!(send(&mut writer, written).bytes as u64, written);
    assert_eq!(receive(&mut reader, consumed).bytes, consumed);
    [writer, reader]
}

fn forge(end: &End<Plain>, word: Word, value: u64) {
    end.memory().store(word, value, Ordering::Relaxed);
}

#[test]
fn an_invitation_and_a_start_reach_only_the_peer() {
    for before in [0, 700] {
        let [writer, reader] = pair();
        assert_eq!((writer.is_invited(), reader.peers_start()), (false, None));
        reader.invite();
        writer.start(before);
        assert_eq!(
            (writer.is_invited(), reader.peers_start()),
            (true, Some(before))
        );
        assert_eq!((reader.is_invited(), writer.peers_start()), (false, None));
    }
}

#[test]
fn the_processor_is_published_only_when_it_changes() {
    let [mut one, mut other] = pair();
    assert!(!one.shares_processor(0));
    assert!(other.shares_processor(0) && one.shares_processor(0));
    assert!(!one.shares_processor(u32::MAX) && !other.shares_processor(0));
    assert_eq!(one.memory().ours.history(Word::Processor), [1, 1 << 32]);
}

#[test]
fn calls_of_any_size_carry_both_directions_intact() {
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..100 {
        let mut ends = pair();
        for _ in 0..200 {
            let (side, size) = (random.usize(..2), random.usize(..40));
            let queued = (ends[side].written() - ends[1 - side].consumed()) as usize;
            if random.bool() {
                let sent = send(&mut ends[side], size as u64).bytes;
                assert_eq!(sent, size.min(Plain::CAPACITY - queued));
            } else {
                assert_eq!(receive(&mut ends[1 - side], size).bytes, size.min(queued));
            }
        }
    }
}

#[test]
fn a_write_wraps_around_the_end_of_the_buffer() {
    let [mut writer, mut reader] = pair_at(30, 20);
    assert_eq!(send(&mut writer, 100).bytes, 22);
    assert_eq!(writer.memory().ours.buffer.borrow()[..20], stream(32..52));
    assert_eq!(send(&mut writer, 1), Moved::default());
    assert_eq!(receive(&mut reader, 100).bytes, 32);
}

#[test]
fn a_long_write_is_published_in_pieces() {
    let [writer, _] = pair_at(30, 0);
    assert_eq!(writer.memory().ours.history(Word::Tail), [12, 24, 30]);
}

#[test]
fn a_write_gathers_what_follows_the_skip() {
    let bytes = stream(0..10);
    let data = [&bytes[..3], &[], &bytes[3..4], &bytes[4..]].map(IoSlice::new);
    for (skip, limit) in (0..12).flat_map(|skip| (0..12).map(move |limit| (skip, limit))) {
        let [mut writer, _] = pair();
        let wanted = &bytes[skip.min(10)..(skip + limit).min(10)];
        assert_eq!(
            writer.write(&data, skip, limit).unwrap().bytes,
            wanted.len()
        );
        assert_eq!(leave(&mut writer), wanted);
    }
}

#[test]
fn a_peek_scatters_after_the_skip_and_consumes_nothing() {
    let [mut writer, mut reader] = pair_at(30, 29);
    send(&mut writer, 5);
    assert_eq!(reader.unread(), Ok(6));
    for skip in 0..12 {
        let (mut room, mut wanted) = ([0; 10], vec![0; skip]);
        let (first, second) = room.split_at_mut(4);
        let count = reader.peek(&mut [first, &mut [], second].map(IoSliceMut::new), skip);
        assert_eq!(count, 10_usize.saturating_sub(skip).min(6));
        wanted.extend(stream(29..35));
        wanted.resize(10, 0);
        assert_eq!(room[..], wanted);
    }
    assert_eq!((reader.consumed(), writer.outstanding()), (29, Ok(6)));
}

#[test]
fn a_reader_goes_by_its_last_look() {
    let [mut writer, mut reader] = pair_at(3, 1);
    send(&mut writer, 4);
    assert_eq!(reader.peek(&mut [IoSliceMut::new(&mut [0; 9])], 0), 2);
    assert_eq!((reader.consume(9).bytes, reader.arrived()), (2, 3));
    assert_eq!((reader.unread(), reader.arrived()), (Ok(4), 7));
}

#[test]
fn the_limit_counts_what_is_outstanding() {
    let [mut writer, mut reader] = pair_at(5, 0);
    let mut write = |limit| writer.write(&[IoSlice::new(&[0; 20])], 0, limit);
    assert_eq!([3, 5, 7].map(|it| write(it).unwrap().bytes), [0, 0, 2]);
    receive(&mut reader, 4);
    assert_eq!(write(7).unwrap().bytes, 4);
}

#[test]
fn a_write_within_a_page_does_not_look_at_the_head() {
    let [mut writer, _] = pair_at(3, 3);
    send(&mut writer, 2);
    assert_eq!(writer.most_outstanding(), 5);
    assert_eq!(writer.outstanding(), Ok(2));
    assert_eq!(writer.most_outstanding(), 2);
}

#[test]
fn a_stream_that_is_read_at_once_stays_within_a_page() {
    for size in 1..=Plain::PAGE {
        let [mut writer, mut reader] = pair();
        for _ in 0..50 {
            send(&mut writer, size as u64);
            assert_eq!(receive(&mut reader, size).bytes, size);
        }
        assert_eq!(writer.take_used(), Ok(Some(Plain::PAGE / size * size)));
    }
}

#[test]
fn used_memory_is_told_once_and_only_when_all_is_consumed() {
    let [mut writer, mut reader] = pair_at(20, 19);
    assert_eq!(writer.take_used(), Ok(None));
    receive(&mut reader, 1);
    send(&mut writer, 5);
    receive(&mut reader, 5);
    assert_eq!(writer.take_used(), Ok(Some(20)));
    assert_eq!(writer.take_used(), Ok(Some(0)));
    send(&mut writer, 2);
    receive(&mut reader, 2);
    assert_eq!(writer.take_used(), Ok(Some(2)));
}

#[test]
fn a_stream_that_wraps_has_used_the_whole_buffer() {
    let [mut writer, mut reader] = pair_at(30, 29);
    send(&mut writer, 5);
    receive(&mut reader, 6);
    assert_eq!(writer.take_used(), Ok(Some(Plain::CAPACITY)));
}

#[test]
fn only_the_first_write_after_the_request_wakes_the_reader() {
    let [mut writer, mut reader] = pair();
    assert!(!send(&mut writer, 1).must_wake);
    assert_eq!(reader.await_data(), Ok(true));
    assert!(!send(&mut writer, 1).must_wake);
    assert_eq!(reader.unread(), Ok(2));
    assert_eq!(reader.await_data(), Ok(false));
    let wakes = [0, 1, 1].map(|it| send(&mut writer, it).must_wake);
    assert_eq!(wakes, [false, true, false]);
}

#[test]
fn only_the_read_that_makes_enough_room_wakes_the_writer() {
    let [mut writer, mut reader] = pair_at(32, 2);
    assert_eq!(writer.await_room(20), Ok(30));
    let wakes = [9, 1, 1].map(|it| receive(&mut reader, it).must_wake);
    assert_eq!(wakes, [false, true, false]);
    assert_eq!(writer.await_room(usize::MAX), Ok(19));
    assert!(!receive(&mut reader, 19).must_wake);
}

#[test]
fn what_is_read_after_the_writer_has_left_is_a_duplicate() {
    let [mut writer, mut reader] = pair_at(30, 25);
    send(&mut writer, 10);
    assert_eq!(
        (reader.has_peer_left(), reader.duplicates()),
        (false, Ok(None))
    );
    assert_eq!(leave(&mut writer), stream(25..40));
    assert_eq!(
        (reader.has_peer_left(), reader.duplicates()),
        (true, Ok(Some(0)))
    );
    receive(&mut reader, 4);
    assert_eq!(reader.insist_on_duplicates(), Ok(4));
    assert!(!reader.has_peer_resent());
    writer.note_resent();
    assert!(reader.has_peer_resent() && !writer.has_peer_resent());
}

#[test]
fn a_reader_that_insists_first_gets_no_duplicates() {
    let [mut writer, mut reader] = pair_at(10, 4);
    assert_eq!(reader.leave(), Ok(0));
    assert_eq!(reader.insist_on_duplicates(), Ok(0));
    send(&mut writer, 3);
    assert!(writer.has_peer_left());
    assert_eq!(leave(&mut writer), stream(4..13));
}

#[test]
fn a_reader_may_read_on_after_it_has_insisted() {
    let [mut writer, mut reader] = pair_at(8, 4);
    reader.leave().unwrap();
    assert_eq!(reader.insist_on_duplicates(), Ok(0));
    assert_eq!(receive(&mut reader, 4).bytes, 4);
    send(&mut writer, 8);
    assert_eq!(leave(&mut writer), stream(4..16));
    assert_eq!(reader.duplicates(), Ok(Some(4)));
}

#[test]
fn leaving_again_gives_the_same_position() {
    let [mut writer, mut reader] = pair_at(10, 4);
    assert_eq!(writer.leave(), Ok(4));
    receive(&mut reader, 3);
    assert_eq!(writer.leave(), Ok(4));
}

#[test]
fn bytes_to_resend_stay_even_when_they_are_consumed() {
    let ([mut writer, mut reader], mut room) = (pair_at(10, 4), [0; 4]);
    assert_eq!(writer.leave(), Ok(4));
    receive(&mut reader, 6);
    assert_eq!(
        (writer.outstanding(), writer.take_used()),
        (Ok(0), Ok(None))
    );
    assert_eq!(writer.copy_written(4, &mut room), 4);
    assert_eq!(room[..], stream(4..8));
    assert_eq!([8, 10].map(|it| writer.copy_written(it, &mut room)), [2, 0]);
}

#[test]
fn a_tail_may_neither_go_back_nor_exceed_the_capacity() {
    let cases = [
        (9, None),
        (10, Some(6)),
        (36, Some(32)),
        (37, None),
        (u64::MAX, None),
    ];
    for (tail, unread) in cases {
        let [writer, mut reader] = pair_at(10, 4);
        forge(&writer, Word::Tail, tail);
        assert_eq!(reader.unread(), unread.ok_or(Broken));
    }
}

#[test]
fn a_head_may_neither_go_back_nor_pass_the_tail() {
    for (head, outstanding) in [(3, None), (4, Some(6)), (10, Some(0)), (11, None)] {
        let [mut writer, reader] = pair_at(10, 4);
        assert_eq!(writer.outstanding(), Ok(6));
        forge(&reader, Word::Head, head);
        assert_eq!(writer.outstanding(), outstanding.ok_or(Broken));
    }
}

#[test]
fn each_end_refuses_a_position_that_would_lose_or_invent_bytes() {
    for (position, resume, duplicates) in [
        (3, Err(Broken), Ok(1)),
        (4, Ok(4), Ok(0)),
        (10, Ok(10), Err(Broken)),
        (11, Err(Broken), Err(Broken)),
    ] {
        let [mut writer, mut reader] = pair_at(10, 4);
        writer.memory().agree(Direction::Outgoing, position + 1);
        assert_eq!(writer.leave(), resume);
        assert_eq!(reader.insist_on_duplicates(), duplicates);
    }
}
