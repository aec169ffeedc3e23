//! The threads that are asleep in the kernel on an engine, and the bells that wake them.

use std::mem;

use libc::pollfd;

use crate::bell::Bell;

/// Every frame wakes each thread that watches the queues. The others rely on their bells.
const MOST_WATCHERS: u32 = 4;

#[derive(Default)]
pub struct Sleepers {
    places: Vec<Place>,
    vacant: Vec<usize>,
    /// Sleepers that a frame wakes.
    watchers: u32,
    /// Sleepers that depend on some other thread taking their frames.
    dependants: u32,
    wake_ups: u64,
}

#[derive(Default)]
struct Place {
    bell: Option<Bell>,
    /// Asleep, and not rung yet.
    to_ring: bool,
}

/// A thread's place among them, from [`Sleepers::enter`] until [`Sleepers::leave`].
pub struct Sleeper {
    place: usize,
    is_watcher: bool,
}

impl Sleeper {
    /// Its bit in a file's mask of sleepers. Places share 64 bits, at worst for a needless wake-up.
    pub fn bit(&self) -> u64 {
        1 << (self.place % 64)
    }

    pub fn is_watcher(&self) -> bool {
        self.is_watcher
    }
}

impl Sleepers {
    /// The thread becomes a watcher if it `would_watch` and there is room.
    pub fn enter(&mut self, would_watch: bool) -> Sleeper {
        let place = self.vacant.pop().unwrap_or_else(|| {
            self.places.push(Place::default());
            self.places.len() - 1
        });
        let is_watcher = would_watch && self.watchers < MOST_WATCHERS;
        *self.count(is_watcher) += 1;
        Sleeper { place, is_watcher }
    }

    /// Gives the bell to sleep on, which rings from now on.
    pub fn fall_asleep(&mut self, sleeper: &Sleeper) -> Option<pollfd> {
        let place = &mut self.places[sleeper.place];
        place.to_ring = true;
        place.bell = place.bell.take().or_else(Bell::new);
        place.bell.as_ref().map(Bell::entry)
    }

    /// Undoes [`Sleepers::fall_asleep`]. The bell may have been `heard` because a signal rang it.
    pub fn wake_up(&mut self, sleeper: &Sleeper, heard: bool) {
        let place = &mut self.places[sleeper.place];
        let rung = !mem::take(&mut place.to_ring);
        if let Some(bell) = place.bell.as_ref().filter(|_| rung || heard) {
            bell.silence();
        }
    }

    pub fn leave(&mut self, sleeper: Sleeper) {
        *self.count(sleeper.is_watcher) -= 1;
        self.vacant.push(sleeper.place);
    }

    fn count(&mut self, watching: bool) -> &mut u32 {
        match watching {
            true => &mut self.watchers,
            false => &mut self.dependants,
        }
    }

    pub fn has_watchers(&self) -> bool {
        self.watchers > 0
    }

    pub fn has_dependants(&self) -> bool {
        self.dependants > 0
    }

    /// A count, so that a spinning thread looks again only when something has happened.
    #[inline]
    pub fn wake_ups(&self) -> u64 {
        self.wake_ups
    }

    /// Counts a wake-up, and rings for the sleepers that have these bits.
    #[inline]
    pub fn wake(&mut self, bits: u64) {
        self.wake_ups += 1;
        if bits != 0 {
            self.ring(bits);
        }
    }

    fn ring(&mut self, mut bits: u64) {
        while bits != 0 {
            let first = bits.trailing_zeros() as usize;
            bits &= bits - 1;
            for place in self.places.iter_mut().skip(first).step_by(64) {
                if let (true, Some(bell)) = (mem::take(&mut place.to_ring), &place.bell) {
                    bell.ring();
                }
            }
        }
    }
}
