//! The rulesets that hosts usually have. Debian's own are the installed files. The others are
//! imitated, since their packages bring services.

use super::*;

/// Every kind of flow to or from `LOCAL_PORT`.
fn expect_allowed_flows_to_pass(fixture: &mut Fixture, name: &str) {
    let rules = fixture.rules();
    assert!(rules.apply_to(&fixture.eth0) && rules.hidden_translation().is_none());
    for ipv6 in [false, true] {
        let mut flows = vec![fixture.feed(ipv6)];
        for (way, ours) in [(IN, false), (OUT, true)] {
            let udp = fixture.packets(Transport::Udp, ipv6, way);
            let tracking = Some(Tracking { ours, ..NEW });
            flows.extend([fixture.packets(Transport::Tcp, ipv6, way), udp]);
            flows.push(Packets { tracking, ..udp });
        }
        let mut published = *flows.last().unwrap();
        published.flow.remote.set_ip(group(ipv6));
        for packets in flows.iter().chain([&published]) {
            expect(rules.judge(packets), "ok", &format!("{name}: {packets:?}"));
        }
    }
}

fn expect_a_feed_to_another_port_to_object(fixture: &mut Fixture) {
    let rules = fixture.rules();
    for ipv6 in [false, true] {
        let mut packets = fixture.feed(ipv6);
        packets.flow.local.set_port(LOCAL_PORT + 1);
        assert!(matches!(rules.judge(&packets), Err(Objection::Rule(_))));
    }
}

fn with_iptables(back_end: &str, text: &str) -> Fixture {
    let fixture = Fixture::new();
    for (ipv6, own, other) in [(false, "4 ", "6 "), (true, "6 ", "4 ")] {
        let lines = text.lines().filter(|line| !line.starts_with(other));
        let lines: String = lines
            .flat_map(|line| [line.trim_start_matches(own), "\n"])
            .collect();
        restore(back_end, ipv6, &fixture.with_addresses(&lines, ipv6));
    }
    fixture
}

#[test]
fn ufw() {
    for back_end in BACK_ENDS {
        let mut fixture = with_iptables(back_end, include_str!("stock/ufw.rules"));
        expect_allowed_flows_to_pass(&mut fixture, back_end);
        expect_a_feed_to_another_port_to_object(&mut fixture);
        let (rules, mut limited) = (fixture.rules(), fixture.tcp(IN));
        limited.flow.local.set_port(22);
        expect(rules.judge(&limited), "ok", "a port under `ufw limit`");
    }
}

#[test]
fn docker_and_fail2ban() {
    for back_end in BACK_ENDS {
        let mut fixture = with_iptables(back_end, include_str!("stock/docker.rules"));
        expect_allowed_flows_to_pass(&mut fixture, back_end);
        let (rules, mut banned) = (fixture.rules(), fixture.tcp(IN));
        banned.flow.local.set_port(22);
        expect(rules.judge(&banned), "chain jail", back_end);
    }
}

#[test]
fn firewalld() {
    let mut fixture = Fixture::new();
    let rules = fixture.load(&fixture.with_addresses(include_str!("stock/firewalld.nft"), false));
    expect_allowed_flows_to_pass(&mut fixture, "firewalld");
    expect_a_feed_to_another_port_to_object(&mut fixture);
    let stray = fixture.packets(Transport::Tcp, true, Direction::Inbound(WayBack::Elsewhere));
    expect(rules.judge(&stray), "chain reverse_path", "asymmetric");
}

#[test]
fn debians_examples() {
    const EXAMPLES: &str = "/usr/share/doc/nftables/examples";
    let mut fixture = Fixture::new();
    // Empty chains, as in the `/etc/nftables.conf` that the package installs.
    run(&format!("nft -f {EXAMPLES}/inet-filter.nft"));
    assert!(!fixture.rules().apply_to(&fixture.eth0));
    run(&format!("nft -f {EXAMPLES}/workstation.nft"));
    run("nft insert rule inet filter input index 2 th dport 7000 ct state new accept");
    expect_allowed_flows_to_pass(&mut fixture, "workstation");
    expect_a_feed_to_another_port_to_object(&mut fixture);
}
