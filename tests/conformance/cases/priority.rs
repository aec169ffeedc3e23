//! A socket's priority takes it to the kernel only on a host where that can choose a frame's way.

use super::flows::*;
use super::routing::carries_on;
use crate::kit::*;
use crate::proof::*;

cases! {
    VERSIONS: [without_effect, set_first, set_later, comes_to_matter],
    IPV4: [by_type_of_service, for_one_datagram, read_by_a_rule],
}

/// A port of the bridge could be a VLAN, which maps the priority to a tag.
fn make_priority_matter() {
    Host::Ours.ip("link add br0 type bridge");
    Host::Ours.ip("link add link br0 name upper up type macvlan");
}

fn prioritise(flows: &Flows) {
    for (ours, _) in &flows.0 {
        see!(ours.set(SOL_SOCKET, SO_PRIORITY, 5));
    }
}

fn stay_with_the_kernel(flows: &Flows) {
    for (ours, peer) in &flows.0 {
        is_with_the_kernel(|| exchange(ours, peer));
        see!(ours.get(SOL_SOCKET, SO_PRIORITY));
    }
}

/// Repeats `traffic`, which must observe nothing, until the kernel takes part in it.
#[track_caller]
fn goes_to_the_kernel(mut traffic: impl FnMut()) {
    carried_by(Carrier::Either);
    eventually(|| {
        let before = kernel_packets();
        traffic();
        kernel_packets() != before
    });
}

fn without_effect() {
    let flows = Flows::started(wildcard(0), PEER.port(0));
    prioritise(&flows);
    flows.work();
}

fn set_first() {
    make_priority_matter();
    carried_by(Carrier::Either);
    let [stream, datagrams] = [tcp(), udp()].map(|it| it.with(SOL_SOCKET, SO_PRIORITY, 5));
    let (peer, datagrams) = (
        peer_udp().bound(peer_address()),
        datagrams.connected(peer_address()),
    );
    let peer = peer.connected(datagrams.name().unwrap());
    stay_with_the_kernel(&Flows([join(stream, peer_tcp()), (datagrams, peer)]));
}

fn set_later() {
    make_priority_matter();
    let flows = Flows::started(OURS.port(0), PEER.port(0));
    carried_by(Carrier::Either);
    prioritise(&flows);
    stay_with_the_kernel(&flows);
}

fn comes_to_matter() {
    let [plain, urgent] = [(); 2].map(|()| Flows::started(OURS.port(0), PEER.port(0)));
    prioritise(&urgent);
    carried_by(Carrier::Either);
    make_priority_matter();
    for (ours, peer) in &urgent.0 {
        goes_to_the_kernel(|| exchange(ours, peer));
    }
    stay_with_the_kernel(&urgent);
    // The kernel's delayed ACK would count against the other flows.
    let (_, peer) = &urgent.0[0];
    await_acknowledged(peer);
    becomes_accelerated(|| plain.work());
}

fn by_type_of_service() {
    make_priority_matter();
    carried_by(Carrier::Either);
    let (ours, peer) = connection();
    see!(ours.set(IPPROTO_IP, IP_TOS, 0x20));
    is_accelerated(|| exchange(&ours, &peer));
    see!(ours.set(IPPROTO_IP, IP_TOS, c_int::from(IPTOS_LOWDELAY)));
    is_with_the_kernel(|| carries_on(&ours, &peer));
}

fn for_one_datagram() {
    make_priority_matter();
    let flows = Flows::started(OURS.port(0), PEER.port(0));
    let (ours, peer) = &flows.0[1];
    let send_with = |level, name, value: c_int| {
        let message = Message::of(&[b"x"]).with(control(level, name, &value.to_ne_bytes()));
        ours.send_message(message, 0).map(|_| peer.read(9))
    };
    is_with_the_kernel(|| see!(send_with(IPPROTO_IP, IP_TOS, IPTOS_LOWDELAY.into())));
    // An older Linux refuses this message.
    let first = send_with(SOL_SOCKET, SO_PRIORITY, 5);
    see!(first);
    if first.is_ok() {
        is_with_the_kernel(|| see!(send_with(SOL_SOCKET, SO_PRIORITY, 5)));
    }
    is_accelerated(|| exchange(ours, peer));
}

fn read_by_a_rule() {
    Host::Ours.firewall("output", "meta priority 0:5 drop");
    carried_by(Carrier::Either);
    let flows = Flows::to(PEER);
    stay_with_the_kernel(&flows);
    prioritise(&flows);
    for (ours, peer) in &flows.0 {
        see!(passes(ours, peer));
    }
}
