//! Poll events. `poll` and epoll give them the same values.

use sidewire_stack::Readiness;

pub(crate) const READABLE: u32 = (libc::EPOLLIN | libc::EPOLLRDNORM) as u32;
pub(crate) const WRITABLE: u32 = (libc::EPOLLOUT | libc::EPOLLWRNORM) as u32;
/// A datagram socket adds this to [`WRITABLE`].
pub(crate) const BAND_WRITABLE: u32 = libc::EPOLLWRBAND as u32;
pub(crate) const ERROR: u32 = libc::EPOLLERR as u32;
/// Reported whether or not they were asked for.
pub(crate) const UNASKED: u32 = ERROR | libc::EPOLLHUP as u32;
/// What a kernel socket can add to the readiness of its accelerated half.
pub(crate) const INCOMING: u32 = READABLE | UNASKED | (libc::EPOLLRDHUP | libc::EPOLLPRI) as u32;
pub(crate) const ALL: u32 = u32::MAX;

#[inline]
pub(crate) fn of(readiness: Readiness) -> u32 {
    let with = |flag, events| if readiness.contains(flag) { events } else { 0 };
    readiness.bits() | with(Readiness::IN, READABLE) | with(Readiness::OUT, WRITABLE)
}
