//! Percentiles, and comparisons that survive a machine's drift.

use std::time::Duration;

/// Round-trip times, in rising order.
#[derive(Clone, Debug, Default)]
pub struct Latencies(Vec<Duration>);

impl Latencies {
    pub fn pooled<'a>(parts: impl IntoIterator<Item = &'a Self>) -> Self {
        parts
            .into_iter()
            .flat_map(|part| &part.0)
            .copied()
            .collect()
    }

    pub fn count(&self) -> usize {
        self.0.len()
    }

    pub fn count_below(&self, limit: Duration) -> usize {
        self.0.partition_point(|&time| time < limit)
    }

    /// The least time, in microseconds, that `percent` of the round trips did not exceed.
    pub fn percentile(&self, percent: f64) -> f64 {
        let rank = (self.0.len() as f64 * percent / 100.0).ceil() as usize;
        let time = self.0.get(rank.saturating_sub(1));
        time.map_or(f64::NAN, |time| time.as_nanos() as f64 / 1000.0)
    }
}

impl FromIterator<Duration> for Latencies {
    fn from_iter<I: IntoIterator<Item = Duration>>(times: I) -> Self {
        let mut times: Vec<_> = times.into_iter().collect();
        times.sort_unstable();
        Self(times)
    }
}

/// The median, over the rounds, of a contender's p50 divided by the baseline's in that round.
pub fn median_ratio(contender: &[Latencies], baseline: &[Latencies]) -> f64 {
    let ratio = |(a, b): (&Latencies, &Latencies)| a.percentile(50.0) / b.percentile(50.0);
    let mut ratios: Vec<_> = contender.iter().zip(baseline).map(ratio).collect();
    ratios.sort_by(f64::total_cmp);
    ratios.get(ratios.len() / 2).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn microseconds(times: impl IntoIterator<Item = u64>) -> Latencies {
        times.into_iter().map(Duration::from_micros).collect()
    }

    #[test]
    fn a_percentile_is_the_nearest_rank() {
        let latencies = microseconds((1..=1000).rev());
        let percentiles = [0.0, 50.0, 99.0, 99.9, 100.0].map(|p| latencies.percentile(p));
        assert_eq!(percentiles, [1.0, 500.0, 990.0, 999.0, 1000.0]);
    }

    #[test]
    fn drift_and_one_bad_round_leave_the_ratio_alone() {
        let rounds = |times: [u64; 3]| times.map(|time| microseconds([time]));
        let ratio = median_ratio(&rounds([10, 20, 900]), &rounds([20, 40, 30]));
        assert_eq!(ratio, 0.5);
    }
}
