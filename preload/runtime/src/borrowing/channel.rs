//! The borrower's end of a channel, which its own children inherit too. The owner sees the channel
//! hang up when the last of them has gone.
//!
//! An answer could reach the wrong one of them, so there is none. A request is longer than the
//! channel's buffer allows, and the owner takes it from the queue only once it has been served.
//!
//! An owner with no accelerated socket may have no thread to serve it. Its channel is [`Terms::SetsOnly`].

use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, POLLHUP, POLLNVAL, POLLOUT, SO_SNDBUF, SOL_SOCKET};
use rustix::io::{Errno, FdFlags, fcntl_dupfd_cloexec, fcntl_setfd};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use sidewire_sys::{PrivateFd, kernel};

/// A file that is asked for: its number, and its inode if it is a socket or else 0.
pub(crate) type Wanted = [u64; 2];
/// Unused entries are zeros.
pub(super) type Request = [Wanted; 128];

/// What the owner has told the borrower. A new program finds it in the channel's name.
#[derive(Clone, Copy)]
pub(crate) enum Terms {
    /// Ask for any file, and wait. The owner had none above this number.
    All(RawFd),
    /// Every inherited socket is the kernel's already. Name an epoll set that is used, and do not wait:
    /// the events of a member that has been accelerated since then merely come later.
    SetsOnly(RawFd),
}

const NAME: &str = "sidewire/borrower/";
const SETS_ONLY: &str = "sets/";

/// A new program looks for channels at the last four numbers before each of these powers of two.
const LANDMARKS: [u32; 12] = [10, 11, 12, 13, 14, 15, 16, 17, 18, 19, 20, 9];
const PLACES: usize = 4;

fn first_place(landmark: u32) -> RawFd {
    (1 << landmark) - PLACES as RawFd
}

pub(crate) fn is_place(fd: RawFd) -> bool {
    (LANDMARKS.into_iter()).any(|it| (first_place(it)..1 << it).contains(&fd))
}

/// The owner's end and the borrower's.
pub(super) fn pair(terms: Terms) -> Result<(OwnedFd, OwnedFd), Errno> {
    let (kind, flags) = (SocketType::SEQPACKET, SocketFlags::CLOEXEC);
    let (owners, borrowers) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
    if let Terms::All(_) = terms {
        kernel::set_int_option(borrowers.as_raw_fd(), SOL_SOCKET, SO_SNDBUF, 1)?;
    }
    Ok((owners, borrowers))
}

/// A copy that the next program inherits and finds.
pub(super) fn expose(end: BorrowedFd<'_>, terms: Terms) -> Option<OwnedFd> {
    let inode = kernel::socket_inode(end.as_raw_fd())?;
    let name = match terms {
        Terms::All(highest) => format!("{NAME}{inode}/{highest}"),
        Terms::SetsOnly(highest) => format!("{NAME}{inode}/{SETS_ONLY}{highest}"),
    };
    match net::bind(
        end,
        &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?,
    ) {
        // It has its name already.
        Ok(()) | Err(Errno::INVAL) => {}
        Err(Errno::ADDRINUSE) if terms_in_name(end).is_some() => {}
        Err(_) => return None,
    }
    let mut copies = LANDMARKS.into_iter().map(first_place);
    let copy = copies.find_map(|place| {
        let copy = fcntl_dupfd_cloexec(end, place).ok()?;
        is_place(copy.as_raw_fd()).then_some(copy)
    })?;
    fcntl_setfd(&copy, FdFlags::empty()).ok().map(|()| copy)
}

fn terms_in_name(end: BorrowedFd<'_>) -> Option<Terms> {
    let name = SocketAddrUnix::try_from(net::getsockname(end).ok()?).ok()?;
    let name = str::from_utf8(name.abstract_name()?).ok()?;
    let (_, terms) = name.strip_prefix(NAME)?.split_once('/')?;
    match terms.strip_prefix(SETS_ONLY) {
        Some(highest) => highest.parse().ok().map(Terms::SetsOnly),
        None => terms.parse().ok().map(Terms::All),
    }
}

