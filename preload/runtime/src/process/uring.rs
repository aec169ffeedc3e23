//! io_uring. We read each submission before the kernel does. A socket that it names goes to the
//! kernel for good, and an `epoll_ctl` is done as if the program had called it.

mod epoll_control;
mod listing;
mod queue;

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use rustix::io_uring::io_uring_params;
use sidewire_control::Unavailable;
use sidewire_sys::kernel;

use self::listing::Listing;
use self::queue::{Entry, Layout, Queue};
use crate::memory;
use crate::process::Process;
use crate::table::{self, Key};

const POLL_ADD: u8 = 6;
const SENDMSG: u8 = 9;
const FILES_UPDATE: u8 = 20;
const EPOLL_CTL: u8 = 29;
const SPLICE: u8 = 30;
const TEE: u8 = 33;
const SENDMSG_ZC: u8 = 48;
const EPOLL_WAIT: u8 = 59;
/// Those whose `fd` is something else or nothing: `NOP`, the timeouts and cancellations, `MADVISE`,
/// the provided buffers, `SOCKET`, `WAITID` and the futexes.
const WITHOUT_DESCRIPTOR: [u8; 14] = [0, 7, 11, 12, 14, 15, 25, 31, 32, 45, 50, 51, 52, 53];
/// `IOSQE_FIXED_FILE`: `fd` is an index into the registered files.
const FIXED_FILE: u8 = 1;
const SPLICE_FIXED_INPUT: u32 = 1 << 31;

const KERNEL_THREAD: Unavailable = Unavailable::Unfollowed("an io_uring with SQPOLL");
const UNREADABLE: Unavailable = Unavailable::Unfollowed("an io_uring of an unknown layout");
const WAITS_ON_A_SET: Unavailable = Unavailable::Unfollowed("io_uring to wait on an epoll set");

#[derive(Default)]
pub(crate) struct Rings {
    by_descriptor: BTreeMap<RawFd, Ring>,
    /// A ring that may have a registered index has lost its descriptor.
    has_lost_one: bool,
}

struct Ring {
    queue: Queue,
    /// `IORING_REGISTER_RING_FDS`
    may_have_index: bool,
    stand_ins: epoll_control::StandIns,
}

impl Rings {
    pub(crate) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.by_descriptor.keys().copied()
    }

    pub(crate) fn remove(&mut self, fd: RawFd) {
        if let Some(ring) = self.by_descriptor.remove(&fd) {
            self.has_lost_one |= ring.may_have_index;
            table::clear(fd);
        }
    }

    /// In the child of a `fork`.
    pub(crate) fn forget_parents(&mut self) {
        let rings = self.by_descriptor.values_mut();
        rings.for_each(|ring| ring.stand_ins = Default::default());
    }

    fn add(&mut self, fd: RawFd, layout: Option<Layout>) -> Result<(), Unavailable> {
        let layout = layout.filter(|_| table::has_room_for(fd));
        let queue = layout
            .and_then(|it| Queue::open(fd, it))
            .ok_or(UNREADABLE)?;
        let ring = Ring {
            may_have_index: !queue.is_exact(),
            queue,
            stand_ins: Default::default(),
        };
        self.by_descriptor.insert(fd, ring);
        table::set_ring(fd);
        Ok(())
    }

    fn add_unseen(&mut self, fd: RawFd, listing: &Listing) -> Result<(), Unavailable> {
        match listing.may_have_kernel_thread() {
            true => Err(KERNEL_THREAD),
            false => self.add(fd, Layout::guess(listing)),
        }
    }
}

impl Process {
    /// Follows the rings that were set up before we could see it. Says whether they may hold
    /// sockets, or be waiting on them.
    pub(crate) fn add_unseen_rings(
        &mut self,
        all: &[RawFd],
        has_sets: bool,
    ) -> Result<bool, Unavailable> {
        let listings: Vec<Listing> = all.iter().map(|&fd| Listing::of(fd)).collect();
        if listing::is_any_other_mapped(&listings) {
            return Err(UNREADABLE);
        }
        let mut hold_sockets = false;
        for (&fd, listing) in all
            .iter()
            .zip(listings)
            .filter(|&(&fd, _)| !table::is_tracked(fd))
        {
            self.rings.add_unseen(fd, &listing)?;
            if has_sets
                && listing
                    .waiting()
                    .any(|opcode| matches!(opcode, POLL_ADD | EPOLL_WAIT))
            {
                return Err(WAITS_ON_A_SET);
            }
            hold_sockets |= listing.has_registered_socket() || listing.waiting().next().is_some();
        }
        Ok(hold_sockets)
    }

    /// After `io_uring_setup`.
    pub(crate) fn add_ring(&mut self, fd: RawFd, parameters: &io_uring_params) {
        use rustix::io_uring::IoringSetupFlags as Flags;
        const ONLY_AN_INDEX: Flags = Flags::from_bits_retain(1 << 15);
        let added = if parameters.flags.contains(Flags::SQPOLL) {
            Err(KERNEL_THREAD)
        } else if parameters.flags.contains(ONLY_AN_INDEX) {
            Err(UNREADABLE)
        } else {
            self.detach(fd);
            self.rings.add(fd, Layout::of(parameters))
        };
        added.unwrap_or_else(|cause| self.rule_out(cause));
    }

