//! The body of the `ring` target in `tests/fuzz`: one end, and a peer that may change anything in
//! the memory between any two loads.

use std::cell::{Cell, RefCell};
use std::io::{IoSlice, IoSliceMut};
use std::sync::atomic::Ordering;

use arbitrary::{Arbitrary, Unstructured};

use crate::{Broken, Direction, End, Memory, Word};

const CAPACITY: usize = 64;

/// Whatever the peer does, no call panics, leaves a buffer, or gives a result beyond its bounds.
pub fn withstand(input: &[u8]) {
    let memory = Hostile {
        choices: RefCell::new(Unstructured::new(input)),
        ours: Default::default(),
        theirs: Default::default(),
        copied: Cell::new(0),
    };
    let mut trial = Trial {
        end: End::new(memory),
        resend_from: None,
    };
    while !trial.end.memory().choices.borrow().is_empty() {
        let before = trial.positions();
        // An end that has been found broken must stay harmless, so the trial goes on.
        let _: Result<(), Broken> = trial.step();
        trial.check(before);
    }
}

struct Hostile<'a> {
    choices: RefCell<Unstructured<'a>>,
    ours: [Cell<u64>; Word::COUNT],
    /// As last loaded.
    theirs: [Cell<u64>; Word::COUNT],
    /// The bytes that have gone to or from a buffer in this step.
    copied: Cell<usize>,
}

impl<'a> Hostile<'a> {
    fn choose<T: Arbitrary<'a> + Default>(&self) -> T {
        self.choices.borrow_mut().arbitrary().unwrap_or_default()
    }

    fn size(&self) -> usize {
        match self.choose::<u8>() {
            small @ ..128 => usize::from(small % 8),
            large @ ..250 => usize::from(large - 128),
            huge => usize::MAX - usize::from(u8::MAX - huge),
        }
    }

    fn buffers(&self) -> Vec<Vec<u8>> {
        let buffer = |_| vec![0; self.size().min(2 * CAPACITY)];
        (0..self.choose::<u8>() % 4).map(buffer).collect()
    }

    /// Most values lie near a plausible one, since few others pass the first check.
    fn value(&self, old: u64) -> u64 {
        let ours = |word: Word| self.ours[word as usize].get();
        let near = match self.choose::<u8>() % 8 {
            0 => return self.choose(),
            1 => return old,
            2 => return ours(Word::Tail),
            3 => 0,
            4 => ours(Word::Tail),
            5 => ours(Word::Head),
            _ => old,
        };
        match self.choose() {
            true => near.wrapping_add(self.size() as u64),
            false => near.wrapping_sub(self.size() as u64),
        }
    }

    fn note_copy(&self, offset: usize, length: usize) {
        assert!(offset < CAPACITY && length <= CAPACITY - offset);
        self.copied.update(|it| it + length);
    }
}

impl Memory for Hostile<'_> {
    const CAPACITY: usize = CAPACITY;
    const PAGE: usize = 16;
    const PIECE: usize = 24;

    fn store(&self, word: Word, value: u64, _: Ordering) {
        let old = self.ours[word as usize].replace(value);
        assert!(old <= value || !matches!(word, Word::Tail | Word::Base | Word::Head));
    }

    fn load(&self, word: Word, _: Ordering) -> u64 {
        let word = &self.theirs[word as usize];
        word.update(|old| self.value(old));
        word.get()
    }

    fn agree(&self, _: Direction, value: u64) -> u64 {
        self.value(value)
    }

    fn agreed(&self, _: Direction, _: Ordering) -> u64 {
        self.value(0)
    }

    fn fence(&self, _: Ordering) {}

    fn write(&self, offset: usize, bytes: &[u8]) {
        self.note_copy(offset, bytes.len());
    }

    fn read(&self, _: Direction, offset: usize, room: &mut [u8]) {
        self.note_copy(offset, room.len());
        room.fill_with(|| self.choose());
    }
}

struct Trial<'a> {
    end: End<Hostile<'a>>,
    resend_from: Option<u64>,
}

