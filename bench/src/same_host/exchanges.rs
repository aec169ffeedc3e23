//! Small requests and replies between two blocking programs.

use std::thread::sleep;
use std::time::Duration;

use sidewire_lab::echo::{Core, Cores};

use super::contender::{Contender, LOOPBACK, RING, Segments, Turns, with_data_segments};
use super::subject::{Running, Timing};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Result};

const WARM_UP: Duration = Duration::from_millis(20);

pub(super) fn on_two_cores(bench: &Bench, report: &mut Report) -> Result<()> {
    let turns = round_trips(bench, bench.cores)?;
    let measure = "round trip of 64 bytes on two cores, p50";
    let time = turns.sidewire.median(|&time| time);
    report.add(Row::new(measure, RING, time, Unit::MICROSECONDS).at_most(1.0));
    let measure = "the same, to the kernel";
    report.add(turns.ratio(measure, RING, Unit::MICROSECONDS).at_most(0.05));
    Ok(())
}

pub(super) fn on_one_core(bench: &Bench, report: &mut Report) -> Result<()> {
    let turns = round_trips(bench, sharing(bench.cores.server))?;
    let measure = "round trip of 64 bytes on one core, p50";
    report.add(turns.ratio(measure, RING, Unit::MICROSECONDS).at_most(0.7));
    Ok(())
}

/// On one core, no wait for another to wake hides what the library adds to each call.
pub(super) fn with_a_plain_peer(bench: &Bench, report: &mut Report) -> Result<()> {
    let cores = sharing(bench.cores.server);
    let turns = Turns::take(bench.rounds, |server| {
        let pair = Pair::on_one_connection(bench, cores, [server, Contender::Kernel])?;
        Ok(pair.take_turn(bench, Contender::Kernel)?.rate)
    })?;
    let measure = "round trips a second with a plain peer, on one core";
    report.add(turns.ratio(measure, "none", Unit("/s")).at_least(0.97));
    Ok(())
}

pub(super) fn on_short_connections(bench: &Bench, report: &mut Report) -> Result<()> {
    let turns = Turns::take(bench.rounds, |contender| {
        let roles = ["same-host answer-once", "same-host ask --reconnect"];
        let pair = Pair::start(bench, bench.cores, [contender; 2], roles)?;
        Ok(pair.take_turn(bench, Contender::Kernel)?.rate)
    })?;
    let measure = "requests a second, with a connection for each";
    report.add(turns.ratio(measure, "none", Unit("/s")).at_least(0.97));
    Ok(())
}

fn sharing(core: Core) -> Cores {
    Cores {
        server: core,
        peer: core,
    }
}

/// The median of each turn, in microseconds.
fn round_trips(bench: &Bench, cores: Cores) -> Result<Turns> {
    Turns::take(bench.rounds, |contender| {
        let pair = Pair::on_one_connection(bench, cores, [contender; 2])?;
        Ok(pair.take_turn(bench, contender)?.median)
    })
}

/// A server, and the client that holds the stopwatch. Arrays have the server first.
struct Pair {
    client: Running,
    _server: Running,
}

impl Pair {
    fn on_one_connection(bench: &Bench, cores: Cores, ends: [Contender; 2]) -> Result<Self> {
        let server = format!("echo tcp {LOOPBACK}");
        Self::start(bench, cores, ends, [&server, "same-host ask"])
    }

    fn start(bench: &Bench, cores: Cores, ends: [Contender; 2], roles: [&str; 2]) -> Result<Self> {
        let mut server = Running::start(bench, ends[0], cores.server, roles[0]);
        let role = format!("{} {}", roles[1], server.read_line()?);
        Ok(Self {
            client: Running::start(bench, ends[1], cores.peer, &role),
            _server: server,
        })
    }

    /// `carrier` must carry every message of the turn.
    fn take_turn(mut self, bench: &Bench, carrier: Contender) -> Result<Timing> {
        carrier.warm_up(bench, || Ok(2 * self.time(WARM_UP)?.count))?;
        let (timing, carried) = with_data_segments(bench, || self.time(bench.turn))?;
        let sent = 2 * timing.count;
        carrier.check(Segments { sent, carried }, 0.0)?;
        Ok(timing)
    }

    fn time(&mut self, length: Duration) -> Result<Timing> {
        self.client.program.tell(&length.as_micros().to_string());
        // Looking for the answer meanwhile would take a core from the programs.
        sleep(length);
        Timing::parse(&self.client.read_line()?)
    }
}
