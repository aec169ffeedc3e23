//! A process that a signal kills: its peer gets all that it wrote, and then the close.

use super::ending::{delivers, fill_with_pattern};
use crate::children::*;
use crate::kit::*;

cases! {
    CONNECTIONS: [killed_with_bytes_unsent, closed_before_the_kill, shut_down_before_the_kill,
        killed_when_idle, killed_with_bytes_lost, killed_with_bytes_unread, killed_after_the_peers_fin,
        killed_where_repair_is_refused],
    FIREWALLED_CONNECTIONS: [killed_behind_the_firewall, killed_while_a_child_holds_it,
        killed_together_with_its_child, child_ends_during_the_delivery],
    IPV4: [terminated_after_fifty_orders, killed_with_large_buffers, killed_with_a_linger_of_zero,
        killed_after_its_fin_was_acknowledged, killed_while_the_peer_acknowledges,
        successor_listens_while_bytes_are_delivered, killed_halfway_through_a_hand_back,
        killed_with_bytes_unread_where_repair_is_refused, killed_with_bytes_lost_where_repair_is_refused],
}

fn die_of(signal: c_int) {
    call!(kill(getpid(), signal)).unwrap();
}

fn die(_open: Descriptor) {
    die_of(SIGKILL);
}

/// As without `CAP_NET_ADMIN`, on which no driver of the lab runs. The guardian inherits the filter.
fn refusing_repair(socket: Descriptor) -> Descriptor {
    let refusal = SECCOMP_RET_ERRNO | EPERM as u32;
    sidewire_tests::seccomp::intercept(SYS_setsockopt, TCP_REPAIR, refusal);
    socket
}

fn killed_with_bytes_unsent() {
    delivers(Descriptor::narrow, die);
}

fn killed_with_large_buffers() {
    delivers(std::convert::identity, die);
}

fn killed_where_repair_is_refused() {
    delivers(refusing_repair, die);
}

fn killed_behind_the_firewall() {
    delivers(Descriptor::narrow, die);
}

/// The child has the frozen socket, so the kernel cannot be given another for the connection.
fn killed_while_a_child_holds_it() {
    let (output, input) = new_pipe();
    let (child, peer) = subject(Descriptor::narrow, |ours| {
        let _holder = Child::fork(|| pause_ms(1500));
        let sent = fill_with_pattern(&ours);
        input.write(&sent.to_ne_bytes()).unwrap();
        carried_by(Carrier::Either);
        die(ours);
    });
    drop(input);
    see!(child.wait());
    let sent = usize::from_ne_bytes(output.read_exactly(8).0.try_into().unwrap());
    see!(peer.read_to_end().map(|read| read.0 == pattern(sent)));
    output.read_to_end().unwrap();
}

/// The child lets go of the frozen socket while the peer is reading.
fn killed_together_with_its_child() {
    delivers(std::convert::identity, |ours| {
        let _holder = Child::fork(|| _ = (pause_ms(10), die_of(SIGKILL)));
        die(ours);
    });
}

/// An outgoing connection's peer speaks just after the child has let go of the frozen socket.
fn child_ends_during_the_delivery() {
    let ((output, input), go) = (new_pipe(), Cue::new());
    let (child, peer) = subject(Descriptor::narrow, |ours| {
        let _holder = Child::fork(|| _ = (go.take(), call!(close(ours.fd)), input.write(b".")));
        let sent = fill_with_pattern(&ours);
        input.write(&sent.to_ne_bytes()).unwrap();
        carried_by(Carrier::Either);
        die(ours);
    });
    see!(child.wait());
    let sent = usize::from_ne_bytes(output.read_exactly(8).0.try_into().unwrap());
    pause_ms(300);
    go.give();
    output.read(1).unwrap();
    // See docs/security.md: no listener can cover a server's port meanwhile.
    pause_ms(if variant().accepts { 200 } else { 0 });
    see!(peer.read_to_end().map(|read| read.0 == pattern(sent)));
}

fn closed_before_the_kill() {
    delivers(Descriptor::narrow, |ours| {
        see!(ours.close());
        die_of(SIGKILL);
    });
}

fn shut_down_before_the_kill() {
    delivers(Descriptor::narrow, |ours| {
        see!(ours.shutdown(SHUT_WR));
        die(ours);
    });
}

