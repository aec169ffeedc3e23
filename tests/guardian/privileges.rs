//! A process that drops root, with `--keep-caps` and without.

use std::fs;

use rustix::thread::CapabilitySet;
use sidewire_tests::{Firewall, assert_bypassed, counters, status, wait_until};

use crate::scene::{self, Scene, assert_closed};

crate::cases![
    by_default_a_connection_goes_to_the_kernel,
    the_guardian_of_a_connection_that_cannot_go_loses_its_capabilities_too,
    the_device_closes_with_the_last_connection_that_could_not_go,
    by_default_new_connections_are_the_kernels,
    by_default_a_server_keeps_no_device,
    every_thread_keeps_just_what_the_driver_needs,
    capset_keeps_just_what_the_driver_needs,
    a_device_and_a_guardian_start_after_the_drop,
    a_temporary_drop_can_be_undone,
    a_privileged_port_is_served_after_the_drop,
    a_port_that_could_not_be_bound_again_is_the_kernels,
];

const BECOME_NOBODY: &str = "setuid 65534";

fn keeping(driver: &str) -> Scene {
    Scene::with(scene::subject(driver).env("SIDEWIRE_KEEP_CAPS", "1"))
}

fn needed(driver: &str) -> CapabilitySet {
    let extra = match driver {
        "softnic" => CapabilitySet::empty(),
        "xdp" => CapabilitySet::IPC_LOCK | CapabilitySet::BPF,
        _ => CapabilitySet::IPC_LOCK,
    };
    CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::NET_BIND_SERVICE | extra
}

/// Other threads finish the change a moment after the call has returned.
#[track_caller]
fn wait_until_every_thread_holds(scene: &Scene, capabilities: CapabilitySet) {
    let expected = format!("{:016x}", capabilities.bits());
    wait_until(&format!("every thread holds {capabilities:?}"), || {
        let threads = fs::read_dir(format!("/proc/{}/task", scene.subject.process.id()));
        threads.unwrap().flatten().all(|thread| {
            ["CapPrm", "CapEff"].map(|set| status(&thread.path(), set)) == [&*expected; 2]
        })
    });
}

fn by_default_a_connection_goes_to_the_kernel(driver: &str) {
    for dropping in [BECOME_NOBODY, "capset"] {
        let scene = Scene::new(driver);
        let peers = [scene.outgoing()];
        scene.echo(&peers);
        assert_bypassed(&scene.lab.near, 5);
        scene.order(dropping);
        scene.wait_for_no_guardian();
        scene.echo(&peers);
        assert!(counters(&scene.lab.near).tcp_data_out > 0);
    }
}

fn the_guardian_of_a_connection_that_cannot_go_loses_its_capabilities_too(driver: &str) {
    for dropping in [BECOME_NOBODY, "capset"] {
        let scene = Scene::with(scene::subject(driver).env("SIDEWIRE_FIREWALL", "skip"));
        let peers = [scene.outgoing()];
        scene.order("refuse-repair");
        scene.order(dropping);
        wait_until_every_thread_holds(&scene, CapabilitySet::empty());
        let guardian = scene.guardian();
        let sending = (CapabilitySet::NET_RAW | CapabilitySet::NET_BIND_SERVICE).bits();
        wait_until("the guardian has followed", || {
            status(&guardian, "CapPrm") == format!("{sending:016x}")
        });
        scene.echo(&peers);
        assert_bypassed(&scene.lab.near, 5);
        scene.kill();
        assert_closed(&peers[0]);
    }
}

fn the_device_closes_with_the_last_connection_that_could_not_go(driver: &str) {
    let scene = Scene::with(scene::subject(driver).env("SIDEWIRE_FIREWALL", "skip"));
    let peer = scene.outgoing();
    scene.order("refuse-repair");
    scene.order(BECOME_NOBODY);
    scene.guardian();
    scene.order("close");
    assert_closed(&peer);
    assert_bypassed(&scene.lab.near, 4);
    assert_has_no_device(&scene);
}

fn assert_has_no_device(scene: &Scene) {
    scene.wait_for_no_guardian();
    for table in ["net/raw", "net/packet"] {
        wait_until(&format!("{table} lists no socket"), || {
            scene.subject.proc_file(table).lines().count() == 1
        });
    }
}

