//! The datagrams that both halves of a socket received while a channel moved between them.

use std::collections::BTreeSet;
use std::net::{IpAddr, SocketAddr};
use std::os::fd::BorrowedFd;
use std::time::Duration;

use libc::{SO_PEEK_OFF, SOL_SOCKET, c_int};
use rustix::io::Errno;
use rustix::net::{RecvFlags, recvfrom};
use sidewire_stack::{Channel, Datagram, DatagramId};

use super::drops::queued_memory;
use crate::runtime::Runtime;
use crate::socket::Socket;
use crate::socket::datagram::LONGEST_DATAGRAM;
use crate::table::SocketKey;
use crate::{clock, kernel};

/// How long the kernel is given to queue a datagram that our device has already shown us.
const IN_FLIGHT: Duration = Duration::from_micros(200);
/// The kernel charges more than this for any datagram.
const LEAST_CHARGE: u32 = 256;

/// What each half held before.
pub(super) struct Overlap {
    our_datagrams: usize,
    kernels_memory: u32,
}

impl Runtime {
    /// The kernel's half is measured first: the device has by then shown us whatever that holds.
    pub(super) fn begin_overlap(&mut self, key: SocketKey, id: DatagramId) -> Overlap {
        let kernels_memory = queued_memory(self.sockets[key].file.fd());
        self.drive();
        Overlap {
            our_datagrams: self.stack.datagram_queue(id).datagrams,
            kernels_memory,
        }
    }

    /// Drops our copies of what the kernel's half has got from the `moved` channels.
    pub(super) fn end_overlap(
        &mut self,
        key: SocketKey,
        overlap: &Overlap,
        moved: &BTreeSet<Channel>,
    ) {
        let socket = &mut self.sockets[key];
        let Some(id) = socket.datagram().map(|datagram| datagram.id) else {
            return;
        };
        // One for each of our new datagrams, and `None` once it is known to be a copy.
        let mut ours = Vec::new();
        let mut any_moved = false;
        let first = overlap.our_datagrams;
        self.stack.sift_datagrams(id, first, |datagram, payload| {
            let has_moved = moved.contains(&channel_of(datagram));
            any_moved |= has_moved;
            ours.push(Some((has_moved, sender(datagram.source), payload.to_vec())));
            true
        });
        if !any_moved {
            return;
        }
        let settled = clock::now() + IN_FLIGHT;
        while clock::now() < settled {
            std::hint::spin_loop();
        }
        if queued_memory(socket.file.fd()) == overlap.kernels_memory {
            return;
        }
        socket.each_in_kernel(|source, payload| {
            let is_copy = |it: &mut (bool, _, Vec<u8>)| it.0 && it.1 == source && it.2 == payload;
            ours.iter_mut().find_map(|entry| entry.take_if(is_copy));
        });
        let mut verdicts = ours.iter().map(Option::is_some);
        self.stack
            .sift_datagrams(id, first, |_, _| verdicts.next().unwrap_or(true));
    }

    /// What the kernel's half holds of traffic that we have just taken is older than ours.
    pub(super) fn let_kernel_go_first(&mut self, key: SocketKey) {
        let most = queued_memory(self.sockets[key].file.fd()) / LEAST_CHARGE;
        if let Some(datagram) = self.sockets[key].datagram().filter(|_| most > 0) {
            datagram.turns.kernel_is_older = true;
            datagram.turns.backlog = most;
        }
    }

    /// And the other way round, unless the kernel's had some that are older still.
    pub(super) fn let_ours_go_first(&mut self, key: SocketKey, overlap: &Overlap) {
        let datagram = self.sockets[key].datagram();
        if let Some(datagram) = datagram.filter(|_| overlap.kernels_memory == 0) {
            datagram.turns.kernel_is_older = false;
            datagram.turns.backlog = self.stack.datagram_queue(datagram.id).datagrams as u32;
        }
    }
}

pub(super) fn channel_of(datagram: &Datagram) -> Channel {
    Channel {
        interface: datagram.interface,
        group: datagram.destination,
    }
}

fn sender(source: SocketAddr) -> (IpAddr, u16) {
    (source.ip().to_canonical(), source.port())
}

impl Socket {
    /// Shows each datagram that waits in the kernel's half, and leaves it there.
    pub(super) fn each_in_kernel(&mut self, mut visit: impl FnMut((IpAddr, u16), &[u8])) {
        let fd = self.file.fd();
        let peek_from =
            |at: c_int| kernel::set_option(fd, SOL_SOCKET, SO_PEEK_OFF, &at.to_ne_bytes());
        if queued_memory(fd) == 0 || peek_from(0).is_err() {
            return;
        }
        // SAFETY: the option was set, so the descriptor is open, and the lock keeps it so.
        let socket = unsafe { BorrowedFd::borrow_raw(fd) };
        let mut buffer = vec![0; LONGEST_DATAGRAM];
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
        let _ = peek_from(-1);
    }
}
