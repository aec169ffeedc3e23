//! An mlx5's cycles as the time of day, by the page in which the kernel relates the two.

use std::num::NonZeroU64;

use rdma_sys::ibv_context;
use rustix::io::Errno;

use super::context::Context;
use super::mlx5dv::{ClockPage, Mlx5};

/// The kernel takes well under a microsecond to update the page, as it does at each PTP adjustment.
const ATTEMPTS: usize = 16;
/// In nanoseconds: how far a timestamp may be from a page that could not be read afresh.
const LONGEST_GUESS: u64 = 4_000_000_000;

pub(super) struct CycleClock {
    mlx5: Mlx5,
    context: *mut ibv_context,
    last_good: ClockPage,
}

impl CycleClock {
    /// `None` if the kernel has no such page. The context must outlive the clock.
    pub(super) fn new(device: &Context) -> Option<Self> {
        let mut clock = Self {
            mlx5: *device.mlx5()?,
            context: device.as_ptr(),
            last_good: ClockPage::default(),
        };
        matches!(clock.refresh(), Ok(()) | Err(Errno::BUSY)).then_some(clock)
    }

    fn refresh(&mut self) -> Result<(), Errno> {
        // SAFETY: the context is open, and is this provider's.
        let page = unsafe { self.mlx5.clock_page(self.context) };
        page.map(|it| self.last_good = it).map_err(|it| it.errno)
    }

    #[inline(never)]
    pub(super) fn time_of(&mut self, cycles: u64) -> Option<NonZeroU64> {
        let is_fresh = (0..ATTEMPTS).any(|_| self.refresh().is_ok());
        let time = convert(&self.last_good, cycles);
        let is_near = time.abs_diff(self.last_good.nanoseconds) <= LONGEST_GUESS;
        NonZeroU64::new(time).filter(|_| is_fresh || is_near)
    }
}

/// The counter wraps at the mask, so a timestamp lies on whichever side of the page's is nearer.
fn convert(page: &ClockPage, cycles: u64) -> u64 {
    let mut ahead = i128::from(cycles.wrapping_sub(page.cycles) & page.mask);
    if ahead > i128::from(page.mask / 2) {
        ahead -= i128::from(page.mask) + 1;
    }
    let scaled = ahead * i128::from(page.multiplier) + i128::from(page.fraction);
    (page.nanoseconds).wrapping_add_signed((scaled >> page.shift.min(64)) as i64)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn cycles_count_from_the_pages_in_both_directions_and_across_the_wrap() {
        let (nanoseconds, mask) = (1_000_000_000_000_000, (1 << 41) - 1);
        let page = ClockPage {
            nanoseconds,
            cycles: mask - 9,
            fraction: 0,
            multiplier: 13 << 22,
            shift: 23,
            mask,
        };
        assert_eq!(convert(&page, 10), nanoseconds + 130);
        assert_eq!(convert(&page, mask - 29), nanoseconds - 130);
        assert_eq!(convert(&page, (1 << 39) - 10), nanoseconds + (13 << 38));
    }
}
