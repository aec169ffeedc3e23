//! Rules that drop: from the start, and on flows that are accelerated already.

use super::{Direction::*, Filter::*, *};

cases! {
    VERSIONS: [
        closed_by_nftables, closed_by_netdev_hooks, closed_by_iptables_nft,
        closed_by_iptables_legacy, later_by_nftables, later_by_netdev_hooks, later_by_iptables_nft,
        later_by_iptables_legacy, closed_after_listen, rejected, closed_to_one_source,
        idle_connection_meets_the_first_rules, banned_while_it_has_no_route,
        first_rules_come_while_the_process_is_stopped,
    ],
    FIREWALLED: [
        closed_by_policy, later_by_a_set, harmless_change_moves_nothing,
        crowd_is_closed_as_a_rule_comes, capabilities_go_as_a_rule_does,
    ],
}

/// Tries TCP and UDP, to our port `inbound` and to the peer's port `outbound`.
fn try_ports(inbound: u16, outbound: u16) {
    carried_by(Carrier::Either);
    let (listener, ours) = (
        tcp().listening(wildcard(inbound)),
        udp().bound(wildcard(inbound)),
    );
    see!((attempt(peer_tcp(), OURS.port(inbound)), listener.events()));
    for _ in 0..3 {
        peer_udp().send_to(b"in", OURS.port(inbound)).unwrap();
    }
    see!(ours.poll(POLLIN, SHORT_MS));

    let there = PEER.port(outbound);
    let (listener, peer) = (peer_tcp().listening(there), peer_udp().bound(there));
    see!((attempt(tcp(), there), listener.events()));
    // A datagram that was dropped must not open the way for the next.
    for _ in 0..3 {
        see!(ours.send_to(b"out", there));
    }
    see!(peer.poll(POLLIN, SHORT_MS));
}

fn closed_by(filter: Filter) {
    filter.close(In, OUR_PORT);
    filter.close(Out, PEER_PORT);
    try_ports(OUR_PORT, PEER_PORT);
    see!(Flows::started(wildcard(0), PEER.port(0)).next_hops("eth0"));
}

fn closed_by_nftables() {
    closed_by(Nftables);
}

fn closed_by_netdev_hooks() {
    closed_by(Netdev);
}

fn closed_by_iptables_nft() {
    closed_by(IptablesNft);
}

fn closed_by_iptables_legacy() {
    closed_by(IptablesLegacy);
}

fn closed_by_policy() {
    Flows::to(PEER).work();
    try_ports(GUARDED_PORT, GUARDED_PORT + 1);
}

/// `close` must stop both flows in one direction, until `open`.
fn interrupt(flows: &Flows, direction: Direction, close: impl Fn(), open: impl Fn()) {
    carried_by(Carrier::Either);
    await_acknowledged(&flows.0[0].0);
    await_acknowledged(&flows.0[0].1);
    let ways = flows.0.each_ref().map(|(ours, peer)| match direction {
        In => (peer, ours),
        Out => (ours, peer),
    });
    close();
    for (from, to) in ways {
        becomes_blocked(from, to);
    }
    let [(_, stream), (from, to)] = ways;
    see!((
        from.write(b"x"),
        to.poll(POLLIN, SHORT_MS),
        stream.recv_now()
    ));
    open();
    see!(stream.read(9));
    becomes_accelerated(|| flows.work());
}

fn later_by(filter: Filter) {
    let flows = Flows::between(our_address(), peer_address());
    flows.work();
    for (direction, port) in [(In, OUR_PORT), (Out, PEER_PORT)] {
        interrupt(
            &flows,
            direction,
            || filter.close(direction, port),
            || filter.open(),
        );
    }
}

fn later_by_nftables() {
    later_by(Nftables);
}

fn later_by_netdev_hooks() {
    later_by(Netdev);
}

fn later_by_iptables_nft() {
    later_by(IptablesNft);
}

fn later_by_iptables_legacy() {
    later_by(IptablesLegacy);
}

