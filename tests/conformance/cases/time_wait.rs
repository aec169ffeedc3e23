//! What a closed socket leaves behind: its last ACK, its flow rule and its ports.

use crate::kit::*;
use rustix::thread::{CapabilitySet, capabilities};

cases! {
    CONNECTIONS: [last_ack_is_lost],
    VERSIONS: [last_ack_is_lost_in_an_outage],
    IPV4: [
        last_ack_is_lost_on_a_bound_port, last_ack_is_lost_four_times, last_ack_is_lost_to_a_slow_peer,
        last_ack_is_lost_and_the_listener_closes, successor_serves_the_same_ports,
        last_ack_is_lost_and_the_listener_closes_in_an_outage, last_ack_is_lost_across_a_fork,
        successor_goes_to_the_kernel, kernel_connects_again_from_time_wait,
        peer_connects_again_to_time_wait, listener_closes_without_a_new_flow_rule,
        listener_closes_without_capabilities, chosen_port_is_given_up,
    ],
}

/// Closes first, and has the peer miss the ACK of its FIN. `meanwhile` runs before it repeats that.
fn lose_the_last_ack(ours: Descriptor, peer: Descriptor, meanwhile: impl FnOnce()) {
    drop(ours);
    see!(peer.read(1));
    peer.deafen();
    peer.shutdown(SHUT_WR).unwrap();
    flush_link();
    meanwhile();
    peer.hear_again();
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

fn last_ack_is_lost() {
    let (ours, peer) = connection();
    lose_the_last_ack(ours, peer, || ());
}

fn last_ack_is_lost_on_a_bound_port() {
    let listener = peer_listener();
    let ours = tcp().bound(our_address()).connected(peer_address());
    lose_the_last_ack(ours, listener.accept().unwrap(), || ());
}

/// The peer repeats its FIN after 0.2, 0.6, 1.4 and 3 seconds, so the rule's time must be extended.
fn last_ack_is_lost_four_times() {
    let listener = peer_listener();
    let ours = tcp().bound(our_address()).connected(peer_address());
    lose_the_last_ack(ours, listener.accept().unwrap(), || pause_ms(2000));
}

fn last_ack_is_lost_to_a_slow_peer() {
    Host::Peer.ip(format!("route add {} dev eth0 rto_min 1s", OURS.ip()));
    last_ack_is_lost_on_a_bound_port();
}

fn last_ack_is_lost_and_the_listener_closes() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    lose_the_last_ack(ours, peer, || {
        carried_by(Carrier::Either);
        drop(listener);
    });
}

/// None of the peer's repeats gets through for longer than a closed connection keeps its flow rule.
fn outage() {
    Host::Peer.firewall("output", "meta l4proto tcp drop");
    carried_by(Carrier::Either);
    pause_ms(2000);
    Host::Peer.run("nft flush table inet wall");
}

fn last_ack_is_lost_in_an_outage() {
    let listener = peer_listener();
    let ours = tcp().bound(our_address()).connected(peer_address());
    lose_the_last_ack(ours, listener.accept().unwrap(), outage);
}

fn last_ack_is_lost_and_the_listener_closes_in_an_outage() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    lose_the_last_ack(ours, peer, || (drop(listener), outage()).1);
}

fn last_ack_is_lost_across_a_fork() {
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    lose_the_last_ack(ours, peer, || {
        carried_by(Carrier::Either);
        // The listener is the kernel's for as long as the child holds it.
        see!(forked(|| (use_inherited(), pause_ms(500)).1, || ()));
    });
}

/// Another process listens while we still have to acknowledge the old connections' FINs.
fn successor_serves_the_same_ports() {
    let call = |port| (reusing(peer_tcp()).bound(PEER.port(port))).connected(our_address());
    let ports = PEER_PORT..PEER_PORT + 8;
    let listener = reusing(tcp()).listening(our_address());
    for port in ports.clone() {
        let (peer, ours) = (call(port), listener.accept().unwrap());
        exchange(&ours, &peer);
        drop(ours);
        peer.read(1).unwrap();
    }
    flush_link();
    carried_by(Carrier::Either);
    drop(listener);
    let successor = || {
        let listener = reusing(tcp()).listening(our_address());
        for port in ports {
            let (peer, ours) = (call(port), listener.accept().unwrap());
            exchange(&ours, &peer);
            pause_ms(5);
            exchange(&ours, &peer);
            see!((listener.events(), peer.take_error()));
        }
    };
    see!(forked(successor, || ()));
}

