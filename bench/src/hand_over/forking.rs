//! What `fork` and `system` cost beside connections that the child does not use, and whether a feed
//! loses anything meanwhile.

use std::net::{Ipv4Addr, SocketAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::subject::{is_with_kernel, report_and_wait, timed};
use super::*;
use crate::c_library::{check, reset_on_close};

const FEED_INTERVAL: Duration = Duration::from_micros(200);
const MOST: usize = 10_000;
type Call = fn() -> io::Result<()>;
const CALLS: [(&str, Call); 2] = [("fork", fork), ("system", system)];
const WRONG: &str = "datagrams lost or out of order";

fn row(call: &str, count: usize, is_inherited: bool) -> String {
    let closing = if is_inherited { "" } else { ", close-on-exec" };
    format!("{call} beside {count}{closing}")
}

pub(super) fn run(bench: &Bench, contenders: &[Option<&str>], report: &mut Report) -> Result<()> {
    let most = bench.size(MOST, 100);
    let results = bench.in_turn(contenders, |&driver| take_turn(bench, driver, most))?;
    for (driver, ours) in bench.drivers.iter().zip(&results[1..]) {
        let kinds = [("fork", true), ("system", false), ("system", true)];
        for name in kinds
            .iter()
            .flat_map(|it| [1, most].map(|count| row(it.0, count, it.1)))
        {
            let (sides, unit) = ([ours, &results[0]], Unit::MICROSECONDS);
            report
                .add(Row::ratio(&name, driver, sides, unit, |turn| p50(turn, &name)).at_most(2.0));
        }
        let count = |turn: &String| turn.lines().filter(|it| *it == WRONG).count();
        let wrong = ours.iter().map(count).sum::<usize>() as f64;
        report.add(Row::new(WRONG, driver, wrong, Unit("")).at_most(0.0));
    }
    Ok(())
}

fn take_turn(bench: &Bench, driver: Option<&str>, most: usize) -> Result<String> {
    let (near, far) = (&bench.lab.near, &bench.lab.far);
    far.run(|| std::fs::write("/proc/sys/net/core/somaxconn", (2 * MOST).to_string()))?;
    let listener = far.run(|| TcpListener::bind((far.ipv4(), 0)))?;
    rustix::net::listen(&listener, 2 * MOST as i32)?;
    let feed = far.run(|| UdpSocket::bind((far.ipv4(), 0)))?;
    let mut command = server::command(driver);
    command.args([
        "forker",
        &listener.local_addr()?.to_string(),
        &most.to_string(),
    ]);
    let subject = Program::start(near, command.args(driver.map(|_| "--accelerated")));
    subject.wait_for_output("ready");
    let is_done = AtomicBool::new(false);
    std::thread::scope(|scope| {
        scope.spawn(|| {
            let start = Instant::now();
            for number in
                (0u32..).take_while(|_| !is_done.load(Relaxed) && start.elapsed() < TIME_LIMIT)
            {
                let _ = feed.send_to(&number.to_ne_bytes(), (near.ipv4(), PORT));
                sleep((FEED_INTERVAL * (number + 1)).saturating_sub(start.elapsed()));
            }
        });
        subject.tell("go");
        let output = subject.succeed();
        is_done.store(true, Relaxed);
        Ok(output)
    })
}

#[derive(clap::Args)]
pub(crate) struct Forker {
    peer: SocketAddr,
    most: usize,
    #[arg(long)]
    accelerated: bool,
}

impl Forker {
    pub(crate) fn run(self) -> Result<()> {
        let mut connections = Vec::new();
        for count in [1, self.most] {
            for _ in connections.len()..count {
                connections.push(TcpStream::connect(self.peer)?);
            }
            for (is_inherited, calls) in [(false, &CALLS[1..]), (true, &CALLS)] {
                for connection in &connections {
                    let flags = if is_inherited { 0 } else { libc::FD_CLOEXEC };
                    // SAFETY: the call takes no pointer.
                    check(unsafe { libc::fcntl(connection.as_raw_fd(), libc::F_SETFD, flags) })?;
                }
                for (name, call) in calls {
                    (0..SAMPLES).try_for_each(|_| {
                        timed(&row(name, count, is_inherited), call).and_then(|()| reap())
                    })?;
                }
            }
        }
        follow_feed()?;
        if self.accelerated && connections.iter().any(is_with_kernel) {
            return Err("a connection is not accelerated".into());
        }
        Ok(connections.iter().try_for_each(reset_on_close)?)
    }
}

/// Reads it between the calls, with the default buffer.
fn follow_feed() -> io::Result<()> {
    let feed = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, PORT))?;
    feed.set_nonblocking(true)?;
    report_and_wait()?;
    let (mut due, mut number) = (0, [0; 4]);
    for (_, call) in CALLS.iter().cycle().take(10 * SAMPLES) {
        call().and_then(|()| reap())?;
        while feed.recv(&mut number).is_ok() {
            (0..u32::from_ne_bytes(number).abs_diff(due)).for_each(|_| println!("{WRONG}"));
            due = u32::from_ne_bytes(number) + 1;
        }
    }
    match due {
        0 => Err(io::Error::other("the feed never came")),
        _ => Ok(()),
    }
}

fn fork() -> io::Result<()> {
    // SAFETY: the child only exits.
    unsafe {
        if check(libc::fork())? == 0 {
            libc::_exit(0);
        }
    }
    Ok(())
}

fn system() -> io::Result<()> {
    // SAFETY: the command is a C string.
    match unsafe { libc::system(c"true".as_ptr()) } {
        0 => Ok(()),
        status => Err(io::Error::other(format!("the shell ended with {status}"))),
    }
}

fn reap() -> io::Result<()> {
    // SAFETY: no status is asked for.
    match check(unsafe { libc::wait(std::ptr::null_mut()) }) {
        Err(error) if error.raw_os_error() != Some(libc::ECHILD) => Err(error),
        _ => Ok(()),
    }
}