    pub(crate) fn note_ring_index(&mut self) {
        let rings = self.rings.by_descriptor.values_mut();
        rings.for_each(|ring| ring.may_have_index = true);
    }

    /// Before `io_uring_enter`, on a descriptor or else on a registered index. Says whether
    /// [`Process::restore_entries`] must follow.
    pub(crate) fn before_submitting(&mut self, ring: Option<RawFd>, count: u32) -> bool {
        if self.sharing.ruled_out().is_some() {
            return false;
        }
        let changed = match ring {
            Some(fd) if table::is_tracked(fd) => self.read_submissions(fd, count, true),
            Some(fd) if kernel::is_anonymous(fd, "[io_uring]") => {
                (self.rings.add_unseen(fd, &Listing::of(fd)))
                    .and_then(|()| self.read_submissions(fd, count, true))
            }
            Some(_) => Ok(false),
            None if self.rings.has_lost_one => Err(UNREADABLE),
            // Each thread has indices of its own, so it may be any ring.
            None => (0..self.rings.by_descriptor.len()).try_fold(false, |_, index| {
                let fd = self.rings.descriptors().nth(index).unwrap_or(-1);
                self.read_submissions(fd, count, false)
            }),
        };
        changed.unwrap_or_else(|cause| (self.rule_out(cause), false).1)
    }

    fn read_submissions(
        &mut self,
        fd: RawFd,
        count: u32,
        is_certain: bool,
    ) -> Result<bool, Unavailable> {
        let Some(mut ring) = self.rings.by_descriptor.remove(&fd) else {
            return Ok(false);
        };
        let (queue, mut outcome) = (&ring.queue, Ok(false));
        let is_exact = is_certain && queue.is_exact();
        let mut is_linked = false;
        for position in queue.pending(count) {
            for slot in queue.slots(position) {
                let entry = queue.get(slot);
                let waits_its_turn = epoll_control::waits_its_turn(&entry, &mut is_linked);
                if entry.opcode == EPOLL_CTL && is_exact && !waits_its_turn {
                    if let Some(stand_in) = self.control_for(&entry, fd, &mut ring.stand_ins) {
                        ring.stand_ins.put(queue, position, slot, stand_in);
                        outcome = outcome.and(Ok(true));
                    }
                } else if named(&entry).any(table::is_tracked)
                    && (is_exact || Listing::of(fd).may_have_queued(entry.fd))
                {
                    outcome = self.release_named(&entry).and(outcome);
                }
            }
        }
        self.rings.by_descriptor.insert(fd, ring);
        outcome
    }

    pub(crate) fn restore_entries(&mut self, fd: RawFd) {
        if let Some(ring) = self.rings.by_descriptor.get_mut(&fd) {
            ring.stand_ins.end_kernel_call(&ring.queue);
        }
    }

    fn release_named(&mut self, entry: &Entry) -> Result<(), Unavailable> {
        const CLOSE: u8 = 19;
        for fd in named(entry) {
            match self.key_at(fd) {
                Some(Key::Set(_)) if entry.opcode == CLOSE => self.detach(fd),
                Some(Key::Set(_)) => return Err(WAITS_ON_A_SET),
                Some(Key::Socket(key)) => {
                    if entry.opcode == CLOSE {
                        self.sockets[key].exempt();
                    }
                    self.leave_out_of_sight(key, "io_uring");
                }
                None if entry.opcode == CLOSE => self.rings.remove(fd),
                None => {}
            }
        }
        Ok(())
    }
}

/// Every descriptor that the entry gives the kernel.
fn named(entry: &Entry) -> impl Iterator<Item = RawFd> {
    descriptors(entry)
        .into_iter()
        .flatten()
        .chain(listed(entry))
}

fn descriptors(entry: &Entry) -> [Option<RawFd>; 2] {
    let has_one = entry.flags & FIXED_FILE == 0 && !WITHOUT_DESCRIPTOR.contains(&entry.opcode);
    match entry.opcode {
        EPOLL_CTL => [Some(entry.offset as RawFd), None],
        SPLICE | TEE if entry.operation_flags & SPLICE_FIXED_INPUT == 0 => {
            [has_one.then_some(entry.fd), Some(entry.input)]
        }
        _ => [has_one.then_some(entry.fd), None],
    }
}

/// The descriptors in memory that the entry points to. That may be a stale entry's, and gone.
fn listed(entry: &Entry) -> Vec<RawFd> {
    match entry.opcode {
        FILES_UPDATE => memory::copy_of(entry.address as usize, entry.length as usize),
        SENDMSG | SENDMSG_ZC => {
            let header = memory::copy_of::<[usize; 7]>(entry.address as usize, 1);
            let control = header
                .first()
                .map(|&[.., start, length, _]| memory::copy_of(start, length));
            sidewire_sys::ancillary::passed(&control.unwrap_or_default()).collect()
        }
        _ => Vec::new(),
    }
}
