//! Reading and writing a TCP connection. It may change hands while a call waits.

use std::io::IoSlice;

use libc::{
    MSG_EOR, MSG_FASTOPEN, MSG_MORE, MSG_OOB, MSG_PEEK, MSG_WAITALL, SOL_TCP, TCP_CM_INQ, c_int,
};
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::{Engine, SocketKey};

use super::Section;
use super::wait::{Interest, SocketWatch, Wait, Watch};
use crate::file::epoll::ShardSet;
use crate::message::Message;
use crate::outcome::{Outcome, Stop, progress_or};
use crate::shard::Shard;
use crate::socket::{Blocking, Plain, Socket};

impl Section {
    #[inline]
    pub(super) fn receive_stream(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let (socket, engine) = self.socket(key);
        if flags & MSG_OOB != 0 {
            socket.with_ring(engine, |ring, fd| ring.advance(fd));
            return socket.receive_urgent(engine, message, flags);
        }
        let blocking = socket.blocking_of_input(flags);
        let enough = match flags & MSG_WAITALL {
            0 => socket
                .options()
                .tcp()
                .receive_low_water
                .min(message.length()),
            _ => message.length(),
        };
        if flags & MSG_PEEK != 0 && enough > 1 && !socket.is_connection() && !socket.is_on_ring() {
            return Err(Stop::Kernel);
        }
        self.drive();
        let mut wait = OnStream {
            watch: SocketWatch::new(key, Interest::Input),
            key,
            message,
            flags,
            received: 0,
            enough,
        };
        let ending = self.pinning(
            key,
            #[inline(always)]
            |section| section.wait(blocking, &mut wait),
        );
        let received = wait.received;
        message.clear_name();
        message.set_control(0, |_| {});
        progress_or(received, ending)
    }

    /// The same with ancillary data: when the last of the bytes arrived, and how much is left.
    #[inline(never)]
    pub(super) fn receive_stream_with_reports(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let socket = &mut self.sockets[key];
        if socket.options().timestamps().is_on() && !socket.is_connection() {
            return Err(socket.error_or_kernel());
        }
        let room = message.control_room();
        self.pinning(key, |section| {
            let length = section.receive_stream(key, message, flags)?;
            let (socket, engine) = section.socket(key);
            if socket.options().timestamps().is_on() && length > 0 {
                socket.report_arrival(
                    engine,
                    message,
                    room,
                    if flags & MSG_PEEK != 0 { length } else { 0 },
                );
            }
            if socket.options().reports_queue() {
                let left = socket.stream().queued_input(&engine.stack) as c_int;
                message.add_control(room, |it| it.put(SOL_TCP, TCP_CM_INQ, &left.to_ne_bytes()));
            }
            Ok(length)
        })
    }

    /// Sends on a connection, if all of it leaves at once in one segment. If not, it sends none.
    #[inline(always)]
    pub(crate) fn send_at_once(
        &mut self,
        key: SocketKey,
        call: Plain<'_>,
        flags: c_int,
    ) -> Option<usize> {
        let payload = call.for_peer()?;
        self.send_payload_at_once(key, payload, flags)
            .then_some(payload.len())
    }

    #[inline(never)]
    fn send_payload_at_once(&mut self, key: SocketKey, payload: &[u8], flags: c_int) -> bool {
        let Some(mut id) = self.sockets[key].plain_connection(flags) else {
            return false;
        };
        if self.engine.drive_before_sending() {
            self.follow_drive();
            match self.sockets[key].plain_connection(flags) {
                Some(present) => id = present,
                None => return false,
            }
        }
        let engine = &mut self.engine;
        let is_sent = (engine.stack).send_at_once(engine.now, id, payload, &mut engine.links);
        match is_sent {
            true => engine.transmit(),
            false => engine.spare_next_send_a_drive(),
        }
        engine.note_traffic(is_sent);
        is_sent
    }

