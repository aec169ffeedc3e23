//! Distributions of round-trip times, drawn side by side.

use std::fmt;
use std::time::Duration;

use sidewire_lab::echo::Latencies;

const ROWS: i32 = 10;
const BAR: usize = 22;
/// The last row takes the tail beyond this percentile, however long.
const TAIL: f64 = 99.0;

pub(super) struct Histogram<'a>(pub(super) &'a [(&'a str, Latencies)]);

impl Histogram<'_> {
    /// Where each row begins, in microseconds, on a logarithmic scale.
    fn edges(&self) -> Vec<f64> {
        let all = |percent| {
            self.0
                .iter()
                .map(move |(_, times)| times.percentile(percent))
        };
        let (low, high) = (
            all(0.0).fold(f64::MAX, f64::min),
            all(TAIL).fold(0.0, f64::max),
        );
        let step = (high / low).powf(f64::from(ROWS - 1).recip());
        (0..ROWS).map(|row| low * step.powi(row)).collect()
    }
}

impl fmt::Display for Histogram<'_> {
    fn fmt(&self, out: &mut fmt::Formatter<'_>) -> fmt::Result {
        let column = BAR + 10;
        let names: String = self
            .0
            .iter()
            .map(|(name, _)| format!("    {name:0$}", column - 4))
            .collect();
        writeln!(out, "   from µs{}", names.trim_end())?;
        let edges = self.edges();
        for (row, &from) in edges.iter().enumerate() {
            let cell = |(_, times): &(_, Latencies)| {
                let until = edges
                    .get(row + 1)
                    .map_or(1.0, |&edge| share_below(times, edge));
                let share = until - share_below(times, from);
                let bar = "█".repeat((share * BAR as f64).round() as usize);
                format!("{:column$}", format!("{:8.1}% {bar}", share * 100.0))
            };
            let cells: String = self.0.iter().map(cell).collect();
            writeln!(out, "{from:10.1}{}", cells.trim_end())?;
        }
        Ok(())
    }
}

fn share_below(times: &Latencies, microseconds: f64) -> f64 {
    let limit = Duration::from_nanos((microseconds * 1000.0) as u64);
    times.count_below(limit) as f64 / times.count() as f64
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_round_trip_falls_in_one_row() {
        let times = |times: &[u64]| times.iter().copied().map(Duration::from_micros).collect();
        let columns = [("slow", times(&[3, 3, 3, 512])), ("fast", times(&[1]))];
        let drawn = Histogram(&columns).to_string();
        let rows: Vec<Vec<_>> = drawn
            .lines()
            .map(|line| line.split_whitespace().collect())
            .collect();
        assert_eq!(rows[0], ["from", "µs", "slow", "fast"]);
        assert_eq!(rows[1], ["1.0", "0.0%", "100.0%", &"█".repeat(22)]);
        assert_eq!(rows[2], ["2.0", "75.0%", &"█".repeat(17), "0.0%"]);
        assert_eq!(rows[10], ["512.0", "25.0%", &"█".repeat(6), "0.0%"]);
    }
}
