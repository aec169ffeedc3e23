//! The event loops of Python, Java, Node, gRPC, tokio and smol. Each client checks every byte that it gets back.

use crate::scene::{FIREWALLED, PYTHON, Scene, pattern, ready};
use crate::smol_echo;
use crate::tokio_echo::MARK;
use sidewire_tests::{Counters, Lab, Program, assert_bypassed_since, counters, wait_until};
use std::io::{Read, Write};
use std::net::TcpStream;

crate::tests![
    asyncio_server,
    java_server,
    java_client,
    tokio_server,
    tokio_client,
    uvloop_server,
    uvloop_client,
    node_server,
    node_client,
    node_cluster,
    grpc_server,
    grpc_client,
    smol_server,
    smol_client,
    smol_client_rewritten_at_the_start
];

const JAVA: &str = "java -XX:TieredStopAtLevel=1 -XX:-UsePerfData NioEcho.java";
const CURRENT_PYTHON: &str = "RUNTIMES/python/bin/python";
const NODE: &str = "RUNTIMES/node node_echo.js";

fn scene() -> Scene {
    let scene = Scene::new();
    scene.write("asyncio_echo.py", include_str!("asyncio_echo.py"));
    scene.write("NioEcho.java", include_str!("NioEcho.java"));
    scene.write("uvloop_echo.py", include_str!("uvloop_echo.py"));
    scene.write("grpc_echo.py", include_str!("grpc_echo.py"));
    scene.write("node_echo.js", include_str!("node_echo.js"));
    scene
}

/// Starts a server under sidewire, and checks it from the far host over both versions of IP.
fn serves(scene: &Scene, line: &str) -> Program {
    let server = ready(scene.near(line));
    for host in ["NEAR", "[NEAR6]"] {
        scene
            .far(&format!("SELF {MARK} client {host}:7000"))
            .succeed();
    }
    scene.assert_accelerated(1000);
    server
}

fn checks_a_plain_server(clients: [String; 2]) {
    let scene = scene();
    let _server = ready(scene.far(&format!("SELF {MARK} server [::]:7000")));
    for client in clients {
        scene.near(&client).succeed();
    }
    scene.assert_accelerated(1000);
}

fn asyncio_server() {
    let scene = scene();
    let server = serves(&scene, &format!("{PYTHON} asyncio_echo.py 7000"));
    server.process.signal(libc::SIGTERM).unwrap();
    let ended = server.finish();
    assert!(
        ended.status.success() && ended.stderr.is_empty(),
        "{ended:?}"
    );
}

fn java_server() {
    serves(&scene(), &format!("{JAVA} server :: 7000"));
}

/// Java reaches an IPv4 host through an IPv6 socket and a mapped address.
fn java_client() {
    checks_a_plain_server(["FAR", "FAR6"].map(|host| format!("{JAVA} client {host} 7000")));
}

fn tokio_server() {
    serves(&scene(), &format!("SELF {MARK} server [::]:7000"));
}

fn tokio_client() {
    checks_a_plain_server(["FAR", "[FAR6]"].map(|host| format!("SELF {MARK} client {host}:7000")));
}

fn uvloop_server() {
    serves(
        &scene(),
        &format!("{CURRENT_PYTHON} uvloop_echo.py server :: 7000"),
    );
}

fn uvloop_client() {
    checks_a_plain_server(
        ["FAR", "FAR6"].map(|host| format!("{CURRENT_PYTHON} uvloop_echo.py client {host} 7000")),
    );
}

fn node_server() {
    serves(&scene(), &format!("{NODE} server :: 7000"));
}

fn node_client() {
    checks_a_plain_server(["FAR", "FAR6"].map(|host| format!("{NODE} client {host} 7000")));
}

/// The primary accepts each connection and passes it to a worker, which adopts it.
fn node_cluster() {
    let scene = scene();
    let _cluster = ready(scene.near(&format!("{NODE} cluster :: 7000")));
    let Lab { near, far, .. } = &scene.lab;
    let peers = [(); 4].map(|()| far.run(|| TcpStream::connect((near.ipv4(), 7000))).unwrap());
    let converse = |length| {
        let before = counters(near);
        for mut peer in &peers {
            let mut echoed = vec![0; length];
            peer.write_all(&pattern(length)).unwrap();
            peer.read_exact(&mut echoed).unwrap();
            assert!(echoed == pattern(length));
        }
        before
    };
    wait_until("the adoptions", || {
        let before = converse(1);
        (counters(near) - before).kernel_packets() == 0
    });
    assert_bypassed_since(near, converse(50_000), 8);
}

fn grpc(arguments: &str) -> String {
    format!("{CURRENT_PYTHON} grpc_echo.py {arguments}")
}

/// Its listener has `SO_REUSEPORT`, so the kernel has each connection until it is accepted.
fn grpc_server() {
    let scene = scene();
    let _server = ready(scene.near(&grpc("server [::]:7000")));
    scene.far(&grpc("client NEAR:7000")).succeed();
    let seen = counters(&scene.lab.near);
    assert!(
        seen.tcp_data_out == 0 && seen.kernel_packets() < 20 && seen.frames() > 1000,
        "{seen:?}"
    );
}

fn grpc_client() {
    let scene = scene();
    let _server = ready(scene.far(&grpc("server [::]:7000")));
    scene.near(&grpc("client FAR:7000")).succeed();
    scene.assert_accelerated(1000);
}

fn smol_server() {
    serves(
        &scene(),
        &format!("SELF {} server [::]:7000", smol_echo::MARK),
    );
}

fn run_smol_client(rewrite: &str) -> (Scene, Counters) {
    let (scene, _server) = Scene::with_echo_server();
    let mut command = scene.accelerated(&format!("SELF {} client FAR:7000", smol_echo::MARK));
    let client = ready(Program::start(
        &scene.lab.near,
        command.env("SIDEWIRE_REWRITE", rewrite),
    ));
    let connected = counters(&scene.lab.near);
    client.tell("");
    client.succeed();
    (scene, connected)
}

/// The kernel opens its first connection, which is then adopted.
fn smol_client() {
    match (run_smol_client("auto"), FIREWALLED.get()) {
        ((scene, _), true) => scene.assert_accelerated(50),
        ((scene, connected), false) => assert_bypassed_since(&scene.lab.near, connected, 50),
    }
}

fn smol_client_rewritten_at_the_start() {
    run_smol_client("start").0.assert_accelerated(50);
}
