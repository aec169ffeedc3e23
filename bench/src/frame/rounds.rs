//! Comparisons that survive a machine's drift: contenders take short turns, and each is compared
//! with the baseline's turn in the same round.

use std::ops::Deref;

use crate::Result;

/// What one contender's turns showed, round by round.
pub(crate) struct Rounds<T>(Vec<T>);

pub(crate) fn in_turn<C, T>(
    rounds: u32,
    contenders: &[C],
    mut take_turn: impl FnMut(&C) -> Result<T>,
) -> Result<Vec<Rounds<T>>> {
    let mut results: Vec<_> = contenders.iter().map(|_| Rounds(Vec::new())).collect();
    for round in 0..rounds as usize {
        // Each round starts with the next contender, so that none is always first.
        for place in 0..contenders.len() {
            let index = (round + place) % contenders.len();
            results[index].0.push(take_turn(&contenders[index])?);
        }
    }
    Ok(results)
}

impl<T> Rounds<T> {
    pub(crate) fn median(&self, figure: impl Fn(&T) -> f64) -> f64 {
        median(self.iter().map(figure))
    }

    /// The median, over the rounds, of this contender's figure divided by the baseline's.
    pub(crate) fn ratio(&self, baseline: &Self, figure: impl Fn(&T) -> f64) -> f64 {
        let pairs = self.iter().zip(baseline.iter());
        median(pairs.map(|(ours, theirs)| figure(ours) / figure(theirs)))
    }
}

impl<T> Deref for Rounds<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.0
    }
}

fn median(figures: impl Iterator<Item = f64>) -> f64 {
    let mut figures: Vec<_> = figures.collect();
    figures.sort_by(f64::total_cmp);
    figures.get(figures.len() / 2).copied().unwrap_or(f64::NAN)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_round_starts_with_the_next_contender() {
        let mut place = 0;
        let results = in_turn(2, &['a', 'b', 'c'], |_| {
            place += 1;
            Ok(place)
        });
        let places: Vec<_> = results.unwrap().iter().map(|it| it.to_vec()).collect();
        assert_eq!(places, [[1, 6], [2, 4], [3, 5]]);
    }

    #[test]
    fn a_ratio_compares_turns_of_the_same_round() {
        let (ours, theirs) = (vec![10.0, 20.0, 900.0], vec![20.0, 40.0, 30.0]);
        assert_eq!(Rounds(ours).ratio(&Rounds(theirs), |&time| time), 0.5);
    }
}
