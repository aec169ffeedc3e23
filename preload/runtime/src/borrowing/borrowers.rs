//! What an owner knows of the processes that may hold its sockets: one channel for each child, which
//! stands for that child's descendants too.

use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd, RawFd};

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, EPOLLIN, epoll_event, pollfd};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use rustix::process::{Resource, getrlimit};
use sidewire_engine::SocketKey;
use sidewire_sys::{PrivateFd, ancillary, kernel};
use slab::Slab;

use super::channel::{self, Channel, Request, Terms, Wanted};
use super::ledger::Ledger;
use crate::identity;

/// Channels take at most this share of the process's descriptors.
const SHARE: u64 = 8;
const MAILBOX: u64 = u64::MAX;

/// What a child was given.
#[derive(Clone, Copy)]
pub(crate) struct Birth {
    /// It may hold the sockets that were made up to this count of [`identity::births`].
    births: u64,
    /// It is a new program, and holds none that is closed on `exec`.
    is_program: bool,
    /// The connection that had been accepted last.
    newest: Option<SocketKey>,
}

struct Borrower {
    end: PrivateFd,
    birth: Birth,
    has_ledger: bool,
}

#[derive(Default)]
pub(crate) struct Borrowers {
    /// Opened with the first device, or for the first child that inherits a set.
    posts: Option<Posts>,
    all: Slab<Borrower>,
    /// The births of the channels in the mailbox, in order.
    posted: Vec<Birth>,
    ledger: Option<Ledger>,
    newest: Option<SocketKey>,
}

struct Posts {
    /// An epoll set of all that may have something for us.
    events: PrivateFd,
    /// The child of a `vfork` has descriptors of its own. It sends us our end of its channel through
    /// the second of these.
    mailbox: [PrivateFd; 2],
}

impl Posts {
    fn open() -> Result<Self, Errno> {
        let (kind, flags) = (SocketType::DGRAM, SocketFlags::CLOEXEC);
        let (ours, theirs) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
        let posts = Self {
            mailbox: [PrivateFd::new(ours)?, PrivateFd::new(theirs)?],
            events: kernel::own_epoll_set()?,
        };
        (posts.watch(EPOLL_CTL_ADD, &posts.mailbox[0], MAILBOX)).map(|()| posts)
    }

    fn watch(&self, operation: i32, end: &PrivateFd, number: u64) -> Result<(), Errno> {
        let (set, fd) = (self.events.as_raw_fd(), end.as_raw_fd());
        kernel::epoll_control(set, operation, fd, EPOLLIN as u32, number)
    }
}

impl Borrowers {
    pub(crate) fn open(&mut self) {
        self.posts = self.posts.take().or_else(|| Posts::open().ok());
    }

    /// For the service thread to sleep on.
    pub(crate) fn entry(&self) -> Option<pollfd> {
        let events = self.posts.as_ref()?.events.as_raw_fd();
        Some(kernel::poll_entry(events, libc::POLLIN))
    }

    pub(crate) fn note_accepted(&mut self, key: SocketKey) {
        self.newest = Some(key);
    }

    fn next_birth(&mut self, is_program: bool) -> Option<Birth> {
        let most = getrlimit(Resource::Nofile).current.unwrap_or(u64::MAX) / SHARE;
        (self.posts.is_some() && (self.all.len() as u64) < most).then(|| Birth {
            births: identity::births(),
            is_program,
            newest: self.newest.take(),
        })
    }

    /// A channel for a child that is about to be made. `None` if there can be no more.
    pub(crate) fn add(&mut self, is_program: bool, terms: Terms) -> Option<Channel> {
        if let Terms::SetsOnly(_) = terms {
            // There may be no service thread to do either.
            self.open();
            self.look();
        }
        let birth = self.next_birth(is_program)?;
        let (ours, theirs) = channel::pair(terms).ok()?;
        let channel = Channel::new(theirs, terms).ok()?;
        self.insert(ours, birth).ok().map(|()| channel)
    }

    fn insert(&mut self, end: OwnedFd, birth: Birth) -> Result<(), Errno> {
        let (end, posts) = (
            PrivateFd::new(end)?,
            self.posts.as_ref().ok_or(Errno::BADF)?,
        );
        posts.watch(EPOLL_CTL_ADD, &end, self.all.vacant_key() as u64)?;
        let number = self.all.insert(Borrower {
            end,
            birth,
            has_ledger: false,
        });
        self.show_ledger(number);
        Ok(())
    }

    /// In the child of a `vfork`, before its `exec`. Gives its end, ready for the new program.
    pub(crate) fn add_from_vfork_child(&mut self, terms: Terms) -> Option<OwnedFd> {
        // Its descriptors' flags may differ from ours.
        let birth = self.next_birth(false)?;
        let (ours, theirs) = channel::pair(terms).ok()?;
        let exposed = channel::expose(theirs.as_fd(), terms)?;
        send_descriptor(&self.posts.as_ref()?.mailbox[1], &ours).ok()?;
        self.posted.push(birth);
        Some(exposed)
    }

    /// With no free number for a channel, the kernel would drop it. It then stays where it is.
    fn empty_mailbox(&mut self) {
        while let (Some(posts), Some(&birth)) = (&self.posts, self.posted.first())
            && let Some(end) = peek_descriptor(posts.mailbox[0].as_raw_fd())
            && self.insert(end, birth).is_ok()
        {
            self.posted.remove(0);
            let mailbox = self.posts.iter().map(|it| it.mailbox[0].as_raw_fd());
            mailbox.for_each(|it| _ = kernel::receive_envelope(it, &mut [], 0));
        }
    }

