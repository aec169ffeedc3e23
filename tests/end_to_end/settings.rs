//! Pinning, choosing sockets, and the variables of other stacks.

use std::net::{SocketAddr, TcpListener};
use std::process::Command;
use std::{fs, slice};

use rustix::thread::{CpuSet, Pid, sched_getaffinity, sched_setaffinity};
use serde_json::Value;
use sidewire_tests::{
    Program, assert_bypassed, clear_settings, counters, lab, product, sidewire, wait_until,
};

use crate::conversation::{FRAMES, ROUNDS, converse};
use crate::launcher::assert_refused;
use crate::puppet::{Puppet, assert_accelerated, assert_reason};
use crate::rig::{PORT, accept, address, dial, dial_datagrams};
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn()> = cases![
    each_thread_runs_where_it_was_told,
    the_service_thread_leaves_a_cpu_that_is_taken_late,
    stat_says_whether_threads_have_their_own_stacks,
    threads_that_share_an_exclusive_port_get_each_datagram_once,
    a_bad_cpu_or_rule_is_refused,
    only_the_chosen_sockets_are_accelerated,
    an_excepted_socket_opens_no_device,
    a_rule_with_an_address_judges_each_accepted_connection,
    other_stacks_variables_are_applied_or_reported_once,
];

/// The CPUs of the main thread and of the service thread.
fn placement(puppet: &Puppet) -> [String; 2] {
    let threads = fs::read_dir(format!("/proc/{}/task", puppet.pid())).unwrap();
    let statuses = threads.map(|it| fs::read_to_string(it.unwrap().path().join("status")).unwrap());
    let mut lists = statuses.map(|status| {
        let (_, rest) = status.split_once("Cpus_allowed_list:\t").unwrap();
        rest.lines().next().unwrap().to_owned()
    });
    [(); 2].map(|()| lists.next().unwrap())
}

fn each_thread_runs_where_it_was_told() {
    let allowed = sched_getaffinity(None).unwrap();
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&it| allowed.is_set(it))
        .collect();
    let (first, last) = (cpus[0].to_string(), cpus[cpus.len() - 1].to_string());
    let confined = |inner: Command| {
        let mut command = Command::new("taskset");
        command
            .args(["-c", &format!("{first},{last}")])
            .arg(inner.get_program());
        clear_settings(&mut command).args(inner.get_args());
        command
    };
    let mut preloaded = Command::new(subject::path());
    clear_settings(&mut preloaded).env("LD_PRELOAD", &product().library);
    preloaded.envs([("SIDEWIRE_CPU", &first), ("SIDEWIRE_SERVICE_CPU", &last)]);
    let both = format!("--cpu {last} --service-cpu {last}");
    for (command, expected) in [
        (preloaded, [&*first, &last]),
        (Puppet::launcher(&both), [&last, &last]),
        // Through `env`, as through a script: the program itself starts pinned.
        (
            confined(Puppet::launcher(&format!("--cpu {last} env"))),
            [&last, &first],
        ),
    ] {
        let lab = lab();
        let puppet = Puppet::start_as(&lab.near, command);
        puppet.order(format_args!("listen {}", address(&lab.near)));
        wait_until("both threads are in place", || {
            placement(&puppet) == expected
        });
    }
}

fn the_service_thread_leaves_a_cpu_that_is_taken_late() {
    let (lab, allowed) = (lab(), sched_getaffinity(None).unwrap());
    let cpus: Vec<_> = (0..CpuSet::MAX_CPU)
        .filter(|&it| allowed.is_set(it))
        .collect();
    let [first, last] = [cpus[0], cpus[cpus.len() - 1]];
    let puppet = Puppet::start(&lab.near, &format!("taskset -c {first},{last}"));
    let peers = puppet.connect(&lab);
    for (taken, left) in [(first, last), (last, first)] {
        let mut only = CpuSet::new();
        only.set(taken);
        sched_setaffinity(Pid::from_raw(puppet.pid() as i32), &only).unwrap();
        wait_until("the service thread has left", || {
            puppet.order(format_args!("write {} 1", peers.0));
            placement(&puppet) == [taken, left].map(|it| it.to_string())
        });
    }
}

fn stat_says_whether_threads_have_their_own_stacks() {
    for (flags, stacks, cause) in [
        ("--driver softnic --stacks thread", 2, Value::Null),
        (
            "--driver softnic --profile latency --stacks process",
            1,
            Value::Null,
        ),
        (
            "--driver xdp --stacks thread",
            1,
            "the xdp driver has no further queue to give".into(),
        ),
    ] {
        let (lab, mut command) = (lab(), sidewire());
        command
            .args(["run", "--strict"])
            .args(flags.split(' '))
            .arg(subject::path());
        let puppet = Puppet::start_as(&lab.near, command);
        let peers = puppet.echoing(&lab);
        converse(&peers, 600);
        let report = puppet.stat();
        assert_eq!(
            (&report["stacks"], &report["stacks_shared"]),
            (&stacks.into(), &cause),
            "{flags}"
        );
        assert_eq!(report["sockets"][0]["stack"], stacks - 1);
        let text =
            Program::start_here(sidewire().args(["stat", &puppet.pid().to_string()])).succeed();
        assert_eq!(
            text.contains("share one, because the xdp"),
            !cause.is_null(),
            "{text}"
        );
        assert_bypassed(&lab.near, 600);
    }
}

