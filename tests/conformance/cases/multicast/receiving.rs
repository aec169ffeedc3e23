//! Who gets a group's datagrams.

use super::*;

cases! {
    GROUPS: [
        join_and_leave, join_again, source_specific, blocked_sources, whole_source_lists, groups_on_one_port,
        overhearing, two_interfaces, overflow, what_no_flow_rule_matches, reusing_the_port,
        connected_to_the_source, overheard_in_turn, large_and_small_in_turn,
    ],
    GROUPS_BY_VERSION: [
        bound_to_the_group, wakes_every_wait, a_thousand_sockets, a_thousand_groups_on_one_socket,
    ],
    IPV4_GROUPS: [older_source_specific, older_source_filters],
    IPV6: [group_of_the_link],
    VERSIONS: [beside_other_subscribers, filters_of_the_programs_own, interface_becomes_ineligible],
}

fn join_and_leave() {
    let (ours, peer) = (udp().joined(GROUP), publisher());
    let reports = by_version(
        [IP_PKTINFO, IP_RECVTTL],
        [IPV6_RECVPKTINFO, IPV6_RECVHOPLIMIT],
    );
    see!(reports.map(|option| ours.set(level(), option, 1)));
    see!((ours.bind(wildcard(OUR_PORT)), ours.join(GROUP)));
    accelerated();
    peer.publish(GROUP, "tick");
    see!(ours.recv_message(Message::room(&[8]), 0));
    peer.publish(GROUP, "before");
    peer.publish(group(1), "not joined");
    flush_link();
    peer.send_to(b"unicast", our_address()).unwrap();
    flush_link();
    see!((ours.leave(GROUP), ours.leave(GROUP), ours.join(PEER)));
    peer.publish(GROUP, "after");
    see!(ours.take_all());
}

/// Behind a firewall, the sender may or may not have been forgotten in between.
fn join_again() {
    let (ours, peer) = (udp().bound(wildcard(OUR_PORT)).joined(GROUP), publisher());
    super::moving::await_acceleration(&ours, &peer);
    carried_by(Carrier::Either);
    see!(ours.leave(GROUP));
    peer.publish(GROUP, "between");
    see!((ours.take_all(), ours.join(GROUP)));
    peer.publish(GROUP, "again");
    see!(ours.take_all());
    super::moving::await_acceleration(&ours, &peer);
    peer.publish(GROUP, "accelerated");
    see!(ours.take_all());
}

fn bound_to_the_group() {
    let (ours, peer) = (udp().bound(GROUP.port(OUR_PORT)), publisher());
    accelerated();
    see!((ours.join(GROUP), ours.name()));
    peer.publish(GROUP, "tick");
    see!((ours.recv_from(9), ours.recv_now()));
    see!((ours.send_to(b"reply", peer_address()), peer.recv_from(9)));
}

fn wakes_every_wait() {
    let (ours, peer) = (subscriber(), publisher());
    accelerated();
    let (epoll, send) = (Epoll::watching(&ours, EPOLLIN), |_| {
        peer.publish(GROUP, "tick")
    });
    see!(blocked_until(|| ours.read(9), send));
    see!((blocked_until(|| epoll.wait(), send), ours.take_all()));
    see!(blocked_until(|| ours.poll(POLLIN, -1), send));
    see!((ours.unread(), ours.recv_batch(4, MSG_DONTWAIT, None)));
}

/// Makes each change, and shows what then arrives from each of two sources. Only the last change
/// may leave the group: behind a firewall its senders are then forgotten at some later moment, so
/// the kernel's share after a second join is not certain.
fn try_from_two_sources(changes: &[(c_int, Vec<u8>)]) {
    Host::Peer.add_address(VACANT, "eth0");
    let (first, second) = (publisher(), publisher_at(VACANT, "eth0"));
    let ours = udp().bound(wildcard(OUR_PORT));
    accelerated();
    for (option, value) in changes {
        see!(option, ours.set_bytes(level(), *option, value));
        first.publish(GROUP, "first");
        second.publish(GROUP, "second");
        see!(ours.take_all());
    }
}

