//! A flow rule that takes long to change holds up no other socket. Here each change has taken effect
//! but does not return, until other sockets on the same stack have carried traffic.

use std::io::Write;
use std::net::{TcpListener, TcpStream, UdpSocket};
use std::{slice, thread};

use sidewire_tests::{Firewall, Lab, TIME_LIMIT, assert_bypassed_since, counters, wait_until};

use crate::conversation::{FRAMES, ROUNDS, converse, echo_datagrams, expect};
use crate::puppet::{Puppet, assert_accelerated, socket};
use crate::rig::{accept, address, dial, dial_datagrams};
use crate::subject::{self, puppet::UNFINISHED};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn()> = cases![
    binding_and_joining,
    listening,
    handing_back,
    adopting,
    a_batch_waits_and_goes_on,
    moving_to_a_threads_stack,
];

struct Scene {
    puppet: Puppet,
    /// To a UDP socket that one of the puppet's threads echoes.
    bystander: UdpSocket,
    lab: Lab,
}

impl Scene {
    fn new(lab: Lab, stacks: &str) -> Self {
        let puppet = Puppet::start_as(&lab.near, subject::injectable(stacks));
        let fd = puppet.order(format!("bind {}", address(&lab.near)));
        puppet.order(format!("echo-datagrams {fd}"));
        let bystander = dial_datagrams(&lab.far, address(&lab.near));
        echo_datagrams(&bystander, [1, 2, 3]);
        Self {
            puppet,
            bystander,
            lab,
        }
    }

    fn is_stalled(&self) -> bool {
        self.puppet.order("inject is-rule-stalled 0") == 1
    }

    /// Lets rules change one at a time until `is_over`, and checks that some did.
    #[track_caller]
    fn step(&self, mut is_over: impl FnMut() -> bool, mut meanwhile: impl FnMut()) {
        let mut steps = 0;
        wait_until("the rules have changed", || {
            let is_stalled = self.is_stalled();
            if is_stalled {
                meanwhile();
                let by_kernel = counters(&self.lab.near).udp_in;
                echo_datagrams(&self.bystander, [64, 65]);
                assert_eq!(counters(&self.lab.near).udp_in, by_kernel);
                self.puppet.order("inject pass-rule 0");
                steps += 1;
            }
            !is_stalled && is_over()
        });
        self.puppet.order("inject stalled-rules 0");
        assert!(steps > 0);
    }

    #[track_caller]
    fn order(&self, order: String, meanwhile: impl FnMut()) -> i32 {
        self.puppet.order("inject stalled-rules 1");
        self.puppet.order(format!("begin {order}"));
        self.step(|| self.puppet.order("result") != UNFINISHED, meanwhile);
        self.puppet.order("result")
    }

    fn second_address(&self) -> std::net::SocketAddr {
        (address(&self.lab.near).ip(), 7001).into()
    }
}

/// A datagram that the new rule brings before the socket is ready is kept for it.
fn binding_and_joining() {
    let scene = Scene::new(sidewire_tests::lab(), "process");
    let (stream, ours) = (scene.puppet.echoing(&scene.lab), scene.second_address());
    let (before, peer) = (
        counters(&scene.lab.near),
        dial_datagrams(&scene.lab.far, ours),
    );
    let talk = || converse(&stream, ROUNDS);
    let fd = scene.order(format!("bind {ours}"), || {
        (peer.send(b"early").unwrap(), talk()).1
    });
    assert_eq!(scene.puppet.order(format!("receive {fd}")), 5);
    scene.order(
        format!("associate {fd} {}", peer.local_addr().unwrap()),
        talk,
    );
    scene.order(format!("close {fd}"), talk);
    let fd = scene.puppet.order("bind 239.1.2.3:7001");
    assert_eq!(
        scene.order(format!("join {fd} 239.1.2.3 {}", ours.ip()), talk),
        0
    );
    scene.order(format!("close {fd}"), talk);
    assert_bypassed_since(&scene.lab.near, before, FRAMES);
}

