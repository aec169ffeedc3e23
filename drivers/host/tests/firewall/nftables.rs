//! Each kind of rule in nftables' own language.

use super::*;

const DECLARATIONS: &str = "
    set listed { type ipv4_addr; elements = { 192.0.2.1, FAR } }
    set others { type ipv4_addr; elements = { 192.0.2.1 } }
    set empty { type ether_addr; }
    set timed { type ipv4_addr; flags timeout; }
    set filled { type ipv4_addr; flags dynamic; }
    set metered { type ipv4_addr; limit rate 1/second; elements = { FAR } }
    counter tally {}
    quota allowance { 10 mbytes }
    chain pass { accept; }
    chain back { return; drop; }
    chain refuse { reject; }";

fn check(hook: &str, direction: Direction, table: &str) {
    let mut fixture = Fixture::new();
    for (rules, expected) in cases(table) {
        let chain = format!("chain c {{ type filter hook {hook}; {rules}; }}");
        let ruleset = format!("table inet t {{ {DECLARATIONS}\n{chain}\n}}");
        let loaded = fixture.load(&fixture.with_addresses(&ruleset, false));
        expect(loaded.judge(&fixture.tcp(direction)), expected, rules);
    }
}

fn check_input(table: &str) {
    check("input priority 0", IN, table);
}

#[test]
fn what_is_known_of_a_flow_decides() {
    check_input(
        "policy drop => the policy of chain c in nftables table inet t may drop its packets
        tcp dport 7000 drop => of chain c in nftables table inet t may drop its packets
        tcp dport 22 drop; udp dport 7000 drop; tcp sport < 40000 drop; tcp sport > 40000 drop => ok
        policy drop; ip saddr FAR ip daddr NEAR tcp sport 40000 tcp dport 6000-7000 accept => ok
        policy drop; ip saddr 198.18.0.0/15 iif eth0 iifname \"eth*\" iiftype ether accept => ok
        iifname != eth0 drop; iif lo drop; meta pkttype != host drop; meta mark != 0 drop => ok
        ip6 saddr ::/0 drop; ip frag-off & 0x3fff != 0 drop; ip hdrlength != 5 drop => ok
        fib daddr . iif type != local drop; fib saddr type != unicast drop => ok
        fib saddr . iif oif missing drop; fib saddr . iif oif 0 drop => ok
        ct state != established drop; ct direction reply drop; ct status dnat drop => ok
        policy drop; meta l4proto tcp ct original ip saddr FAR ct reply proto-src 7000 ct mark 0 accept => ok
        meta mark 1-9 drop; ct mark > 3 drop => ok
        tcp flags syn drop; tcp flags & (fin|syn|rst|ack) == 0 drop; tcp flags == 0 drop => ok
        tcp flags & (fin|ack) == fin|ack drop => drop
        tcp flags rst log => log",
    );
    check(
        "output priority 0",
        OUT,
        "policy drop; meta skuid 1000 meta skgid 50-150 oifname eth0 ct direction reply accept => ok
        meta skuid != 1000 drop; iif eth0 drop; tcp dport 7000 drop => ok
        tcp sport 7000 drop => drop",
    );
}

#[test]
fn what_is_not_known_objects_only_if_it_can_matter() {
    check_input(
        "meta length > 1000 drop => drop
        ip ttl 1 drop => drop
        @th,160,32 0x47455420 drop => drop
        ether saddr 02:00:00:00:00:01 drop => drop
        numgen random mod 100 0 drop => drop
        meta hour \"01:00\"-\"02:00\" drop => drop
        ct bytes > 1000000 drop => drop
        policy drop; meta length < 100 accept => policy
        meta length > 1000 accept; meta length > 1000 counter comment \"large\" => ok
        meta length > 1000 tcp dport 22 drop => ok
        policy drop; ip ttl 1 jump back; accept => ok
        limit rate 10/second accept => limits the rate of its packets
        limit rate over 10/second drop => limits the rate
        limit rate 10/second counter; limit rate 1/second tcp dport 22 drop => ok
        ct state established accept; limit rate over 10/second drop => ok
        quota over 1 mbytes drop => quota
        quota name allowance => quota
        counter name tally => ok",
    );
}

