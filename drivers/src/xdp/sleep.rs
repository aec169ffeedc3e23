//! One descriptor to sleep on for every queue.

use std::os::fd::{AsFd, BorrowedFd};

use rustix::event::epoll::{self, CreateFlags, EventData, EventFlags};
use rustix::io::Errno;
use rustix::time::{
    Itimerspec, TimerfdClockId, TimerfdFlags, TimerfdTimerFlags, Timespec, timerfd_create,
    timerfd_settime,
};
use sidewire_sys::PrivateFd;

/// How long a busy device gets before the frames left over are offered again.
const RETRY_NANOSECONDS: i64 = 200_000;

/// Readable while any of its sources is, or once the retry timer has run out.
pub(super) struct Wakers {
    set: PrivateFd,
    retry: PrivateFd,
    retry_is_set: bool,
}

impl Wakers {
    pub(super) fn new<'a>(sources: impl Iterator<Item = BorrowedFd<'a>>) -> Result<Self, Errno> {
        let set = PrivateFd::new(epoll::create(CreateFlags::CLOEXEC)?)?;
        let retry = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
        let retry = PrivateFd::new(retry)?;
        let add = |fd: BorrowedFd<'_>| epoll::add(&set, fd, EventData::new_u64(0), EventFlags::IN);
        add(retry.as_fd())?;
        sources.into_iter().try_for_each(add)?;
        Ok(Self {
            set,
            retry,
            retry_is_set: false,
        })
    }

    /// Starts the retry timer afresh, or stops it. Either clears its expiry.
    pub(super) fn set_retry(&mut self, wanted: bool) -> Result<(), Errno> {
        if !std::mem::replace(&mut self.retry_is_set, wanted) && !wanted {
            return Ok(());
        }
        let setting = Itimerspec {
            it_interval: Timespec::default(),
            it_value: Timespec {
                tv_sec: 0,
                tv_nsec: if wanted { RETRY_NANOSECONDS } else { 0 },
            },
        };
        timerfd_settime(&self.retry, TimerfdTimerFlags::empty(), &setting).map(drop)
    }
}

impl AsFd for Wakers {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.set.as_fd()
    }
}
