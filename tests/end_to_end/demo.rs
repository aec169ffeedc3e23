//! `sidewire demo`, for root and for everyone else.

use std::fs;
use std::process::Command;

use sidewire_tests::{Lab, Program, counters, sidewire};

use crate::scratch::{Scratch, as_nobody};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn()> = cases![
    runs_for_root_on_xdp,
    runs_for_an_ordinary_user,
    shows_shared_memory_alone_where_user_namespaces_are_forbidden,
];

fn runs_for_root_on_xdp() {
    assert_demonstrates(sidewire().args(["demo", "--driver", "xdp"]));
}

fn runs_for_an_ordinary_user() {
    let scratch = Scratch::new();
    assert_demonstrates(as_nobody(&mut scratch.install()).arg("demo"));
}

/// Runs it on a host of its own, with no other program in reach.
fn assert_demonstrates(command: &mut Command) {
    let machine = Lab::new().unwrap();
    let interfaces = || {
        machine
            .near
            .run(|| fs::read_dir("/sys/class/net").unwrap().count())
    };
    let before = interfaces();
    let output = Program::start(&machine.near, command.env("PATH", "/nonexistent")).succeed();
    assert_eq!(interfaces(), before);

    let [kernel, sidewire] = ["kernel", "sidewire"].map(|name| figures(&output, name));
    for (figures, accelerated) in [(kernel, false), (sidewire, true)] {
        let [p50, p99, p999, round_trips, frames, segments] = figures[..] else {
            panic!("unexpected tables:\n{output}");
        };
        assert!(0.0 < p50 && p50 <= p99 && p99 <= p999, "{output}");
        assert!(frames >= 2.0 * round_trips, "{output}");
        assert_eq!(segments == 0.0, accelerated, "{output}");
    }
    assert!(output.contains('█'), "no histogram:\n{output}");
    assert_shows_shared_memory(&output);
}

/// Gives the data segments that it reports for loopback.
fn assert_shows_shared_memory(output: &str) -> u64 {
    let [looped, _] = ["loopback", "shared memory"].map(|name| {
        let [p50, p99, p999, round_trips] = figures(output, name)[..] else {
            panic!("no row for {name}:\n{output}");
        };
        assert!(0.0 < p50 && p50 <= p99 && p99 <= p999, "{output}");
        round_trips as u64
    });
    let proof = format!("{} data segments for loopback, and 0 for", 2 * looped);
    assert!(output.contains(&proof), "{output}");
    2 * looped
}

/// The numbers in every table row that starts with `name`.
fn figures(output: &str, name: &str) -> Vec<f64> {
    let rows = output
        .lines()
        .filter_map(|line| line.strip_prefix("  ")?.strip_prefix(name));
    let words = rows.flat_map(str::split_whitespace);
    words.map(|word| word.parse().unwrap()).collect()
}

/// The limit is lowered inside a user namespace made for this test, and binds nothing outside it.
fn shows_shared_memory_alone_where_user_namespaces_are_forbidden() {
    let script = r#"echo 0 >/proc/sys/user/max_user_namespaces && exec setpriv --bounding-set -all "$0" demo"#;
    let (machine, scratch) = (Lab::new().unwrap(), Scratch::new());
    let mut command = Command::new("unshare");
    command.args(["--map-root-user", "sh", "-c", script]);
    command.arg(scratch.install().get_program());
    let finished = Program::start(&machine.near, &mut command).finish();
    assert!(
        finished.status.success() && finished.stderr.is_empty(),
        "{finished:?}"
    );
    let (first, output) = finished.stdout.split_once('\n').unwrap();
    assert!(
        first.contains("user namespace") && first.contains("sudo"),
        "{first}"
    );
    assert!(figures(output, "sidewire").is_empty(), "{output}");
    // It ran on the loopback of the host that it was started on.
    let segments = assert_shows_shared_memory(output);
    assert!(counters(&machine.near).tcp_data_out >= segments);
}
