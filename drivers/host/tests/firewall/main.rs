//! The host's packet filters, read in a lab while the usual tools change them.

mod differential;
mod iptables;
mod limits;
mod links;
mod nftables;
mod notices;
mod stock;

use std::io::Write;
use std::net::{IpAddr, SocketAddr};
use std::process::{Command, Stdio};

use sidewire_host::firewall::{
    Direction, Flow, Objection, Packets, Rules, Tracking, Transport, Watcher, WayBack,
};
use sidewire_host::{Host, Interface};
use sidewire_lab::Lab;

const IN: Direction = Direction::Inbound(WayBack::Same);
const OUT: Direction = Direction::Outbound;
const LOCAL_PORT: u16 = 7000;
const REMOTE_PORT: u16 = 40000;
const BACK_ENDS: [&str; 2] = ["nft", "legacy"];

/// The entry of a flow that the far host began, once it has been answered.
const ESTABLISHED: Tracking = Tracking {
    replied: true,
    ours: false,
    expected: false,
    mark: 0,
};
const NEW: Tracking = Tracking {
    replied: false,
    ..ESTABLISHED
};

/// A lab whose near host the calling thread has entered.
struct Fixture {
    lab: Lab,
    watcher: Watcher,
    eth0: Interface,
}

impl Fixture {
    fn new() -> Self {
        let lab = Lab::new().unwrap();
        lab.near.enter().unwrap();
        let mut watcher = Watcher::open().unwrap();
        watcher.read().unwrap();
        let eth0 = interface("eth0");
        Self { lab, watcher, eth0 }
    }

    fn rules(&mut self) -> Rules {
        self.watcher.read().unwrap()
    }

    /// Replaces everything in nftables.
    fn load(&mut self, ruleset: &str) -> Rules {
        feed("nft -f -", &format!("flush ruleset\n{ruleset}\n"));
        self.rules()
    }

    /// The packets of an established flow from the far host to `LOCAL_PORT`.
    fn packets(&self, transport: Transport, ipv6: bool, direction: Direction) -> Packets<'_> {
        let end = |host: &sidewire_lab::Host, port| match ipv6 {
            true => SocketAddr::from((host.ipv6(), port)),
            false => SocketAddr::from((host.ipv4(), port)),
        };
        Packets {
            flow: Flow {
                transport,
                local: end(&self.lab.near, LOCAL_PORT),
                remote: end(&self.lab.far, REMOTE_PORT),
            },
            direction,
            interface: &self.eth0,
            tracking: Some(ESTABLISHED),
            owner: (1000, 100),
        }
    }

    fn tcp(&self, direction: Direction) -> Packets<'_> {
        self.packets(Transport::Tcp, false, direction)
    }

    fn feed(&self, ipv6: bool) -> Packets<'_> {
        let mut packets = self.packets(Transport::Udp, ipv6, IN);
        packets.flow.local.set_ip(group(ipv6));
        packets.tracking = Some(NEW);
        packets
    }

    /// Fills in the words `NEAR` and `FAR`.
    fn with_addresses(&self, text: &str, ipv6: bool) -> String {
        let Flow { local, remote, .. } = self.packets(Transport::Tcp, ipv6, IN).flow;
        (text.replace("NEAR", &local.ip().to_string())).replace("FAR", &remote.ip().to_string())
    }
}

fn group(ipv6: bool) -> IpAddr {
    if ipv6 { "ff15::7" } else { "239.1.2.3" }.parse().unwrap()
}

fn interface(name: &str) -> Interface {
    let mut all = Host::open().unwrap().interfaces().unwrap().into_iter();
    all.find(|interface| interface.name == name).expect(name)
}

#[track_caller]
fn run(line: &str) {
    feed(line, "");
}

/// Runs a program in the calling thread's network namespace.
#[track_caller]
fn feed(line: &str, input: &str) {
    let mut words = line.split_whitespace();
    let mut command = Command::new(words.next().unwrap());
    let mut child = command
        .args(words)
        .stdin(Stdio::piped())
        .stdout(Stdio::null())
        .stderr(Stdio::piped())
        .spawn()
        .expect(line);
    let written = child.stdin.take().unwrap().write_all(input.as_bytes());
    let output = child.wait_with_output().unwrap();
    let errors = String::from_utf8_lossy(&output.stderr);
    assert!(output.status.success(), "{line}: {errors}{input:.4000}");
    written.unwrap();
}

fn iptables(back_end: &str, ipv6: bool) -> String {
    format!("ip{}tables-{back_end}", if ipv6 { "6" } else { "" })
}

fn restore(back_end: &str, ipv6: bool, tables: &str) {
    feed(&format!("{}-restore -w", iptables(back_end, ipv6)), tables);
}

/// `expected` is "ok", or some words of the objection.
#[track_caller]
fn expect(outcome: Result<(), Objection>, expected: &str, context: &str) {
    let agrees = match &outcome {
        Ok(()) => expected == "ok",
        Err(objection) => expected != "ok" && objection.to_string().contains(expected),
    };
    assert!(agrees, "{context}: expected {expected:?}, got {outcome:?}");
}

/// The lines of a table of cases, each split at its arrow.
fn cases(table: &str) -> impl Iterator<Item = (&str, &str)> {
    let lines = table.lines().map(str::trim).filter(|line| !line.is_empty());
    lines.map(|line| line.split_once(" => ").expect(line))
}
