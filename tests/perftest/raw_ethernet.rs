//! perftest's unmodified `raw_ethernet_lat`, with softnic at both ends of a veth pair, and with
//! the real libmlx5 on the emulated ConnectX at one end.

use std::env;
use std::process::Command;
use std::sync::Mutex;

use sidewire_connectx::Model;
use sidewire_drivers::softnic::device_name;
use sidewire_lab::Card;
use sidewire_tests::{Host, Lab, Program, assert_bypassed, wait_until};

const ROUNDS: u64 = 200;

fn mac(host: &Host) -> String {
    host.interface()
        .mac
        .map(|byte| format!("{byte:02x}"))
        .join(":")
}

/// `ports` adds IP and transport headers, and a specification for each to the flow.
fn perftest(
    role: &str,
    [own, other]: [&Host; 2],
    ports: Option<[&str; 2]>,
    options: &[&str],
) -> Program {
    let mut command = Command::new("raw_ethernet_lat");
    let mut device = sidewire_connectx::DEVICE_NAME.into();
    if !own.has_card() {
        let library = env::current_exe()
            .unwrap()
            .with_file_name("libsoftnic_verbs.so");
        assert!(library.exists(), "{} was not built", library.display());
        command.env("LD_PRELOAD", library);
        device = device_name(&own.interface().name);
    }
    command.arg(role).args(options);
    command.args([
        "--ib-dev",
        &device,
        "--iters",
        &ROUNDS.to_string(),
        "--CPU-freq",
    ]);
    command.args(["--local_mac", &mac(own), "--remote_mac", &mac(other)]);
    if let Some([local, remote]) = ports {
        let address = |host: &Host| match options.contains(&"--raw_ipv6") {
            true => host.ipv6().to_string(),
            false => host.ipv4().to_string(),
        };
        command.args(["--local_ip", &address(own), "--remote_ip", &address(other)]);
        command.args(["--local_port", local, "--remote_port", remote]);
    }
    Program::start(own, &mut command)
}

fn has_flow(host: &Host) -> bool {
    Program::start(host, Command::new("nft").args(["list", "ruleset"]))
        .succeed()
        .contains("drop")
}

fn play_ping_pong(lab: &Lab, with_ports: bool, options: &[&str]) {
    // Both ends spin, so the cases take turns.
    static TURN: Mutex<()> = Mutex::new(());
    let _turn = TURN.lock();
    let server = perftest(
        "--server",
        [&lab.far, &lab.near],
        with_ports.then_some(["7000", "7001"]),
        options,
    );
    wait_until("the server has its flow", || {
        has_flow(&lab.far) || !server.stderr().is_empty()
    });
    let client = perftest(
        "--client",
        [&lab.near, &lab.far],
        with_ports.then_some(["7001", "7000"]),
        options,
    );
    let report = client.succeed();
    server.succeed();
    let counts_rounds = |line: &str| line.split_whitespace().nth(1) == Some(&ROUNDS.to_string());
    assert!(report.lines().any(counts_rounds), "{report}");
    assert_bypassed(&lab.near, 2 * ROUNDS);
    assert_bypassed(&lab.far, 2 * ROUNDS);
}

#[test]
fn over_bare_ethernet() {
    play_ping_pong(&Lab::new().unwrap(), false, &[]);
}

#[test]
fn over_udp() {
    play_ping_pong(&Lab::new().unwrap(), true, &[]);
}

#[test]
fn over_udp_and_ipv6() {
    play_ping_pong(&Lab::new().unwrap(), true, &["--raw_ipv6", "--size", "128"]);
}

#[test]
fn over_tcp_with_long_frames() {
    play_ping_pong(&Lab::new().unwrap(), true, &["--tcp", "--size", "1400"]);
}

/// Short frames go inline and by BlueFlame, and long ones from a buffer.
#[test]
fn on_the_emulated_connectx() {
    for (needs_inline_headers, with_ports, options) in [
        (false, false, &[][..]),
        (true, true, &[]),
        (false, true, &["--raw_ipv6", "--size", "128"]),
        (true, true, &["--tcp", "--size", "1400"]),
    ] {
        let (lab, card) = sidewire_connectx::lab(Model {
            needs_inline_headers,
            ..Model::default()
        });
        play_ping_pong(&lab, with_ports, options);
        assert!(card.bypassed().iter().all(|&frames| frames >= ROUNDS));
    }
}
