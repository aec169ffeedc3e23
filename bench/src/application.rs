//! Debian's own servers and clients as contenders.

use std::process::Command;

use sidewire_tests::{Counters, Program, Protocol, accelerated, lingering};

use crate::frame::{Report, Rounds, Row, Unit};
use crate::{Bench, Result};

/// A driver, or `None` for the kernel.
pub(crate) type Carrier<'a> = Option<&'a str>;

/// The kernel's turns, and each driver's.
pub(crate) struct Comparison<'a, T> {
    bench: &'a Bench,
    rounds: Vec<Rounds<T>>,
}

impl<'a, T> Comparison<'a, T> {
    pub(crate) fn run(
        bench: &'a Bench,
        take_turn: impl FnMut(Carrier<'_>) -> Result<T>,
    ) -> Result<Self> {
        Self::checked_by(bench, check_way, take_turn)
    }

    /// `check_way` says from the kernel's counters whether a turn went as its carrier promises.
    pub(crate) fn checked_by(
        bench: &'a Bench,
        check_way: fn(Carrier<'_>, Counters) -> Result<()>,
        mut take_turn: impl FnMut(Carrier<'_>) -> Result<T>,
    ) -> Result<Self> {
        let drivers = bench.drivers.iter().map(|driver| Some(driver.as_str()));
        let carriers: Vec<_> = [None].into_iter().chain(drivers).collect();
        let rounds = bench.in_turn(&carriers, |&carrier| {
            let before = bench.lab.near.counters()?;
            let turn = take_turn(carrier)?;
            check_way(carrier, bench.lab.near.counters()? - before)?;
            Ok(turn)
        })?;
        Ok(Self { bench, rounds })
    }

    /// Adds each driver's ratio to the kernel, with the target that `aim` gives it.
    pub(crate) fn report(
        &self,
        report: &mut Report,
        (measure, unit): (&str, Unit),
        figure: impl Fn(&T) -> f64,
        aim: impl Fn(Row) -> Row,
    ) {
        for (driver, ours) in self.bench.drivers.iter().zip(&self.rounds[1..]) {
            let sides = [ours, &self.rounds[0]];
            report.add(aim(Row::ratio(measure, driver, sides, unit, &figure)));
        }
    }
}

/// A turn includes its programs' ends, after which packets may find only the kernel. iperf3 leaves
/// up to a window of them, and the kernel resets each.
pub(crate) fn check_way(carrier: Carrier<'_>, seen: Counters) -> Result<()> {
    let carried = seen.without_time_waits().without_resets().kernel_packets();
    let bypassed = carried * 10 < seen.frames();
    match bypassed == carrier.is_some() {
        true => Ok(()),
        false => Err(format!("{carrier:?} went the wrong way: {seen:?}").into()),
    }
}

/// Starts a server on the near host and its core, and waits until it listens.
pub(crate) fn serve(bench: &Bench, carrier: Carrier<'_>, line: &str, port: u16) -> Program {
    let mut command = command(line, |program| match carrier {
        Some(driver) => lingering(accelerated(driver, program)),
        None => Command::new(program),
    });
    let server = Program::start(&bench.lab.near, bench.cores.server.pin(&mut command));
    server.wait_for_port(Protocol::Tcp, port);
    server
}

/// Runs a client on the far host's kernel and the peer's core, and returns what it printed.
pub(crate) fn ask(bench: &Bench, line: &str) -> String {
    let mut command = command(line, |program| Command::new(program));
    Program::start(&bench.lab.far, bench.cores.peer.pin(&mut command)).succeed()
}

/// `new` is given the first word of `line`, and the others become arguments.
pub(crate) fn command(line: &str, new: impl FnOnce(&str) -> Command) -> Command {
    let mut words = line.split(' ');
    let mut command = new(words.next().unwrap_or_default());
    command.args(words);
    command
}
