//! The table of descriptors, and the beginning and end of each file in it.

use std::os::fd::RawFd;

use libc::{EPOLL_CTL_ADD, EPOLL_CTL_DEL, c_int};
use rustix::io::Errno;
use sidewire_control::{Reason, Unavailable};
use sidewire_engine::SocketKey;
use sidewire_sys::kernel;

use super::Process;
use crate::outcome::{Outcome, Stop};
use crate::socket::{Socket, State};
use crate::table::{self, Key, SetKey};
use crate::{headroom, heap};

impl Process {
    pub(crate) fn add_socket(&mut self, fd: RawFd, socket: Socket) -> SocketKey {
        // The record of holders must exist before another process can come to hold the socket.
        self.sharing.holders();
        let key = self.socket_keys.insert(());
        if socket.is_accepted() {
            self.borrowers.note_accepted(key);
        }
        self.sockets.insert(key, socket.with_key(key));
        self.attach(fd, Key::Socket(key));
        key
    }

    pub(crate) fn add_set(&mut self, fd: RawFd) -> SetKey {
        self.shared_sets.note_new_set();
        let key = self.set_keys.insert(());
        self.sets.add(key);
        self.attach(fd, Key::Set(key));
        key
    }

    /// What `fd` refers to. A socket is brought home.
    pub(crate) fn key_at(&mut self, fd: RawFd) -> Option<Key> {
        self.claim(fd);
        table::socket(fd)
            .into_iter()
            .for_each(|key| self.bring_home(key));
        table::get(fd)
    }

    /// The socket at `fd`, at home, unless the call is the kernel's.
    pub(crate) fn socket_at(&mut self, fd: RawFd) -> Outcome<SocketKey> {
        self.claim(fd);
        let key = table::socket(fd).ok_or(Stop::Kernel)?;
        self.bring_home(key);
        self.reconsider(key);
        match self.sockets.get(key).map(Socket::state) {
            None | Some(State::Kernel) => Err(Stop::Kernel),
            _ => Ok(key),
        }
    }

    /// The same for a call that may concern the error queue, which can outlast the rest of our half.
    pub(crate) fn socket_or_error_queue_at(
        &mut self,
        fd: RawFd,
        concerns_it: bool,
    ) -> Outcome<SocketKey> {
        self.socket_at(fd).or_else(|stop| {
            let is_left = |&key: &SocketKey| concerns_it && self.sockets[key].has_own_error_queue();
            table::socket(fd).filter(is_left).ok_or(stop)
        })
    }

    pub(super) fn home_sockets(&self) -> Vec<SocketKey> {
        self.sockets.keys().collect()
    }

    /// Those at home that have a descriptor.
    pub(crate) fn open_sockets(&self) -> Vec<SocketKey> {
        let open = self.sockets.iter().filter(|(_, socket)| socket.fd() >= 0);
        open.map(|(key, _)| key).collect()
    }

    /// Makes `fd`, which must be detached, refer to `key`.
    pub(crate) fn attach(&mut self, fd: RawFd, key: Key) {
        self.before_renumbering(key);
        self.file(key).attach(fd, key);
        if let Key::Socket(key) = key {
            self.sockets[key].let_calls_pass();
        }
    }

    /// Forgets what `fd` referred to, and ends that if nothing else does.
    pub(crate) fn detach(&mut self, fd: RawFd) {
        if table::borrowed(fd).is_some() {
            return self.forget_borrowed(fd);
        } else if table::clear_note(fd) {
            return;
        }
        let Some(key) = table::get(fd) else {
            return self.rings.remove(fd);
        };
        self.before_renumbering(key);
        self.file(key).detach(fd);
        if let Key::Socket(key) = key {
            let fd = self.sockets[key].fd();
            self.engine.renumber_kernel_half(key, fd);
        }
        self.end_if_unused(key);
    }

    fn before_renumbering(&mut self, key: Key) {
        match key {
            Key::Socket(key) => self.bring_home(key),
            Key::Set(key) if self.sets.file(key).fd() >= 0 => self.confine(key),
            Key::Set(_) => {}
        }
    }

    /// Every descriptor in the table that is not borrowed.
    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        let files = (self.sockets.values().map(Socket::file)).chain(self.sets.files());
        (files.flat_map(|file| file.descriptors().iter().copied()))
            .chain(
                self.others
                    .away()
                    .flat_map(|it| it.descriptors().iter().copied()),
            )
            .chain(self.rings.descriptors())
            .collect()
    }

    pub(crate) fn end_if_unused(&mut self, key: Key) {
        if !self.has(key) || !self.is_unused(key) {
            return;
        }
        match key {
            Key::Socket(socket) => {
                self.file(key).detach_all();
                self.end_socket(socket);
            }
            Key::Set(set) => {
                self.as_member(key, |sets, subject| sets.drop_memberships(subject));
                for member in self.sets.end(set) {
                    self.file(member).leave_set(set);
                }
                self.set_keys.remove(set);
                self.home.rings().forget_set(set);
            }
        }
    }

    /// The program's last use of the socket is over.
    pub(super) fn end_socket(&mut self, key: SocketKey) {
        self.end_closed_ring(key);
        let listener = self.manage(key).end();
        self.sockets.remove(key);
        self.socket_keys.remove(key);
        if let Some(listener) = listener {
            let lease = self.end_listener(listener);
            self.slowly(None, |network, engine| network.end_lease(engine, lease));
        }
    }

    /// `epoll_ctl`, wherever the file is.
    pub(crate) fn epoll_control(
        &mut self,
        set_fd: RawFd,
        operation: c_int,
        fd: RawFd,
        wanted: (u32, u64),
    ) -> Outcome<()> {
        self.claim(set_fd);
        let key = self.key_at(fd).ok_or(Stop::Kernel)?;
        let set = match table::get(set_fd) {
            Some(Key::Set(set)) => set,
            Some(Key::Socket(_)) => return Err(Errno::INVAL.into()),
            // The process has inherited it.
            None => match kernel::epoll_control(set_fd, EPOLL_CTL_DEL, fd, 0, 0) {
                Ok(()) | Err(Errno::NOENT) if table::has_room_for(set_fd) => {
                    self.add_unseen_set(set_fd)
                }
                Ok(()) | Err(Errno::NOENT) => return Err(Errno::NOSPC.into()),
                Err(errno) => return Err(errno.into()),
            },
        };
        if let Key::Set(inner) = key {
            self.confine(inner);
        }
        if operation == EPOLL_CTL_ADD {
            self.before_joining(set, key);
        }
        self.home.epoll_control(set, operation, (key, fd), wanted)
    }

    /// Fails unless there is memory for one more socket, and for every endpoint's buffers to grow.
    pub(crate) fn check_memory(&self) -> Result<(), Reason> {
        let table = self.sockets.capacity() * size_of::<Socket>();
        headroom::check(self.network.endpoint_count(), table)
    }

    /// Gives up acceleration once an allocation has failed. The heap's reserve covers the hand-back.
    pub(crate) fn leave_if_out_of_memory(&mut self) {
        if heap::is_exhausted() && self.sharing.ruled_out().is_none() {
            self.rule_out(Unavailable::Memory);
        }
    }
}
