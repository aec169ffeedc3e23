//! Programs on the emulated ConnectX, where a real adapter and its kernel driver differ from softnic.

use std::net::{TcpListener, TcpStream, UdpSocket};
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::process::Command;
use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;
use std::sync::atomic::{AtomicBool, AtomicU32};
use std::thread;
use std::time::Duration;

use serde_json::Value;
use sidewire_connectx::{Chip, Connectx, Holds, Model, Step};
use sidewire_tests::{
    Lab, Program, TIME_LIMIT, assert_bypassed_since, counters, product, sidewire, wait_until,
};

use crate::conversation::{FRAMES, ROUNDS, converse, echo_datagrams};
use crate::puppet::{Puppet, assert_accelerated, assert_reason, socket};
use crate::rig::{address, dial_datagrams};
use crate::subject::{self, puppet::UNFINISHED};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn()> = cases![
    auto_takes_the_direct_path_unless_told_not_to,
    a_device_that_comes_after_the_library_is_driven_directly,
    blue_flame_obeys_the_providers_switch,
    a_child_does_not_keep_a_killed_parents_rules,
    a_child_does_not_keep_the_rules_of_a_parent_that_exits,
    receive_buffers_follow_the_limit_and_the_setting,
    buffers_that_cannot_be_locked_are_named,
    slow_firmware_holds_up_no_other_socket,
    a_removed_device_leaves_its_connections_to_the_kernel,
    segments_that_come_round_the_adapter_reset_nothing,
    a_group_changes_hands_while_the_kernel_lags,
    a_port_changes_hands_while_the_kernel_lags,
    doctor_says_why_a_device_is_passed_over,
];

fn lab(model: Model) -> (Lab, Arc<Connectx>) {
    product();
    sidewire_connectx::lab(model)
}

fn launcher(flags: &str) -> Command {
    let mut command = sidewire();
    command
        .args(["run", "--strict"])
        .args(flags.split_whitespace());
    command.arg(subject::path());
    command
}

fn start(lab: &Lab, flags: &str) -> Puppet {
    Puppet::start_as(&lab.near, launcher(flags))
}

#[track_caller]
fn assert_echoes_bypass(lab: &Lab, peers: &[TcpStream]) {
    converse(peers, 1);
    let before = counters(&lab.near);
    converse(peers, ROUNDS);
    assert_bypassed_since(&lab.near, before, FRAMES);
}

fn echoing_datagrams(lab: &Lab, puppet: &Puppet) -> UdpSocket {
    let fd = puppet.order(format!("bind {}", address(&lab.near)));
    puppet.order(format!("echo-datagrams {fd}"));
    let peer = dial_datagrams(&lab.far, address(&lab.near));
    echo_datagrams(&peer, [1, 2, 3]);
    peer
}

fn auto_takes_the_direct_path_unless_told_not_to() {
    for (flags, way) in [("", "directly"), ("--verbs-path portable", "through verbs")] {
        let ((lab, _card), mut command) = (lab(Model::default()), launcher(flags));
        command.env("SIDEWIRE_LOG", "info");
        let puppet = Puppet::start_as(&lab.near, command);
        assert_echoes_bypass(&lab, &puppet.echoing(&lab));
        let log = puppet.program.stderr();
        assert!(log.contains(&format!("mlx5_0 is driven {way}")), "{log}");
    }
}

fn a_device_that_comes_after_the_library_is_driven_directly() {
    let ((lab, card), mut command) = (lab(Model::default()), launcher("--rewrite start"));
    command.env("SIDEWIRE_LOG", "info");
    let puppet = card.without_node(|| {
        let puppet = Puppet::start_as(&lab.near, command);
        puppet.order("result");
        let maps = std::fs::read_to_string(format!("/proc/{}/maps", puppet.program.process.id()));
        assert!(maps.is_ok_and(|it| it.contains("libibverbs") && !it.contains("libmlx5")));
        puppet
    });
    assert_echoes_bypass(&lab, &puppet.echoing(&lab));
    let log = puppet.program.stderr();
    assert!(log.contains("mlx5_0 is driven directly"), "{log}");
}

fn blue_flame_obeys_the_providers_switch() {
    let ((lab, card), mut command) = (lab(Model::default()), launcher("--driver verbs"));
    command.env("MLX5_SHUT_UP_BF", "1");
    let puppet = Puppet::start_as(&lab.near, command);
    let peer = echoing_datagrams(&lab, &puppet);
    let before = counters(&lab.near);
    echo_datagrams(&peer, [64; ROUNDS]);
    assert_bypassed_since(&lab.near, before, FRAMES);
    card.hold(Holds {
        sends: true,
        ..Holds::default()
    });
    peer.send(b"order").unwrap();
    let mut steps = Vec::new();
    wait_until("the answer leaves", || {
        steps = card.send_now();
        !steps.is_empty()
    });
    let is_bare = matches!(steps[0], Step::Doorbell { has_descriptor, .. } if !has_descriptor);
    assert!(is_bare, "{steps:?}");
}

