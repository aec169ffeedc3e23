//! Whatever `write` accepted is delivered after the process has gone, and does not hold it up.
//!
//! The peer reads nothing until the process has been reaped, so an exit that waited would hang.

use crate::children::*;
use crate::kit::*;

cases! {
    CONNECTIONS: [exit_with_bytes_unsent, immediate_exit_with_bytes_unsent, exec_with_bytes_unsent,
        closed_before_exit, shut_down_before_exit, exit_with_bytes_lost, exit_with_bytes_unread,
        exit_when_idle],
    IPV4: [exit_group_with_bytes_unsent, quick_exit_with_bytes_unsent, closed_before_exec,
        exit_with_large_buffers, exit_with_a_linger_of_zero, exit_while_a_thread_is_blocked, exit_while_a_thread_keeps_calling,
        exit_with_connections_queued, client_comes_during_the_exit, exit_when_only_some_can_move],
}

unsafe extern "C" {
    safe fn quick_exit(status: c_int) -> !;
}

/// More than any socket's buffers hold.
const PLENTY: usize = 16 << 20;

/// Writes the start of [`pattern`] until no more is accepted, and returns how much that was.
pub(super) fn fill_with_pattern(ours: &Descriptor) -> usize {
    let (data, mut sent) = (pattern(PLENTY), 0);
    while ours.poll(POLLOUT, SHORT_MS).unwrap().bits != 0 {
        sent += ours.send(&data[sent..], MSG_DONTWAIT).unwrap_or(0) as usize;
        ours.may_leave_ring();
    }
    // What is in a ring is still ours to deliver, whatever `SIOCOUTQ` calls it.
    assert!(sent < PLENTY && (variant().is_on_rings() || ours.unacknowledged().unwrap() > 0));
    sent
}

fn exit_normally() {
    // SAFETY: ending the process is always sound.
    unsafe { exit(0) }
}

fn exec_another_program() {
    panic!("{:?}", Arguments::of(&["/bin/true"]).exec());
}

