//! The lock of all that the program's threads share. It inherits priority: while a real-time thread waits, the kernel runs the
//! holder at that thread's priority. Unlike std's, it also tells a spinning holder that someone
//! else wants a turn, and the child of a `fork` can take it over.

use std::hint::spin_loop;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::Duration;

use rustix::io::Errno;
use rustix::thread::futex::{self, Flags, Timespec};
use rustix::thread::{nanosleep, sched_yield};

const FREE: u32 = 0;
/// Long enough to outlast a holder's kick of a software device.
const SPINS: u32 = 500;
const YIELDS: u32 = 16;
/// A waiter looks again after this many nanoseconds: see [`Lock::hand_on`].
const LONGEST_SLEEP: u64 = 10_000_000;
/// Between two tries, where the kernel will not queue the waiter.
const PAUSE: Timespec = Timespec {
    tv_sec: 0,
    tv_nsec: 50_000,
};

/// Each method that takes a `thread` wants the caller's id, as `gettid` gives it.
#[derive(Default)]
pub struct Lock {
    /// The holder's id, with the kernel's flags. See futex(2).
    holder: AtomicU32,
    /// Threads that found it held and do not have it yet.
    waiting: AtomicU32,
}

impl Lock {
    pub const fn new() -> Self {
        Self {
            holder: AtomicU32::new(FREE),
            waiting: AtomicU32::new(0),
        }
    }

    #[inline]
    pub fn acquire(&self, thread: u32) {
        if !self.try_acquire(thread) {
            self.contend(thread, || false);
        }
    }

    /// Says whether it has got the lock. It asks `gives_up` after each sleep.
    #[inline]
    pub fn acquire_unless(&self, thread: u32, gives_up: fn() -> bool) -> bool {
        self.try_acquire(thread) || self.contend(thread, gives_up)
    }

    #[inline]
    pub fn try_acquire(&self, thread: u32) -> bool {
        (self.holder.compare_exchange(FREE, thread, Acquire, Relaxed)).is_ok()
    }

    #[inline]
    pub fn release(&self, thread: u32) {
        if (self.holder.compare_exchange(thread, FREE, Release, Relaxed)).is_err() {
            self.hand_on();
        }
    }

    /// Holds it while `work` runs.
    #[inline]
    pub fn hold<T>(&self, thread: u32, work: impl FnOnce() -> T) -> T {
        self.acquire(thread);
        (work(), self.release(thread)).0
    }

    #[inline]
    pub fn is_held(&self) -> bool {
        self.holder.load(Relaxed) != FREE
    }

    #[inline]
    pub fn is_wanted(&self) -> bool {
        self.waiting.load(Relaxed) != 0
    }

    /// After a release, gives a waiting thread the time to take the lock.
    pub fn stand_back(&self) {
        for turn in 0..SPINS + YIELDS {
            if !self.is_wanted() || self.holder.load(Relaxed) != FREE {
                return;
            }
            if turn < SPINS {
                spin_loop()
            } else {
                sched_yield()
            }
        }
    }

    /// For the holder in the child of a `fork`, which has a new id, and no other thread.
    pub fn inherit(&self, thread: u32) {
        self.waiting.store(0, Relaxed);
        self.holder.store(thread, Relaxed);
    }

    #[cold]
    fn contend(&self, thread: u32, gives_up: fn() -> bool) -> bool {
        self.waiting.fetch_add(1, Relaxed);
        let is_taken = || self.holder.load(Relaxed) == FREE && self.try_acquire(thread);
        let mut has_it = (0..SPINS).any(|_| (spin_loop(), is_taken()).1);
        while !has_it {
            has_it = is_taken() || self.sleep();
            if !has_it && gives_up() {
                break;
            }
        }
        self.waiting.fetch_sub(1, Relaxed);
        has_it
    }

    /// Says whether the kernel has given us the lock.
    fn sleep(&self) -> bool {
        let end = crate::clock::wall() + LONGEST_SLEEP;
        let end = Timespec::try_from(Duration::from_nanos(end)).unwrap_or(PAUSE);
        match futex::lock_pi(&self.holder, Flags::PRIVATE, Some(&end)) {
            Ok(()) => self.holder.load(Acquire) != FREE,
            Err(Errno::TIMEDOUT) => false,
            Err(_) => (nanosleep(&PAUSE), false).1,
        }
    }

    /// The child of a `vfork` may hold the lock in its parent's name, and the kernel then refuses
    /// to pass it on. The waiters find it free when their sleep ends.
    #[cold]
    fn hand_on(&self) {
        self.holder.fetch_or(0, Release);
        if futex::unlock_pi(&self.holder, Flags::PRIVATE).is_err() {
            self.holder.store(FREE, Release);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn count_under_the_lock(name: impl Fn() -> u32 + Sync) {
        let (lock, total) = (Lock::new(), AtomicU32::new(0));
        std::thread::scope(|scope| {
            for _ in 0..4 {
                scope.spawn(|| {
                    let thread = name();
                    for round in 0..20_000 {
                        lock.acquire(thread);
                        let before = total.load(Relaxed);
                        if round % 5000 == 0 {
                            std::thread::sleep(Duration::from_millis(1));
                        }
                        total.store(before + 1, Relaxed);
                        lock.release(thread);
                    }
                });
            }
        });
        assert_eq!(total.into_inner(), 80_000);
        assert!(!lock.is_wanted());
    }

    fn own_id() -> u32 {
        crate::kernel::thread_id() as u32
    }

    #[test]
    fn no_update_is_lost_between_threads() {
        count_under_the_lock(own_id);
    }

    /// As `/proc` has it: negative for a real-time thread.
    fn priority(thread: u32) -> i32 {
        let stat = std::fs::read_to_string(format!("/proc/self/task/{thread}/stat")).unwrap();
        let field = stat.rsplit_once(") ").unwrap().1.split(' ').nth(15);
        field.unwrap().parse().unwrap()
    }

    #[test]
    fn a_real_time_waiter_lends_the_holder_its_priority() {
        let (lock, holder, start) = (Lock::new(), own_id(), std::time::Instant::now());
        lock.acquire(holder);
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let parameters = libc::sched_param { sched_priority: 7 };
                // SAFETY: the call only reads the structure, and changes only this thread.
                let result = unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &parameters) };
                assert_eq!(result, 0);
                lock.hold(own_id(), || ());
            });
            let mut looks = std::iter::repeat_with(|| priority(holder))
                .take_while(|_| start.elapsed().as_secs() < 20);
            let is_raised = looks.any(|it| it == -8);
            lock.release(holder);
            assert!(is_raised);
        });
        assert!(priority(holder) >= 0);
    }

    #[test]
    fn no_update_is_lost_if_they_hold_it_in_the_name_of_another() {
        let parent = own_id();
        count_under_the_lock(|| parent);
    }
}
