//! Taking connections off their rings, so that their kernel sockets can be used without us.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use sidewire_control::log;
use sidewire_engine::{SocketKey, clock};
use sidewire_guardian::relay::{self, Backlog};
use sidewire_sys::{PrivateFd, ancillary, kernel, syscall};

use super::ANSWER_TIME;
use crate::identity;
use crate::local::{Remains, Ring};
use crate::process::Process;
use crate::table::{self, Key};

const FIRST_PAUSE: Duration = Duration::from_micros(20);
const LONGEST_PAUSE: Duration = Duration::from_millis(2);

/// The child of a `vfork` has descriptors of its own, and gets its copies of relayed sockets here.
#[derive(Default)]
pub(super) struct Mailbox(Option<[PrivateFd; 2]>);

impl Mailbox {
    pub(super) fn open(&mut self) {
        let open = || {
            let (kind, flags) = (SocketType::DGRAM, SocketFlags::CLOEXEC);
            let (one, other) = net::socketpair(AddressFamily::UNIX, kind, flags, None)?;
            Ok::<_, Errno>([PrivateFd::new(one)?, PrivateFd::new(other)?])
        };
        self.0 = self.0.take().or_else(|| open().ok());
    }

    fn post(&self, inode: u64, new: RawFd) {
        if let Some([inlet, _]) = &self.0 {
            let _ = kernel::send_descriptors(inlet.as_raw_fd(), &inode.to_ne_bytes(), &[new]);
        }
    }

    /// The inode of an old socket, and the one that replaces it.
    fn take(&self) -> Option<(u64, OwnedFd)> {
        let (mut inode, mut control) = ([0; 8], [0; 24]);
        let (room, outlet) = (
            &mut [std::io::IoSliceMut::new(&mut inode)],
            &self.0.as_ref()?[1],
        );
        let flags = libc::MSG_CMSG_CLOEXEC;
        let (.., used) =
            kernel::receive_datagram(outlet.as_raw_fd(), room, &mut control, flags).ok()?;
        let new = ancillary::passed(&control[..used]).next()?;
        // SAFETY: the kernel has just opened it for us.
        Some((u64::from_ne_bytes(inode), unsafe {
            OwnedFd::from_raw_fd(new)
        }))
    }
}

fn replace(descriptors: &[RawFd], new: &OwnedFd) {
    for &fd in descriptors {
        let flags = if kernel::survives_exec(fd) {
            0
        } else {
            libc::O_CLOEXEC
        };
        // SAFETY: the call takes no pointer, and the number is the program's.
        let _ = unsafe { syscall!(SYS_dup3, new.as_raw_fd(), fd, flags) };
    }
}

fn start_relay(ring: &mut Ring, fd: RawFd) -> Result<OwnedFd, Errno> {
    let remains: Remains = ring.take_remains(fd).map_err(|_| Errno::PROTO)?;
    let backlog = Backlog {
        unread: &remains.unread,
        duplicates: remains.duplicates,
        unsent: &remains.unsent,
        after: remains.after,
        is_reset: remains.is_reset,
    };
    relay::start(fd, backlog)
}

impl Process {
    /// Afterwards those of `keys` that were on rings are local, and their kernel sockets have all.
    /// The child of a `vfork` may have closed the descriptors for that, and leaves it to its parent.
    pub(crate) fn leave_rings(&mut self, keys: &[SocketKey], cause: &'static str) {
        if !self.has_rings() || !identity::is_owner() {
            return;
        }
        let mut keys = keys.to_vec();
        keys.retain(|&key| {
            let ring = self.home.sockets.get_mut(key).and_then(|it| it.ring());
            ring.map(|(ring, fd)| (ring.look(fd), ring.leave(fd, cause)))
                .is_some()
        });
        let (deadline, mut pause) = (clock::now() + ANSWER_TIME, FIRST_PAUSE);
        let mut waiting = keys.clone();
        loop {
            waiting.retain(|&key| {
                let ring = self.home.sockets[key].ring();
                ring.is_some_and(|(ring, fd)| (ring.advance(fd), ring.may_finish(fd)).1)
            });
            if waiting.is_empty() || clock::now() >= deadline {
                break;
            }
            let _ = kernel::poll(&mut [], Some(pause));
            pause = (2 * pause).min(LONGEST_PAUSE);
            // The peer may be this process, or be waiting for it likewise.
            for key in self.answer_rings() {
                self.refer_to_service(key);
            }
        }
        keys.into_iter().for_each(|key| self.end_ring(key));
    }

    /// For one that has left. If it is not over, the program gets a socket that a relay feeds.
    fn end_ring(&mut self, key: SocketKey) {
        let socket = &mut self.home.sockets[key];
        let (Some(number), Some((ring, fd))) = (socket.ring_number(), socket.ring()) else {
            return;
        };
        ring.advance(fd);
        let (inode, mut new) = (kernel::socket_inode(fd), None);
        match (!ring.is_over()).then(|| start_relay(ring, fd)) {
            Some(Ok(socket)) => new = Some(socket),
            Some(Err(errno)) => {
                ring.abort(fd);
                log::say(format_args!(
                    "reset descriptor {fd}, whose peer has not answered, since no relay could start ({errno}); \
                     use --same-host off"
                ));
            }
            None => {}
        }
        if let (Some(new), Some(inode)) = (&new, inode) {
            socket.note_relayed();
            self.locals.relays += 1;
            if self.sharing.wanted_by_child().contains(&inode) {
                self.locals.mailbox.post(inode, new.as_raw_fd());
            }
        }
        if let Some(alarms) = &self.locals.alarms {
            let _ = kernel::epoll_control(alarms.as_raw_fd(), libc::EPOLL_CTL_DEL, fd, 0, 0);
        }
        self.home.rings().remove(number, fd);
        self.locals.exits += 1;
        if let Some(new) = new {
            replace(self.sockets[key].file().descriptors(), &new);
        }
        self.manage(key).end_ring();
        self.plan_meeting(key);
    }

