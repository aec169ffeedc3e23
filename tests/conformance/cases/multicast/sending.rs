//! Sending to a group.

use super::*;

cases! {
    FAMILIES: [by_the_route, time_to_live, choice_of_interface, looping, connected_to_the_group],
    IPV4: [interface_by_address, interface_beside_packet_info],
}

const UNPADDED: &str = "enough to fill a frame";

fn listener_on(interface: &str) -> Descriptor {
    let index = index_of(Host::Peer, interface);
    let socket = peer_udp().with(SOL_SOCKET, SO_BINDTOIFINDEX, index);
    let socket = socket.sharing(GROUP.port(OUR_PORT));
    socket.join_at(GROUP, index).unwrap();
    socket
}

/// A kernel that does not announce memberships has to carry all that may be looped back.
fn sender() -> Descriptor {
    let socket = udp().sending_by(index_of(Host::Ours, "eth0"));
    socket.looping(false)
}

trait Looping {
    fn looping(self, on: bool) -> Self;
}

impl Looping for Descriptor {
    /// It is the socket's family that says which option counts.
    fn looping(self, on: bool) -> Self {
        match domain() {
            AF_INET => self.with(IPPROTO_IP, IP_MULTICAST_LOOP, on.into()),
            _ => self.with(IPPROTO_IPV6, IPV6_MULTICAST_LOOP, on.into()),
        }
    }
}

fn by_the_route() {
    let ours = udp().looping(false);
    let (peer, tap) = (listener_on("eth0"), Tap::new());
    flush_link();
    if by_version(true, false) {
        see!("no route", ours.send_to(b"x", GROUP.port(OUR_PORT)));
    }
    Host::Ours.ip(format!("route add {} dev eth0", GROUP.ip()));
    ours.publish(GROUP, UNPADDED);
    see!((peer.recv_from(9), tap.next(), peer.recv_now()));
}

fn time_to_live() {
    let (ours, tap) = (sender(), Tap::new());
    let option = by_version(IP_MULTICAST_TTL, IPV6_MULTICAST_HOPS);
    see!(ours.set(level(), by_version(IP_TTL, IPV6_UNICAST_HOPS), 77));
    for ttl in [32, -1, 255, 256] {
        see!(ttl, ours.set(level(), option, ttl));
        ours.publish(GROUP, UNPADDED);
        see!(tap.next());
    }
    let own = control(
        level(),
        by_version(IP_TTL, IPV6_HOPLIMIT),
        &9i32.to_ne_bytes(),
    );
    let message = Message::of(&[UNPADDED.as_bytes()])
        .to(GROUP.port(OUR_PORT))
        .with(own);
    see!((ours.send_message(message, 0), tap.next()));
    carried_by(Carrier::Kernel);
    let local = plain_subscriber();
    let ours = ours.with(level(), option, 0).looping(true);
    ours.publish(GROUP, "stays");
    see!((local.read(9), tap.drain()));
}

fn choice_of_interface() {
    add_link();
    let peers = ["eth0", "eth1"].map(listener_on);
    let mut ours = sender();
    for (peer, name) in peers.iter().zip(["eth0", "eth1"]).cycle().take(3) {
        ours = ours.sending_by(index_of(Host::Ours, name));
        ours.publish(GROUP, name);
        see!((
            peer.recv_from(9),
            peers.each_ref().map(Descriptor::recv_now)
        ));
    }
}

fn interface_by_address() {
    add_link();
    let peer = listener_on("eth1");
    let ours = sender();
    see!(ours.set_bytes(IPPROTO_IP, IP_MULTICAST_IF, &octets(OURS_SECOND)));
    ours.publish(GROUP, "tick");
    see!(peer.recv_from(9));
    carried_by(Carrier::Kernel);
    let other = sender().bound(our_address());
    see!(other.set_bytes(IPPROTO_IP, IP_MULTICAST_IF, &octets(OURS_SECOND)));
    other.publish(GROUP, "from the other address");
    see!(peer.recv_from(99));
}

/// What `IP_PKTINFO` leaves open, `IP_MULTICAST_IF` decides.
fn interface_beside_packet_info() {
    add_link();
    Host::Ours.ip(format!("route add {} dev eth0", GROUP.ip()));
    let (peers, ours) = (["eth0", "eth1"].map(listener_on), sender());
    let ours = ours.bound(wildcard(OUR_PORT));
    see!(ours.set_bytes(IPPROTO_IP, IP_MULTICAST_IF, &octets(OURS_SECOND)));
    let (any, first) = (vec![0; 4], index_of(Host::Ours, "eth0"));
    for (index, source, carrier, side) in [
        (0, &any, Carrier::Sidewire, 1),
        (first, &any, Carrier::Sidewire, 0),
        (0, &octets(OURS), Carrier::Kernel, 1),
    ] {
        carried_by(carrier);
        let info = [&index.to_ne_bytes()[..], source, &any].concat();
        let message = Message::of(&[b"tick"]).to(GROUP.port(OUR_PORT));
        see!(ours.send_message(message.with(control(IPPROTO_IP, IP_PKTINFO, &info)), 0));
        see!(peers[side].recv_from(9));
    }
}

/// `RTNLGRP_IPV4_MCADDR`, and the dump that goes with it, came in Linux 6.15.
fn kernel_announces_memberships() -> bool {
    let release = read_hidden("/proc/sys/kernel/osrelease");
    let numbers = release
        .split(['.', '-'])
        .map_while(|it| it.parse::<u32>().ok());
    numbers.ge([6, 15])
}

fn looping() {
    let peer = listener_on("eth0");
    let mut ours = sender().looping(true);
    let nobody_here = |ours: &Descriptor| {
        carried_by(match kernel_announces_memberships() {
            true => Carrier::Sidewire,
            false => Carrier::Kernel,
        });
        ours.publish(GROUP, "alone");
        see!(peer.read(9));
    };
    nobody_here(&ours);
    let locals = [plain_subscriber(), subscriber()];
    for (on, carrier) in [(true, Carrier::Kernel), (false, Carrier::Sidewire)] {
        carried_by(carrier);
        ours = ours.looping(on);
        ours.publish(GROUP, "tick");
        see!(on, (peer.read(9), peer.recv_now()));
        see!(locals.each_ref().map(Descriptor::take_all));
    }
    drop(locals);
    nobody_here(&ours.looping(true));
}

fn connected_to_the_group() {
    let (ours, peer) = (sender(), listener_on("eth0"));
    see!((ours.connect(GROUP.port(OUR_PORT)), ours.name()));
    see!((ours.write(b"tick"), peer.recv_from(9)));
}
