//! Reading and writing a UDP socket.

use libc::c_int;
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_engine::{Pace, SocketKey};

use super::Section;
use super::wait::{Interest, SocketWatch, Wait, Watch};
use crate::file::epoll::ShardSet;
use crate::message::Message;
use crate::outcome::{Outcome, Stop};
use crate::shard::Shard;
use crate::socket::Unsent;

impl Section {
    #[inline]
    pub(super) fn receive_datagram(
        &mut self,
        key: SocketKey,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let (socket, engine) = self.socket(key);
        // What is queued is older than anything in the device.
        if let Some(length) = socket.try_receive(engine, message, flags, false)? {
            return Ok(length);
        }
        if let Some(length) = socket.drive_and_catch(engine, Pace::Thorough, message, flags) {
            return Ok(length);
        }
        let blocking = socket.blocking_of_input(flags);
        self.follow_drive();
        let mut wait = OnDatagram {
            watch: SocketWatch::new(key, Interest::Input),
            key,
            message,
            flags,
        };
        let received = self.pinning(
            key,
            #[inline(always)]
            |section| section.wait(blocking, &mut wait),
        );
        received?.ok_or(Errno::AGAIN.into())
    }

    #[inline]
    pub(super) fn send_datagram(
        &mut self,
        key: SocketKey,
        message: &Message,
        flags: c_int,
    ) -> Outcome<usize> {
        if flags & libc::MSG_MORE != 0 {
            return Err(self
                .process_for(key)?
                .decline(key, Reason::Feature("MSG_MORE")));
        }
        // It may need a port, and then a route.
        for _ in 0..3 {
            let (socket, engine) = self.socket(key);
            match socket.send_datagram(engine, message, flags) {
                Ok(length) => return Ok(length),
                Err(Unsent::Stop(stop)) => return Err(stop),
                Err(Unsent::NeedsPort(to)) => {
                    self.process_for(key)?.attempt(key, |it| it.bind_for(to))?
                }
                Err(Unsent::NeedsRoute(query)) => {
                    self.process_for(key)?
                        .manage(key)
                        .find_route(query)
                        .ok_or(Stop::Kernel)?;
                }
            }
        }
        Err(Stop::Kernel)
    }
}

struct OnDatagram<'a> {
    watch: SocketWatch,
    key: SocketKey,
    message: &'a mut Message,
    flags: c_int,
}

impl Wait for OnDatagram<'_> {
    type Output = usize;

    #[inline]
    fn attempt(&mut self, section: &mut Section, ask_kernel: bool) -> Outcome<Option<usize>> {
        let (socket, engine) = section.socket(self.key);
        socket.try_receive(engine, self.message, self.flags, ask_kernel)
    }

    #[inline(always)]
    fn drive(&mut self, section: &mut Section) -> Option<usize> {
        let (socket, engine) = section.socket(self.key);
        socket.drive_and_catch(engine, Pace::Spinning, self.message, self.flags)
    }

    fn watch(&mut self, shard: &mut Shard, watch: &mut Watch<'_>) {
        self.watch.add_to(shard, watch);
    }

    #[inline]
    fn rejoin(&mut self, section: &mut Section) -> ShardSet {
        self.watch.rejoin(section)
    }
}