fn source_specific() {
    try_from_two_sources(&[
        (MCAST_JOIN_SOURCE_GROUP, general_request(&[GROUP, PEER])),
        (MCAST_BLOCK_SOURCE, general_request(&[GROUP, PEER])),
        (MCAST_JOIN_SOURCE_GROUP, general_request(&[GROUP, VACANT])),
        (MCAST_LEAVE_SOURCE_GROUP, general_request(&[GROUP, PEER])),
        (MCAST_LEAVE_SOURCE_GROUP, general_request(&[GROUP, VACANT])),
    ]);
}

fn blocked_sources() {
    try_from_two_sources(&[
        (MCAST_JOIN_GROUP, general_request(&[GROUP])),
        (MCAST_BLOCK_SOURCE, general_request(&[GROUP, PEER])),
        (MCAST_UNBLOCK_SOURCE, general_request(&[GROUP, VACANT])),
        (MCAST_UNBLOCK_SOURCE, general_request(&[GROUP, PEER])),
        (MCAST_LEAVE_GROUP, general_request(&[GROUP])),
    ]);
}

fn whole_source_lists() {
    let filter = |mode: c_int, sources: &[Place]| {
        let mut value = general_request(&[GROUP]);
        value.extend(
            [mode, sources.len() as c_int]
                .map(c_int::to_ne_bytes)
                .concat(),
        );
        value.extend(sources.iter().flat_map(|&source| storage(source)));
        (MCAST_MSFILTER, value)
    };
    try_from_two_sources(&[
        (MCAST_JOIN_GROUP, general_request(&[GROUP])),
        filter(MCAST_INCLUDE, &[REMOTE, VACANT]),
        filter(MCAST_EXCLUDE, &[VACANT]),
        filter(MCAST_EXCLUDE, &[]),
        filter(MCAST_INCLUDE, &[]),
    ]);
}

/// A `struct ip_mreq_source`.
fn older_request(source: Place) -> Vec<u8> {
    [GROUP, OURS, source].map(octets).concat()
}

fn older_source_specific() {
    try_from_two_sources(&[
        (IP_ADD_SOURCE_MEMBERSHIP, older_request(PEER)),
        (IP_DROP_SOURCE_MEMBERSHIP, older_request(PEER)),
    ]);
}

fn older_source_filters() {
    let only_vacant = [MCAST_INCLUDE, 1].map(c_int::to_ne_bytes).concat();
    let filter = [octets(GROUP), octets(OURS), only_vacant, octets(VACANT)].concat();
    try_from_two_sources(&[
        (IP_ADD_MEMBERSHIP, [GROUP, OURS].map(octets).concat()),
        (IP_BLOCK_SOURCE, older_request(VACANT)),
        (IP_UNBLOCK_SOURCE, older_request(VACANT)),
        (IP_MSFILTER, filter),
    ]);
}

fn groups_on_one_port() {
    let peer = publisher();
    let sockets = [&[0, 1][..], &[1, 2], &[3]].map(|numbers| {
        let socket = udp().overhearing(false).sharing(wildcard(OUR_PORT));
        (numbers.iter()).fold(socket, |socket, &number| socket.joined(group(number)))
    });
    accelerated();
    let publish_all = || (0..5).for_each(|it| peer.publish(group(it), &it.to_string()));
    publish_all();
    see!(sockets.each_ref().map(Descriptor::take_all));
    let [first, second, _third] = sockets;
    drop(first);
    publish_all();
    see!(second.take_all());
}

