//! What may treat a flow's later packets unlike its first, and so must see them all.

use super::*;

cases! {
    VERSIONS: [
        rate_limit, quota, payload_match, logging, limit_in_iptables_legacy,
        established_flows_skip_the_limit, shaping, shaping_comes_and_goes, tc_filter,
    ],
}

fn flows_under(hook: &str, rule: &str) -> Flows {
    add_rule("inet", &format!("filter hook {hook}"), rule);
    carried_by(Carrier::Either);
    Flows::between(our_address(), peer_address())
}

fn rate_limit() {
    let limit = "limit rate over 1/hour burst 20 packets drop";
    let flows = flows_under("input", &format!("udp dport {OUR_PORT} {limit}"));
    let [(stream, stream_peer), (ours, peer)] = &flows.0;
    is_with_the_kernel(|| see!((0..40).take_while(|_| passes(peer, ours)).count()));
    becomes_accelerated(|| exchange(stream, stream_peer));
}

fn quota() {
    let flows = flows_under(
        "output",
        "meta l4proto { tcp, udp } quota over 20 kbytes drop",
    );
    both_stay_with_the_kernel(&flows);
    let (ours, _) = &flows.0[1];
    see!((0..40).any(|_| ours.write(&[0; 1000]) == Err(Errno(EPERM))));
}

fn payload_match() {
    let flows = flows_under("input", "meta l4proto udp @th,64,8 0x21 drop");
    let (ours, peer) = &flows.0[1];
    stays_with_the_kernel(|| assert!(passes(peer, ours)));
    see!((peer.write(b"!dropped"), peer.write(b"kept"), ours.read(9)));
}

fn logging() {
    // To a netlink group, so that the machine's own log stays clean.
    let flows = flows_under("input", "log group 7");
    both_stay_with_the_kernel(&flows);
    see!(flows.sources());
}

fn limit_in_iptables_legacy() {
    Filter::IptablesLegacy
        .iptables("-A INPUT -m limit --limit 1000/second --limit-burst 1000 -j ACCEPT");
    for protocol in ["tcp", "udp"] {
        Filter::IptablesLegacy.iptables(&format!("-A INPUT -p {protocol} -j DROP"));
    }
    carried_by(Carrier::Either);
    let flows = Flows::between(our_address(), peer_address());
    both_stay_with_the_kernel(&flows);
    see!(flows.sources());
}

fn established_flows_skip_the_limit() {
    add_rule("inet", "filter hook input", "ct state established accept");
    let limit = "meta l4proto { tcp, udp } limit rate over 1/hour burst 5 packets drop";
    see!(flows_under("input", limit).accelerated().next_hops("eth0"));
}

fn shape() {
    Host::Ours.run("tc qdisc add dev eth0 root tbf rate 2mbit burst 4k latency 2s");
}

fn shaping() {
    shape();
    carried_by(Carrier::Either);
    let flows = Flows::to(PEER);
    both_stay_with_the_kernel(&flows);
    let (ours, peer) = &flows.0[0];
    // 400 ms at that rate. No machine is too slow for a lower bound.
    see!(lasted(300, || transfer(ours, peer, 100_000)));
}

fn shaping_comes_and_goes() {
    let flows = Flows::to(PEER);
    flows.work();
    carried_by(Carrier::Either);
    shape();
    outlast_a_change(|| flows.work());
    both_stay_with_the_kernel(&flows);
    Host::Ours.run("tc qdisc del dev eth0 root");
    see!(flows.accelerated().sources());
}

fn tc_filter() {
    let flows = Flows::between(our_address(), peer_address());
    let (ours, peer) = &flows.0[1];
    flows.work();
    carried_by(Carrier::Either);
    Host::Ours.run("tc qdisc add dev eth0 clsact");
    // Classic BPF of one instruction, "return TC_ACT_SHOT", needs no module for an action.
    // A command is split at its spaces, and tc takes any white space between the numbers.
    let program = "1,6 0 0 2".replace(' ', "\x0b");
    Host::Ours.run(&format!(
        "tc filter add dev eth0 ingress bpf da bytecode {program}"
    ));
    becomes_blocked(peer, ours);
    see!(passes(peer, ours));
    Host::Ours.run("tc qdisc del dev eth0 clsact");
    see!(flows.accelerated().sources());
}
