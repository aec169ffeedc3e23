//! A child's copy of a socket moves it only once it is used, or once the parent lets go of its own.

use super::sequels::INHERITED;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    CONNECTIONS: [only_the_used_one_moves, parent_closes_first, parent_exits_first, parent_is_killed,
        child_closes_first, used_by_a_new_program],
    IPV4: [used_by_a_grandchild_after_its_parent_has_gone, used_by_many_children, used_through_a_duplicate,
        number_is_reused_by_the_parent, parent_moves_it_to_another_number, made_after_the_fork,
        closed_beside_a_program_that_lacks_it, closed_beside_a_program_that_has_it,
        waited_on_in_an_inherited_set, more_children_than_channels,
        listener_leaves_its_connections_accelerated, inheritable_only_in_a_vfork_child,
        inheritable_only_during_a_spawn, used_while_the_parent_is_suspended, answered_before_a_fork,
        set_made_after_the_fork, program_is_looked_for_in_vain, added_to_a_set_that_a_child_waits_on,
        used_by_a_child_that_may_open_nothing, error_goes_with_a_datagram_socket,
        vfork_child_outlives_an_exit],
}

/// A child that does `work` when it is told to, and then ends.
struct Waiting(Child, Cue);

impl Waiting {
    fn fork(work: impl FnOnce()) -> Self {
        let go = Cue::new();
        let child = Child::fork(|| {
            go.take();
            work();
        });
        Self(child, go)
    }

    fn finish(self) -> c_int {
        self.1.give();
        self.0.wait()
    }
}

fn only_the_used_one_moves() {
    let ((used, used_peer), (unused, unused_peer)) = (connection(), connection());
    let (datagrams, datagram_peer) = connected_datagram_pair();
    let has_written = Cue::new();
    let child = Waiting::fork(|| {
        used.write(b"child").unwrap();
        has_written.give();
        call!(pause()).unwrap();
    });
    exchange(&used, &used_peer);
    carried_by(Carrier::Either);
    child.1.give();
    has_written.take();
    see!(used_peer.read(9));
    is_with_the_kernel(|| exchange(&used, &used_peer));
    await_acknowledged(&used);
    await_acknowledged(&used_peer);
    is_accelerated(|| {
        exchange(&unused, &unused_peer);
        exchange(&datagrams, &datagram_peer);
    });
    child.0.kill();
}

fn parent_closes_first() {
    let (ours, peer) = connection();
    peer.deliver(b"unread", &ours);
    let child = Waiting::fork(|| see!((ours.read(9), ours.write(b"child"))));
    see!(ours.write(b"parent "));
    carried_by(Carrier::Kernel);
    drop(ours);
    see!((peer.read_exactly(7), peer.poll(POLLIN, 50)));
    see!((child.finish(), peer.read_to_end()));
}

/// The owner meets its `end`, and its child then writes.
fn outlived(end: fn(), work: fn(&Descriptor)) -> (Descriptor, c_int) {
    let (go, is_done) = (Cue::new(), Cue::new());
    let (owner, peer) = subject(std::convert::identity, |ours| {
        ours.write(b"parent ").unwrap();
        let _child = Child::fork(|| {
            call!(alarm(60)).unwrap();
            go.take();
            work(&ours);
            is_done.give();
        });
        carried_by(Carrier::Either);
        end();
    });
    let status = owner.wait();
    go.give();
    is_done.take();
    (peer, status)
}

fn parent_exits_first() {
    let (peer, status) = outlived(|| leave_at_once(), |ours| see!(ours.write(b"child")));
    see!((status, peer.read_to_end()));
}

/// The child's connection may have ended, but the peer's stream has no gap.
fn parent_is_killed() {
    let die = || _ = call!(raise(SIGKILL));
    let (peer, status) = outlived(die, |ours| _ = ours.send(b"child", MSG_NOSIGNAL));
    let Bytes(stream) = peer.read_to_end().unwrap();
    see!((
        status,
        [&b"parent "[..], b"parent child"].contains(&&stream[..])
    ));
}

fn child_closes_first() {
    let (ours, peer) = connection();
    see!(Waiting::fork(|| _ = call!(close(ours.fd))).finish());
    exchange(&ours, &peer);
    see!((ours.close(), peer.read_to_end()));
}

