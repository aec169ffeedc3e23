//! An accelerated program shares its host: with other programs, and with the kernel.

use std::net::{Ipv4Addr, SocketAddr};

use sidewire_tests::{Program, accelerated, assert_bypassed, assert_bypassed_since, counters};

use crate::conversation::{FRAMES, ROUNDS, converse, echo_datagrams, hang_up};
use crate::rig::{PORT, Setup, address, dial, dial_datagrams, ready};
use crate::{Cases, cases, subject};

pub(crate) const CASES: Cases<fn(&Setup)> = cases![
    two_accelerated_processes_work_beside_a_plain_one,
    a_wildcard_listener_also_serves_loopback_and_other_interfaces,
    a_wildcard_datagram_socket_also_serves_loopback,
    the_kernel_has_the_port_back_after_a_kill,
];

fn two_accelerated_processes_work_beside_a_plain_one(setup: &Setup) {
    let lab = setup.lab();
    let at = |offset| SocketAddr::from((lab.near.ipv4(), PORT + offset));
    let task = |offset| format!("listen {} 1 echo", at(offset));
    // An interface has only one XDP hook, so the second takes whatever is left.
    let second = subject::instruct(accelerated("auto", subject::path()), &task(1));
    let servers = [setup.subject(&task(0)), second, subject::plain(&task(2))]
        .map(|mut command| ready(Program::start(&lab.near, &mut command)));

    let mut peers = vec![dial(&lab.far, at(0)), dial(&lab.far, at(1))];
    converse(&peers, ROUNDS);
    assert_bypassed(&lab.near, 2 * FRAMES);

    peers.push(dial(&lab.far, at(2)));
    converse(&peers, ROUNDS);
    assert!(counters(&lab.near).tcp_in >= ROUNDS as u64);
    hang_up(&peers);
    for server in servers {
        server.succeed();
    }
}

fn a_wildcard_listener_also_serves_loopback_and_other_interfaces(setup: &Setup) {
    let mut lab = setup.lab();
    let other = lab.add_link().unwrap();
    let mut command = setup.subject(&format!("listen 0.0.0.0:{PORT} 4 echo-with-epoll"));
    command.env("SIDEWIRE_INTERFACE", &lab.near.interface().name);
    let subject = ready(Program::start(&lab.near, &mut command));
    let peers = [
        dial(&lab.near, (Ipv4Addr::LOCALHOST, PORT).into()),
        dial(&lab.near, address(&lab.near)),
        dial(&lab.far, (other.near.ipv4, PORT).into()),
        dial(&lab.far, address(&lab.near)),
    ];
    let before = counters(&lab.near);
    converse(&peers[3..], ROUNDS);
    assert_bypassed_since(&lab.near, before, FRAMES);
    converse(&peers, ROUNDS);
    hang_up(&peers);
    subject.succeed();
}

fn a_wildcard_datagram_socket_also_serves_loopback(setup: &Setup) {
    let lab = setup.lab();
    let _subject = ready(setup.start(&lab.near, &format!("echo-datagrams 0.0.0.0:{PORT}")));
    let remote = dial_datagrams(&lab.far, address(&lab.near));
    let local = dial_datagrams(&lab.near, (Ipv4Addr::LOCALHOST, PORT).into());
    echo_datagrams(&remote, 0..ROUNDS);
    assert_bypassed(&lab.near, FRAMES);
    for length in 0..ROUNDS {
        echo_datagrams(&local, [length]);
        echo_datagrams(&remote, [length]);
    }
}

fn the_kernel_has_the_port_back_after_a_kill(setup: &Setup) {
    let lab = setup.lab();
    let task = format!("echo-datagrams {}", address(&lab.near));
    let peer = dial_datagrams(&lab.far, address(&lab.near));
    let killed = ready(setup.start(&lab.near, &task));
    echo_datagrams(&peer, 0..ROUNDS);
    assert_bypassed(&lab.near, FRAMES);
    killed.process.signal(libc::SIGKILL).unwrap();
    killed.finish();

    let _plain = ready(Program::start(&lab.near, &mut subject::plain(&task)));
    echo_datagrams(&peer, 0..ROUNDS);
    assert!(counters(&lab.near).udp_in >= ROUNDS as u64);
}
