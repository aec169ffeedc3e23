//! The event loops of Python, Java and tokio. Each client checks every byte that it gets back.

use crate::scene::{PYTHON, Scene, ready};
use crate::tokio_echo::MARK;
use sidewire_tests::Program;

crate::tests![
    asyncio_server,
    java_server,
    java_client,
    tokio_server,
    tokio_client
];

const JAVA: &str = "java -XX:TieredStopAtLevel=1 -XX:-UsePerfData NioEcho.java";

fn scene() -> Scene {
    let scene = Scene::new();
    scene.write("asyncio_echo.py", include_str!("asyncio_echo.py"));
    scene.write("NioEcho.java", include_str!("NioEcho.java"));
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
