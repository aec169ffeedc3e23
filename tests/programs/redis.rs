//! redis-server, redis-benchmark and redis-cli. Debian builds them with jemalloc.

use crate::scene::{Scene, listening, pattern};
use sidewire_tests::{Program, assert_bypassed, counters};

crate::tests![
    server,
    server_with_io_threads,
    server_saves_in_a_child,
    benchmark,
    both_ends
];

const SERVER: &str = "redis-server --protected-mode no --appendonly no";
const PORT: u16 = 6379;
const REQUESTS: u64 = 5000;

fn load(host: &str) -> String {
    format!("redis-benchmark -h {host} -q -c 20 -n {REQUESTS} -t set,get,incr,lrange_100")
}

/// Every `INCR` of the benchmark was carried out, once.
fn assert_counted(scene: &Scene, host: &str, runs: u64) {
    let counter = scene
        .far(&format!("redis-cli -h {host} get counter:__rand_int__"))
        .succeed();
    assert_eq!(counter.trim(), (runs * REQUESTS).to_string());
}

fn server() {
    let scene = Scene::new();
    let server = listening(scene.near(SERVER), PORT);
    scene.far(&load("NEAR")).succeed();
    scene.far(&format!("{} -P 10", load("NEAR6"))).succeed();
    assert_counted(&scene, "NEAR", 2);

    let value: String = pattern(3 << 20)
        .iter()
        .map(|byte| char::from(b'a' + byte % 26))
        .collect();
    let setter = scene.far("redis-cli -h NEAR -x set large");
    setter.tell(&value);
    setter.succeed();
    assert!(
        scene
            .far("redis-cli -h NEAR get large")
            .succeed()
            .trim_end()
            == value
    );
    scene.assert_accelerated(REQUESTS);

    server.process.signal(libc::SIGTERM).unwrap();
    server.succeed();
}

fn server_with_io_threads() {
    let scene = Scene::new();
    let _server = listening(
        scene.near(&format!(
            "{SERVER} --io-threads 2 --io-threads-do-reads yes"
        )),
        PORT,
    );
    scene
        .far(&format!(
            "redis-benchmark -h NEAR -q -c 50 -P 20 -n {REQUESTS} -t incr"
        ))
        .succeed();
    assert_counted(&scene, "NEAR", 1);
    scene.assert_accelerated(REQUESTS / 20);
}

/// The child uses no socket, so none of them moves.
fn server_saves_in_a_child() {
    let scene = Scene::new();
    let server = listening(scene.near(SERVER), PORT);
    let client = scene.far("redis-cli -h NEAR");
    client.tell("incr key");
    client.wait_for_output("1\n");
    let before = counters(&scene.lab.near);
    client.tell("bgsave");
    server.wait_for_output("Background saving terminated with success");
    client.tell("incr key");
    client.wait_for_output("\n2\n");
    assert_eq!((counters(&scene.lab.near) - before).kernel_packets(), 0);
    assert_eq!(scene.far("redis-cli -h NEAR get key").succeed(), "2\n");
}

fn benchmark() {
    let scene = Scene::new();
    let _server = listening(scene.far(SERVER), PORT);
    scene.near(&load("FAR")).succeed();
    scene
        .near(&format!("{} --threads 2", load("FAR6")))
        .succeed();
    scene.assert_accelerated(REQUESTS);
    assert_counted(&scene, "FAR", 2);
}

fn both_ends() {
    let scene = Scene::new();
    let _server = listening(scene.near(SERVER), PORT);
    Program::start(&scene.lab.far, &mut scene.accelerated(&load("NEAR"))).succeed();
    scene.assert_accelerated(REQUESTS);
    assert_bypassed(&scene.lab.far, REQUESTS);
    assert_counted(&scene, "NEAR", 1);
}
