//! Each kind of rule in iptables, through both back ends and for both versions of IP.

use super::*;

/// Rules are separated by semicolons.
fn check(name: &str, chain: &str, direction: Direction, versions: &[bool], table: &str) {
    for back_end in BACK_ENDS {
        let mut fixture = Fixture::new();
        for &ipv6 in versions {
            for (rules, expected) in cases(table) {
                let lines: String = rules
                    .split("; ")
                    .map(|rule| format!("-A {chain} {rule}\n"))
                    .collect();
                let text = format!(
                    "*{name}\n:back -\n:pass -\n-A back -j RETURN\n-A back -j DROP\n\
                    -A pass -j ACCEPT\n{lines}COMMIT\n"
                );
                restore(back_end, ipv6, &fixture.with_addresses(&text, ipv6));
                let loaded = fixture.rules();
                let outcome = loaded.judge(&fixture.packets(Transport::Tcp, ipv6, direction));
                expect(
                    outcome,
                    expected,
                    &format!("{} {rules}", iptables(back_end, ipv6)),
                );
            }
        }
    }
}

const BOTH: &[bool] = &[false, true];

#[test]
fn what_is_known_of_a_flow_decides() {
    check("filter", "INPUT", IN, BOTH,
        "-s FAR -d NEAR -i eth+ -p tcp --sport 40000 --dport 6000:7000 -j ACCEPT; -j DROP => ok
        -s FAR -d NEAR -i eth0 -p tcp --dport 7000 -j DROP => may drop
        ! -s FAR -j DROP; -d FAR -j DROP; -i eth -j DROP; ! -i eth0 -j DROP; ! -p tcp -j DROP => ok
        -p udp --dport 7000 -j DROP; -p tcp ! --dport 7000 -j DROP => ok
        -p tcp -m multiport --dports 22,80:90,7001 -j REJECT => ok
        -p tcp -m multiport --ports 22,6000:7000 -j REJECT => may reject
        -m iprange --src-range FAR-FAR ! --dst-range FAR-FAR -j ACCEPT; -j DROP => ok
        -p tcp --syn -j DROP; -p tcp --tcp-flags ALL NONE -j DROP => ok
        -p tcp --tcp-flags ALL ALL -j DROP; -p tcp ! --syn -m state --state NEW -j DROP => ok
        -p tcp --tcp-flags RST RST -j DROP => may drop
        -m state --state ESTABLISHED -m comment --comment fine -j ACCEPT; -j DROP => ok
        -m conntrack --ctstate NEW,INVALID,UNTRACKED,DNAT -j DROP => ok
        -m conntrack --ctorigsrc FAR --ctreplsrc NEAR --ctdir ORIGINAL -j ACCEPT; -j DROP => ok
        -m conntrack --ctorigdstport 7000 --ctproto tcp --ctstatus SEEN_REPLY -j ACCEPT; -j DROP => ok
        -m conntrack --ctdir REPLY -j DROP; -m mark --mark 1 -j DROP; -m connmark --mark 1 -j DROP => ok
        -m addrtype ! --dst-type LOCAL -j DROP; -m pkttype --pkt-type multicast -j DROP => ok
        -m addrtype --dst-type LOCAL -j DROP => may drop
        -p tcp; -j back; -j DROP => chain INPUT
        -g back; -j DROP => ok
        -j pass; -j DROP => ok",
    );
    check(
        "filter",
        "INPUT",
        IN,
        &[false],
        "-f -j DROP => ok\n! -f -j DROP => may drop",
    );
    check(
        "filter",
        "INPUT",
        IN,
        &[true],
        "-m rt --rt-type 0 -j DROP; -m frag -j DROP => ok",
    );
    check(
        "filter",
        "OUTPUT",
        OUT,
        BOTH,
        "-o eth0 -m owner --uid-owner 1000 --gid-owner 50-150 -j ACCEPT; -j DROP => ok
        -m owner ! --uid-owner 0 -j DROP => may drop",
    );
}

