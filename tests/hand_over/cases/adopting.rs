//! A connection that a kernel listener accepted moves into sidewire.

use super::states::{queue_connections, see_options, set_options};
use crate::causes;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    FAMILIES: [from_a_shared_listener, from_reuse_port_listeners, in_pre_forked_workers,
        in_a_child_for_each_connection, with_bytes_queued, with_the_listeners_options, then_closed,
        then_reset_by_the_peer, half_closed_before_accept, reset_before_accept, listener_closed_first,
        listener_returns_to_the_parent, graceful_restart],
    IPV4: [not_over_loopback, not_with_an_unsupported_option],
}

fn reuse_port_listener() -> Descriptor {
    carried_by(Carrier::Either);
    let socket = tcp().with(SOL_SOCKET, SO_REUSEPORT, 1);
    socket.listening(wildcard(OUR_PORT))
}

fn adopted(listener: &Descriptor) -> (Descriptor, Descriptor) {
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    becomes_accelerated(|| exchange(&ours, &peer));
    (ours, peer)
}

fn from_a_shared_listener() {
    let listener = listener();
    carried_by(Carrier::Either);
    let _shared = causes::fork(&listener);
    let (ours, peer) = adopted(&listener);
    is_accelerated(|| {
        see!((
            ours.name(),
            ours.peer_name(),
            ours.state(),
            ours.readiness()
        ));
        see!(transfer(&ours, &peer, 1 << 20));
        see!(transfer(&peer, &ours, 1 << 20));
    });
}

fn from_reuse_port_listeners() {
    let listeners = [(); 2].map(|()| reuse_port_listener().nonblocking());
    let mut shares = [0; 2];
    let connections = [(); 40].map(|()| {
        let peer = peer_client();
        let entries = listeners.each_ref().map(|listener| (listener.fd, POLLIN));
        let chosen = usize::from(poll_all(&entries, -1).unwrap().1[0].bits == 0);
        shares[chosen] += 1;
        (listeners[chosen].accept().unwrap(), peer)
    });
    see!(shares.map(|share| share > 0));
    becomes_accelerated(|| {
        connections
            .iter()
            .for_each(|(ours, peer)| exchange(ours, peer))
    });
}

fn in_pre_forked_workers() {
    let listener = listener();
    carried_by(Carrier::Either);
    let workers = [(); 2].map(|()| Child::fork(|| echo_to_the_end(&listener.accept().unwrap())));
    let peers = [(); 2].map(|()| peer_client());
    becomes_accelerated(|| peers.iter().for_each(ask_for_echo));
    see!(peers.each_ref().map(|peer| peer.shutdown(SHUT_WR)));
    see!((
        workers.map(Child::wait),
        peers.map(|peer| peer.read_to_end())
    ));
}

fn in_a_child_for_each_connection() {
    let listener = listener();
    let served = [(); 3].map(|()| {
        let (peer, ours) = (peer_client(), listener.accept().unwrap());
        carried_by(Carrier::Either);
        (Child::fork(|| echo_to_the_end(&ours)), peer)
    });
    becomes_accelerated(|| served.iter().for_each(|(_, peer)| ask_for_echo(peer)));
    for (child, peer) in served {
        see!((peer.shutdown(SHUT_WR), child.wait(), peer.read_to_end()));
    }
}

