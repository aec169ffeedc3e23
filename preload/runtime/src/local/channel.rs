//! The Unix socket between the two ends. It carries their meeting, and then their wake-ups.
//!
//! A stranger can put a descriptor in it whose closing blocks: a socket that lingers, or a file of
//! its own file system. The kernel closes it for whoever reads past it, or closes the channel. So we
//! read only what we have peeked at, and leave whatever is in doubt to a thread that may block.

use std::ffi::c_void;
use std::io::IoSliceMut;
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use libc::{MSG_CMSG_CLOEXEC, MSG_DONTWAIT, MSG_NOSIGNAL, MSG_PEEK};
use rustix::io::Errno;
use rustix::net::{
    self, RecvAncillaryBuffer, RecvFlags, ReturnFlags, SendFlags, Shutdown, SocketAddrUnix,
};
use sidewire_sys::{PrivateFd, ancillary, kernel};

use super::mapping::Mapping;
use crate::thread::{Inside, Thread, own};

/// Ends that differ in this never find each other.
const VERSION: u32 = 1;
const GREETING: &[u8; 8] = b"sidewire";
/// Since Linux 6.16. At 0, the socket refuses descriptors.
const SO_PASSRIGHTS: libc::c_int = 83;
const KIND: libc::c_int = libc::SOCK_STREAM | libc::SOCK_NONBLOCK;
/// With so many threads stuck, nothing more is taken from a stranger.
const MOST_DISCARDS: usize = 16;

static DISCARDS: AtomicUsize = AtomicUsize::new(0);

fn name_of(cookie: u64) -> Result<SocketAddrUnix, Errno> {
    SocketAddrUnix::new_abstract_name(format!("sidewire/ring/{VERSION}/{cookie}").as_bytes())
}

fn new_socket() -> Result<OwnedFd, Errno> {
    match DISCARDS.load(Relaxed) {
        ..MOST_DISCARDS => kernel::own_socket(libc::AF_UNIX, KIND, 0),
        _ => Err(Errno::BUSY),
    }
}

/// Closes it on a thread of its own, or failing that never.
fn discard(fd: OwnedFd) {
    extern "C" fn main(fd: *mut c_void) -> *mut c_void {
        Thread::current().learn_id();
        let _inside = Inside::enter();
        // SAFETY: `discard` has given the descriptor up.
        sidewire_sys::private::close(unsafe { OwnedFd::from_raw_fd(fd.addr() as RawFd) });
        DISCARDS.fetch_sub(1, Relaxed);
        ptr::null_mut()
    }
    DISCARDS.fetch_add(1, Relaxed);
    let number = std::os::fd::IntoRawFd::into_raw_fd(fd);
    let _ = own::spawn(main, ptr::without_provenance_mut(number as usize));
}

/// Where one end waits for the other. Its name comes from the cookie of its TCP socket.
pub(super) struct Listener(Option<PrivateFd>);

impl Listener {
    pub(super) fn open(cookie: u64) -> Result<Self, Errno> {
        let socket = PrivateFd::new(new_socket()?)?;
        net::bind(&socket, &name_of(cookie)?)?;
        net::listen(&socket, 0)?;
        Ok(Self(Some(socket)))
    }

    fn socket(&self) -> &PrivateFd {
        self.0.as_ref().expect("it is open until it is dropped")
    }

    pub(super) fn fd(&self) -> RawFd {
        self.socket().as_raw_fd()
    }

    fn take_caller(&self) -> Result<OwnedFd, Errno> {
        let flags = net::SocketFlags::CLOEXEC | net::SocketFlags::NONBLOCK;
        net::accept_with(self.socket(), flags)
    }

    pub(super) fn accept(&self) -> Result<Channel, Errno> {
        Channel::new(self.take_caller()?)
    }
}

impl Drop for Listener {
    fn drop(&mut self) {
        // Nobody can connect after this.
        let _ = net::shutdown(self.socket(), Shutdown::Read);
        let failure = std::iter::repeat_with(|| self.accept()).find_map(Result::err);
        if !matches!(failure, Some(Errno::AGAIN | Errno::INVAL))
            && let Some(socket) = self.0.take().and_then(PrivateFd::into_ordinary)
        {
            discard(socket);
        }
    }
}

pub(super) struct Channel {
    /// `None` only while it is dropped.
    socket: Option<PrivateFd>,
    refuses_descriptors: bool,
}

/// What the other end has said in the meeting.
pub(super) enum Heard {
    Nothing,
    Greeting,
    /// A greeting with a sealed file.
    Offer(OwnedFd),
    /// It has gone, or is no sidewire.
    Nonsense,
}

/// What [`Channel::drain`] has not taken.
#[derive(PartialEq, Eq)]
pub(super) enum Left {
    Nothing,
    More,
    Descriptors,
}

impl Channel {
    fn new(socket: OwnedFd) -> Result<Self, Errno> {
        // Otherwise a read would pass over an urgent byte, and the descriptors that came with it.
        let _ = net::sockopt::set_socket_oobinline(&socket, true);
        Ok(Self {
            socket: Some(PrivateFd::new(socket)?),
            refuses_descriptors: false,
        })
    }

