//! What `stat` and `top` show.

use std::collections::BTreeSet;
use std::io::Write;
use std::net::{Ipv4Addr, UdpSocket};
use std::process::Command;
use std::slice;

use serde_json::{Value, json};
use sidewire_tests::{
    Lab, Program, assert_bypassed, counters, drivers, lab, sidewire, stat, wait_until,
};

use super::{assert_failed, ip, lines, looking};
use crate::conversation::{FRAMES, ROUNDS, converse};
use crate::puppet::{Puppet, assert_accelerated, assert_reason, socket};
use crate::rig::{address, dial, dial_datagrams};
use crate::scratch::{Scratch, as_nobody};
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    an_accelerated_socket_shows_its_device_queues_and_round_trip,
    every_other_socket_shows_why_not,
    hundreds_of_sockets_are_each_shown_once,
    overflow_shows_on_the_socket_and_by_reason,
    each_group_shows_whether_it_is_accelerated,
    thousands_of_groups_are_each_shown_once,
    a_subscriber_without_a_device_says_why,
    retransmissions_show_also_once_the_socket_is_closed,
    a_lost_device_shows,
    a_process_that_is_out_of_descriptors_says_so,
    a_process_without_a_device_still_says_why,
    both_sides_of_a_fork_are_shown,
    a_child_that_has_adopted_a_socket_answers_for_itself,
    datagrams_from_before_a_fork_show_until_they_are_read,
    prometheus_gets_the_totals,
    top_shows_rates,
    a_process_that_cannot_answer_gets_a_clear_error,
];

fn number(value: &Value) -> u64 {
    value.as_u64().unwrap_or(0)
}

fn an_accelerated_socket_shows_its_device_queues_and_round_trip() {
    for driver in drivers() {
        let lab = lab();
        let (near, interface) = (address(&lab.near), &lab.near.interface().name);
        let command = sidewire_tests::accelerated(&driver, subject::path());
        let puppet = Puppet::start_as(&lab.near, command);
        let listener = puppet.order(format_args!("listen {near}"));
        let mut peer = dial(&lab.far, near);
        let fd = puppet.order(format_args!("accept {listener}"));
        let _waiting = dial(&lab.far, near);
        peer.write_all(&[0; 300]).unwrap();
        puppet.order(format_args!("write {fd} 70"));
        puppet.stat_when("everything has arrived", |report| {
            let (ours, waiting) = (
                socket(report, fd),
                &socket(report, listener)["receive_queue"],
            );
            ours["receive_queue"] == 300 && ours["send_queue"] == 0 && waiting == 1
        });
        // The totals are read before the sockets.
        let report = puppet.stat();
        assert_bypassed(&lab.near, 6);
        let via = json!([{"interface": interface, "driver": driver}]);
        for (fd, state) in [(listener, "listen"), (fd, "established")] {
            assert_accelerated(&report, fd);
            let shown = ["protocol", "state", "local", "via"].map(|it| &socket(&report, fd)[it]);
            assert_eq!(json!(shown), json!(["tcp", state, near, via]));
        }
        let (ours, device) = (socket(&report, fd), &report["devices"][0]);
        assert_eq!(ours["peer"], json!(peer.local_addr().unwrap()));
        assert_eq!(ours["tcp"]["bytes_received"], 300);
        assert!(number(&ours["tcp"]["rtt_us"]) > 0, "{report:#}");
        assert_eq!(
            json!([device["driver"], device["up"]]),
            json!([driver, true])
        );
        assert!(number(&device["frames_received"]) >= 5, "{report:#}");
        assert_eq!(report["counters"]["passive_opens"], 2);
    }
}

