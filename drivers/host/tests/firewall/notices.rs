//! Learning of changes, and reading while they happen.

use std::io::{BufRead, BufReader};
use std::net::UdpSocket;
use std::process::{Child, ChildStdout};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::Errno;

use super::*;

const DROPPING_SET: &str = "{ set s { type inet_service; }; \
    chain c { type filter hook ingress device eth0 priority 0; tcp dport @s drop; }; }";

/// An `nft` that stays alive, and so can own a table as softnic does.
struct Owner(Child, BufReader<ChildStdout>);

impl Owner {
    fn start() -> Self {
        let mut nft = Command::new("nft");
        let nft = nft.arg("-i").stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = nft.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap());
        let mut owner = Self(child, output);
        let table = DROPPING_SET.replacen('{', "{ flags owner;", 1);
        owner.tell(&format!("table netdev sidewire_1 {table}"));
        owner
    }

    /// Returns once the command has run.
    fn tell(&mut self, command: &str) {
        writeln!(self.0.stdin.as_ref().unwrap(), "{command}\ndescribe ip ttl").unwrap();
        let mut lines = (&mut self.1).lines().map(Result::unwrap);
        assert!(lines.any(|line| line.contains("datatype")));
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        drop(self.0.stdin.take());
        self.0.wait().unwrap();
    }
}

fn is_readable(watcher: &Watcher) -> bool {
    let entry = |fd| PollFd::from_borrowed_fd(fd, PollFlags::IN);
    let mut entries: Vec<_> = watcher.descriptors().map(entry).collect();
    poll(&mut entries, Some(&Timespec::default())).unwrap() > 0
}

#[test]
fn each_change_to_nftables_is_announced_once() {
    let fixture = Fixture::new();
    for change in [
        &format!("table netdev t {DROPPING_SET}"),
        "add element netdev t s { 7000 }",
        "delete element netdev t s { 7000 }",
        "add rule netdev t c counter",
        "add table netdev t { flags dormant; }",
        "flush ruleset",
    ] {
        feed("nft -f -", change);
        assert!(is_readable(&fixture.watcher), "{change}");
        assert!(fixture.watcher.take_notices(), "{change}");
        assert!(!fixture.watcher.take_notices(), "{change}");
    }
}

#[test]
fn softnics_tables_are_ignored_and_its_flows_wake_nobody() {
    let mut fixture = Fixture::new();
    let mut owner = Owner::start();
    assert!(is_readable(&fixture.watcher) && !fixture.watcher.take_notices());
    owner.tell("add element netdev sidewire_1 s { 7000, 7001, 7002 }");
    owner.tell("delete element netdev sidewire_1 s { 7001 }");
    assert!(!is_readable(&fixture.watcher));
    run("nft get element netdev sidewire_1 s { 7000 }");
    assert!(!fixture.rules().apply_to(&fixture.eth0));
    // The notice of another table shares a datagram with one that is dropped on its own.
    owner.tell("add element netdev sidewire_1 s { 9 }; add table ip other");
    assert!(fixture.watcher.take_notices());
}

#[test]
fn a_table_that_only_has_softnics_name_is_obeyed() {
    let mut fixture = Fixture::new();
    let rules = fixture.load(&format!("table netdev sidewire_1 {DROPPING_SET}"));
    assert!(fixture.watcher.take_notices());
    expect(
        rules.judge(&fixture.tcp(IN)),
        "drop",
        "its set could fill unannounced",
    );
    run("nft add rule netdev sidewire_1 c drop");
    assert!(fixture.watcher.take_notices());
}

#[test]
fn lost_notices_count_as_a_change() {
    let fixture = Fixture::new();
    let tables: String = (0..20_000)
        .map(|n| format!("add chain arp t c{n}\n"))
        .collect();
    run("nft add table arp t");
    assert!(!fixture.watcher.take_notices());
    feed("nft -f -", &tables);
    assert!(fixture.watcher.take_notices());
}

#[test]
fn legacy_changes_are_found_by_polling_and_counters_are_none() {
    let mut fixture = Fixture::new();
    assert!(!fixture.watcher.has_unannounced_changes());
    let names = std::fs::read_to_string("/proc/thread-self/net/ip_tables_names");
    assert_eq!(names.unwrap_or_default(), "", "asking made a table");
    for change in [
        "iptables-legacy -w -A OUTPUT -p udp --dport 8 -m limit -m quota --quota 9999",
        "iptables-legacy -w -R OUTPUT 1 -p udp --dport 9 -m limit -m quota --quota 9999",
        "iptables-legacy -w -P INPUT DROP",
        "ip6tables-legacy -w -t raw -A OUTPUT -j DROP",
    ] {
        run(change);
        assert!(fixture.watcher.has_unannounced_changes(), "{change}");
        fixture.rules();
        let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
        socket
            .send_to(b"counted", (fixture.lab.far.ipv4(), 9))
            .unwrap();
        assert!(!fixture.watcher.has_unannounced_changes(), "{change}");
    }
}

/// Runs `read` some hundreds of times, while another thread keeps calling `change`.
fn race(mut change: impl FnMut(usize) + Send, read: impl FnMut(usize) -> bool) -> usize {
    let done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            (0..2000)
                .take_while(|_| !done.load(Relaxed))
                .for_each(&mut change)
        });
        let count = (0..300).map(read).filter(|&counts| counts).count();
        done.store(true, Relaxed);
        count
    })
}

#[test]
fn a_reading_never_mixes_two_rulesets() {
    // Each passes the flow, but the set of one with the rule of the other would not.
    let ruleset = |round: usize| {
        let (port, test) = [(7000, "!="), (22, "")][round % 2];
        let padding = "counter\n".repeat(300);
        format!(
            "flush set ip t s\nflush chain ip t c\ntable ip t {{
                set s {{ type inet_service; elements = {{ {port} }} }}
                chain c {{\n{padding}tcp dport {test} @s drop\n}}
            }}"
        )
    };
    let mut fixture = Fixture::new();
    fixture.load(
        "table ip t { set s { type inet_service; }; chain c { type filter hook input priority 0; }; }",
    );
    let change = |round| feed("nft -f -", &ruleset(round));
    let readings = race(change, |_| match fixture.watcher.read() {
        Err(Errno::AGAIN) => false,
        rules => {
            expect(rules.unwrap().judge(&fixture.tcp(IN)), "ok", "mixed");
            true
        }
    });
    assert!(readings > 0);
}

#[test]
fn a_busy_softnic_does_not_starve_a_reading() {
    let mut fixture = Fixture::new();
    let padding = "counter\n".repeat(1000);
    fixture.load(&format!("table ip t {{ chain c {{\n{padding}}}\n}}"));
    let mut owner = Owner::start();
    let change = |port| owner.tell(&format!("add element netdev sidewire_1 s {{ {port} }}"));
    assert_eq!(race(change, |_| fixture.watcher.read().is_ok()), 300);
}
