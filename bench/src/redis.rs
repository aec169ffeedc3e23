//! redis-server under redis-benchmark.

use crate::application::{Carrier, Comparison, ask, serve};
use crate::frame::{Report, Unit};
use crate::{Bench, Benchmark, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "redis",
    title: "redis GET",
    run,
};

const PORT: u16 = 6379;
/// How many clients, how many requests they make in a turn, and the target.
const LOADS: [(u32, u32, f64); 2] = [(1, 8000, 1.5), (50, 25_000, 1.1)];

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let turns = Comparison::run(bench, |carrier| rates(bench, carrier))?;
    for (index, (clients, _, target)) in LOADS.into_iter().enumerate() {
        let measure = format!("requests a second, {clients} at once");
        let (figure, unit) = (|rates: &Vec<f64>| rates[index], Unit("requests/s"));
        turns.report(report, (&measure, unit), figure, |it| it.at_least(target));
    }
    Ok(())
}

fn rates(bench: &Bench, carrier: Carrier<'_>) -> Result<Vec<f64>> {
    let server = serve(
        bench,
        carrier,
        "redis-server --protected-mode no --save",
        PORT,
    );
    rate(bench, "set", 1, 200)?;
    let rates =
        LOADS.map(|(clients, count, _)| rate(bench, "get", clients, bench.size(count, 500)));
    server.process.signal(libc::SIGTERM)?;
    server.succeed();
    rates.into_iter().collect()
}

fn rate(bench: &Bench, test: &str, clients: u32, requests: u32) -> Result<f64> {
    let near = bench.lab.near.ipv4();
    let line = format!("redis-benchmark --csv -h {near} -t {test} -c {clients} -n {requests}");
    rate_in(&ask(bench, &line))
}

/// The requests a second in what `redis-benchmark --csv` printed.
pub(crate) fn rate_in(table: &str) -> Result<f64> {
    let cell = table.lines().last().and_then(|row| row.split('"').nth(3));
    Ok(cell.ok_or("redis-benchmark gave no rate")?.parse()?)
}