fn every_other_socket_shows_why_not() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "--same-host off");
    let (returned, _peer) = puppet.connect(&lab);
    puppet.order(format_args!("congestion-control {returned}"));
    let local = puppet.order("listen 127.0.0.1:80");
    let client = puppet.order("connect 127.0.0.1:80");
    let server = puppet.order(format_args!("accept {local}"));
    let unused = puppet.order("unbound");
    let feed = puppet.order("bind 0.0.0.0:5000");
    let report = puppet.stat();
    assert_reason(&report, returned, "it uses TCP_CONGESTION");
    assert_eq!(socket(&report, returned)["peer"], json!(address(&lab.far)));
    assert_reason(&report, unused, "yet");

    let text = Program::start_here(&mut looking("stat", puppet.pid(), "")).succeed();
    let (driver, interface) = (&drivers()[0], &lab.near.interface().name);
    let backlog = number(&socket(&report, local)["send_queue"]);
    let mut loopback = [client, server];
    loopback.sort_unstable();
    let loopback = loopback.map(|fd| fd.to_string()).join(", ");
    assert!(backlog > 0, "{report:#}");
    for line in [
        format!("{feed} udp UNCONN 0 0 0.0.0.0:5000 * - - 0 yes, {driver} on {interface}"),
        format!("{local} tcp LISTEN 0 {backlog} 127.0.0.1:80 * - - - no"),
        format!("{returned} it uses TCP_CONGESTION"),
        format!("{local} it uses the loopback interface"),
        format!("{loopback} its peer is on this host, and --same-host is off"),
    ] {
        assert!(lines(&text).contains(&line), "no {line:?} in\n{text}");
    }
    assert!(
        lines(&text)[0].ends_with("1 of 6 sockets accelerated"),
        "{text}"
    );

    // A reason ends with its socket, not with the descriptor's number.
    puppet.order(format_args!("move {local} {returned}"));
    assert_reason(&puppet.stat(), returned, "loopback");
}

fn hundreds_of_sockets_are_each_shown_once() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    puppet.order("bind 0.0.0.0:5000");
    (0..599).for_each(|_| puppet.program.tell("- unbound"));
    let last = puppet.order("bind 0.0.0.0:5001");
    let report = puppet.stat();
    let shown = report["sockets"].as_array().unwrap().iter();
    let opened = puppet.program.stdout();
    let opened = opened.lines().map(|line| line.split_once(": ").unwrap().1);
    let opened: BTreeSet<u64> = opened.map(|fd| fd.parse().unwrap()).collect();
    assert!(shown.map(|it| number(&it["fd"])).eq(opened), "{report:#}");
    assert_accelerated(&report, last);
}

fn overflow_shows_on_the_socket_and_by_reason() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    let fd = puppet.order(format_args!("bind {}", address(&lab.near)));
    let peer: UdpSocket = dial_datagrams(&lab.far, address(&lab.near));
    let report = puppet.stat_when("the buffer overflows", |report| {
        (0..100).for_each(|_| _ = peer.send(&[0; 1400]).unwrap());
        let dropped = &socket(report, fd)["drops"];
        number(dropped) > 0 && *dropped == report["drops"]["receive_buffer_full"]
    });
    let ours = socket(&report, fd);
    assert_eq!(
        ours["datagrams_received"],
        report["counters"]["datagrams_received"]
    );
    assert!(number(&ours["receive_queue"]) >= 1400 * number(&ours["datagrams_received"]));
    assert_bypassed(&lab.near, 100);
}

/// On a driver that can share groups with the kernel.
fn subscriber(except: &str) -> (Lab, Puppet) {
    let lab = Lab::new().unwrap();
    let mut command = sidewire_tests::accelerated("softnic", subject::path());
    command.env("SIDEWIRE_EXCEPT", except);
    let puppet = Puppet::start_as(&lab.near, command);
    (lab, puppet)
}

