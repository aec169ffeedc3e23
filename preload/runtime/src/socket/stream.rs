//! Reading and writing a TCP connection. It may change hands while a call waits, so each attempt
//! goes to whichever half has it then.

use std::io::IoSlice;

use libc::{
    MSG_EOR, MSG_MORE, MSG_OOB, MSG_PEEK, MSG_TRUNC, MSG_WAITALL, SOL_TCP, TCP_CM_INQ, c_int,
};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_stack::{ConnectionId, Readiness, ReceiveMode, TcpError};
use sidewire_sys::kernel;

use super::info::SIOCATMARK;
use crate::message::Message;
use crate::outcome::{Outcome, Stop, progress_or};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::table::{Key, SocketKey};
use crate::wait::{Interest, Patience};

impl Section {
    #[inline]
    pub(crate) fn receive_stream(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let socket = &self.sockets[key];
        if flags & MSG_OOB != 0 {
            let id = socket.connection().ok_or(Stop::Kernel)?;
            return self.receive_urgent(id, message, flags);
        }
        let patience = socket.patience(flags, socket.options.receive_timeout);
        let enough = if flags & MSG_WAITALL != 0 {
            usize::MAX
        } else {
            socket.options.tcp.receive_low_water
        };
        let enough = enough.min(message.length);
        if flags & MSG_PEEK != 0 && enough > 1 && !socket.is_connection() {
            return Err(Stop::Kernel);
        }
        let mut received = 0;
        self.drive();
        let ending = self.block_on(key, patience, Interest::Input, |runtime, _| {
            runtime.receive_until(key, message, &mut received, enough, flags)
        });
        message.header.msg_namelen = 0;
        message.set_control(0, |_| {});
        progress_or(received, ending)
    }

    /// Reads from a socket with `TCP_INQ`, and says how much is left.
    #[inline(never)]
    pub(super) fn receive_counted_stream(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let room = message.header.msg_controllen;
        self.pin(Key::Socket(key));
        let outcome = match self.sockets[key].options.timestamps.is_on() {
            true => self.receive_stamped_stream(key, message, flags),
            false => self.receive_stream(key, message, flags),
        };
        if outcome.is_ok() {
            let left = self.queued_input(key) as c_int;
            message.add_control(room, |it| it.put(SOL_TCP, TCP_CM_INQ, &left.to_ne_bytes()));
        }
        self.unpin(Key::Socket(key));
        outcome
    }

    #[inline]
    pub(crate) fn send_stream(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        if flags & (MSG_OOB | MSG_EOR | libc::MSG_FASTOPEN) != 0
            || message.header.msg_controllen != 0
        {
            return Err(self.send_unusual(key, flags));
        }
        let socket = &self.sockets[key];
        let patience = socket.patience(flags, socket.options.send_timeout);
        self.drive_before_sending();
        self.send_all(
            key,
            (message.data()?, message.length),
            flags & MSG_MORE != 0,
            patience,
        )
    }

    #[cold]
    fn send_unusual(&mut self, key: SocketKey, flags: c_int) -> Stop {
        if flags & libc::MSG_FASTOPEN != 0 && self.sockets[key].is_connection() {
            return Errno::ISCONN.into();
        }
        let feature = if flags & MSG_OOB != 0 {
            "urgent data"
        } else if flags & MSG_EOR != 0 {
            "MSG_EOR"
        } else {
            "Fast Open or ancillary data on TCP"
        };
        match self.leave_to_kernel(key, Reason::Feature(feature)) {
            true => Stop::Kernel,
            false => Errno::OPNOTSUPP.into(),
        }
    }

