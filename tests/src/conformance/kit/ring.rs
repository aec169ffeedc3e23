//! The case's side of the proof on rings: reading what the kernel's own socket has carried.
//!
//! A connection is claimed from the moment that it is on a ring until the case gives it cause to
//! leave. The kit reports the causes that go through it, and a case reports any other itself.
//! In the other settings nothing here does anything.

use super::raw::system_call;
use super::transcript::{ask, tell};
use super::*;
use crate::conformance::report::{Line, Ports, Reading};

const ESTABLISHED: u8 = 1;
/// Setting any other option is cause to leave.
const SERVED_ON_A_RING: [(c_int, &[c_int]); 4] = [
    (
        SOL_SOCKET,
        &[
            SO_RCVTIMEO,
            SO_SNDTIMEO,
            SO_RCVLOWAT,
            SO_KEEPALIVE,
            SO_LINGER,
            SO_REUSEADDR,
            SO_PRIORITY,
            SO_BUSY_POLL,
        ],
    ),
    (
        IPPROTO_TCP,
        &[
            TCP_NODELAY,
            TCP_CORK,
            TCP_QUICKACK,
            TCP_KEEPIDLE,
            TCP_KEEPINTVL,
            TCP_KEEPCNT,
            TCP_USER_TIMEOUT,
            TCP_INQ,
        ],
    ),
    (IPPROTO_IP, &[IP_TOS]),
    (IPPROTO_IPV6, &[IPV6_TCLASS]),
];

/// The kernel's socket behind a descriptor, asked past the preload.
struct Connection {
    fd: c_int,
    ports: Ports,
}

impl Connection {
    fn behind(fd: c_int) -> Option<Self> {
        if !is_case_on_rings()
            || kernel_option(fd, SOL_SOCKET, SO_PROTOCOL) != Ok(IPPROTO_TCP.to_ne_bytes())
        {
            return None;
        }
        // Unlike `getpeername`, this still answers after a reset.
        let [_, _, peer @ ..] = kernel_option::<4>(fd, SOL_SOCKET, SO_PEERNAME).ok()?;
        let mut name = RawAddress::empty();
        system_call!(SYS_getsockname, fd, name.as_mut_ptr(), &raw mut name.length).ok()?;
        let ports = Ports::of(name.decode()?.0.port(), u16::from_be_bytes(peer));
        Some(Self { fd, ports })
    }

    /// Those whose numbers `select` could name.
    fn all() -> impl Iterator<Item = Self> {
        let limit = if is_case_on_rings() { FD_SETSIZE } else { 0 };
        let mut entries: Vec<_> = (0..limit as c_int).map(|fd| poll_entry(fd, 0)).collect();
        let at_once = time_spec(0);
        // If it fails, every number is tried.
        let _ = system_call!(SYS_ppoll, entries.as_mut_ptr(), limit, &raw const at_once);
        let open = entries.into_iter().filter(|it| it.revents != POLLNVAL);
        open.filter_map(|it| Self::behind(it.fd))
    }

    fn is_established(&self) -> bool {
        kernel_option(self.fd, IPPROTO_TCP, TCP_INFO) == Ok([ESTABLISHED])
    }

    fn cookie(&self) -> Outcome<[u8; 8]> {
        kernel_option(self.fd, SOL_SOCKET, SO_COOKIE)
    }

    fn report(&self, line: fn(Reading) -> Line) {
        const BYTES_RECEIVED: usize = 128;
        const DATA_SEGMENTS_IN: usize = 152;
        const BYTES_SENT: usize = 200;
        // Another thread may have closed it.
        let Ok(info) = kernel_option::<208>(self.fd, IPPROTO_TCP, TCP_INFO) else {
            return;
        };
        let count = |offset: usize| u64::from_ne_bytes(info[offset..][..8].try_into().unwrap());
        // A FIN counts as a byte received, but not as a segment of data.
        let received = match info[DATA_SEGMENTS_IN..][..4] {
            [0, 0, 0, 0] => 0,
            _ => count(BYTES_RECEIVED),
        };
        tell(&line(Reading {
            ports: self.ports,
            bytes: count(BYTES_SENT) + received,
        }));
    }
}

fn kernel_option<const LENGTH: usize>(
    fd: c_int,
    level: c_int,
    option: c_int,
) -> Outcome<[u8; LENGTH]> {
    let (mut value, mut length) = ([0; LENGTH], LENGTH as socklen_t);
    let room = value.as_mut_ptr();
    system_call!(SYS_getsockopt, fd, level, option, room, &raw mut length).map(|_| value)
}

impl Descriptor {
    /// Waits until this process's ends of the connection are on a ring. That takes no traffic.
    pub fn await_ring(&self) {
        if let Some(connection) = Connection::behind(self.fd) {
            ask(&Line::AwaitRing(std::process::id(), connection.ports));
        }
    }

    /// In a stretch that is sidewire's, waits for the ring and then claims the connection.
    pub fn claim_ring(&self) {
        if let Some(connection) = Connection::behind(self.fd).filter(Connection::is_established) {
            ask(&Line::AwaitClaimedRing(
                std::process::id(),
                connection.ports,
            ));
            connection.report(Line::OnRing);
        }
    }

    /// Ends the claim, just before the case gives the connection cause to leave its ring.
    pub fn may_leave_ring(&self) {
        if let Some(connection) = Connection::behind(self.fd) {
            connection.report(Line::OffRing);
        }
    }

    pub(super) fn before_setting(&self, level: c_int, option: c_int) {
        let lists_it = |it: &(c_int, &[c_int])| it.0 == level && it.1.contains(&option);
        if !SERVED_ON_A_RING.iter().any(lists_it) {
            self.may_leave_ring();
        }
    }

    /// Closing is a cause only for a socket's last descriptor.
    pub(super) fn before_close(&self) {
        if let Some(this) = Connection::behind(self.fd)
            && !Connection::all().any(|it| it.fd != this.fd && it.cookie() == this.cookie())
        {
            this.report(Line::OffRing);
        }
    }
}

/// [`Descriptor::may_leave_ring`] for every connection of this process.
pub fn all_may_leave_rings() {
    Connection::all().for_each(|it| it.report(Line::OffRing));
}

/// Says who must carry the traffic from here on, when the case runs under sidewire.
pub fn carried_by(carrier: Carrier) {
    all_may_leave_rings();
    ask(&Line::Carrier(carrier));
    if carrier == Carrier::Sidewire {
        claim_rings();
    }
}

/// Claims every connection of this process that neither end has shut down.
fn claim_rings() {
    let established = Connection::all().filter(Connection::is_established);
    established.for_each(|it| it.report(Line::OnRing));
}
