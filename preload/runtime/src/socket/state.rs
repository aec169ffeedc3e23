//! Changing a socket's state, and what follows from that for its waiters and its calls in progress.

use std::mem;

use sidewire_engine::Engine;
use sidewire_stack::Stack;
use sidewire_sys::kernel;

use super::{Socket, State};
use crate::events;
use crate::file::epoll::{Place, Sets, Subject};
use crate::table::Key;

impl Socket {
    /// Changes the state, and with it how the socket is waited on. Gives the old one.
    pub(super) fn set_state(
        &mut self,
        engine: &mut Engine,
        sets: &mut Sets,
        state: State,
    ) -> State {
        if self.is_local() {
            self.stop_calls();
            self.abandon_meeting();
        }
        if matches!(
            self.state,
            State::Fresh | State::Pending(_) | State::Local(_)
        ) && !matches!(
            state,
            State::Shared | State::Pending(_) | State::Local(_) | State::Kernel
        ) {
            sets.learn_fired_one_shots([&self.file]);
        }
        let old = mem::replace(&mut self.state, state);
        self.file.forget_kernel_readiness();
        self.standing.note_new_state();
        sets.replace_memberships(self.subject(engine));
        engine.sleepers.wake(self.file.take_sleepers());
        self.move_timestamps(engine, &old);
        self.let_calls_pass();
        old
    }

    /// For changing its entries in epoll sets.
    pub(crate) fn subject<'a>(&'a mut self, engine: &'a mut Engine) -> Subject<'a> {
        let place = match &self.state {
            State::Connection(_) | State::Ring(_) => Place::Ours,
            State::Listener(_) | State::Datagram(_) => Place::Both,
            State::Shared if self.has_leftovers() => Place::Both,
            _ if self.has_notices() => Place::Both,
            _ => Place::Kernel,
        };
        let (key, sleepers) = (Key::Socket(self.key), &mut engine.sleepers);
        Subject {
            key,
            is_local: self.is_local(),
            file: &mut self.file,
            place,
            sleepers,
        }
    }

    /// Whether it has only to wait for the calls that are in progress before it leaves the table.
    #[inline]
    pub(crate) fn is_finished(&self) -> bool {
        let is_followed = || {
            self.standing.is_followed()
                || self.has_own_error_queue()
                || self.has_carried_deadlines()
        };
        self.fd() < 0 || matches!(self.state, State::Kernel) && !is_followed()
    }

    /// The poll events of our half.
    #[inline]
    pub(crate) fn own_readiness(&mut self, stack: &Stack) -> u32 {
        let (fd, has_notices) = (self.file.fd(), self.has_notices());
        let ready = match &mut self.state {
            State::Connection(connection) => events::of(stack.readiness(connection.id)),
            State::Listener(listener) => listener.readiness(stack),
            State::Datagram(datagram) => datagram.readiness(stack, fd),
            State::Ring(_) => self.ring_readiness(),
            State::Shared if !self.unaccepted.is_empty() => events::READABLE,
            State::Shared if self.multicast.as_ref().is_some_and(|it| it.has_leftovers()) => {
                events::READABLE | events::WRITABLE | events::BAND_WRITABLE
            }
            // Notices keep it on our ready lists, which then stand for the whole of it.
            _ if has_notices => kernel::readiness(fd, !0) as u32,
            _ => 0,
        };
        ready
            | if self.error.is_some() || has_notices {
                events::ERROR
            } else {
                0
            }
    }

    /// The poll events of both halves, as far as the kernel has told of its own.
    #[inline]
    pub(crate) fn readiness(&mut self, stack: &Stack) -> u32 {
        let kernels = self.file.kernel_readiness();
        self.error_suspected |= kernels & events::ERROR != 0;
        self.own_readiness(stack) | kernels
    }

    #[inline]
    pub(crate) fn note_kernel_readiness(&mut self, ready: u32) {
        self.file.note_kernel_readiness(ready);
        self.error_suspected |= ready & events::ERROR != 0;
    }

    /// Asks for what an engine cannot do. The process sees to it before the call returns.
    #[cold]
    pub(super) fn refer(&self, engine: &mut Engine) {
        engine.links.news().referred.push(self.key);
    }

    /// A call on a shared socket is about to run in the kernel, which rules out adoption meanwhile.
    pub(crate) fn begin_kernel_call(&mut self) {
        self.kernel_calls += 1;
        self.file.pin();
    }

    /// A signal handler may have forked during the call, and the child counts none.
    pub(crate) fn end_kernel_call(&mut self) {
        if self.kernel_calls > 0 {
            self.kernel_calls -= 1;
            self.file.unpin();
        }
    }

    /// Whether it is open, and no call on it is running in the kernel.
    pub(crate) fn is_idle(&self) -> bool {
        self.kernel_calls == 0 && self.fd() >= 0
    }
}