fn each_group_shows_whether_it_is_accelerated() {
    let (lab, puppet) = subscriber("239.1.0.2");
    let (local, interface) = (lab.near.ipv4(), &lab.near.interface().name);
    let [bound, wildcard] = ["239.1.0.1:5000", "0.0.0.0:5001"]
        .map(|address| puppet.order(format_args!("bind {address}")));
    for (fd, last) in [(bound, 1), (bound, 3), (wildcard, 2)] {
        assert_eq!(
            puppet.order(format_args!("join {fd} 239.1.0.{last} {local}")),
            0
        );
    }
    let peer = lab.far.run(|| UdpSocket::bind(address(&lab.far))).unwrap();
    (0..20).for_each(|_| _ = peer.send_to(b"tick", "239.1.0.1:5000").unwrap());
    let report = puppet.stat_when("they have arrived", |report| {
        socket(report, bound)["datagrams_received"] == 20 && counters(&lab.near).udp_in == 20
    });
    assert_eq!(counters(&lab.near).kernel_carried(), 0);
    assert_accelerated(&report, bound);
    let group = json!({
        "address": "239.1.0.1", "interface": interface, "accelerated": true, "reason": null,
    });
    assert_eq!(socket(&report, bound)["groups"][0], group);
    // The copies that the kernel has discarded are no loss.
    assert_eq!(socket(&puppet.stat(), bound)["drops"], 0);
    let text = Program::start_here(&mut looking("stat", puppet.pid(), "")).succeed();
    for line in [
        format!("{bound} 239.1.0.1 {interface} yes"),
        format!("{bound} 239.1.0.3 {interface} no: the socket is not bound so as to receive it"),
        format!("{wildcard} 239.1.0.2 {interface} no: it fits --except 239.1.0.2"),
    ] {
        assert!(lines(&text).contains(&line), "no {line:?} in\n{text}");
    }
    puppet.order(format_args!("share {bound}"));
    assert_eq!(socket(&puppet.stat(), bound)["drops"], 0);
}

/// More than one answer holds.
fn thousands_of_groups_are_each_shown_once() {
    let (lab, puppet) = subscriber("239.0.0.0/8");
    let limit = || std::fs::write("/proc/sys/net/ipv4/igmp_max_memberships", "400");
    lab.near.run(limit).unwrap();
    let groups = (0..400).map(|number| Ipv4Addr::from_bits(0xef01_0000 + number));
    let sockets = [0, 1, 2, 3, 4].map(|port| puppet.order(format_args!("bind 0.0.0.0:500{port}")));
    for fd in sockets {
        let join = |group| format!("- join {fd} {group} {}", lab.near.ipv4());
        (groups.clone()).for_each(|group| puppet.program.tell(&join(group)));
        puppet.order("pid");
    }
    let report = puppet.stat();
    for fd in sockets {
        let shown = socket(&report, fd)["groups"].as_array().unwrap().iter();
        let shown = shown.map(|group| group["address"].clone());
        assert!(shown.eq(groups.clone().map(|it| json!(it))), "{report:#}");
    }
}

fn a_subscriber_without_a_device_says_why() {
    let (_lab, puppet) = subscriber("tcp");
    let fd = puppet.order("bind 239.1.0.1:5000");
    assert_reason(&puppet.stat(), fd, "yet");
    assert_eq!(
        puppet.order(format_args!("join {fd} 239.1.0.1 127.0.0.1")),
        0
    );
    assert_reason(&puppet.stat(), fd, "it uses lo");
}

fn retransmissions_show_also_once_the_socket_is_closed() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    let (fd, _peer) = puppet.connect(&lab);
    ip(
        &lab.far,
        &format!("-4 address flush dev {}", lab.far.interface().name),
    );
    puppet.order(format_args!("write {fd} 70"));
    let is_resent = |socket: &Value| number(&socket["tcp"]["retransmissions"]) > 0;
    let report = puppet.stat_when("it is resent", |report| is_resent(socket(report, fd)));
    assert_eq!(socket(&report, fd)["send_queue"], 70);
    puppet.order(format_args!("close {fd}"));
    let report = puppet.stat();
    let orphan = socket(&report, Value::Null);
    assert!(
        is_resent(orphan) && orphan["state"] == "fin_wait1",
        "{report:#}"
    );
    assert!(number(&report["counters"]["retransmissions"]) > 0);
}

