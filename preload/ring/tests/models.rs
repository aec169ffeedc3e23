//! Both ends at once, in the orders and with the stale reads that loom can produce.
//!
//! No end waits for the other, since waiting would order them and hide a race. Each makes a few
//! calls, and what is left is done once both have finished.

use std::array::from_fn;
use std::rc::Rc;
use std::sync::atomic::Ordering::{self, AcqRel, Acquire};

use loom::cell::Cell;
use loom::sync::atomic::{AtomicU64, fence};
use sidewire_ring::{Direction, End, Memory, Word};

use crate::stream::{leave, receive, send, stream};

/// What one end writes. An unordered access to a cell fails the model.
#[derive(Default)]
struct Half {
    words: [AtomicU64; Word::COUNT],
    resume: AtomicU64,
    buffer: [Cell<u8>; Modelled::CAPACITY],
}

/// Loom's threads take turns on one real thread, and its `Arc` would only add orders to try.
struct Modelled {
    halves: Rc<[Half; 2]>,
    side: usize,
}

impl Modelled {
    fn half(&self, direction: Direction) -> &Half {
        &self.halves[self.side ^ usize::from(direction == Direction::Incoming)]
    }
}

impl Memory for Modelled {
    const CAPACITY: usize = 4;
    const PAGE: usize = 2;
    const PIECE: usize = 2;

    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.half(Direction::Outgoing).words[word as usize].store(value, order);
    }

    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.half(Direction::Incoming).words[word as usize].load(order)
    }

    fn agree(&self, direction: Direction, value: u64) -> u64 {
        let outcome = (self.half(direction).resume).compare_exchange(0, value, AcqRel, Acquire);
        outcome.err().unwrap_or(value)
    }

    fn agreed(&self, direction: Direction, order: Ordering) -> u64 {
        self.half(direction).resume.load(order)
    }

    fn fence(&self, order: Ordering) {
        fence(order);
    }

    fn write(&self, offset: usize, bytes: &[u8]) {
        for (index, &byte) in bytes.iter().enumerate() {
            self.half(Direction::Outgoing).buffer[offset + index].set(byte);
        }
    }

    fn read(&self, direction: Direction, offset: usize, room: &mut [u8]) {
        for (index, byte) in room.iter_mut().enumerate() {
            *byte = self.half(direction).buffer[offset + index].get();
        }
    }
}

type Side = End<Modelled>;

