//! Raw sockets for the ICMP errors that the kernel, having no socket for our connections, would drop.

use std::os::fd::{AsRawFd, RawFd};

use libc::{IPPROTO_ICMP, IPPROTO_ICMPV6, SOCK_RAW, c_int};
use rustix::io::Errno;
use rustix::net::RecvFlags;
use sidewire_sys::address::Family;
use sidewire_sys::{PrivateFd, kernel};

/// `ICMP_FILTER` and `ICMP6_FILTER`. A bit that is set blocks its type.
const FILTER: c_int = 1;
/// Unreachable, redirect, time exceeded and parameter problem.
const ICMP_ERRORS: u32 = 1 << 3 | 1 << 5 | 1 << 11 | 1 << 12;
/// Unreachable, packet too big, time exceeded and parameter problem.
const ICMPV6_ERRORS: u32 = 0b11110;
const ICMPV6_REDIRECT: u8 = 137;
/// Read at a time, so that a flood of errors cannot keep the lock.
const MOST_ERRORS: usize = 256;

/// One socket for each family that the kernel has.
pub(crate) struct IcmpErrors(Vec<(Family, PrivateFd)>);

pub(crate) fn private_socket(
    family: Family,
    kind: c_int,
    protocol: c_int,
) -> Result<PrivateFd, Errno> {
    kernel::own_socket(family.raw(), kind | libc::SOCK_NONBLOCK, protocol).and_then(PrivateFd::new)
}

fn open(
    family: Family,
    icmp: c_int,
    level: c_int,
    passed: &[u32],
) -> Result<(Family, PrivateFd), Errno> {
    let socket = private_socket(family, SOCK_RAW, icmp)?;
    let blocked: Vec<u8> = passed.iter().flat_map(|it| (!it).to_ne_bytes()).collect();
    kernel::set_option(socket.as_raw_fd(), level, FILTER, &blocked)?;
    Ok((family, socket))
}

impl IcmpErrors {
    pub(crate) fn open() -> Result<Self, Errno> {
        let mut passed = [ICMPV6_ERRORS, 0, 0, 0, 0, 0, 0, 0];
        passed[usize::from(ICMPV6_REDIRECT / 32)] |= 1 << (ICMPV6_REDIRECT % 32);
        let mut sockets = vec![open(
            Family::Ipv4,
            IPPROTO_ICMP,
            libc::SOL_RAW,
            &[ICMP_ERRORS],
        )?];
        match open(Family::Ipv6, IPPROTO_ICMPV6, IPPROTO_ICMPV6, &passed) {
            Err(Errno::AFNOSUPPORT) => {}
            socket => sockets.push(socket?),
        }
        Ok(Self(sockets))
    }

    pub(crate) fn descriptors(&self) -> impl Iterator<Item = RawFd> {
        self.0.iter().map(|(_, socket)| socket.as_raw_fd())
    }

    /// An IPv4 error comes with its IP header, an IPv6 one without.
    pub(crate) fn read(&self) -> Vec<(Family, Vec<u8>)> {
        let (mut errors, mut buffer) = (Vec::new(), [0; 1280]);
        for (family, socket) in &self.0 {
            let next = || {
                let (length, _) =
                    rustix::net::recv(socket, &mut buffer, RecvFlags::empty()).ok()?;
                Some((*family, buffer[..length].to_vec()))
            };
            errors.extend(std::iter::from_fn(next).take(MOST_ERRORS));
        }
        errors
    }
}

/// The kernel announces neither a redirect nor a path MTU that it learns.
pub(crate) fn changes_a_route(family: Family, error: &[u8]) -> bool {
    match family {
        Family::Ipv4 => {
            let header = error
                .first()
                .map_or(0, |first| usize::from(first & 0xf) * 4);
            matches!(error.get(header..), Some([3, 4, ..] | [5, ..]))
        }
        Family::Ipv6 => matches!(error, [2 | ICMPV6_REDIRECT, ..]),
    }
}
