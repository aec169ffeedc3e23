//! The direct path: on an mlx5 we write the descriptors, ring the doorbells and read the completions
//! ourselves. libmlx5 only makes the rings, and says where they are.

mod barriers;
mod completions;
mod receiving;
mod sending;

use rustix::io::Errno;

pub(super) use self::receiving::Receives;
pub(super) use self::sending::Sends;
use super::completion::Stamps;
use super::objects::Objects;
use crate::DeviceError;

/// The kinds of timestamp to try for, best first. An adapter that has only a real-time clock
/// refuses a queue pair that wants cycles (`get_ts_format` in Linux's `hw/mlx5/qp.c`).
pub(super) const STAMPS: &[Stamps] = &[Stamps::Cycles, Stamps::TimeOfDay, Stamps::None];

/// Fails if the rings are not laid out as we write them, as with `MLX5_QP_SIGNATURE`.
///
/// # Safety
/// The objects outlive the rings, and have no others.
pub(super) unsafe fn rings(objects: &Objects) -> Result<(Receives, Sends), DeviceError> {
    let unsuitable = DeviceError::of("mlx5dv_init_obj")(Errno::OPNOTSUPP);
    let mlx5 = objects.context().mlx5().ok_or(unsuitable)?;
    // SAFETY: the objects are live, and this provider's.
    let (pair, receives, sends) = unsafe {
        (
            mlx5.queue_pair(objects.pair())?,
            mlx5.completions(objects.receive_completions())?,
            mlx5.completions(objects.send_completions())?,
        )
    };
    let rings = Receives::new(objects, &pair, &receives).zip(Sends::new(objects, &pair, &sends));
    rings.ok_or(unsuitable)
}
