//! A third process, played by the test, that comes to the meeting of a connection's two ends.

use std::io::Write;
use std::net::{TcpListener, TcpStream};
use std::os::fd::IntoRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixListener, UnixStream};

use sidewire_tests::Host;
use sidewire_tests::conformance::kit::{self, Descriptor, Message, Outcome, rights};

use crate::end::End;
use crate::scene::LOCALHOST;

const GREETING: &[u8] = b"sidewire";

/// The abstract name at which that end meets its peer.
fn meeting_name(end: &End) -> SocketAddr {
    let name = format!("sidewire/ring/1/{}", end.ask("cookie"));
    SocketAddr::from_abstract_name(name).unwrap()
}

/// Has bound an end's name before that end could.
pub(crate) struct Squatter(UnixListener);

impl Squatter {
    pub(crate) fn new(host: &Host, end: &End) -> Self {
        let name = meeting_name(end);
        let listener = host.run(|| UnixListener::bind_addr(&name)).unwrap();
        listener.set_nonblocking(true).unwrap();
        Self(listener)
    }

    pub(crate) fn accept(&self) -> Option<Link> {
        self.0.accept().ok().map(|(stream, _)| Link::of(stream))
    }
}

/// The mock's end of a Unix connection with a subject.
pub(crate) struct Link(Descriptor);

impl Link {
    fn of(stream: UnixStream) -> Self {
        Self(Descriptor::own(stream.into_raw_fd().into()))
    }

    /// There is none unless the end is waiting for its peer.
    pub(crate) fn to(host: &Host, end: &End) -> Option<Self> {
        let name = meeting_name(end);
        let stream = host.run(|| UnixStream::connect_addr(&name));
        stream.ok().map(Self::of)
    }

    /// It fails if the subject has hung up already.
    pub(crate) fn greet(&self, passed: Option<&Descriptor>) -> Outcome<i64> {
        let message = Message::of(&[GREETING]);
        let message = passed.map(rights).into_iter().fold(message, Message::with);
        self.0.send_message(message, kit::MSG_NOSIGNAL)
    }

    #[track_caller]
    pub(crate) fn assert_no_descriptor(&self) {
        loop {
            match self.0.recv_message(Message::room(&[64]), kit::MSG_DONTWAIT) {
                Ok(message) if message.length > 0 => {
                    assert!(message.control.is_empty(), "the mock got {message:?}");
                }
                // That comes once, ahead of what is queued.
                Err(kit::Errno(kit::ECONNRESET)) => {}
                _ => return,
            }
        }
    }
}

/// A socket whose last `close` blocks for longer than any test waits.
pub(crate) struct Lingering {
    /// It never reads. Dropping it resets the connection, which ends the wait.
    _peer: TcpStream,
    socket: Option<Descriptor>,
}

impl Lingering {
    pub(crate) fn new(host: &Host) -> Self {
        let listener = host.run(|| TcpListener::bind((LOCALHOST, 0))).unwrap();
        let mut stream = (host.run(|| TcpStream::connect(listener.local_addr()?))).unwrap();
        stream.set_nonblocking(true).unwrap();
        while stream.write(&[0; 1 << 16]).is_ok() {}
        let socket = Descriptor::own(stream.into_raw_fd().into());
        socket.set_linger(600);
        Self {
            _peer: listener.accept().unwrap().0,
            socket: Some(socket),
        }
    }

    /// If that succeeds, the message holds the only reference. The subject must be stopped, or it
    /// could let go first and leave the wait to us.
    pub(crate) fn pass(&mut self, link: &Link) -> bool {
        let is_passed = link.greet(self.socket.as_ref()).is_ok();
        self.socket.take_if(|_| is_passed);
        is_passed
    }
}
