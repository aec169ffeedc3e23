//! The round trip of a small message, beside the kernel's and the floor's.

use sidewire_lab::echo::{Latencies, MESSAGE_LENGTH, Protocol};

use crate::contender::Contender;
use crate::frame::{Report, Rounds, Row, Unit};
use crate::{Bench, Benchmark, PROTOCOLS, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "round-trip",
    title: "Round trip of 64 bytes",
    run: |bench, report| {
        let mut protocols = PROTOCOLS.into_iter();
        protocols.try_for_each(|protocol| measure(bench, protocol, report))
    },
};

/// A percentile, the baseline, and the largest ratio to it that meets the target.
fn targets(protocol: Protocol) -> [(f64, Contender<'static>, f64); 5] {
    let (spinning, floor) = match protocol {
        Protocol::Tcp => (0.85, 1.2),
        Protocol::Udp => (0.8, 1.1),
    };
    [
        (50.0, Contender::BlockingKernel, 0.55),
        (50.0, Contender::SpinningKernel, spinning),
        (50.0, Contender::Floor, floor),
        (99.0, Contender::SpinningKernel, 1.0),
        (99.9, Contender::SpinningKernel, 1.0),
    ]
}

fn measure(bench: &Bench, protocol: Protocol, report: &mut Report) -> Result<()> {
    use Contender::*;
    let mut contenders = vec![BlockingKernel, SpinningKernel, Floor, Control];
    contenders.extend(
        bench
            .drivers
            .iter()
            .flat_map(|it| [Sidewire(it), Epoll(it)]),
    );
    // Each turn has a fresh server, so that none spins or holds the interface during another's.
    let results = bench.in_turn(&contenders, |contender| {
        let mut session = contender.start(bench, protocol)?;
        Ok(contender.take_turn(bench, &mut session)?.latencies)
    })?;
    let of = |contender| -> &Rounds<Latencies> {
        let place = contenders.iter().position(|&it| it == contender);
        &results[place.expect("it took part")]
    };
    let row = |driver, ours, percent: f64, baseline| {
        let measure = match ours {
            Epoll(_) => format!("{protocol} p{percent}, `epoll_wait` to `recv`"),
            Control => format!("{protocol} p{percent} to itself (the noise)"),
            _ => format!("{protocol} p{percent} to {baseline}"),
        };
        let (sides, unit) = ([of(ours), of(baseline)], Unit::MICROSECONDS);
        Row::ratio(measure, driver, sides, unit, |it| it.percentile(percent))
    };
    for driver in &bench.drivers {
        for (percent, baseline, limit) in targets(protocol) {
            report.add(row(driver, Sidewire(driver), percent, baseline).at_most(limit));
        }
        for percent in [50.0, 99.0, 99.9] {
            report.add(row(driver, Epoll(driver), percent, Sidewire(driver)).at_most(1.05));
        }
    }
    report.add(row("kernel", Control, 50.0, BlockingKernel));

    let shown = contenders.iter().filter(|&&contender| contender != Control);
    let series = shown.map(|&it| (it.to_string(), Latencies::pooled(of(it).iter())));
    let title = format!("{protocol} round trip of {MESSAGE_LENGTH} bytes");
    let name = protocol.to_string().to_lowercase();
    report.plot_percentiles(&name, &title, &series.collect::<Vec<_>>());
    Ok(())
}