/// `IP_MULTICAST_ALL` gives a socket what others have joined, unless it has a filter for that.
fn overhearing() {
    Host::Peer.add_address(VACANT, "eth0");
    let (first, second) = (publisher(), publisher_at(VACANT, "eth0"));
    let open = || udp().overhearing(true).sharing(wildcard(OUR_PORT));
    let sockets = [
        open(),
        open().joined(group(1)),
        open().overhearing(false),
        open(),
    ];
    let join_from = |source| general_request(&[GROUP, source]);
    see!(sockets[3].set_bytes(level(), MCAST_JOIN_SOURCE_GROUP, &join_from(PEER)));
    if !variant().exclusive {
        carried_by(Carrier::Kernel);
    }
    for _ in 0..2 {
        first.publish(GROUP, "first");
        second.publish(GROUP, "second");
        first.publish(group(1), "other");
        see!(sockets.each_ref().map(Descriptor::take_all_sorted));
        see!(sockets[1].set_bytes(level(), MCAST_JOIN_SOURCE_GROUP, &join_from(VACANT)));
    }
}

/// Has `ours` read the `texts` only when all have come.
fn read_in_turn(ours: &Descriptor, peer: &Descriptor, texts: &[(Place, &str)]) {
    carried_by(Carrier::Kernel);
    for &(group, text) in texts {
        peer.publish(group, text);
        flush_link();
    }
    see!(ours.take_all());
    let probe = || peer.send_to(b"probe", GROUP.port(OUR_PORT));
    crate::cases::fragments::await_small_ones_in_the_kernel(ours, probe);
}

fn overheard_in_turn() {
    let (ours, peer) = (subscriber().overhearing(true), publisher());
    let _other = Host::Ours.udp().joined(group(1));
    moving::await_acceleration(&ours, &peer);
    let texts = [
        (GROUP, "1"),
        (group(1), "2"),
        (GROUP, "3"),
        (group(1), "4"),
        (GROUP, "5"),
    ];
    read_in_turn(&ours, &peer, &texts);
    let ours = ours.overhearing(false);
    moving::await_acceleration(&ours, &peer);
    peer.publish(GROUP, "6");
    see!(ours.read(9));
}

fn large_and_small_in_turn() {
    let (ours, peer, large) = (subscriber(), publisher(), "x".repeat(3000));
    moving::await_acceleration(&ours, &peer);
    read_in_turn(
        &ours,
        &peer,
        &["1", &large, "3", &large, "5"].map(|it| (GROUP, it)),
    );
}

/// The A and B feeds of an exchange.
fn two_interfaces() {
    add_link();
    let feeds = [publisher(), publisher_at(PEER_SECOND, "eth1")];
    let indices = ["eth0", "eth1"].map(|name| index_of(Host::Ours, name));
    let open = || udp().overhearing(false).sharing(wildcard(OUR_PORT));
    let both = open().with(level(), by_version(IP_PKTINFO, IPV6_RECVPKTINFO), 1);
    see!(indices.map(|index| both.join_at(GROUP, index)));
    accelerated();
    for feed in &feeds {
        feed.publish(GROUP, "tick");
        see!((both.recv_message(Message::room(&[4]), 0), both.recv_now()));
    }
    let each = [open(), open()];
    see!([0, 1].map(|side| each[side].join_at(GROUP, indices[side])));
    // Linux gives an IPv6 member the group from every interface that has joined it.
    if by_version(false, !variant().exclusive) {
        carried_by(Carrier::Kernel);
    }
    for (feed, text) in feeds.iter().zip(["A", "B"]) {
        feed.publish(GROUP, text);
        see!(both.read(4));
    }
    see!(each.each_ref().map(Descriptor::take_all_sorted));
}

