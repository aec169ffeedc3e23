//! An epoll set that two processes use reports every member to both, also one that only one of them holds.

use super::sequels::INHERITED;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    IPV4: [parent_adds_a_new_connection, parent_had_no_socket_at_the_fork, parent_connects_a_member,
        parent_adds_to_an_inner_set, child_adds_a_new_connection, new_program_waits, new_program_adds,
        passed_to_another_process, only_held_by_a_child, child_has_another_set],
}

/// A child that has used the set, and waits on it when it is told to. It then lives on.
fn waiter(epoll: &Epoll) -> impl FnOnce() -> Child + use<> {
    let (go, is_done) = (Cue::new(), Cue::new());
    let child = Child::fork(|| {
        see!((epoll.now(), is_done.give(), go.take(), epoll.wait()));
        is_done.give();
        call!(pause()).unwrap();
    });
    is_done.take();
    move || (go.give(), is_done.take(), child).2
}

/// `join` gives a connection that the set watches, and its peer.
fn reports_to_a_child(join: fn(&Epoll) -> (Descriptor, Descriptor)) {
    let epoll = Epoll::new();
    let wait = waiter(&epoll);
    carried_by(Carrier::Either);
    let (ours, peer) = join(&epoll);
    peer.deliver(b"late", &ours);
    let child = wait();
    see!(ours.read(9));
    child.kill();
    becomes_accelerated(|| exchange(&ours, &peer));
    peer.write(b"ours").unwrap();
    see!(epoll.wait());
}

fn new_member(epoll: &Epoll) -> (Descriptor, Descriptor) {
    let (ours, peer) = connection();
    epoll.add(&ours, EPOLLIN, 7).unwrap();
    (ours, peer)
}

fn parent_adds_a_new_connection() {
    let _earlier = udp().bound(wildcard(OUR_PORT + 1));
    reports_to_a_child(new_member);
}

fn parent_had_no_socket_at_the_fork() {
    reports_to_a_child(new_member);
}

fn parent_connects_a_member() {
    reports_to_a_child(|epoll| {
        let (ours, listener) = (tcp(), peer_tcp().listening(peer_address()));
        epoll.add(&ours, EPOLLIN, 7).unwrap();
        (ours.connected(peer_address()), listener.accept().unwrap())
    });
}

fn parent_adds_to_an_inner_set() {
    reports_to_a_child(|epoll| {
        let inner = std::mem::ManuallyDrop::new(Epoll::new());
        epoll.add(&inner.0, EPOLLIN, 8).unwrap();
        new_member(&inner)
    });
}

fn child_adds_a_new_connection() {
    let (epoll, is_seen) = (Epoll::new(), Cue::new());
    carried_by(Carrier::Kernel);
    let child = Child::fork(|| {
        let (ours, peer) = new_member(&epoll);
        peer.write(b"late").unwrap();
        is_seen.take();
        see!(ours.read(9));
    });
    see!((epoll.wait(), is_seen.give(), child.wait()));
}

fn inherited_set() -> Epoll {
    Epoll(Descriptor::own(INHERITED.into()))
}

fn set_for_a_program() -> Epoll {
    call!(dup2(Epoll::new().0.fd, INHERITED)).unwrap();
    carried_by(Carrier::Kernel);
    inherited_set()
}

pub(super) fn wait_on_the_set() {
    assert_eq!(inherited_set().wait().unwrap()[0].0, 7);
    leave_at_once();
}

fn new_program_waits() {
    let epoll = set_for_a_program();
    let child = Child::spawn(&Arguments::sequel("wait_on_the_set"), &[]);
    let (ours, peer) = new_member(&epoll);
    peer.write(b"late").unwrap();
    see!((child.wait(), ours.read(9)));
}

pub(super) fn add_to_the_set() {
    let (ours, epoll) = (tcp().connected(peer_address()), inherited_set());
    epoll.add(&ours, EPOLLIN, 7).unwrap();
    ours.poll(POLLRDHUP, 30_000).unwrap();
    leave_at_once();
}

fn new_program_adds() {
    let listener = close_on_exec(peer_tcp().listening(peer_address()));
    let epoll = set_for_a_program();
    let child = Child::spawn(&Arguments::sequel("add_to_the_set"), &[]);
    let peer = listener.accept().unwrap();
    peer.write(b"late").unwrap();
    see!((epoll.wait(), peer.close(), child.wait()));
}

fn passed_to_another_process() {
    let (sender, receiver) = socket_pair();
    let child = Child::fork(|| see!(Epoll(receiver.recv_descriptor()).wait()));
    let epoll = Epoll::new();
    let (ours, peer) = new_member(&epoll);
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    sender.send_descriptor(&epoll.0).unwrap();
    peer.write(b"late").unwrap();
    see!(child.wait());
}

fn only_held_by_a_child() {
    let epoll = Epoll::new();
    let child = Child::fork(|| _ = call!(pause()));
    let (ours, peer) = new_member(&epoll);
    see!((peer.write(b"ours"), epoll.wait(), ours.read(9)));
    child.kill();
}

/// As an event loop does that starts afresh in a child.
fn child_has_another_set() {
    let (epoll, is_ready) = (Epoll::new(), Cue::new());
    let child = Child::fork(|| {
        epoll.now();
        call!(dup2(Epoll::new().0.fd, epoll.0.fd)).unwrap();
        is_ready.give();
        call!(pause()).unwrap();
    });
    is_ready.take();
    let (ours, peer) = new_member(&epoll);
    see!((peer.write(b"ours"), epoll.wait(), ours.read(9)));
    child.kill();
}
