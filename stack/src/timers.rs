//! A heap with at most one deadline for each key.
//!
//! A deadline only ever moves closer. When its owner wants a later one, as with every segment
//! sent, the early one stays and the owner schedules again when it fires.

use crate::arena::Key;
use crate::time::Instant;

const ABSENT: u32 = u32::MAX;

pub(crate) struct Timers {
    /// The deadline at the top of the heap, which every call into the stack asks for.
    next: Instant,
    heap: Vec<(Instant, Key)>,
    /// Where each key is in the heap, by the key's index.
    positions: Vec<u32>,
}

impl Default for Timers {
    fn default() -> Self {
        Self {
            next: Instant::NEVER,
            heap: Vec::new(),
            positions: Vec::new(),
        }
    }
}

impl Timers {
    /// Makes room for `key`, so that scheduling it never allocates.
    pub(crate) fn admit(&mut self, key: Key) {
        if self.positions.len() <= key.index() {
            self.positions.resize(key.index() + 1, ABSENT);
            self.heap.reserve(self.positions.len() - self.heap.len());
        }
    }

    /// Makes `key` fire at `deadline` or earlier.
    pub(crate) fn schedule(&mut self, key: Key, deadline: Instant) {
        self.admit(key);
        let mut position = self.positions[key.index()] as usize;
        if position == ABSENT as usize {
            position = self.heap.len();
            self.heap.push((deadline, key));
        }
        let earliest = self.heap[position].0.min(deadline);
        self.place(position, (earliest, key));
        self.next = self.heap[0].0;
    }

    pub(crate) fn cancel(&mut self, key: Key) {
        let Some(position) = self.positions.get_mut(key.index()) else {
            return;
        };
        let position = core::mem::replace(position, ABSENT) as usize;
        if position == ABSENT as usize {
            return;
        }
        self.heap.swap_remove(position);
        if let Some(&moved) = self.heap.get(position) {
            self.place(position, moved);
        }
        self.next = self.heap.first().map_or(Instant::NEVER, |entry| entry.0);
    }

    #[inline]
    pub(crate) fn next(&self) -> Instant {
        self.next
    }

    /// Takes the key with the earliest deadline, if that is no later than `now`.
    #[inline]
    pub(crate) fn pop(&mut self, now: Instant) -> Option<Key> {
        let &(_, key) = self.heap.first().filter(|entry| entry.0 <= now)?;
        self.cancel(key);
        Some(key)
    }

    /// Puts `entry` into the heap, which has a hole at `hole`.
    fn place(&mut self, mut hole: usize, entry: (Instant, Key)) {
        while hole > 0 && entry.0 < self.heap[(hole - 1) / 2].0 {
            self.set(hole, self.heap[(hole - 1) / 2]);
            hole = (hole - 1) / 2;
        }
        while let Some(child) = self.earlier_child(hole)
            && self.heap[child].0 < entry.0
        {
            self.set(hole, self.heap[child]);
            hole = child;
        }
        self.set(hole, entry);
    }

    fn earlier_child(&self, parent: usize) -> Option<usize> {
        (2 * parent + 1..self.heap.len().min(2 * parent + 3))
            .min_by_key(|&child| self.heap[child].0)
    }

    fn set(&mut self, position: usize, entry: (Instant, Key)) {
        self.heap[position] = entry;
        self.positions[entry.1.index()] = position as u32;
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::arena::Arena;

    #[test]
    fn agrees_with_a_plain_list() {
        let (mut rng, mut arena) = (fastrand::Rng::with_seed(1), Arena::new());
        let keys: Vec<Key> = (0..50).map(|_| arena.insert(())).collect();
        let (mut timers, mut model) = (Timers::default(), [Instant::NEVER; 50]);
        for _ in 0..100_000 {
            let (index, time) = (rng.usize(..50), Instant::from_nanos(rng.u64(..1000)));
            match rng.u8(..5) {
                0 => {
                    timers.cancel(keys[index]);
                    model[index] = Instant::NEVER;
                }
                1 => {
                    let earliest = timers.next();
                    let fired = timers.pop(time).map(|key| &mut model[key.index()]);
                    let deadline = fired.map(|it| core::mem::replace(it, Instant::NEVER));
                    assert_eq!(deadline, Some(earliest).filter(|it| *it <= time));
                }
                _ => {
                    timers.schedule(keys[index], time);
                    model[index] = model[index].min(time);
                }
            }
            assert_eq!(Some(timers.next()), model.into_iter().min());
        }
    }
}
