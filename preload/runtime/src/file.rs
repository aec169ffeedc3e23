//! What sockets and epoll sets have in common: descriptors that share them, calls that keep them
//! alive, and others who wait on them.

use std::mem;
use std::os::fd::RawFd;

use sidewire_sys::kernel;

use crate::epoll::Membership;
use crate::events;
use crate::runtime::Runtime;
use crate::socket::{Role, Socket};
use crate::table::{self, Key};

#[derive(Default)]
pub(crate) struct File {
    pub(crate) descriptors: Vec<RawFd>,
    /// Calls in progress. As on Linux, they keep it open after its last `close`.
    pub(crate) pins: u32,
    /// The sleepers to ring at the next wake-up.
    pub(crate) sleepers: u64,
    pub(crate) memberships: Vec<Membership>,
    /// The kernel's half was ready when last seen, so it is worth asking.
    pub(crate) kernel_ready: bool,
}

impl File {
    /// In the child of a `fork`.
    pub(crate) fn forget_other_threads(&mut self, and_memberships: bool) {
        (self.pins, self.sleepers) = (0, 0);
        if and_memberships {
            self.memberships.clear();
        }
    }

    /// A number by which the kernel knows it, or -1 after its last `close`.
    #[inline]
    pub(crate) fn fd(&self) -> RawFd {
        self.descriptors.first().copied().unwrap_or(-1)
    }
}

impl Runtime {
    #[inline]
    pub(crate) fn file(&mut self, key: Key) -> &mut File {
        match key {
            Key::Socket(key) => &mut self.sockets[key].file,
            Key::Set(key) => &mut self.sets[key].file,
        }
    }

    /// Makes `fd`, which must be detached, refer to `key`.
    pub(crate) fn attach(&mut self, fd: RawFd, key: Key) {
        self.file(key).descriptors.push(fd);
        table::set(fd, Some(key));
    }

    /// Forgets what `fd` referred to, and ends that if nothing else does.
    pub(crate) fn detach(&mut self, fd: RawFd) {
        if let Some(key) = table::get(fd) {
            table::set(fd, None);
            self.file(key).descriptors.retain(|&other| other != fd);
            self.end_if_unused(key);
        } else {
            self.rings.remove(fd);
        }
    }

    /// Every descriptor in the table.
    pub(crate) fn descriptors(&self) -> Vec<RawFd> {
        let sockets = self.sockets.iter().map(|(_, socket)| &socket.file);
        let files = sockets.chain(self.sets.iter().map(|(_, set)| &set.file));
        files
            .flat_map(|file| file.descriptors.iter().copied())
            .chain(self.rings.descriptors())
            .collect()
    }

    #[inline]
    pub(crate) fn pin(&mut self, key: Key) {
        self.file(key).pins += 1;
    }

    #[inline]
    pub(crate) fn unpin(&mut self, key: Key) {
        self.file(key).pins -= 1;
        self.end_if_unused(key);
    }

    #[inline]
    pub(crate) fn end_if_unused(&mut self, key: Key) {
        let left =
            matches!(key, Key::Socket(key) if matches!(self.sockets[key].role, Role::Kernel));
        let file = self.file(key);
        if file.pins == 0 && (left || file.descriptors.is_empty()) {
            self.end(key);
        }
    }

    #[cold]
    #[inline(never)]
    fn end(&mut self, key: Key) {
        let is_followed = |it: &Socket| {
            it.file.fd() >= 0 && (it.standing.is_followed() || it.has_own_error_queue())
        };
        if matches!(key, Key::Socket(key) if is_followed(&self.sockets[key])) {
            return;
        }
        self.drop_memberships(key);
        for fd in mem::take(&mut self.file(key).descriptors) {
            table::set(fd, None);
        }
        match key {
            Key::Socket(key) => self.end_socket(key),
            Key::Set(key) => self.end_set(key),
        }
    }

    /// Wakes those who wait on `key` for any of `edges`.
    pub(crate) fn wake(&mut self, key: Key, edges: u32) {
        self.wake_ups += 1;
        let file = self.file(key);
        let (sleepers, memberships) = (mem::take(&mut file.sleepers), file.memberships.len());
        if sleepers != 0 {
            self.sleepers.ring(sleepers);
        }
        for index in 0..memberships {
            let membership = self.file(key).memberships[index];
            self.notify(membership, edges);
        }
    }

    /// The poll events of our half.
    #[inline]
    pub(crate) fn own_readiness(&mut self, key: Key) -> u32 {
        match key {
            Key::Socket(key) => self.socket_readiness(key),
            Key::Set(key) => self.set_readiness(key),
        }
    }

    /// The poll events of both halves, as far as the kernel has told of its own.
    #[inline]
    pub(crate) fn readiness(&mut self, key: Key) -> u32 {
        let file = self.file(key);
        if !mem::take(&mut file.kernel_ready) {
            return self.own_readiness(key);
        }
        let kernels = kernel::readiness(file.fd(), events::INCOMING as i16) as u32;
        self.note_kernel_readiness(key, kernels);
        self.own_readiness(key) | kernels & events::INCOMING
    }

    pub(crate) fn note_kernel_readiness(&mut self, key: Key, ready: u32) {
        self.file(key).kernel_ready |= ready & events::INCOMING != 0;
        if let Key::Socket(key) = key {
            self.sockets[key].error_suspected |= ready & events::ERROR != 0;
        }
    }
}
