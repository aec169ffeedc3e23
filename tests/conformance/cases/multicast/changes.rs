//! What may change around a subscriber: its options, its interface and the room that it has.

use super::*;

cases! {
    IPV4_GROUPS: [within_a_run],
    VERSIONS: [fragments_after_a_larger_mtu, joins_until_memory_ends, segmented_by_the_sender],
    IPV4: [joining_after_a_failed_send, a_socket_in_another_namespace],
}

/// Datagrams that are like the last take a shorter way, which each change must close.
fn within_a_run() {
    let (ours, peer) = (subscriber(), publisher());
    let the_peer = general_request(&[GROUP, PEER]);
    let next = || {
        ours.recv_now().unwrap_err();
        peer.publish(GROUP, "tick");
    };
    let run = || (0..3).for_each(|_| _ = (next(), ours.read(9).unwrap()));
    accelerated();
    run();
    let other = subscriber();
    next();
    see!((ours.read(9), other.take_all()));
    drop(other);
    for option in [SO_TIMESTAMP, SO_TIMESTAMPNS] {
        run();
        ours.set(SOL_SOCKET, option, 1).unwrap();
        next();
        see!(ours.recv_control().map(|control| control[0].1));
        ours.set(SOL_SOCKET, option, 0).unwrap();
    }
    run();
    see!(ours.set_bytes(level(), MCAST_BLOCK_SOURCE, &the_peer));
    next();
    see!((ours.recv_now(), ours.take_all()));
    see!(ours.set_bytes(level(), MCAST_UNBLOCK_SOURCE, &the_peer));
    run();
    see!(ours.leave(GROUP));
    next();
    see!((ours.recv_now(), ours.take_all()));
}

/// The device is opened again, and what the sender has fragmented now fits our MTU.
fn fragments_after_a_larger_mtu() {
    let (ours, peer) = (subscriber(), publisher());
    carried_by(Carrier::Kernel);
    Host::Ours.ip("link set eth0 mtu 2000");
    flush_link();
    peer.publish(GROUP, &"x".repeat(1600));
    peer.publish(GROUP, "whole");
    see!(ours.take_all_sorted());
}

/// Memberships and our filter are charged to the same limit, and the program's come first.
fn joins_until_memory_ends() {
    Host::Ours.sysctl("ipv4/igmp_max_memberships", "1000");
    Host::Ours.sysctl("core/optmem_max", "8192");
    let (ours, peer) = (udp().bound(wildcard(OUR_PORT)), publisher());
    let index = index_of(Host::Ours, "eth0");
    let join = |number: &u16| ours.join_at(group(2 * number), index).is_ok();
    see!((0..90).filter(join).count());
    accelerated();
    peer.publish(GROUP, "joined while there was room");
    see!(ours.take_all());
    carried_by(Carrier::Kernel);
    let joined = 90 + (90..1000).take_while(join).count() as u16;
    see!(joined);
    let arrives_once = |number: &u16| {
        peer.publish(group(2 * number), "tick");
        ours.read(9).is_ok() && ours.recv_now().is_err()
    };
    see!((0..joined).filter(arrives_once).count());
}

/// On a veth they arrive as one packet.
fn segmented_by_the_sender() {
    let (ours, peer) = (subscriber(), publisher().with(SOL_UDP, UDP_SEGMENT, 1000));
    accelerated();
    peer.send_to(&pattern(2500), GROUP.port(OUR_PORT)).unwrap();
    see!(ours.take_all());
}

fn joining_after_a_failed_send() {
    let ours = udp().with(SOL_SOCKET, SO_REUSEPORT, 1);
    let (ours, peer) = (ours.bound(wildcard(OUR_PORT)), publisher());
    see!("no route", ours.send_to(b"x", GROUP.port(OUR_PORT)));
    see!(ours.join(GROUP));
    accelerated();
    peer.publish(GROUP, "tick");
    see!(ours.take_all());
}

/// The group's socket has opened no device, yet it has chosen the process's namespace.
fn a_socket_in_another_namespace() {
    let ours = udp().bound(GROUP.port(OUR_PORT));
    let other = Host::Peer.visit(|| udp().bound(PEER.port(PEER_PORT)));
    carried_by(Carrier::Kernel);
    let sender = Host::Ours.udp();
    sender.send_to(b"other", PEER.port(PEER_PORT)).unwrap();
    see!((other.read(9), ours.recv_now()));
}
