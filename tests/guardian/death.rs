//! Idle peers learn that the process has gone, and nothing of it stays.

use std::io::Read;
use std::net::TcpListener;

use sidewire_tests::{Program, assert_bypassed, assert_bypassed_since, counters};

use crate::scene::{self, Scene, assert_closed, assert_reset};

crate::cases![
    a_kill_closes_every_kind_of_connection,
    a_kill_resets_a_connection_not_yet_accepted,
    a_kill_closes_hundreds_of_connections,
    a_kill_of_the_process_group_tells_the_peer,
    a_crash_tells_the_peer,
    a_kill_during_an_adoption_tells_the_peer,
    the_port_is_free_at_once,
    a_successor_serves_the_port_while_the_old_peer_is_told,
    a_clean_exit_resets_nobody,
];

fn a_kill_closes_every_kind_of_connection(driver: &str) {
    let scene = Scene::new(driver);
    scene.listen();
    let over_ipv6 = scene.outgoing_to(scene.lab.far.ipv6().into());
    let peers = [over_ipv6, scene.outgoing(), scene.incoming()];
    scene.echo(&peers);
    assert_bypassed(&scene.lab.near, 12);
    scene.kill();
    peers.iter().for_each(assert_closed);
    scene.wait_for_no_guardian();
}

fn a_kill_resets_a_connection_not_yet_accepted(driver: &str) {
    let scene = Scene::new(driver);
    scene.listen();
    let (accepted, queued) = (scene.incoming(), scene.queued());
    // The echo comes after the last segment of the other's handshake.
    scene.echo(&[accepted]);
    assert_bypassed(&scene.lab.near, 8);
    scene.kill();
    assert_reset(&queued);
}

/// More than the store has room for at first.
fn a_kill_closes_hundreds_of_connections(driver: &str) {
    let scene = Scene::new(driver);
    scene.listen();
    let peers: Vec<_> = (0..600).map(|_| scene.incoming()).collect();
    assert_bypassed(&scene.lab.near, 1800);
    scene.kill();
    peers.iter().for_each(assert_closed);
}

fn a_kill_of_the_process_group_tells_the_peer(driver: &str) {
    let scene = Scene::new(driver);
    let peer = scene.outgoing();
    assert_bypassed(&scene.lab.near, 3);
    drop(scene.subject);
    assert_closed(&peer);
}

fn a_crash_tells_the_peer(driver: &str) {
    let scene = Scene::new(driver);
    let peer = scene.outgoing();
    assert_bypassed(&scene.lab.near, 3);
    scene.subject.tell("crash");
    assert_closed(&peer);
}

fn a_kill_during_an_adoption_tells_the_peer(driver: &str) {
    let scene = Scene::new(driver);
    let peer = scene.outgoing();
    assert_bypassed(&scene.lab.near, 3);
    scene.subject.tell("die-adopting");
    assert_closed(&peer);
}

fn the_port_is_free_at_once(driver: &str) {
    let scene = Scene::new(driver);
    scene.listen();
    let _peer = scene.incoming();
    assert_bypassed(&scene.lab.near, 3);
    scene.kill();
    let near = scene.near();
    let listener = scene.lab.near.run(|| TcpListener::bind(near)).unwrap();
    // A flow rule left behind would keep this from the kernel.
    let client = scene.queued();
    assert_eq!(listener.accept().unwrap().1, client.local_addr().unwrap());
}

fn a_successor_serves_the_port_while_the_old_peer_is_told(driver: &str) {
    let mut scene = Scene::new(driver);
    scene.listen();
    let old = scene.incoming();
    scene.kill();
    scene.subject = Program::start(&scene.lab.near, &mut scene::subject(driver));
    scene.listen();
    let new = [scene.incoming()];
    assert_closed(&old);
    scene.guardian();
    let earlier = counters(&scene.lab.near);
    scene.echo(&new);
    assert_bypassed_since(&scene.lab.near, earlier, 2);
}

fn a_clean_exit_resets_nobody(driver: &str) {
    let mut scene = Scene::new(driver);
    let mut peer = scene.outgoing();
    scene.guardian();
    assert_bypassed(&scene.lab.near, 3);
    scene.subject.process.stdin = None;
    scene.wait_for_no_guardian();
    assert_eq!(peer.read(&mut [0]).unwrap(), 0);
    assert!(peer.take_error().unwrap().is_none());
}
