//! Sockets on the two hosts, in the arrangements that most cases start from.

use super::*;

pub fn tcp() -> Descriptor {
    Descriptor::socket(domain(), SOCK_STREAM, 0).unwrap()
}

pub fn udp() -> Descriptor {
    Descriptor::socket(domain(), SOCK_DGRAM, 0).unwrap()
}

pub fn peer_tcp() -> Descriptor {
    if !is_case_on_rings() {
        return Host::Peer.tcp();
    }
    let socket = Descriptor::socket(by_version(AF_INET, AF_INET6), SOCK_STREAM, 0);
    socket.unwrap().set_aside()
}

pub fn peer_udp() -> Descriptor {
    Host::Peer.udp()
}

impl Descriptor {
    #[track_caller]
    pub fn bound(self, address: Address) -> Self {
        self.bind(address).unwrap();
        self
    }

    #[track_caller]
    pub fn listening(self, address: Address) -> Self {
        self.bind(address).unwrap();
        self.listen(128).unwrap();
        self
    }

    #[track_caller]
    pub fn connected(self, address: Address) -> Self {
        self.connect(address).unwrap();
        self
    }

    /// Shrinks both buffers, so that a connection fills quickly and stays full.
    pub fn narrow(self) -> Self {
        self.with(SOL_SOCKET, SO_SNDBUF, 16384)
            .with(SOL_SOCKET, SO_RCVBUF, 16384)
    }
}

pub fn reusing(socket: Descriptor) -> Descriptor {
    socket.with(SOL_SOCKET, SO_REUSEADDR, 1)
}

pub fn our_address() -> Address {
    OURS.port(OUR_PORT)
}

pub fn peer_address() -> Address {
    PEER.port(PEER_PORT)
}

pub fn listener() -> Descriptor {
    tcp().listening(wildcard(OUR_PORT))
}

pub fn peer_listener() -> Descriptor {
    peer_tcp().listening(peer_address())
}

/// A peer connected to [`listener`].
pub fn peer_client() -> Descriptor {
    peer_tcp().connected(our_address())
}

/// The socket under test and its peer. The variant says which of them connects.
pub fn connection() -> (Descriptor, Descriptor) {
    join(tcp(), peer_tcp())
}

pub fn narrow_connection() -> (Descriptor, Descriptor) {
    join(tcp().narrow(), peer_tcp().narrow())
}

/// Connects two fresh sockets. One of them listens, and passes its options to the accepted one.
pub fn join(ours: Descriptor, peer: Descriptor) -> (Descriptor, Descriptor) {
    let peer = peer.with(IPPROTO_TCP, TCP_NODELAY, 1);
    if variant().accepts {
        let listener = ours.listening(wildcard(0));
        let peer = peer.connected(OURS.port(listener.port()));
        (listener.accept().unwrap(), peer)
    } else {
        let listener = peer.listening(PEER.port(0));
        (
            ours.connected(PEER.port(listener.port())),
            listener.accept().unwrap(),
        )
    }
}

/// A bound, unconnected UDP socket, and a peer that is connected to it.
///
/// Behind the firewall the flow has started, or a case with few datagrams would test only Linux.
pub fn datagram_pair() -> (Descriptor, Descriptor) {
    let peer = peer_udp().bound(peer_address()).connected(our_address());
    let ours = udp().bound(wildcard(OUR_PORT));
    if variant().setting == Setting::Firewalled {
        peer.write(b"").unwrap();
        ours.recv(1, 0).unwrap();
        ours.send_to(b"", peer_address()).unwrap();
        peer.recv(1, 0).unwrap();
    }
    (ours, peer)
}

pub fn connected_datagram_pair() -> (Descriptor, Descriptor) {
    let (ours, peer) = datagram_pair();
    (ours.connected(peer_address()), peer)
}

/// One message each way between two connected sockets.
#[track_caller]
pub fn exchange(ours: &Descriptor, peer: &Descriptor) {
    assert_eq!(ours.write(b"ping"), Ok(4));
    assert_eq!(peer.read(16), Ok(Bytes(b"ping".into())));
    assert_eq!(peer.write(b"pong"), Ok(4));
    ours.await_event(POLLIN);
    assert_eq!(ours.read(16), Ok(Bytes(b"pong".into())));
}

/// Returns once the packets that the peer has sent so far have reached their sockets.
///
/// Nothing reports that for a datagram behind another, or for one that is dropped. A marker sent
/// after them, from the same thread over the same link, arrives after them.
pub fn flush_link() {
    let marker = udp().bound(wildcard(0));
    peer_udp().send_to(b"", OURS.port(marker.port())).unwrap();
    marker.read(1).unwrap();
}

/// Starts a connection that the peer does not answer until its listener hears again.
pub fn connecting() -> (Descriptor, Descriptor) {
    let (ours, listener) = (tcp().nonblocking(), peer_listener());
    listener.deafen();
    assert_eq!(ours.connect(peer_address()), Err(Errno(EINPROGRESS)));
    (ours, listener)
}

/// A connection that the peer has reset, with the error still to be reported.
pub fn reset_connection() -> Descriptor {
    let (ours, peer) = connection();
    peer.reset();
    ours.await_event(POLLHUP);
    ours
}

/// Sends `length` bytes one way while the other end reads them, and says whether they arrived.
pub fn transfer(from: &Descriptor, to: &Descriptor, length: usize) -> bool {
    let data = pattern(length);
    let (written, read) = together(|| from.write(&data), || to.read_exactly(length));
    written == Ok(length as i64) && read.0 == data
}

/// Returns once the peer has acknowledged everything.
pub fn await_acknowledged(ours: &Descriptor) {
    eventually(|| ours.unacknowledged() == Ok(0));
}

/// Pads the IP header of everything that the socket sends.
pub fn with_header_options(socket: Descriptor) -> Descriptor {
    let (level, option, padding) = by_version(
        (IPPROTO_IP, IP_OPTIONS, [1; 8]),
        (IPPROTO_IPV6, IPV6_DSTOPTS, [0, 0, 1, 4, 0, 0, 0, 0]),
    );
    socket.set_bytes(level, option, &padding).unwrap();
    socket
}