pub(super) fn delivers(prepare: fn(Descriptor) -> Descriptor, end: impl FnOnce(Descriptor)) {
    let (lengths, telling) = new_pipe();
    let (child, peer) = subject(prepare, |ours| {
        let sent = fill_with_pattern(&ours);
        telling.write(&sent.to_ne_bytes()).unwrap();
        carried_by(Carrier::Kernel);
        end(close_on_exec(ours));
    });
    see!(child.wait());
    let sent = usize::from_ne_bytes(lengths.read_exactly(8).0.try_into().unwrap());
    see!(peer.read_to_end().map(|read| read.0 == pattern(sent)));
    see!(peer.shutdown(SHUT_WR));
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

fn exit_with_bytes_unsent() {
    delivers(Descriptor::narrow, |_open| exit_normally());
}

fn immediate_exit_with_bytes_unsent() {
    delivers(Descriptor::narrow, |_open| leave_at_once());
}

fn quick_exit_with_bytes_unsent() {
    delivers(Descriptor::narrow, |_open| quick_exit(0));
}

fn exit_group_with_bytes_unsent() {
    delivers(Descriptor::narrow, |_open| {
        _ = call!(syscall(SYS_exit_group, 0))
    });
}

fn exec_with_bytes_unsent() {
    delivers(Descriptor::narrow, |_open| exec_another_program());
}

fn exit_with_large_buffers() {
    delivers(std::convert::identity, |_open| exit_normally());
}

fn closed_before_exit() {
    delivers(Descriptor::narrow, |ours| {
        see!(ours.close());
        exit_normally();
    });
}

fn closed_before_exec() {
    delivers(Descriptor::narrow, |ours| {
        see!(ours.close());
        exec_another_program();
    });
}

fn shut_down_before_exit() {
    delivers(Descriptor::narrow, |ours| {
        see!(ours.shutdown(SHUT_WR));
        exit_normally();
    });
}

fn exit_while_a_thread_is_blocked() {
    delivers(Descriptor::narrow, |ours| {
        see!(blocked_until(|| ours.read(1), |_| exit_normally()));
    });
}

/// The peer is deaf, so the exit takes a while. No call may find the socket unconnected meanwhile.
fn exit_while_a_thread_keeps_calling() {
    let peer = after_exit(Descriptor::deafen, |ours| {
        see!(ours.write(b"last"));
        let copy = ours.duplicate();
        std::thread::spawn(move || {
            while copy.peer_name().is_ok() {
                pause_ms(1);
            }
            std::process::abort();
        });
    });
    peer.hear_again();
    see!(peer.read_to_end());
}

/// The peer of a process that has run `last` and exited. `prepare` comes first, on the peer.
fn after_exit(prepare: impl FnOnce(&Descriptor), last: impl FnOnce(&Descriptor)) -> Descriptor {
    after(std::convert::identity, prepare, last, exit_normally)
}

/// The same for any `end`. `set_up` gets both sockets before they connect.
pub(super) fn after(
    set_up: fn(Descriptor) -> Descriptor,
    prepare: impl FnOnce(&Descriptor),
    last: impl FnOnce(&Descriptor),
    end: fn(),
) -> Descriptor {
    let (connected, prepared) = (Cue::new(), Cue::new());
    let (child, peer) = subject(set_up, |ours| {
        connected.give();
        prepared.take();
        last(&ours);
        carried_by(Carrier::Either);
        end();
    });
    connected.take();
    prepare(&peer);
    prepared.give();
    see!(child.wait());
    peer
}

fn exit_with_bytes_lost() {
    let peer = after_exit(Descriptor::deafen, |ours| see!(ours.write(&pattern(5000))));
    peer.hear_again();
    see!(peer.read_to_end());
}

fn exit_with_bytes_unread() {
    let send = |peer: &Descriptor| see!(peer.write(b"unread"));
    let peer = after_exit(send, |ours| ours.await_unread(6));
    see!(peer.read_to_end());
}

fn exit_when_idle() {
    let peer = after_exit(|_| (), |ours| see!(ours.write(b"goodbye")));
    see!((peer.read_to_end(), peer.write(b"too late")));
    peer.await_event(POLLHUP);
    see!(peer.take_error());
}

fn exit_with_a_linger_of_zero() {
    let peer = after_exit(|_| (), |ours| ours.set_linger(0));
    see!(peer.read_to_end());
}

fn exit_with_connections_queued() {
    let (listening, queued) = (Cue::new(), Cue::new());
    let child = Child::fork(|| {
        let _listener = listener();
        listening.give();
        queued.take();
        carried_by(Carrier::Either);
        exit_normally();
    });
    listening.take();
    let [peer] = super::states::queue_connections();
    queued.give();
    see!((child.wait(), peer.read_to_end()));
    see!(peer_tcp().connect(our_address()));
    see!(Host::Ours.tcp().bind(our_address()));
}

/// The C library flushes its streams after every exit handler, and a pipe holds it up there.
fn client_comes_during_the_exit() {
    let (output, input) = new_pipe();
    let capacity = input.fcntl(F_SETPIPE_SZ, 1).unwrap() as usize;
    let child = Child::fork(|| {
        let _listener = listener();
        see!(tcp().connect(peer_address()));
        let (buffer, text) = (vec![0; 4 * capacity].leak(), pattern(2 * capacity));
        // SAFETY: the buffer is never freed, and both lengths are true.
        unsafe {
            let stream = fdopen(input.fd, c"w".as_ptr());
            setvbuf(stream, buffer.as_mut_ptr(), _IOFBF, buffer.len());
            fwrite(text.as_ptr().cast(), 1, text.len(), stream);
        }
        carried_by(Carrier::Either);
        exit_normally();
    });
    output.await_event(POLLIN);
    let peer = peer_tcp().nonblocking();
    let _ = peer.connect(our_address());
    peer.await_event(POLLOUT);
    see!(matches!(peer.take_error(), Errno(0 | ECONNREFUSED)));
    output.read_exactly(2 * capacity);
    see!(child.wait());
}

/// The kernel takes one of a listener's connections, and is made to refuse the other: the one with
/// timestamps. The server is the first process of a PID namespace, so it has no guardian.
fn exit_when_only_some_can_move() {
    let ((lengths, telling), listening) = (new_pipe(), Cue::new());
    let serve = || {
        let listener = tcp().narrow().listening(wildcard(OUR_PORT));
        listening.give();
        let open = [(); 2].map(|()| listener.accept().unwrap());
        let sent = open.each_ref().map(fill_with_pattern);
        let refusal = SECCOMP_RET_ERRNO | ENOBUFS as u32;
        sidewire_tests::seccomp::intercept(SYS_setsockopt, TCP_TIMESTAMP, refusal);
        carried_by(Carrier::Either);
        telling
            .write(sent.map(usize::to_ne_bytes).as_flattened())
            .unwrap();
        leave_at_once();
    };
    let child = Child::fork(|| {
        call!(unshare(CLONE_NEWPID)).unwrap();
        assert_eq!(Child::fork(serve).wait(), 0);
    });
    listening.take();
    let peers = ["1", "0"].map(|timestamps| {
        Host::Peer.sysctl("ipv4/tcp_timestamps", timestamps);
        peer_tcp().narrow().connected(our_address())
    });
    let sent =
        [(); 2].map(|()| usize::from_ne_bytes(lengths.read_exactly(8).0.try_into().unwrap()));
    pause_ms(150);
    for (peer, sent) in peers.iter().zip(sent) {
        see!(peer.read_to_end().map(|read| read.0 == pattern(sent)));
    }
    see!(child.wait());
}