fn overflow() {
    let ours = udp().with(SOL_SOCKET, SO_RCVBUF, 8192);
    let ours = ours.with(SOL_SOCKET, SO_RXQ_OVFL, 1);
    let (ours, peer) = (ours.bound(wildcard(OUR_PORT)).joined(GROUP), publisher());
    let local = Host::Ours.udp().sending_by(index_of(Host::Ours, "eth0"));
    let drops_reported_with = |text: &str| {
        let sender = if text == "looped" { &local } else { &peer };
        sender.publish(GROUP, text);
        let control = ours.recv_control().unwrap();
        let count = |it: &Control| u32::from_ne_bytes(it.2.0[..].try_into().unwrap()) as usize;
        control.first().map(count)
    };
    carried_by(Carrier::Either);
    see!([drops_reported_with("small"), drops_reported_with("looped")]);
    accelerated();
    (0..100).for_each(|_| peer.publish(GROUP, "tick"));
    let lost = 100 - ours.take_all().len();
    see!((lost > 0, drops_reported_with("next") == Some(lost)));
    carried_by(Carrier::Either);
    see!("by the kernel", drops_reported_with("looped") == Some(lost));
    forked(|| see!(drops_reported_with("shared") == Some(lost)), || ());
    moving::await_acceleration(&ours, &peer);
    see!(drops_reported_with("adopted") == Some(lost));
    carried_by(Carrier::Either);
    // The socket has gone to the kernel before this one comes.
    let late = || see!((ours.recv_now(), drops_reported_with("late") == Some(lost)));
    forked(late, || ());
}

/// The kernel delivers these, once, and our filter must let them by.
fn what_no_flow_rule_matches() {
    let (ours, peer) = (subscriber(), publisher());
    let local = Host::Ours.udp().sending_by(index_of(Host::Ours, "eth0"));
    carried_by(Carrier::Kernel);
    local.publish(GROUP, "looped");
    see!((ours.read(9), ours.take_all()));
    peer.publish(GROUP, &"x".repeat(3000));
    see!((ours.read(9000), ours.take_all()));
    Host::Peer.ip("link set eth0 mtu 1280");
    peer.publish(GROUP, &"x".repeat(1400));
    see!("fragments that fit the MTU", ours.take_all());
    let peer = with_header_options(peer);
    peer.publish(GROUP, "options");
    see!(ours.take_all());
}

fn reusing_the_port() {
    let open = || udp().with(SOL_SOCKET, SO_REUSEPORT, 1);
    let sockets = [(); 2].map(|()| open().bound(wildcard(OUR_PORT)).joined(GROUP));
    let peer = publisher();
    accelerated();
    peer.publish(GROUP, "tick");
    see!(sockets.each_ref().map(Descriptor::take_all));
    carried_by(Carrier::Kernel);
    for _ in 0..40 {
        peer_udp().send_to(b"x", our_address()).unwrap();
    }
    let shares = sockets.each_ref().map(|socket| socket.take_all().len());
    see!((shares[0] + shares[1], shares.contains(&0)));
}

fn connected_to_the_source() {
    Host::Peer.add_address(VACANT, "eth0");
    let (first, second) = (publisher(), publisher_at(VACANT, "eth0"));
    let ours = udp().bound(GROUP.port(OUR_PORT)).joined(GROUP);
    accelerated();
    // Linux goes on filtering an IPv6 group by the peer that a socket once had.
    for connects in [true, by_version(false, true)] {
        see!(match connects {
            true => ours.connect(peer_address()),
            false => ours.disconnect(),
        });
        first.publish(GROUP, "first");
        second.publish(GROUP, "second");
        see!(ours.take_all());
    }
}

/// Its datagrams come from a link-local address, which has a scope.
fn group_of_the_link() {
    let group = Place(GROUP.0, Ipv6Addr::new(0xff02, 0, 0, 0, 0, 0, 0, 0x99));
    let source = Place(PEER.0, Ipv6Addr::new(0xfe80, 0, 0, 0, 0, 0, 0, 2));
    Host::Peer.add_address(source, "eth0");
    let peer = peer_udp().with(SOL_SOCKET, SO_BINDTOIFINDEX, index_of(Host::Peer, "eth0"));
    let peer = peer.bound(source.port(PEER_PORT));
    let ours = udp().bound(wildcard(OUR_PORT)).joined(group);
    accelerated();
    peer.publish(group, "tick");
    see!(ours.recv_from(9));
}

