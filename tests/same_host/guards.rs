//! What a third process or a broken peer cannot do, shown with mocks of our own.

use sidewire_tests::{named_tests, setting, wait_until};

use crate::end::{End, Pair};
use crate::mock::{Lingering, Link, Squatter};
use crate::process::{DEFAULT, LATENCY, Launch, PLAIN};
use crate::scene::{BUSY, Scene, Tests, UNREAD};
use crate::subject::DONE;

pub(crate) const TESTS: Tests = named_tests![
    a_squatter_gets_no_descriptor,
    a_visitor_gets_no_descriptor,
    a_squatters_lingering_socket_blocks_nothing,
    a_visitors_lingering_socket_blocks_nothing,
    a_scribbling_peer_harms_only_its_connection,
    a_scribbling_peer_harms_only_its_connection_under_latency,
];

/// A meeting goes on in the programs' calls, so the mock gets its turn after every few.
const FEW: u64 = 8;

/// Gives what `step` gives, as soon as it does.
#[track_caller]
fn first<T>(what: &str, mut step: impl FnMut() -> Option<T>) -> T {
    let mut found = None;
    wait_until(what, || {
        found = step();
        found.is_some()
    });
    found.unwrap()
}

/// Only the client is busy, so the mock comes ahead of the server.
fn visit_the_client(scene: &Scene, pair: &Pair) -> Link {
    let Pair { client, server } = pair;
    let link = first("the client waits for its peer", || {
        client.begin("write-each", FEW).succeed();
        Link::to(scene.host(), client)
    });
    server.read(client.sent.get() - server.received.get());
    link
}

fn a_squatter_gets_no_descriptor() {
    let scene = Scene::new();
    let subjects = [DEFAULT; 2].map(|launch| scene.start(launch));
    let mut visits = 0;
    for squatted in [&[0][..], &[1], &[0, 1]] {
        let pair = scene.connect(subjects.each_ref());
        let squat = |&index: &usize| Squatter::new(scene.host(), pair.ends()[index]);
        let (squatters, mut links): (Vec<_>, _) = (squatted.iter().map(squat).collect(), vec![]);
        for _ in 0..50 {
            pair.rally(2 * FEW);
            for link in squatters.iter().filter_map(Squatter::accept) {
                let _ = link.greet(None);
                links.push(link);
            }
        }
        pair.rally(10 * BUSY);
        pair.hang_up();
        links.iter().for_each(Link::assert_no_descriptor);
        visits += links.len();
    }
    assert!(visits > 0, "nobody came to the mock");
}

fn a_visitor_gets_no_descriptor() {
    for peer in [DEFAULT, PLAIN] {
        let scene = Scene::new();
        let pair = scene.pair([DEFAULT, peer]);
        let link = visit_the_client(&scene, &pair);
        link.greet(None).unwrap();
        (0..10).for_each(|_| pair.rally(BUSY));
        pair.hang_up();
        link.assert_no_descriptor();
    }
}

fn pass_while_stopped(lingering: &mut Lingering, link: &Link, end: &End) -> bool {
    end.subject.stop();
    let is_passed = lingering.pass(link);
    end.subject.resume();
    is_passed
}

/// Neither the program's threads nor the service thread are stuck.
fn assert_unblocked(scene: &Scene, pair: &Pair) {
    (0..10).for_each(|_| pair.rally(BUSY));
    pair.hang_up();
    let next = scene.connect(pair.ends().map(|end| &end.subject));
    scene.await_ring(&next);
    for end in next.ends() {
        assert_eq!(end.stat()["accelerated"], true);
    }
    next.client.subject.exit();
}

fn a_squatters_lingering_socket_blocks_nothing() {
    let scene = Scene::new();
    let mut lingering = Lingering::new(scene.host());
    let subjects = [DEFAULT; 2].map(|launch| scene.start(launch));
    // The client may hang up on the squatter at any call, so this can take several connections.
    let (pair, _link) = first("the client has the socket", || {
        let pair = scene.connect(subjects.each_ref());
        let squatter = Squatter::new(scene.host(), &pair.server);
        let link = first("the client comes to the mock", || {
            pair.rally(FEW);
            squatter.accept()
        });
        pass_while_stopped(&mut lingering, &link, &pair.client).then_some((pair, link))
    });
    assert_unblocked(&scene, &pair);
}

fn a_visitors_lingering_socket_blocks_nothing() {
    let scene = Scene::new();
    let mut lingering = Lingering::new(scene.host());
    let pair = scene.pair([DEFAULT; 2]);
    let link = visit_the_client(&scene, &pair);
    assert!(pass_while_stopped(&mut lingering, &link, &pair.client));
    assert_unblocked(&scene, &pair);
}

fn a_scribbling_peer_harms_only_its_connection() {
    survive_scribbling(DEFAULT, 0);
}

fn a_scribbling_peer_harms_only_its_connection_under_latency() {
    survive_scribbling(LATENCY, 1);
}

fn survive_scribbling(launch: Launch, variant: u64) {
    const CONNECTIONS: u64 = 12;
    let first_seed = (2 * setting("TEST_SEED", 1) + variant) * CONNECTIONS;
    let scene = Scene::new();
    let bystander = scene.ring([launch; 2]);
    let victim = &bystander.client.subject;
    for seed in first_seed..first_seed + CONNECTIONS {
        let scribbler = scene.start(launch);
        // Either of the two may be the one that makes the memory.
        let (mut subjects, ours) = ([victim, &scribbler], seed as usize / 4 % 2);
        subjects.rotate_left(ours);
        let pair = scene.connect(subjects);
        let (ours, theirs) = (pair.ends()[ours], pair.ends()[1 - ours]);
        scene.await_ring(&pair);
        assert!(scribbler.number("map-ring-again") > 0);
        scene.leave_unread(ours, theirs);
        scene.leave_unread(theirs, ours);
        let has_a_reader = seed.is_multiple_of(3);
        let reading = has_a_reader.then(|| victim.begin(format_args!("aside discard {}", ours.fd)));
        for round in 0..3 {
            scribbler.ask(format_args!("scribble {}", seed + (round << 32)));
            let order = format!("try-everything {} {}", ours.fd, 10 + seed % 16 + round);
            assert_eq!(victim.ask(order), DONE);
            bystander.rally(10);
        }
        if seed % 3 == 1 {
            assert_eq!(victim.ask("fork 1000"), DONE);
        }
        scribbler.kill();
        let reading = reading.unwrap_or_else(|| victim.begin(format_args!("discard {}", ours.fd)));
        let ending = reading.answer();
        assert!(
            ["EOF", "ECONNRESET", "EPIPE"].contains(&&*ending),
            "{ending}"
        );
        ours.close();
        scene.await_ring(&bystander);
    }
    bystander.client.write(UNREAD);
    bystander.server.read(UNREAD);
    bystander.hang_up();
    scene.await_no_relay();
}