/// Gives the model a new pair of ends for each order.
fn check(model: impl Fn([Side; 2]) + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS` sets another bound.
    builder.preemption_bound.get_or_insert(4);
    builder.check(move || {
        let halves = Rc::<[Half; 2]>::default();
        model(from_fn(|side| {
            let halves = halves.clone();
            End::new(Modelled { halves, side })
        }));
    });
}

/// Runs each end on a thread of its own, and gives them back with their results.
fn race<A, B: 'static>(
    [mut one, mut other]: [Side; 2],
    first: impl FnOnce(&mut Side) -> A,
    second: impl FnOnce(&mut Side) -> B + 'static,
) -> ([Side; 2], A, B) {
    let thread = loom::thread::spawn(move || (second(&mut other), other));
    let first = first(&mut one);
    let (second, other) = thread.join().unwrap();
    ([one, other], first, second)
}

/// The reader tries to read each of `sizes` while the writer is at work, and the rest afterwards.
fn check_transfer(write: fn(&mut Side), sizes: &'static [usize]) {
    check(move |ends| {
        let read = move |reader: &mut Side| sizes.iter().for_each(|&it| _ = receive(reader, it));
        let ([writer, mut reader], ..) = race(ends, write, read);
        receive(&mut reader, usize::MAX);
        assert_eq!(reader.consumed(), writer.written());
    });
}

#[test]
fn bytes_arrive_intact_across_a_wrap() {
    check_transfer(|writer| _ = [3, 3].map(|it| send(writer, it)), &[2, 4]);
}

#[test]
fn bytes_arrive_intact_across_a_rewind() {
    check_transfer(|writer| _ = [1, 2, 1].map(|it| send(writer, it)), &[4, 4]);
}

#[test]
fn bytes_arrive_intact_when_used_memory_is_freed() {
    let write = |writer: &mut Side| {
        send(writer, 3);
        if let Some(used) = writer.take_used().unwrap() {
            assert_eq!(used, 3);
            writer.memory().write(0, &[0; 3]);
        }
        send(writer, 1);
    };
    check_transfer(write, &[4, 4]);
}

#[test]
fn the_start_is_known_by_the_first_byte() {
    check(|ends| {
        let write = |writer: &mut Side| {
            writer.start(7);
            send(writer, 1);
        };
        let read = |reader: &mut Side| (reader.unread().unwrap(), reader.peers_start());
        let (_, (), (unread, start)) = race(ends, write, read);
        assert!(unread == 0 || start == Some(7));
    });
}

#[test]
fn of_two_ends_that_invite_one_sees_the_other() {
    check(|ends| {
        let invite = |end: &mut Side| {
            end.invite();
            end.is_invited()
        };
        let (_, first, second) = race(ends, invite, invite);
        assert!(first || second);
    });
}

#[test]
fn of_a_start_and_a_leave_one_sees_the_other() {
    check(|ends| {
        let start = |writer: &mut Side| {
            writer.start(0);
            writer.has_peer_left()
        };
        let quit = |reader: &mut Side| {
            reader.leave().unwrap();
            reader.peers_start().is_some()
        };
        let (_, first, second) = race(ends, start, quit);
        assert!(first || second);
    });
}

#[test]
fn the_tail_is_final_once_the_writer_is_seen_to_leave() {
    let signs: [fn(&mut Side) -> bool; 2] = [
        |reader| reader.has_peer_left(),
        |reader| reader.duplicates().unwrap().is_some(),
    ];
    for has_left in signs {
        check(move |ends| {
            let write = |writer: &mut Side| {
                send(writer, 1);
                writer.leave().unwrap();
            };
            let read = move |reader: &mut Side| has_left(reader).then(|| reader.unread());
            let (_, (), unread) = race(ends, write, read);
            assert!(unread.is_none_or(|it| it == Ok(1)));
        });
    }
}

#[test]
fn a_reader_that_sleeps_is_woken_by_data() {
    for sizes in [&[1][..], &[1, 1], &[4]] {
        check(move |ends| {
            let write = |writer: &mut Side| {
                let waking = sizes.iter().filter(|&&it| send(writer, it).must_wake);
                waking.count()
            };
            let read = |reader: &mut Side| {
                receive(reader, 4);
                !reader.await_data().unwrap()
            };
            let ([writer, reader], wakes, sleeps) = race(ends, write, read);
            assert!(!sleeps || reader.consumed() == writer.written() || wakes == 1);
        });
    }
}

#[test]
fn a_writer_that_sleeps_is_woken_by_room() {
    for wanted in 0..4 {
        check(move |[mut writer, reader]| {
            send(&mut writer, 4);
            let wait = |writer: &mut Side| writer.await_room(wanted).unwrap() > wanted;
            let read = |reader: &mut Side| [1, 2, 1].map(|it| receive(reader, it).must_wake);
            let (_, sleeps, wakes) = race([writer, reader], wait, read);
            assert!(!sleeps || wakes.contains(&true));
        });
    }
}

/// What the kernel holds of one direction's bytes.
type Tcp = Rc<Cell<Option<Vec<u8>>>>;

/// The writer's handle and the reader's.
fn tcp() -> (Tcp, Tcp) {
    let tcp = Tcp::default();
    (tcp.clone(), tcp)
}

fn resend(writer: &mut Side, tcp: &Tcp) {
    tcp.set(Some(leave(writer)));
    writer.note_resent();
}

/// Writes until the peer is found to have left, and says whether it was.
fn write_until_left(writer: &mut Side, sizes: &[u64]) -> bool {
    sizes.iter().any(|&size| {
        send(writer, size);
        writer.has_peer_left()
    })
}

/// Reads the ring until TCP has the rest, or until it is empty. Gives the duplicates in the first
/// case, with what TCP held at that moment.
fn read_until_resent(reader: &mut Side, tcp: &Tcp) -> Option<(u64, Vec<u8>)> {
    while !reader.has_peer_resent() {
        if receive(reader, 2).bytes == 0 {
            return None;
        }
    }
    Some((reader.duplicates().unwrap().unwrap(), tcp.take().unwrap()))
}

/// The bytes from the ring have been checked as they were read.
fn assert_whole(writer: &Side, reader: &Side, duplicates: u64, resent: &[u8]) {
    let rest = stream(reader.consumed()..writer.written());
    assert_eq!(resent[duplicates as usize..], rest);
}

#[test]
fn a_writer_leaves_while_the_reader_reads() {
    for sizes in [&[][..], &[3], &[1, 2], &[3, 3]] {
        check(move |ends| {
            let (tcp, far_tcp) = tcp();
            let write = |writer: &mut Side| {
                assert!(!write_until_left(writer, sizes));
                resend(writer, &tcp);
            };
            let read = move |reader: &mut Side| read_until_resent(reader, &far_tcp);
            let ([writer, mut reader], (), found) = race(ends, write, read);
            let found = found.or_else(|| read_until_resent(&mut reader, &tcp));
            let (duplicates, resent) = found.unwrap();
            assert_whole(&writer, &reader, duplicates, &resent);
        });
    }
}

/// A writer that has not seen the reader leave may never run again, so it resends nothing here.
#[test]
fn a_reader_that_leaves_and_empties_the_ring_needs_no_later_help() {
    for (sizes, first_read) in [(&[1][..], 0), (&[3], 2), (&[1, 2], 1), (&[3, 3], 2)] {
        for writer_leaves in [false, true] {
            check(move |ends| {
                let (tcp, far_tcp) = tcp();
                let write = |writer: &mut Side| {
                    if write_until_left(writer, sizes) || writer_leaves {
                        resend(writer, &tcp);
                    }
                };
                let read = move |reader: &mut Side| {
                    receive(reader, first_read);
                    reader.leave().unwrap();
                    read_until_resent(reader, &far_tcp)
                        .ok_or_else(|| reader.insist_on_duplicates().unwrap())
                };
                let ([writer, reader], (), found) = race(ends, write, read);
                let (duplicates, resent) =
                    found.unwrap_or_else(|it| (it, tcp.take().unwrap_or_default()));
                assert_whole(&writer, &reader, duplicates, &resent);
            });
        }
    }
}

#[test]
fn a_reader_that_cannot_wait_gets_the_rest_by_tcp() {
    for (writer_leaves, reads_on) in [(false, false), (false, true), (true, false), (true, true)] {
        check(move |ends| {
            let write = |writer: &mut Side| {
                (write_until_left(writer, &[3, 3]) || writer_leaves).then(|| leave(writer))
            };
            let read = move |reader: &mut Side| {
                receive(reader, 2);
                reader.leave().unwrap();
                let duplicates = reader.insist_on_duplicates().unwrap();
                match reads_on {
                    true => duplicates + receive(reader, 4).bytes as u64,
                    false => duplicates,
                }
            };
            let ([mut writer, mut reader], resent, duplicates) = race(ends, write, read);
            let resent = resent.unwrap_or_else(|| leave(&mut writer));
            assert_eq!(reader.duplicates(), Ok(Some(duplicates)));
            assert_whole(&writer, &reader, duplicates, &resent);
        });
    }
}

#[test]
fn both_ends_leave_with_bytes_going_both_ways() {
    check(|[mut one, mut other]| {
        send(&mut one, 2);
        send(&mut other, 2);
        let finish = |end: &mut Side| {
            receive(end, 1);
            let resent = leave(end);
            (resent, end.insist_on_duplicates().unwrap())
        };
        let ([one, other], first, second) = race([one, other], finish, finish);
        assert_whole(&one, &other, second.1, &first.0);
        assert_whole(&other, &one, first.1, &second.0);
    });
}
