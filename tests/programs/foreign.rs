//! Programs that reach their sockets without the exports. Those that we cannot follow must be right
//! on the kernel.

use crate::scene::{PYTHON, Scene, ready};
use sidewire_tests::{Program, stat};

crate::tests![
    ctypes,
    library_loaded_later,
    library_without_start_up_code,
    library_without_unwind_tables,
    rewriting_switched_off,
    asio_on_io_uring,
    go
];

fn load_and_talk(scene: &Scene, library: &str, prefix: &str, rewrite: &str) -> Program {
    scene.write("foreign_calls.py", include_str!("foreign_calls.py"));
    let mut command = scene.accelerated(&format!(
        "{PYTHON} foreign_calls.py FAR 7000 {library} {prefix}"
    ));
    ready(Program::start(
        &scene.lab.near,
        command.env("SIDEWIRE_REWRITE", rewrite),
    ))
}

fn talk_inline(scene: &Scene, flags: &str, rewrite: &str) -> Program {
    scene.write("inline_calls.c", include_str!("inline_calls.c"));
    scene
        .far(&format!(
            "gcc {flags} -shared -fPIC -o inline.so inline_calls.c"
        ))
        .succeed();
    load_and_talk(scene, "./inline.so", "inline_", rewrite)
}

fn ctypes() {
    let (scene, _server) = Scene::with_echo_server();
    let _program = load_and_talk(&scene, "libc.so.6", "", "auto");
    scene.assert_accelerated(600);
}

fn library_loaded_later() {
    for optimisation in ["-O0", "-O2", "-Os"] {
        let (scene, _server) = Scene::with_echo_server();
        let _program = talk_inline(&scene, optimisation, "auto");
        scene.assert_accelerated(600);
    }
}

fn library_without_start_up_code() {
    let (scene, _server) = Scene::with_echo_server();
    let _program = talk_inline(&scene, "-O2 -nostartfiles", "auto");
    scene.assert_accelerated(600);
}

fn names_the_library(flags: &str, rewrite: &str, cause: &str) {
    let (scene, _server) = Scene::with_echo_server();
    let program = talk_inline(&scene, flags, rewrite);
    scene.assert_on_the_kernel();
    let reason = stat(program.process.id())["sockets"][0]["reason"].to_string();
    for text in [reason, program.stderr()] {
        assert!(text.contains("inline.so") && text.contains(cause), "{text}");
    }
}

fn library_without_unwind_tables() {
    names_the_library(
        "-O2 -fno-asynchronous-unwind-tables",
        "auto",
        "no unwind tables",
    );
}

fn rewriting_switched_off() {
    names_the_library("-O2", "off", "--rewrite");
}

fn asio_on_io_uring() {
    let (scene, _server) = Scene::with_echo_server();
    scene.write("asio_client.cpp", include_str!("asio_client.cpp"));
    scene
        .far("g++ -o asio_client asio_client.cpp -luring")
        .succeed();
    // Without random addresses there is no free memory above the libraries, as under a debugger.
    for line in [
        "./asio_client FAR 7000",
        "setarch -R ./asio_client FAR 7000",
    ] {
        scene.near(line).succeed();
    }
    scene.assert_on_the_kernel();
}

fn go() {
    let (scene, _server) = Scene::with_echo_server();
    scene.write("go_client.go", include_str!("go_client.go"));
    let mut build = scene.plain("go build go_client.go");
    Program::start_here(build.env("GOCACHE", scene.path("cache"))).succeed();
    let finished = Program::start(&scene.lab.near, &mut scene.lenient("./go_client FAR")).finish();
    assert!(
        finished.status.success() && finished.stderr.contains("Go"),
        "{finished:?}"
    );
    scene.assert_on_the_kernel();
}
