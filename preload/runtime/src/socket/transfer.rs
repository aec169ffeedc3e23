//! Where each read and write goes, by its socket's protocol, role and options.

use libc::c_int;
use sidewire_drivers::Protocol;

use super::{Plain, Role};
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::section::Section;
use crate::table::SocketKey;

impl Section {
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let socket = &mut self.sockets[key];
        match (&socket.role, socket.protocol) {
            _ if flags & libc::MSG_ERRQUEUE != 0 => self.receive_notice(key, message, flags),
            (_, Protocol::Udp) => self.receive_datagram(key, message, flags),
            (Role::Fresh | Role::Listener(_), _) => {
                Err(socket.error.take().map_or(Stop::Kernel, Stop::Errno))
            }
            _ if socket.options.reports_queue => self.receive_counted_stream(key, message, flags),
            _ if socket.options.timestamps.is_on() => {
                self.receive_stamped_stream(key, message, flags)
            }
            _ => self.receive_stream(key, message, flags),
        }
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        match self.send_like_last(key, flags, || Plain::of(message)) {
            Some(length) => Ok(length),
            None => self.send_afresh(key, message, flags),
        }
    }

    #[inline(never)]
    pub(crate) fn send_afresh(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        match self.sockets[key].options.timestamps.is_on() {
            true => self.send_stamped(key, message, flags),
            false => self.send_unstamped(key, message, flags),
        }
    }

    #[inline]
    pub(crate) fn send_unstamped(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let socket = &mut self.sockets[key];
        match (&socket.role, socket.protocol) {
            (Role::Fresh | Role::Datagram(_), Protocol::Udp) => self
                .send_datagram(key, message, flags)
                .inspect_err(|_| self.note_kernel_send(key)),
            (_, Protocol::Udp) => Err(socket.error.take().map_or(Stop::Kernel, Stop::Errno)),
            (Role::Fresh | Role::Listener(_), _) if flags & libc::MSG_FASTOPEN == 0 => {
                Err(socket.error.take().map_or(Stop::Kernel, Stop::Errno))
            }
            _ => self.send_stream(key, message, flags),
        }
    }
}