    /// `ECONNREFUSED` if the end with this cookie is not waiting.
    pub(super) fn connect(cookie: u64) -> Result<Self, Errno> {
        let socket = new_socket()?;
        net::connect(&socket, &name_of(cookie)?)?;
        Self::new(socket)
    }

    fn socket(&self) -> &PrivateFd {
        self.socket
            .as_ref()
            .expect("it is open until it is dropped")
    }

    #[inline]
    pub(super) fn fd(&self) -> RawFd {
        self.socket().as_raw_fd()
    }

    pub(super) fn peers_user(&self) -> Result<u32, Errno> {
        net::sockopt::socket_peercred(self.socket()).map(|it| it.uid.as_raw())
    }

    pub(super) fn greet(&self, file: Option<&OwnedFd>) -> Result<(), Errno> {
        match file {
            Some(file) => kernel::send_descriptors(self.fd(), GREETING, &[file.as_raw_fd()]),
            None => self.send(GREETING),
        }
    }

    fn send(&self, bytes: &[u8]) -> Result<(), Errno> {
        let flags = SendFlags::from_bits_retain((MSG_DONTWAIT | MSG_NOSIGNAL) as u32);
        net::send(self.socket(), bytes, flags).map(drop)
    }

    /// Gives the count of bytes, and whether descriptors come with them.
    fn peek(&self, room: &mut [u8]) -> Result<(usize, bool), Errno> {
        let (room, flags) = (&mut [IoSliceMut::new(room)], RecvFlags::PEEK);
        let none = &mut RecvAncillaryBuffer::default();
        let peeked = net::recvmsg(self.socket(), room, none, flags | RecvFlags::DONTWAIT)?;
        Ok((peeked.bytes, peeked.flags.contains(ReturnFlags::CTRUNC)))
    }

    fn take(&self, room: &mut [u8]) {
        let _ = net::recv(self.socket(), room, RecvFlags::DONTWAIT);
    }

    pub(super) fn hear(&self, expects_offer: bool) -> Heard {
        let mut said = [0; GREETING.len()];
        let heard = match self.peek(&mut said) {
            Err(Errno::AGAIN) => return Heard::Nothing,
            Ok((_, has_any)) if said != *GREETING || has_any != expects_offer => None,
            Ok((_, true)) => self.peek_at_file().map(Heard::Offer),
            Ok((_, false)) => Some(Heard::Greeting),
            Err(_) => None,
        };
        (heard.inspect(|_| self.take(&mut said))).unwrap_or(Heard::Nonsense)
    }

    /// A copy of the next message's descriptor, if that is its only one and a sealed file.
    fn peek_at_file(&self) -> Option<OwnedFd> {
        // It has room for two.
        let mut control = [0; 24];
        let (room, flags) = (&mut [0; GREETING.len()], MSG_PEEK | MSG_CMSG_CLOEXEC);
        let room = &mut [IoSliceMut::new(room)];
        let (.., used) = kernel::receive_datagram(self.fd(), room, &mut control, flags).ok()?;
        let numbers = ancillary::passed(&control[..used]);
        // SAFETY: the kernel has just opened each for us.
        let mut files: Vec<_> = numbers
            .map(|it| unsafe { OwnedFd::from_raw_fd(it) })
            .collect();
        let file = match &files[..] {
            [file] if Mapping::is_sealed(file.as_fd()) => files.pop(),
            _ => None,
        };
        files.into_iter().for_each(discard);
        file
    }

    /// For the end of the meeting.
    pub(super) fn refuse_descriptors(&mut self) {
        let is_set = kernel::set_int_option(self.fd(), libc::SOL_SOCKET, SO_PASSRIGHTS, 0).is_ok();
        self.refuses_descriptors = is_set && self.drain() == Left::Nothing;
    }

    pub(super) fn wake(&self) {
        let _ = self.send(&[0]);
    }

    /// Tells the peer's service thread that we have left.
    pub(super) fn hang_up(&self) {
        let _ = net::shutdown(self.socket(), Shutdown::Write);
    }

    /// Takes the wake-ups, or enough of them.
    pub(super) fn drain(&self) -> Left {
        // More one-byte messages than a socket's buffer holds by default.
        let mut room = [0; 512];
        if self.refuses_descriptors {
            return (self.take(&mut room), Left::Nothing).1;
        }
        match self.peek(&mut room) {
            Ok((_, true)) => Left::Descriptors,
            Ok((length, _)) if length == room.len() => (self.take(&mut room), Left::More).1,
            Ok((length @ 1.., _)) => (self.take(&mut room[..length]), Left::Nothing).1,
            _ => Left::Nothing,
        }
    }
}

impl Drop for Channel {
    fn drop(&mut self) {
        // Nothing more can come after this, and the peer hears of it although a child has a copy.
        let _ = net::shutdown(self.socket(), Shutdown::Both);
        if self.refuses_descriptors {
            return;
        }
        // An offer that we have not taken is harmless.
        self.hear(true);
        if self.drain() != Left::Nothing
            && let Some(socket) = self.socket.take().and_then(PrivateFd::into_ordinary)
        {
            discard(socket);
        }
    }
}
