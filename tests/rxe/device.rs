//! What only a real device shows: its wake-ups, its memory, its limits and its removal.

use std::process::Command;
use std::thread::sleep;
use std::time::Duration;

use sidewire_tests::{Program, Protocol, accelerated, sidewire, wait_until};

use crate::rig::{PORT, Rig, device};
use crate::traffic::{assert_echoes, connect};

fn figure(text: &str, name: &str) -> Vec<u64> {
    let values = text.lines().filter_map(|line| line.strip_prefix(name));
    values
        .map(|value| value.trim_end_matches("kB").trim().parse().unwrap())
        .collect()
}

/// How often each of the program's threads has left its core.
fn switches(program: &Program) -> Vec<u64> {
    let threads = std::fs::read_dir(format!("/proc/{}/task", program.process.id())).unwrap();
    let statuses = threads
        .map(|thread| std::fs::read_to_string(thread.unwrap().path().join("status")).unwrap());
    statuses
        .flat_map(|status| figure(&status, "voluntary_ctxt_switches:"))
        .collect()
}

/// No thread spins or ticks while it waits, so only the channel can have woken it.
#[test]
fn a_program_sleeps_on_the_completion_channel_and_is_woken() {
    let rig = Rig::new(&[]);
    let server = rig.echo_server(Protocol::Tcp);
    let stream = connect(&rig);
    for round in 0..3 {
        wait_until("every thread sleeps", || {
            let before = switches(&server);
            sleep(Duration::from_millis(300));
            switches(&server) == before && server.proc_file("status").contains("State:\tS")
        });
        assert_echoes(&stream, &[round; 100]);
    }
    let descriptors = std::fs::read_dir(format!("/proc/{}/fd", server.process.id())).unwrap();
    let verbs = descriptors
        .map(|entry| entry.unwrap().path())
        .filter(|path| {
            path.read_link()
                .is_ok_and(|file| file.to_string_lossy().contains("infiniband"))
        });
    let numbers: Vec<u32> = verbs
        .map(|path| path.file_name().unwrap().to_string_lossy().parse().unwrap())
        .collect();
    assert!(
        numbers.len() == 3 && numbers.iter().all(|&number| number > 64),
        "commands, events and the channel: {numbers:?}"
    );
    rig.assert_crossed_rxe(6);
}

#[test]
fn the_frame_pool_is_on_huge_pages() {
    let rig = Rig::new(&[]);
    let server = rig.echo_server(Protocol::Tcp);
    assert_echoes(&connect(&rig), b"through huge pages");
    let status = server.proc_file("status");
    let (huge, pinned) = (figure(&status, "HugetlbPages:"), figure(&status, "VmPin:"));
    assert!(
        huge[0] >= 2048 && huge == pinned,
        "all that the device has pinned is huge:\n{status}"
    );
}

#[test]
fn the_verbs_driver_says_that_rxe_has_no_raw_packet_queue_pairs() {
    let mut command = accelerated("verbs", "true");
    let refusal = Program::start_here(command.env("SIDEWIRE_INTERFACE", device())).finish();
    let expected = format!(
        "{} has no raw-packet queue pairs; use --driver softnic, or --driver ud",
        device()
    );
    assert!(
        refusal.status.code() == Some(125) && refusal.stderr.contains(&expected),
        "{refusal:?}"
    );
}

#[test]
fn the_gateway_names_a_bad_setting() {
    let refusal = |options: &[&str]| {
        let finished = Program::start_here(sidewire().arg("gateway").args(options)).finish();
        assert!(!finished.status.success());
        finished.stderr
    };
    assert!(refusal(&["--device", "mlx9"]).contains(&device()));
    assert!(refusal(&["--device", &device(), "--mtu", "4083"]).contains("from 68 to 4082"));
    assert!(refusal(&["--device", &device(), "--interface", "lo"]).contains("an unused name"));
}

/// It removes the device that the others use, so `tests/rxe/suite` runs it last.
#[test]
#[ignore = "removes the device"]
fn removing_the_device_fails_the_programs_sockets() {
    let rig = Rig::new(&[]);
    let mut socat = accelerated("ud", "socat");
    let server = rig.server(
        Protocol::Tcp,
        socat.args(["-d", &format!("TCP4-LISTEN:{PORT}"), "PIPE"]),
    );
    let stream = connect(&rig);
    assert_echoes(&stream, b"still here");
    // rxe holds the removal up until every user has closed the device.
    Program::start_here(Command::new("rdma").args(["link", "delete", &device()])).succeed();
    let gateway = rig.gateway.finish();
    assert!(
        gateway.status.code() == Some(1) && gateway.stderr.contains("removed"),
        "{gateway:?}"
    );
    let server = server.finish();
    assert!(
        server.status.code().is_some() && server.stderr.contains(" read("),
        "{server:?}"
    );
}
