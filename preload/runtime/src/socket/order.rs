//! Which half of a UDP socket has the datagram that came first.
//!
//! Ours is read without a look at the kernel's, until the doorbell says that the kernel's has got
//! something. The socket is then *mixed*: frames are stamped, and the halves are merged by time of
//! arrival. Where the device has no such times, a frame came no earlier than our last look there,
//! which the lookout prompts. A socket that the doorbell cannot watch is always mixed.

use std::collections::BTreeSet;
use std::os::fd::RawFd;
use std::time::Duration;

use libc::{MSG_PEEK, MSG_TRUNC, SO_TIMESTAMP, SO_TIMESTAMPING, SO_TIMESTAMPNS, SOL_SOCKET};
use rustix::io::Errno;
use sidewire_stack::{Datagram, Instant, Stamp};
use sidewire_sys::{ancillary, kernel, syscall};

use super::{Role, Socket};
use crate::clock::NEVER;
use crate::runtime::Runtime;
use crate::table::SocketKey;

/// Answering the doorbell costs more than a look, so a socket stays mixed at least this long.
const STILL_MIXED: Duration = Duration::from_millis(1);
/// How often the service thread looks for mixed sockets that the program has left alone.
const REVIEW: Duration = Duration::from_secs(1);
const SIOCGSTAMPNS: usize = 0x8907;

#[derive(Default)]
pub(super) struct Order {
    pub(super) is_mixed: bool,
    /// So many of ours go next, and then so many of the kernel's.
    ours: usize,
    kernels: usize,
    /// What the kernel's half had got by this time of day is older than ours, but for `ours`.
    pub(super) taken_over_at: u64,
    last_mixed: Instant,
}

/// What the service thread follows.
#[derive(Default)]
pub(crate) struct MixedSockets {
    keys: BTreeSet<SocketKey>,
    review_at: Option<Instant>,
}

impl Order {
    pub(super) fn note_empty_kernel_queue(&mut self) {
        self.kernels = 0;
    }
}

impl Socket {
    pub(super) fn order(&mut self) -> Option<&mut Order> {
        Some(&mut self.datagram()?.order)
    }
}

impl Runtime {
    /// For a socket that has just got our half.
    pub(super) fn start_ordering(&mut self, key: SocketKey) {
        let fd = self.sockets[key].file.fd();
        // From the first time that it is asked, the kernel keeps the times of arrival.
        last_arrival(fd);
        // The kernel tells the later watcher first, so the doorbell has rung when the lookout wakes.
        self.add_to_lookout(fd);
        self.network.doorbell.open();
        if !self.network.doorbell.watch(fd, key) {
            self.mix(key);
        }
    }

    /// For a socket that has lost our half, and stays open.
    pub(crate) fn stop_ordering(&mut self, key: SocketKey) {
        let fd = self.sockets[key].file.fd();
        if fd >= 0 && self.network.lookout.remove(fd) {
            for key in self.open_sockets() {
                if self.sockets[key].order().is_some() {
                    self.add_to_lookout(self.sockets[key].file.fd());
                }
            }
            self.service.nudge();
        }
    }

    fn add_to_lookout(&mut self, fd: RawFd) {
        if self.network.lookout.add(fd) {
            self.service.nudge();
        }
    }

    #[cold]
    pub(crate) fn answer_doorbell(&mut self) {
        self.network.doorbell.silence();
        self.stamp_for_merging();
        // A socket is then known to be mixed before any frame of this turn is read.
        self.turn();
        let callers = self.network.doorbell.take_callers();
        for key in callers.unwrap_or_else(|| self.open_sockets()) {
            if self.sockets.contains(key) {
                self.mix(key);
            }
        }
    }

    fn stamp_for_merging(&mut self) {
        self.network.start_stamping_for_merging();
        if self.mixed.review_at.is_none() {
            self.mixed.review_at = Some(self.now + REVIEW);
            self.service.nudge();
        }
    }

    fn mix(&mut self, key: SocketKey) {
        if let Some(order) = self.sockets[key].order() {
            order.last_mixed = self.now;
            if !std::mem::replace(&mut order.is_mixed, true) {
                self.mixed.keys.insert(key);
                self.stamp_for_merging();
            }
        }
    }

    fn unmix(&mut self, key: SocketKey) {
        if let Some(socket) = self.sockets.get_mut(key) {
            let fd = socket.file.fd();
            if let Some(order) = socket.order() {
                if !self.network.doorbell.watch(fd, key) {
                    return;
                }
                *order = Order::default();
            }
        }
        self.mixed.keys.remove(&key);
    }

