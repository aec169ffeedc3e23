//! One TCP stream of iperf3, in each direction.

use serde_json::Value;

use crate::application::{Carrier, Comparison, ask, serve};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "throughput",
    title: "One stream of iperf3",
    run,
};

const PORT: u16 = 5201;

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    for (offloads, state) in [(false, "off"), (true, "on")] {
        bench.lab.set_offloads(offloads)?;
        for (direction, flag) in [("sending", " --reverse"), ("receiving", "")] {
            let turns = Comparison::run(bench, |carrier| gigabits(bench, carrier, flag))?;
            let measure = format!("{direction}, offloads {state}");
            let aim = |row: Row| if offloads { row } else { row.at_least(1.0) };
            turns.report(report, (&measure, Unit("Gbit/s")), |&rate| rate, aim);
        }
    }
    Ok(())
}

fn gigabits(bench: &Bench, carrier: Carrier<'_>, flag: &str) -> Result<f64> {
    let server = serve(bench, carrier, "iperf3 --server --one-off", PORT);
    let (near, bytes) = (bench.lab.near.ipv4(), bench.size("128M", "16M"));
    let client = format!("iperf3 --json --client {near} --bytes {bytes}{flag}");
    let summary = ask(bench, &client);
    server.succeed();
    gigabits_in(&summary)
}

/// The receiver's rate in what `iperf3 --json` printed.
pub(crate) fn gigabits_in(summary: &str) -> Result<f64> {
    let summary: Value = serde_json::from_str(summary)?;
    let bits = summary["end"]["sum_received"]["bits_per_second"].as_f64();
    Ok(bits.ok_or("iperf3 gave no rate")? / 1e9)
}
