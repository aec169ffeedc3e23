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
    let ready = Cue::new();
    let child = Child::fork(|| {
        work(if variant().accepts {
            let listener = prepare(tcp()).listening(wildcard(OUR_PORT));
            ready.give();
            listener.accept().unwrap()
        } else {
            ready.take();
            prepare(tcp()).connected(peer_address())
        });
    });
    let peer = prepare(peer_tcp()).with(IPPROTO_TCP, TCP_NODELAY, 1);
    if variant().accepts {
        ready.take();
        return (child, peer.connected(our_address()));
    }
    let listener = peer.listening(peer_address());
    ready.give();
    (child, listener.accept().unwrap())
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
