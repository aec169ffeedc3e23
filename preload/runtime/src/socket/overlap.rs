//! The datagrams that both halves of a socket received while some of its traffic moved between them.

use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use libc::{SO_PEEK_OFF, SOL_SOCKET};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recvfrom};
use sidewire_engine::clock;
use sidewire_stack::{Datagram, Instant};
use sidewire_sys::kernel;

use super::Manager;
use super::kernel_half::{queued_memory, sender};
use crate::socket::Socket;
use crate::socket::kernel_half::LONGEST_DATAGRAM;

/// The least time that the kernel is given to queue a datagram that our device has already shown us.
const IN_FLIGHT: Duration = Duration::from_micros(200);
/// The kernel charges more than this for any datagram.
const LEAST_CHARGE: u32 = 256;

/// More than a socket's default buffer. Looking through a queue takes the square of its length.
const LONG_QUEUE: u32 = 512 << 10;

/// What each half held before.
pub(crate) struct Overlap {
    our_datagrams: usize,
    kernels_memory: u32,
    /// How many the kernel's half had, which are no copies. Linux shows an empty one only once,
    /// so those are not counted.
    kernels_datagrams: usize,
    /// Their times of arrival put the datagrams in order, whichever half gets them.
    is_timed: bool,
    /// When the overlap began, by the time of day.
    began: u64,
    /// And by the monotonic clock.
    start: Instant,
}

fn spin_until(end: Instant) {
    while clock::now() < end {
        std::hint::spin_loop();
    }
}

impl Socket {
    /// Shows each datagram that waits in the kernel's half, and leaves it there.
    fn each_in_kernel(&mut self, mut visit: impl FnMut((IpAddr, u16), &[u8])) {
        let fd = self.file.fd();
        let peek_from = |at| kernel::set_int_option(fd, SOL_SOCKET, SO_PEEK_OFF, at);
        if queued_memory(fd) == 0 {
            return;
        }
        // The program may have just set it, and so be sending the socket to the kernel.
        let offset = kernel::int_option(fd, SOL_SOCKET, SO_PEEK_OFF);
        if peek_from(0).is_err() {
            return;
        }
        let mut buffer = vec![0; LONGEST_DATAGRAM];
        // SAFETY: the descriptor is open, and the lock keeps it so.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        loop {
            match recvfrom(
                socket,
                &mut buffer[..],
                RecvFlags::PEEK | RecvFlags::DONTWAIT,
            ) {
                Ok((length, _, source)) => {
                    if let Some(source) = source.and_then(|it| SocketAddr::try_from(it).ok()) {
                        visit(sender(source), &buffer[..length]);
                    }
                }
                Err(Errno::AGAIN) => break,
                // It has taken an error that was waiting for the program.
                Err(errno) if self.error.is_none() => self.error = Some(errno),
                Err(_) => break,
            }
        }
        let _ = peek_from(offset);
    }
}