    /// For a ring whose carriers may have changed.
    pub(in crate::process) fn follow_ring(&mut self, key: SocketKey) {
        let is_open = self.sockets[key].fd() >= 0;
        let Some((ring, _)) = self.sockets[key].ring() else {
            return;
        };
        ring.take_change();
        if !identity::is_owner() {
            return self.refer_to_service(key);
        } else if ring.is_over() && is_open {
            return self.end_ring(key);
        }
        let edges = match ring.cause() {
            Some(_) => crate::events::ALL,
            None => crate::events::READABLE,
        };
        self.announce_ring(key, edges);
    }

    /// For a ring that the program has done with. As on Linux, unread bytes make that a reset.
    pub(in crate::process) fn close_rings(&mut self, keys: &[SocketKey]) {
        for &key in keys {
            if let Some((ring, fd)) = self.home.sockets[key].ring() {
                ring.close(fd);
                if self.locals.lingering.relieve(ring, fd) {
                    // The kernel would keep its entries for as long as our duplicate is open.
                    self.as_member(Key::Socket(key), |sets, it| sets.drop_memberships(it));
                }
            }
        }
        self.leave_rings(keys, "it is closing");
    }

    /// For a descriptor that is about to close.
    pub(in crate::process) fn before_closing_local(&mut self, key: SocketKey, fd: RawFd) {
        let socket = &mut self.sockets[key];
        if socket.file().descriptors().len() > 1 {
            // Its call would go on in the kernel, uncounted.
            if socket.has_call_in_kernel_on(fd) {
                socket.note_uncounted_call();
                self.leave_rings(&[key], "a duplicate was closed under a call");
            }
        } else if socket.is_local() {
            socket.abandon_meeting();
        } else if socket.is_on_ring() && !(socket.file().is_pinned() && socket.keep_ring_open()) {
            self.close_rings(&[key]);
        }
    }

    /// For a socket that is leaving the table. Its ring has outlasted the last `close` for some call, or
    /// that `close` went unseen.
    pub(in crate::process) fn end_closed_ring(&mut self, key: SocketKey) {
        match (self.sockets[key].ring_number(), self.sockets[key].ring()) {
            (Some(number), Some((_, ..0))) => self.home.rings().remove(number, -1),
            (Some(_), _) => self.close_rings(&[key]),
            _ => {}
        }
    }

    /// Whether [`Process::close_all_rings`] has anything to do.
    pub(crate) fn has_had_rings(&self) -> bool {
        self.locals.entries > 0
    }

    pub(crate) fn close_all_rings(&mut self) {
        let keys = self.home.rings().keys();
        self.close_rings(&keys);
        self.finish_lingering();
    }

    pub(in crate::process) fn finish_lingering(&mut self) {
        self.locals.lingering.finish();
    }

    pub(in crate::process) fn abandon_meetings(&mut self) {
        let meeting = std::mem::take(&mut self.locals.meeting);
        meeting
            .into_iter()
            .for_each(|key| self.abandon_meeting(key));
    }

    /// For those that have such a descriptor.
    pub(crate) fn leave_rings_where(
        &mut self,
        is_wanted: impl Fn(RawFd) -> bool,
        cause: &'static str,
    ) {
        let mut keys = self.home.rings().keys();
        keys.retain(|&key| {
            self.sockets[key]
                .file()
                .descriptors()
                .iter()
                .any(|&fd| is_wanted(fd))
        });
        self.leave_rings(&keys, cause);
    }

    /// The descriptors of the sockets on rings.
    pub(crate) fn ring_descriptors(&mut self) -> Vec<RawFd> {
        let keys = self.home.rings().keys().into_iter();
        (keys.flat_map(|key| self.sockets[key].file().descriptors().to_vec())).collect()
    }

    /// In the child of a `vfork`, after the service thread has answered it.
    pub(crate) fn fetch_relayed_sockets(&mut self) {
        while let Some((inode, new)) = self.locals.mailbox.take() {
            let mut all =
                kernel::open_descriptors().unwrap_or_else(|| (0..=table::highest()).collect());
            all.retain(|&fd| kernel::socket_inode(fd) == Some(inode));
            replace(&all, &new);
        }
    }

    /// For a duplicate of a ring's socket that is not going to be followed.
    pub(crate) fn leave_ring_with(&mut self, key: SocketKey, duplicate: RawFd) {
        if self.sockets[key].is_on_ring() {
            self.attach(duplicate, Key::Socket(key));
            self.leave_rings(&[key], "it became a standard stream");
            self.detach(duplicate);
        }
    }
}
