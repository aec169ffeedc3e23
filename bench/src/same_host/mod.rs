//! TCP between two programs on one host, beside the kernel's loopback.

mod applications;
mod contender;
mod exchanges;
mod idle;
mod postgres;
mod subject;
mod usage;

use crate::frame::Report;
use crate::{Bench, Benchmark, Result};
pub(crate) use subject::Subject;

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "same-host",
    title: "Two programs on one host",
    run,
};

type Part = fn(&Bench, &mut Report) -> Result<()>;

const PARTS: [(&str, Part); 8] = [
    ("round trip on two cores", exchanges::on_two_cores),
    ("round trip on one core", exchanges::on_one_core),
    ("iperf3", applications::iperf3),
    ("redis-benchmark", applications::redis),
    ("pgbench", applications::pgbench),
    ("idle connections", idle::measure),
    ("plain peer", exchanges::with_a_plain_peer),
    // Last, since it leaves many sockets in TIME-WAIT.
    ("short connections", exchanges::on_short_connections),
];

/// A part that fails does not keep the others from their rows.
fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let failure = |(name, part): (&str, Part)| {
        let error = part(bench, report).err()?;
        Some(format!("\n  {name}: {error}"))
    };
    let failures: String = PARTS.into_iter().filter_map(failure).collect();
    match failures.is_empty() {
        true => Ok(()),
        false => Err(format!("some rows are missing{failures}").into()),
    }
}
