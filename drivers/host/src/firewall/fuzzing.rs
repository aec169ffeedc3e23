//! The body of the `rulesets` target in `tests/fuzz`.

use std::net::SocketAddr;

use super::legacy::Table;
use super::nftables::{self, Builder};
use super::ruleset::Ruleset;
use super::{Direction, Flow, Packets, Rules, Tracking, Transport, WayBack, links};
use crate::netlink::Message;
use crate::{Interface, InterfaceKind};

/// Reads `input` as a ruleset, and says how many of some flows it objects to. The first byte
/// chooses between netlink messages (0) and a legacy table for IPv4 (1) or IPv6.
pub fn judge_by_ruleset(input: &[u8]) -> Option<usize> {
    let rules = Rules::new(match input.split_first()? {
        (0, messages) => from_messages(messages),
        (version, table) => from_table(*version != 1, table)?,
    });
    let flows = [
        (Transport::Tcp, "192.0.2.1:7000", "192.0.2.2:40000"),
        (Transport::Udp, "239.1.2.3:7001", "192.0.2.2:40000"),
        (Transport::Tcp, "[2001:db8::1]:22", "[2001:db8::2]:40000"),
        (Transport::Udp, "[2001:db8::1]:7001", "[2001:db8::2]:53"),
    ];
    let mut objections = 0;
    for (transport, local, remote) in flows {
        let (local, remote): (SocketAddr, _) = (local.parse().ok()?, remote.parse().ok()?);
        let interface = Interface {
            index: 2,
            name: "eth0".into(),
            mac: [2; 6],
            mtu: 1500,
            up: true,
            carrier: true,
            kind: InterfaceKind::Veth,
            master: None,
            addresses: vec![local.ip()],
            has_xdp_program: false,
        };
        let entry = |replied| Tracking {
            replied,
            ours: false,
            expected: false,
            mark: 0,
        };
        for direction in [Direction::Inbound(WayBack::Same), Direction::Outbound] {
            for tracking in [None, Some(entry(false)), Some(entry(true))] {
                let outcome = rules.judge(&Packets {
                    flow: Flow {
                        transport,
                        local,
                        remote,
                    },
                    direction,
                    interface: &interface,
                    tracking,
                    owner: (0, 0),
                });
                // Where no rule applies, the runtime does not even ask.
                assert!(outcome.is_ok() || tracking.is_none() || rules.apply_to(&interface));
                objections += usize::from(outcome.is_err());
            }
        }
    }
    Some(objections)
}

/// Goes on past a message that makes no sense, so that more of the input is reached.
fn from_messages(messages: &[u8]) -> Ruleset {
    let mut builder = Builder::default();
    for message in Message::all(messages) {
        nftables::is_relevant(message, &mut false);
        links::is_relevant(message, &[]);
        links::parse_qdisc(message);
        builder.add(message);
    }
    builder.finish().0
}