/// It reads a line from its standard input first.
fn used_by_a_new_program() {
    let ((ours, peer), (input, typing)) = (connection(), new_pipe());
    call!(dup2(ours.fd, INHERITED)).unwrap();
    let program = as_sequel("echo_when_told");
    let child = Child::spawn(&program, &[(input.fd, STDIN_FILENO)]);
    pause_ms(100);
    exchange(&ours, &peer);
    peer.deliver(b"unread", &ours);
    carried_by(Carrier::Kernel);
    typing.write(b"\n").unwrap();
    see!((peer.read(9), peer.shutdown(SHUT_WR), child.wait()));
}

fn used_by_a_grandchild_after_its_parent_has_gone() {
    let ((ours, peer), go) = (connection(), Cue::new());
    let start = || {
        let _orphan = Child::fork(|| _ = (go.take(), ours.write(b"orphan")));
    };
    see!(Child::fork(start).wait());
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    go.give();
    see!(peer.read(9));
}

fn used_by_many_children() {
    let (ours, peer) = connection();
    let children = [(); 20].map(|()| Waiting::fork(|| _ = ours.write(b"x").unwrap()));
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    children.iter().for_each(|child| child.1.give());
    see!((children.map(|child| child.0.wait()), peer.read_exactly(20)));
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn used_through_a_duplicate() {
    let (ours, peer) = connection();
    let child = Waiting::fork(|| {
        let copy = ours.duplicate();
        call!(close(ours.fd)).unwrap();
        see!(copy.write(b"copy"));
    });
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!((child.finish(), peer.read(9)));
}

fn number_is_reused_by_the_parent() {
    let (ours, peer) = connection();
    let (number, child) = (ours.fd, Waiting::fork(|| see!(ours.write(b"child"))));
    let (next, next_peer) = connection();
    carried_by(Carrier::Either);
    call!(dup2(next.fd, number)).unwrap();
    see!((child.finish(), peer.read_to_end()));
    assert!(!under_sidewire() || !kernel_has_connection(number));
    exchange(&ours, &next_peer);
}

fn parent_moves_it_to_another_number() {
    let (ours, peer) = connection();
    let (child, copy) = (
        Waiting::fork(|| see!(ours.write(b"child"))),
        ours.duplicate(),
    );
    carried_by(Carrier::Either);
    drop(ours);
    see!((child.finish(), peer.read(9)));
    becomes_accelerated(|| exchange(&copy, &peer));
}

fn made_after_the_fork() {
    let _earlier = connection();
    let child = Waiting::fork(|| ());
    let (ours, peer) = connection();
    see!((ours.write(b"last"), ours.close(), peer.read_to_end()));
    see!(child.finish());
}

fn sleeper() -> Child {
    Child::spawn(&Arguments::of(&["/bin/sleep", "600"]), &[])
}

fn closed_beside_a_program_that_lacks_it() {
    let (ours, peer) = connection();
    let (ours, child) = (close_on_exec(ours), sleeper());
    see!((ours.write(b"last"), ours.close(), peer.read_to_end()));
    child.kill();
}

fn closed_beside_a_program_that_has_it() {
    let ((ours, peer), child) = (connection(), sleeper());
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    see!((ours.close(), peer.poll(POLLIN, 50)));
    child.kill();
    see!(peer.read_to_end());
}

fn waited_on_in_an_inherited_set() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    let child = Waiting::fork(|| see!((epoll.wait(), ours.read(9), epoll.now())));
    peer.deliver(b"unread", &ours);
    carried_by(Carrier::Either);
    see!((child.finish(), epoll.now()));
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn more_children_than_channels() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let limit = rlimit {
        rlim_cur: 640,
        rlim_max: 640,
    };
    call!(setrlimit(RLIMIT_NOFILE, &limit)).unwrap();
    let go = Cue::new();
    let children = [(); 100].map(|()| Child::fork(|| _ = (go.take(), ours.write(b"x").unwrap())));
    children.iter().for_each(|_| go.give());
    see!((
        children.map(Child::wait) == [0; 100],
        peer.read_exactly(100)
    ));
}

fn listener_leaves_its_connections_accelerated() {
    let listener = listener();
    let pairs = [(); 5].map(|()| (peer_client(), listener.accept().unwrap()));
    let is_used = Cue::new();
    let child = Child::fork(|| _ = (use_all([listener.fd]), is_used.give(), call!(pause())));
    is_used.take();
    see!(
        pairs
            .each_ref()
            .map(|(peer, ours)| transfer(ours, peer, 10_000))
    );
    child.kill();
}

