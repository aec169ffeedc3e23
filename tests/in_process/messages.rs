//! No address, control message or option makes the runtime panic or leave the program's buffers.
//! Each buffer is an allocation of its exact size, so that AddressSanitizer sees an overrun.
//!
//! The `messages` target in `tests/fuzz` drives [`withstand`] too.

use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::Duration;
use std::{mem, slice};

use arbitrary::{Result, Unstructured};
use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, SOL_IP, SOL_IPV6, SOL_SOCKET, SOL_TCP, SOL_UDP};
use libc::{c_int, iovec, msghdr};
use rustix::net::addr::SocketAddrArg;
use rustix::net::{SendFlags, sockopt};
use sidewire_runtime::calls;

use crate::socket::{LAB, Socket};

const MOST_CALLS: usize = 50;

thread_local! {
    static IS_NEAR: () = LAB.near.enter().unwrap();
    static FAR_ENDS: (TcpListener, UdpSocket) = LAB.far.run(|| {
        (TcpListener::bind("[::]:0").unwrap(), UdpSocket::bind("[::]:0").unwrap())
    });
}

/// Makes the calls that `input` dictates on a new socket. Says how many of them succeeded.
pub fn withstand(input: &[u8]) -> usize {
    IS_NEAR.with(|()| {});
    let choices = &mut Unstructured::new(input);
    let trial = FAR_ENDS.with(|ends| Trial::new(ends, choices).expect("there is a default"));
    let step = |_| (!choices.is_empty()).then(|| trial.step(choices).ok())?;
    (0..MOST_CALLS).map_while(step).flatten().count()
}

struct Trial {
    /// Dropped first, with a reset, so that nothing lingers.
    peer: OwnedFd,
    socket: Socket,
    remote: SocketAddr,
}

impl Trial {
    fn new(ends: &(TcpListener, UdpSocket), choices: &mut Unstructured) -> Result<Self> {
        let far: IpAddr = *choices.choose(&[LAB.far.ipv4().into(), LAB.far.ipv6().into()])?;
        let (kind, port) = match choices.arbitrary()? {
            true => (libc::SOCK_STREAM, ends.0.local_addr().unwrap().port()),
            false => (libc::SOCK_DGRAM, ends.1.local_addr().unwrap().port()),
        };
        let remote = SocketAddr::new(far, port);
        let mut peer = ends.1.try_clone().unwrap().into();
        let socket = match choices.int_in_range(0..=3)? {
            3 => Socket::new(far, kind),
            _ if kind == libc::SOCK_DGRAM => Socket::connected(remote, kind),
            _ => {
                let socket = Socket::connected(remote, kind);
                peer = accept_from(&ends.0, &socket);
                socket
            }
        };
        socket.call(|fd| calls::fcntl(fd, libc::F_SETFL, libc::O_NONBLOCK as usize));
        Ok(Self {
            peer,
            socket,
            remote,
        })
    }

    fn step(&self, choices: &mut Unstructured) -> Result<Option<()>> {
        let socket = &self.socket;
        // SAFETY: each pointer is to a live buffer of the length that goes with it.
        Ok(unsafe {
            match choices.int_in_range(0..=15)? {
                0..6 => self.send(choices)?,
                6..10 => self.receive(choices)?,
                10 => {
                    let name = self.name(choices)?;
                    let call = choices.choose(&[calls::connect, calls::bind])?;
                    socket.call(|fd| call(fd, name.as_ptr().cast(), name.len() as u32))
                }
                11 => {
                    let mut name = room(choices)?;
                    let mut length = name.len() as u32;
                    let call = choices.choose(&[calls::getsockname, calls::getpeername])?;
                    socket.call(|fd| call(fd, name.as_mut_ptr().cast(), &mut length))
                }
                12 => {
                    let ((level, name), mut value) = (option(choices)?, room(choices)?);
                    let (start, mut length) = (value.as_mut_ptr().cast(), value.len() as u32);
                    socket.call(|fd| calls::getsockopt(fd, level, name, start, &mut length))
                }
                _ => {
                    let ((level, name), value) = (option(choices)?, value(choices)?);
                    let (start, length) = (value.as_ptr().cast(), value.len() as u32);
                    socket.call(|fd| calls::setsockopt(fd, level, name, start, length))
                }
            }
        })
    }

    fn send(&self, choices: &mut Unstructured) -> Result<Option<()>> {
        let mut control = Vec::new();
        for _ in 0..choices.int_in_range(0..=5_u8)?.saturating_sub(2) {
            control.extend(control_message(choices)?);
        }
        let (name, flags) = (self.name(choices)?, flags(choices)?);
        with_header([name, control.into()], choices, |header| {
            // SAFETY: `with_header` points it at live buffers.
            (self.socket).call(|fd| unsafe { calls::sendmsg(fd, header, flags) })
        })
    }

    fn receive(&self, choices: &mut Unstructured) -> Result<Option<()>> {
        let sending = SendFlags::DONTWAIT | SendFlags::NOSIGNAL;
        let near = [LAB.near.ipv4().into(), LAB.near.ipv6().into()];
        let near = SocketAddr::new(near[usize::from(self.remote.is_ipv6())], port(&self.socket));
        let _ = rustix::net::sendto(&self.peer, &room(choices)?, sending, &near);
        let flags = flags(choices)?;
        with_header([room(choices)?, room(choices)?], choices, |header| {
            let room = header.msg_controllen;
            // SAFETY: `with_header` points it at live buffers.
            let outcome = (self.socket).call(|fd| unsafe { calls::recvmsg(fd, header, flags) });
            assert!(header.msg_controllen <= room);
            outcome
        })
    }

