//! iperf3 as server and as client, over TCP and UDP, in both directions.

use sidewire_tests::Program;

use crate::scene::{Scene, listening};

crate::tests![tcp_server, tcp_client, udp_server, udp_client];

const PORT: u16 = 5201;
const TCP_RUNS: [&str; 4] = ["-n 50M", "-n 50M -R", "-n 20M -P 4 --bidir", "-n 20M -Z -6"];
const UDP_RUNS: [&str; 3] = [
    "-u -b 10M -l 1200 -k 500",
    "-u -b 10M -l 1200 -k 500 -R",
    "-u -b 10M -k 500 -6",
];

/// The first number under `key` in the summary that `section` opens.
fn figure(report: &str, section: &str, key: &str) -> f64 {
    let after = |text: &'_ str, name: &str| {
        text.rfind(&format!("\"{name}\":"))
            .map(|at| at + name.len() + 3)
    };
    let summary = &report[after(report, section).expect(report)..];
    let summary = &summary[..summary.find('}').unwrap()];
    let value = summary[after(summary, key).expect(summary)..]
        .split([',', '\n'])
        .next()
        .unwrap();
    value.trim().parse().unwrap()
}

fn run_each(runs: &[&str], accelerated_server: bool) {
    for options in runs {
        let scene = Scene::new();
        let six = if options.contains("-6") { "6" } else { "" };
        let server = "iperf3 --server --one-off";
        let client = |host| format!("iperf3 --json --client {host}{six} {options}");
        let (server, client) = match accelerated_server {
            true => {
                // Its UDP socket has `SO_REUSEADDR`.
                let mut server = scene.accelerated(server);
                server.env("SIDEWIRE_EXCLUSIVE_PORTS", "1");
                let server = Program::start(&scene.lab.near, &mut server);
                (listening(server, PORT), scene.far(&client("NEAR")))
            }
            false => (
                listening(scene.far(server), PORT),
                scene.near(&client("FAR")),
            ),
        };
        let report = client.succeed();
        server.succeed();
        let [sent, received] =
            ["sum_sent", "sum_received"].map(|section| figure(&report, section, "bytes"));
        // iperf3 stops counting when the sender is done, whatever is still on its way.
        assert!(sent >= 500_000.0 && received > 0.0, "{options}: {report}");
        scene.assert_accelerated(200);
    }
}

fn tcp_server() {
    run_each(&TCP_RUNS, true);
}

fn tcp_client() {
    run_each(&TCP_RUNS, false);
}

fn udp_server() {
    run_each(&UDP_RUNS, true);
}

fn udp_client() {
    run_each(&UDP_RUNS, false);
}
