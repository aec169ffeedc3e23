//! What the demo prints of its measurements.

use std::fmt;

use sidewire_lab::echo::{Latencies, Turn, median_ratio};

use super::histogram::Histogram;

/// One contender's turns.
#[derive(Default)]
pub(super) struct Record {
    rounds: Vec<Latencies>,
    frames: u64,
    kernel_packets: u64,
}

impl Record {
    pub(super) fn add(&mut self, turn: Turn) {
        self.frames += turn.counters.frames();
        self.kernel_packets += turn.counters.kernel_packets();
        self.rounds.push(turn.latencies);
    }
}

/// A table with a row for each contender. The format's precision is that of the times.
pub(super) struct Percentiles<'a>(pub(super) &'a [(&'a str, Latencies)]);

impl fmt::Display for Percentiles<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let digits = out.precision().unwrap_or(0);
        writeln!(
            out,
            "Round trip, µs       p50       p99     p99.9   round trips"
        )?;
        for (name, latencies) in self.0 {
            let [p50, p99, p999] = [50.0, 99.0, 99.9].map(|p| latencies.percentile(p));
            let count = latencies.count();
            writeln!(
                out,
                "  {name:13}{p50:9.digits$}{p99:10.digits$}{p999:10.digits$}{count:14}"
            )?;
        }
        Ok(())
    }
}

pub(super) struct Report<'a> {
    driver: &'a str,
    pub(super) kernel: Record,
    pub(super) sidewire: Record,
}

impl<'a> Report<'a> {
    pub(super) fn new(driver: &'a str) -> Self {
        Self {
            driver,
            kernel: Record::default(),
            sidewire: Record::default(),
        }
    }

    pub(super) fn bypassed(&self) -> bool {
        self.sidewire.kernel_packets == 0
    }

    fn records(&self) -> [(&'static str, &Record); 2] {
        [("kernel", &self.kernel), ("sidewire", &self.sidewire)]
    }

    fn write_latencies(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let pool = |(name, record): (_, &Record)| (name, Latencies::pooled(&record.rounds));
        let pooled = self.records().map(pool);
        write!(out, "{:.1}", Percentiles(&pooled))?;
        let ratio = median_ratio(&self.sidewire.rounds, &self.kernel.rounds);
        writeln!(
            out,
            "\nIn the median round, sidewire's p50 was {ratio:.2}× the kernel's.\n"
        )?;
        writeln!(out, "{}", Histogram(&pooled))
    }

    fn write_counters(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        writeln!(
            out,
            "Counted by the echo host's kernel   frames on the link   TCP segments it handled"
        )?;
        for (name, record) in self.records() {
            let (frames, packets) = (record.frames, record.kernel_packets);
            writeln!(out, "  {name:32}{frames:20}{packets:26}")?;
        }
        Ok(())
    }
}

impl fmt::Display for Report<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.write_latencies(out)?;
        self.write_counters(out)?;
        writeln!(
            out,
            "\nNo NIC took part: on a veth, {} skips the kernel's sockets and TCP/IP but\n\
             not its device layer. Both times include the peer's trip through its kernel.",
            self.driver
        )
    }
}
