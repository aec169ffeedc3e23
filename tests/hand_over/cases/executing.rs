//! A socket is inherited across `exec`, with no `fork` before it.

use super::sequels::INHERITED;
use super::states::queue_connections;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    CONNECTIONS: [by_a_preloaded_program, by_a_static_program, with_bytes_unsent, failure_loses_nothing],
    FAMILIES: [listener_with_its_queue, datagram_socket_with_its_queue, half_closed],
    IPV4: [through_execl, through_execlp, through_execle, through_execve, through_execvp, through_execvpe,
        through_fexecve, through_execveat, through_syscall, list_is_longer_than_the_registers],
}

fn bequeath(socket: Descriptor) {
    call!(dup2(socket.fd, INHERITED)).unwrap();
}

/// Copies the inherited socket to itself.
const ECHO: &str = "exec /bin/busybox cat <&9 >&9";

fn static_echo() -> Arguments {
    Arguments::of(&[STATIC_PROGRAM, "sh", "-c", ECHO])
}

/// The peer of a process that has left a greeting unread, and called `exec`.
fn inherited_through(exec: impl FnOnce() -> Errno) -> (Child, Descriptor) {
    let (child, peer) = subject(std::convert::identity, |ours| {
        ours.await_unread(8);
        see!(ours.write(b"old "));
        bequeath(ours);
        carried_by(Carrier::Kernel);
        panic!("{:?}", exec());
    });
    peer.write(b"greeting").unwrap();
    see!(peer.read_exactly(12));
    (child, peer)
}

fn finish((child, peer): (Child, Descriptor)) {
    ask_for_echo(&peer);
    see!((peer.shutdown(SHUT_WR), child.wait(), peer.read_to_end()));
}

fn by_a_preloaded_program() {
    finish(inherited_through(|| as_sequel("echo").exec()));
}

fn by_a_static_program() {
    finish(inherited_through(|| static_echo().exec()));
}

/// Defines a case for each way to call `exec`, given the path, the arguments and an environment.
macro_rules! through {
    ($($case:ident: |$path:pat_param, $words:pat_param, $environment:pat_param| $call:expr;)*) => {$(
        fn $case() {
            let (program, empty) = (static_echo(), [null::<c_char>()]);
            let ($path, $words, $environment) = (program.path().as_ptr(), &program.pointers, empty.as_ptr());
            finish(inherited_through(|| $call.unwrap_err()));
        }
    )*};
}

through! {
    through_execl: |path, words, _| call!(execl(path, words[0], words[1], words[2], words[3], words[4]));
    through_execlp: |path, words, _| call!(execlp(path, words[0], words[1], words[2], words[3], words[4]));
    through_execle: |path, words, empty| call!(execle(path, words[0], words[1], words[2], words[3], words[4], empty));
    through_execve: |path, words, empty| call!(execve(path, words.as_ptr(), empty));
    through_execvp: |path, words, _| call!(execvp(path, words.as_ptr()));
    through_execvpe: |path, words, empty| call!(execvpe(path, words.as_ptr(), empty));
    through_fexecve: |path, words, empty| call!(fexecve(open(path, O_RDONLY), words.as_ptr(), empty));
    through_execveat: |path, words, empty| call!(execveat(AT_FDCWD, path, words.as_ptr().cast(), empty.cast(), 0));
    through_syscall: |path, words, empty| call!(syscall(SYS_execve, path, words.as_ptr(), empty));
}

fn list_is_longer_than_the_registers() {
    let [shell, flag, script, a, b, c, d] = [
        c"/bin/sh",
        c"-c",
        c"echo $0 $* $WORD",
        c"a",
        c"b",
        c"c",
        c"d",
    ]
    .map(|it| it.as_ptr());
    let (ours, peer) = connection();
    let (end, (output, input)) = (null::<c_char>(), new_pipe());
    let environment = [c"WORD=last".as_ptr(), end];
    let list = environment.as_ptr();
    let run = |path| {
        call!(execle(
            path, shell, flag, script, a, b, c, d, c, b, a, end, list
        ))
    };
    carried_by(Carrier::Either);
    see!(run(c"/dev/null".as_ptr()));
    let child = Child::fork(|| _ = (call!(dup2(input.fd, STDOUT_FILENO)), run(shell)));
    see!((child.wait(), output.read(99)));
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn with_bytes_unsent() {
    let (lengths, telling) = new_pipe();
    let (child, peer) = subject(Descriptor::narrow, |ours| {
        let sent = super::ending::fill_with_pattern(&ours);
        bequeath(ours);
        carried_by(Carrier::Kernel);
        close_on_exec(telling.duplicate())
            .write(&sent.to_ne_bytes())
            .unwrap();
        panic!("{:?}", static_echo().exec());
    });
    let sent = usize::from_ne_bytes(lengths.read_exactly(8).0.try_into().unwrap());
    let program = || std::fs::read_link(format!("/proc/{}/exe", child.0)).unwrap();
    eventually(|| program().ends_with("busybox"));
    see!(peer.read_exactly(sent).0 == pattern(sent));
    finish((child, peer));
}

fn half_closed() {
    let (child, peer) = subject(std::convert::identity, |ours| {
        ours.await_event(POLLRDHUP);
        bequeath(ours);
        carried_by(Carrier::Kernel);
        panic!("{:?}", static_echo().exec());
    });
    peer.write(b"request").unwrap();
    peer.shutdown(SHUT_WR).unwrap();
    see!((child.wait(), peer.read_to_end()));
}

fn failure_loses_nothing() {
    let ((kept, kept_peer), (private, private_peer)) = (connection(), connection());
    let private = close_on_exec(private);
    let both = [(&kept, &kept_peer), (&private, &private_peer)];
    for (ours, peer) in both {
        peer.deliver(b"unread", ours);
    }
    carried_by(Carrier::Either);
    see!(Arguments::of(&["/no/such/program"]).exec());
    see!((kept.read(9), private.read(9)));
    becomes_accelerated(|| both.iter().for_each(|(ours, peer)| exchange(ours, peer)));
}

/// Runs `program` in a process that made a socket, once `fill` has given that something to queue.
fn inherited_with_a_queue<T>(
    open: fn() -> Descriptor,
    fill: impl FnOnce() -> T,
    program: Arguments,
) -> (Child, T) {
    let (opened, filled) = (Cue::new(), Cue::new());
    let child = Child::fork(|| {
        bequeath(open());
        opened.give();
        filled.take();
        flush_link();
        carried_by(Carrier::Kernel);
        panic!("{:?}", program.exec());
    });
    opened.take();
    let peer = fill();
    filled.give();
    (child, peer)
}

fn listener_with_its_queue() {
    let server = as_sequel("accept_and_echo");
    let (child, [peer]) = inherited_with_a_queue(listener, queue_connections, server);
    see!(peer.read(9));
    finish((child, peer));
}

fn datagram_socket_with_its_queue() {
    let open = || udp().bound(wildcard(OUR_PORT)).connected(peer_address());
    let fill = || {
        let peer = peer_udp().bound(peer_address()).connected(our_address());
        (
            peer.write(b"first").unwrap(),
            peer.write(b"second").unwrap(),
            peer,
        )
            .2
    };
    let (child, peer) = inherited_with_a_queue(open, fill, as_sequel("echo"));
    see!((peer.read(9), peer.read(9)));
    see!((peer.write(b""), child.wait()));
}