    /// None, or the peer's: as it is, or cut, lengthened and with a byte replaced.
    fn name(&self, choices: &mut Unstructured) -> Result<Box<[u8]>> {
        let name = self.remote.as_any();
        // SAFETY: the name has that length.
        let mut bytes =
            unsafe { slice::from_raw_parts(name.as_ptr().cast(), name.addr_len() as usize) }
                .to_vec();
        match choices.int_in_range(0..=3)? {
            0 => bytes.clear(),
            1 => {}
            2 => bytes.resize(choices.int_in_range(0..=130)?, 0),
            _ => {
                let index = choices.choose_index(bytes.len())?;
                bytes[index] = choices.arbitrary()?;
            }
        }
        Ok(bytes.into())
    }
}

fn port(socket: &Socket) -> u16 {
    let (mut name, mut length) = ([0_u16; 2], 4);
    // SAFETY: the name has that length.
    unsafe { libc::getsockname(socket.0, name.as_mut_ptr().cast(), &mut length) };
    length = 4;
    // SAFETY: `name` has the 4 bytes that `length` has been set to again.
    socket.call(|fd| unsafe { calls::getsockname(fd, name.as_mut_ptr().cast(), &mut length) });
    u16::from_be(name[1])
}

/// Earlier trials may have left connections in the queue.
fn accept_from(listener: &TcpListener, socket: &Socket) -> OwnedFd {
    loop {
        let (stream, from) = listener.accept().unwrap();
        sockopt::set_socket_linger(&stream, Some(Duration::ZERO)).unwrap();
        if from.port() == port(socket) && stream.take_error().unwrap().is_none() {
            return stream.into();
        }
    }
}

fn with_header(
    [mut name, mut control]: [Box<[u8]>; 2],
    choices: &mut Unstructured,
    call: impl FnOnce(&mut msghdr) -> Option<usize>,
) -> Result<Option<()>> {
    let count = choices.int_in_range(0..=3)?;
    let mut buffers: Vec<_> = (0..count).map(|_| room(choices)).collect::<Result<_>>()?;
    let describe = |buffer: &mut Box<[u8]>| iovec {
        iov_base: buffer.as_mut_ptr().cast(),
        iov_len: buffer.len(),
    };
    let mut list: Box<[_]> = buffers.iter_mut().map(describe).collect();
    // SAFETY: all zeros is an empty message.
    let mut header: msghdr = unsafe { mem::zeroed() };
    (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as u32);
    (header.msg_iov, header.msg_iovlen) = (list.as_mut_ptr(), list.len());
    (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len());
    Ok(call(&mut header).map(drop))
}

fn room(choices: &mut Unstructured) -> Result<Box<[u8]>> {
    Ok(vec![0; choices.arbitrary::<u8>()?.into()].into())
}

/// Mostly one flag or none.
fn flags(choices: &mut Unstructured) -> Result<c_int> {
    let chosen = match choices.int_in_range(0..=63)? {
        63 => choices.arbitrary()?,
        bit => 1_i32.unbounded_shl(bit),
    };
    Ok(chosen | MSG_DONTWAIT | MSG_NOSIGNAL)
}

/// A level and a name. The kernel sees options too, so those of its firewall and its multicast
/// router, which have higher numbers, are left out.
fn option(choices: &mut Unstructured) -> Result<(c_int, c_int)> {
    let levels = [
        (SOL_SOCKET, 0..=80),
        (SOL_IP, 0..=52),
        (SOL_IPV6, 0..=63),
        (SOL_IPV6, 66..=67),
        (SOL_TCP, 0..=30),
        (SOL_UDP, 100..=104),
    ];
    let (level, names) = choices.choose(&levels)?.clone();
    Ok((level, choices.int_in_range(names)?))
}

/// A small number, a large one, or any bytes.
fn value(choices: &mut Unstructured) -> Result<Box<[u8]>> {
    let length = choices.int_in_range(0..=48)?;
    Ok(match choices.int_in_range(0..=3)? {
        0 | 1 => c_int::from(choices.arbitrary::<i8>()?).to_ne_bytes().into(),
        2 => choices.arbitrary::<[u8; 4]>()?.into(),
        _ => choices.bytes(length)?.into(),
    })
}

fn control_message(choices: &mut Unstructured) -> Result<Vec<u8>> {
    let ((level, kind), data) = (option(choices)?, value(choices)?);
    let length = match choices.int_in_range(0..=7)? {
        7 => choices.arbitrary()?,
        6 => choices.int_in_range(0..=64)?,
        _ => size_of::<libc::cmsghdr>() + data.len(),
    };
    let kind = [level.to_ne_bytes(), kind.to_ne_bytes()].concat();
    let mut bytes = [&length.to_ne_bytes()[..], &kind, &data].concat();
    if choices.ratio(7, 8)? {
        bytes.resize(bytes.len().next_multiple_of(8), 0);
    }
    Ok(bytes)
}

#[test]
fn any_address_control_message_and_option() {
    let _turn = crate::take_turn();
    let successes: usize = crate::random_inputs(60).map(|it| withstand(&it)).sum();
    assert!(successes > 100, "{successes}");
}
