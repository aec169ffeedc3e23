//! Learning from the kernel what the program's inline calls did before they were redirected.

use std::collections::HashMap;
use std::os::fd::RawFd;

use sidewire_control::{Reason, Unavailable};
use sidewire_drivers::Protocol;
use sidewire_repair::Info;
use sidewire_sites::Redirected;
use sidewire_stack::TcpState;
use sidewire_sys::{kernel, private};

use super::waiters;
use crate::hand_over::marks;
use crate::runtime::Runtime;
use crate::socket::{Origin, Request, Role, Socket, unreadable};
use crate::table::{self, Key, SocketKey};

impl Runtime {
    pub(super) fn catch_up(&mut self, redirected: &Redirected) -> Result<(), Unavailable> {
        let mut open = kernel::open_descriptors().ok_or(Unavailable::NoProc)?;
        open.retain(|&fd| !private::contains(fd));
        let of_kind = |kind| -> Vec<RawFd> {
            let others = open.iter().filter(|&&fd| !table::is_socket(fd));
            others
                .copied()
                .filter(|&fd| kernel::is_anonymous(fd, kind))
                .collect()
        };
        self.forget_closed();
        let (sets, rings) = (of_kind("[eventpoll]"), of_kind("[io_uring]"));
        let rings_hold_sockets = self.add_unseen_rings(&rings, !sets.is_empty())?;
        self.find_duplicates(&open);
        self.mark_shared_unseen(&redirected.notable_calls, &open);
        let mut new_sets = sets.clone();
        new_sets.retain(|&fd| !table::is_tracked(fd) && table::has_room_for(fd));
        for &fd in &new_sets {
            self.add_set(fd);
        }
        for fd in sets {
            self.forget_members(fd);
            self.import_members(fd);
        }
        for key in self.open_sockets() {
            if self.sockets[key].origin == Origin::Received {
                continue;
            }
            if rings_hold_sockets {
                marks::mark_kernel_only(self.sockets[key].file.fd());
            }
            if rings_hold_sockets || self.check_unchanged(key).is_err() {
                self.sockets[key].origin = Origin::Unknown;
                self.share_unknown(key);
            }
        }
        waiters::interrupt(&redirected.sites, &new_sets);
        Ok(())
    }

    /// Brings what we know of the socket up to date, and fails if it is no longer a fresh one.
    pub(super) fn check_unchanged(&mut self, key: SocketKey) -> Result<(), Reason> {
        let socket = &mut self.sockets[key];
        let fd = socket.file.fd();
        socket.known_since = None;
        if marks::is_marked(fd) {
            return Err(Reason::OutOfSight);
        } else if socket.protocol == Protocol::Tcp {
            unreadable::check(fd, socket.family)?;
        }
        let is_fresh = matches!(socket.role, Role::Fresh) && !socket.accepted;
        if is_fresh && socket.protocol == Protocol::Tcp {
            let info = Info::get(fd);
            if !info.is(TcpState::Closed) && !info.is(TcpState::Listen) {
                return Err(Reason::Feature("a connect without the C library"));
            }
        }
        self.read_options(key)?;
        let socket = &self.sockets[key];
        let request = socket.options.timestamps;
        // A fresh UDP socket may have sent, but only numbering or an unread notice depends on that.
        let has_notice = kernel::readiness(fd, 0) & libc::POLLERR != 0;
        match is_fresh && !has_notice && !request.contains(Request::ID) {
            true => Ok(()),
            false => request.check_portable(),
        }
    }

    fn forget_closed(&mut self) {
        for fd in self.descriptors() {
            let is_same = match table::get(fd) {
                Some(Key::Socket(key)) => Socket::of_kernel(fd).is_some_and(|found| {
                    let known = &self.sockets[key];
                    (found.family, found.protocol) == (known.family, known.protocol)
                }),
                Some(Key::Set(_)) => kernel::is_anonymous(fd, "[eventpoll]"),
                None => true,
            };
            if !is_same {
                self.detach(fd);
            }
        }
    }

    pub(super) fn find_duplicates(&mut self, open: &[RawFd]) {
        let inode_and_key = |&fd: &RawFd| Some((kernel::socket_inode(fd)?, table::get(fd)?));
        let known: HashMap<u64, Key> = open.iter().filter_map(inode_and_key).collect();
        for &fd in open.iter().filter(|&&fd| !table::is_tracked(fd)) {
            match kernel::socket_inode(fd).and_then(|inode| known.get(&inode)) {
                Some(&key) if fd > libc::STDERR_FILENO && table::has_room_for(fd) => {
                    self.attach(fd, key)
                }
                Some(_) => marks::mark_kernel_only(fd),
                None => {}
            }
        }
    }
}
