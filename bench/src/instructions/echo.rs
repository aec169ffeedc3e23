//! Our own cost: the plain echo server, from a frame's completion to the posting of its answer.

use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use sidewire_lab::echo::{Protocol, Session};

use super::callgrind::{Callgrind, Stretch};
use crate::contender::{Contender, echo_arguments};
use crate::{Bench, Result};

const PROGRAM: &str = concat!(env!("CARGO_BIN_NAME"), ":");
const WARM_UP: usize = 8;
const SAMPLES: usize = 24;
/// Lets the server get back to waiting, as it does between messages when it runs at full speed.
const PAUSE: Duration = Duration::from_millis(3);

/// The functions between which a driver's cost is counted.
pub(super) fn bounds(driver: &str) -> Option<[&'static str; 2]> {
    match driver {
        "softnic" => Some([
            "softnic::abi::polling::read_byte_len",
            "softnic::abi::queue_pair::post_send",
        ]),
        "xdp" => Some(["has_unfinished_checksum", "Transmitter::kick"]),
        _ => None,
    }
}

/// The cost of a plain echo, and its system calls. Timers and the service thread add instructions
/// to some samples, so this takes the lower quartile. callgrind charges some with the system calls
/// of the wait before them, so this takes the fewest.
pub(super) fn count(
    bench: &Bench,
    driver: &str,
    bounds: [&str; 2],
    protocol: Protocol,
) -> Result<(Stretch, u64)> {
    let callgrind = Callgrind::new()?;
    let mut command = callgrind.command(Some(driver), bounds);
    command
        .args(echo_arguments(&bench.lab, protocol))
        .env("SIDEWIRE_SPIN_US", "60000000")
        // The guardian cannot start under valgrind, and sidewire says so.
        .stderr(Stdio::null());
    let mut session = Session::start(&bench.lab, bench.cores, protocol, command)?;
    let mut echo = |times| -> Result<_> {
        for _ in 0..times {
            sleep(PAUSE);
            Contender::Sidewire(driver).take_turn_of(Duration::ZERO, &mut session)?;
        }
        callgrind.stretches(session.server().id())
    };
    let before = echo(WARM_UP)?.len();
    let all = echo(SAMPLES)?.into_iter().skip(before);
    let mut samples: Vec<_> = all
        .map(|stretch| {
            stretch
                .without("softnic::")
                .without(PROGRAM)
                .without(bounds[0])
        })
        .collect();
    if samples.len() < SAMPLES / 2 {
        return Err(format!(
            "callgrind saw {} of {SAMPLES} echoes end in {}",
            samples.len(),
            bounds[1]
        )
        .into());
    }
    samples.sort_by_key(Stretch::instructions);
    let plain = samples.len() / 4;
    let calls = samples[plain..].iter().map(Stretch::system_calls).min();
    Ok((samples.swap_remove(plain), calls.unwrap_or(0)))
}
