//! What `stat`, `top` and `dump` make of connections within the host.

use std::net::{Ipv4Addr, SocketAddr};

use serde_json::json;
use sidewire_tests::{Lab, Program, counters, lab, wait_until};

use super::{assert_failed, lines, looking};
use crate::puppet::{Puppet, assert_reason, socket};
use crate::rig::{PORT, address};
use crate::scratch::{Scratch, as_nobody};
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    a_process_with_rings_and_no_device_shows_them,
    top_ranks_a_ring_by_its_bytes,
    dump_says_what_it_cannot_see,
    a_quiet_connection_is_explained_by_the_settings_and_not_by_capabilities,
];

const LOOPBACK: SocketAddr = SocketAddr::new(std::net::IpAddr::V4(Ipv4Addr::LOCALHOST), PORT);

/// An echo server and its client on the near host, and their descriptors.
struct Pair {
    server: Puppet,
    listener: i32,
    accepted: i32,
    client: Puppet,
    connected: i32,
}

impl Pair {
    fn connect([server, client]: [Puppet; 2], bound: SocketAddr, dialled: SocketAddr) -> Self {
        let listener = server.order(format_args!("listen {bound}"));
        let connected = client.order(format_args!("connect {dialled}"));
        let accepted = server.order(format_args!("accept {listener}"));
        Self {
            server,
            listener,
            accepted,
            client,
            connected,
        }
    }

    /// Returns once the kernel carries none of their data.
    fn on_a_ring(lab: &Lab, puppets: [Puppet; 2]) -> Self {
        let pair = Self::connect(puppets, LOOPBACK, LOOPBACK);
        pair.server.order(format_args!("echo {}", pair.accepted));
        wait_until("the connection has moved", || {
            let before = counters(&lab.near).tcp_data_out;
            pair.ask(200);
            counters(&lab.near).tcp_data_out == before
        });
        pair
    }

    fn ask(&self, count: u32) {
        (self.client).order(format_args!("ask {} {count}", self.connected));
    }

    fn look(&self, subcommand: &str, flags: &str) -> Program {
        Program::start_here(&mut looking(subcommand, self.client.pid(), flags))
    }
}

fn unprivileged(lab: &Lab, scratch: &Scratch, flags: &str) -> [Puppet; 2] {
    let program = scratch.copy(subject::path());
    [scratch.install(), scratch.install()].map(|mut command| {
        as_nobody(&mut command).arg("run");
        command.args(flags.split_whitespace()).arg(&program);
        Puppet::start_as(&lab.near, command)
    })
}

fn a_process_with_rings_and_no_device_shows_them() {
    let (lab, scratch) = (lab(), Scratch::new());
    let pair = Pair::on_a_ring(&lab, unprivileged(&lab, &scratch, ""));
    let (fd, report) = (pair.connected, pair.client.stat());
    let via = json!([{"interface": "lo", "driver": "ring"}]);
    assert_eq!(socket(&report, fd)["via"], via, "{report:#}");
    assert_eq!(report["devices"], json!([]));

    let text = pair.look("stat", "").succeed();
    let local = socket(&report, fd)["local"].as_str().unwrap();
    for line in [
        &format!("{fd} tcp ESTAB 0 0 {local} {LOOPBACK} - - - yes, shared memory"),
        "Shared memory 1 connection now; 1 move in, 0 out, 0 relays",
    ] {
        let mut lines = lines(&text).into_iter();
        assert!(lines.any(|it| it == line), "no {line:?} in\n{text}");
    }
    assert!(text.contains(": 1 of 1 socket accelerated\n"), "{text}");
    assert!(!text.contains("segments"), "{text}");

    let metrics = pair.look("stat", "--prometheus").succeed();
    for name in ["sidewire_ring_connections{", "sidewire_ring_entries_total{"] {
        let mut samples = metrics.lines().filter(|line| line.starts_with(name));
        assert!(samples.any(|line| line.ends_with("} 1")), "{metrics}");
    }
}

fn top_ranks_a_ring_by_its_bytes() {
    let (lab, scratch) = (lab(), Scratch::new());
    let puppets = unprivileged(&lab, &scratch, "");
    // An idle socket with a lower descriptor, which would otherwise come first.
    puppets[1].order("listen 127.0.0.1:8080");
    let pair = Pair::on_a_ring(&lab, puppets);
    let top = pair.look("top", "--interval 0.1");
    wait_until("the ring comes first, with its rates", || {
        pair.ask(50);
        lines(&top.stdout()).windows(2).any(|rows| {
            let cells: Vec<_> = rows[1].split(' ').collect();
            let is_rate = |cell: &&str| !["-", "0"].contains(cell);
            rows[0].starts_with("FD DRIVER")
                && matches!(cells[..], [_, "ring", _, _, _, _, "-", "-", _, _, "-", ..])
                && cells[8..10].iter().all(is_rate)
        })
    });
    top.wait_for_output("1 of 2 sockets accelerated");
}

fn dump_says_what_it_cannot_see() {
    const UNSEEN: &str = "1 connection in shared memory has no packets; to see that traffic, \
                          run the program with --same-host off and use `tcpdump -i lo`";
    let (lab, scratch) = (lab(), Scratch::new());
    let pair = Pair::on_a_ring(&lab, [(); 2].map(|()| Puppet::start(&lab.near, "")));
    let file = scratch.path().join("capture.pcapng");
    let flags = format!("-w {}", file.display());
    assert_failed(&pair.look("dump", &flags).finish(), UNSEEN);
    assert!(!file.exists());

    let (fd, _peer) = pair.client.connect(&lab);
    let dump = pair.look("dump", &format!("{flags} -c 1"));
    dump.wait_for_output("capturing");
    pair.client.order(format_args!("write {fd} 70"));
    let finished = dump.finish();
    assert!(
        finished.status.success() && finished.stderr.contains(UNSEEN),
        "{finished:?}"
    );
}

fn a_quiet_connection_is_explained_by_the_settings_and_not_by_capabilities() {
    let except = format!("--except tcp:{PORT}");
    for (flags, of_connection, of_listener) in [
        ("", "once it is busy", "can move to shared memory"),
        (
            "--same-host off",
            "--same-host is off",
            "it uses the loopback",
        ),
        (&except, &except, "it uses the loopback"),
        ("--only udp", "no rule of --only", "it uses the loopback"),
    ] {
        for is_loopback in [true, false] {
            let (lab, scratch) = (lab(), Scratch::new());
            let puppets = unprivileged(&lab, &scratch, flags);
            let pair = match is_loopback {
                true => Pair::connect(puppets, LOOPBACK, LOOPBACK),
                false => Pair::connect(puppets, ([0; 4], PORT).into(), address(&lab.near)),
            };
            let report = pair.server.stat();
            assert_reason(&report, pair.accepted, of_connection);
            assert_reason(&pair.client.stat(), pair.connected, of_connection);
            if is_loopback {
                assert_reason(&report, pair.listener, of_listener);
            }
        }
    }
}
