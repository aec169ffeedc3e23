//! The two contenders on loopback, and the proof of which one carried a turn's traffic.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::process::Command;
use std::time::{Duration, Instant};

use sidewire_lab::echo::Core;
use sidewire_tests::{Program, sidewire};

use crate::frame::{Rounds, Row, Unit, in_turn};
use crate::{Bench, Result};

pub(super) const LOOPBACK: Ipv4Addr = Ipv4Addr::LOCALHOST;
/// The driver of a row whose traffic goes through shared memory, as `sidewire stat` names it.
pub(super) const RING: &str = "ring";
/// No segment on loopback is longer.
pub(super) const LONGEST_SEGMENT: u64 = 64 << 10;
/// How long a busy connection may stay with the kernel before the benchmark gives up.
const TIME_TO_MOVE: Duration = Duration::from_secs(10);

#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Contender {
    Kernel,
    /// With default settings.
    Sidewire,
}

impl Contender {
    pub(super) fn command(self, program: impl AsRef<OsStr>) -> Command {
        self.command_with(sidewire, program)
    }

    /// `launcher` gives a `sidewire` command.
    pub(super) fn command_with(
        self,
        launcher: impl FnOnce() -> Command,
        program: impl AsRef<OsStr>,
    ) -> Command {
        if self == Self::Kernel {
            return Command::new(program);
        }
        let mut command = launcher();
        command.args(["run", "--"]).arg(program);
        command
    }

    /// Calls `traffic` once, and under sidewire again until the kernel carries none of it.
    /// `traffic` gives the fewest segments that it took.
    pub(super) fn warm_up(
        self,
        bench: &Bench,
        mut traffic: impl FnMut() -> Result<u64>,
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            let (sent, carried) = with_data_segments(bench, &mut traffic)?;
            let checked = self.check(Segments { sent, carried }, 0.0);
            if checked.is_ok() || self == Self::Kernel || start.elapsed() > TIME_TO_MOVE {
                return checked;
            }
        }
    }

    /// The kernel must have carried its own traffic and not sidewire's, but for `share` of either.
    pub(super) fn check(self, Segments { sent, carried }: Segments, share: f64) -> Result<()> {
        let allowed = (sent as f64 * share) as u64;
        match self {
            Self::Kernel if carried + allowed < sent => Err(format!(
                "the kernel should have carried this traffic, but sent only {carried} of {sent} data segments"
            ))?,
            Self::Sidewire if carried > allowed => Err(format!(
                "the traffic did not go through shared memory: the kernel sent {carried} data segments, where at most {allowed} are allowed"
            ))?,
            _ => Ok(()),
        }
    }
}

/// Counts of TCP segments with data.
#[derive(Clone, Copy)]
pub(super) struct Segments {
    /// The fewest that the programs' writes would take.
    pub(super) sent: u64,
    /// Those that the kernel counted meanwhile.
    pub(super) carried: u64,
}

/// Also gives the number of data segments that the kernel sent meanwhile. Other segments prove
/// nothing, since the kernel's connection sends keep-alive probes beside a ring.
pub(super) fn with_data_segments<T>(
    bench: &Bench,
    work: impl FnOnce() -> Result<T>,
) -> Result<(T, u64)> {
    let before = bench.lab.near.counters()?;
    let outcome = work()?;
    Ok((outcome, (bench.lab.near.counters()? - before).tcp_data_out))
}

/// Both ends run on the near host, and the far one stays silent.
pub(super) fn start(bench: &Bench, core: Core, command: &mut Command) -> Program {
    Program::start(&bench.lab.near, core.pin(command))
}

/// Each contender's figure, round by round.
pub(super) struct Turns {
    pub(super) kernel: Rounds<f64>,
    pub(super) sidewire: Rounds<f64>,
}

impl Turns {
    pub(super) fn take(
        rounds: u32,
        mut take_turn: impl FnMut(Contender) -> Result<f64>,
    ) -> Result<Self> {
        let contenders = [Contender::Kernel, Contender::Sidewire];
        let mut results = in_turn(rounds, &contenders, |&it| take_turn(it))?;
        Ok(Self {
            kernel: results.remove(0),
            sidewire: results.remove(0),
        })
    }

    pub(super) fn ratio(&self, measure: &str, driver: &str, unit: Unit) -> Row {
        let sides = [&self.sidewire, &self.kernel];
        Row::ratio(measure, driver, sides, unit, |&figure| figure)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_share_of_a_turn_may_go_the_other_way() {
        let passes = |contender: Contender, carried, share| {
            let segments = Segments { sent: 100, carried };
            contender.check(segments, share).is_ok()
        };
        assert!(passes(Contender::Kernel, 90, 0.1));
        assert!(!passes(Contender::Kernel, 89, 0.1));
        assert!(passes(Contender::Sidewire, 10, 0.1));
        assert!(!passes(Contender::Sidewire, 11, 0.1));
        assert!(passes(Contender::Sidewire, 0, 0.0));
        assert!(!passes(Contender::Sidewire, 1, 0.0));
    }
}