    #[inline]
    pub(super) fn send_all(
        &mut self,
        key: SocketKey,
        (data, length): (&[IoSlice<'_>], usize),
        more: bool,
        patience: Patience,
    ) -> Outcome<usize> {
        let mut sent = 0;
        let ending = self.block_on(key, patience, Interest::Output, |runtime, _| {
            runtime.adopt_if_connected(key);
            let socket = &mut runtime.sockets[key];
            socket.check_error(sent)?;
            let taken = match socket.connection() {
                Some(id) => runtime.offer(id, data, sent, more)?,
                None => socket.send_by_kernel(data, sent, more)?,
            };
            sent += taken.unwrap_or(0);
            Ok((taken.is_some() && sent == length).then_some(()))
        });
        progress_or(sent, ending)
    }
}

impl Runtime {
    /// For a call that has been waiting for the kernel's handshake, and has the socket pinned.
    #[inline]
    fn adopt_if_connected(&mut self, key: SocketKey) {
        if matches!(self.sockets[key].role, super::Role::Pending(it) if it.is_connecting) {
            self.reconsider(key);
        }
    }

    /// The unread bytes, and one for the peer's FIN, in whichever half has them.
    fn queued_input(&self, key: SocketKey) -> usize {
        let socket = &self.sockets[key];
        let Some(id) = socket.connection() else {
            let fd = socket.file.fd();
            let has_ended = kernel::readiness(fd, libc::POLLRDHUP) & libc::POLLRDHUP != 0;
            return kernel::queue_length(fd, libc::FIONREAD) as usize + usize::from(has_ended);
        };
        self.stack.queued_input(id)
    }

    /// Gives the stack what it has room for.
    #[inline]
    pub(super) fn push(
        &mut self,
        id: ConnectionId,
        data: &[IoSlice<'_>],
        skip: usize,
        more: bool,
    ) -> Result<usize, TcpError> {
        let result = self
            .stack
            .send(self.now, id, data, skip, more, &mut self.network);
        self.pump();
        self.traffic |= result.is_ok();
        result
    }

    /// Like Linux, a writer that has filled the buffer waits until a good part of it is free.
    #[inline]
    fn offer(
        &mut self,
        id: ConnectionId,
        data: &[IoSlice<'_>],
        skip: usize,
        more: bool,
    ) -> Outcome<Option<usize>> {
        if skip > 0
            && !self
                .stack
                .readiness(id)
                .intersects(Readiness::OUT | Readiness::ERR)
        {
            return Ok(None);
        }
        match self.push(id, data, skip, more) {
            Err(TcpError::WouldBlock) => Ok(None),
            taken => Ok(Some(taken?)),
        }
    }

    #[inline]
    fn receive_until(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        received: &mut usize,
        enough: usize,
        flags: c_int,
    ) -> Outcome<Option<()>> {
        self.adopt_if_connected(key);
        loop {
            let socket = &mut self.sockets[key];
            socket.check_error(*received)?;
            let more = match socket.connection() {
                Some(id) => self.pull(id, message, *received, flags)?,
                // The kernel cannot go on from the middle of a peek.
                None if flags & MSG_PEEK != 0 && std::mem::take(received) > 0 => {
                    return Err(Stop::Restart);
                }
                // Nor does it know that a call which has read up to urgent data is over.
                None if *received > 0
                    && kernel::queue_length(socket.file.fd(), SIOCATMARK) == 1 =>
                {
                    return Ok(Some(()));
                }
                None => socket.receive_stream_from_kernel(message, *received, flags)?,
            };
            *received += more.unwrap_or(0);
            if more.is_none_or(|more| more == 0 || *received >= enough) {
                return Ok(more.map(drop));
            }
        }
    }

    /// Takes what has arrived. `None` means nothing has, and 0 that nothing will.
    #[inline]
    fn pull(
        &mut self,
        id: ConnectionId,
        message: &mut Message,
        skip: usize,
        flags: c_int,
    ) -> Outcome<Option<usize>> {
        let wanted = message.length - skip;
        let mode = match (flags & MSG_PEEK != 0, flags & MSG_TRUNC != 0) {
            (false, true) => ReceiveMode::Discard(wanted),
            (true, true) if self.stack.readable(id) > skip => {
                return Ok(Some(wanted.min(self.stack.readable(id) - skip)));
            }
            _ if message.is_faulty() && self.stack.readable(id) > 0 => {
                return Err(Errno::FAULT.into());
            }
            (true, _) => ReceiveMode::Peek,
            (false, false) => ReceiveMode::Consume,
        };
        match self
            .stack
            .receive(self.now, id, message.buffers(), skip, mode)
        {
            Ok(length) => {
                self.traffic = true;
                self.pump();
                Ok(Some(length))
            }
            Err(TcpError::WouldBlock) => Ok(None),
            Err(error) => Err(error.into()),
        }
    }
}