fn outlived_by_a_child(end: impl FnOnce(&Puppet)) {
    let (lab, card) = lab(Model::default());
    let puppet = start(&lab, "--driver verbs");
    let listener = format!("listen {}", address(&lab.near));
    let _peers = (puppet.order(listener), puppet.echoing(&lab));
    let child = puppet.order("fork-and-close-all");
    assert!(card.rules() > 0);
    end(&puppet);
    wait_until("the device is let go", || card.contexts() == 0);
    assert!(std::fs::read_to_string(format!("/proc/{child}/maps")).is_ok_and(|it| !it.is_empty()));
    assert_eq!(card.rules(), 0);
}

fn a_child_does_not_keep_a_killed_parents_rules() {
    outlived_by_a_child(|it| it.program.process.signal(libc::SIGKILL).unwrap());
}

fn a_child_does_not_keep_the_rules_of_a_parent_that_exits() {
    outlived_by_a_child(|it| it.program.tell("last exit"));
}

/// With this limit on locked memory, and without the capability that lifts it.
fn limited(mebibytes: u32, flags: &str) -> Command {
    let (inner, mut command) = (launcher(flags), Command::new("prlimit"));
    sidewire_tests::clear_settings(&mut command)
        .arg(format!("--memlock={}", mebibytes << 20))
        .args([
            "setpriv",
            "--bounding-set=-ipc_lock",
            "--inh-caps=-ipc_lock",
        ])
        .arg(inner.get_program())
        .args(inner.get_args());
    command
}

fn receive_buffers_follow_the_limit_and_the_setting() {
    for (command, buffers) in [
        (launcher("--driver verbs"), 8192),
        (limited(8, "--driver verbs"), 1024),
        (limited(8, "--driver verbs --receive-buffers 2048"), 2048),
        (launcher("--driver verbs --receive-buffers 256"), 256),
        (launcher("--driver verbs --receive-buffers 32768"), 32768),
    ] {
        let (lab, card) = lab(Model::default());
        let puppet = Puppet::start_as(&lab.near, command);
        assert_echoes_bypass(&lab, &puppet.echoing(&lab));
        let depths: Vec<_> = card.receive_queues().iter().map(|it| it.0).collect();
        assert_eq!(depths, [buffers]);
    }
}

fn buffers_that_cannot_be_locked_are_named() {
    for command in [
        limited(1, "--driver verbs"),
        limited(8, "--driver verbs --receive-buffers 8192"),
        limited(8, "--receive-buffers 8192"),
    ] {
        let (lab, _card) = lab(Model::default());
        let puppet = Puppet::start_as(&lab.near, command);
        puppet
            .program
            .tell(&format!("0 try bind {}", address(&lab.near)));
        let is_named = || puppet.program.stderr().contains("raise `ulimit -l`");
        wait_until("the limit is named", is_named);
    }
}

fn slow_firmware_holds_up_no_other_socket() {
    let (lab, card) = lab(Model::default());
    let puppet = start(&lab, "--driver verbs");
    let (datagrams, streams) = (echoing_datagrams(&lab, &puppet), puppet.echoing(&lab));
    let slowly = |order: String| {
        card.hold(Holds {
            rules: true,
            ..Holds::default()
        });
        puppet.order(format!("begin {order}"));
        wait_until("a rule waits", || card.held_rules() > 0);
        assert_echoes_bypass(&lab, &streams);
        let before = counters(&lab.near);
        echo_datagrams(&datagrams, [64; ROUNDS]);
        assert_bypassed_since(&lab.near, before, FRAMES);
        card.hold(Holds::default());
        wait_until("the call ends", || puppet.order("result") != UNFINISHED);
        puppet.order("result")
    };
    let fd = slowly(format!("bind {}:7001", lab.near.ipv4()));
    assert_accelerated(&puppet.stat(), fd);
    slowly(format!("close {fd}"));
}

fn a_removed_device_leaves_its_connections_to_the_kernel() {
    let (lab, card) = lab(Model::default());
    let puppet = start(&lab, "--driver verbs");
    let streams = puppet.echoing(&lab);
    assert_echoes_bypass(&lab, &streams);
    card.remove();
    let has_left = |it: &Value| it["sockets"][0]["accelerated"] == false;
    puppet.stat_when("the kernel has the connection", has_left);
    converse(&streams, ROUNDS);
}

/// On Azure the hypervisor may deliver any segment to the synthetic interface.
fn segments_that_come_round_the_adapter_reset_nothing() {
    let (lab, card) = lab(Model {
        is_below_the_interface: true,
        ..Model::default()
    });
    let puppet = start(&lab, "--driver verbs");
    let (fd, peer) = puppet.connect(&lab);
    puppet.order(format!("echo {fd}"));
    let streams = [peer];
    assert_echoes_bypass(&lab, &streams);
    card.hold(Holds {
        steering: true,
        ..Holds::default()
    });
    converse(&streams, ROUNDS);
    assert_reason(&puppet.stat(), fd, "round its RDMA device");
    // So may it a handshake.
    let far = (lab.far.ipv4(), 7002);
    let _listener = lab.far.run(|| TcpListener::bind(far)).unwrap();
    assert!(puppet.order(format!("connect {}:7002", far.0)) > 0);
    let listener = puppet.order(format!("listen {}", address(&lab.near)));
    let dialled = lab
        .far
        .run(|| TcpStream::connect_timeout(&address(&lab.near), TIME_LIMIT));
    puppet.order(format!(
        "echo {}",
        puppet.order(format!("accept {listener}"))
    ));
    let streams = [dialled.unwrap()];
    card.hold(Holds::default());
    converse(&streams, ROUNDS);
    assert_eq!(counters(&lab.near).tcp_resets_out, 0);
}