fn a_lost_device_shows() {
    let lab = Lab::new().unwrap();
    let command = sidewire_tests::accelerated("softnic", subject::path());
    let (puppet, name) = (
        Puppet::start_as(&lab.near, command),
        &lab.near.interface().name,
    );
    let fd = puppet.order("listen 0.0.0.0:80");
    ip(
        &lab.far,
        &format!("link set {} down", lab.far.interface().name),
    );
    puppet.stat_when("the link is down", |report| {
        report["devices"][0]["up"] == false
    });
    ip(&lab.near, &format!("link delete {name}"));
    puppet.stat_when("the fault shows", |it| {
        it["faults"][0]["interface"] == **name
    });
    let report = puppet.stat();
    assert!(number(&report["counters"]["device_faults"]) > 0);
    assert_reason(&report, fd, "no open device");
    let text = Program::start_here(&mut looking("stat", puppet.pid(), "")).succeed();
    assert!(
        text.contains(&format!("DEVICE LOST     {name}, ")),
        "{text}"
    );
}

fn a_process_that_is_out_of_descriptors_says_so() {
    let lab = lab();
    let puppet = Puppet::start_as(&lab.near, Puppet::launcher("prlimit --nofile=256"));
    let fd = puppet.order(format_args!("listen {}", address(&lab.near)));
    let _peer = dial(&lab.far, address(&lab.near));
    puppet.stat_when("it waits", |it| socket(it, fd)["receive_queue"] == 1);
    assert_eq!(
        puppet.order(format_args!("exhaust-descriptors {fd}")),
        libc::EMFILE
    );
    let report = puppet.stat();
    assert_eq!(report["limits"]["descriptors"], 1);
    assert_accelerated(&report, fd);
}

fn a_process_without_a_device_still_says_why() {
    let scratch = Scratch::new();
    let (mut unprivileged, mut mistaken) = (scratch.install(), Command::new(subject::path()));
    as_nobody(&mut unprivileged)
        .arg("run")
        .arg(scratch.copy(subject::path()));
    mistaken.env("LD_PRELOAD", &sidewire_tests::product().library);
    mistaken.env("SIDEWIRE_PROFILE", "fast");
    for (command, words) in [
        (unprivileged, "needs CAP_NET_RAW"),
        (mistaken, "SIDEWIRE_PROFILE cannot be"),
        (Command::new(subject::path()), "has not loaded sidewire"),
    ] {
        let lab = lab();
        let puppet = Puppet::start_as(&lab.near, command);
        let (fd, peer) = puppet.connect(&lab);
        let report = puppet.stat();
        assert_reason(&report, fd, words);
        let shown = ["state", "local"].map(|field| &socket(&report, fd)[field]);
        assert_eq!(
            json!(shown),
            json!(["established", peer.peer_addr().unwrap()])
        );
        assert!(puppet.program.proc_file("status").contains("Threads:\t1\n"));
    }
}

fn both_sides_of_a_fork_are_shown() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "--except udp");
    let (shared, _peer) = puppet.connect(&lab);
    let (unused, _peer) = puppet.connect(&lab);
    let excepted = puppet.order("bind 0.0.0.0:5000");
    let child = puppet.order(format_args!("share {shared}")) as u32;
    assert_accelerated(&puppet.stat(), unused);
    assert_reason(&puppet.stat(), shared, "another process");
    assert_reason(&puppet.stat(), excepted, "--except udp");
    wait_until("the child has run", || {
        socket(&stat(child), excepted)["reason"] == "it fits --except udp"
    });
    assert_reason(
        &stat(child),
        shared,
        &format!("process {} holds", puppet.pid()),
    );
}

fn datagrams_from_before_a_fork_show_until_they_are_read() {
    let (lab, puppet) = subscriber("tcp");
    let fd = puppet.order("bind 239.1.0.1:5000");
    puppet.order(format_args!("join {fd} 239.1.0.1 {}", lab.near.ipv4()));
    let peer = lab.far.run(|| UdpSocket::bind(address(&lab.far))).unwrap();
    peer.send_to(b"tick", "239.1.0.1:5000").unwrap();
    puppet.stat_when("it has arrived", |report| {
        socket(report, fd)["datagrams_received"] == 1 && counters(&lab.near).udp_in == 1
    });
    assert_eq!(counters(&lab.near).kernel_carried(), 0);
    let child = puppet.order(format_args!("hand-down {fd}")) as u32;
    puppet.order("bind 0.0.0.0:5001");
    assert_reason(&stat(child), fd, "what it had queued");
    assert_eq!(puppet.order(format_args!("receive {fd}")), 4);
    wait_until("it is adopted", || {
        socket(&stat(child), fd)["accelerated"] == true
    });
}

