//! Costs in instructions, which do not depend on the machine's load. They are also the guard: a
//! release build whose count has grown by a tenth fails.

mod callgrind;
mod echo;
mod foreign;
mod stack_echo;

use sidewire_lab::echo::Protocol;
use sidewire_tests::product;

use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, PROTOCOLS, Result};
pub(crate) use foreign::make_calls;
pub(crate) use stack_echo::echo_in_memory;

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "instructions",
    title: "Our own cost, in instructions",
    run,
};

const INSTRUCTIONS: Unit = Unit("instructions");
const MOST_GROWTH: f64 = 1.1;

/// What an echo cost the release build on x86-64. Change a count in the commit that changes the cost.
fn recorded(driver: &str, protocol: Protocol) -> f64 {
    match (driver, protocol) {
        ("xdp", Protocol::Tcp) => 2068.0,
        ("xdp", Protocol::Udp) => 810.0,
        (_, Protocol::Tcp) => 1918.0,
        (_, Protocol::Udp) => 644.0,
    }
}

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut faults = Vec::new();
    for driver in &bench.drivers {
        for protocol in PROTOCOLS {
            faults.extend(add_echo(bench, driver, protocol, report)?);
        }
    }
    if let Some(driver) = bench.drivers.iter().find(|it| echo::bounds(it).is_some()) {
        faults.extend(add_foreign_calls(bench, driver, report)?);
    }
    add_many_connections(bench, report)?;
    let is_release = product().library.ends_with("release/libsidewire.so");
    match cfg!(target_arch = "x86_64") && is_release && !faults.is_empty() {
        true => Err(faults.join("\n").into()),
        false => Ok(()),
    }
}

/// Says what is wrong, if the cost has grown.
fn add_echo(
    bench: &Bench,
    driver: &str,
    protocol: Protocol,
    report: &mut Report,
) -> Result<Option<String>> {
    // valgrind cannot follow a real NIC's library.
    let Some(bounds) = echo::bounds(driver) else {
        return Ok(None);
    };
    let (echo, calls) = echo::count(bench, driver, bounds, protocol)?;
    let (count, calls) = (echo.instructions() as f64, calls as f64);
    let target = match protocol {
        Protocol::Tcp => 3500.0,
        Protocol::Udp => 800.0,
    };
    let row = |figure, unit| Row::new(format!("{protocol} echo"), driver, figure, unit);
    report.add(row(count, INSTRUCTIONS).at_most(target));
    report.add(row(calls, Unit("system calls")).at_most(0.0));
    let name = format!("{protocol}-{driver}").to_lowercase();
    report.attach(&format!("{name}.txt"), echo.profile());
    let before = recorded(driver, protocol);
    Ok((count > before * MOST_GROWTH || calls > 0.0).then(|| {
        format!(
            "a {protocol} echo on {driver} takes {count} instructions and {calls} system calls, \
             where {} records {before} and none:\n{}",
            file!(),
            echo.profile()
        )
    }))
}

/// Names the calls that miss the target by more than the guard allows.
fn add_foreign_calls(bench: &Bench, driver: &str, report: &mut Report) -> Result<Vec<String>> {
    const TARGET: f64 = 30.0;
    let mut faults = Vec::new();
    for ((name, _), added) in foreign::CALLS.iter().zip(foreign::count(bench, driver)?) {
        let measure = format!("added to `{name}` on a descriptor that is not ours");
        faults.extend(
            (added > TARGET * MOST_GROWTH).then(|| format!("{added} instructions are {measure}")),
        );
        report.add(Row::new(measure, "none", added, INSTRUCTIONS).at_most(TARGET));
    }
    Ok(faults)
}

fn add_many_connections(bench: &Bench, report: &mut Report) -> Result<()> {
    let many = bench.size(100_000, 100);
    let (alone, among) = (stack_echo::count(1)?, stack_echo::count(many)?);
    let measure = "TCP echo in the stack alone, with all that follows the answer";
    report.add(Row::new(measure, "none", alone.round(), INSTRUCTIONS));
    let measure = format!("the same among {many} connections");
    report.add(Row::new(measure, "none", among / alone, Unit::RATIO).at_most(1.1));
    Ok(())
}
