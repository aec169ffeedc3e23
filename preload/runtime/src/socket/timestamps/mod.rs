//! `SO_TIMESTAMP`, `SO_TIMESTAMPNS` and `SO_TIMESTAMPING`: the options, and the times of arrival.

mod departures;
mod error_queue;
mod request;

use libc::{SOL_SOCKET, c_int};
use rustix::io::Errno;
use sidewire_drivers::Protocol;
use sidewire_engine::{Engine, service};
use sidewire_stack::TcpState;
use sidewire_sys::kernel;

use super::State;
use crate::message::{ControlRoom, Message};
use crate::socket::{Manager, Refusal, Socket};

pub(crate) use departures::{Departures, Order as Stamping};
pub(crate) use request::Request;
pub(crate) use request::is_option;
pub(super) use request::is_timestamping;

impl Socket {
    pub(super) fn start_stamping(&self, engine: &mut Engine) {
        if self.is_ours() && self.options.timestamps().is_on() && engine.links.start_stamping() {
            service::nudge();
        }
    }

    /// For a socket whose state has just changed from `old`.
    pub(super) fn move_timestamps(&mut self, engine: &mut Engine, old: &State) {
        self.start_stamping(engine);
        let was_connection = matches!(old, State::Connection(_));
        let (fd, request) = (self.file.fd(), self.options.timestamps());
        let has_left = was_connection || matches!(self.state, State::Shared | State::Kernel);
        if let Some(departures) = self.departures.as_mut().filter(|_| has_left) {
            departures
                .leave_to_kernel(self.protocol == Protocol::Udp && request.contains(Request::ID));
        }
        if was_connection && request.contains(Request::ID) {
            self.options.set_timestamps(request.give_to_kernel(fd));
        }
    }

    /// Says when the last of the bytes arrived that a read has just given. The
    /// message had `room` for ancillary data.
    pub(crate) fn report_arrival(
        &self,
        engine: &Engine,
        message: &mut Message,
        room: ControlRoom,
        peeked: usize,
    ) {
        let Some(id) = self.connection() else { return };
        let stamp = engine.stack.arrival(id, peeked);
        if stamp.software != 0 {
            message.reopen_control(room);
        }
        message.set_control(0, |writer| {
            if stamp.software != 0 {
                self.options.timestamps().report_arrival(stamp, writer);
            }
        });
    }
}

impl Manager<'_> {
    /// Linux numbers a stream's bytes only on a socket that is connected, which a placeholder is
    /// not. So a connection's numbering is withheld from its kernel socket.
    pub(super) fn set_timestamps(&mut self, name: c_int, value: &[u8]) -> Result<(), Refusal> {
        self.engine.drive();
        let (fd, id, old) = (
            self.socket.file.fd(),
            self.socket.connection(),
            self.socket.options.timestamps(),
        );
        let given = value.first_chunk().filter(|_| is_timestamping(name));
        let given = given.map(|flags| u32::from_ne_bytes(*flags));
        let asked = given.map_or(old, Request::from_bits_retain);
        let withheld = id.map_or(Request::empty(), |_| asked.numbering());
        let mut value = value.to_vec();
        if given.is_some() {
            value[..4].copy_from_slice(&(asked - withheld).bits().to_ne_bytes());
        }
        let is_foreign = given.is_some_and(|flags| !Request::can_serve(flags));
        if is_foreign && id.is_some() {
            return self.set_foreign_option(SOL_SOCKET, name, &value);
        }
        let starts_numbering = asked.contains(Request::ID) && !old.contains(Request::ID);
        if starts_numbering && id.is_some_and(|id| self.engine.stack.state(id) == TcpState::Closed)
        {
            return Err(Errno::INVAL.into());
        }
        kernel::set_option(fd, SOL_SOCKET, name, &value)?;
        self.socket
            .options
            .set_timestamps(Request::of_kernel(fd) | withheld);
        if self.socket.protocol == Protocol::Tcp && id.is_none() {
            self.socket.options.remember(SOL_SOCKET, name, &value);
            self.socket.note_new_options();
        }
        if starts_numbering {
            self.socket.start_numbering(self.engine);
        }
        if is_foreign && !matches!(self.socket.state, State::Kernel) {
            return self.set_foreign_option(SOL_SOCKET, name, &value);
        }
        self.socket.start_stamping(self.engine);
        Ok(())
    }
}
