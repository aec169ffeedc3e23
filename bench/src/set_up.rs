//! What it costs to open a connection, and to accept one.

use std::collections::VecDeque;
use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::process::Command;
use std::thread;
use std::time::Instant;

use rustix::io::{Errno, ioctl_fionbio};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use sidewire_lab::echo::Latencies;
use sidewire_tests::{Program, Protocol, accelerated, lingering};

use crate::application::{Carrier, Comparison};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "set-up",
    title: "Opening connections",
    run,
};

const PORT: u16 = 7000;
/// The first connections open the device, resolve the neighbour and fill the port pool.
const WARM_UP: usize = 100;
/// How many connections the client of an accepting server has under way.
const AT_ONCE: usize = 20;

/// Connections on each of which the server sends a byte and closes.
#[derive(Clone, Copy, clap::Args)]
pub(crate) struct Dialogue {
    count: usize,
    /// The server waits for a byte in reply, so that no connection ends before it is adopted
    #[arg(long)]
    reply: bool,
}

impl Dialogue {
    pub(crate) fn new(bench: &Bench, reply: bool) -> Self {
        let count = WARM_UP + bench.size(1500, 40);
        Self { count, reply }
    }

    fn arguments(self) -> impl Iterator<Item = String> {
        let reply = self.reply.then(|| "--reply".into());
        [self.count.to_string()].into_iter().chain(reply)
    }
}

#[derive(clap::Args)]
pub(crate) struct Subject {
    address: SocketAddr,
    #[command(flatten)]
    dialogue: Dialogue,
    /// Accept that many connections, instead of opening them
    #[arg(long)]
    greet: bool,
}

impl Subject {
    pub(crate) fn run(self) -> Result<()> {
        if self.greet {
            return Ok(greet(&TcpListener::bind(self.address)?, self.dialogue)?);
        }
        let times = (0..self.dialogue.count).map(|_| {
            let start = Instant::now();
            let stream = TcpStream::connect(self.address)?;
            read_greeting(stream, self.dialogue.reply).map(|first_byte| first_byte - start)
        });
        let times: Vec<_> = times.collect::<io::Result<_>>()?;
        let steady: Latencies = times[WARM_UP..].iter().copied().collect();
        println!("{}", steady.percentile(50.0));
        Ok(())
    }
}

fn greet(listener: &TcpListener, dialogue: Dialogue) -> io::Result<()> {
    for client in listener.incoming().take(dialogue.count) {
        let mut client = client?;
        client.write_all(b"!")?;
        if dialogue.reply {
            client.read_exact(&mut [0])?;
        }
    }
    Ok(())
}

/// Reads to the end, and says when the first byte came.
fn read_greeting(mut stream: TcpStream, reply: bool) -> io::Result<Instant> {
    stream.read_exact(&mut [0])?;
    let first_byte = Instant::now();
    if reply {
        stream.write_all(b"!")?;
    }
    stream.read(&mut [0]).map(|_| first_byte)
}

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let dialogue = Dialogue::new(bench, false);
    let turns = Comparison::run(bench, |carrier| first_byte(bench, carrier, dialogue))?;
    let measure = ("connect to first byte, p50", Unit::MICROSECONDS);
    turns.report(report, measure, |&time| time, |row| row.at_most(1.0));

    let turns = Comparison::run(bench, |carrier| accepts_a_second(bench, carrier, dialogue))?;
    let measure = ("accepted connections a second", Unit("/s"));
    turns.report(report, measure, |&rate| rate, |row| row.at_least(1.0));

    for driver in &bench.drivers {
        let [few, more] = [1, 201].map(|extra| host_requests(bench, driver, WARM_UP + extra));
        let measure = "routing queries and rule changes in 200 more connections";
        report.add(Row::new(measure, driver, more? - few?, Unit("")).at_most(0.0));
    }
    Ok(())
}