#[test]
fn statements_that_do_something_object() {
    check(
        "prerouting priority 0",
        IN,
        "log => may log
        reject => may reject
        meta mark set 1 => may mark
        meta nftrace set 1 => may log
        ct mark set 1 => conntrack
        ip dscp set cs1 => may change
        tcp option maxseg size set 1000 => may change
        tcp flags syn tcp option maxseg size set 1000 => ok
        tcp dport set 80 => may rewrite
        meta l4proto tcp tproxy to :80 => divert
        add @filled { ip saddr } => may record",
    );
}

#[test]
fn sets_and_maps_are_searched() {
    check_input(
        "ip saddr @listed drop => drop
        ip saddr @others drop; ip saddr != @listed drop; ether saddr @empty drop => ok
        ip saddr @timed drop => drop
        ip saddr @filled drop => drop
        ip saddr @filled tcp dport 22 drop => ok
        ip saddr @metered accept => limits the rate
        tcp dport { 1-6999, 7001-8000 } drop => ok
        tcp dport { 1-10, 7000-8000 } drop => drop
        tcp dport { 1-10, 6000-7000 } drop => drop
        tcp dport { 1, 5000-65535 } drop => drop
        policy drop; tcp dport vmap { 1-6999 : drop, 7000-7001 : accept, 7002-8000 : drop } => ok
        policy drop; ip saddr . tcp dport . iifname { FAR . 7000 . eth0 } accept => ok
        ip saddr . tcp dport { FAR . 7001, NEAR . 7000 } drop => ok
        ip saddr . tcp dport { 198.18.0.0/16 . 1-6999, 10.0.0.0/8 . 1-9000 } drop => ok
        ip saddr . tcp dport { 0.0.0.0/0 . 6000-8000, 198.0.0.0/12 . 1-9 } drop => drop
        policy drop; ct state vmap { established : accept, invalid : drop } => ok
        tcp dport vmap { 22 : accept, * : drop } => drop
        tcp dport vmap { 7000 : continue }; drop => drop
        policy drop; iifname vmap { eth0 : jump pass, lo : jump refuse } => ok
        meta length vmap { 1 : jump pass, 2 : jump back } => ok
        meta length vmap { 1 : jump pass, 2 : jump refuse } => chain refuse
        policy drop; meta length vmap { 1 : accept } => policy",
    );
}

#[test]
fn jumps_return_and_gotos_do_not() {
    check_input(
        "jump back; drop => rule
        goto back; drop => ok
        policy drop; goto back; accept => policy
        policy drop; jump pass => ok
        policy drop; return; accept => policy
        tcp dport 7000 jump { log; } => may log",
    );
}

#[test]
fn only_chains_on_the_flows_way_count() {
    let mut fixture = Fixture::new();
    run("ip link add eth1 type veth peer name eth2");
    for (family, chain, applies, inbound, outbound) in [
        ("ip", "filter hook prerouting", true, "drop", "ok"),
        ("ip", "filter hook postrouting", true, "ok", "drop"),
        ("ip", "route hook output", true, "ok", "drop"),
        ("ip", "nat hook output", true, "ok", "ok"),
        ("ip", "filter hook forward", false, "ok", "ok"),
        ("ip6", "filter hook input", true, "ok", "ok"),
        (
            "inet",
            "filter hook ingress device eth0",
            true,
            "drop",
            "ok",
        ),
        (
            "netdev",
            "filter hook ingress device eth0",
            true,
            "drop",
            "ok",
        ),
        (
            "netdev",
            "filter hook egress devices = { eth1, eth0 }",
            true,
            "ok",
            "drop",
        ),
        (
            "netdev",
            "filter hook ingress device eth1",
            false,
            "ok",
            "ok",
        ),
        ("bridge", "filter hook input", false, "ok", "ok"),
        ("arp", "filter hook input", false, "ok", "ok"),
    ] {
        let table = |flags, rules| {
            format!(
                "table {family} t {{ {flags}\nchain c {{ type {chain} priority 0; {rules} }}\n}}"
            )
        };
        let rules = fixture.load(&table("", "drop;"));
        assert_eq!(rules.apply_to(&fixture.eth0), applies, "{family} {chain}");
        expect(rules.judge(&fixture.tcp(IN)), inbound, chain);
        expect(rules.judge(&fixture.tcp(OUT)), outbound, chain);
        for idle in [table("flags dormant", "drop;"), table("", "")] {
            assert!(!fixture.load(&idle).apply_to(&fixture.eth0), "{idle}");
        }
    }
}

