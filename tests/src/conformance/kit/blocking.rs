//! Time, and doing something while a call is blocked.

use super::raw::system_call;
use super::*;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::{Duration, Instant};

/// How long a case waits for something that must happen.
pub const TIME_LIMIT_MS: i64 = 10_000;
/// The timeout that cases give to a call that they expect to time out.
pub const SHORT_MS: c_int = 50;

pub fn time_value(milliseconds: i64) -> timeval {
    timeval {
        tv_sec: milliseconds / 1000,
        tv_usec: milliseconds % 1000 * 1000,
    }
}

pub fn time_spec(milliseconds: i64) -> timespec {
    timespec {
        tv_sec: milliseconds / 1000,
        tv_nsec: milliseconds % 1000 * 1_000_000,
    }
}

pub fn pause_ms(milliseconds: u64) {
    thread::sleep(Duration::from_millis(milliseconds));
}

#[track_caller]
pub fn eventually(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(
            start.elapsed().as_millis() < TIME_LIMIT_MS as u128,
            "the wait here never ended"
        );
        pause_ms(1);
    }
}

/// A call's result, and whether it took as long as [`SHORT_MS`], less the kernel's coarsest tick.
pub fn waited<T>(call: impl FnOnce() -> T) -> (T, bool) {
    lasted(SHORT_MS as u64 - 10, call)
}

pub fn lasted<T>(milliseconds: u64, call: impl FnOnce() -> T) -> (T, bool) {
    let start = Instant::now();
    (
        call(),
        start.elapsed() >= Duration::from_millis(milliseconds),
    )
}

/// A thread that another one can watch and signal.
#[derive(Clone, Copy)]
pub struct Waiter(pub pid_t);

impl Waiter {
    pub fn current() -> Self {
        Self(system_call!(SYS_gettid).unwrap() as pid_t)
    }

    pub fn signal(self, signal: c_int) {
        system_call!(SYS_tgkill, std::process::id(), self.0, signal).unwrap();
    }

    /// Returns once the thread has stayed asleep, or has spun for longer than any call works.
    pub fn await_blocked(self) {
        self.await_blocked_unless(&AtomicBool::new(false));
    }

    fn await_blocked_unless(self, returned: &AtomicBool) {
        let (start, mut looks_asleep) = (self.processor_time(), 0);
        eventually(|| {
            looks_asleep = if self.is_asleep() {
                looks_asleep + 1
            } else {
                0
            };
            let spun = self.processor_time() - start > Duration::from_millis(10);
            looks_asleep >= 5 || spun || returned.load(SeqCst)
        });
    }

    pub fn is_asleep(self) -> bool {
        read_hidden(&format!("/proc/self/task/{}/stat", self.0)).contains(") S ")
    }

    fn processor_time(self) -> Duration {
        // The kernel's encoding of a thread's CPU clock, as in `pthread_getcpuclockid`.
        let clock = (!self.0 << 3) | 6;
        let mut time = timespec::zeroed();
        system_call!(SYS_clock_gettime, clock, &raw mut time).unwrap();
        Duration::new(time.tv_sec as u64, time.tv_nsec as u32)
    }
}

/// Makes a call, and runs `action` in another thread once the call has blocked.
pub fn blocked_until<T, Ignored>(
    call: impl FnOnce() -> T,
    action: impl FnOnce(Waiter) -> Ignored + Send,
) -> T {
    let (waiter, entered, returned) = (
        Waiter::current(),
        AtomicBool::new(false),
        AtomicBool::new(false),
    );
    thread::scope(|scope| {
        scope.spawn(|| {
            eventually(|| entered.load(SeqCst));
            waiter.await_blocked_unless(&returned);
            assert!(!returned.load(SeqCst), "a call that should block returned");
            action(waiter);
        });
        entered.store(true, SeqCst);
        let result = call();
        returned.store(true, SeqCst);
        result
    })
}

/// Runs two things at once, the first in the calling thread.
pub fn together<A, B: Send>(
    first: impl FnOnce() -> A,
    second: impl FnOnce() -> B + Send,
) -> (A, B) {
    thread::scope(|scope| {
        let other = scope.spawn(second);
        (first(), other.join().unwrap())
    })
}
