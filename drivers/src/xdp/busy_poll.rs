//! Running the NIC's driver in the caller's thread, so that a frame need not wait for a moderated
//! interrupt. Each look costs a system call, and covers one queue.
//!
//! Interrupts go on delivering whatever is not looked for: at once, or after `gro_flush_timeout` on
//! an interface that defers them.

use std::os::fd::{AsFd, AsRawFd};

use libc::{SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_sys::kernel;

use super::socket::Socket;

const SO_BUSY_POLL: c_int = 46;
/// This one and the next since Linux 5.11.
const SO_PREFER_BUSY_POLL: c_int = 69;
const SO_BUSY_POLL_BUDGET: c_int = 70;
/// The frames that one look may bring: as many as an interrupt's, where the default is 8.
const BUDGET: c_int = 64;
/// `SO_BUSY_POLL` switches it on, so it comes last. AF_XDP looks once, whatever its time.
pub(super) const OPTIONS: [(c_int, c_int); 3] = [
    (SO_PREFER_BUSY_POLL, 1),
    (SO_BUSY_POLL_BUDGET, BUDGET),
    (SO_BUSY_POLL, 1),
];
/// With more, a queue's turn would come no sooner than its interrupt.
const MOST_QUEUES: usize = 4;

/// The queues that were the last to bring frames. They take turns.
pub(super) struct BusyPoller {
    /// The latest first.
    recent: Vec<usize>,
    turn: usize,
}

impl BusyPoller {
    pub(super) fn new(queues: &[Socket]) -> Result<Self, Errno> {
        for queue in queues {
            for (name, value) in OPTIONS {
                kernel::set_int_option(queue.as_fd().as_raw_fd(), SOL_SOCKET, name, value)?;
            }
        }
        Ok(Self {
            recent: Vec::with_capacity(MOST_QUEUES),
            turn: 0,
        })
    }

    #[inline]
    pub(super) fn note_frames(&mut self, queue: usize) {
        if self.recent.first() != Some(&queue) {
            self.recent.retain(|&it| it != queue);
            self.recent.truncate(MOST_QUEUES - 1);
            self.recent.insert(0, queue);
        }
    }

    #[inline]
    pub(super) fn next_queue(&mut self) -> Option<usize> {
        self.turn = (self.turn + 1).checked_rem(self.recent.len())?;
        Some(self.recent[self.turn])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_latest_queues_take_turns() {
        let mut poller = BusyPoller::new(&[]).unwrap();
        assert_eq!(poller.next_queue(), None);
        for queue in [9, 1, 2, 9, 3, 3, 4] {
            poller.note_frames(queue);
        }
        let mut turns = [(); 8].map(|()| poller.next_queue().unwrap());
        turns.sort();
        assert_eq!(turns, [2, 2, 3, 3, 4, 4, 9, 9]);
    }
}
