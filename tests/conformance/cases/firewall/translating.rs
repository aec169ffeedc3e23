//! Flows whose addresses or ports the host rewrites. They stay with the kernel, and no others.

use super::*;

cases! {
    VERSIONS: [
        redirected_by_nftables, redirected_by_iptables_nft, redirected_by_iptables_legacy,
        service_address, source_is_translated, rewritten_without_conntrack,
        redirected_a_moment_ago,
    ],
}

/// The port that the peer dials.
const PUBLIC_PORT: u16 = 80;

fn serve_redirected() {
    carried_by(Carrier::Either);
    let (listener, datagrams) = (listener(), udp().bound(wildcard(OUR_PORT)));
    for port in [PUBLIC_PORT, OUR_PORT] {
        let (peer, asker) = (peer_tcp().connected(OURS.port(port)), peer_udp());
        let ours = listener.accept().unwrap();
        let original = ours.get_bytes(by_version(SOL_IP, SOL_IPV6), SO_ORIGINAL_DST, 28);
        see!((ours.name(), original));
        let ask = || {
            asker.send_to(b"question", OURS.port(port)).unwrap();
            let (_, from) = datagrams.recv_from(9).unwrap();
            datagrams.send_to(b"answer", from.unwrap()).unwrap();
            asker.recv_from(9)
        };
        if port == PUBLIC_PORT {
            stays_with_the_kernel(|| exchange(&ours, &peer));
            stays_with_the_kernel(|| see!(ask()));
        } else {
            becomes_accelerated(|| exchange(&ours, &peer));
            becomes_accelerated(|| _ = ask());
            see!(ask());
        }
    }
}

fn redirected_by_nftables() {
    for protocol in ["tcp", "udp"] {
        let rule = format!("{protocol} dport {PUBLIC_PORT} redirect to :{OUR_PORT}");
        add_rule("inet", "nat hook prerouting", &rule);
    }
    serve_redirected();
}

fn redirected_by(filter: Filter) {
    for protocol in ["tcp", "udp"] {
        filter.iptables(&format!(
            "-t nat -A PREROUTING -p {protocol} --dport {PUBLIC_PORT} \
             -j REDIRECT --to-ports {OUR_PORT}"
        ));
    }
    serve_redirected();
}

fn redirected_by_iptables_nft() {
    redirected_by(Filter::IptablesNft);
}

fn redirected_by_iptables_legacy() {
    redirected_by(Filter::IptablesLegacy);
}

/// Nothing announces a change of iptables-legacy.
fn redirected_a_moment_ago() {
    carried_by(Carrier::Either);
    let listener = listener();
    Filter::IptablesLegacy.iptables(&format!(
        "-t nat -A PREROUTING -p tcp --dport {PUBLIC_PORT} -j REDIRECT --to-ports {OUR_PORT}"
    ));
    let peer = peer_tcp().connected(OURS.port(PUBLIC_PORT));
    let ours = listener.accept().unwrap();
    stays_with_the_kernel(|| exchange(&ours, &peer));
    see!(ours.name());
}

/// Connects over TCP and UDP to `dialled`, which the rules lead to the peer.
fn reach_the_peer_at(dialled: Address) {
    carried_by(Carrier::Either);
    let (listener, receiver) = (peer_listener(), peer_udp().bound(peer_address()));
    let (stream, datagrams) = (tcp().connected(dialled), udp().connected(dialled));
    datagrams.write(b"first").unwrap();
    let (_, from) = receiver.recv_from(9).unwrap();
    let flows = Flows([
        (stream, listener.accept().unwrap()),
        (datagrams, receiver.connected(from.unwrap())),
    ]);
    both_stay_with_the_kernel(&flows);
    see!((flows.sources(), flows.0[0].0.peer_name()));
}

fn service_address() {
    let (header, service) = (by_version("ip", "ip6"), VACANT.ip());
    let rule = format!("{header} daddr {service} dnat {header} to {}", PEER.ip());
    add_rule("inet", "nat hook output", &rule);
    reach_the_peer_at(VACANT.port(PEER_PORT));
    see!(Flows::started(wildcard(0), PEER.port(0)).sources());
}

fn source_is_translated() {
    Host::Ours.add_inner_address(REMOTE);
    Host::Peer.ip(format!("route add {} via {}", REMOTE.ip(), OURS.ip()));
    let header = by_version("ip", "ip6");
    let rule = format!(
        "meta l4proto {{ tcp, udp }} th dport {PEER_PORT} snat {header} to {}",
        REMOTE.ip()
    );
    add_rule("inet", "nat hook postrouting", &rule);
    reach_the_peer_at(peer_address());
}

/// No entry tells of this translation.
fn rewritten_without_conntrack() {
    for protocol in ["tcp", "udp"] {
        let out = format!("{protocol} dport {PUBLIC_PORT} {protocol} dport set {PEER_PORT}");
        let back = format!("{protocol} sport {PEER_PORT} {protocol} sport set {PUBLIC_PORT}");
        add_rule("inet", "filter hook output", &out);
        add_rule("inet", "filter hook prerouting", &back);
    }
    reach_the_peer_at(PEER.port(PUBLIC_PORT));
}
