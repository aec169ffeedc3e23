//! The rings as any provider offers them: through the calls of verbs.

mod polling;
mod receiving;
mod sending;

pub(crate) use receiving::Receives;
pub(crate) use sending::Sends;

use super::completion::Stamps;
use super::context::Context;
use super::objects::Objects;

/// The kinds of timestamp to try for, best first. With the time of day, libmlx5 loses the completion
/// that it takes while the kernel updates the clock (`mlx5_start_poll` in its `cq.c`).
pub(super) fn stamps(device: &Context) -> &'static [Stamps] {
    match device.mlx5() {
        Some(_) => &[Stamps::Cycles, Stamps::None],
        None => &[Stamps::TimeOfDay, Stamps::None],
    }
}

/// # Safety
/// The objects outlive the rings, and have no others.
pub(super) unsafe fn rings(objects: &Objects) -> (Receives, Sends) {
    (Receives::new(objects), Sends::new(objects))
}