/// `start` gives the program a socket that is close-on-exec before and afterwards.
fn inheritable_only_in(start: fn(&Descriptor, &Arguments) -> Child) {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    let ours = close_on_exec(ours);
    let script = format!("sleep 0.3; printf late >&{}", ours.fd);
    let child = start(&ours, &Arguments::of(&["/bin/sh", "-c", &script]));
    drop(ours);
    see!((child.wait(), peer.read_to_end()));
}

fn inheritable_only_in_a_vfork_child() {
    inheritable_only_in(|ours, program| {
        Child::vfork(&|| _ = (ours.fcntl(F_SETFD, 0), program.exec()))
    });
}

fn inheritable_only_during_a_spawn() {
    inheritable_only_in(|ours, program| {
        ours.fcntl(F_SETFD, 0).unwrap();
        (Child::spawn(program, &[]), ours.fcntl(F_SETFD, FD_CLOEXEC)).0
    });
}

fn used_while_the_parent_is_suspended() {
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    match call!(syscall(
        SYS_clone,
        CLONE_VFORK | SIGCHLD,
        0usize,
        0usize,
        0usize,
        0usize
    ))
    .unwrap()
    {
        0 => {
            ours.write(b"child").unwrap();
            leave_at_once()
        }
        child => see!((Child(child as pid_t).wait(), peer.read(9))),
    }
}

/// That is no server which forks for each connection.
fn answered_before_a_fork() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let child = Waiting::fork(|| ());
    drop(ours);
    see!((child.finish(), peer.read_to_end()));
    peer.reset();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    assert!(!under_sidewire() || !kernel_has_connection(ours.fd));
    exchange(&ours, &peer);
}

fn set_made_after_the_fork() {
    let (ours, peer) = connection();
    let child = Waiting::fork(|| ());
    drop(Epoll::watching(&ours, EPOLLIN));
    exchange(&ours, &peer);
    see!(child.finish());
}

fn program_is_looked_for_in_vain() {
    let (ours, peer) = connection();
    let missing = Arguments::of(&["/nowhere/sleep", "600"]);
    see!(missing.exec());
    let sleep = Arguments::of(&["/bin/sleep", "600"]);
    let child = Child::vfork(&|| _ = (missing.exec(), sleep.exec()));
    exchange(&ours, &peer);
    child.kill();
}

fn added_to_a_set_that_a_child_waits_on() {
    let ((ours, peer), epoll, has_looked) = (connection(), Epoll::new(), Cue::new());
    let child = Child::fork(|| see!((epoll.now(), has_looked.give(), epoll.wait(), ours.read(9))));
    has_looked.take();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    epoll.add(&ours, EPOLLIN, 7).unwrap();
    peer.write(b"late").unwrap();
    see!(child.wait());
}

fn used_by_a_child_that_may_open_nothing() {
    let pairs = [(); 10].map(|()| connection());
    let none = rlimit {
        rlim_cur: 0,
        rlim_max: 0,
    };
    carried_by(Carrier::Kernel);
    let child = Child::fork(|| {
        call!(setrlimit(RLIMIT_NOFILE, &none)).unwrap();
        (pairs.iter()).for_each(|(ours, _)| _ = ours.write(b"child").unwrap());
        leave_at_once();
    });
    see!((child.wait(), pairs.each_ref().map(|it| it.1.read(9))));
}

fn error_goes_with_a_datagram_socket() {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    drop(peer);
    ours.write(b"refused").unwrap();
    pause_ms(100);
    see!(Child::fork(|| see!(ours.recv_now())).wait());
}

/// The exit keeps our lock, in memory that the child still runs on.
fn vfork_child_outlives_an_exit() {
    let (has_started, go, is_done) = (Cue::new(), Cue::new(), Cue::new());
    let owner = Child::fork(|| {
        let (ours, peer) = connected_datagram_pair();
        exchange(&ours, &peer);
        let work = || {
            call!(alarm(60)).unwrap();
            has_started.give();
            go.take();
            let _ = call!(recv(ours.fd, null_mut(), 0, MSG_DONTWAIT));
            is_done.give();
        };
        together(
            || Child::vfork(&work).0,
            || {
                has_started.take();
                leave_at_once()
            },
        );
    });
    see!((owner.wait(), go.give(), is_done.take()));
}
