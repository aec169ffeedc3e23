//! Random rulesets, judged by us and then by Linux.

use std::io::Read;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::time::Duration;

use fastrand::Rng;

use super::*;

const ROUNDS: u64 = 150;
const TIMEOUT: Option<Duration> = Some(Duration::from_secs(10));
/// Keeps conntrack on while the rules under test come and go.
const TRACKING: &str = "table inet tracking { chain c { ct state new; }; }";

/// Tests that we must answer exactly, then tests that we cannot. `IP` is `ip` or `ip6`.
const NFT_TESTS: [&str; 2] = [
    "tcp dport 7000|udp sport != 7000|th dport 1-7000|th sport > 7000|th dport { 22, 40000 }|\
    th sport { 1-6999, 7001-40000 }|meta l4proto udp|IP saddr FAR|IP daddr != NEAR|iif eth0|\
    iifname \"eth*\"|oifname != eth0|oif eth0|meta mark 0|meta protocol ip6|\
    IP saddr . th dport { FAR . 7000, NEAR . 9 }|IP daddr . th sport { FAR . 1-7000, NEAR . 1-9 }|\
    fib daddr type local|fib saddr type != unicast|ct state established|ct state new,untracked|\
    ct direction reply|ct status seen-reply|ct original IP saddr FAR|ct mark != 0|\
    meta l4proto udp ct reply proto-dst 7000",
    "meta length > 200|numgen random mod 2 0|limit rate 1/hour burst 1 packets|tcp flags psh|\
    tcp flags syn|meta pkttype multicast|meta skuid 0|ct state invalid|exthdr frag missing",
];
const IPTABLES_TESTS: [&str; 2] = [
    "-p tcp --dport 7000|-p udp ! --sport 7000|-p udp -m multiport --ports 22,6000:7000|\
    -p udp -m multiport ! --dports 40000|! -p tcp|-s FAR|! -d NEAR|-m mark ! --mark 0|\
    -m iprange --dst-range FAR-FAR|-m addrtype --dst-type LOCAL|-m addrtype ! --src-type LOCAL|\
    -m state --state ESTABLISHED|-m conntrack ! --ctstate NEW,UNTRACKED|-m connmark --mark 0|\
    -m conntrack --ctdir REPLY|-m conntrack --ctdir ORIGINAL|-m conntrack --ctrepldst FAR|\
    -m conntrack ! --ctorigdstport 7000|-m conntrack --ctstate NEW,ESTABLISHED --ctreplsrcport 7000",
    "-m length --length 200:|-m statistic --mode nth --every 2 --packet 0|-p tcp ! --syn|\
    -m limit --limit 1/hour --limit-burst 1|-m pkttype --pkt-type unicast|\
    -m addrtype --dst-type MULTICAST|-m conntrack --ctstatus ASSURED",
];

struct Generator {
    rng: Rng,
    /// Uses only what we can know, so that an objection must mean a drop.
    is_exact: bool,
}

impl Generator {
    fn pick<'a>(&mut self, choices: &'a str) -> &'a str {
        self.rng
            .choice(choices.split('|').collect::<Vec<_>>())
            .unwrap()
    }

    fn test(&mut self, tests: [&'static str; 2]) -> &'static str {
        let is_vague = !self.is_exact && self.rng.u8(..3) == 0;
        self.pick(tests[usize::from(is_vague)])
    }

    /// Chains `c1` and `c2` are jumped to, each only from those before it.
    fn nft_rules(&mut self, level: usize) -> String {
        let rule = |_| {
            let next = format!("c{}", level + 1);
            let verdicts = "accept|accept|drop|return|counter|jump NEXT|goto NEXT|\
                th dport vmap { 7000 : jump NEXT, 22 : drop }|\
                meta l4proto vmap { tcp : drop, * : goto NEXT }";
            let verdict = self.pick(if level < 2 {
                verdicts
            } else {
                "accept|drop|return"
            });
            format!(
                "{} {}\n",
                self.test(NFT_TESTS),
                verdict.replace("NEXT", &next)
            )
        };
        (0..3).map(rule).collect()
    }

    fn nft(&mut self, ipv6: bool) -> String {
        let mut chains = format!("chain c2 {{\n{}}}\n", self.nft_rules(2));
        chains += &format!("chain c1 {{\n{}}}\n", self.nft_rules(1));
        for name in ["a", "b"] {
            let hook = self.pick("prerouting|input|output|postrouting");
            let priority = self.pick(if self.is_exact {
                "-150|0"
            } else {
                "-300|-200|0"
            });
            let policy = self.pick("accept|accept|drop");
            chains += &format!(
                "chain {name} {{ type filter hook {hook} priority {priority}; policy {policy};
                meta l4proto != {{ tcp, udp }} accept\n{}}}\n",
                self.nft_rules(0)
            );
        }
        format!("table inet t {{\n{chains}}}").replace("IP", if ipv6 { "ip6" } else { "ip" })
    }

    fn iptables(&mut self) -> String {
        let mut text = String::from("*mangle\n:c1 -\n:c2 -\n");
        let bases = [
            self.pick("PREROUTING|INPUT"),
            self.pick("OUTPUT|POSTROUTING"),
        ];
        for chain in ["PREROUTING", "INPUT", "OUTPUT", "POSTROUTING"] {
            let is_used = bases.contains(&chain);
            let policy = self.pick(if is_used {
                "ACCEPT|ACCEPT|DROP"
            } else {
                "ACCEPT"
            });
            text += &format!(":{chain} {policy}\n-A {chain} -p 58 -j ACCEPT\n");
        }
        for (chain, next) in [
            (bases[0], "c1"),
            (bases[1], "c1"),
            ("c1", "c2"),
            ("c2", "RETURN"),
        ] {
            for _ in 0..3 {
                let target = self.pick("-j ACCEPT|-j ACCEPT|-j DROP|-j RETURN||-j NEXT|-g NEXT");
                let target = target.replace("NEXT", next).replace("-g RETURN", "");
                text += &format!("-A {chain} {} {target}\n", self.test(IPTABLES_TESTS));
            }
        }
        text + "COMMIT\n"
    }
}

