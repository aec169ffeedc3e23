//! Waking the service thread for each datagram that the kernel's half of a UDP socket gets.
//!
//! Where frames have no timestamps, only a prompt look at the devices separates those that came
//! before such a datagram from those that come after it.

use std::os::fd::{AsRawFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLET, EPOLLIN, POLLIN, epoll_event, pollfd};
use sidewire_sys::{PrivateFd, kernel};

#[derive(Default)]
pub(crate) struct Lookout {
    set: Option<PrivateFd>,
}

impl Lookout {
    /// Says whether the service thread has yet to hear of the lookout.
    pub(crate) fn add(&mut self, socket: RawFd) -> bool {
        let is_new = self.set.is_none();
        if is_new {
            self.set = kernel::own_epoll_set().ok();
        }
        if let Some(set) = &self.set {
            let edges = (EPOLLIN | EPOLLET) as u32;
            let _ = kernel::epoll_control(set.as_raw_fd(), EPOLL_CTL_ADD, socket, edges, 0);
        }
        is_new
    }

    /// Lists what becomes readable at the kernel's next datagram.
    pub(crate) fn arm(&self, list: &mut Vec<pollfd>) {
        if let Some(set) = &self.set {
            let mut room = [epoll_event { events: 0, u64: 0 }; 64];
            kernel::epoll_events(set.as_raw_fd(), &mut room);
            list.push(kernel::poll_entry(set.as_raw_fd(), POLLIN));
        }
    }

    /// For a socket that stays open. If added under another number, the set is dropped: gives true.
    pub(crate) fn remove(&mut self, socket: RawFd) -> bool {
        let delete = |set| kernel::epoll_control(set, EPOLL_CTL_DEL, socket, 0, 0);
        (self.set.take_if(|set| delete(set.as_raw_fd()).is_err())).is_some()
    }
}
