//! What it costs to find the system calls that skip the C library, and to make a redirected one.

use std::hint::black_box;
use std::net::{IpAddr, UdpSocket};
use std::time::Instant;

use sidewire_tests::{Program, accelerated, target_folder};

use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "inline-calls",
    title: "Inline system calls",
    run,
};

const CALLS: u32 = 200_000;

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let (near, driver) = (&bench.lab.near, bench.drivers[0].as_str());
    // Node opens no socket to print its version, so it is scanned only if that is asked for.
    let times = bench.in_turn(&["start", "auto"], |rewrite| {
        let mut command = accelerated(driver, target_folder().join("runtimes/node"));
        command.arg("--version").env("SIDEWIRE_REWRITE", rewrite);
        let start = Instant::now();
        match near.run(|| command.output())? {
            output if output.status.success() => Ok(start.elapsed().as_secs_f64() * 1e3),
            output => Err(format!("Node failed: {output:?}").into()),
        }
    })?;
    let added = times[0].median(|&it| it) - times[1].median(|&it| it);
    report
        .add(Row::new("Scanning Node and its libraries", "none", added, Unit("ms")).at_most(10.0));

    let times = bench.in_turn(&[Some(driver), None], |&driver| {
        let mut command = server::command(driver);
        command.args(["inline-calls", &near.ipv4().to_string()]);
        Ok(Program::start(near, &mut command)
            .succeed()
            .trim()
            .parse::<f64>()?)
    })?;
    let measure = "An inline `fcntl` on a descriptor that is not ours";
    report.add(Row::ratio(
        measure,
        "none",
        [&times[0], &times[1]],
        Unit("ns"),
        |&it| it,
    ));
    Ok(())
}

/// Prints the nanoseconds that each takes.
pub(crate) fn make_calls(address: IpAddr) -> Result<()> {
    let (_ours, foreign) = (UdpSocket::bind((address, 0))?, std::io::stdout());
    let start = Instant::now();
    for _ in 0..CALLS {
        black_box(rustix::io::fcntl_getfd(&foreign))?;
    }
    println!("{}", start.elapsed().as_nanos() as f64 / f64::from(CALLS));
    Ok(())
}
