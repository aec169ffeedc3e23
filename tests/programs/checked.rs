//! Programs under a sanitizer or valgrind, and programs with little stack or memory.

use crate::scene::{Scene, ready};
use sidewire_tests::{Program, stat};

crate::tests![
    address_sanitizer,
    address_sanitizer_with_its_own_options,
    address_sanitizer_linked_in,
    leak_sanitizer,
    thread_sanitizer,
    thread_sanitizer_linked_in,
    thread_sanitizer_that_would_end_a_child,
    sanitizer_started_by_the_loader,
    thread_sanitizer_only_preloaded,
    stripped_sanitizers,
    valgrind,
    smallest_stacks,
    little_memory
];

fn with_client(flags: &str) -> (Scene, Program) {
    let (scene, server) = Scene::with_echo_server();
    scene.write("checked_client.c", include_str!("checked_client.c"));
    scene
        .far(&format!("gcc {flags} -o client checked_client.c"))
        .succeed();
    (scene, server)
}

fn is_quiet_and_accelerated(flags: &str, line: &str) {
    let (scene, _server) = with_client(flags);
    let finished = scene.near(line).finish();
    assert!(
        finished.status.success() && finished.stderr.is_empty(),
        "{finished:?}"
    );
    scene.assert_accelerated(1200);
}

fn address_sanitizer() {
    is_quiet_and_accelerated("-fsanitize=address", "env ./client FAR 7000");
}

fn address_sanitizer_with_its_own_options() {
    is_quiet_and_accelerated("-fsanitize=address -DOWN_OPTIONS", "./client FAR 7000");
}

fn address_sanitizer_linked_in() {
    is_quiet_and_accelerated("-fsanitize=address -static-libasan", "./client FAR 7000");
}

fn leak_sanitizer() {
    is_quiet_and_accelerated("-fsanitize=leak", "./client FAR 7000");
}

fn thread_sanitizer_linked_in() {
    is_quiet_and_accelerated("-fsanitize=thread -static-libtsan", "./client FAR 7000");
}

fn thread_sanitizer() {
    is_quiet_and_accelerated("-fsanitize=thread", "./client FAR 7000");
}

fn thread_sanitizer_only_preloaded() {
    let (scene, _server) = Scene::with_echo_server();
    let preloads = format!(
        "libtsan.so.2:{}",
        sidewire_tests::product().library.display()
    );
    let mut plain = scene.plain("true");
    Program::start(&scene.lab.near, plain.env("LD_PRELOAD", preloads)).succeed();
}

fn only_advises(flags: &str, line: &str, advice: &str) {
    let (scene, _server) = with_client(flags);
    let finished = Program::start(&scene.lab.near, &mut scene.lenient(line)).finish();
    assert!(
        finished.status.success()
            && !finished.stderr.is_empty()
            && finished.stderr.lines().all(|line| line.ends_with(advice)),
        "{finished:?}"
    );
}

/// Behind `env`, the command does not see what the program needs.
fn thread_sanitizer_that_would_end_a_child() {
    let advice = "add die_after_fork=0 to TSAN_OPTIONS";
    only_advises(
        "-fsanitize=thread -static-libtsan",
        "env ./client FAR 7000",
        advice,
    );
}

fn sanitizer_started_by_the_loader() {
    is_quiet_and_accelerated(
        "-fsanitize=thread -static-libtsan",
        "env TSAN_OPTIONS=die_after_fork=0 ld.so ./client FAR 7000",
    );
}

fn stripped_sanitizers() {
    for flags in [
        "-s -fsanitize=thread -static-libtsan",
        "-s -fsanitize=address -static-libasan",
    ] {
        only_advises(flags, "./client FAR 7000", "keep the program's symbols");
    }
}

fn valgrind() {
    is_quiet_and_accelerated("-g", "valgrind -q --leak-check=full ./client FAR 7000");
}

fn smallest_stacks() {
    is_quiet_and_accelerated("-O2", "./client FAR 7000 16384");
}

/// First the connections outgrow the limit, and then the program takes all that is left.
fn little_memory() {
    let (scene, _server) = Scene::with_echo_server();
    scene.write("hungry_client.c", include_str!("hungry_client.c"));
    scene.far("gcc -o client hungry_client.c").succeed();
    let mut command = scene.lenient("prlimit --as=100000000 --nofile=4000 ./client FAR 7000");
    let client = ready(Program::start(&scene.lab.near, &mut command));
    let report = stat(client.process.id());
    let sockets = report["sockets"].as_array().unwrap();
    let (first, last) = (&sockets[0], sockets.last().unwrap());
    assert!(
        first["accelerated"] == true && last["reason"].to_string().contains("memory"),
        "{first} {last}"
    );
    client.tell("");
    client.succeed();
}