/// The number of each, and what its name says.
fn find_inherited() -> Vec<(RawFd, Terms)> {
    let numbers =
        |landmark| std::array::from_fn::<_, PLACES, _>(|n| first_place(landmark) + n as RawFd);
    let mut places = LANDMARKS.map(|it| numbers(it).map(|fd| kernel::poll_entry(fd, 0)));
    let places = places.as_flattened_mut();
    if kernel::poll(places, Some(Duration::ZERO)).is_err() {
        return Vec::new();
    }
    let open = places.iter().filter(|it| it.revents != POLLNVAL);
    // SAFETY: it is open.
    let named = |fd| Some((fd, terms_in_name(unsafe { BorrowedFd::borrow_raw(fd) })?));
    open.filter_map(|it| named(it.fd)).collect()
}

pub(crate) struct Channel {
    end: PrivateFd,
    terms: Terms,
}

impl Channel {
    pub(super) fn new(end: OwnedFd, terms: Terms) -> Result<Self, Errno> {
        PrivateFd::new(end).map(|end| Self { end, terms })
    }

    /// Those that this program has been started with.
    pub(crate) fn inherited() -> Vec<Self> {
        // SAFETY: it is open, and with such a name it is nobody's but ours.
        let take = |(fd, terms)| Self::new(unsafe { OwnedFd::from_raw_fd(fd) }, terms).ok();
        find_inherited().into_iter().filter_map(take).collect()
    }

    pub(crate) fn is_any_inherited() -> bool {
        !find_inherited().is_empty()
    }

    pub(crate) fn fd(&self) -> RawFd {
        self.end.as_raw_fd()
    }

    /// The owner had no file with a higher number.
    pub(crate) fn highest(&self) -> RawFd {
        let (Terms::All(highest) | Terms::SetsOnly(highest)) = self.terms;
        highest
    }

    pub(crate) fn expose(&self) -> Option<OwnedFd> {
        expose(self.end.as_fd(), self.terms)
    }

    /// Returns once the kernel has these files, and says whether their owner is still there.
    pub(crate) fn ask(&self, wanted: &[Wanted]) -> bool {
        if let Terms::SetsOnly(_) = self.terms {
            for set in wanted.iter().filter(|&&[_, inode]| inode == 0) {
                let (request, flags) = (set.map(u64::to_ne_bytes), MSG_NOSIGNAL | MSG_DONTWAIT);
                let _ = kernel::send(
                    self.fd(),
                    &[IoSlice::new(request.as_flattened())],
                    &[],
                    &[],
                    flags,
                );
            }
            return true;
        }
        wanted
            .chunks(size_of::<Request>() / size_of::<Wanted>())
            .all(|some| {
                let mut request = [0; size_of::<Request>()];
                let bytes = some.as_flattened().iter().flat_map(|it| it.to_ne_bytes());
                (request.iter_mut().zip(bytes)).for_each(|(place, byte)| *place = byte);
                self.send(&request) && self.await_service()
            })
    }

    fn send(&self, request: &[u8]) -> bool {
        let data = [IoSlice::new(request)];
        retrying(|| kernel::send(self.fd(), &data, &[], &[], MSG_NOSIGNAL))
    }

    /// Says whether the owner is still there.
    fn await_service(&self) -> bool {
        let mut served = [kernel::poll_entry(self.fd(), POLLOUT)];
        if retrying(|| kernel::poll(&mut served, None)) {
            return served[0].revents & POLLHUP == 0;
        }
        // A sandbox with `RLIMIT_NOFILE` at 0 can poll no descriptor.
        while kernel::queue_length(self.fd(), libc::TIOCOUTQ) > 0 {
            let _ = kernel::poll(&mut [], Some(Duration::from_micros(200)));
        }
        self.send(&[])
    }
}

fn retrying(mut call: impl FnMut() -> Result<usize, Errno>) -> bool {
    loop {
        match call() {
            Err(Errno::INTR) => {}
            result => return result.is_ok(),
        }
    }
}