impl Manager<'_> {
    /// The kernel's half is measured first: the device has by then shown us whatever that holds.
    pub(crate) fn begin_overlap(&mut self) -> Overlap {
        let kernels_memory = queued_memory(self.socket.file.fd());
        self.engine.drive();
        Overlap {
            our_datagrams: self.socket.count_ours(self.engine),
            kernels_memory,
            kernels_datagrams: 0,
            is_timed: self.socket.merges_by_time(self.engine),
            began: clock::wall(),
            start: clock::now(),
        }
    }

    /// Waits until the kernel has dealt with each datagram that reached a device before `time`, or
    /// before our latest rule. A NIC shows them to us at once, and to the kernel at its next interrupt.
    fn await_kernel(&mut self, time: Instant) {
        let end = self.network.kernel_catches_up(time);
        if clock::now() < end {
            self.lending(|_| spin_until(end));
        }
    }

    /// The same, for what came before `overlap`.
    pub(super) fn await_kernel_at(&mut self, overlap: &Overlap) {
        self.await_kernel(overlap.start);
    }

    /// Whether it would take too long to find the copies that steering a flow may make.
    pub(super) fn has_long_kernel_queue(&self) -> bool {
        self.network.steers_with_overlap() && queued_memory(self.socket.file.fd()) > LONG_QUEUE
    }

    /// For just before a peer's unicast changes hands. A peer may well repeat a payload, so what the
    /// kernel's half already holds is counted, and never taken for a copy.
    pub(super) fn begin_unicast_overlap(&mut self) -> Overlap {
        let (mut overlap, mut count) = (self.begin_overlap(), 0);
        if self.network.steers_with_overlap() && (1..=LONG_QUEUE).contains(&overlap.kernels_memory)
        {
            self.socket
                .each_in_kernel(|_, payload| count += usize::from(!payload.is_empty()));
        }
        overlap.kernels_datagrams = count;
        overlap
    }

    pub(super) fn end_unicast_overlap(&mut self, overlap: &Overlap) {
        self.engine.drive();
        if self.network.steers_with_overlap() {
            self.end_overlap(overlap, clock::now(), |it| !it.destination.is_multicast());
        }
    }

    /// Drops our copies of what the kernel's half has got of the traffic that `moved`. Ours has
    /// got nothing since it was `driven`.
    pub(super) fn end_overlap(
        &mut self,
        overlap: &Overlap,
        driven: Instant,
        moved: impl Fn(&Datagram) -> bool,
    ) {
        let Some(id) = self.socket.datagram().map(|datagram| datagram.id) else {
            return;
        };
        // One for each of our new datagrams, and `None` once it is known to be a copy.
        let mut ours = Vec::new();
        let mut any_moved = false;
        let first = overlap.our_datagrams;
        self.engine
            .stack
            .sift_datagrams(id, first, |datagram, payload| {
                let has_moved = moved(datagram);
                any_moved |= has_moved;
                ours.push(Some((has_moved, sender(datagram.source), payload.to_vec())));
                true
            });
        if !any_moved {
            return;
        }
        spin_until(
            self.network
                .kernel_catches_up(driven)
                .max(driven + IN_FLIGHT),
        );
        if queued_memory(self.socket.file.fd()) == overlap.kernels_memory {
            return;
        }
        let mut older = 0..overlap.kernels_datagrams;
        self.socket.each_in_kernel(|source, payload| {
            let is_copy = |it: &mut (bool, _, Vec<u8>)| it.0 && it.1 == source && it.2 == payload;
            if payload.is_empty() || older.next().is_none() {
                ours.iter_mut().find_map(|entry| entry.take_if(is_copy));
            }
        });
        let mut verdicts = ours.iter().map(Option::is_some);
        self.engine
            .stack
            .sift_datagrams(id, first, |_, _| verdicts.next().unwrap_or(true));
    }

    /// What the kernel's half holds of traffic that we have just taken is older than ours, but for
    /// so many of ours that are `older_still`.
    pub(super) fn let_kernel_go_first(&mut self, older_still: usize) {
        self.await_kernel(Instant::default());
        let most = queued_memory(self.socket.file.fd()) / LEAST_CHARGE;
        if most > 0 {
            self.socket
                .plan_order(self.engine, older_still, most as usize);
            if let Some(order) = self.socket.order() {
                order.note_takeover();
            }
        }
    }

    /// The same, for traffic that we have taken during `overlap`.
    pub(super) fn order_after_taking(&mut self, overlap: &Overlap) {
        match overlap.is_timed {
            true => self.socket.plan_order(self.engine, 0, 0),
            false => self.let_kernel_go_first(0),
        }
    }

    /// And the other way round, unless the kernel's had some that are older still.
    pub(super) fn order_after_returning(&mut self, overlap: &Overlap) {
        if overlap.kernels_memory == 0 {
            let ours = self.socket.count_ours(self.engine);
            self.socket.plan_order(self.engine, ours, 0);
        } else if let Some(datagram) = self.socket.datagram()
            && !self.engine.links.has_arrival_times()
        {
            // Our last may bear the time at which they were found, after the kernel's first.
            self.engine
                .stack
                .backdate_datagrams(datagram.id, overlap.began);
        }
    }
}