/// As fail2ban does it: no rule changes, only a set.
fn later_by_a_set() {
    let nft = |words: &str| Host::Ours.run(&format!("nft {words}"));
    let (kind, header) = by_version(("ipv4_addr", "ip"), ("ipv6_addr", "ip6"));
    nft(&format!("add set inet host banned {{ type {kind} ; }}"));
    nft(&format!(
        "insert rule inet host input {header} saddr @banned meta l4proto {{ tcp, udp }} drop"
    ));
    let flows = Flows::started(our_address(), peer_address());
    let ban = || nft(&format!("add element inet host banned {{ {} }}", PEER.ip()));
    interrupt(&flows, In, ban, || nft("flush set inet host banned"));
}

fn harmless_change_moves_nothing() {
    let flows = Flows::started(our_address(), peer_address());
    Host::Ours.run(&format!(
        "nft insert rule inet host input tcp dport {CLOSED_PORT} drop"
    ));
    Host::Ours.run("nft add rule inet host output limit rate 1/second log");
    IptablesLegacy.close(In, CLOSED_PORT);
    outlast_a_change(|| flows.work());
    see!(flows.sources());
}

/// The listener was accelerated before the host had any rule.
fn closed_after_listen() {
    let (listener, datagrams) = (listener(), udp().bound(wildcard(OUR_PORT)));
    let peer = peer_client();
    exchange(&listener.accept().unwrap(), &peer);
    carried_by(Carrier::Either);
    Nftables.close(In, OUR_PORT);
    outlast_a_change(|| ());
    see!((attempt(peer_tcp(), our_address()), listener.events()));
    peer_udp().send_to(b"x", our_address()).unwrap();
    see!(datagrams.poll(POLLIN, SHORT_MS));
    Nftables.open();
    let peer = peer_client();
    let ours = listener.accept().unwrap();
    becomes_accelerated(|| exchange(&ours, &peer));
}

fn rejected() {
    for (hook, port) in [("input", OUR_PORT), ("output", PEER_PORT)] {
        let rule = format!("tcp dport {port} reject with tcp reset");
        add_rule("inet", &format!("filter hook {hook}"), &rule);
    }
    carried_by(Carrier::Kernel);
    let _listeners = (listener(), peer_listener());
    see!((
        peer_tcp().connect(our_address()),
        tcp().connect(peer_address())
    ));
}

/// One sender's accepted flow must not open the port to another.
fn closed_to_one_source() {
    add_rule(
        "inet",
        "filter hook input",
        &format!("udp sport {CLOSED_PORT} drop"),
    );
    carried_by(Carrier::Either);
    let (ours, peer) = datagram_pair();
    becomes_accelerated(|| assert!(passes(&peer, &ours)));
    let stranger = peer_udp().bound(PEER.port(CLOSED_PORT));
    see!(passes(&stranger.connected(our_address()), &ours));
    is_accelerated(|| see!(passes(&peer, &ours)));
}

/// Conntrack would take up the connection from any segment that we sent unasked.
fn idle_connection_meets_the_first_rules() {
    let (listener, peer) = (listener(), peer_client());
    let ours = listener.accept().unwrap();
    exchange(&ours, &peer);
    await_acknowledged(&ours);
    await_acknowledged(&peer);
    carried_by(Carrier::Either);
    Host::Ours.run(ADMIT_ONLY_ESTABLISHED);
    outlast_a_change(|| ());
    see!(passes(&peer, &ours));
}

fn banned_while_it_has_no_route() {
    add_rule("inet", "filter hook input", "ct state invalid drop");
    carried_by(Carrier::Either);
    let (ours, peer) = connection();
    becomes_accelerated(|| exchange(&ours, &peer));
    await_acknowledged(&peer);
    Host::Ours.ip(format!("route add blackhole {}", PEER.ip()));
    Nftables.close(In, ours.port());
    outlast_a_change(|| ());
    see!(passes(&peer, &ours));
    Host::Ours.ip(format!("route del blackhole {}", PEER.ip()));
    Nftables.open();
    becomes_accelerated(|| _ = (peer.write(b"?"), ours.read(9)));
}

