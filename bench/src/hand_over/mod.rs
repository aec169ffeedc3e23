//! What it costs to move sockets between sidewire and the kernel. One program makes the same calls
//! on the kernel and under each driver, in turns.

mod forking;
mod serving;
mod subject;

use std::io::{self, ErrorKind, Read};
use std::net::{TcpListener, TcpStream};
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use sidewire_lab::echo::Latencies;
use sidewire_tests::{Program, TIME_LIMIT, clear_settings};

use crate::c_library::MARK;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result, server};
pub(crate) use forking::Forker;
pub(crate) use serving::serve_by_forking;
pub(crate) use subject::Subject;

const PORT: u16 = 7200;
/// How often a turn times a hand-over, and an adoption.
const SAMPLES: usize = 20;
const CROWD: usize = 1000;
/// Long enough for sidewire to stop spinning, and to look for sole ownership as rarely as it does.
const REST: Duration = Duration::from_millis(100);

const HAND_OVER: &str = "hand-over";
const ADOPTION: &str = "adoption";
const USE_OF_ONE: &str = "a child uses 1 connection";
const RETURN_OF_ONE: &str = "accelerated again, 1";
const USE_OF_CROWD: &str = "a child uses 1,000";
const RETURN_OF_CROWD: &str = "accelerated again, 1,000";
const DEATH: &str = "peer learns of kill -9";
const COSTS: [&str; 4] = [HAND_OVER, ADOPTION, USE_OF_ONE, USE_OF_CROWD];
const DELAYS: [&str; 3] = [RETURN_OF_ONE, RETURN_OF_CROWD, DEATH];
const LONGEST_DELAY_MS: f64 = 100.0;

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "hand-over",
    title: "Moving sockets",
    run,
};

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut contenders = vec![None];
    contenders.extend(bench.drivers.iter().map(|driver| Some(driver.as_str())));
    forking::run(bench, &contenders, report)?;
    serving::run(bench, &contenders, report)?;
    let results = bench.in_turn(&contenders, |&driver| take_turn(bench, driver))?;
    for (driver, ours) in bench.drivers.iter().zip(&results[1..]) {
        for row in COSTS {
            let (sides, unit) = ([ours, &results[0]], Unit::MICROSECONDS);
            report.add(Row::ratio(row, driver, sides, unit, |turn| p50(turn, row)));
        }
        for row in DELAYS {
            let delay = ours.median(|turn| p50(turn, row) / 1000.0);
            report.add(Row::new(row, driver, delay, Unit("ms")).at_most(LONGEST_DELAY_MS));
        }
        let calls = calls_of_an_adoption(bench, driver)?;
        report.add(Row::new(
            "system calls of an adoption",
            driver,
            calls,
            Unit(""),
        ));
    }
    Ok(())
}

/// Of one row's times in a turn's output.
fn p50(turn: &str, row: &str) -> f64 {
    let time = |line: &str| line.strip_prefix(row)?.strip_prefix('\t')?.parse().ok();
    let times = turn.lines().filter_map(time).map(Duration::from_nanos);
    times.collect::<Latencies>().percentile(50.0)
}

/// Gives a line for each time taken.
fn take_turn(bench: &Bench, driver: Option<&str>) -> Result<String> {
    let death = time_death(bench, driver)?.as_nanos();
    Ok(format!("{}{DEATH}\t{death}\n", time_moves(bench, driver)?))
}

/// The median of what the calling thread does in `accept`, beside the kernel's own `accept`.
fn calls_of_an_adoption(bench: &Bench, driver: &str) -> Result<f64> {
    let (trace, subject) = (
        tempfile::NamedTempFile::new()?,
        server::command(Some(driver)),
    );
    let mut strace = Command::new("strace");
    clear_settings(&mut strace).arg("-o").arg(trace.path());
    strace.arg(subject.get_program()).args(subject.get_args());
    visit(bench, start_as(bench, strace, Some(driver), &["--marked"])?)?;
    let trace = std::fs::read_to_string(&trace)?;
    let marked = format!("\n{MARK}(");
    let accepts = trace.split(&marked).skip(1).step_by(2);
    // Each stretch starts with the remainder of the mark's own line.
    let mut counts: Vec<_> = accepts.map(|it| it.lines().skip(2).count()).collect();
    counts.sort_unstable();
    match counts.len() {
        SAMPLES => Ok(counts[SAMPLES / 2] as f64),
        seen => Err(format!("strace saw {seen} of {SAMPLES} adoptions").into()),
    }
}

/// A fresh subject, and the listener that it connects to.
fn start(bench: &Bench, driver: Option<&str>, flags: &[&str]) -> Result<(Program, TcpListener)> {
    start_as(bench, server::command(driver), driver, flags)
}

fn start_as(
    bench: &Bench,
    mut command: Command,
    driver: Option<&str>,
    flags: &[&str],
) -> Result<(Program, TcpListener)> {
    // The subject has inline calls. A later scan would distrust the connections that are queued.
    command.env("SIDEWIRE_REWRITE", "start");
    let far = &bench.lab.far;
    // Its queue holds every connection, so that nothing runs here while the subject is timed.
    let listener = far.run(|| TcpListener::bind((far.ipv4(), 0)))?;
    rustix::net::listen(&listener, 2 * CROWD as i32)?;
    command
        .args(["hand-over", &listener.local_addr()?.to_string()])
        .args(driver.map(|_| "--accelerated"))
        .args(flags);
    let subject = Program::start(&bench.lab.near, &mut command);
    subject.wait_for_output("ready");
    Ok((subject, listener))
}

fn time_moves(bench: &Bench, driver: Option<&str>) -> Result<String> {
    visit(bench, start(bench, driver, &[])?)
}

/// Fills the subject's queue of connections, lets it go on, and gives what it printed.
fn visit(bench: &Bench, (subject, _listener): (Program, TcpListener)) -> Result<String> {
    let (near, far) = (&bench.lab.near, &bench.lab.far);
    let connect = |_| TcpStream::connect((near.ipv4(), PORT));
    let _clients: Vec<_> = far.run(|| (0..SAMPLES).map(connect).collect::<io::Result<_>>())?;
    subject.tell("go");
    Ok(subject.succeed())
}

fn time_death(bench: &Bench, driver: Option<&str>) -> Result<Duration> {
    let (subject, listener) = start(bench, driver, &["--idle"])?;
    let (mut peer, _) = listener.accept()?;
    peer.set_read_timeout(Some(TIME_LIMIT))?;
    sleep(REST);
    let start = Instant::now();
    subject.process.signal(libc::SIGKILL)?;
    match peer.read(&mut [0]).map_err(|error| error.kind()) {
        Ok(0) | Err(ErrorKind::ConnectionReset) => Ok(start.elapsed()),
        other => Err(format!("the peer of a killed process read {other:?}").into()),
    }
}
