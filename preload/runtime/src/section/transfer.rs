//! Where each read and write goes, by its socket's protocol, state and options.

use libc::c_int;
use sidewire_drivers::Protocol;
use sidewire_engine::SocketKey;

use super::Section;
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::socket::{Plain, Stamping, State};

impl Section {
    #[inline(never)]
    pub(crate) fn receive(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let socket = &mut self.sockets[key];
        let options = socket.options();
        match (socket.state(), socket.protocol()) {
            _ if flags & libc::MSG_ERRQUEUE != 0 => self.receive_notice(key, message, flags),
            (_, Protocol::Udp) => self.receive_datagram(key, message, flags),
            (State::Fresh | State::Listener(_), _) => Err(socket.error_or_kernel()),
            _ if options.reports_queue() || options.timestamps().is_on() => {
                self.receive_stream_with_reports(key, message, flags)
            }
            _ => self.receive_stream(key, message, flags),
        }
    }

    /// `MSG_ERRQUEUE`, which never waits.
    #[inline(never)]
    fn receive_notice(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        self.drive();
        let (socket, engine) = self.socket(key);
        socket.receive_notice(engine, message, flags)
    }

    #[inline(always)]
    pub(crate) fn send(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let (socket, engine) = self.socket(key);
        let sent = socket.send_like_last(engine, flags, || Plain::of(message));
        match sent.or_else(|| self.send_at_once(key, Plain::of(message)?, flags)) {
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
        match self.sockets[key].options().timestamps().is_on() {
            true => self.send_stamped(key, message, flags),
            false => self.send_unstamped(key, message, flags),
        }
    }

    #[inline]
    fn send_unstamped(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let socket = &mut self.sockets[key];
        match (socket.state(), socket.protocol()) {
            (State::Fresh | State::Datagram(_), Protocol::Udp) => {
                (self.send_datagram(key, message, flags)).inspect_err(|_| {
                    self.sockets
                        .get_mut(key)
                        .into_iter()
                        .for_each(|it| it.note_kernel_send())
                })
            }
            (_, Protocol::Udp) => Err(socket.error_or_kernel()),
            (State::Fresh | State::Listener(_), _) if flags & libc::MSG_FASTOPEN == 0 => {
                Err(socket.error_or_kernel())
            }
            _ => self.send_stream(key, message, flags),
        }
    }

    /// Any send on a socket that has a timestamp option.
    #[inline(never)]
    fn send_stamped(&mut self, key: SocketKey, message: &Message, flags: c_int) -> Outcome<usize> {
        let socket = &mut self.sockets[key];
        let order = Stamping::of(socket, message);
        if socket.awaits_adoption() {
            if order.wants_any() {
                socket.note_stamped_send();
            }
            return Err(socket.error_or_kernel());
        }
        let (protocol, is_connection) = (socket.protocol(), socket.is_connection());
        self.pinning(key, |section| {
            message.with_control(!order.is_all(), |ours| match protocol {
                Protocol::Udp if order.wants_any() => {
                    section.send_stamped_datagram(key, [ours, message], flags, &order)
                }
                Protocol::Tcp if order.wants_any() && is_connection => {
                    section.send_marked(key, ours, flags, &order)
                }
                _ => section.send_unstamped(key, ours, flags),
            })
        })
    }

    /// `whole` is the message with all its ancillary data, for the kernel.
    fn send_stamped_datagram(
        &mut self,
        key: SocketKey,
        [message, whole]: [&Message; 2],
        flags: c_int,
        order: &Stamping,
    ) -> Outcome<usize> {
        let start = self.number();
        self.engine.links.time_departures(Some(order.clock()));
        let outcome = self.send_unstamped(key, message, flags);
        let mut stamp = Some(self.engine.links.departure());
        self.switch(start);
        self.time_marks();
        self.follow(key);
        let (fd, state) = (self.sockets[key].fd(), self.sockets[key].state());
        // A rehearsal's socket has no descriptor, and must never let other threads in.
        let by_kernel = outcome == Err(Stop::Kernel)
            && matches!(state, State::Fresh | State::Datagram(_))
            && fd >= 0;
        let length = match stamp.take_if(|_| by_kernel) {
            Some(_) => self.unlocked_on(key, || whole.send_by_kernel(fd, flags))?,
            None => outcome?,
        };
        let (socket, engine) = self.socket(key);
        socket.note_stamped_datagram(engine, message, order, stamp);
        self.announce_notices(key);
        Ok(length)
    }

    fn send_marked(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
        order: &Stamping,
    ) -> Outcome<usize> {
        let (socket, engine) = self.socket(key);
        let (token, mark) = (socket.token(), socket.mark(engine, message.length(), order));
        self.note_marks(key);
        let outcome = self.send_unstamped(key, message, flags);
        self.follow(key);
        self.follow_marks();
        let taken = outcome.unwrap_or(0);
        if taken < message.length() && self.sockets[key].token() == token {
            self.sockets[key].cut_mark(mark, taken);
            self.note_marks(key);
            self.follow_marks();
        }
        outcome
    }
}