#[test]
fn what_is_not_known_objects_only_if_it_can_matter() {
    check(
        "filter",
        "INPUT",
        IN,
        BOTH,
        "-m limit --limit 5/s -j ACCEPT => limits the rate
        -m hashlimit --hashlimit-above 5/s --hashlimit-name h -j DROP => limits the rate
        -m quota --quota 1000 -j ACCEPT => quota
        -m string --string GET --algo bm -j DROP => may drop
        -m length --length 1000: -j DROP => may drop
        -m statistic --mode random --probability 0.1 -j DROP => may drop
        -m length --length 1000: -j ACCEPT; -m recent --rcheck -j ACCEPT => ok
        -m recent --set => may record
        -p tcp --dport 22 -m recent --set; -p tcp --dport 22 -m limit -j LOG => ok",
    );
}

#[test]
fn targets_that_do_something_object() {
    check(
        "mangle",
        "PREROUTING",
        IN,
        BOTH,
        "-j LOG => may log
        -j NFQUEUE --queue-bypass => may queue
        -j MARK --set-mark 1 => may mark
        -j CONNMARK --set-mark 1 => conntrack
        -j DSCP --set-dscp 8 => may change
        -j TEE --gateway FAR => copy
        -m rpfilter --invert -j DROP => ok",
    );
    check(
        "raw",
        "PREROUTING",
        IN,
        BOTH,
        "-j CT --notrack => ok
        -m length --length 100 -j NOTRACK => how conntrack follows
        -j CT --zone 3 => zone
        -m conntrack --ctstate ESTABLISHED -j ACCEPT; -j DROP => may drop",
    );
}

#[test]
fn a_legacy_rule_is_named_by_its_line() {
    let mut fixture = Fixture::new();
    run("iptables-legacy -w -A INPUT -p udp -j DROP");
    run("iptables-legacy -w -A INPUT -p tcp -j LOG");
    run("iptables-legacy -w -P OUTPUT DROP");
    let rules = fixture.rules();
    let [inbound, outbound] = [IN, OUT].map(|way| rules.judge(&fixture.tcp(way)));
    let table = "in iptables-legacy table filter may";
    expect(
        inbound,
        &format!("rule 2 of chain INPUT {table} log"),
        "rule",
    );
    expect(
        outbound,
        &format!("policy of chain OUTPUT {table} drop"),
        "policy",
    );
}

#[test]
fn forwarding_only_switches_conntrack_on_and_nat_only_applies() {
    for back_end in BACK_ENDS {
        let mut fixture = Fixture::new();
        let forward = "*filter\n:FORWARD DROP\n-A FORWARD -m state --state NEW -j DROP\nCOMMIT\n";
        restore(back_end, true, forward);
        let rules = fixture.rules();
        assert!(!rules.apply_to(&fixture.eth0) && rules.tracks(true) && !rules.tracks(false));
        restore(
            back_end,
            false,
            "*nat\n-A POSTROUTING -j MASQUERADE\nCOMMIT\n",
        );
        let rules = fixture.rules();
        assert!(rules.apply_to(&fixture.eth0) && rules.tracks(false));
        expect(rules.judge(&fixture.tcp(OUT)), "ok", back_end);
    }
}

/// A service has `CAP_NET_ADMIN`, and may not read root's list of the legacy tables.
#[test]
fn legacy_tables_are_found_without_their_list() {
    use rustix::thread::{CapabilitySet, capabilities, set_capabilities, set_thread_res_uid};

    let fixture = Fixture::new();
    run(&format!(
        "iptables-legacy -w -A INPUT -p tcp --dport {LOCAL_PORT} -j DROP"
    ));
    let rules = fixture.lab.near.run(|| {
        let mut sets = capabilities(None).unwrap();
        rustix::thread::set_thread_groups(&[]).unwrap();
        rustix::thread::set_thread_gid(rustix::process::Gid::from_raw(65534)).unwrap();
        // Only the effective user changes, so that the thread may take a capability up again.
        set_thread_res_uid(None, rustix::process::Uid::from_raw(65534), None).unwrap();
        sets.effective = CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW;
        set_capabilities(None, sets).unwrap();
        assert!(std::fs::read("/proc/thread-self/net/ip_tables_names").is_err());
        Watcher::open().unwrap().read().unwrap()
    });
    expect(rules.judge(&fixture.tcp(IN)), "INPUT", "in");
    expect(rules.judge(&fixture.tcp(OUT)), "ok", "out");
}
