//! The demo's second part: two programs on one host, over loopback and over shared memory.

use std::env;
use std::io::{self, Write};
use std::path::Path;
use std::process::{Command, Stdio};
use std::time::Duration;

use sidewire_control::settings::Setting;
use sidewire_lab::echo::{Cores, Latencies, MESSAGE_LENGTH, median_ratio};

use super::error::Error;
use super::pair::{ADDRESS, Pair};
use super::report::Percentiles;

const ROUNDS: usize = 15;
const TURN: Duration = Duration::from_millis(40);
/// The most turns that the connection gets to show that it is busy, and to move.
const WARM_UP_TURNS: usize = 100;

/// One contender's turns.
#[derive(Default)]
struct Record {
    rounds: Vec<Latencies>,
    segments: u64,
}

pub(super) fn show(sidewire: &Path, cores: Cores) -> Result<(), Error> {
    let mut out = io::stdout();
    let place = match cores.are_one() {
        true => "sharing one core",
        false => "each on its own core",
    };
    writeln!(
        out,
        "One host. Two blocking programs, {place}, exchange {MESSAGE_LENGTH}-byte TCP\n\
         messages over {ADDRESS}: on the kernel, and with both under sidewire.\n"
    )?;
    let [kernel, ours] = measure(sidewire, cores).map_err(Error::Local)?;
    if ours.segments > 0 {
        return Err(Error::NotBypassed);
    }
    let pooled = [("loopback", &kernel), ("shared memory", &ours)]
        .map(|(name, record)| (name, Latencies::pooled(&record.rounds)));
    Ok(writeln!(
        out,
        "{:.2}\n\
         In the median round, shared memory's p50 was {:.3}× loopback's.\n\
         The kernel carried {} data segments for loopback, and {} for shared memory.",
        Percentiles(&pooled),
        median_ratio(&ours.rounds, &kernel.rounds),
        kernel.segments,
        ours.segments,
    )?)
}

/// The kernel's record, and sidewire's.
fn measure(sidewire: &Path, cores: Cores) -> io::Result<[Record; 2]> {
    let mut plain = Pair::start(cores, || Command::new(sidewire))?;
    let mut accelerated = Pair::start(cores, || launcher(sidewire))?;
    plain.turn(TURN)?;
    for _ in 0..WARM_UP_TURNS {
        if accelerated.turn(TURN)?.segments == 0 {
            break;
        }
    }
    let mut records = <[Record; 2]>::default();
    for _ in 0..ROUNDS {
        for (pair, record) in [&mut plain, &mut accelerated].into_iter().zip(&mut records) {
            let turn = pair.turn(TURN)?;
            record.rounds.push(turn.latencies);
            record.segments += turn.segments;
        }
    }
    Ok(records)
}

/// Without the user's settings: a program that spun for ever would take the other pair's cores.
fn launcher(sidewire: &Path) -> Command {
    let mut command = Command::new(sidewire);
    // This executable can pass descriptors by inline system calls, which rules out any connection
    // that is older than the scan for them.
    command
        .args(["run", "--rewrite", "start", "--"])
        .arg(sidewire);
    command.env_clear();
    // The launcher may have to unpack its library into one of the user's folders.
    for name in [
        "HOME",
        "XDG_CACHE_HOME",
        "XDG_RUNTIME_DIR",
        Setting::Log.variable(),
    ] {
        command.envs(env::var_os(name).map(|value| (name, value)));
    }
    // Its warning about other hosts is beside the point.
    if Setting::Log.inherited().is_none() {
        command.stderr(Stdio::null());
    }
    command
}
