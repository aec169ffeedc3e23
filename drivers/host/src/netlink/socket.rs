//! A netlink socket. It ignores every sender but the kernel.

use std::cell::Cell;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};

use netlink_packet_core::NLM_F_DUMP_INTR;
use rustix::buffer::spare_capacity;
use rustix::io::{Errno, retry_on_intr};
use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, Protocol, RecvFlags, SendFlags, SocketFlags, SocketType};
use sidewire_sys::{PrivateFd, kernel};

use super::{Message, Request};

/// The kernel fills a dump's datagrams up to this size at most.
const DATAGRAM_SIZE: usize = 32 * 1024;
/// How often a dump starts again because its table changed under it.
const DUMP_ATTEMPTS: usize = 16;
const DONE: u16 = libc::NLMSG_DONE as u16;
const ERROR: u16 = libc::NLMSG_ERROR as u16;

#[derive(Debug)]
pub struct Socket<Fd = PrivateFd> {
    fd: Fd,
    sequence: Cell<u32>,
}

impl Socket<OwnedFd> {
    /// Like [`Socket::open`], for a program of our own, from which no descriptor need be hidden.
    pub fn open_ordinary(family: Option<Protocol>) -> Result<Self, Errno> {
        let flags = SocketFlags::CLOEXEC;
        let fd = net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, family)?;
        let sequence = Cell::new(0);
        Ok(Self { fd, sequence })
    }

    pub fn into_fd(self) -> OwnedFd {
        self.fd
    }
}

impl Socket {
    /// Opens a socket in the calling thread's network namespace. `None` is rtnetlink.
    pub fn open(family: Option<Protocol>) -> Result<Self, Errno> {
        let Socket { fd, sequence } = Socket::open_ordinary(family)?;
        PrivateFd::new(fd).map(|fd| Self { fd, sequence })
    }

    /// An rtnetlink socket that receives the notices of these multicast groups.
    pub(crate) fn subscribed(groups: &[u32]) -> Result<Self, Errno> {
        let socket = Self::open(None)?;
        socket.subscribe(&[])?;
        let (fd, add) = (socket.fd.as_raw_fd(), libc::NETLINK_ADD_MEMBERSHIP);
        for group in groups {
            kernel::set_option(fd, libc::SOL_NETLINK, add, &group.to_ne_bytes())?;
        }
        Ok(socket)
    }
}

impl<Fd: AsFd> Socket<Fd> {
    /// Joins these multicast groups, numbered from 1 to 32, and leaves any others.
    pub fn subscribe(&self, groups: &[u32]) -> Result<(), Errno> {
        let mask = groups.iter().fold(0, |mask, group| mask | 1 << (group - 1));
        net::bind(self, &SocketAddrNetlink::new(self.port()?, mask))
    }

