//! The runtime's lock. Unlike std's, it tells a spinning holder that someone else wants a turn,
//! and the child of a `fork` can reset it.

use std::hint::spin_loop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use rustix::thread::{futex, sched_yield};

const FREE: u32 = 0;
const HELD: u32 = 1;
const HELD_WITH_SLEEPERS: u32 = 2;
/// Long enough to outlast a holder's kick of a software device.
const SPINS: u32 = 500;
const YIELDS: u32 = 16;

pub(crate) struct Lock {
    state: AtomicU32,
    /// Threads that found it held and do not have it yet.
    waiting: AtomicU32,
}

impl Lock {
    pub(crate) const fn new() -> Self {
        Self {
            state: AtomicU32::new(FREE),
            waiting: AtomicU32::new(0),
        }
    }

    #[inline]
    pub(crate) fn acquire(&self) {
        if !self.try_acquire() {
            self.contend();
        }
    }

    #[inline]
    pub(crate) fn release(&self) {
        if self.state.swap(FREE, Release) == HELD_WITH_SLEEPERS {
            let _ = futex::wake(&self.state, futex::Flags::PRIVATE, 1);
        }
    }

    #[inline]
    pub(crate) fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    /// After a release, gives a waiting thread the time to take the lock.
    pub(crate) fn stand_back(&self) {
        for turn in 0..SPINS + YIELDS {
            if !self.is_wanted() || self.state.load(Relaxed) != FREE {
                return;
            }
            if turn < SPINS {
                spin_loop()
            } else {
                sched_yield()
            }
        }
    }

    /// For the holder in the child of a `fork`, where the waiting threads do not exist.
    pub(crate) fn forget_waiters(&self) {
        self.waiting.store(0, Relaxed);
        self.state.store(HELD, Relaxed);
    }

    #[inline]
    fn try_acquire(&self) -> bool {
        self.state
            .compare_exchange(FREE, HELD, Acquire, Relaxed)
            .is_ok()
    }

    #[cold]
    fn contend(&self) {
        self.waiting.fetch_add(1, Relaxed);
        let acquired = (0..SPINS).any(|_| {
            spin_loop();
            self.state.load(Relaxed) == FREE && self.try_acquire()
        });
        while !acquired && self.state.swap(HELD_WITH_SLEEPERS, Acquire) != FREE {
            let _ = futex::wait(&self.state, futex::Flags::PRIVATE, HELD_WITH_SLEEPERS, None);
        }
        self.waiting.fetch_sub(1, Relaxed);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_update_is_lost_between_threads() {
        let (lock, total) = (Lock::new(), AtomicU32::new(0));
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    for _ in 0..20_000 {
                        lock.acquire();
                        total.store(total.load(Relaxed) + 1, Relaxed);
                        lock.release();
                    }
                });
            }
        });
        assert_eq!(total.into_inner(), 80_000);
        assert!(!lock.is_wanted());
    }
}
