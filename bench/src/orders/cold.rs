//! Our own cost for an order that follows a quiet spell, beside that of one in a stream of them.

use std::io;
use std::time::{Duration, Instant};

use sidewire_lab::echo::{Latencies, Protocol};

use super::{Ask, Exchange};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, PROTOCOLS, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "cold-order",
    title: "The first order after a quiet spell",
    run,
};

const QUIET: Duration = Duration::from_millis(100);
const TARGET: f64 = 1.5;

/// Medians, in microseconds.
struct Turn {
    busy: f64,
    quiet: f64,
}

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    for protocol in PROTOCOLS {
        for driver in &bench.drivers {
            let settings = ["on", "off"];
            let turns =
                bench.in_turn(&settings, |warm| take_turn(bench, driver, protocol, warm))?;
            for (warm, turns) in settings.into_iter().zip(&turns) {
                let mut add = |measure, figure: fn(&Turn) -> f64, unit, target: Option<f64>| {
                    let measure = format!("{protocol}, warming {warm}, {measure}");
                    let row = Row::new(measure, driver, turns.median(figure), unit);
                    report.add(target.into_iter().fold(row, Row::at_most));
                };
                add("back to back", |it| it.busy, Unit::MICROSECONDS, None);
                add("every 100 ms", |it| it.quiet, Unit::MICROSECONDS, None);
                let target = (warm == "on").then_some(TARGET);
                add(
                    "one to the other",
                    |it| it.quiet / it.busy,
                    Unit::RATIO,
                    target,
                );
            }
        }
    }
    Ok(())
}

fn take_turn(bench: &Bench, driver: &str, protocol: Protocol, warm: &str) -> Result<Turn> {
    Exchange::visit(
        bench,
        (Some(driver), protocol),
        |trader| _ = trader.arg("--timed").env("SIDEWIRE_WARM", warm),
        |exchange| {
            Ok(Turn {
                quiet: median_cost(exchange, bench.size(3, 1), bench.size(QUIET, QUIET / 20))?,
                busy: median_cost(exchange, bench.size(500, 20), Duration::ZERO)?,
            })
        },
    )
}

/// An order tells the cost of the one before it.
fn median_cost(exchange: &Exchange<'_>, count: usize, gap: Duration) -> io::Result<f64> {
    let ask_after = |gap| {
        let start = Instant::now();
        while start.elapsed() < gap {}
        exchange.ask(Ask::Cost).map(Duration::from_nanos)
    };
    ask_after(gap)?;
    let gaps = (1..=count).map(|number| if number < count { gap } else { Duration::ZERO });
    Ok(gaps
        .map(ask_after)
        .collect::<io::Result<Latencies>>()?
        .percentile(50.0))
}