/// So is a SYN, which would otherwise be refused.
fn listening() {
    let scene = Scene::new(sidewire_tests::lab(), "process");
    let (before, ours) = (counters(&scene.lab.near), scene.second_address());
    let (listener, stream) = thread::scope(|scope| {
        let mut client = None;
        let listener = scene.order(format!("listen {ours}"), || {
            let sent = counters(&scene.lab.far).tcp_out;
            client = Some(scope.spawn(|| dial(&scene.lab.far, ours)));
            wait_until("the SYN has left", || {
                counters(&scene.lab.far).tcp_out > sent
            });
        });
        (listener, [client.unwrap().join().unwrap()])
    });
    let fd = scene.puppet.order(format!("accept {listener}"));
    scene.puppet.order(format!("echo {fd}"));
    scene.order(format!("close {listener}"), || converse(&stream, ROUNDS));
    assert_bypassed_since(&scene.lab.near, before, FRAMES);
}

/// The peer's bytes, which it sends at each step, then come back in order.
fn assert_nothing_is_lost(scene: &Scene, fd: i32, stream: &TcpStream, steps: usize) {
    scene.puppet.order(format!("echo {fd}"));
    expect(stream, &b"order".repeat(steps));
    converse(slice::from_ref(stream), ROUNDS);
}

fn handing_back() {
    let scene = Scene::new(sidewire_tests::lab(), "process");
    let ((fd, stream), mut steps) = (scene.puppet.connect(&scene.lab), 0);
    let write = || ((&stream).write_all(b"order").unwrap(), steps += 1).1;
    assert_eq!(scene.order(format!("mark {fd}"), write), 0);
    assert_nothing_is_lost(&scene, fd, &stream, steps);
    assert!(counters(&scene.lab.near).tcp_in >= ROUNDS as u64);
}

fn adopting() {
    let lab = sidewire_tests::lab();
    Firewall::load(&lab.near);
    let scene = Scene::new(lab, "process");
    let theirs = address(&scene.lab.far);
    let listener = scene.lab.far.run(|| TcpListener::bind(theirs)).unwrap();
    let (mut stream, mut steps) = (None, 0);
    let fd = scene.order(format!("connect {theirs}"), || {
        let stream = stream.get_or_insert_with(|| accept(&listener));
        stream.write_all(b"order").unwrap();
        steps += 1;
    });
    let before = counters(&scene.lab.near);
    assert_nothing_is_lost(&scene, fd, &stream.unwrap(), steps);
    assert_accelerated(&scene.puppet.stat(), fd);
    assert_bypassed_since(&scene.lab.near, before, FRAMES);
}

/// Its second datagram starts a flow, which only the process can judge.
fn a_batch_waits_and_goes_on() {
    let lab = sidewire_tests::lab();
    Firewall::load(&lab.near);
    let scene = Scene::new(lab, "process");
    let (far, theirs) = (&scene.lab.far, address(&scene.lab.far));
    let (peer, _listener) = far.run(|| (UdpSocket::bind(theirs), TcpListener::bind(theirs)));
    let (peer, order) = (peer.unwrap(), |order: String| scene.puppet.order(order));
    peer.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    let fd = order(format!("bind {}", scene.second_address()));
    for _ in 0..3 {
        order(format!("send {fd} {theirs}"));
        peer.recv(&mut [0]).unwrap();
    }
    order("inject stalled-rules 1".into());
    order(format!("aside connect {theirs}"));
    wait_until("a rule is changing", || scene.is_stalled());
    let by_kernel = counters(&scene.lab.near).udp_out;
    order(format!(
        "begin send-batch {fd} {theirs} {}:7002",
        theirs.ip()
    ));
    peer.recv(&mut [0]).unwrap();
    assert_eq!(counters(&scene.lab.near).udp_out, by_kernel);
    scene.step(|| scene.puppet.order("result") != UNFINISHED, || ());
    assert_eq!(scene.puppet.order("result"), 2);
}

fn moving_to_a_threads_stack() {
    let scene = Scene::new(sidewire_tests::lab(), "thread");
    let (fd, stream) = scene.puppet.connect(&scene.lab);
    scene.puppet.order(format!("echo {fd}"));
    let before = counters(&scene.lab.near);
    scene.puppet.order("inject stalled-rules 1");
    thread::scope(|scope| {
        let talk = scope.spawn(|| (0..5).for_each(|_| converse(slice::from_ref(&stream), ROUNDS)));
        scene.step(|| talk.is_finished(), || ());
    });
    assert_ne!(socket(&scene.puppet.stat(), fd)["stack"], 0);
    assert_bypassed_since(&scene.lab.near, before, FRAMES);
}
