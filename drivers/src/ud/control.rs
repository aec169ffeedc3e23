//! The socket on which a driver finds its gateway, and what they say: a line of words a packet.

use std::fmt::{self, Display};
use std::io::Write;
use std::net::SocketAddr;
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::str::{FromStr, SplitAsciiWhitespace};

use rustix::io::Errno;
use rustix::net::{
    self, AddressFamily, RecvFlags, SendFlags, SocketAddrUnix, SocketFlags, SocketType,
};
use sidewire_sys::PrivateFd;

use crate::verbs::datagram::{Address, Place};
use crate::verbs::discovery::Port;
use crate::{Flow, Protocol};

const LONGEST_MESSAGE: usize = 192;
const BACKLOG: i32 = 64;

/// The driver speaks first, and the gateway answers everything but `Credit`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Message {
    Hello,
    Place(Place),
    /// The driver's queue pair, and the MAC address of its frames.
    Join(Address, [u8; 6]),
    Joined(Address),
    Steer(Flow),
    Release(Flow),
    /// How many frames the gateway may send in all.
    Credit(u64),
    Query,
    Leave,
    Status(Status),
    Refused(i32),
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub(super) struct Status {
    /// How many frames the driver may send in all.
    pub(super) credit: u64,
    /// The driver's frames that the gateway had to drop, by reason.
    pub(super) overruns: u64,
    pub(super) too_long: u64,
    pub(super) undeliverable: u64,
}

impl Display for Message {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Hello => write!(out, "hello"),
            Self::Place(Place {
                port,
                gid_index,
                max_frame,
            }) => write!(
                out,
                "place {} {} {gid_index} {max_frame}",
                port.device, port.number
            ),
            Self::Join(Address { number, key }, [a, b, c, d, e, f]) => {
                write!(out, "join {number} {key} {a} {b} {c} {d} {e} {f}")
            }
            Self::Joined(Address { number, key }) => write!(out, "joined {number} {key}"),
            Self::Steer(flow) => write_flow(out, "steer", flow),
            Self::Release(flow) => write_flow(out, "release", flow),
            Self::Credit(frames) => write!(out, "credit {frames}"),
            Self::Query => write!(out, "query"),
            Self::Leave => write!(out, "leave"),
            Self::Status(Status {
                credit,
                overruns,
                too_long,
                undeliverable,
            }) => write!(out, "status {credit} {overruns} {too_long} {undeliverable}"),
            Self::Refused(errno) => write!(out, "refused {errno}"),
        }
    }
}

fn write_flow(out: &mut fmt::Formatter<'_>, verb: &str, flow: &Flow) -> fmt::Result {
    let protocol = if flow.protocol == Protocol::Tcp {
        "tcp"
    } else {
        "udp"
    };
    write!(
        out,
        "{verb} {protocol} {} {}",
        flow.local_address, flow.local_port
    )?;
    // A frame carries no scope, so that is left out.
    flow.remote.map_or(Ok(()), |remote| {
        write!(out, " {}", SocketAddr::new(remote.ip(), remote.port()))
    })
}

struct Words<'a>(SplitAsciiWhitespace<'a>);

impl Words<'_> {
    fn message(&mut self) -> Option<Message> {
        Some(match self.0.next()? {
            "hello" => Message::Hello,
            "place" => Message::Place(Place {
                port: Port::new(self.value()?, self.value()?),
                gid_index: self.value()?,
                max_frame: self.value::<u16>()?.into(),
            }),
            "join" => Message::Join(self.address()?, self.mac()?),
            "joined" => Message::Joined(self.address()?),
            "steer" => Message::Steer(self.flow()?),
            "release" => Message::Release(self.flow()?),
            "credit" => Message::Credit(self.value()?),
            "query" => Message::Query,
            "leave" => Message::Leave,
            "status" => Message::Status(Status {
                credit: self.value()?,
                overruns: self.value()?,
                too_long: self.value()?,
                undeliverable: self.value()?,
            }),
            "refused" => Message::Refused(self.value().filter(|errno| (1..4096).contains(errno))?),
            _ => return None,
        })
    }

    fn value<T: FromStr>(&mut self) -> Option<T> {
        self.0.next()?.parse().ok()
    }

    fn address(&mut self) -> Option<Address> {
        Some(Address {
            number: self.value()?,
            key: self.value()?,
        })
    }

    fn mac(&mut self) -> Option<[u8; 6]> {
        let mut mac = [0; 6];
        mac.iter_mut()
            .try_for_each(|byte| self.value().map(|value| *byte = value))?;
        Some(mac)
    }

    fn flow(&mut self) -> Option<Flow> {
        let protocol = match self.0.next()? {
            "tcp" => Protocol::Tcp,
            "udp" => Protocol::Udp,
            _ => return None,
        };
        let (local_address, local_port) = (self.value()?, self.value()?);
        let remote = self.0.next().map(str::parse).transpose().ok()?;
        Some(Flow {
            protocol,
            local_address,
            local_port,
            remote,
        })
    }
}