impl Trial<'_> {
    fn step(&mut self) -> Result<(), Broken> {
        let end = &mut self.end;
        end.memory().copied.set(0);
        let (call, size) = (end.memory().choose::<u8>(), end.memory().size());
        match call {
            0..64 if self.resend_from.is_none() => self.write(size)?,
            0..64 => self.resend(size),
            64..96 => self.peek(size),
            96..136 => assert!(end.unread()? <= CAPACITY),
            136..168 => {
                let (before, unread) = (end.consumed(), end.arrived() - end.consumed());
                let bytes = end.consume(size).bytes;
                assert_eq!(bytes, size.min(unread as usize));
                assert_eq!(end.consumed(), before + bytes as u64);
            }
            168..184 => assert!(end.outstanding()? <= CAPACITY),
            184..200 => assert!(end.take_used()?.is_none_or(|it| it <= CAPACITY)),
            200..212 => assert!(end.await_room(size)? <= CAPACITY),
            212..224 => {
                let before = end.arrived();
                assert_eq!(end.await_data()?, end.arrived() > before);
            }
            224..232 => assert!(end.duplicates()?.is_none_or(|it| it <= end.consumed())),
            232..236 => assert!(end.insist_on_duplicates()? <= end.consumed()),
            236..244 => {
                let position = end.leave()?;
                assert_eq!(*self.resend_from.get_or_insert(position), position);
                assert!(end.written() - position <= CAPACITY as u64);
            }
            244.. => {
                // Any answer to these is within bounds.
                end.invite();
                end.start(size as u64);
                end.note_resent();
                end.shares_processor(size as u32);
                _ = (end.is_invited(), end.peers_start());
                _ = (end.has_peer_left(), end.has_peer_resent());
            }
        }
        Ok(())
    }

    fn write(&mut self, limit: usize) -> Result<(), Broken> {
        let end = &mut self.end;
        let (buffers, skip, before) = (end.memory().buffers(), end.memory().size(), end.written());
        let data: Vec<_> = buffers.iter().map(|it| IoSlice::new(it)).collect();
        let outcome = end.write(&data, skip, limit);
        let bytes = outcome.unwrap_or_default().bytes;
        assert!(bytes <= buffers.concat().len().saturating_sub(skip));
        assert!(bytes == 0 || end.most_outstanding() <= limit);
        assert_eq!(end.written(), before + bytes as u64);
        assert_eq!(end.memory().copied.get(), bytes);
        outcome.map(drop)
    }

    fn peek(&self, skip: usize) {
        let (end, mut buffers) = (&self.end, self.end.memory().buffers());
        let room = buffers.concat().len().saturating_sub(skip);
        let mut slices: Vec<_> = buffers.iter_mut().map(|it| IoSliceMut::new(it)).collect();
        let bytes = end.peek(&mut slices, skip);
        assert_eq!(bytes, room.min((end.arrived() - end.consumed()) as usize));
        assert_eq!(end.memory().copied.get(), bytes);
    }

    fn resend(&self, sent: usize) {
        let (end, from) = (&self.end, self.resend_from.expect("it has left"));
        let position = from.saturating_add(sent as u64).min(end.written());
        for mut room in end.memory().buffers() {
            let bytes = end.copy_written(position, &mut room);
            assert_eq!(bytes, room.len().min((end.written() - position) as usize));
            assert_eq!(end.memory().copied.take(), bytes);
        }
    }

    fn positions(&self) -> [u64; 4] {
        let end = &self.end;
        let taken = end.written() - end.most_outstanding() as u64;
        [taken, end.written(), end.consumed(), end.arrived()]
    }

    fn check(&self, before: [u64; 4]) {
        let now @ [taken, written, consumed, arrived] = self.positions();
        assert!(before.iter().zip(&now).all(|(before, now)| before <= now));
        assert!(written - taken <= CAPACITY as u64 && arrived - consumed <= CAPACITY as u64);
        assert_eq!(self.end.memory().ours[Word::Tail as usize].get(), written);
    }
}
