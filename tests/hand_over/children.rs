//! Other processes and programs, and keeping in step with them.

use crate::kit::*;
pub(crate) use sidewire_tests::children::{Arguments, Child, leave_at_once};
use std::env;

/// Debian's `busybox-static`, which no preload can enter.
pub(crate) const STATIC_PROGRAM: &str = "/bin/busybox";

/// This program again, going on with the case of that name in `cases::sequels`.
pub(crate) fn as_sequel(name: &str) -> Arguments {
    let mut words: Vec<_> = env::args().collect();
    words[2] = format!("sequels::{name}");
    Arguments::of(&words.iter().map(String::as_str).collect::<Vec<_>>())
}

/// Lets one process wait for another. It outlasts `fork`, and not `exec`.
pub(crate) struct Cue(Descriptor);

impl Cue {
    pub(crate) fn new() -> Self {
        Self(Descriptor::own(
            call!(eventfd(0, EFD_CLOEXEC | EFD_SEMAPHORE)).unwrap(),
        ))
    }

    pub(crate) fn give(&self) {
        self.0.write(&1u64.to_ne_bytes()).unwrap();
    }

    pub(crate) fn take(&self) {
        self.0.read(8).unwrap();
    }
}

/// Starts a process that alone holds one end of a connection, and returns it with the other end.
/// `prepare` gets both sockets before they connect.
pub(crate) fn subject(
    prepare: fn(Descriptor) -> Descriptor,
    work: impl FnOnce(Descriptor),
) -> (Child, Descriptor) {
    let (ready, meeting) = (Cue::new(), variant().is_on_rings().then(Meeting::new));
    let child = Child::fork(|| {
        let ours = if variant().accepts {
            let listener = prepare(tcp()).listening(wildcard(OUR_PORT));
            ready.give();
            listener.accept().unwrap()
        } else {
            ready.take();
            prepare(tcp()).connected(peer_address())
        };
        meeting
            .iter()
            .for_each(|it| it.join(&ours, variant().accepts));
        work(ours);
    });
    let peer = prepare(peer_tcp()).with(IPPROTO_TCP, TCP_NODELAY, 1);
    let peer = if variant().accepts {
        ready.take();
        peer.connected(our_address())
    } else {
        let listener = peer.listening(peer_address());
        ready.give();
        listener.accept().unwrap()
    };
    meeting
        .iter()
        .for_each(|it| it.join(&peer, !variant().accepts));
    (child, peer)
}

/// Holds two processes back until both ends of their connection are on a ring.
struct Meeting {
    acceptor_has_ring: Cue,
    connector_has_ring: Cue,
}

impl Meeting {
    fn new() -> Self {
        let hidden = || Cue(Descriptor::hidden_copy(Cue::new().0.fd));
        Self {
            acceptor_has_ring: hidden(),
            connector_has_ring: hidden(),
        }
    }

    /// `accept` has waited for its own end already.
    fn join(&self, end: &Descriptor, was_accepted: bool) {
        if was_accepted {
            self.acceptor_has_ring.give();
            self.connector_has_ring.take();
        } else {
            self.acceptor_has_ring.take();
            end.claim_ring();
            self.connector_has_ring.give();
        }
    }
}

/// A connection moves to a ring only if no child holds the peer's end either.
pub(crate) fn close_in_child(peer: &Descriptor) {
    call!(close(peer.fd)).unwrap();
}

pub(crate) fn close_on_exec(socket: Descriptor) -> Descriptor {
    socket.fcntl(F_SETFD, FD_CLOEXEC).unwrap();
    socket
}

/// One message each way, with [`echo_once`] at the other end.
#[track_caller]
pub(crate) fn ask_for_echo(peer: &Descriptor) {
    assert_eq!(peer.write(b"echo"), Ok(4));
    assert_eq!(peer.read(16), Ok(Bytes(b"echo".into())));
}

/// False at the end of the stream.
pub(crate) fn echo_once(ours: &Descriptor) -> bool {
    let message = ours.read(1 << 16).unwrap().0;
    !message.is_empty() && ours.write(&message) == Ok(message.len() as i64)
}

pub(crate) fn echo_to_the_end(ours: &Descriptor) {
    while echo_once(ours) {}
}