    /// Has so many of `ours` read next, and then so many of the kernel's.
    pub(super) fn plan_order(&mut self, key: SocketKey, ours: usize, kernels: usize) {
        self.mix(key);
        if let Some(order) = self.sockets[key].order() {
            (order.ours, order.kernels) = (ours, kernels);
        }
    }

    pub(super) fn count_ours(&self, key: SocketKey) -> usize {
        match &self.sockets[key].role {
            Role::Datagram(datagram) => self.stack.datagram_queue(datagram.id).datagrams,
            _ => 0,
        }
    }

    /// Whether all that comes to either half from now on can be put in order by its time.
    pub(super) fn merges_by_time(&mut self, key: SocketKey) -> bool {
        let socket = &mut self.sockets[key];
        if !socket.order().is_some_and(|it| it.is_mixed) || !self.network.has_arrival_times() {
            return false;
        }
        // The kernel takes a moment to start, and gives a datagram without a time the present one.
        let before = crate::clock::wall();
        match peek(socket.file.fd()) {
            Ok(head) => head.is_none_or(|it| it.arrival(socket.file.fd()) < before),
            Err(errno) => self.keep_error(key, errno),
        }
    }

    /// For a look that has taken an error which was waiting for the program, and so found nothing.
    pub(super) fn keep_error(&mut self, key: SocketKey, errno: Errno) -> bool {
        self.sockets[key].error.get_or_insert(errno);
        false
    }

    /// Chooses the half for the next datagram. Fails with an error that was waiting for the program.
    #[inline(never)]
    pub(super) fn kernel_goes_first(&mut self, key: SocketKey) -> Result<bool, Errno> {
        if self.network.doorbell.is_ringing() {
            self.drive();
        }
        let is_kernels = self.is_kernels_next(key)?;
        if let Some(order) = self.sockets[key].order() {
            order.ours = order.ours.saturating_sub(1);
            order.kernels -= usize::from(is_kernels);
        }
        Ok(is_kernels)
    }

    /// The same, and leaves the turn untaken.
    fn is_kernels_next(&mut self, key: SocketKey) -> Result<bool, Errno> {
        let queued = self.count_ours(key);
        if let Some(order) = self.sockets[key].order() {
            order.ours = order.ours.min(queued);
            if (order.ours, order.kernels) == (0, 0) {
                self.look_at_kernel(key)?;
            }
        }
        Ok((self.sockets[key].order()).is_some_and(|it| it.ours == 0 && it.kernels > 0))
    }

    fn look_at_kernel(&mut self, key: SocketKey) -> Result<(), Errno> {
        let socket = &mut self.sockets[key];
        let (fd, is_obstructed) = (socket.file.fd(), socket.unicast_obstacle.is_some());
        let Some(datagram) = socket.datagram() else {
            return Ok(());
        };
        let (id, queue) = (datagram.id, self.stack.datagram_queue(datagram.id));
        let is_idle = queue.received == 0 || is_obstructed && !datagram.channels.has_feeds();
        if is_idle && queue.datagrams == 0 {
            // Traffic that is all the kernel's must not pay for a look before each read.
            datagram.order.kernels = 1;
            return Ok(());
        }
        let Some(head) = peek(fd)? else {
            if datagram.order.is_mixed && self.now > datagram.order.last_mixed + STILL_MIXED {
                self.unmix(key);
            }
            return Ok(());
        };
        self.mix(key);
        // Frames that are older may have come since the last look at the devices.
        self.drive();
        let ours = match self.count_ours(key) {
            0 => 0,
            _ => self.stack.count_datagrams_until(id, head.arrival(fd)),
        };
        self.plan_order(key, ours, 1);
        self.notice_overhearing(key)
    }

    /// For placing all that our half holds among the kernel's datagrams.
    pub(super) fn begin_merge(&mut self, key: SocketKey) -> Merge {
        let fd = self.sockets[key].file.fd();
        let Some(datagram) = self.sockets[key].datagram() else {
            return Merge::default();
        };
        let mut merge = Merge {
            ours: datagram.order.ours,
            taken_over_at: datagram.order.taken_over_at,
        };
        // The one that the program has peeked at has taken its turn already.
        merge.ours += usize::from(datagram.peeked_at_kernel == Some(false));
        if datagram.peeked_at_kernel == Some(true) {
            match peek(fd) {
                Ok(Some(head)) => {
                    merge.taken_over_at = merge.taken_over_at.max(head.arrival(fd) + 1)
                }
                Ok(None) => {}
                Err(errno) => _ = self.keep_error(key, errno),
            }
        }
        merge
    }

