//! The pages of a context that the provider maps: its doorbells, and the kernel's view of the clock.

use std::fs::File;
use std::io;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Release};
use std::sync::atomic::{AtomicU32, AtomicU64};

use rustix::mm::MapFlags;

use super::clock::Clock;
use super::shared::Shared;
use crate::protocol::LOG;

const PAGE: usize = 4096;
/// A BlueFlame register has two halves, which are used in turn.
pub(crate) const REGISTER: usize = 512;
pub(crate) const HALF: usize = REGISTER / 2;
/// Two in each doorbell page. The provider numbers them as if there were four.
pub(crate) const REGISTERS: u32 = 16;
const COMPLETION_DOORBELL: usize = 0x20;
/// `MLX5_IB_MMAP_CLOCK_INFO`, which is above the index in the page's number.
const CLOCK_PAGE: usize = (7 << 8) * PAGE;
/// Where the doorbell pages start. Without BlueFlame the provider asks for `MLX5_IB_MMAP_NC_PAGE`.
const VIEWS: [usize; 2] = [0, (3 << 8) * PAGE];

pub(crate) struct Pages(Shared);

impl Pages {
    pub(crate) fn of(file: &File) -> io::Result<Self> {
        Shared::of(file, LOG as usize, MapFlags::empty()).map(Self)
    }

    /// The provider's number for the register of a context's `nth` queue pair. Number 0 has no BlueFlame.
    pub(crate) fn register_for(nth: u32) -> u32 {
        let place = 1 + nth % (REGISTERS - 1);
        place / 2 * 4 + place % 2
    }

    /// The first eight bytes of the descriptor that was last written to this half, once.
    pub(crate) fn take_doorbell(&self, register: u32, half: usize) -> Option<[u8; 8]> {
        self.take(half_offset(register, half))
    }

    pub(crate) fn has_doorbell(&self, register: u32) -> bool {
        (0..2).any(|half| self.written(half_offset(register, half)).is_some())
    }

    /// The rest of that half, which is then cleared. The program must not be sending.
    pub(crate) fn take_flame(&self, register: u32, half: usize) -> Vec<u8> {
        let words = (8..HALF).step_by(8);
        let take = |offset| self.take(half_offset(register, half) + offset);
        words.flat_map(|it| take(it).unwrap_or_default()).collect()
    }

    pub(crate) fn take_completion_doorbell(&self) -> Option<[u8; 8]> {
        self.take(COMPLETION_DOORBELL)
    }

    fn take(&self, offset: usize) -> Option<[u8; 8]> {
        Some(self.written(offset)?.swap(0, AcqRel).to_ne_bytes())
    }

    fn written(&self, offset: usize) -> Option<&AtomicU64> {
        let mut words = VIEWS.iter().map(|view| self.word(view + offset));
        words.find(|word| word.load(Acquire) != 0)
    }

    /// Starts to rewrite `struct mlx5_ib_clock_info`. Its readers fail until `finish_clock_update`.
    pub(crate) fn start_clock_update(&self) {
        self.clock_sequence().fetch_or(1, AcqRel);
    }

    pub(crate) fn finish_clock_update(&self, clock: &Clock) {
        for (index, value) in clock.page().into_iter().enumerate() {
            self.word(CLOCK_PAGE + 8 + 8 * index).store(value, Release);
        }
        self.clock_sequence().fetch_add(1, AcqRel);
    }

    fn clock_sequence(&self) -> &AtomicU32 {
        // SAFETY: the page is mapped, and the provider reads this word whole.
        unsafe { AtomicU32::from_ptr(self.0.start().add(CLOCK_PAGE).cast()) }
    }

    fn word(&self, offset: usize) -> &AtomicU64 {
        assert!(offset < LOG as usize && offset.is_multiple_of(8));
        // SAFETY: the word is mapped and aligned.
        unsafe { AtomicU64::from_ptr(self.0.start().add(offset).cast()) }
    }
}

fn half_offset(register: u32, half: usize) -> usize {
    let register = register as usize;
    register / 4 * PAGE + 0x800 + register % 4 * REGISTER + half * HALF
}
