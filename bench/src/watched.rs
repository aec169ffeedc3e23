//! The round trip while `sidewire dump` captures every frame.

use sidewire_lab::echo::{Latencies, Protocol};
use sidewire_tests::{Program, sidewire};

use crate::contender::Contender;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "watched",
    title: "Round trip while watched",
    run,
};

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    for driver in &bench.drivers {
        let results = bench.in_turn(&[true, false], |&dump| take_turn(bench, driver, dump))?;
        for percent in [50.0, 99.0] {
            let measure = format!("TCP p{percent}, during `dump` to without");
            let (sides, unit) = ([&results[0], &results[1]], Unit::MICROSECONDS);
            report.add(Row::ratio(measure, driver, sides, unit, |it| {
                it.percentile(percent)
            }));
        }
    }
    Ok(())
}

fn take_turn(bench: &Bench, driver: &str, dump: bool) -> Result<Latencies> {
    let contender = Contender::Sidewire(driver);
    let mut session = contender.start(bench, Protocol::Tcp)?;
    let pid = session.server().id().to_string();
    let _dump = dump.then(|| {
        let dump = Program::start_here(sidewire().args(["dump", &pid, "-w", "/dev/null"]));
        dump.wait_for_output("capturing");
        dump
    });
    Ok(contender.take_turn(bench, &mut session)?.latencies)
}
