//! Debian's sockperf, which checks every byte that comes back.

use std::net::SocketAddr;
use std::process::Command;

use sidewire_tests::{Host, Program, Protocol, assert_bypassed, assert_bypassed_before_exit};

use crate::rig::{PORT, Setup, address};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn(&Setup)> = cases![tcp_server, udp_server, tcp_client, udp_client];

fn tcp_server(setup: &Setup) {
    accelerate_server(setup, Protocol::Tcp);
}

fn udp_server(setup: &Setup) {
    accelerate_server(setup, Protocol::Udp);
}

fn tcp_client(setup: &Setup) {
    accelerate_client(setup, Protocol::Tcp);
}

fn udp_client(setup: &Setup) {
    accelerate_client(setup, Protocol::Udp);
}

fn accelerate_server(setup: &Setup, protocol: Protocol) {
    let lab = setup.lab();
    let server = serve(&lab.near, setup.accelerated("sockperf"), protocol);
    let replies = ping(
        &lab.far,
        Command::new("sockperf"),
        protocol,
        address(&lab.near),
    );
    assert_bypassed(&lab.near, 2 * replies);
    stop(server);
}

fn accelerate_client(setup: &Setup, protocol: Protocol) {
    let lab = setup.lab();
    let server = serve(&lab.far, Command::new("sockperf"), protocol);
    let replies = ping(
        &lab.near,
        setup.lingering().accelerated("sockperf"),
        protocol,
        address(&lab.far),
    );
    assert_bypassed_before_exit(&lab.near, 2 * replies);
    stop(server);
}

fn serve(host: &Host, mut sockperf: Command, protocol: Protocol) -> Program {
    sockperf.arg("server");
    let server = Program::start(host, aim(&mut sockperf, protocol, address(host)));
    server.wait_for_port(protocol, PORT);
    server
}

/// Returns the number of replies.
fn ping(host: &Host, mut sockperf: Command, protocol: Protocol, server: SocketAddr) -> u64 {
    // Left to choose its own rate, sockperf first clears memory for millions of samples.
    sockperf.args(
        "ping-pong --data-integrity --time 1 --mps 20000 --msg-size 700 --range 600".split(' '),
    );
    let output = Program::start(host, aim(&mut sockperf, protocol, server)).succeed();
    assert!(!output.to_lowercase().contains("error"), "{output}");
    let [sent, received] = ["SentMessages=", "ReceivedMessages="].map(|name| figure(&output, name));
    // The time runs out with one message under way.
    assert!(received > 0 && sent <= received + 1, "{output}");
    received
}

fn aim(sockperf: &mut Command, protocol: Protocol, server: SocketAddr) -> &mut Command {
    sockperf
        .args([
            "--ip",
            &server.ip().to_string(),
            "--port",
            &server.port().to_string(),
        ])
        .args((protocol == Protocol::Tcp).then_some("--tcp"))
}

fn figure(output: &str, name: &str) -> u64 {
    let digits = output
        .split_once(name)
        .and_then(|(_, rest)| rest.split([';', '\n']).next());
    let figure = digits.and_then(|digits| digits.parse().ok());
    figure.unwrap_or_else(|| panic!("no {name} in:\n{output}"))
}

/// As with Ctrl-C, which must interrupt a blocked call.
fn stop(server: Program) {
    // sockperf misses a signal that comes on its way to `accept`.
    sidewire_tests::wait_until("the server is blocked", || server.is_asleep());
    server.process.signal(libc::SIGINT).unwrap();
    server.succeed();
}
