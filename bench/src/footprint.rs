//! What an accelerated echo server costs besides time: allocations while it
//! works, and processor time while it does not.

use std::io;
use std::path::Path;
use std::thread::sleep;
use std::time::{Duration, Instant};

use sidewire_lab::Process;
use sidewire_lab::echo::{Protocol, Session};
use sidewire_tests::{clear_settings, counting_library};

use crate::contender::{Contender, echo_arguments};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, PROTOCOLS, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "footprint",
    title: "Allocations and idle cost",
    run,
};

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let library = counting_library();
    for driver in &bench.drivers {
        for protocol in PROTOCOLS {
            let count = allocations(bench, driver, protocol, &library)? as f64;
            let measure = format!("{protocol} echo server, busy");
            report.add(Row::new(measure, driver, count, Unit("allocations")).at_most(0.0));
            let idle = 100.0 * idle_share(bench, driver, protocol)?;
            let measure = format!("{protocol} echo server, idle");
            report.add(Row::new(measure, driver, idle, Unit("% of a core")));
        }
    }
    Ok(())
}

/// Long enough to take in the service thread's look at the program's processors.
const COUNTED: Duration = Duration::from_millis(250);

/// The library's allocations under traffic, on all its threads.
fn allocations(bench: &Bench, driver: &str, protocol: Protocol, library: &Path) -> Result<u64> {
    let mut command = server::command(None);
    clear_settings(&mut command)
        .args(echo_arguments(&bench.lab, protocol))
        .args(["--tell", "sidewire_allocations"])
        .env("LD_PRELOAD", library)
        .env("SIDEWIRE_DRIVER", driver);
    let mut session = Session::start(&bench.lab, bench.cores, protocol, command)?;
    let contender = Contender::Sidewire(driver);
    // A first turn lets the service thread start, however busy the machine is.
    contender.take_turn(bench, &mut session)?;
    let before = session.ask_server()?;
    if before == 0 {
        return Err("the library did not count even the allocations of its set-up".into());
    }
    let start = Instant::now();
    while start.elapsed() < COUNTED {
        contender.take_turn(bench, &mut session)?;
    }
    Ok(session.ask_server()? - before)
}

/// The share of a core that a server uses from the moment that its peer falls silent.
fn idle_share(bench: &Bench, driver: &str, protocol: Protocol) -> Result<f64> {
    let contender = Contender::Sidewire(driver);
    let mut session = contender.start(bench, protocol)?;
    contender.take_turn(bench, &mut session)?;
    let (start, before) = (Instant::now(), processor_time(session.server())?);
    sleep(bench.turn * bench.rounds);
    let used = processor_time(session.server())? - before;
    Ok(used.div_duration_f64(start.elapsed()))
}

/// Of all its threads.
fn processor_time(process: &Process) -> io::Result<Duration> {
    let mut clock = 0;
    let mut time = libc::timespec::default();
    // SAFETY: each call writes one value, of the type that it is given.
    let failed = unsafe {
        libc::clock_getcpuclockid(process.id() as libc::pid_t, &mut clock) != 0
            || libc::clock_gettime(clock, &mut time) != 0
    };
    match failed {
        true => Err(io::Error::other(
            "the server's processor clock cannot be read",
        )),
        false => Ok(Duration::new(time.tv_sec as u64, time.tv_nsec as u32)),
    }
}
