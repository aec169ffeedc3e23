//! One descriptor that is readable when any of a driver's is.

use std::mem::MaybeUninit;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::{Timespec, epoll};
use sidewire_sys::PrivateFd;

use crate::DeviceError;

/// What can wake a sleeper.
#[derive(Clone, Copy)]
pub(super) enum Source {
    Completions = 1,
    Device = 2,
    /// A socket to the gateway, which is watched only for its closing.
    Gateway = 4,
}

/// The sources that are ready.
#[derive(Clone, Copy)]
pub(super) struct Ready(u64);

impl Ready {
    pub(super) fn has(self, source: Source) -> bool {
        self.0 & source as u64 != 0
    }
}

pub(super) struct Events(PrivateFd);

impl Events {
    pub(super) fn new() -> Result<Self, DeviceError> {
        epoll::create(epoll::CreateFlags::CLOEXEC)
            .and_then(PrivateFd::new)
            .map(Self)
            .map_err(DeviceError::of("epoll_create"))
    }

    pub(super) fn watch(&self, fd: BorrowedFd<'_>, source: Source) -> Result<(), DeviceError> {
        let data = epoll::EventData::new_u64(source as u64);
        let interest = match source {
            Source::Gateway => epoll::EventFlags::RDHUP,
            _ => epoll::EventFlags::IN,
        };
        epoll::add(&self.0, fd, data, interest).map_err(DeviceError::of("epoll_ctl"))
    }

    /// Never blocks.
    pub(super) fn ready(&self) -> Result<Ready, DeviceError> {
        let mut buffer = [MaybeUninit::<epoll::Event>::uninit(); 4];
        let (events, _) = epoll::wait(&self.0, &mut buffer, Some(&Timespec::default()))
            .map_err(DeviceError::of("epoll_wait"))?;
        Ok(Ready(
            events
                .iter()
                .fold(0, |all, event| all | { event.data }.u64()),
        ))
    }
}

impl AsFd for Events {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}
