//! The owner's part in [borrowing](crate::borrowing): handing back what a child uses, and what the
//! process is about to let go of while a child may hold it.

use std::os::fd::{IntoRawFd, OwnedFd, RawFd};

use sidewire_control::{Reason, log};
use sidewire_engine::SocketKey;
use sidewire_sys::kernel;

use super::Process;
use crate::borrowing::channel::{Channel, Terms};
use crate::sharing::Impossible;
use crate::socket::{Origin, Socket, State};
use crate::table::{self, Key};

impl Process {
    /// Whether a child would have anything to ask for.
    pub(crate) fn has_accelerated_socket(&self) -> bool {
        self.others.away().next().is_some() || self.sockets.values().any(Socket::is_ours)
    }

    fn terms(&self) -> Terms {
        match self.has_accelerated_socket() {
            true => Terms::All(table::highest()),
            false => Terms::SetsOnly(table::highest()),
        }
    }

    /// Gives the child's channel. Unless we `can_serve` it, every socket is handed back now.
    pub(crate) fn before_fork(&mut self, can_serve: bool) -> Option<Channel> {
        // A connection that is only a note has not begun the record of holders.
        self.sharing.holders();
        self.abandon_meetings();
        self.leave_rings_where(|_| true, "the program forked");
        if let (true, terms @ Terms::All(_)) = (can_serve, self.terms())
            && let Some(channel) = self.borrowers.add(false, terms)
        {
            return Some(channel);
        }
        self.bring_all_home();
        self.share_with_child(&self.open_sockets());
        let terms = (!self.set_keys.is_empty()).then(|| Terms::SetsOnly(table::highest()));
        let channel = terms.and_then(|it| self.borrowers.add(false, it));
        if channel.is_none() {
            self.share_sets_soon(|_| true);
        }
        channel
    }

    /// Whether a new program could have anything to ask for.
    pub(crate) fn has_any_to_borrow(&mut self) -> bool {
        table::has_borrowed() || self.has_accelerated_socket() || self.has_inheritable_set()
    }

    /// For a program that is about to start and will load the library: copies of a channel to us, and
    /// of those to our own owners.
    pub(crate) fn channels_for_program(&mut self) -> Option<Vec<OwnedFd>> {
        let (mut all, terms) = (self.expose_channels()?, self.terms());
        if let Terms::SetsOnly(_) = terms {
            self.share_sockets_with_program(kernel::survives_exec);
        }
        let needs_channel = matches!(terms, Terms::All(_)) || self.has_inheritable_set();
        if needs_channel {
            all.push(self.borrowers.add(true, terms)?.expose()?);
        }
        self.return_leftovers_for_program(needs_channel);
        Some(all)
    }

    /// The same in the child of a `vfork`, which keeps them. Says whether it has all that it needs.
    pub(crate) fn give_channels_to_vfork_child(&mut self) -> bool {
        let (mut all, terms) = (self.expose_channels(), self.terms());
        if let Terms::SetsOnly(_) = terms {
            self.share_sockets_with_program(|_| true);
        }
        if matches!(terms, Terms::All(_)) || self.has_inheritable_set() {
            all = all.and_then(|mut all| {
                all.push(self.borrowers.add_from_vfork_child(terms)?);
                Some(all)
            });
        }
        let keep = |all: Vec<OwnedFd>| all.into_iter().for_each(|it| _ = it.into_raw_fd());
        all.map(keep).is_some()
    }

    /// For the service thread.
    pub(crate) fn serve_borrowers(&mut self) {
        for borrower in self.borrowers.look() {
            let is_same = |key, fd, inode| match key {
                Key::Socket(_) => kernel::socket_inode(fd) == Some(inode),
                Key::Set(_) => inode == 0,
            };
            let request = self.borrowers.request_of(borrower).into_iter();
            let wanted = request.filter_map(|[fd, inode]| {
                table::get(fd as RawFd).filter(|&key| is_same(key, fd as RawFd, inode))
            });
            self.give_to_child(wanted.collect());
            self.sharing.note_change();
            self.borrowers.finish_request(borrower);
        }
    }

    fn give_up_if_borrowed(&mut self, fd: RawFd) {
        if let Some(key) = table::get(fd).filter(|_| self.may_be_borrowed(fd)) {
            self.give_to_child(vec![key]);
        }
    }

    /// For a descriptor that is about to close. If a child holds the file, that is not its last close.
    pub(crate) fn before_closing(&mut self, fd: RawFd) {
        if let Some(key) = table::socket(fd).filter(|&it| self.sockets.contains_key(it)) {
            self.before_closing_local(key, fd);
        }
        self.give_up_if_borrowed(fd);
        if let Some(key) = table::socket(fd) {
            self.bring_home(key);
            self.manage(key).keep_shelter();
            if self.sockets[key].file().descriptors().len() == 1 {
                self.sockets[key].give_up_deadlines();
            }
        }
    }

    /// For a descriptor that is about to become close-on-exec, after which nothing would show that a
    /// program has inherited it.
    pub(crate) fn before_closing_on_exec(&mut self, fd: RawFd) {
        if let Some(key) = table::socket(fd).filter(|_| self.may_be_borrowed(fd))
            && self
                .borrowers
                .may_hold_as_program(fd, made_at(&self.sockets[key]))
        {
            self.share_with_child(&[key]);
        }
    }