    #[inline]
    pub(super) fn send_stream(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        if flags & (MSG_OOB | MSG_EOR | MSG_FASTOPEN) != 0 || message.header().msg_controllen != 0 {
            return self.send_unusual(key, flags);
        }
        let blocking = self.sockets[key].blocking_of_output(flags);
        if !self.sockets[key].is_on_ring() && self.engine.drive_before_sending() {
            self.follow_drive();
        }
        self.send_all(
            key,
            (message.data()?, message.length()),
            flags & MSG_MORE != 0,
            blocking,
        )
    }

    #[cold]
    fn send_unusual(&mut self, key: SocketKey, flags: c_int) -> Outcome<usize> {
        let feature = match flags {
            _ if flags & MSG_FASTOPEN != 0 && self.sockets[key].is_connection() => {
                return Err(Errno::ISCONN.into());
            }
            _ if flags & MSG_OOB != 0 => "urgent data",
            _ if flags & MSG_EOR != 0 => "MSG_EOR",
            _ => "Fast Open or ancillary data on TCP",
        };
        match self
            .process_for(key)?
            .leave_to_kernel(key, Reason::Feature(feature))
        {
            true => Err(Stop::Kernel),
            false => Err(Errno::OPNOTSUPP.into()),
        }
    }

    #[inline]
    pub(super) fn send_all(
        &mut self,
        key: SocketKey,
        (data, length): (&[IoSlice<'_>], usize),
        more: bool,
        blocking: Blocking,
    ) -> Outcome<usize> {
        let (mut sent, (socket, engine)) = (0, self.socket(key));
        // Most sends are over at once, and need no pin.
        if (socket.is_connection() || socket.is_on_ring())
            && socket.send_more(engine, data, &mut sent, more)?
            && sent == length
        {
            return Ok(sent);
        }
        let ending = self.block_on(key, blocking, Interest::Output, |section, _| {
            let (socket, engine) = section.adopt_if_connected(key);
            Ok((socket.send_more(engine, data, &mut sent, more)? && sent == length).then_some(()))
        });
        progress_or(sent, ending)
    }

    /// For a call that has been waiting for the kernel's handshake, and has the socket pinned.
    #[inline(always)]
    fn adopt_if_connected(&mut self, key: SocketKey) -> (&mut Socket, &mut Engine) {
        if self.sockets[key].is_connecting_in_kernel() {
            std::hint::cold_path();
            self.process_as_it_is().reconsider(key);
        }
        self.socket(key)
    }
}

struct OnStream<'a> {
    watch: SocketWatch,
    key: SocketKey,
    message: &'a mut Message,
    flags: c_int,
    received: usize,
    enough: usize,
}

impl Wait for OnStream<'_> {
    type Output = ();

    #[inline]
    fn attempt(&mut self, section: &mut Section, _: bool) -> Outcome<Option<()>> {
        let (socket, engine) = section.adopt_if_connected(self.key);
        let progress = (&mut self.received, self.enough);
        Ok((socket.receive_more(engine, self.message, progress, self.flags)?).then_some(()))
    }

    #[inline(always)]
    fn drive(&mut self, section: &mut Section) -> Option<()> {
        let (socket, engine) = section.socket(self.key);
        if socket.is_on_ring() {
            section.spin_on_ring(self.key, Interest::Input);
            return None;
        }
        // A low-water mark rules the short way out, as `MSG_WAITALL` does.
        let flags = self.flags | if self.enough == 1 { 0 } else { MSG_WAITALL };
        self.received = socket.drive_and_read(engine, self.message, flags)?;
        Some(())
    }

    fn watch(&mut self, shard: &mut Shard, watch: &mut Watch<'_>) {
        self.watch.add_to(shard, watch);
    }

    #[inline]
    fn rejoin(&mut self, section: &mut Section) -> ShardSet {
        self.watch.rejoin(section)
    }
}
