//! What the library costs a program that has no use for it, and what it exports.

use crate::scene::{PYTHON, Scene};
use sidewire_tests::{Program, product};
use std::collections::BTreeSet;
use std::fs;

crate::tests![
    no_thread_and_no_device_without_an_accelerated_socket,
    exports_are_the_listed_ones,
    last_thread_ends_the_process
];

/// A process's threads, descriptors and mappings of sockets or devices.
fn holdings(program: &Program) -> (usize, BTreeSet<String>, usize) {
    program.wait_for_output("ready");
    let entries =
        |folder| fs::read_dir(format!("/proc/{}/{folder}", program.process.id())).unwrap();
    let descriptors = entries("fd").map(|entry| entry.unwrap().file_name().into_string().unwrap());
    let maps = program.proc_file("maps");
    let devices = maps
        .lines()
        .filter(|line| line.contains("socket:") || line.contains("/dev/"));
    (
        entries("task").count(),
        descriptors.collect(),
        devices.count(),
    )
}

fn no_thread_and_no_device_without_an_accelerated_socket() {
    let scene = Scene::new();
    scene.write("local_only.py", include_str!("local_only.py"));
    scene.write("asyncio_echo.py", include_str!("asyncio_echo.py"));
    let line = format!("{PYTHON} local_only.py");
    let (plain, preloaded) = (scene.far(&line), scene.near(&line));
    assert_eq!(holdings(&preloaded), holdings(&plain));
    assert!(preloaded.proc_file("maps").contains("libsidewire.so"));
    assert_eq!(preloaded.finish().stderr, "");

    // The same look does find the thread and the device of a program that is accelerated.
    let line = format!("{PYTHON} asyncio_echo.py 7000");
    let (plain, preloaded) = (holdings(&scene.far(&line)), holdings(&scene.near(&line)));
    assert!(
        preloaded.0 > plain.0 && preloaded.1.len() > plain.1.len(),
        "{preloaded:?}"
    );
}

/// sidewire's thread must not keep a process alive once the program's own have ended.
fn last_thread_ends_the_process() {
    let scene = Scene::new();
    let script = "import ctypes, socket, sys
socket.socket().connect_ex((sys.argv[1], 9))
ctypes.CDLL(None).pthread_exit(None)";
    scene.write("leave.py", script);
    scene.near(&format!("{PYTHON} leave.py FAR")).succeed();
    scene.assert_accelerated(2);
}

/// A missing name is a call that bypasses us; a stray one could shadow a program's own symbol.
fn exports_are_the_listed_ones() {
    let scene = Scene::new();
    let symbols = Program::start_here(
        scene
            .plain("nm -D --defined-only --format=just-symbols")
            .arg(&product().library),
    )
    .succeed();
    let exported: BTreeSet<_> = symbols.lines().collect();
    let list = include_str!("exports.txt")
        .lines()
        .filter(|line| !line.starts_with('#'));
    let listed: BTreeSet<_> = list.flat_map(str::split_whitespace).collect();
    let (missing, stray): (Vec<_>, Vec<_>) = (
        listed.difference(&exported).collect(),
        exported.difference(&listed).collect(),
    );
    assert!(
        missing.is_empty() && stray.is_empty(),
        "missing: {missing:?}\nnot listed: {stray:?}"
    );
}