/// The median time from `connect` to the first byte, in microseconds.
pub(crate) fn first_byte(bench: &Bench, carrier: Carrier<'_>, dialogue: Dialogue) -> Result<f64> {
    let client = connect(bench, server::command(carrier), dialogue)?;
    Ok(client.trim().parse()?)
}

/// Has `command` open connections to the far kernel, and returns what it printed.
fn connect(bench: &Bench, command: Command, dialogue: Dialogue) -> Result<String> {
    let far = &bench.lab.far;
    let listener = far.run(|| TcpListener::bind((far.ipv4(), 0)))?;
    let address = listener.local_addr()?.to_string();
    let core = bench.cores.peer;
    // It is not waited for: it would wait for ever for a client that has failed.
    thread::spawn(move || core.enter().and_then(|()| greet(&listener, dialogue)));
    let mut command = lingering(command);
    command
        .args(["set-up", &address])
        .args(dialogue.arguments());
    Ok(Program::start(&bench.lab.near, bench.cores.server.pin(&mut command)).succeed())
}

pub(crate) fn accepts_a_second(
    bench: &Bench,
    carrier: Carrier<'_>,
    dialogue: Dialogue,
) -> Result<f64> {
    let Dialogue { count, reply } = dialogue;
    let address = SocketAddr::from((bench.lab.near.ipv4(), PORT));
    let mut command = lingering(server::command(carrier));
    command
        .args(["set-up", "--greet", &address.to_string()])
        .args(dialogue.arguments());
    let server = Program::start(&bench.lab.near, bench.cores.server.pin(&mut command));
    server.wait_for_port(Protocol::Tcp, PORT);
    let elapsed = bench.lab.far.run(|| {
        bench.cores.peer.enter()?;
        visit(address, WARM_UP, reply)?;
        let start = Instant::now();
        visit(address, count - WARM_UP, reply).map(|()| start.elapsed())
    })?;
    server.succeed();
    Ok((count - WARM_UP) as f64 / elapsed.as_secs_f64())
}

/// Keeps several connections under way, so that the rate is the server's and not the round trip's.
fn visit(server: SocketAddr, count: usize, reply: bool) -> io::Result<()> {
    let mut under_way = VecDeque::new();
    for _ in 0..count {
        let (family, flags) = (AddressFamily::INET, SocketFlags::NONBLOCK);
        let socket = net::socket_with(family, SocketType::STREAM, flags, None)?;
        match net::connect(&socket, &server) {
            Ok(()) | Err(Errno::INPROGRESS) => ioctl_fionbio(&socket, false)?,
            Err(errno) => return Err(errno.into()),
        }
        under_way.push_back(TcpStream::from(socket));
        if under_way.len() == AT_ONCE {
            under_way
                .pop_front()
                .map(|it| read_greeting(it, reply))
                .transpose()?;
        }
    }
    under_way
        .into_iter()
        .try_for_each(|it| read_greeting(it, reply).map(drop))
}

/// How often a client asks the kernel for a route, or changes what is steered.
fn host_requests(bench: &Bench, driver: &str, count: usize) -> Result<f64> {
    let trace = tempfile::NamedTempFile::new()?;
    let client = accelerated(driver, server::executable());
    let mut strace = Command::new("strace");
    strace.args(["-yy", "-e", "trace=sendto,sendmsg,setsockopt,bpf", "-o"]);
    strace.arg(trace.path()).arg(client.get_program());
    strace.args(client.get_args()).arg("serve");
    connect(
        bench,
        strace,
        Dialogue {
            count,
            reply: false,
        },
    )?;
    let marks = ["<NETLINK", "bpf(", "SO_ATTACH_FILTER"];
    let is_request = |line: &&str| marks.iter().any(|mark| line.contains(mark));
    match std::fs::read_to_string(&trace)?
        .lines()
        .filter(is_request)
        .count()
    {
        0 => Err("strace did not see even the requests of the set-up".into()),
        requests => Ok(requests as f64),
    }
}