#[test]
fn a_devices_chain_still_counts_once_it_is_renamed() {
    let mut fixture = Fixture::new();
    let rules = fixture.load(
        "table netdev t { chain c { type filter hook ingress device eth0 priority 0; drop; }; }",
    );
    fixture.eth0.name = "wan0".into();
    expect(rules.judge(&fixture.tcp(IN)), "drop", "renamed");
}

#[test]
fn conntracks_entry_is_seen_only_after_conntrack() {
    let mut fixture = Fixture::new();
    for (early, tracking, expected) in [
        ("", Some(ESTABLISHED), "ok"),
        ("", Some(NEW), "policy of chain late"),
        (
            "",
            Some(Tracking {
                expected: true,
                ..NEW
            }),
            "ok",
        ),
        ("", None, "no entry"),
        ("notrack;", None, "ok"),
        ("tcp dport 22 notrack;", None, "no entry"),
        ("ip ttl 1 notrack;", None, "how conntrack follows"),
        ("ip ttl 1 accept; notrack;", None, "how conntrack follows"),
        (
            "ct state established accept; drop;",
            Some(ESTABLISHED),
            "chain early",
        ),
    ] {
        let rules = fixture.load(&format!(
            "table ip t {{
                chain early {{ type filter hook prerouting priority raw; {early} }}
                chain late {{
                    type filter hook input priority 0; policy drop;
                    ct state established,related,untracked accept
                }}
            }}"
        ));
        assert_eq!([false, true].map(|ipv6| rules.tracks(ipv6)), [true, false]);
        let packets = Packets {
            tracking,
            ..fixture.tcp(IN)
        };
        expect(rules.judge(&packets), expected, early);
    }
}

#[test]
fn a_new_flow_must_also_pass_once_answered_unless_it_is_multicast() {
    let mut fixture = Fixture::new();
    let rules = fixture.load(
        "table ip t { chain c { type filter hook input priority 0; ct state != new drop; }; }",
    );
    let mut unicast = fixture.packets(Transport::Udp, false, IN);
    unicast.tracking = Some(NEW);
    expect(rules.judge(&unicast), "drop", "unicast");
    expect(rules.judge(&fixture.feed(false)), "ok", "multicast");
}

#[test]
fn zones_and_stateless_rewriting_are_hidden_translation() {
    let mut fixture = Fixture::new();
    for (hook, rule, is_hidden) in [
        ("filter hook prerouting", "ct zone set 5", true),
        (
            "filter hook prerouting",
            "udp dport 9 ip daddr set 192.0.2.1",
            true,
        ),
        ("filter hook output", "udp dport set 9", true),
        ("filter hook forward", "udp dport set 9", false),
        ("filter hook output", "ip ttl set 9", false),
        (
            "nat hook prerouting",
            "tcp dport 80 redirect to 8080",
            false,
        ),
    ] {
        let rules = fixture.load(&format!(
            "table ip t {{ chain d {{ {rule}; }}; chain c {{ type {hook} priority 0; jump d; }}; }}"
        ));
        assert_eq!(rules.hidden_translation().is_some(), is_hidden, "{rule}");
    }
}