    /// Stops stamping once no socket is mixed. Says when to come again.
    pub(crate) fn review_mixed_sockets(&mut self) -> Instant {
        let now = self.now;
        if self.mixed.review_at.take_if(|it| *it <= now).is_some() {
            for key in self.mixed.keys.clone() {
                let fd = self.sockets.get(key).map_or(-1, |it| it.file.fd());
                let order = self.sockets.get_mut(key).and_then(Socket::order);
                if order.is_none() || kernel::readiness(fd, libc::POLLIN) == 0 {
                    self.unmix(key);
                }
            }
            if !self.mixed.keys.is_empty() {
                self.mixed.review_at = Some(now + REVIEW);
            } else if self.network.stop_stamping_for_merging() {
                self.stack.stamp_arrivals(Stamp::default());
            }
        }
        self.mixed.review_at.unwrap_or(NEVER)
    }
}

/// What is known of the order beside the times of arrival. See [`Order`].
#[derive(Default)]
pub(super) struct Merge {
    ours: usize,
    taken_over_at: u64,
}

impl Merge {
    /// For datagrams that follow all that the kernel's half had got by this time of day.
    pub(super) fn behind(time: u64) -> Self {
        Self {
            ours: 0,
            taken_over_at: time,
        }
    }

    /// Is asked of each of ours in turn.
    pub(super) fn place(&mut self, datagram: &Datagram) -> Place {
        if self.ours > 0 {
            self.ours -= 1;
            return Place::default();
        }
        Place {
            time: datagram.arrived.earliest.max(self.taken_over_at),
            follows_untimed: self.taken_over_at > 0,
        }
    }
}

/// Where one of our datagrams stands among the kernel's. The default is before them all.
#[derive(Clone, Copy, Default)]
pub(super) struct Place {
    time: u64,
    /// It follows those that came before the kernel began to keep times.
    follows_untimed: bool,
}

impl Place {
    /// Whether the socket's oldest goes first. Fails with an error that was waiting for the program.
    pub(super) fn is_behind_next_of(self, fd: RawFd) -> Result<bool, Errno> {
        let arrival = || Ok(peek(fd)?.map(|head| head.arrival(fd)));
        let Some(time) = arrival()? else {
            return Ok(false);
        };
        // One without a time is given the present one at each look.
        Ok(time < self.time || self.follows_untimed && arrival()? > Some(time))
    }
}

/// The oldest datagram of a kernel socket, with its time if the program has that reported.
#[derive(Clone, Copy)]
struct Head(Option<u64>);

impl Head {
    /// In nanoseconds since 1970. The socket must not have been read from since.
    fn arrival(self, fd: RawFd) -> u64 {
        self.0.unwrap_or_else(|| last_arrival(fd))
    }
}

fn peek(fd: RawFd) -> Result<Option<Head>, Errno> {
    let mut control = [0; 256];
    let used = match kernel::receive_envelope(fd, &mut control, MSG_PEEK | MSG_TRUNC) {
        // Another thread has closed it.
        Err(Errno::AGAIN | Errno::BADF) => return Ok(None),
        envelope => envelope?.1,
    };
    let reported = ancillary::read(&control[..used])
        .flatten()
        .find_map(|(level, kind, data)| {
            // The options' 64-bit twins have these layouts too.
            let unit = match (level, kind) {
                (SOL_SOCKET, SO_TIMESTAMP | libc::SO_TIMESTAMP_NEW) => 1000,
                (SOL_SOCKET, SO_TIMESTAMPNS | libc::SO_TIMESTAMPNS_NEW) => 1,
                (SOL_SOCKET, SO_TIMESTAMPING | libc::SO_TIMESTAMPING_NEW) => 1,
                _ => return None,
            };
            let [seconds, fraction] = data.as_chunks().0.first_chunk()?.map(u64::from_ne_bytes);
            // The end of its microsecond, so that it overtakes none of ours.
            Some(seconds * 1_000_000_000 + (fraction + 1) * unit - 1)
        });
    Ok(Some(Head(reported)))
}

/// When the datagram arrived that was last read or peeked at.
fn last_arrival(fd: RawFd) -> u64 {
    let mut time = [0_u64; 2];
    // SAFETY: the kernel writes a `timespec`.
    let _ = unsafe { syscall!(SYS_ioctl, fd, SIOCGSTAMPNS, &raw mut time) };
    time[0] * 1_000_000_000 + time[1]
}
