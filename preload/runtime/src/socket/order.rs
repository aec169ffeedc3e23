//! Which half of a UDP socket has the datagram that came first.
//!
//! Ours is read without a look at the kernel's, until the doorbell says that the kernel's has got
//! something. The socket is then *mixed*: frames are stamped, and the halves are merged by time of
//! arrival. Where the device has no such times, a frame came no earlier than our last look there,
//! which the lookout prompts. A socket that the doorbell cannot watch is always mixed.

use std::os::fd::RawFd;

use libc::{MSG_PEEK, MSG_TRUNC, SO_TIMESTAMP, SO_TIMESTAMPING, SO_TIMESTAMPNS, SOL_SOCKET};
use rustix::io::Errno;
use sidewire_engine::Engine;
use sidewire_stack::Datagram;
use sidewire_sys::{ancillary, kernel, syscall};

use super::{Socket, State};

const SIOCGSTAMPNS: usize = 0x8907;

#[derive(Default)]
pub(super) struct Order {
    /// How many of our datagrams go next, and then how many of the kernel's.
    ours: usize,
    kernels: usize,
    /// What the kernel's half had by this time of day is older than ours, except for the next `ours`.
    taken_over_at: u64,
}

impl Order {
    pub(super) fn note_empty_kernel_queue(&mut self) {
        self.kernels = 0;
    }

    pub(super) fn note_takeover(&mut self) {
        self.taken_over_at = sidewire_engine::clock::wall();
    }
}

impl Socket {
    pub(super) fn order(&mut self) -> Option<&mut Order> {
        Some(&mut self.datagram()?.order)
    }

    /// For a socket that has just got our half, or another engine.
    pub(super) fn start_ordering(&mut self, engine: &mut Engine) {
        // From the first time that it is asked, the kernel keeps the times of arrival.
        last_arrival(self.fd());
        engine.watch_kernel_half(self.key, self.fd());
    }

    fn unmix(&mut self, engine: &mut Engine) {
        if engine.unmix(self.key, self.fd())
            && let Some(order) = self.order()
        {
            *order = Order::default();
        }
    }

    /// For a mixed socket that the program may have left alone.
    pub(crate) fn review_order(&mut self, engine: &mut Engine) {
        if kernel::readiness(self.fd(), libc::POLLIN) == 0 {
            self.unmix(engine);
        }
    }

    /// Has so many of `ours` read next, and then so many of the kernel's.
    pub(super) fn plan_order(&mut self, engine: &mut Engine, ours: usize, kernels: usize) {
        engine.mix(self.key);
        if let Some(order) = self.order() {
            (order.ours, order.kernels) = (ours, kernels);
        }
    }

    pub(super) fn count_ours(&self, engine: &Engine) -> usize {
        match &self.state {
            State::Datagram(datagram) => engine.stack.datagram_queue(datagram.id).datagrams,
            _ => 0,
        }
    }

    /// Whether all that comes to either half from now on can be put in order by its time.
    pub(super) fn merges_by_time(&mut self, engine: &Engine) -> bool {
        if !engine.is_mixed(self.key) || !engine.links.has_arrival_times() {
            return false;
        } else if kernel::readiness(self.fd(), 0) & libc::POLLERR != 0 {
            // A look would take the error, which has to go with the socket.
            return false;
        }
        // The kernel takes a moment to start, and gives a datagram without a time the present one.
        let before = sidewire_engine::clock::wall();
        match peek(self.file.fd()) {
            Ok(head) => head.is_none_or(|it| it.arrival(self.file.fd()) < before),
            Err(errno) => self.keep_error(errno),
        }
    }

    /// For a look that has taken an error which was waiting for the program, and so found nothing.
    pub(super) fn keep_error(&mut self, errno: Errno) -> bool {
        self.error.get_or_insert(errno);
        false
    }

    /// Chooses the half for the next datagram. Fails with an error that was waiting for the program.
    #[inline(never)]
    pub(super) fn kernel_goes_first(&mut self, engine: &mut Engine) -> Result<bool, Errno> {
        if engine.is_doorbell_ringing() {
            engine.drive();
        }
        let is_kernels = self.is_kernels_next(engine)?;
        if let Some(order) = self.order() {
            order.ours = order.ours.saturating_sub(1);
            order.kernels -= usize::from(is_kernels);
        }
        Ok(is_kernels)
    }

    /// The same, but does not count the datagram as taken.
    fn is_kernels_next(&mut self, engine: &mut Engine) -> Result<bool, Errno> {
        let queued = self.count_ours(engine);
        if let Some(order) = self.order() {
            order.ours = order.ours.min(queued);
            if (order.ours, order.kernels) == (0, 0) {
                self.look_at_kernel(engine)?;
            }
        }
        Ok((self.order()).is_some_and(|it| it.ours == 0 && it.kernels > 0))
    }

    fn look_at_kernel(&mut self, engine: &mut Engine) -> Result<(), Errno> {
        let (fd, is_obstructed) = (self.file.fd(), self.unicast_obstacle.is_some());
        let Some(datagram) = self.datagram() else {
            return Ok(());
        };
        let (id, queue) = (datagram.id, engine.stack.datagram_queue(datagram.id));
        let is_idle = queue.received == 0 || is_obstructed && !datagram.channels.has_feeds();
        if is_idle && queue.datagrams == 0 {
            // Traffic that is all the kernel's must not pay for a look before each read.
            datagram.order.kernels = 1;
            return Ok(());
        }
        let Some(head) = peek(fd)? else {
            self.unmix(engine);
            return Ok(());
        };
        engine.mix(self.key);
        // Frames that are older may have come since the last look at the devices.
        engine.drive();
        let ours = match self.count_ours(engine) {
            0 => 0,
            _ => engine.stack.count_datagrams_until(id, head.arrival(fd)),
        };
        self.plan_order(engine, ours, 1);
        self.notice_overhearing(engine)
    }

    /// For placing all that our half holds among the kernel's datagrams.
    pub(super) fn begin_merge(&mut self) -> Merge {
        let fd = self.file.fd();
        let Some(datagram) = self.datagram() else {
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
                Err(errno) => _ = self.keep_error(errno),
            }
        }
        merge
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
    pub(super) fn to_words(self) -> [u64; 2] {
        [self.time, self.follows_untimed.into()]
    }

    pub(super) fn from_words([time, follows_untimed]: [u64; 2]) -> Self {
        let follows_untimed = follows_untimed != 0;
        Self {
            time,
            follows_untimed,
        }
    }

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
