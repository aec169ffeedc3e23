//! Without `CAP_NET_ADMIN` the user gets a clear error, and never a corrupt stream.

use crate::children::*;
use crate::kit::*;
use crate::proof::*;
use rustix::thread::{CapabilitySet, remove_capability_from_bounding_set};

cases! {
    FAMILIES: [never_had_it, repair_is_refused, root_dropped_before_exit, root_dropped_before_sharing, root_dropped_with_caps_kept],
    SKIPPING: [root_dropped_before_exit_while_skipping, root_dropped_before_sharing_while_skipping],
    IPV4: [successor_listens_while_bytes_are_delivered, root_dropped_while_ports_are_scarce],
}

const NOBODY: uid_t = 65534;

fn never_had_it() {
    remove_capability_from_bounding_set(CapabilitySet::NET_ADMIN).unwrap();
    panic!("{:?}", as_sequel("unprivileged").exec());
}

/// softnic cannot start either, so everything stays with the kernel.
pub(super) fn unprivileged() {
    expect_warning("CAP_NET_ADMIN");
    carried_by(Carrier::Kernel);
    let (ours, peer) = connection();
    peer.deliver(b"unread", &ours);
    see!(Child::fork(|| see!(echo_once(&ours))).wait());
    see!((peer.read(9), transfer(&ours, &peer, 100_000)));
}

/// A NIC needs only `CAP_NET_RAW`, so there a connection can be accelerated and yet not be movable.
/// No driver of the lab runs on so little. Instead, `TCP_REPAIR` is made to fail as it then would.
fn without_repair(sequel: &str) {
    let refusal = SECCOMP_RET_ERRNO | EPERM as u32;
    sidewire_tests::seccomp::intercept(SYS_setsockopt, TCP_REPAIR, refusal);
    panic!("{:?}", as_sequel(sequel).exec());
}

fn repair_is_refused() {
    without_repair("unrepairable");
}

fn successor_listens_while_bytes_are_delivered() {
    without_repair("succeeding");
}

pub(super) fn succeeding() {
    succeeds(|| leave_at_once());
}

/// The first server meets its `end` with its listener open, and a client that has yet to read.
pub(super) fn succeeds(end: fn()) {
    let listen = || {
        let socket = tcp().narrow().with(SOL_SOCKET, SO_REUSEADDR, 1);
        socket.listening(wildcard(OUR_PORT))
    };
    let ((lengths, telling), ready) = (new_pipe(), Cue::new());
    let first = Child::fork(|| {
        let listener = listen();
        ready.give();
        let ours = listener.accept().unwrap();
        let sent = super::ending::fill_with_pattern(&ours);
        telling.write(&sent.to_ne_bytes()).unwrap();
        carried_by(Carrier::Either);
        end();
    });
    ready.take();
    let slow = peer_tcp().narrow().connected(our_address());
    see!(first.wait());
    carried_by(Carrier::Either);
    let successor = listen();
    let (peer, ours) = (peer_client(), successor.accept().unwrap());
    see!(transfer(&peer, &ours, 10_000));
    let sent = usize::from_ne_bytes(lengths.read_exactly(8).0.try_into().unwrap());
    see!(slow.read_to_end().map(|read| read.0 == pattern(sent)));
}

/// What cannot work here works on Linux, so this sees only that nothing claims a false success.
pub(super) fn unrepairable() {
    expect_warning("CAP_NET_ADMIN");
    let (ours, peer) = connection();
    peer.deliver(b"unread", &ours);
    see!(ours.write(b"before "));
    carried_by(Carrier::Either);
    // SAFETY: ending the process is always sound.
    let write_and_tell = || unsafe { _exit(ours.send(b"child ", MSG_NOSIGNAL).is_ok().into()) };
    let child_wrote = Child::fork(write_and_tell).wait() != 0;
    let marked = ours.set(SOL_SOCKET, SO_MARK, 7).is_ok();
    see!(marked == (ours.get(SOL_SOCKET, SO_MARK) == Ok(7)));
    see!((ours.read(9), ours.write(b"after"), ours.close()));
    let expected = format!("before {}after", if child_wrote { "child " } else { "" });
    see!(peer.read_to_end().map(|read| read.0 == expected.as_bytes()));
}

fn drop_root() {
    call!(setgid(NOBODY)).unwrap();
    call!(setuid(NOBODY)).unwrap();
}

fn root_dropped_before_sharing() {
    let (ours, peer) = connection();
    is_accelerated(|| peer.deliver(b"unread", &ours));
    drop_root();
    see!(Child::fork(|| see!(ours.write(b"child "))).wait());
    see!(passed_to_ourselves(&ours).map(|copy| (copy.read(9), copy.write(b"passed "))));
    see!((ours.write(b"parent"), ours.close(), peer.read_to_end()));
}

fn root_dropped_before_sharing_while_skipping() {
    root_dropped_before_sharing();
}

/// The peer has yet to acknowledge the FIN. No device may stay open for that.
fn root_dropped_while_ports_are_scarce() {
    Host::Ours.sysctl("ipv4/ip_local_port_range", "40000 40002");
    let (listener, is_deaf) = (peer_listener(), Cue::new());
    let child = Child::fork(|| {
        carried_by(Carrier::Sidewire);
        let ours = tcp().connected(peer_address());
        echo_once(&ours);
        is_deaf.take();
        carried_by(Carrier::Either);
        drop(ours);
        drop_root();
        let packet_sockets = read_hidden("/proc/thread-self/net/packet");
        see!(packet_sockets.lines().skip(1).count());
    });
    let peer = listener.accept().unwrap();
    ask_for_echo(&peer);
    peer.deafen();
    is_deaf.give();
    see!(child.wait());
}

fn root_dropped_before_exit_while_skipping() {
    root_dropped_before_exit();
}

/// The peer reads only once the process has been reaped, and its pipe has ended.
fn root_dropped_before_exit() {
    carried_by(Carrier::Kernel);
    let (lengths, telling) = new_pipe();
    let (child, peer) = subject(Descriptor::narrow, |ours| {
        drop_root();
        let sent = super::ending::fill_with_pattern(&ours);
        telling.write(&sent.to_ne_bytes()).unwrap();
        leave_at_once();
    });
    drop(telling);
    see!(child.wait());
    let sent = usize::from_ne_bytes(lengths.read_to_end().unwrap().0.try_into().unwrap());
    // The peer's last acknowledgments may come when nothing of sidewire's is left to take them.
    carried_by(Carrier::Either);
    see!(peer.read_to_end().map(|read| read.0 == pattern(sent)));
}

fn root_dropped_with_caps_kept() {
    call!(setenv(c"SIDEWIRE_KEEP_CAPS".as_ptr(), c"1".as_ptr(), 1)).unwrap();
    panic!("{:?}", as_sequel("keeping_caps").exec());
}

pub(super) fn keeping_caps() {
    expect_warning("keeps CAP_NET_BIND_SERVICE, CAP_NET_ADMIN");
    let (ours, peer) = connection();
    drop_root();
    is_accelerated(|| peer.deliver(b"unread", &ours));
    is_with_the_kernel(|| see!(Child::fork(|| see!(echo_once(&ours))).wait()));
    see!((peer.read(9), transfer(&ours, &peer, 100_000)));
    becomes_accelerated(|| exchange(&ours, &peer));
    see!((ours.close(), peer.read_to_end()));
}