    fn may_be_borrowed(&mut self, fd: RawFd) -> bool {
        if self.borrowers.is_empty() {
            return false;
        }
        let made = match table::get(fd) {
            Some(Key::Socket(key)) => (self.bring_home(key), made_at(&self.sockets[key])).1,
            Some(Key::Set(key)) => *self.sets.made(key),
            None => 0,
        };
        if !self.borrowers.may_hold(fd, made) {
            return false;
        }
        // That borrower may have gone.
        self.borrowers.look();
        self.borrowers.may_hold(fd, made)
    }

    /// For the exit, with every socket at home.
    pub(super) fn leave_to_borrowers(&mut self) {
        self.borrowers.look();
        let is_held = |socket: &Socket| {
            let mut descriptors = socket.file().descriptors().iter();
            descriptors.any(|&fd| self.borrowers.may_hold(fd, made_at(socket)))
        };
        let held = self.sockets.iter().filter(|it| is_held(it.1));
        self.share_with_child(&held.map(|it| it.0).collect::<Vec<_>>());
    }

    /// A set stands for its members, since the kernel's lacks those that are accelerated. They all go
    /// together, or each would first get a flow rule to outlast its listener with.
    pub(super) fn give_to_child(&mut self, files: Vec<Key>) {
        let (mut keys, mut sets) = (Vec::new(), Vec::new());
        for file in files {
            match file {
                Key::Socket(key) => keys.push(key),
                Key::Set(set) => sets.push(set),
            }
        }
        let members = self.share_sets(sets);
        keys.extend(&members);
        keys.sort_unstable();
        keys.dedup();
        keys.iter().for_each(|&key| self.bring_home(key));
        keys.retain(|&key| self.sockets.contains_key(key));
        let forked_for = keys.iter().filter(|&&key| self.borrowers.was_made_for(key));
        let ports: Vec<u16> =
            (forked_for.filter_map(|&key| self.port_of_unanswered(key))).collect();
        self.share_with_child(&keys);
        // Only one process at a time could be woken for them.
        for key in members {
            if self.sockets.contains_key(key) {
                self.manage(key).return_leftovers();
            }
        }
        ports
            .into_iter()
            .for_each(|port| self.leave_port_to_children(port));
    }

    fn port_of_unanswered(&self, key: SocketKey) -> Option<u16> {
        let socket = &self.sockets[key];
        let id = socket.connection().filter(|_| socket.is_accepted())?;
        // A server that has answered it has not forked for it.
        let (stack, now) = (&self.engine.stack, self.engine.now);
        let is_unanswered =
            stack.unacknowledged(id) == 0 && stack.info(now, id).bytes_acknowledged <= 1;
        is_unanswered.then(|| stack.endpoints(id).0.port())
    }

    /// For a server that forks for each connection. Moving every one out and back would only delay
    /// it, and so would the search for its listener's holders after each `fork`.
    fn leave_port_to_children(&mut self, port: u16) {
        self.sharing.note_forking_port(port);
        for key in self.shared_sockets() {
            let fd = self.sockets[key].fd();
            if kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_ACCEPTCONN) != 0
                && kernel::local_address(fd).is_ok_and(|it| it.port() == port)
            {
                self.leave_to_kernel(key, Reason::Forking);
            }
        }
    }

    /// Hands back those that are not the kernel's yet.
    pub(super) fn share_with_child(&mut self, keys: &[SocketKey]) {
        self.leave_rings(keys, "another process got it");
        let mut keys = keys.to_vec();
        keys.retain(|&key| {
            !matches!(
                self.sockets[key].state(),
                State::Shared | State::Local(_) | State::Ring(_) | State::Kernel
            )
        });
        if !keys.is_empty()
            && let Err(errno) = self.hand_back(&keys)
        {
            log::say(format_args!(
                "another process cannot use the accelerated connections that it inherits: {}",
                Impossible(errno)
            ));
        }
    }

    /// Gives the kernel those that a new program will inherit, unless it `borrows` and they are in
    /// the ledger.
    pub(super) fn return_leftovers_for_program(&mut self, borrows: bool) {
        for key in self.with_hidden_leftovers(borrows) {
            if self.sockets[key].file().survives_exec() {
                self.manage(key).return_leftovers();
            }
        }
    }

    /// The sockets whose leftovers a new program would not find.
    fn with_hidden_leftovers(&mut self, borrows: bool) -> Vec<SocketKey> {
        let mut keys = self.shared_sockets();
        keys.retain(|&key| {
            let socket = &self.sockets[key];
            socket.has_leftover_datagrams()
                && !(borrows && self.borrowers.has_published(socket.fd()))
        });
        keys
    }

    /// The same by their descriptors.
    pub(crate) fn hidden_from_child(&mut self, borrows: bool) -> Vec<RawFd> {
        let keys = self.with_hidden_leftovers(borrows).into_iter();
        (keys.flat_map(|key| self.sockets[key].file().descriptors().iter().copied())).collect()
    }

    /// For a socket that has just been handed back.
    pub(super) fn show_leftovers_to_borrowers(&mut self, key: SocketKey) {
        let socket = &self.sockets[key];
        if (socket.has_leftover_datagrams() || socket.corrects_drops())
            && let Some(ledger) = self.borrowers.ledger()
        {
            self.home.sockets[key].publish_leftovers(ledger);
        }
    }
}

fn made_at(socket: &Socket) -> u64 {
    match socket.origin() {
        Origin::Made(births) => births,
        Origin::Received | Origin::Unknown => 0,
    }
}
