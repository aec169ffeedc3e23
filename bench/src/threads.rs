//! What a thread's round trip costs beside another thread, under `--stacks thread`.
//!
//! Each thread plays both ends of its own connection, so that two cores are enough: the near end
//! is accelerated, and the far one comes from a listener in the far host.

use std::io::{self, Read, Write};
use std::net::{IpAddr, Ipv4Addr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Stdio;
use std::thread;
use std::time::{Duration, Instant};

use sidewire_lab::echo::{Cores, Latencies, MESSAGE_LENGTH};
use sidewire_tests::TIME_LIMIT;

use crate::application::{Carrier, check_way};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "threads",
    title: "Two threads, each with its own connection",
    run,
};

const WARM_UP: usize = 1000;
/// How long the preempting thread keeps the core, and then leaves it.
const HOGGING: Duration = Duration::from_millis(20);
const RESTING: Duration = Duration::from_millis(2);
/// Short enough for the changes to show in the p99.
const BETWEEN_JOINS: Duration = Duration::from_micros(200);

/// What the other thread does.
#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum)]
enum Neighbour {
    Absent,
    Asleep,
    Spinning,
    Busy,
    /// It keeps joining and leaving a group, and so changing flow rules, on our stack.
    Joining,
    /// It spins on our stack, while a real-time thread keeps taking its core. We outrank both.
    Preempted,
}

/// Its standard input is the far host's listener.
#[derive(clap::Args)]
pub(crate) struct Subject {
    neighbour: Neighbour,
    microseconds: u64,
}

struct Pair {
    near: TcpStream,
    far: TcpStream,
}

impl Pair {
    fn connect(listener: &TcpListener) -> io::Result<Self> {
        let near = TcpStream::connect(listener.local_addr()?)?;
        let (far, _) = listener.accept()?;
        near.set_nodelay(true)?;
        far.set_nodelay(true)?;
        Ok(Self { near, far })
    }

    fn round_trip(&mut self) -> io::Result<Duration> {
        let (mut message, start) = ([0; MESSAGE_LENGTH], Instant::now());
        self.near.write_all(&message)?;
        self.far.read_exact(&mut message)?;
        self.far.write_all(&message)?;
        self.near.read_exact(&mut message)?;
        Ok(start.elapsed())
    }

    fn keep_joining(&self) -> io::Result<()> {
        let group = Ipv4Addr::new(239, 1, 2, 3);
        let IpAddr::V4(interface) = self.near.local_addr()?.ip() else {
            return Err(io::ErrorKind::Unsupported.into());
        };
        let socket = UdpSocket::bind((group, 0))?;
        loop {
            socket.join_multicast_v4(&group, &interface)?;
            socket.leave_multicast_v4(&group, &interface)?;
            thread::sleep(BETWEEN_JOINS);
        }
    }

    fn behave(mut self, neighbour: Neighbour) -> io::Result<()> {
        loop {
            self.round_trip()?;
            match neighbour {
                Neighbour::Absent => thread::park(),
                Neighbour::Busy => {}
                Neighbour::Joining => self.keep_joining()?,
                _ => self.near.read_exact(&mut [0])?,
            }
        }
    }
}

