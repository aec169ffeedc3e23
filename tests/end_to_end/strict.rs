//! `--strict` with `--only`: a socket that is named and not accelerated is an error.

use std::io::Read;
use std::net::TcpListener;

use sidewire_tests::{Lab, Program, accelerated, assert_bypassed, lab, run, wait_until};

use crate::puppet::Puppet;
use crate::rig::{address, dial_datagrams};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn()> = cases![
    before_connecting,
    on_a_live_connection,
    on_the_loopback_interface,
    kept_by_a_firewall_rule,
    held_by_a_child,
    datagrams_that_the_kernel_receives,
    exclusive_ports,
    other_sockets_are_free,
    a_child_needs_no_device,
];

fn assert_fails(puppet: Puppet, cause: &str) {
    let finished = puppet.program.finish();
    let lines: Vec<_> = finished.stderr.lines().collect();
    let is_told = matches!(lines[..], [line] if line.contains("--strict") && line.contains(cause));
    assert!(
        finished.status.code() == Some(125) && is_told,
        "{finished:?}"
    );
}

fn connected(lab: &Lab) -> (Puppet, i32, std::net::TcpStream) {
    let puppet = Puppet::start(&lab.near, "--only tcp");
    let (fd, peer) = puppet.connect(lab);
    (puppet, fd, peer)
}

fn before_connecting() {
    let lab = lab();
    let puppet = Puppet::start(&lab.near, &format!("--only udp:{}", address(&lab.far)));
    let fd = puppet.order("unbound");
    puppet.order(format_args!("mark {fd}"));
    assert_eq!(
        puppet.order(format_args!("try send {fd} {}", address(&lab.far))),
        -libc::ENODEV
    );
    assert_fails(puppet, "SO_MARK");
}

/// What was written before still arrives.
fn on_a_live_connection() {
    let lab = lab();
    let (puppet, fd, mut peer) = connected(&lab);
    puppet.order(format_args!("write {fd} 5"));
    assert_bypassed(&lab.near, 3);
    puppet.order(format_args!("mark {fd}"));
    assert_eq!(
        puppet.order(format_args!("try write {fd} 1")),
        -libc::ENODEV
    );
    assert_fails(puppet, "SO_MARK");
    assert_eq!(peer.read_to_end(&mut Vec::new()).unwrap(), 5);
}

fn on_the_loopback_interface() {
    let lab = lab();
    let _listener = lab
        .near
        .run(|| TcpListener::bind("127.0.0.1:7000"))
        .unwrap();
    let puppet = Puppet::start(&lab.near, "--only tcp:7000");
    assert_eq!(puppet.order("try connect 127.0.0.1:7000"), -libc::ENODEV);
    assert_fails(puppet, "loopback");
}

fn kept_by_a_firewall_rule() {
    let lab = lab();
    run(
        &lab.near,
        "iptables -A OUTPUT -p tcp -m quota --quota 1000000 -j ACCEPT",
    );
    run(&lab.near, "iptables -A OUTPUT -p tcp -j DROP");
    let (puppet, fd, _peer) = connected(&lab);
    assert_eq!(
        puppet.order(format_args!("try write {fd} 1")),
        -libc::ENODEV
    );
    assert_fails(puppet, "OUTPUT");
}

fn held_by_a_child() {
    let lab = lab();
    let (puppet, fd, _peer) = connected(&lab);
    let child = puppet.order(format_args!("share {fd}"));
    wait_until("the refusal", || {
        puppet.order(format_args!("try write {fd} 1")) == -libc::ENODEV
    });
    // SAFETY: the call takes no pointer, and the process is the puppet's child.
    unsafe { libc::kill(child, libc::SIGKILL) };
    assert_fails(puppet, "another process");
}

/// The subject's `bind` is inline. The function has it receive a datagram.
fn reusing(lab: &Lab, flags: &str) -> (Puppet, impl Fn(&Puppet) -> i32 + use<>) {
    let puppet = Puppet::start(&lab.near, &format!("--only udp --rewrite start {flags}"));
    let fd = puppet.order(format_args!("bind-reusing {}", address(&lab.near)));
    let peer = dial_datagrams(&lab.far, address(&lab.near));
    let receive = move |puppet: &Puppet| {
        peer.send(b"x").unwrap();
        puppet.order(format_args!("try receive {fd}"))
    };
    (puppet, receive)
}

fn datagrams_that_the_kernel_receives() {
    let lab = lab();
    let (puppet, receive) = reusing(&lab, "");
    wait_until("the refusal", || receive(&puppet) == -libc::ENODEV);
    assert_fails(puppet, "--exclusive-ports");
}

fn exclusive_ports() {
    let lab = lab();
    let (puppet, receive) = reusing(&lab, "--exclusive-ports");
    assert_eq!([(); 3].map(|()| receive(&puppet)), [1; 3]);
    assert_bypassed(&lab.near, 3);
}

fn other_sockets_are_free() {
    let lab = lab();
    let (puppet, named, _peer) = connected(&lab);
    assert_eq!(puppet.order(format_args!("write {named} 1")), 1);
    assert_bypassed(&lab.near, 3);
    let other = puppet.order("unbound");
    puppet.order(format_args!("mark {other}"));
    assert_eq!(
        puppet.order(format_args!("send {other} {}", address(&lab.far))),
        1
    );
    let finished = puppet.program.finish();
    assert!(
        finished.status.success() && finished.stderr.is_empty(),
        "{finished:?}"
    );
}

/// The shell holds the interface's only XDP hook.
fn a_child_needs_no_device() {
    let lab = lab();
    let server = address(&lab.far);
    let _listener = lab.far.run(|| TcpListener::bind(server)).unwrap();
    let script = format!(
        "exec 5<>/dev/tcp/{}/{} && /bin/echo ran",
        server.ip(),
        server.port()
    );
    let mut shell = accelerated("xdp", "bash");
    let output = Program::start(&lab.near, shell.args(["-c", &format!("{script} && :")])).succeed();
    assert_eq!(output, "ran\n");
}