/// One end of a connection. Nothing on it blocks.
pub(super) struct Control(PrivateFd);

impl Control {
    pub(super) fn connect(interface: u32) -> Result<Self, Errno> {
        let socket = new_socket()?;
        net::connect(&socket, &address_of(interface)?)?;
        Self::trusted(socket)
    }

    /// Anybody can use an abstract name, so each end checks that the other runs as its own user.
    fn trusted(socket: PrivateFd) -> Result<Self, Errno> {
        let peer = net::sockopt::socket_peercred(&socket)?.uid;
        match peer == rustix::process::geteuid() {
            true => Ok(Self(socket)),
            false => Err(Errno::ACCESS),
        }
    }

    pub(super) fn send(&self, message: &Message) -> Result<(), Errno> {
        let mut buffer = [0; LONGEST_MESSAGE];
        let mut room = &mut buffer[..];
        write!(room, "{message}").map_err(|_| Errno::MSGSIZE)?;
        let length = LONGEST_MESSAGE - room.len();
        net::send(self, &buffer[..length], SendFlags::NOSIGNAL).map(drop)
    }

    pub(super) fn receive(&self) -> Result<Option<Message>, Errno> {
        let mut buffer = [0; LONGEST_MESSAGE];
        match net::recv(self, &mut buffer, RecvFlags::empty()) {
            Ok((0, _)) => Err(Errno::CONNRESET),
            Ok((length, _)) => parse(&buffer[..length]).map(Some).ok_or(Errno::PROTO),
            Err(Errno::AGAIN) => Ok(None),
            Err(errno) => Err(errno),
        }
    }
}

impl AsFd for Control {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

pub(super) struct Listener(PrivateFd);

impl Listener {
    pub(super) fn bind(interface: u32) -> Result<Self, Errno> {
        let socket = new_socket()?;
        net::bind(&socket, &address_of(interface)?)?;
        net::listen(&socket, BACKLOG)?;
        Ok(Self(socket))
    }

    pub(super) fn accept(&self) -> Result<Control, Errno> {
        let socket: OwnedFd =
            net::accept_with(&self.0, SocketFlags::CLOEXEC | SocketFlags::NONBLOCK)?;
        Control::trusted(PrivateFd::new(socket)?)
    }
}

impl AsFd for Listener {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn parse(packet: &[u8]) -> Option<Message> {
    Words(str::from_utf8(packet).ok()?.split_ascii_whitespace()).message()
}

fn new_socket() -> Result<PrivateFd, Errno> {
    let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
    PrivateFd::new(net::socket_with(
        AddressFamily::UNIX,
        SocketType::SEQPACKET,
        flags,
        None,
    )?)
}

/// An abstract name belongs to a network namespace, as an interface's index does.
fn address_of(interface: u32) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("sidewire-gateway/{interface}").as_bytes())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_of_each_message_reads_back() {
        let longest = "ffff:ffff:ffff:ffff:ffff:ffff:ffff:ffff".parse().unwrap();
        let port = Flow {
            protocol: Protocol::Udp,
            local_address: longest,
            local_port: 65535,
            remote: None,
        };
        let connection = Flow {
            protocol: Protocol::Tcp,
            remote: Some(SocketAddr::new(longest, 65534)),
            ..port
        };
        let address = Address {
            number: u32::MAX,
            key: 1,
        };
        for message in [
            Message::Hello,
            Message::Place(Place {
                port: Port::new("d".repeat(63), 2),
                gid_index: 255,
                max_frame: 4096,
            }),
            Message::Join(address, [255, 1, 2, 3, 4, 5]),
            Message::Joined(address),
            Message::Steer(connection),
            Message::Release(port),
            Message::Credit(u64::MAX),
            Message::Query,
            Message::Leave,
            Message::Status(Status {
                credit: u64::MAX,
                overruns: 1,
                too_long: 2,
                undeliverable: 3,
            }),
            Message::Refused(libc::ENOMEM),
        ] {
            let line = message.to_string();
            assert!(line.len() <= LONGEST_MESSAGE);
            assert_eq!(parse(line.as_bytes()), Some(message));
        }
    }

    #[test]
    fn nonsense_is_no_message() {
        for packet in [
            &b"steer tcp"[..],
            b"steer tcp ::1 80 nowhere",
            b"refused 0",
            b"\xff",
            b" ",
        ] {
            assert_eq!(parse(packet), None);
        }
    }
}