fn threads_that_share_an_exclusive_port_get_each_datagram_once() {
    let lab = lab();
    let puppet = Puppet::start(
        &lab.near,
        "--stacks thread --exclusive-ports --rewrite start",
    );
    for _ in 0..2 {
        let fd = puppet.order(format_args!("bind-reusing {}", address(&lab.near)));
        puppet.order(format_args!("echo-datagrams {fd}"));
    }
    let (peer, mut answer) = (dial_datagrams(&lab.far, address(&lab.near)), [0; 4]);
    for number in 0..600_u32 {
        peer.send(&number.to_ne_bytes()).unwrap();
        peer.recv(&mut answer).unwrap();
        assert_eq!(u32::from_ne_bytes(answer), number);
    }
    assert_bypassed(&lab.near, 600);
}

fn a_bad_cpu_or_rule_is_refused() {
    for (flag, value, words) in [
        ("--cpu", "1023", "CPU 1023, which is absent"),
        ("--service-cpu", "1023", "CPU 1023, which is absent"),
        ("--cpu", "3-1", "as in 3 or 2,4-6"),
        ("--only", "tcp:venue", "protocol, address and port"),
        ("--except", "10.0.0.0/33", "protocol, address and port"),
        ("--stacks", "core", "process or thread"),
        ("--linger-ms", "-1", "milliseconds"),
    ] {
        let mut command = sidewire();
        command.args(["run", flag, value, "echo", "ran"]);
        assert_refused(&Program::start_here(&mut command).finish(), &[flag, words]);
    }
}

fn only_the_chosen_sockets_are_accelerated() {
    let lab = lab();
    let (near, far) = (lab.near.ipv4(), lab.far.ipv4());
    let flags = format!("--only tcp:{near}:{PORT} --only udp:5000-5001 --except udp:53");
    let puppet = Puppet::start(&lab.near, &flags);
    let (order, peer) = puppet.connect(&lab);
    puppet.order(format_args!("echo {order}"));
    converse(slice::from_ref(&peer), ROUNDS);
    assert_bypassed(&lab.near, FRAMES);

    let elsewhere = SocketAddr::from((far, PORT + 1));
    let listener = lab.far.run(|| TcpListener::bind(elsewhere)).unwrap();
    let other = puppet.order(format_args!("connect {elsewhere}"));
    puppet.order(format_args!("echo {other}"));
    let other_peer = [accept(&listener)];
    converse(&other_peer, ROUNDS);
    assert!(counters(&lab.near).tcp_in >= ROUNDS as u64);

    let [feed, resolver, stray] =
        [5000, 5001, 5002].map(|port| puppet.order(format_args!("bind {near}:{port}")));
    puppet.order(format_args!("associate {resolver} {far}:53"));
    let sender = puppet.order("unbound");
    puppet.order(format_args!("send {sender} {far}:5000"));
    let [caller, talker, idler] = [(); 3].map(|()| puppet.order("bind 0.0.0.0:0"));
    puppet.order(format_args!("associate {caller} {far}:5000"));
    puppet.order(format_args!("send {talker} {far}:5000"));
    let report = puppet.stat();
    assert_reason(&report, idler, "fits no rule of --only");
    for fd in [order, feed, sender, caller, talker] {
        assert_accelerated(&report, fd);
    }
    assert_reason(&report, other, "fits no rule of --only");
    assert_reason(&report, stray, "fits no rule of --only");
    assert_reason(&report, resolver, "fits --except udp:53");
}

fn an_excepted_socket_opens_no_device() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, "--except tcp");
    let (fd, _peer) = puppet.connect(&lab);
    let report = puppet.stat();
    assert_reason(&report, fd, "fits --except tcp");
    assert_eq!(report["devices"], serde_json::json!([]));
}

fn a_rule_with_an_address_judges_each_accepted_connection() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, &format!("--except {}", lab.far.ipv4()));
    let listener = puppet.order(format_args!("listen [::]:{PORT}"));
    let _excepted_peer = dial(&lab.far, address(&lab.near));
    let excepted = puppet.order(format_args!("accept {listener}"));
    let peer = dial(&lab.far, (lab.near.ipv6(), PORT).into());
    let chosen = puppet.order(format_args!("accept {listener}"));
    puppet.order(format_args!("echo {chosen}"));
    let before = counters(&lab.near);
    converse(slice::from_ref(&peer), ROUNDS);
    assert!((counters(&lab.near) - before).tcp_in < ROUNDS as u64 / 2);
    let report = puppet.stat();
    assert_reason(&report, listener, "judged when it is accepted");
    assert_reason(&report, excepted, "fits --except");
    assert_accelerated(&report, chosen);
}

fn other_stacks_variables_are_applied_or_reported_once() {
    let lab = lab();
    let finish = |command: &mut Command| Program::start(&lab.near, command).finish();
    let variables = [
        ("EF_RXQ_SIZE", "1"),
        ("VMA_MTU", "9000"),
        ("EF_POLL_USEC", "50"),
    ];
    let lines = "sidewire: EF_RXQ_SIZE is ignored: sidewire has no such setting\n\
                 sidewire: VMA_MTU is ignored: sidewire has no such setting\n";
    let launched = finish(
        sidewire()
            .args(["run", "env", "env", "true"])
            .envs(variables),
    );
    assert_eq!(launched.stderr, lines);
    let mut preloaded = Command::new("true");
    clear_settings(&mut preloaded).env("LD_PRELOAD", &product().library);
    assert_eq!(finish(preloaded.envs(variables)).stderr, lines);

    let mut doomed = sidewire();
    doomed.args(["run", "--interface", "absent0", "true"]);
    assert_refused(&finish(doomed.env("EF_NO_FAIL", "0")), &["absent0"]);
    assert!(finish(doomed.env("SIDEWIRE_STRICT", "0")).status.success());
}
