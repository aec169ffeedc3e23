//! Classic BPF programs that decide which packets a socket takes.

use std::net::IpAddr;
use std::os::fd::RawFd;

use libc::{
    BPF_ABS, BPF_JA, BPF_JEQ, BPF_JMP, BPF_LD, BPF_RET, BPF_W, SKF_AD_OFF, SKF_NET_OFF,
    SO_ATTACH_FILTER, SOL_SOCKET, c_int, sock_filter, sock_fprog,
};
use rustix::io::Errno;

use crate::{kernel, syscall};

pub const KEEP: sock_filter = instruction(BPF_RET, u32::MAX, [0, 0]);
pub const DISCARD: sock_filter = instruction(BPF_RET, 0, [0, 0]);

/// Starts each of our filters, and changes nothing.
const SIGNATURE: sock_filter = instruction(BPF_LD | libc::BPF_IMM, 0x7377_6972, [0, 0]);

/// The index of the loopback interface, in every network namespace.
pub const LOOPBACK: u32 = 1;

/// Replaces the socket's filter in one step.
pub fn attach(socket: RawFd, program: &[sock_filter]) -> Result<(), Errno> {
    let program = [&[SIGNATURE], program].concat();
    let described = sock_fprog {
        len: program.len().try_into().map_err(|_| Errno::NOMEM)?,
        filter: program.as_ptr().cast_mut(),
    };
    let (value, length) = (&raw const described, size_of::<sock_fprog>());
    // SAFETY: the kernel reads the description, and the program that it borrows.
    unsafe {
        syscall!(
            SYS_setsockopt,
            socket,
            SOL_SOCKET,
            SO_ATTACH_FILTER,
            value,
            length
        )
    }
    .map(drop)
}

/// Whether the socket has a filter that [`attach`] has given it, in whichever process.
pub fn is_ours(socket: RawFd) -> bool {
    let first = read(socket).ok().and_then(|it| it.first().copied());
    first.is_some_and(|it| (it.code, it.k) == (SIGNATURE.code, SIGNATURE.k))
}

pub fn is_attached(socket: RawFd) -> bool {
    !read(socket).is_ok_and(|it| it.is_empty())
}

/// Fails for a filter that is not a classic one.
fn read(socket: RawFd) -> Result<Vec<sock_filter>, Errno> {
    let mut program = vec![KEEP; libc::BPF_MAXINSNS as usize];
    let (room, mut count) = (program.as_mut_ptr(), program.len() as libc::socklen_t);
    let (name, length) = (libc::SO_GET_FILTER, &raw mut count);
    // SAFETY: this option counts its room in instructions.
    unsafe { syscall!(SYS_getsockopt, socket, SOL_SOCKET, name, room, length) }?;
    program.truncate(count as usize);
    Ok(program)
}

pub fn detach(socket: RawFd) {
    let _ = kernel::set_int_option(socket, SOL_SOCKET, libc::SO_DETACH_FILTER, 0);
}

/// Skips `body` unless `load` gives `value`.
pub fn only_if(load: sock_filter, value: u32, body: Vec<sock_filter>) -> Vec<sock_filter> {
    let skip = jump(BPF_JA, body.len() as u32, [0, 0]);
    [&[load, jump(BPF_JEQ, value, [1, 0]), skip], &body[..]].concat()
}

/// Skips `body` unless the packet comes from `source`, whose version of IP it must have.
pub fn only_from(source: IpAddr, body: Vec<sock_filter>) -> Vec<sock_filter> {
    only_with(source, [12, 8], body)
}

/// Skips `body` unless the packet, of either version of IP, is for `destination`.
pub fn only_to(destination: IpAddr, body: Vec<sock_filter>) -> Vec<sock_filter> {
    let ether_type = match destination {
        IpAddr::V4(_) => libc::ETH_P_IP,
        IpAddr::V6(_) => libc::ETH_P_IPV6,
    };
    let body = only_with(destination, [16, 24], body);
    only_if(ancillary(libc::SKF_AD_PROTOCOL), ether_type as u32, body)
}

/// The address's place is given for each version's header.
fn only_with(
    address: IpAddr,
    [ipv4, ipv6]: [c_int; 2],
    body: Vec<sock_filter>,
) -> Vec<sock_filter> {
    let (start, octets) = match address {
        IpAddr::V4(address) => (ipv4, address.octets().to_vec()),
        IpAddr::V6(address) => (ipv6, address.octets().to_vec()),
    };
    let words = (start..).step_by(4).zip(octets.as_chunks().0);
    words.fold(body, |body, (offset, word)| {
        only_if(header(BPF_W, offset), u32::from_be_bytes(*word), body)
    })
}

/// Loads from what the socket is given, which for UDP starts with the UDP header.
pub fn load(size: u32, offset: c_int) -> sock_filter {
    instruction(BPF_LD | size | BPF_ABS, offset as u32, [0, 0])
}

/// Loads from the IP header.
pub fn header(size: u32, offset: c_int) -> sock_filter {
    load(size, SKF_NET_OFF + offset)
}

/// Loads one of the `SKF_AD_*` items.
pub fn ancillary(item: c_int) -> sock_filter {
    load(BPF_W, SKF_AD_OFF + item)
}

/// `skips` are for when the test holds, and for when it does not.
pub fn jump(test: u32, value: u32, skips: [u8; 2]) -> sock_filter {
    instruction(BPF_JMP | test, value, skips)
}

pub const fn instruction(code: u32, k: u32, [jt, jf]: [u8; 2]) -> sock_filter {
    let code = code as u16;
    sock_filter { code, jt, jf, k }
}