fn a_child_that_has_adopted_a_socket_answers_for_itself() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    let (fd, peer) = puppet.connect(&lab);
    let child = puppet.order(format_args!("hand-down {fd}")) as u32;
    puppet.order(format_args!("echo {fd}"));
    wait_until("the child has adopted it", || {
        converse(slice::from_ref(&peer), 1);
        socket(&stat(child), fd)["accelerated"] == true
    });
    assert_eq!(puppet.stat()["sockets"], json!([]));
}

fn prometheus_gets_the_totals() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    let peer = puppet.echoing(&lab);
    puppet.order("listen 127.0.0.1:80");
    converse(&peer, ROUNDS);
    let text = Program::start_here(&mut looking("stat", puppet.pid(), "--prometheus")).succeed();
    let sample = |name: &str, labels: &str| {
        let start = format!("sidewire_{name}{{pid=\"{}\",command=", puppet.pid());
        let line = text
            .lines()
            .find(|it| it.starts_with(&start) && it.contains(labels));
        let (_, value) = line.and_then(|line| line.rsplit_once("} ")).expect(&text);
        value.parse::<usize>().unwrap()
    };
    assert_eq!(sample("sockets", r#"protocol="tcp",accelerated="true""#), 1);
    assert_eq!(
        sample("sockets", r#"protocol="tcp",accelerated="false""#),
        1
    );
    assert_eq!(sample("drops_total", r#"reason="checksum""#), 0);
    assert!(sample("segments_received_total", "") >= ROUNDS);
    assert!(sample("device_frames_sent_total", "interface=") >= ROUNDS);
    assert!(text.contains("# TYPE sidewire_sockets gauge\n"), "{text}");
    assert_bypassed(&lab.near, FRAMES);
}

fn top_shows_rates() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    puppet.order("listen 127.0.0.1:80");
    let peer = puppet.echoing(&lab);
    let top = Program::start_here(&mut looking("top", puppet.pid(), "--interval 0.1"));
    wait_until("the busy socket comes first, with its rates", || {
        converse(&peer, 5);
        lines(&top.stdout()).windows(2).any(|pair| {
            let mut rates = pair[1].split(' ').skip(6).take(4);
            pair[0].starts_with("FD DRIVER PROTO STATE LOCAL PEER IN/s OUT/s B IN/s B OUT/s")
                && pair[1].contains("ESTAB")
                && rates.all(|rate| rate != "-" && rate != "0")
        })
    });
    let twice = Program::start_here(&mut looking(
        "top",
        puppet.pid(),
        "--interval 0.1 --count 2",
    ));
    assert_eq!(
        twice
            .succeed()
            .matches("1 of 2 sockets accelerated")
            .count(),
        2
    );
    drop(puppet);
    assert_eq!(top.finish().stderr, "sidewire: the process has ended\n");
}

fn a_process_that_cannot_answer_gets_a_clear_error() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "");
    puppet.order("listen 0.0.0.0:80");
    let look = |pid| Program::start_here(&mut looking("stat", pid, "")).finish();
    puppet.program.process.signal(libc::SIGSTOP).unwrap();
    wait_until("both threads have stopped", || {
        let threads = std::fs::read_dir(format!("/proc/{}/task", puppet.pid())).unwrap();
        let mut statuses =
            threads.map(|it| std::fs::read_to_string(it.unwrap().path().join("status")));
        statuses.all(|status| status.unwrap().contains("State:\tT"))
    });
    assert_failed(&look(puppet.pid()), "is stopped");
    assert_failed(&look(i32::MAX as u32), "there is no process");
    for flags in ["stat --json --prometheus", "top --interval 0", "dump"] {
        let mut command = sidewire();
        command.args(flags.split(' ')).arg(puppet.pid().to_string());
        let finished = Program::start_here(&mut command).finish();
        assert_eq!(finished.status.code(), Some(2), "{finished:?}");
    }
}