/// The kernel's socket has some of the bytes by then, and is out of repair mode.
fn killed_halfway_through_a_hand_back() {
    delivers(Descriptor::narrow, |ours| {
        let death = SECCOMP_RET_KILL_PROCESS;
        sidewire_tests::seccomp::intercept_value(SYS_sendmsg, 0, ours.fd, death);
        let _ = ours.set(SOL_SOCKET, SO_MARK, 7);
        let _ = ours.send_message(Message::of(&[b""]), 0);
    });
}

/// The peer of a process that has run `last` and been killed. `prepare` comes first, on the peer.
fn after_death(
    set_up: fn(Descriptor) -> Descriptor,
    prepare: impl FnOnce(&Descriptor),
    last: impl FnOnce(&Descriptor),
) -> Descriptor {
    super::ending::after(set_up, prepare, last, || die_of(SIGKILL))
}

const PLAIN: fn(Descriptor) -> Descriptor = std::convert::identity;

fn killed_when_idle() {
    let peer = after_death(PLAIN, |_| (), |ours| see!(ours.write(b"goodbye")));
    see!((peer.read_to_end(), peer.shutdown(SHUT_WR)));
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

fn terminated_after_fifty_orders() {
    let peer = after_death(PLAIN, Descriptor::deafen, |ours| {
        ours.set(IPPROTO_TCP, TCP_NODELAY, 1).unwrap();
        (pattern(5000).chunks(100)).for_each(|order| assert_eq!(ours.write(order), Ok(100)));
        carried_by(Carrier::Either);
        die_of(SIGTERM);
    });
    peer.hear_again();
    see!(peer.read_to_end());
}

fn with_bytes_lost(set_up: fn(Descriptor) -> Descriptor) {
    let write = |ours: &Descriptor| see!(ours.write(&pattern(5000)));
    let peer = after_death(set_up, Descriptor::deafen, write);
    pause_ms(100);
    peer.hear_again();
    see!(peer.read_to_end());
}

fn killed_with_bytes_lost() {
    with_bytes_lost(PLAIN);
}

fn killed_with_bytes_lost_where_repair_is_refused() {
    with_bytes_lost(refusing_repair);
}

fn with_bytes_unread(set_up: fn(Descriptor) -> Descriptor) {
    let send = |peer: &Descriptor| see!(peer.write(b"unread"));
    let peer = after_death(set_up, send, |ours| {
        ours.await_unread(6);
        see!(ours.write(b"cancel"));
    });
    peer.await_event(POLLHUP);
    see!((peer.read(9), peer.read(9)));
}

fn killed_with_bytes_unread() {
    with_bytes_unread(PLAIN);
}

fn killed_with_bytes_unread_where_repair_is_refused() {
    with_bytes_unread(refusing_repair);
}

fn killed_with_a_linger_of_zero() {
    let peer = after_death(PLAIN, |_| (), |ours| ours.set_linger(0));
    see!(peer.read_to_end());
}

fn killed_after_the_peers_fin() {
    let end = |peer: &Descriptor| see!(peer.shutdown(SHUT_WR));
    let peer = after_death(PLAIN, end, |ours| see!((ours.read(1), ours.write(b"last"))));
    see!(peer.read_to_end());
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

fn killed_after_its_fin_was_acknowledged() {
    let finish = |ours: &Descriptor| {
        see!((ours.write(b"last"), ours.shutdown(SHUT_WR)));
        eventually(|| ours.unacknowledged() == Ok(0));
    };
    let peer = after_death(PLAIN, |_| (), finish);
    pause_ms(50);
    see!((peer.read_to_end(), peer.shutdown(SHUT_WR)));
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

/// No segment may reach a kernel that does not know the connection yet.
fn killed_while_the_peer_acknowledges() {
    let (lengths, telling) = new_pipe();
    let (child, peer) = subject(PLAIN, |ours| {
        let sent = fill_with_pattern(&ours);
        carried_by(Carrier::Either);
        telling.write(&sent.to_ne_bytes()).unwrap();
        die(ours);
    });
    let sent = usize::from_ne_bytes(lengths.read_exactly(8).0.try_into().unwrap());
    see!(peer.read_to_end().map(|read| read.0 == pattern(sent)));
    see!(child.wait());
}

fn successor_listens_while_bytes_are_delivered() {
    super::privileges::succeeds(|| die_of(SIGKILL));
}