fn first_rules_come_while_the_process_is_stopped() {
    const OPEN_PORT: u16 = OUR_PORT + 1;
    Flows::to(PEER).work();
    carried_by(Carrier::Either);
    let (ready, says_ready) = new_pipe();
    let child = || {
        let (listener, datagrams) = (listener(), udp().bound(wildcard(OUR_PORT)));
        let admitted = udp().bound(wildcard(OPEN_PORT));
        // The service thread has to have started.
        pause_ms(100);
        says_ready.write(&std::process::id().to_ne_bytes()).unwrap();
        call!(raise(SIGSTOP)).unwrap();
        see!((
            listener.poll(POLLIN, SHORT_MS),
            datagrams.poll(POLLIN, SHORT_MS)
        ));
        see!([(); 3].map(|()| admitted.recv_now()));
    };
    let parent = || {
        let child = i32::from_ne_bytes(ready.read(4).unwrap().0.try_into().unwrap());
        outlast_a_change(|| ());
        carried_by(Carrier::Sidewire);
        peer_udp().send_to(b"early", OURS.port(OPEN_PORT)).unwrap();
        carried_by(Carrier::Either);
        Host::Ours.run_unheard(&format!(
            "{ADMIT_ONLY_ESTABLISHED} ; add rule inet case input udp dport {OPEN_PORT} accept"
        ));
        peer_udp().send_to(b"late", OURS.port(OPEN_PORT)).unwrap();
        peer_udp().send_to(b"late", our_address()).unwrap();
        let client = peer_tcp().nonblocking();
        let started = client.connect(our_address());
        call!(kill(child, SIGCONT)).unwrap();
        (started, client.poll(POLLOUT, 2 * SHORT_MS))
    };
    see!(forked(child, parent));
}

/// Enough connections for the program to get many turns while sidewire judges them.
fn crowd() -> (Vec<Descriptor>, Vec<Descriptor>) {
    let listener = peer_tcp().with(SOL_SOCKET, SO_RCVBUF, 2048);
    let listener = listener.listening(peer_address());
    let pair = |_| (tcp().connected(peer_address()), listener.accept().unwrap());
    (0..300).map(pair).unzip()
}

fn crowd_is_closed_as_a_rule_comes() {
    const UNSENT: usize = 20_000;
    let (ours, peers) = crowd();
    (ours.iter()).for_each(|it| _ = it.write(&pattern(UNSENT)).unwrap());
    carried_by(Carrier::Either);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for connection in ours.into_iter().rev() {
                drop(connection);
                std::thread::sleep(std::time::Duration::from_micros(200));
            }
        });
        add_rule("inet", "filter hook output", "meta l4proto tcp drop");
    });
    // So many take a busy machine longer.
    keep_up(3000, || ());
    let drain = || {
        peers
            .iter()
            .filter(|it| it.recv(UNSENT, MSG_DONTWAIT).is_ok())
            .count()
    };
    see!(drain());
    pause_ms(500);
    see!(drain());
}

/// Nothing may be adopted that could not be handed back.
fn capabilities_go_as_a_rule_does() {
    const CAPABILITY_VERSION_3: u32 = 0x2008_0522;
    Flows::to(PEER).work();
    carried_by(Carrier::Either);
    add_rule("inet", "filter hook output", "limit rate 1/second log");
    outlast_a_change(|| ());
    let (ours, peers) = crowd();
    Host::Ours.run_unheard("nft flush table inet case");
    let (header, nothing) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    see!(call!(syscall(SYS_capset, &header, &nothing)));
    outlast_a_change(|| ());
    Host::Ours.run_unheard("nft add rule inet case filter_hook_output meta l4proto tcp drop");
    outlast_a_change(|| ());
    ours.iter().for_each(|it| _ = it.write(b"?"));
    pause_ms(100);
    see!(peers.iter().any(|it| it.recv_now().is_ok()));
}