/// Whether datagrams of several sizes all arrive. Only if they should is it worth waiting.
fn delivers(from: &UdpSocket, to: &UdpSocket, round: u64, waits: bool) -> bool {
    to.set_read_timeout(TIMEOUT).unwrap();
    to.set_nonblocking(!waits).unwrap();
    [10, 1000, 11].into_iter().all(|size| {
        let (sent, mut buffer) = (vec![round as u8; size], [0; 1000]);
        let is_sent = from.send_to(&sent, to.local_addr().unwrap()).is_ok();
        let mut arrivals =
            std::iter::from_fn(|| to.recv(&mut buffer).ok().map(|n| buffer[..n] == sent));
        is_sent && arrivals.any(|is_ours| is_ours)
    })
}

fn compare(ipv6: bool, load: impl Fn(&Fixture, &mut Generator) -> String) {
    let mut fixture = Fixture::new();
    fixture.load(TRACKING);
    let Flow { local, remote, .. } = fixture.packets(Transport::Udp, ipv6, IN).flow;
    let far = &fixture.lab.far;
    let near_udp = UdpSocket::bind(local).unwrap();
    let far_udp = far.run(|| UdpSocket::bind(remote)).unwrap();
    // The near host begins the IPv6 flow, and the far host the IPv4 one.
    let [first, second] = if ipv6 {
        [&near_udp, &far_udp]
    } else {
        [&far_udp, &near_udp]
    };
    assert!(delivers(first, second, 255, true) && delivers(second, first, 255, true));
    let listener = TcpListener::bind(local).unwrap();
    let subscriber = UdpSocket::bind((group(false), LOCAL_PORT)).unwrap();
    let IpAddr::V4(feed_group) = group(false) else {
        unreachable!()
    };
    subscriber
        .join_multicast_v4(&feed_group, &fixture.lab.near.ipv4())
        .unwrap();
    let publisher = far
        .run(|| UdpSocket::bind((far.ipv4(), REMOTE_PORT + 1)))
        .unwrap();
    rustix::net::sockopt::set_ip_multicast_if(&publisher, &far.ipv4()).unwrap();
    assert!(delivers(&publisher, &subscriber, 255, true));
    let far_tcp = far.run(|| TcpStream::connect(local)).unwrap();
    let (near_tcp, peer) = listener.accept().unwrap();

    let (mut passed, mut dropped) = (0, 0);
    for round in 0..ROUNDS {
        let mut generator = Generator {
            rng: Rng::with_seed(round),
            is_exact: round % 2 == 0,
        };
        let text = load(&fixture, &mut generator);
        let rules = fixture.rules();
        let owner = (rustix::process::geteuid().as_raw(), 0);
        let judge = |packets: Packets<'_>| rules.judge(&Packets { owner, ..packets });
        for (way, from, to) in [(IN, &far_udp, &near_udp), (OUT, &near_udp, &far_udp)] {
            let mut packets = fixture.packets(Transport::Udp, ipv6, way);
            packets.tracking = Some(Tracking {
                ours: ipv6,
                ..ESTABLISHED
            });
            let outcome = judge(packets);
            if outcome.is_ok() || generator.is_exact {
                let arrived = delivers(from, to, round, outcome.is_ok());
                assert_eq!(
                    arrived,
                    outcome.is_ok(),
                    "{round}: {way:?} {outcome:?}\n{text}"
                );
                *(if arrived { &mut passed } else { &mut dropped }) += 1;
            }
        }
        let mut feed = fixture.feed(false);
        feed.flow.remote = publisher.local_addr().unwrap();
        if judge(feed).is_ok() {
            assert!(
                delivers(&publisher, &subscriber, round, true),
                "{round}: feed\n{text}"
            );
        }
        let tcp_passes = [IN, OUT].into_iter().all(|way| {
            let mut packets = fixture.packets(Transport::Tcp, ipv6, way);
            packets.flow.remote = peer;
            judge(packets).is_ok()
        });
        if tcp_passes {
            for (mut from, mut to) in [(&far_tcp, &near_tcp), (&near_tcp, &far_tcp)] {
                from.set_nodelay(true).unwrap();
                from.write_all(&[0; 500]).unwrap();
                to.set_read_timeout(TIMEOUT).unwrap();
                assert!(to.read_exact(&mut [0; 500]).is_ok(), "{round}: TCP\n{text}");
                // An acknowledgement that waited could meet the next ruleset.
                rustix::net::sockopt::set_tcp_quickack(to, true).unwrap();
            }
        }
    }
    assert!(
        passed > ROUNDS / 4 && dropped > ROUNDS / 8,
        "{passed} passed, {dropped} dropped"
    );
}

#[test]
fn nftables_agrees() {
    for ipv6 in [false, true] {
        compare(ipv6, |fixture, generator| {
            let text = fixture.with_addresses(&generator.nft(ipv6), ipv6);
            feed(
                "nft -f -",
                &format!("table inet t\ndelete table inet t\n{text}\n"),
            );
            text
        });
    }
}

#[test]
fn iptables_agrees() {
    for (back_end, ipv6) in BACK_ENDS
        .into_iter()
        .flat_map(|each| [(each, false), (each, true)])
    {
        compare(ipv6, |fixture, generator| {
            let text = fixture.with_addresses(&generator.iptables(), ipv6);
            restore(back_end, ipv6, &text);
            text
        });
    }
}
