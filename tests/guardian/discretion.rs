//! The guardian stays out of the program's way.

use std::path::Path;
use std::process::Command;
use std::{env, fs};

use rustix::thread::CapabilitySet;
use sidewire_tests::{assert_bypassed, clear_settings, product, status};

use crate::scene::{Scene, assert_closed};
use crate::subject;

crate::cases![
    it_is_no_child_of_the_program,
    it_is_no_child_of_a_subreaper,
    it_holds_nothing_of_the_programs,
    it_ends_when_the_program_calls_exec,
    it_needs_nothing_but_the_library,
];

fn it_is_no_child_of_the_program(driver: &str) {
    assert_childless(&Scene::new(driver));
}

fn it_is_no_child_of_a_subreaper(driver: &str) {
    let scene = Scene::new(driver);
    scene.order("subreaper");
    assert_childless(&scene);
}

fn assert_childless(scene: &Scene) {
    scene.echo(&[scene.outgoing()]);
    scene.guardian();
    assert_eq!(scene.ask("children"), "none, 0 signals");
    assert_bypassed(&scene.lab.near, 5);
}

fn it_holds_nothing_of_the_programs(driver: &str) {
    let scene = Scene::new(driver);
    let _peer = scene.outgoing();
    let guardian = scene.guardian();
    let files = |process: &Path| -> Vec<_> {
        let links = fs::read_dir(process.join("fd")).unwrap().flatten();
        links.flat_map(|link| fs::read_link(link.path())).collect()
    };
    let program = Path::new("/proc").join(scene.subject.process.id().to_string());
    let held = files(&guardian);
    assert_eq!(held.len(), 6, "{held:?}");
    // Its standard streams and its socket.
    for file in &files(&program)[..4] {
        assert!(!held.contains(file), "{file:?}");
    }
    assert_eq!(fs::read_link(guardian.join("cwd")).unwrap(), Path::new("/"));
    let needed =
        CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::NET_BIND_SERVICE;
    let held = status(&guardian, "CapPrm");
    assert_eq!(held, format!("{:016x}", needed.bits()));
    let maps = fs::read_to_string(guardian.join("maps")).unwrap();
    assert!(!maps.contains(".so") && !maps.contains("[heap]"), "{maps}");
}

fn it_ends_when_the_program_calls_exec(driver: &str) {
    let scene = Scene::new(driver);
    scene.listen();
    scene.guardian();
    scene.subject.tell("exec");
    scene.wait_for_no_guardian();
    assert_eq!(scene.ask("children"), "none, 0 signals");
}

fn it_needs_nothing_but_the_library(driver: &str) {
    let folder = tempfile::tempdir().unwrap();
    let library = folder.path().join("libsidewire.so");
    fs::copy(&product().library, &library).unwrap();
    let mut command = Command::new(env::current_exe().unwrap());
    clear_settings(&mut command)
        .arg(subject::MARK)
        .env("LD_PRELOAD", library)
        .env("SIDEWIRE_DRIVER", driver);
    let scene = Scene::with(&mut command);
    scene.order("close");
    drop(folder);
    let peer = scene.outgoing();
    assert_bypassed(&scene.lab.near, 3);
    scene.kill();
    assert_closed(&peer);
}
