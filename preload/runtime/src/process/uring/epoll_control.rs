//! `IORING_OP_EPOLL_CTL`, by which libuv keeps its set. We make the change ourselves, and give the
//! kernel a stand-in for the entry that does nothing and completes with the same result.

use std::os::fd::{AsRawFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, c_int, epoll_event};
use rustix::io::Errno;
use sidewire_sys::{PrivateFd, kernel};

use super::queue::{Entry, Queue, Slot};
use crate::outcome::Stop;
use crate::process::Process;
use crate::{memory, table};

const NOP: u8 = 0;
const DRAIN: u8 = 1 << 1;
const LINKS: u8 = 1 << 2 | 1 << 3;

/// Whether the kernel holds the entry back until others have completed. `is_linked` carries from
/// one entry to the next.
pub(super) fn waits_its_turn(entry: &Entry, is_linked: &mut bool) -> bool {
    std::mem::replace(is_linked, entry.flags & LINKS != 0) || entry.flags & DRAIN != 0
}

struct Replaced {
    position: u64,
    slot: Slot,
    original: Entry,
    stand_in: Entry,
}

#[derive(Default)]
pub(super) struct StandIns {
    replaced: Vec<Replaced>,
    /// A set whose one member is the ring, so that adding that again gives `EEXIST`.
    full_set: Option<PrivateFd>,
}

impl StandIns {
    pub(super) fn put(&mut self, queue: &Queue, position: u64, slot: Slot, stand_in: Entry) {
        self.replaced.push(Replaced {
            position,
            slot,
            original: queue.get(slot),
            stand_in,
        });
        queue.set(slot, stand_in);
    }

    /// A program may submit an entry again without writing it anew.
    pub(super) fn end_kernel_call(&mut self, queue: &Queue) {
        for it in self
            .replaced
            .extract_if(.., |it| queue.has_consumed(it.position))
        {
            if queue.get(it.slot) == it.stand_in {
                queue.set(it.slot, it.original);
            }
        }
    }

    fn full_set(&mut self, ring: RawFd) -> Result<RawFd, Errno> {
        if let Some(set) = &self.full_set {
            return Ok(set.as_raw_fd());
        }
        let set = kernel::own_epoll_set()?;
        kernel::epoll_control(set.as_raw_fd(), EPOLL_CTL_ADD, ring, 0, 0)?;
        Ok(self.full_set.insert(set).as_raw_fd())
    }
}

impl Process {
    /// `None` if the kernel gives the right result for the entry as it is.
    pub(super) fn control_for(
        &mut self,
        entry: &Entry,
        ring: RawFd,
        stand_ins: &mut StandIns,
    ) -> Option<Entry> {
        let (operation, fd) = (entry.length as c_int, entry.offset as RawFd);
        self.key_at(fd)?;
        let wanted = match operation {
            EPOLL_CTL_DEL => (0, 0),
            _ => {
                // SAFETY: the program lends the event for the call.
                let event = unsafe { memory::read(entry.address as *const epoll_event) }.ok()?;
                (event.events, event.u64)
            }
        };
        let mut stand_in = *entry;
        match self.epoll_control(entry.fd, operation, fd, wanted) {
            Ok(()) => (stand_in.opcode, stand_in.operation_flags) = (NOP, 0),
            Err(Stop::Errno(Errno::INVAL)) => stand_in.length = 0,
            Err(Stop::Errno(Errno::EXIST)) => match stand_ins.full_set(ring) {
                Ok(set) => (stand_in.fd, stand_in.offset) = (set, ring as u64),
                Err(_) => {
                    self.leave_out_of_sight(table::socket(fd)?, "io_uring");
                    return None;
                }
            },
            Err(_) => return None,
        }
        Some(stand_in)
    }
}
