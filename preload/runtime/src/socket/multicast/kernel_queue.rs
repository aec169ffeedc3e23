//! Reads the datagrams in a kernel socket with all that it takes to give them to it again.

use std::io::IoSliceMut;
use std::net::SocketAddr;
use std::os::fd::RawFd;

use libc::{
    IP_ORIGDSTADDR, IP_RECVTOS, IP_RECVTTL, IP_TOS, IP_TTL, IPV6_HOPLIMIT, IPV6_ORIGDSTADDR,
    IPV6_RECVHOPLIMIT, IPV6_RECVTCLASS, IPV6_TCLASS, MSG_PEEK, SO_PEEK_OFF, SOL_IP, SOL_IPV6,
    SOL_SOCKET, c_int,
};
use rustix::io::Errno;
use sidewire_stack::Datagram;
use sidewire_sys::{address, ancillary, kernel};

use super::leftover::Leftover;
use crate::socket::kernel_half::LONGEST_DATAGRAM;

/// The options that it needs, with their values.
const OPTIONS: [(c_int, c_int, c_int); 7] = [
    (SOL_SOCKET, SO_PEEK_OFF, -1),
    (SOL_IP, IP_ORIGDSTADDR, 1),
    (SOL_IP, IP_RECVTTL, 1),
    (SOL_IP, IP_RECVTOS, 1),
    (SOL_IPV6, IPV6_ORIGDSTADDR, 1),
    (SOL_IPV6, IPV6_RECVHOPLIMIT, 1),
    (SOL_IPV6, IPV6_RECVTCLASS, 1),
];

/// Dropping it puts the program's options back.
pub(super) struct KernelQueue {
    fd: RawFd,
    programs: [c_int; OPTIONS.len()],
    buffer: Vec<u8>,
    error: Option<Errno>,
}

impl KernelQueue {
    pub(super) fn open(fd: RawFd) -> Self {
        let replace = |(level, name, value)| {
            let programs = kernel::int_option(fd, level, name);
            let _ = kernel::set_int_option(fd, level, name, value);
            programs
        };
        Self {
            fd,
            programs: OPTIONS.map(replace),
            buffer: vec![0; LONGEST_DATAGRAM],
            error: None,
        }
    }

    /// One that was waiting for the program, and that a read has taken.
    pub(super) fn error(&self) -> Option<Errno> {
        self.error
    }

    /// Leaves them there. Linux shows an empty one only once.
    pub(super) fn survey(&mut self) -> Vec<Leftover> {
        let fd = self.fd;
        let peek_from = |at| kernel::set_int_option(fd, SOL_SOCKET, SO_PEEK_OFF, at);
        let all = peek_from(0).map(|()| std::iter::from_fn(|| self.receive(MSG_PEEK)).collect());
        let _ = peek_from(-1);
        all.unwrap_or_default()
    }

    pub(super) fn take_if(
        &mut self,
        is_wanted: impl FnOnce(&Leftover) -> bool,
    ) -> Option<Leftover> {
        self.receive(MSG_PEEK).filter(is_wanted)?;
        self.receive(0)
    }

    fn receive(&mut self, flags: c_int) -> Option<Leftover> {
        let (mut control, room) = ([0; 512], &mut [IoSliceMut::new(&mut self.buffer)]);
        let mut receive = || kernel::receive_datagram(self.fd, room, &mut control, flags);
        let (length, source, used) = match receive() {
            Err(errno) if errno != Errno::AGAIN => (self.error = Some(errno), receive().ok()?).1,
            result => result.ok()?,
        };
        let mut source: SocketAddr = source?;
        source.set_ip(source.ip().to_canonical());
        let (mut destination, mut ttl, mut tos) = (None, 0, 0);
        for (level, kind, data) in ancillary::read(&control[..used]).flatten() {
            let number = data
                .first_chunk()
                .map_or(0, |&it| c_int::from_ne_bytes(it) as u8);
            match (level, kind) {
                (SOL_IP, IP_ORIGDSTADDR) | (SOL_IPV6, IPV6_ORIGDSTADDR) => {
                    destination = address::parse(data)
                }
                (SOL_IP, IP_TTL) | (SOL_IPV6, IPV6_HOPLIMIT) => ttl = number,
                (SOL_IP, IP_TOS) => tos = *data.first()?,
                (SOL_IPV6, IPV6_TCLASS) => tos = number,
                _ => {}
            }
        }
        Some(Leftover {
            datagram: Datagram {
                length,
                source,
                destination: destination?.ip().to_canonical(),
                interface: 0,
                ttl,
                tos,
                arrived: Default::default(),
                dropped: 0,
            },
            payload: self.buffer[..length].to_vec(),
            place: Default::default(),
        })
    }
}

impl Drop for KernelQueue {
    fn drop(&mut self) {
        for ((level, name, _), value) in OPTIONS.into_iter().zip(self.programs) {
            let _ = kernel::set_int_option(self.fd, level, name, value);
        }
    }
}
