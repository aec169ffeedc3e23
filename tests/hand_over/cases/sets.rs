//! An epoll set that two processes use reports every member to both, also one that only one of them holds.

use super::sequels::INHERITED;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    IPV4: [parent_adds_a_new_connection, parent_had_no_socket_at_the_fork, parent_connects_a_member,
        parent_adds_to_an_inner_set, child_adds_a_new_connection, new_program_waits, new_program_adds,
        passed_to_another_process, only_held_by_a_child, child_has_another_set, child_has_another_set_without_kcmp,
        child_uses_another_set, only_held_by_a_new_program, new_program_inherits_only_the_set,
        child_changes_a_member, child_adds_a_member_and_ends, fired_one_shot_stays_fired],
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
    inherited_set()
}

pub(super) fn wait_on_the_set() {
    assert_eq!(inherited_set().wait().unwrap()[0].0, 7);
    leave_at_once();
}

fn new_program_waits() {
    let epoll = set_for_a_program();
    let child = Child::spawn(&as_sequel("wait_on_the_set"), &[]);
    carried_by(Carrier::Either);
    let (ours, peer) = new_member(&epoll);
    eventually(|| !under_sidewire() || kernel_has_connection(ours.fd));
    carried_by(Carrier::Kernel);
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
    carried_by(Carrier::Kernel);
    let child = Child::spawn(&as_sequel("add_to_the_set"), &[]);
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

/// A child has used the set, and then started afresh as event loops do.
fn beside_another_set(work: fn(&Epoll)) {
    let (epoll, is_ready) = (Epoll::new(), Cue::new());
    let child = Child::fork(|| {
        epoll.now();
        call!(dup2(Epoll::new().0.fd, epoll.0.fd)).unwrap();
        is_ready.give();
        call!(pause()).unwrap();
    });
    is_ready.take();
    work(&epoll);
    child.kill();
}

fn becomes_ours(epoll: &Epoll) {
    carried_by(Carrier::Either);
    let (ours, peer) = new_member(epoll);
    pause_ms(50);
    becomes_accelerated(|| exchange(&ours, &peer));
    see!((peer.write(b"ours"), epoll.wait()));
}

fn child_has_another_set() {
    beside_another_set(becomes_ours);
}

fn child_has_another_set_without_kcmp() {
    sidewire_tests::seccomp::refuse(SYS_kcmp, EPERM);
    beside_another_set(becomes_ours);
}

fn child_uses_another_set() {
    let (epoll, other) = (Epoll::new(), Epoll::new());
    let (has_looked, go) = (Cue::new(), Cue::new());
    let child = Child::fork(|| _ = (other.now(), has_looked.give(), go.take()));
    has_looked.take();
    let (ours, peer) = new_member(&epoll);
    pause_ms(50);
    see!((peer.write(b"ours"), epoll.wait(), ours.read(9)));
    see!((go.give(), child.wait()));
}

fn only_held_by_a_new_program() {
    let (epoll, sleep) = (Epoll::new(), Arguments::of(&["/bin/sleep", "600"]));
    let children = [Child::spawn(&sleep, &[]), Child::fork(|| _ = sleep.exec())];
    let (ours, peer) = new_member(&epoll);
    pause_ms(50);
    see!((peer.write(b"ours"), epoll.wait(), ours.read(9)));
    children.into_iter().for_each(Child::kill);
}

fn new_program_inherits_only_the_set() {
    let epoll = set_for_a_program();
    let (ours, peer) = new_member(&epoll);
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    call!(close_range(
        INHERITED as c_uint + 1,
        !0,
        CLOSE_RANGE_CLOEXEC as c_int
    ))
    .unwrap();
    let (ours, peer) = (close_on_exec(ours), close_on_exec(peer));
    peer.deliver(b"late", &ours);
    see!(Child::spawn(&as_sequel("wait_on_the_set"), &[]).wait());
    see!(ours.read(9));
    becomes_accelerated(|| exchange(&ours, &peer));
}

/// Sees what the set reports once the connection is accelerated again.
fn after_a_child(
    epoll: &Epoll,
    (ours, peer): (Descriptor, Descriptor),
    work: impl FnOnce(&Descriptor),
) {
    carried_by(Carrier::Either);
    Child::fork(|| work(&ours)).wait();
    becomes_accelerated(|| exchange(&ours, &peer));
    peer.deliver(b"more", &ours);
    see!(epoll.now());
}

fn child_changes_a_member() {
    let epoll = Epoll::new();
    after_a_child(&epoll, new_member(&epoll), |ours| {
        see!(epoll.modify(ours, EPOLLOUT, 9))
    });
}

fn child_adds_a_member_and_ends() {
    let epoll = Epoll::new();
    after_a_child(&epoll, connection(), |ours| {
        see!(epoll.add(ours, EPOLLIN, 9))
    });
}

fn fired_one_shot_stays_fired() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLONESHOT);
    see!((peer.write(b"once"), epoll.wait(), ours.read(9)));
    after_a_child(&epoll, (ours, peer), |ours| use_all([ours.fd]));
}