fn by_default_new_connections_are_the_kernels(driver: &str) {
    let scene = Scene::new(driver);
    scene.listen();
    let mut peers = vec![scene.incoming(), scene.queued()];
    assert_bypassed(&scene.lab.near, 6);
    scene.order(BECOME_NOBODY);
    scene.order("accept");
    peers.extend([scene.outgoing(), scene.incoming()]);
    let earlier = counters(&scene.lab.near);
    scene.echo(&peers);
    assert!((counters(&scene.lab.near) - earlier).tcp_out >= 3);
}

fn by_default_a_server_keeps_no_device(driver: &str) {
    let scene = Scene::new(driver);
    scene.listen();
    scene.guardian();
    scene.order(BECOME_NOBODY);
    assert_has_no_device(&scene);
    scene.echo(&[scene.incoming()]);
}

fn every_thread_keeps_just_what_the_driver_needs(driver: &str) {
    let scene = keeping(driver);
    scene.order("thread");
    let old = scene.outgoing();
    scene.order(BECOME_NOBODY);
    wait_until_every_thread_holds(&scene, needed(driver));
    assert!(
        scene
            .subject
            .stderr()
            .contains("keeps CAP_NET_BIND_SERVICE, CAP_NET_ADMIN")
    );
    assert!(scene.ask("setuid 0").contains("not permitted"));
    scene.listen();
    scene.echo(&[old, scene.incoming()]);
    assert_bypassed(&scene.lab.near, 10);
}

fn capset_keeps_just_what_the_driver_needs(driver: &str) {
    let scene = keeping(driver);
    let old = scene.outgoing();
    scene.order("capset");
    wait_until_every_thread_holds(&scene, needed(driver));
    assert!(
        scene
            .subject
            .stderr()
            .contains("keeps CAP_NET_BIND_SERVICE, CAP_NET_ADMIN")
    );
    scene.listen();
    scene.echo(&[old, scene.incoming()]);
    assert_bypassed(&scene.lab.near, 10);
}

fn a_device_and_a_guardian_start_after_the_drop(driver: &str) {
    let scene = keeping(driver);
    scene.order(BECOME_NOBODY);
    let peers = [scene.outgoing()];
    scene.echo(&peers);
    assert_bypassed(&scene.lab.near, 5);
    scene.kill();
    assert_closed(&peers[0]);
}

fn a_temporary_drop_can_be_undone(driver: &str) {
    let scene = keeping(driver);
    let peers = [scene.outgoing()];
    scene.order("seteuid 65534");
    scene.echo(&peers);
    scene.order("seteuid 0");
    let all = rustix::thread::capabilities(None).unwrap().permitted;
    wait_until_every_thread_holds(&scene, all);
    assert_bypassed(&scene.lab.near, 5);
}

/// As a server's worker does, it opens its device and starts its guardian as another user.
fn a_privileged_port_is_served_after_the_drop(driver: &str) {
    let mut scene = keeping(driver);
    scene.port = 80;
    Firewall::load(&scene.lab.near);
    scene.listen();
    scene.order(BECOME_NOBODY);
    let peers = [scene.incoming()];
    scene.order("child-uses-all");
    scene.echo(&peers);
    wait_until("the connection is accelerated again", || {
        let earlier = counters(&scene.lab.near);
        scene.echo(&peers);
        (counters(&scene.lab.near) - earlier).tcp_data_out == 0
    });
    scene.kill();
    assert_closed(&peers[0]);
}

/// As after socket activation.
fn a_port_that_could_not_be_bound_again_is_the_kernels(driver: &str) {
    let mut scene = Scene::new(driver);
    scene.port = 80;
    scene.listen();
    let old = scene.incoming();
    assert_bypassed(&scene.lab.near, 3);
    scene.order("give-up-low-ports");
    let peers = [old, scene.incoming()];
    let earlier = counters(&scene.lab.near);
    scene.echo(&peers);
    assert_eq!((counters(&scene.lab.near) - earlier).tcp_data_out, 2);
    scene.kill();
    peers.iter().for_each(assert_closed);
}
