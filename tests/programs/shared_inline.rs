//! Sockets that an inline call shares with another process before the first scan.

use crate::scene::Scene;
use sidewire_tests::{Program, stat};

crate::tests![
    by_fork,
    by_fork_to_a_child_that_connects,
    passed,
    passed_out_of_sight,
    received_in_the_place_of_another,
    not_at_all,
    not_at_all_in_a_large_program
];

const FORKS: [&str; 2] = ["-DFORK=SYS_fork", "-DFORK=SYS_clone"];
const SMALL: &str = "-ULARGE";
const LARGE: &str = "-DLARGE";
/// What the receiver prints, each time before it waits for a line.
const STEPS: [&str; 3] = ["listening", "accepted", "received"];

fn with_client(flag: &str) -> (Scene, Program) {
    let (scene, server) = Scene::with_echo_server();
    scene.write("inline_calls.c", include_str!("inline_calls.c"));
    scene.write("sharing_client.c", include_str!("sharing_client.c"));
    let line = format!("gcc -O2 {flag} -o client sharing_client.c");
    scene.far(&line).succeed();
    (scene, server)
}

fn start(scene: &Scene, way: &str) -> Program {
    let mut command = scene.lenient(&format!("./client FAR {way}"));
    Program::start(&scene.lab.near, &mut command)
}

fn advance(program: &Program, step: &str) {
    program.tell("");
    program.wait_for_output(step);
}

fn forks(way: &str) {
    for flag in FORKS {
        let (scene, _server) = with_client(flag);
        start(&scene, way).succeed();
        scene.assert_on_the_kernel();
    }
}

fn by_fork() {
    forks("parent_connects");
}

fn by_fork_to_a_child_that_connects() {
    forks("child_connects");
}

/// The receiver is older than the sender, and in another network namespace. The sender connects
/// the socket once the receiver has taken so many of its steps.
fn passes(flag: &str, sender: &str, steps_first: usize) {
    let (scene, _server) = with_client(flag);
    let receiver = scene.far("./client receive");
    receiver.wait_for_output(STEPS[0]);
    let sender = Program::start(&scene.lab.near, &mut scene.lenient(sender));
    sender.wait_for_output("sent");
    let (first, rest) = STEPS[1..].split_at(steps_first);
    first.iter().for_each(|step| advance(&receiver, step));
    advance(&sender, "connected");
    rest.iter().for_each(|step| advance(&receiver, step));
    receiver.succeed();
    scene.assert_on_the_kernel();
}

fn passed() {
    for (flag, steps_first) in [(SMALL, 0), (LARGE, 0), (LARGE, 2)] {
        passes(flag, "./client FAR plain", steps_first);
    }
}

/// The sender's `/proc` does not have the receiver, and the channel is closed by then.
fn passed_out_of_sight() {
    for (flag, way) in [(SMALL, "plain"), (LARGE, "plain"), (SMALL, "made_inline")] {
        let sender = format!("unshare -pf --mount-proc --kill-child ./client FAR {way}");
        passes(flag, &sender, 2);
    }
}

fn received_in_the_place_of_another() {
    let (scene, _server) = with_client("-DSWAP");
    let giver = Program::start(&scene.lab.near, &mut scene.plain("./client receive"));
    giver.wait_for_output(STEPS[0]);
    let taker = start(&scene, "plain");
    STEPS[1..].iter().for_each(|step| advance(&giver, step));
    taker.wait_for_output("sent");
    advance(&taker, "connected");
    giver.succeed();
    scene.assert_on_the_kernel();
}

fn talk_unshared(scene: &Scene, rewrite: &str) -> Program {
    let mut command = scene.lenient("./client FAR unshared");
    let client = Program::start(&scene.lab.near, command.env("SIDEWIRE_REWRITE", rewrite));
    client.wait_for_output("talked");
    client
}

fn not_at_all() {
    for flag in [FORKS[0], SMALL] {
        let (scene, _server) = with_client(flag);
        let _client = talk_unshared(&scene, "auto");
        scene.assert_accelerated(600);
    }
}

fn not_at_all_in_a_large_program() {
    let (scene, _server) = with_client(LARGE);
    let client = talk_unshared(&scene, "auto");
    let reason = stat(client.process.id())["sockets"][0]["reason"].to_string();
    assert!(reason.contains("use --rewrite start"), "{reason}");
    scene.assert_on_the_kernel();

    let (scene, _server) = with_client(LARGE);
    let _client = talk_unshared(&scene, "start");
    scene.assert_accelerated(600);
}
