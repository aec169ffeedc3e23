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
use super::context::Context;
use super::objects::Objects;
use crate::DeviceError;

/// The kinds of timestamp to try for, best first. A real-time clock is the one that PTP sets, also
/// through another port or from a hypervisor. The page that converts cycles follows only this port's.
pub(super) fn stamps(device: &Context) -> &'static [Stamps] {
    // SAFETY: the context is open, and this provider's.
    match (device.mlx5()).is_some_and(|it| unsafe { it.has_real_time(device.as_ptr()) }) {
        true => &[Stamps::TimeOfDay, Stamps::Cycles, Stamps::None],
        false => &[Stamps::Cycles, Stamps::None],
    }
}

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