    /// Passes on each notice that is waiting, and says whether any were lost. Never blocks.
    pub(crate) fn read_notices(&self, mut each: impl FnMut(Message<'_>)) -> bool {
        let (mut buffer, mut has_lost) = (Vec::new(), false);
        loop {
            match self.receive(&mut buffer) {
                Ok(()) => Message::all(&buffer).for_each(&mut each),
                Err(Errno::NOBUFS | Errno::MSGSIZE) => has_lost = true,
                Err(_) => return has_lost,
            }
        }
    }

    /// Whether any notice has come, or been lost, since the last call. Never blocks or allocates.
    pub(crate) fn discard_notices(&self) -> bool {
        let mut any = false;
        while let Ok(_) | Err(Errno::NOBUFS) = net::recv(self, &mut [0; 1], RecvFlags::DONTWAIT) {
            any = true;
        }
        any
    }

    /// The kernel's name for the socket, which is 0 until it has subscribed or sent.
    pub fn port(&self) -> Result<u32, Errno> {
        Ok(SocketAddrNetlink::try_from(net::getsockname(self)?)?.pid())
    }

    /// Sends a request and collects what `parse` makes of each reply.
    pub fn request<T>(
        &self,
        request: &Request,
        mut parse: impl FnMut(Message<'_>) -> Option<T>,
    ) -> Result<Vec<T>, Errno> {
        for _ in 0..DUMP_ATTEMPTS {
            let mut replies = Vec::new();
            let mut consistent = true;
            self.exchange(request, &mut { usize::MAX }, &mut |message| {
                consistent &= message.flags & NLM_F_DUMP_INTR == 0;
                if message.kind > DONE {
                    replies.extend(parse(message));
                }
            })?;
            if consistent {
                return Ok(replies);
            }
        }
        Err(Errno::AGAIN)
    }

    /// Sends a request that has no reply but its acknowledgment.
    pub fn execute(&self, request: &Request) -> Result<(), Errno> {
        self.request(request, |_| None::<()>).map(drop)
    }

    /// Sends requests in one datagram, as netfilter's batches need, and gives the first error.
    pub fn transact(&self, requests: &[Request]) -> Result<(), Errno> {
        // No other request has this number, so a reply that is left over misleads none.
        let messages: Result<Vec<_>, _> = requests.iter().map(|it| it.encode(0)).collect();
        self.send(&messages?.concat())?;
        let mut result = Ok(());
        let has_lost = self.read_notices(|reply| {
            if reply.kind == ERROR {
                result = result.and(outcome(reply.payload));
            }
        });
        result.and(if has_lost { Err(Errno::NOBUFS) } else { Ok(()) })
    }

    /// Like `request`, for one that must have an answer.
    pub fn request_one<T>(
        &self,
        request: &Request,
        parse: impl FnMut(Message<'_>) -> Option<T>,
    ) -> Result<T, Errno> {
        self.request(request, parse)?.pop().ok_or(Errno::BADMSG)
    }

    /// Passes on each object of a dump, whether or not its table changes meanwhile, and takes
    /// its size from `room`. When that runs out it gives `E2BIG`, and the socket can start no
    /// other dump until [`Socket::discard_dump`] has succeeded.
    pub(crate) fn dump_within(
        &self,
        request: &Request,
        room: &mut usize,
        each: &mut dyn FnMut(Message<'_>),
    ) -> Result<(), Errno> {
        self.exchange(request, room, &mut |message| {
            if message.kind > DONE {
                each(message);
            }
        })
    }

    /// Reads the rest of an abandoned dump, since Linux cannot cancel one. Gives `E2BIG` if that
    /// too is larger than `room`.
    pub(crate) fn discard_dump(&self, mut room: usize) -> Result<(), Errno> {
        let mut buffer = Vec::new();
        while self.receive(&mut buffer).is_ok() {
            room = room.checked_sub(buffer.len()).ok_or(Errno::TOOBIG)?;
        }
        Ok(())
    }

    /// The kernel answers inside `sendto`, and continues a dump inside each
    /// `recvfrom`, so a missing reply is an error and never a reason to wait.
    fn exchange(
        &self,
        request: &Request,
        room: &mut usize,
        each: &mut dyn FnMut(Message<'_>),
    ) -> Result<(), Errno> {
        let sequence = self.sequence.get().wrapping_add(1);
        self.sequence.set(sequence);
        self.send(&request.encode(sequence)?)?;
        let mut buffer = Vec::new();
        loop {
            self.receive(&mut buffer)?;
            *room = room.checked_sub(buffer.len()).ok_or(Errno::TOOBIG)?;
            for message in Message::all(&buffer).filter(|message| message.sequence == sequence) {
                each(message);
                if matches!(message.kind, ERROR | DONE) {
                    return outcome(message.payload);
                } else if request.is_question() {
                    return Ok(());
                }
            }
        }
    }

    fn send(&self, bytes: &[u8]) -> Result<(), Errno> {
        let kernel = SocketAddrNetlink::new(0, 0);
        retry_on_intr(|| net::sendto(self, bytes, SendFlags::empty(), &kernel)).map(drop)
    }

    /// Replaces the buffer's contents with the kernel's next datagram. Never blocks.
    fn receive(&self, buffer: &mut Vec<u8>) -> Result<(), Errno> {
        loop {
            buffer.clear();
            buffer.reserve(DATAGRAM_SIZE);
            let flags = RecvFlags::DONTWAIT | RecvFlags::TRUNC;
            let (_, length, sender) = net::recvfrom(self, spare_capacity(buffer), flags)?;
            let sender = sender.and_then(|sender| SocketAddrNetlink::try_from(sender).ok());
            if sender.is_some_and(|sender| sender.pid() == 0) {
                return if length > buffer.len() {
                    Err(Errno::MSGSIZE)
                } else {
                    Ok(())
                };
            }
        }
    }
}

impl<Fd: AsFd> AsFd for Socket<Fd> {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

/// The closing message of a reply starts with zero or a negated errno.
fn outcome(payload: &[u8]) -> Result<(), Errno> {
    match payload.first_chunk().map(|code| i32::from_ne_bytes(*code)) {
        Some(0..) => Ok(()),
        Some(code @ -4095..0) => Err(Errno::from_raw_os_error(-code)),
        _ => Err(Errno::BADMSG),
    }
}