/// The old connection's flow rule must not outlast the time in which stragglers are passed on.
fn successor_goes_to_the_kernel() {
    let listener = peer_listener();
    let open = || {
        let ours = reusing(tcp()).bound(our_address());
        (ours.connected(peer_address()), listener.accept().unwrap())
    };
    let (ours, peer) = open();
    drop(ours);
    peer.read(1).unwrap();
    drop(peer);
    flush_link();
    let (ours, peer) = open();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    ours.shutdown(SHUT_WR).unwrap();
    see!((peer.read(1), ours.set(SOL_SOCKET, SO_MARK, 7)));
    let other = udp().bound(our_address());
    for _ in 0..120 {
        other.recv_now().unwrap_err();
        pause_ms(10);
    }
    see!((peer.write(b"late"), ours.read(9)));
}

fn chosen_port_is_given_up() {
    let ours = tcp().bound(OURS.port(0));
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    see!(ours.bind(our_address()));
}

fn close_first(ours: Descriptor, peer: Descriptor) {
    exchange(&ours, &peer);
    drop(ours);
    see!(peer.read(1));
    peer.shutdown(SHUT_WR).unwrap();
    eventually(|| peer.state() == CLOSED);
}

fn retransmissions(socket: &Descriptor) -> Vec<u8> {
    const TOTAL_RETRANSMISSIONS: usize = 100;
    let info = socket.get_bytes(IPPROTO_TCP, TCP_INFO, TOTAL_RETRANSMISSIONS + 4);
    info.unwrap().0.split_off(TOTAL_RETRANSMISSIONS)
}

/// The flow rule that waits for a repeated FIN must not cost the next connection a timeout.
fn kernel_connects_again_from_time_wait() {
    let listener = peer_listener();
    let connect = |socket| {
        reusing(socket)
            .bound(our_address())
            .connected(peer_address())
    };
    close_first(connect(tcp()), listener.accept().unwrap());
    carried_by(Carrier::Kernel);
    let next = connect(Host::Ours.tcp());
    see!(retransmissions(&next));
    exchange(&next, &listener.accept().unwrap());
}

fn peer_connects_again_to_time_wait() {
    let listener = reusing(tcp()).listening(wildcard(OUR_PORT));
    let connect = || {
        reusing(peer_tcp())
            .bound(peer_address())
            .connected(our_address())
    };
    let (peer, ours) = (connect(), listener.accept().unwrap());
    drop(listener);
    close_first(ours, peer);
    carried_by(Carrier::Kernel);
    let listener = reusing(Host::Ours.tcp()).listening(wildcard(OUR_PORT));
    let next = connect();
    see!(retransmissions(&next));
    exchange(&listener.accept().unwrap(), &next);
}

/// Closes a listener while the thread lacks capabilities, which it drops behind the C library's
/// back. Gives the connection that the listener had accepted.
fn close_listener_without(lacking: CapabilitySet) -> (Descriptor, Descriptor) {
    let listener = reusing(tcp()).listening(wildcard(OUR_PORT));
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let all = capabilities(None).unwrap();
    let hold = |effective: CapabilitySet| {
        let sets = [effective, all.permitted, all.inheritable].map(|set| set.bits());
        let (header, words) = (
            [0x2008_0522_u32, 0],
            [0, 32].map(|shift| sets.map(|it| (it >> shift) as u32)),
        );
        raw::system_call!(SYS_capset, &raw const header, &raw const words).unwrap();
    };
    hold(all.effective - lacking);
    drop(listener);
    hold(all.effective);
    exchange(&ours, &peer);
    (ours, peer)
}

fn the_port_is_the_kernels() {
    let listener = reusing(Host::Ours.tcp()).listening(wildcard(OUR_PORT));
    let peer = peer_tcp();
    see!(peer.connect(our_address()));
    exchange(&listener.accept().unwrap(), &peer);
}

fn listener_closes_without_a_new_flow_rule() {
    let (ours, peer) = close_listener_without(CapabilitySet::NET_RAW);
    the_port_is_the_kernels();
    exchange(&ours, &peer);
}

/// The connection can be neither steered nor handed back, so the port goes when it has ended.
fn listener_closes_without_capabilities() {
    let (ours, peer) = close_listener_without(CapabilitySet::NET_RAW | CapabilitySet::NET_ADMIN);
    ours.reset();
    see!(peer.read(1));
    the_port_is_the_kernels();
}