fn a_thousand_sockets() {
    let (peer, index) = (publisher(), index_of(Host::Ours, "eth0"));
    let open = |number| {
        let socket = udp().sharing(group(number).port(OUR_PORT));
        socket.join_at(group(number), index).map(|_| socket)
    };
    let sockets: Vec<_> = (0..1000).map(|number| open(number).unwrap()).collect();
    accelerated();
    let gets_its_own = |&(number, socket): &(u16, &Descriptor)| {
        peer.publish(group(number), &number.to_string());
        socket.read(9) == Ok(Bytes(number.to_string().into()))
    };
    see!((0..).zip(&sockets).filter(gets_its_own).count());
    see!(sockets.iter().filter(|it| it.recv_now().is_ok()).count());
}

fn a_thousand_groups_on_one_socket() {
    Host::Ours.sysctl("ipv4/igmp_max_memberships", "1000");
    let (ours, peer) = (udp().bound(wildcard(OUR_PORT)), publisher());
    let index = index_of(Host::Ours, "eth0");
    // Runs of neighbours, with gaps between them.
    let numbers = (0..).filter(|number| number % 11 != 7).take(1000);
    let joins = numbers.clone().map(|it| ours.join_at(group(it), index));
    see!(joins.filter(Result::is_ok).count());
    accelerated();
    let arrives = |&number: &u16| {
        peer.publish(group(number), &number.to_string());
        ours.read(9) == Ok(Bytes(number.to_string().into()))
    };
    see!((numbers.filter(arrives).count(), ours.take_all()));
}

/// A plain one, and one in another accelerated process.
fn beside_other_subscribers() {
    if is_on_xdp() {
        expect_warning("the XDP hook of eth0 is taken");
    }
    let (plain, peer) = (plain_subscriber(), publisher());
    let ((joined, tell_joined), (done, tell_done)) = (new_pipe(), new_pipe());
    let child = || {
        let theirs = subscriber();
        tell_joined.write(b"x").unwrap();
        done.read(1).unwrap();
        see!(theirs.take_all());
    };
    let parent = || {
        joined.read(1).unwrap();
        let ours = subscriber();
        accelerated();
        peer.publish(GROUP, "one");
        peer.publish(GROUP, "two");
        see!(ours.take_all());
        tell_done.write(b"x").unwrap();
    };
    see!(forked(child, parent));
    carried_by(Carrier::Kernel);
    see!(plain.take_all());
}

/// The program can neither see nor remove our filter, and its own takes the socket to the kernel.
fn filters_of_the_programs_own() {
    let (ours, peer) = (subscriber(), publisher());
    accelerated();
    see!(ours.get_bytes(SOL_SOCKET, SO_GET_FILTER, 0));
    see!(ours.set(SOL_SOCKET, SO_DETACH_FILTER, 0));
    peer.publish(GROUP, "once");
    see!(ours.take_all());
    carried_by(Carrier::Kernel);
    ours.deafen();
    peer.publish(GROUP, "filtered");
    see!(ours.take_all());
    ours.hear_again();
    let locked = subscriber().with(SOL_SOCKET, SO_LOCK_FILTER, 1);
    peer.publish(GROUP, "heard");
    see!((ours.take_all(), locked.take_all()));
}

/// Losing the device must not leave the kernel's copies filtered.
fn interface_becomes_ineligible() {
    add_link();
    let ours = udp().bound(GROUP.port(OUR_PORT));
    let peer = publisher_at(PEER_SECOND, "eth1");
    ours.join_at(GROUP, index_of(Host::Ours, "eth1")).unwrap();
    accelerated();
    peer.publish(GROUP, "before");
    see!(ours.read(9));
    Host::Ours.ip("link add span type bridge");
    Host::Ours.ip("link set eth1 master span");
    Host::Ours.ip("link set eth1 nomaster");
    carried_by(Carrier::Either);
    eventually(|| {
        peer.publish(GROUP, "after");
        ours.recv_now().is_ok()
    });
}
