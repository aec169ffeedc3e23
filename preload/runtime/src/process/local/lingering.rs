//! Sockets that the program has closed while duplicates are still on their way. Those would reset a
//! closed socket. The peer may be stopped, so `close` does not wait for them.

use std::os::fd::{AsRawFd, RawFd};

use libc::{POLLIN, pollfd};
use rustix::io::Errno;
use sidewire_engine::clock::{self, NEVER};
use sidewire_engine::service;
use sidewire_guardian::relay::{self, Backlog};
use sidewire_stack::Instant;
use sidewire_sys::{PrivateFd, kernel};

use super::ANSWER_TIME;
use crate::local::{Ring, kernel_stream};
use crate::socket::private_copy;

#[derive(Default)]
pub(super) struct Lingering(Vec<Closed>);

struct Closed {
    socket: PrivateFd,
    duplicates: u64,
    until: Instant,
}

impl Lingering {
    /// Takes over from a closed ring, if duplicates are all that it waits for. Says whether they are.
    pub(super) fn relieve(&mut self, ring: &mut Ring, fd: RawFd) -> bool {
        if let Some(duplicates) = ring.awaited_duplicates(fd)
            && let Some(socket) = private_copy(fd)
        {
            ring.forget_duplicates();
            self.0.push(Closed {
                socket,
                duplicates,
                until: clock::now() + ANSWER_TIME,
            });
            service::nudge();
            return true;
        }
        false
    }

    pub(super) fn watch(&self, list: &mut Vec<pollfd>) {
        let sockets = self.0.iter().map(|it| it.socket.as_raw_fd());
        list.extend(sockets.map(|fd| kernel::poll_entry(fd, POLLIN)));
    }

    /// Says when to come again.
    pub(super) fn tend(&mut self) -> Instant {
        self.0.retain_mut(Closed::goes_on);
        self.0.first().map_or(NEVER, |it| it.until)
    }

    /// For before the process ends, or becomes another program.
    pub(super) fn finish(&mut self) {
        while let until = self.tend()
            && until != NEVER
        {
            let mut list = Vec::new();
            self.watch(&mut list);
            let time = until.saturating_duration_since(clock::now());
            let _ = kernel::poll(&mut list, Some(time));
        }
    }
}

impl Closed {
    fn goes_on(&mut self) -> bool {
        let fd = self.socket.as_raw_fd();
        match kernel_stream::discard(fd, self.duplicates) {
            Ok(count @ 1..) => self.duplicates -= count as u64,
            Err(Errno::AGAIN) => {}
            _ => return false,
        }
        let is_late = clock::now() >= self.until;
        if self.duplicates > 0 && is_late {
            let backlog = Backlog {
                duplicates: self.duplicates,
                ..Backlog::default()
            };
            let _ = relay::start(fd, backlog);
        }
        self.duplicates > 0 && !is_late
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream};
    use std::time::Duration;

    use super::*;

    #[test]
    fn the_peer_sees_the_end_and_no_reset_once_its_duplicates_have_come() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let mut peer = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
        let mut lingering = Lingering(vec![Closed {
            socket: PrivateFd::new(listener.accept().unwrap().0.into()).unwrap(),
            duplicates: 5,
            until: clock::now() + Duration::from_secs(60),
        }]);
        peer.write_all(b"abc").unwrap();
        assert_ne!(lingering.tend(), NEVER);
        peer.write_all(b"de").unwrap();
        lingering.finish();
        assert_eq!(peer.read(&mut [0]).unwrap(), 0);
        assert!(peer.take_error().unwrap().is_none());
    }
}
