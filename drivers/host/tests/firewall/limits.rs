//! Rulesets that are large, deep or tangled.

use rustix::io::Errno;

use super::*;

/// `depth` chains, each of which may jump to the next `width` times.
fn ladder(depth: usize, width: usize) -> String {
    let chains: String = (0..=depth).map(|n| format!(":c{n} -\n")).collect();
    let rung = |n| format!("-A c{n} -m length --length 99 -j c{}\n", n + 1).repeat(width);
    let rungs: String = (0..depth).map(rung).collect();
    format!("*filter\n{chains}-A INPUT -j c0\n{rungs}COMMIT\n")
}

#[test]
fn tangled_and_deep_jumps_need_little_time_or_stack() {
    let mut fixture = Fixture::new();
    for (depth, width, expected) in [(30, 10, "ok"), (200, 1, "more rules than sidewire follows")] {
        restore("legacy", false, &ladder(depth, width));
        let (rules, packets) = (fixture.rules(), fixture.tcp(IN));
        let outcome = std::thread::scope(|scope| {
            let thread = std::thread::Builder::new().stack_size(32 << 10);
            let judging = thread.spawn_scoped(scope, || rules.judge(&packets));
            judging.unwrap().join().unwrap()
        });
        expect(outcome, expected, "ladder");
    }
}

#[test]
fn too_large_a_ruleset_is_refused_until_it_shrinks() {
    let mut fixture = Fixture::new();
    let rule = format!("add rule ip t c {}\n", "counter ".repeat(40));
    fixture.load("table ip t { chain c { type filter hook input priority 0; }; }");
    for _ in 0..12 {
        feed("nft -f -", &rule.repeat(500));
    }
    for _ in 0..3 {
        assert_eq!(fixture.watcher.read().unwrap_err(), Errno::TOOBIG);
    }
    assert!(!fixture.load("").apply_to(&fixture.eth0));
}

#[test]
fn a_large_blocklist_is_searched_exactly() {
    let mut fixture = Fixture::new();
    let network = |n: u32| std::net::Ipv4Addr::from_bits(0x0a00_0000 + (n << 9));
    let elements: Vec<_> = (0..10_000).map(|n| format!("{}/24", network(n))).collect();
    let rules = fixture.load(&format!(
        "table ip t {{ chain c {{ type filter hook input priority 0; ip saddr {{ {} }} drop; }}; }}",
        elements.join(",")
    ));
    let mut packets = fixture.tcp(IN);
    for n in 0..10_000 {
        for (offset, passes) in [(0, false), (255, false), (256, true), (511, true)] {
            let address = std::net::Ipv4Addr::from_bits(network(n).to_bits() + offset);
            packets.flow.remote.set_ip(address.into());
            assert_eq!(rules.judge(&packets).is_ok(), passes, "{address}");
        }
    }
}