/// An adapter shows us a frame at once, and the kernel at its next interrupt.
fn change_hands_while_the_kernel_lags(is_group: bool) {
    const PROMISED_LAG: Duration = Duration::from_millis(1);
    let (lab, card) = lab(Model::default());
    card.hold(Holds {
        interrupts: Duration::from_micros(250),
        ..Holds::default()
    });
    let mut command = sidewire();
    command
        .args(["run", "--driver", "verbs"])
        .arg(subject::path());
    let puppet = Puppet::start_as(&lab.near, command);
    let mut place = address(&lab.near);
    if is_group {
        place.set_ip([239, 1, 0, 1].into());
    }
    let fd = puppet.order(format!("bind {place}"));
    if is_group {
        puppet.order(format!("join {fd} {} {}", place.ip(), lab.near.ipv4()));
    }
    puppet.order(format!("follow {fd}"));
    let publisher = lab.far.run(|| UdpSocket::bind(address(&lab.far))).unwrap();
    let (sent, is_over) = (AtomicU32::new(0), AtomicBool::new(false));
    let publish = || {
        while !is_over.load(SeqCst) && sent.load(SeqCst) < 1_000_000 {
            let number = sent.fetch_add(1, SeqCst);
            publisher.send_to(&number.to_ne_bytes(), place).unwrap();
            thread::sleep(Duration::from_micros(20));
        }
    };
    let catch_up = || {
        let mark = (sent.load(SeqCst) + 1).next_multiple_of(100);
        puppet.program.wait_for_output(&format!("at {mark}."));
    };
    let is_accelerated = |report: &Value| socket(report, fd)["accelerated"] == true;
    let round = || {
        catch_up();
        card.take_longest_moderation();
        let seen = puppet.program.stdout().len();
        let child = puppet.order(format!("share {fd}"));
        assert!(!is_accelerated(&puppet.stat()));
        // SAFETY: the call takes no pointer, and the process is the puppet's child.
        unsafe { libc::kill(child, libc::SIGKILL) };
        puppet.stat_when("it is accelerated again", is_accelerated);
        catch_up();
        // A busy machine may keep the adapter from its work for longer than a NIC would take.
        let is_fair = card.take_longest_moderation() < PROMISED_LAG;
        is_fair.then(|| puppet.program.stdout().split_off(seen))
    };
    let rounds = thread::scope(|scope| {
        scope.spawn(publish);
        let rounds = || (0..300).filter_map(|_| round()).take(5).collect::<Vec<_>>();
        let rounds = catch_unwind(AssertUnwindSafe(rounds));
        is_over.store(true, SeqCst);
        rounds.unwrap_or_else(|panic| resume_unwind(panic))
    });
    assert!(!rounds.is_empty(), "the adapter was never on time");
    assert!(!rounds.concat().contains("follows"), "{rounds:?}");
    let (before, first) = (counters(&lab.near), sent.load(SeqCst));
    let last = (first + 100).next_multiple_of(100);
    (first..=last).for_each(|it| _ = publisher.send_to(&it.to_ne_bytes(), place).unwrap());
    puppet.program.wait_for_output(&format!("at {last}."));
    assert_eq!(
        counters(&lab.near).kernel_carried(),
        before.kernel_carried()
    );
}

fn a_group_changes_hands_while_the_kernel_lags() {
    change_hands_while_the_kernel_lags(true);
}

fn a_port_changes_hands_while_the_kernel_lags() {
    change_hands_while_the_kernel_lags(false);
}

fn doctor_says_why_a_device_is_passed_over() {
    for (chip, driver, cause) in [
        (Chip::ConnectX5, "verbs", None),
        (
            Chip::ConnectX3,
            "softnic",
            Some("mlx5_0 has no flow rules for IPv6 or for shared multicast"),
        ),
        (
            Chip::Broadcom,
            "softnic",
            Some("mlx5_0 has no extended completion queues"),
        ),
    ] {
        let (lab, _card) = lab(Model {
            chip,
            ..Model::default()
        });
        let report = Program::start(&lab.near, sidewire().args(["doctor", "--json"])).succeed();
        let report: Value = serde_json::from_str(&report).unwrap();
        let mut interfaces = report["interfaces"].as_array().unwrap().iter();
        let interface = interfaces.find(|it| it["name"] == "eth0").unwrap();
        assert_eq!(interface["driver"], driver);
        assert_eq!(interface["drivers"][0]["problem"]["cause"].as_str(), cause);
    }
}
