//! The memory that a connection keeps once it has been busy and has rested, beyond the kernel's.

use std::thread::sleep;
use std::time::Duration;

use super::contender::{Contender, LONGEST_SEGMENT, RING, Segments, with_data_segments};
use super::subject::Running;
use super::usage::Usage;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Result};

/// These bear what a process pays only once, such as its service thread.
const FIRST_CONNECTIONS: u64 = 4;
/// Enough round trips in a row for a connection to count as busy.
const BUSY: u64 = 100;
const BURST: u64 = 1 << 20;
const REST: Duration = Duration::from_secs(2);

/// Memory does not drift as times do, so each contender has one turn.
pub(super) fn measure(bench: &Bench, report: &mut Report) -> Result<()> {
    let kernel = of_each_connection(bench, Contender::Kernel)?;
    let extra = of_each_connection(bench, Contender::Sidewire)?.beyond(&kernel);
    let measure = match extra.has_kernel_objects() {
        true => "an idle connection, both ends, beyond the kernel's",
        false => "an idle connection, both ends, without kernel objects",
    };
    report.add(Row::new(measure, RING, extra.kibibytes(), Unit("KiB")).at_most(32.0));
    report.attach("idle-connection.txt", extra.to_string());
    Ok(())
}

fn of_each_connection(bench: &Bench, contender: Contender) -> Result<Usage> {
    let count = bench.size(256, 8);
    let mut holders = Holders::start(bench, contender)?;
    let with_few = holders.usage_with(FIRST_CONNECTIONS)?;
    let with_all = holders.usage_with(count)?;
    Ok(with_all.beyond(&with_few).shared_among(count))
}

/// A server and a client that keep their connections.
struct Holders<'a> {
    bench: &'a Bench,
    contender: Contender,
    ends: [Running; 2],
}

impl<'a> Holders<'a> {
    /// They share a core, so that a burst fills its ring before the reader runs.
    fn start(bench: &'a Bench, contender: Contender) -> Result<Self> {
        let start = |role: &str| Running::start(bench, contender, bench.cores.server, role);
        let mut server = start("same-host hold");
        let client = start(&format!("same-host hold {}", server.read_line()?));
        Ok(Self {
            bench,
            contender,
            ends: [server, client],
        })
    }

    /// Adds `new` connections, each of which carries a burst each way and then rests.
    fn usage_with(&mut self, new: u64) -> Result<Usage> {
        let (bench, contender) = (self.bench, self.contender);
        self.order([new, 0, 0])?;
        contender.warm_up(bench, || self.order([0, BUSY, 1]).map(|()| 2 * new * BUSY))?;
        self.checked_round_trip(new, BURST)?;
        sleep(bench.size(REST, Duration::ZERO));
        let usage = Usage::of(self.ends.each_ref().map(|end| &end.program))?;
        // A connection that has gone back to the kernel would seem to cost nothing.
        self.checked_round_trip(new, 1)?;
        Ok(usage)
    }

    fn checked_round_trip(&mut self, connections: u64, length: u64) -> Result<()> {
        let bench = self.bench;
        let ((), carried) = with_data_segments(bench, || self.order([0, 1, length]))?;
        let sent = 2 * connections * length.div_ceil(LONGEST_SEGMENT);
        // On a busy machine, a reader may be so late that its full ring is given up.
        let share = bench.size(0.0, 0.5);
        self.contender.check(Segments { sent, carried }, share)
    }

    /// Has both ends carry out a line of `Subject::Hold`.
    fn order(&mut self, [new, count, length]: [u64; 3]) -> Result<()> {
        let line = format!("{new} {count} {length}");
        self.ends.iter().for_each(|end| end.program.tell(&line));
        (self.ends.iter_mut()).try_for_each(|end| end.read_line().map(drop))
    }
}
