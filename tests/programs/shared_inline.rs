//! Sockets that an inline call shares with another process before the first scan.

use crate::scene::Scene;
use sidewire_tests::{Program, stat};

crate::tests![
    by_fork,
    by_fork_to_a_child_that_connects,
    passed,
    passed_out_of_sight,
    in_flight,
    in_flight_to_a_listener,
    in_flight_in_a_datagram,
    received_in_the_place_of_another,
    not_at_all,
    not_at_all_in_a_large_program
];

const FORKS: [&str; 2] = ["-DFORK=SYS_fork", "-DFORK=SYS_clone"];
const STREAM: &str = "-DCHANNEL=SOCK_STREAM";
const DATAGRAM: &str = "-DCHANNEL=SOCK_DGRAM";
/// A small program is scanned before it shares the socket, and a large one after. Each has its reason.
const SIZES: [(&str, &str); 2] = [
    ("-ULARGE", "descriptor passing"),
    (LARGE, "between processes"),
];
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
fn passes(flag: &str, ways: &[&str], steps_first: usize) {
    for (way, (size, cause)) in ways.iter().flat_map(|way| SIZES.map(|it| (way, it))) {
        let (scene, _server) = with_client(&format!("{flag} {size}"));
        let receiver = scene.far("./client receive");
        receiver.wait_for_output(STEPS[0]);
        let sender = start(&scene, way);
        sender.wait_for_output("sent");
        let (first, rest) = STEPS[1..].split_at(steps_first);
        first.iter().for_each(|step| advance(&receiver, step));
        advance(&sender, "connected");
        let reason = stat(sender.process.id())["sockets"][0]["reason"].to_string();
        assert!(reason.contains(cause), "{reason}");
        rest.iter().for_each(|step| advance(&receiver, step));
        receiver.succeed();
        scene.assert_on_the_kernel();
    }
}

fn passed() {
    passes(STREAM, &["open", "closing"], 2);
}

/// The sender's `/proc` does not have the receiver.
fn passed_out_of_sight() {
    let streams = [
        "open",
        "closing",
        "closing_a_range",
        "replacing",
        "closing_inline",
        "made_inline",
    ]
    .map(|way| (STREAM, way));
    let ways = streams.into_iter().chain([(DATAGRAM, "open")]);
    for ((flag, way), (size, _)) in ways.flat_map(|way| SIZES.map(|it| (way, it))) {
        let (scene, _server) = with_client(&format!("{flag} {size}"));
        let receiver = scene.far("./client receive");
        receiver.wait_for_output(STEPS[0]);
        let line = format!("unshare -pf --mount-proc --kill-child ./client FAR {way}");
        let sender = Program::start(&scene.lab.near, &mut scene.lenient(&line));
        sender.wait_for_output("sent");
        STEPS[1..].iter().for_each(|step| advance(&receiver, step));
        advance(&sender, "connected");
        receiver.succeed();
        scene.assert_on_the_kernel();
    }
}

fn in_flight() {
    passes(STREAM, &["open", "closing"], 1);
}

fn in_flight_to_a_listener() {
    passes(STREAM, &["open", "closing"], 0);
}

fn in_flight_in_a_datagram() {
    passes(DATAGRAM, &["open"], 0);
}

fn received_in_the_place_of_another() {
    let (scene, _server) = with_client(&format!("{STREAM} -DSWAP"));
    let giver = Program::start(&scene.lab.near, &mut scene.plain("./client receive"));
    giver.wait_for_output(STEPS[0]);
    let taker = start(&scene, "closing_inline");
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
    for flag in [FORKS[0], STREAM] {
        let (scene, _server) = with_client(flag);
        scene.near("./client FAR unshared").succeed();
        scene.assert_accelerated(600);
    }
}

fn not_at_all_in_a_large_program() {
    let (scene, _server) = with_client(&format!("{STREAM} {LARGE}"));
    let client = talk_unshared(&scene, "auto");
    let reason = stat(client.process.id())["sockets"][0]["reason"].to_string();
    assert!(reason.contains("use --rewrite start"), "{reason}");
    scene.assert_on_the_kernel();

    let (scene, _server) = with_client(&format!("{STREAM} {LARGE}"));
    let _client = talk_unshared(&scene, "start");
    scene.assert_accelerated(600);
}
