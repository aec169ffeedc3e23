//! Flows and routes, for the cases on the host's configuration.

use crate::kit::*;
use crate::proof::becomes_accelerated;

pub(super) fn route(verb: &str, gateway: Place) {
    Host::Ours.ip(format!("route {verb} {} via {}", REMOTE.ip(), gateway.ip()));
}

/// A connection and a pair of datagram sockets, between two addresses.
pub(super) struct Flows(pub(super) [(Descriptor, Descriptor); 2]);

impl Flows {
    pub(super) fn to(place: Place) -> Self {
        Self::between(wildcard(0), place.port(0))
    }

    pub(super) fn between(from: Address, to: Address) -> Self {
        let toward = |peer: &Descriptor| Address((to.0.ip(), peer.port()).into());
        let (listener, receiver) = (peer_tcp().listening(to), peer_udp().bound(to));
        let stream = tcp().bound(from).connected(toward(&listener));
        let datagrams = udp().bound(from).connected(toward(&receiver));
        let receiver = receiver.connected(datagrams.name().unwrap());
        Self([(stream, listener.accept().unwrap()), (datagrams, receiver)])
    }

    #[track_caller]
    pub(super) fn work(&self) {
        self.0.iter().for_each(|(ours, peer)| exchange(ours, peer));
    }

    /// Waits until sidewire carries both. From then on it must.
    #[track_caller]
    pub(super) fn accelerated(self) -> Self {
        becomes_accelerated(|| self.work());
        carried_by(Carrier::Sidewire);
        self
    }

    /// Flows whose start the kernel may carry, and sidewire the rest.
    #[track_caller]
    pub(super) fn started(from: Address, to: Address) -> Self {
        carried_by(Carrier::Either);
        Self::between(from, to).accelerated()
    }

    pub(super) fn sources(&self) -> [Outcome<Address>; 2] {
        self.0.each_ref().map(|(_, peer)| peer.peer_name())
    }

    /// The MAC address to which each flow's next message goes, on one of the peer's interfaces.
    pub(super) fn next_hops(&self, interface: &str) -> [Bytes; 2] {
        self.0.each_ref().map(|(ours, peer)| {
            let tap = Tap::on(interface);
            exchange(ours, peer);
            tap.next_with_data().destination_mac
        })
    }
}

pub(super) fn behind_the_peer() {
    Host::Peer.add_inner_address(REMOTE);
    route("add", PEER);
}

/// A second link, whose neighbours know each other.
pub(super) fn second_link() {
    add_link();
    carried_by(Carrier::Either);
    let peer = peer_udp().bound(PEER_SECOND.port(0));
    let ours = Host::Ours.udp().connected(PEER_SECOND.port(peer.port()));
    exchange(&ours, &peer.connected(ours.name().unwrap()));
    carried_by(Carrier::Sidewire);
}

/// Routes what `selector` matches to [`REMOTE`] by the second link, and the rest by the first.
pub(super) fn policy(selector: &str) {
    second_link();
    behind_the_peer();
    Host::Ours.ip(format!(
        "route add {} via {} table 7",
        REMOTE.ip(),
        PEER_SECOND.ip()
    ));
    Flows::to(REMOTE).work();
    Host::Ours.ip(format!("rule add {selector} table 7"));
}

/// Whether a byte gets through. On a connection, one that does not is still sent again.
pub(super) fn passes(from: &Descriptor, to: &Descriptor) -> bool {
    const LONGEST_WAY_MS: c_int = 250;
    from.write(b"?").is_ok()
        && to.poll(POLLIN, LONGEST_WAY_MS).unwrap().bits != 0
        && to.read(1).is_ok()
}

/// Sends until nothing gets through: a change of rules may take a moment to reach a live flow.
#[track_caller]
pub(super) fn becomes_blocked(from: &Descriptor, to: &Descriptor) {
    carried_by(Carrier::Either);
    eventually(|| !passes(from, to));
}

/// Starts a connection, and says what has become of it a moment later.
pub(super) fn attempt(client: Descriptor, to: Address) -> (Outcome<i64>, Outcome<Flags>) {
    let client = client.nonblocking();
    (client.connect(to), client.poll(POLLOUT, 2 * SHORT_MS))
}