    /// Forgets the borrowers that have gone, and gives those that have a request.
    pub(crate) fn look(&mut self) -> Vec<usize> {
        self.empty_mailbox();
        let Some(posts) = self.posts.as_ref().filter(|_| !self.all.is_empty()) else {
            return Vec::new();
        };
        let mut events = vec![epoll_event { events: 0, u64: 0 }; self.all.len() + 1];
        let count = kernel::epoll_events(posts.events.as_raw_fd(), &mut events);
        let mut asking = Vec::new();
        for event in events[..count].iter().filter(|it| it.u64 != MAILBOX) {
            let number = event.u64 as usize;
            // One that does not wait may have let go of the channel, and still use the set.
            if event.events & libc::EPOLLHUP as u32 == 0 || self.has_request(number) {
                asking.push(number);
            } else if let Some(gone) = self.all.try_remove(number) {
                // A child that has only just been made may have a copy, which would keep the entry.
                let _ = posts.watch(EPOLL_CTL_DEL, &gone.end, 0);
            }
        }
        self.ledger.take_if(|_| self.all.is_empty());
        asking
    }

    fn has_request(&self, number: usize) -> bool {
        let queued = |it: &Borrower| kernel::queue_length(it.end.as_raw_fd(), libc::FIONREAD);
        self.all.get(number).is_some_and(|it| queued(it) > 0)
    }

    /// It stays in the queue, and its borrower waiting, until [`Borrowers::finish_request`].
    pub(crate) fn request_of(&self, number: usize) -> Vec<Wanted> {
        let mut bytes = [0; size_of::<Request>()];
        if let Some(borrower) = self.all.get(number) {
            let flags = RecvFlags::PEEK | RecvFlags::DONTWAIT;
            let _ = net::recv(&borrower.end, &mut bytes, flags);
        }
        let words: Vec<u64> =
            (bytes.as_chunks().0.iter().copied().map(u64::from_ne_bytes)).collect();
        let wanted = words.as_chunks().0.iter().copied();
        wanted.take_while(|&[fd, _]| fd != 0).collect()
    }

    pub(crate) fn finish_request(&self, number: usize) {
        if let Some(borrower) = self.all.get(number) {
            let _ = net::recv(&borrower.end, &mut [0; 0], RecvFlags::DONTWAIT);
        }
    }

    fn births(&self) -> impl Iterator<Item = &Birth> {
        self.all.iter().map(|it| &it.1.birth).chain(&self.posted)
    }

    pub(crate) fn is_empty(&self) -> bool {
        self.all.is_empty() && self.posted.is_empty()
    }

    /// As of the last [`Borrowers::look`]: whether one may hold `fd`, whose file was made at this count
    /// of births.
    pub(crate) fn may_hold(&self, fd: RawFd, made: u64) -> bool {
        let mut younger = self.births().filter(|it| made <= it.births).peekable();
        younger.peek().is_some() && (younger.any(|it| !it.is_program) || kernel::survives_exec(fd))
    }

    /// The same for the new programs alone, whose copies we know only by the descriptor's flag.
    pub(crate) fn may_hold_as_program(&self, fd: RawFd, made: u64) -> bool {
        self.births().any(|it| it.is_program && made <= it.births) && kernel::survives_exec(fd)
    }

    /// Whether a child was made just after this connection had been accepted.
    pub(crate) fn was_made_for(&self, key: SocketKey) -> bool {
        self.births().any(|it| it.newest == Some(key))
    }

    /// Every borrower, present or to come, can read it.
    pub(crate) fn ledger(&mut self) -> Option<&mut Ledger> {
        self.ledger = self.ledger.take().or_else(Ledger::new);
        let numbers: Vec<usize> = self.all.iter().map(|it| it.0).collect();
        numbers.into_iter().for_each(|it| self.show_ledger(it));
        self.ledger.as_mut()
    }

    pub(crate) fn has_published(&self, fd: RawFd) -> bool {
        (self.ledger.as_ref().zip(kernel::socket_inode(fd)))
            .is_some_and(|(it, inode)| it.has(inode))
    }

    /// It is the one message that a borrower gets, and outlasts us in its queue.
    fn show_ledger(&mut self, number: usize) {
        let borrower = &mut self.all[number];
        if let Some(ledger) = self.ledger.as_ref().filter(|_| !borrower.has_ledger) {
            borrower.has_ledger = send_descriptor(&borrower.end, ledger).is_ok();
        }
    }
}

fn send_descriptor(through: &PrivateFd, file: &impl AsRawFd) -> Result<(), Errno> {
    kernel::send_descriptors(through.as_raw_fd(), &[0], &[file.as_raw_fd()])
}

/// A copy of the descriptor in the first message of the queue.
pub(crate) fn peek_descriptor(queue: RawFd) -> Option<OwnedFd> {
    let (mut control, flags) = ([0; 24], libc::MSG_PEEK | libc::MSG_CMSG_CLOEXEC);
    // An owner that has gone with a request unread leaves an error, which comes first.
    let mut peek = || kernel::receive_envelope(queue, &mut control, flags);
    let (_, used) = peek().or_else(|_| peek()).ok()?;
    let fd = ancillary::passed(&control[..used]).next()?;
    // SAFETY: the kernel has just given it to us.
    Some(unsafe { OwnedFd::from_raw_fd(fd) })
}