fn from_table(ipv6: bool, table: &[u8]) -> Option<Ruleset> {
    let (&info, entries) = table.split_first_chunk()?;
    let table = Table::new(ipv6, info, entries.to_vec());
    let mut ruleset = Ruleset::default();
    table.add_to(&mut ruleset)?;
    Some(ruleset)
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use libc::{NFT_MSG_GETCHAIN, NFT_MSG_GETRULE, NFT_MSG_GETSET, NFT_MSG_GETSETELEM};

    use super::*;
    use crate::firewall::legacy::Legacy;
    use crate::netlink::{Request, Socket};

    const NFTABLES: &str = "table inet t {
        set a { type ipv4_addr . inet_service; flags interval; elements = { 192.0.2.0/24 . 1-99 } }
        set b { type inet_service; flags interval; elements = { 1-9, 7000-7001 } }
        map c { type inet_service : mark; elements = { 7000 : 1, * : 2 } }
        chain d { limit rate 1/second counter; exthdr frag exists log; meta mark 1-9 drop; }
        map e { type ifname : verdict; elements = { eth0 : jump d, lo : accept } }
        chain early { type filter hook prerouting priority raw; udp sport 53 notrack; }
        chain input {
            type filter hook input priority 0; policy drop;
            iifname vmap @e; ip saddr . tcp dport @a drop; fib saddr . iif oif missing drop
            tcp flags & (fin|syn) == syn drop; ct state established th dport @b accept
            ct original ip saddr 192.0.2.2 goto d; meta mark set th dport map @c
        }
    }";
    const IPTABLES: [&str; 7] = [
        "-N d",
        "-A d -m recent --rcheck -m addrtype --dst-type LOCAL -j RETURN",
        "-A INPUT -i eth+ -p tcp --syn --dport 22 -g d",
        "-A INPUT -p udp -m multiport --dports 1:9,7001 -j d",
        "-A INPUT -m conntrack --ctstate ESTABLISHED --ctorigdstport 7000 -j ACCEPT",
        "-A OUTPUT -m owner --uid-owner 0 -m mark --mark 0 -m limit -j LOG",
        "-P INPUT DROP",
    ];

    fn run<'a>(program: &str, arguments: impl IntoIterator<Item = &'a str>) {
        let status = Command::new(program).args(arguments).status();
        assert!(status.expect(program).success(), "{program}");
    }

    fn dump_nftables(sets: &[&[u8; 2]]) -> Vec<u8> {
        let socket = Socket::open(Some(rustix::net::netlink::NETFILTER)).unwrap();
        let dump = |command: i32, family| Request::dump(0xa00 | command as u16, &[family, 0, 0, 0]);
        let objects = [
            libc::NFT_MSG_GETTABLE,
            NFT_MSG_GETCHAIN,
            NFT_MSG_GETSET,
            NFT_MSG_GETRULE,
        ];
        let elements = sets.iter().map(|&set| {
            dump(NFT_MSG_GETSETELEM, 1)
                .attribute(1, b"t\0")
                .attribute(2, set)
        });
        let mut input = vec![0];
        for request in objects
            .map(|command| dump(command, 0))
            .into_iter()
            .chain(elements)
        {
            let replies = socket.request(&request, |message| {
                input.extend((16 + message.payload.len() as u32).to_ne_bytes());
                input.extend([&message.kind.to_ne_bytes()[..], &[0; 10], message.payload].concat());
                Some(())
            });
            replies.unwrap();
        }
        input
    }

    fn real_inputs() -> Vec<Vec<u8>> {
        let lab = sidewire_lab::Lab::new().unwrap();
        lab.near.enter().unwrap();
        for program in ["iptables-nft", "iptables-legacy", "ip6tables-legacy"] {
            for rule in IPTABLES {
                run(program, rule.split(' ').chain(["-w"]));
            }
        }
        let mut inputs = vec![dump_nftables(&[])];
        run("nft", ["flush ruleset;", NFTABLES]);
        inputs.push(dump_nftables(&[b"a\0", b"b\0", b"c\0", b"e\0"]));
        for table in Legacy::open().unwrap().read().unwrap() {
            inputs.push([&[1 + u8::from(table.ipv6)], &table.info[..], &table.entries].concat());
        }
        inputs
    }

    /// With `SIDEWIRE_FUZZ_CORPUS` set to a folder, this also leaves libFuzzer its first inputs.
    #[test]
    fn real_rulesets_with_any_bytes_changed() {
        let mut rng = fastrand::Rng::with_seed(0);
        for (number, input) in real_inputs().into_iter().enumerate() {
            if let Ok(folder) = std::env::var("SIDEWIRE_FUZZ_CORPUS") {
                std::fs::write(format!("{folder}/real-{number}"), &input).unwrap();
            }
            let objections = judge_by_ruleset(&input);
            assert!(objections > Some(0));
            let mut differing = 0;
            for _ in 0..5000 {
                let mut damaged = input.clone();
                for _ in 0..rng.usize(1..8) {
                    damaged[rng.usize(1..input.len())] = rng.u8(..) >> rng.u8(..8);
                }
                let changed = judge_by_ruleset(&damaged);
                differing += usize::from(changed.is_some() && changed != objections);
            }
            assert!(
                differing > 10,
                "the damage to input {number} never reached a verdict"
            );
        }
    }
}