fn become_real_time(sched_priority: i32) -> io::Result<()> {
    let parameters = libc::sched_param { sched_priority };
    // SAFETY: the call only reads the structure, and changes only this thread.
    match unsafe { libc::sched_setscheduler(0, libc::SCHED_FIFO, &parameters) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

fn hog() -> io::Result<()> {
    become_real_time(10)?;
    loop {
        thread::sleep(RESTING);
        let start = Instant::now();
        while start.elapsed() < HOGGING {}
    }
}

impl Subject {
    pub(crate) fn run(self) -> Result<()> {
        let cores = Cores::choose()?;
        let listener = TcpListener::from(io::stdin().as_fd().try_clone_to_owned()?);
        let (mut ours, theirs) = (Pair::connect(&listener)?, Pair::connect(&listener)?);
        let other = thread::spawn(move || cores.peer.enter().and(theirs.behave(self.neighbour)));
        cores.server.enter()?;
        (0..WARM_UP).try_for_each(|_| ours.round_trip().map(drop))?;
        let mut others = vec![other];
        if self.neighbour == Neighbour::Preempted {
            others.push(thread::spawn(move || {
                cores.peer.enter().and_then(|()| hog())
            }));
            become_real_time(20)?;
        }
        let (start, mut times) = (Instant::now(), vec![ours.round_trip()?]);
        while start.elapsed() < Duration::from_micros(self.microseconds) {
            if self.neighbour == Neighbour::Preempted {
                // The other thread then has the lock.
                thread::sleep(RESTING);
            }
            times.push(ours.round_trip()?);
        }
        let times: Latencies = times.into_iter().collect();
        if let Some(other) = others.into_iter().find(|it| it.is_finished()) {
            return Err(format!("the other thread ended: {:?}", other.join()).into());
        }
        println!("{} {}", times.percentile(50.0), times.percentile(99.0));
        Ok(())
    }
}

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    use Neighbour::*;
    compare(bench, report, None, &[Absent, Busy, Joining])?;
    for driver in &bench.drivers {
        compare(
            bench,
            report,
            Some(driver),
            &[Absent, Asleep, Spinning, Busy, Joining],
        )?;
        let carriers = [Some(driver.as_str()), None];
        let turns = bench.in_turn(&carriers, |&it| take_turn(bench, it, Preempted))?;
        let measure = "p99 of a real-time thread, other thread preempted, to the kernel";
        let (sides, unit) = ([&turns[0], &turns[1]], Unit::MICROSECONDS);
        report.add(Row::ratio(measure, driver, sides, unit, |it| it[1]));
    }
    Ok(())
}

fn compare(
    bench: &Bench,
    report: &mut Report,
    carrier: Carrier<'_>,
    neighbours: &[Neighbour],
) -> Result<()> {
    let turns = bench.in_turn(neighbours, |&it| take_turn(bench, carrier, it))?;
    for (neighbour, beside) in neighbours.iter().zip(&turns).skip(1) {
        for (index, percentile) in ["p50", "p99"].into_iter().enumerate() {
            let measure = format!("{percentile}, other thread {neighbour:?}, to alone");
            let (sides, unit) = ([beside, &turns[0]], Unit::MICROSECONDS);
            let driver = carrier.unwrap_or("kernel");
            report.add(Row::ratio(
                measure.to_lowercase(),
                driver,
                sides,
                unit,
                |it| it[index],
            ));
        }
    }
    Ok(())
}

/// The p50 and the p99.
fn take_turn(bench: &Bench, carrier: Carrier<'_>, neighbour: Neighbour) -> Result<Vec<f64>> {
    let (near, far) = (&bench.lab.near, &bench.lab.far);
    let listener = far.run(|| TcpListener::bind((far.ipv4(), 0)))?;
    let length = (bench.turn / 2).as_micros().to_string();
    let mut command = server::command(carrier);
    command.args(["threads", &format!("{neighbour:?}").to_lowercase(), &length]);
    command
        .stdin(OwnedFd::from(listener))
        .stdout(Stdio::piped());
    if !matches!(neighbour, Neighbour::Joining | Neighbour::Preempted) {
        command.env("SIDEWIRE_STACKS", "thread");
    }
    if matches!(neighbour, Neighbour::Spinning | Neighbour::Preempted) {
        command.env("SIDEWIRE_SPIN_US", TIME_LIMIT.as_micros().to_string());
    }
    let before = near.counters()?;
    let mut subject = near.spawn(&mut command)?;
    if !subject.wait(TIME_LIMIT)?.is_some_and(|it| it.success()) {
        return Err(format!("the threads failed with {carrier:?}").into());
    }
    check_way(carrier, near.counters()? - before)?;
    let line = io::read_to_string(subject.stdout.take().ok_or("it has no output")?)?;
    line.split_whitespace().map(|it| Ok(it.parse()?)).collect()
}