fn with_bytes_queued() {
    let listener = reuse_port_listener();
    let peer = peer_client();
    let coming = peer.fill();
    let ours = listener.accept().unwrap();
    await_adoption(&ours);
    see!(ours.read_exactly(coming.0.len()) == coming);
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn with_the_listeners_options() {
    let listener = reuse_port_listener();
    set_options(&listener);
    let peer = peer_client();
    listener.await_event(POLLIN);
    let (ours, _) = listener.accept_with(SOCK_NONBLOCK | SOCK_CLOEXEC).unwrap();
    becomes_accelerated(|| exchange(&ours, &peer));
    is_accelerated(|| see_options(&ours, &peer));
}

fn then_closed() {
    let (ours, peer) = adopted(&reuse_port_listener());
    is_accelerated(|| see!((ours.write(b"last"), ours.close(), peer.read_to_end())));
}

fn then_reset_by_the_peer() {
    let (ours, peer) = adopted(&reuse_port_listener());
    is_accelerated(|| {
        peer.reset();
        see!((ours.read(9), ours.read(9), ours.events()));
    });
}

fn listener_closed_first() {
    let listener = reuse_port_listener();
    let (ours, peer) = adopted(&listener);
    drop(listener);
    see!(peer_tcp().connect(our_address()));
    is_accelerated(|| see!(transfer(&peer, &ours, 100_000)));
}

/// An accelerated stretch, for a case whose own connection may stay with the kernel.
fn start_accelerated() -> (Descriptor, Descriptor) {
    let (ours, peer) = connected_datagram_pair();
    exchange(&ours, &peer);
    (ours, peer)
}

fn half_closed_before_accept() {
    let (_pair, listener) = (start_accelerated(), reuse_port_listener());
    let [peer] = queue_connections();
    peer.shutdown(SHUT_WR).unwrap();
    eventually(|| peer.state() == FIN_WAIT_2);
    let ours = listener.accept().unwrap();
    see!((ours.events(), ours.read_to_end()));
    see!((ours.write(b"reply"), ours.close(), peer.read_to_end()));
}

fn reset_before_accept() {
    let (_pair, listener) = (start_accelerated(), reuse_port_listener());
    let [peer] = queue_connections();
    peer.reset();
    flush_link();
    let ours = listener.accept().unwrap();
    see!((ours.events(), ours.read(9), ours.read(9), ours.read(9)));
}

fn not_over_loopback() {
    let listener = reuse_port_listener();
    let client = Host::Ours.tcp().connected(LOOPBACK.port(OUR_PORT));
    let ours = listener.accept().unwrap();
    pause_ms(150);
    is_with_the_kernel(|| see!(transfer(&client, &ours, 100_000)));
}

fn not_with_an_unsupported_option() {
    let listener = reuse_port_listener().with(SOL_SOCKET, SO_MARK, 7);
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    pause_ms(150);
    is_with_the_kernel(|| exchange(&ours, &peer));
    see!(ours.get(SOL_SOCKET, SO_MARK));
}

/// The parent comes to hold the listener alone, and must not take the port from the connection.
fn listener_returns_to_the_parent() {
    let (listener, adopted) = (listener(), Cue::new());
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    carried_by(Carrier::Either);
    let child = Child::fork(|| {
        await_first_adoption(&ours);
        call!(close(listener.fd)).unwrap();
        adopted.give();
        echo_to_the_end(&ours);
    });
    drop(ours);
    adopted.take();
    see!(listener.poll(POLLIN, 200));
    becomes_accelerated(|| ask_for_echo(&peer));
    let (later_peer, later) = (peer_client(), listener.accept().unwrap());
    becomes_accelerated(|| {
        exchange(&later, &later_peer);
        ask_for_echo(&peer);
    });
    see!((peer.shutdown(SHUT_WR), child.wait(), peer.read_to_end()));
}

/// The old server has closed its listener and still serves a connection when the new one listens.
fn graceful_restart() {
    let reusing = |socket: Descriptor| socket.with(SOL_SOCKET, SO_REUSEADDR, 1);
    let listening = Cue::new();
    let old = Child::fork(|| {
        let listener = reusing(tcp()).listening(wildcard(OUR_PORT));
        listening.give();
        let ours = listener.accept().unwrap();
        drop(listener);
        echo_to_the_end(&ours);
    });
    listening.take();
    let old_peer = peer_client();
    ask_for_echo(&old_peer);
    carried_by(Carrier::Either);
    let listener = reusing(tcp()).listening(wildcard(OUR_PORT));
    ask_for_echo(&old_peer);
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    see!(transfer(&peer, &ours, 10_000));
    becomes_accelerated(|| ask_for_echo(&old_peer));
    see!((
        old_peer.shutdown(SHUT_WR),
        old.wait(),
        old_peer.read_to_end()
    ));
}
