//! What all benchmarks share: a lab, contenders in turn, and rows that become a table, JSON and plots.

mod plot;
mod report;
mod rounds;
mod row;

use std::path::PathBuf;
use std::time::Duration;

use sidewire_lab::Lab;
use sidewire_lab::echo::Cores;

use crate::Result;
pub(crate) use report::{Report, Results};
pub(crate) use rounds::{Rounds, in_turn};
pub(crate) use row::{Row, Unit};

pub(crate) struct Benchmark {
    /// On the command line, in the JSON, and in the names of its plots.
    pub(crate) name: &'static str,
    pub(crate) title: &'static str,
    /// Fails only if it cannot measure. A missed target is a row like any other.
    pub(crate) run: fn(&Bench, &mut Report) -> Result<()>,
}

/// What a benchmark works with.
pub(crate) struct Bench {
    /// Its own, to change as it likes.
    pub(crate) lab: Lab,
    pub(crate) cores: Cores,
    pub(crate) drivers: Vec<String>,
    pub(crate) rounds: u32,
    pub(crate) turn: Duration,
    /// The run only shows that the benchmark works, on a machine that may be busy.
    pub(crate) smoke: bool,
    /// The user's libvma, to compare with.
    pub(crate) vma: Option<PathBuf>,
}

impl Bench {
    /// A size or a count: `full`, or `smoke` in a smoke run.
    pub(crate) fn size<T>(&self, full: T, smoke: T) -> T {
        if self.smoke { smoke } else { full }
    }

    /// Gives each contender a turn in every round. The results are in the contenders' order.
    pub(crate) fn in_turn<C, T>(
        &self,
        contenders: &[C],
        take_turn: impl FnMut(&C) -> Result<T>,
    ) -> Result<Vec<Rounds<T>>> {
        in_turn(self.rounds, contenders, take_turn)
    }
}
