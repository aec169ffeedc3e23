//! Several sockets on one port: who may bind it, and who gets its datagrams.

use crate::kit::*;

cases! {
    FAMILIES: [reuse_address_after_close, reuse_address_rules],
    IPV4: [
        specific_beats_wildcard, connected_beats_unconnected, later_sharer_of_the_port,
        address_is_reusable_after_bind, port_is_reusable_after_bind, sharer_outlasts_the_option,
        later_sharer_of_a_flow,
    ],
}

/// A server closes first, so its port is in TIME-WAIT when it starts again.
fn reuse_address_after_close() {
    let reusing = || tcp().with(SOL_SOCKET, SO_REUSEADDR, 1);
    for _ in 0..2 {
        let listener = reusing().listening(wildcard(OUR_PORT));
        let peer = peer_client();
        drop((listener.accept(), listener));
        see!(peer.read(1));
    }
}

fn reuse_address_rules() {
    let reusing = || tcp().with(SOL_SOCKET, SO_REUSEADDR, 1);
    let (first, second) = (reusing().bound(our_address()), reusing());
    see!((second.bind(our_address()), tcp().bind(our_address())));
    see!((
        first.listen(1),
        second.listen(1),
        reusing().bind(our_address())
    ));
    let (peer, ours) = (peer_client(), first.accept().unwrap());
    drop((first, second));
    see!("a connection holds the port", tcp().bind(our_address()));
    let again = reusing().listening(our_address());
    let other = peer_client();
    exchange(&again.accept().unwrap(), &other);
    exchange(&ours, &peer);
}

fn reusable(address: Address) -> Descriptor {
    udp().with(SOL_SOCKET, SO_REUSEADDR, 1).bound(address)
}

/// The last to bind gets the datagrams, until it closes.
fn is_taken_over(ours: &Descriptor, option: c_int, meanwhile: impl FnOnce()) {
    carried_by(Carrier::Kernel);
    let later = Host::Ours.udp().with(SOL_SOCKET, option, 1);
    let (later, peer) = (
        later.bound(our_address()),
        peer_udp().connected(our_address()),
    );
    meanwhile();
    peer.write(b"the later one's").unwrap();
    see!((later.read(99), ours.recv_now()));
    drop(later);
    see!((peer.write(b"ours again"), ours.read(99)));
}

fn later_sharer_of_the_port() {
    for option in [SO_REUSEADDR, SO_REUSEPORT] {
        let ours = udp().with(SOL_SOCKET, option, 1).bound(wildcard(OUR_PORT));
        is_taken_over(&ours, option, || ());
    }
}

fn opened_after_bind(option: c_int) {
    let (ours, peer) = datagram_pair();
    see!((peer.write(b"alone"), ours.read(9)));
    carried_by(Carrier::Either);
    see!(ours.set(SOL_SOCKET, option, 1));
    is_taken_over(&ours, option, || ());
}

fn address_is_reusable_after_bind() {
    opened_after_bind(SO_REUSEADDR);
}

fn port_is_reusable_after_bind() {
    opened_after_bind(SO_REUSEPORT);
}

fn sharer_outlasts_the_option() {
    let ours = udp().bound(wildcard(OUR_PORT));
    see!(ours.set(SOL_SOCKET, SO_REUSEADDR, 1));
    is_taken_over(&ours, SO_REUSEADDR, || {
        see!(ours.set(SOL_SOCKET, SO_REUSEADDR, 0))
    });
}

fn later_sharer_of_a_flow() {
    carried_by(Carrier::Kernel);
    let ours = reusable(our_address()).connected(peer_address());
    let peer = peer_udp().bound(peer_address()).connected(our_address());
    exchange(&ours, &peer);
    let later = Host::Ours.udp().with(SOL_SOCKET, SO_REUSEADDR, 1);
    let later = later.bound(our_address()).connected(peer_address());
    see!((peer.write(b"x"), later.read(1), ours.recv_now()));
}

fn specific_beats_wildcard() {
    carried_by(Carrier::Kernel);
    let (specific, any) = (reusable(our_address()), reusable(wildcard(OUR_PORT)));
    let peer = peer_udp().connected(our_address());
    peer.write(b"one").unwrap();
    see!((specific.read(9), any.recv_now()));
    let latest = reusable(our_address());
    peer.write(b"two").unwrap();
    see!((latest.read(9), specific.recv_now()));
    drop((specific, latest));
    peer.write(b"three").unwrap();
    see!(any.read(9));
}

/// Servers for QUIC and DTLS give each client a connected socket on the shared port.
fn connected_beats_unconnected() {
    carried_by(Carrier::Kernel);
    let (connected, any) = (
        reusable(our_address()).connected(peer_address()),
        reusable(our_address()),
    );
    peer_udp()
        .bound(peer_address())
        .send_to(b"known", our_address())
        .unwrap();
    see!(connected.read(9));
    peer_udp().send_to(b"new", our_address()).unwrap();
    see!((any.read(9), connected.recv_now(), any.recv_now()));
}
