//! The threads that are asleep in the kernel, and the bells that wake them.

use std::mem;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use libc::pollfd;
use rustix::event::{EventfdFlags, eventfd};
use sidewire_sys::{PrivateFd, kernel};

use super::Watch;
use crate::runtime::Runtime;
use crate::section::Section;

/// Threads that have given the kernel the numbers of our descriptors and are not back yet.
static DOZING: AtomicU32 = AtomicU32::new(0);

/// Runs `sleep`, which uses the numbers of our descriptors, without the lock.
pub(crate) fn doze<T>(section: &mut Section, sleep: impl FnOnce() -> T) -> T {
    DOZING.fetch_add(1, Relaxed);
    section.unlocked_as_it_is(|| {
        let woken = sleep();
        DOZING.fetch_sub(1, Release);
        woken
    })
}

/// An eventfd.
pub(crate) struct Bell(PrivateFd);

impl Bell {
    pub(crate) fn new() -> Option<Self> {
        let fd = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK).ok()?;
        PrivateFd::new(fd).ok().map(Self)
    }

    pub(crate) fn ring(&self) {
        Self::ring_number(self.0.as_raw_fd());
    }

    pub(crate) fn ring_number(fd: RawFd) {
        if fd >= 0 {
            let _ = kernel::write(fd, &1_u64.to_ne_bytes());
        }
    }

    pub(crate) fn silence(&self) {
        let _ = rustix::io::read(&self.0, &mut [0; 8]);
    }

    pub(crate) fn entry(&self) -> pollfd {
        kernel::poll_entry(self.0.as_raw_fd(), libc::POLLIN)
    }
}

#[derive(Default)]
pub(crate) struct Sleepers {
    seats: Vec<Seat>,
    vacant: Vec<usize>,
    /// Sleepers that a frame wakes.
    pub(crate) watchers: u32,
    /// Sleepers that depend on some other thread taking their frames.
    pub(crate) dependants: u32,
}

#[derive(Default)]
struct Seat {
    bell: Option<Bell>,
    /// Asleep, and not rung yet.
    to_ring: bool,
    list: Vec<pollfd>,
}

/// Seats share the 64 bits, which costs no more than a needless wake-up.
fn bit(seat: usize) -> u64 {
    1 << (seat % 64)
}

impl Sleepers {
    pub(super) fn seat(&mut self) -> (usize, Watch) {
        let seat = self.vacant.pop().unwrap_or_else(|| {
            self.seats.push(Seat::default());
            self.seats.len() - 1
        });
        let list = mem::take(&mut self.seats[seat].list);
        (
            seat,
            Watch {
                bit: bit(seat),
                list,
                restless: false,
            },
        )
    }

    pub(super) fn vacate(&mut self, seat: usize, mut list: Vec<pollfd>) {
        list.clear();
        self.seats[seat].list = list;
        self.vacant.push(seat);
    }

    /// Gives the seat's bell to sleep on.
    pub(super) fn fall_asleep(&mut self, seat: usize, watching: bool) -> Option<pollfd> {
        *self.count(watching) += 1;
        let seat = &mut self.seats[seat];
        seat.to_ring = true;
        seat.bell = seat.bell.take().or_else(Bell::new);
        seat.bell.as_ref().map(Bell::entry)
    }

    pub(super) fn wake_up(&mut self, seat: usize, watching: bool, heard: bool) {
        *self.count(watching) -= 1;
        let seat = &mut self.seats[seat];
        let rung = !mem::take(&mut seat.to_ring);
        if let Some(bell) = seat.bell.as_ref().filter(|_| rung || heard) {
            bell.silence();
        }
    }

    fn count(&mut self, watching: bool) -> &mut u32 {
        if watching {
            &mut self.watchers
        } else {
            &mut self.dependants
        }
    }

    pub(crate) fn ring(&mut self, mut bits: u64) {
        while bits != 0 {
            let first = bits.trailing_zeros() as usize;
            bits &= bits - 1;
            for seat in self.seats.iter_mut().skip(first).step_by(64) {
                if let (true, Some(bell)) = (mem::take(&mut seat.to_ring), &seat.bell) {
                    bell.ring();
                }
            }
        }
    }

    /// In the child of a `fork`, where no thread sleeps.
    pub(crate) fn forget_all(&mut self) {
        *self = Self::default();
        DOZING.store(0, Relaxed);
    }
}

impl Runtime {
    /// Returns once no thread is using the numbers of our descriptors.
    pub(crate) fn recall_sleepers(&mut self) {
        self.sleepers.ring(u64::MAX);
        self.service.nudge();
        while DOZING.load(Acquire) != 0 {
            rustix::thread::sched_yield();
        }
    }
}
