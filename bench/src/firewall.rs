//! What a stateful firewall costs: nothing for a packet, and the kernel's handshake for a flow.

use sidewire_lab::echo::{Latencies, Protocol};
use sidewire_tests::{Counters, Firewall};

use crate::application::{Carrier, Comparison};
use crate::contender::Contender;
use crate::frame::{Report, Row, Unit};
use crate::set_up::{self, Dialogue};
use crate::{Bench, Benchmark, PROTOCOLS, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "firewall",
    title: "Behind a firewall",
    run: |bench, report| {
        round_trips(bench, report)?;
        connections(bench, report)
    },
};

fn round_trips(bench: &Bench, report: &mut Report) -> Result<()> {
    for protocol in PROTOCOLS {
        for driver in &bench.drivers {
            let turn = |&has_rules: &bool| take_turn(bench, driver, protocol, has_rules);
            let results = bench.in_turn(&[true, false], turn)?;
            let measure = format!("{protocol} p50, behind the firewall to no rules");
            let (sides, unit) = ([&results[0], &results[1]], Unit::MICROSECONDS);
            let row = Row::ratio(measure, driver, sides, unit, |it| it.percentile(50.0));
            report.add(row.at_most(1.03));
        }
    }
    Ok(())
}

/// The flow starts in the session's warm-up, so the kernel may carry nothing of the turn.
fn take_turn(
    bench: &Bench,
    driver: &str,
    protocol: Protocol,
    has_rules: bool,
) -> Result<Latencies> {
    let firewall = has_rules.then(|| Firewall::load(&bench.lab.near));
    let contender = Contender::Sidewire(driver);
    let turn = contender.take_turn(bench, &mut contender.start(bench, protocol)?)?;
    if let Some(firewall) = firewall {
        firewall.remove();
    }
    Ok(turn.latencies)
}

fn connections(bench: &Bench, report: &mut Report) -> Result<()> {
    Firewall::load(&bench.lab.near);
    let dialogue = Dialogue::new(bench, true);
    let turns = Comparison::checked_by(bench, check_way, |it| {
        set_up::first_byte(bench, it, dialogue)
    })?;
    let measure = (
        "connect to first byte, p50, to the kernel behind it",
        Unit::MICROSECONDS,
    );
    turns.report(report, measure, |&time| time, |row| row);

    // A server that waited for replies would be held to the round trip's rate.
    let dialogue = Dialogue::new(bench, false);
    let turns = Comparison::checked_by(bench, check_way, |it| {
        set_up::accepts_a_second(bench, it, dialogue)
    })?;
    let measure = (
        "accepted connections a second, to the kernel behind it",
        Unit("/s"),
    );
    turns.report(report, measure, |&rate| rate, |row| row);
    Ok(())
}

/// The kernel shakes hands in every turn, so the proof is in who sent each connection's byte and
/// FIN.
fn check_way(carrier: Carrier<'_>, seen: Counters) -> Result<()> {
    let bypassed = seen.without_time_waits().tcp_data_out * 100 < seen.frames();
    match bypassed == carrier.is_some() {
        true => Ok(()),
        false => Err(format!("{carrier:?} went the wrong way: {seen:?}").into()),
    }
}
