//! This executable as an ordinary blocking client or server, and the lines by which it is directed.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::str::FromStr;
use std::time::{Duration, Instant};

use sidewire_lab::echo::{Core, Latencies, MESSAGE_LENGTH, announce};
use sidewire_tests::{Program, wait_until};

use super::contender::{Contender, LOOPBACK, start};
use crate::{Bench, Result, server};

#[derive(clap::Subcommand)]
pub(crate) enum Subject {
    /// For each line `MICROSECONDS`, make round trips that long, and print a `Timing`
    Ask {
        server: SocketAddr,
        /// Open a connection for each
        #[arg(long)]
        reconnect: bool,
    },
    /// Echo one message on each connection, and close it
    AnswerOnce,
    /// Keep connections. For each line `NEW COUNT LENGTH`, open that many, and then make `COUNT`
    /// round trips of `LENGTH` bytes on each of the last that were opened
    Hold {
        /// Without it, be the server
        server: Option<SocketAddr>,
    },
}

impl Subject {
    pub(crate) fn run(self) -> Result<()> {
        match self {
            Self::Ask { server, reconnect } => match reconnect {
                true => time(|message| ask_once(server, message)),
                false => {
                    let stream = without_delay(TcpStream::connect(server)?)?;
                    time(|message| ask(&stream, message))
                }
            },
            Self::AnswerOnce => {
                let mut message = [0; MESSAGE_LENGTH];
                let listener = listen()?;
                loop {
                    answer(&listener.accept()?.0, &mut message)?;
                }
            }
            Self::Hold { server: Some(it) } => hold(|| TcpStream::connect(it), ask),
            Self::Hold { server: None } => {
                let listener = listen()?;
                hold(|| Ok(listener.accept()?.0), answer)
            }
        }
    }
}

fn listen() -> io::Result<TcpListener> {
    let listener = TcpListener::bind((LOOPBACK, 0))?;
    announce(listener.local_addr()?)?;
    Ok(listener)
}

fn without_delay(stream: TcpStream) -> io::Result<TcpStream> {
    stream.set_nodelay(true).map(|()| stream)
}

fn ask(mut stream: &TcpStream, message: &mut [u8]) -> io::Result<()> {
    stream.write_all(message)?;
    stream.read_exact(message)
}

fn answer(mut stream: &TcpStream, message: &mut [u8]) -> io::Result<()> {
    stream.read_exact(message)?;
    stream.write_all(message)
}

/// Lets the server close first, so that TIME-WAIT holds none of the client's ports.
fn ask_once(server: SocketAddr, message: &mut [u8]) -> io::Result<()> {
    let mut stream = TcpStream::connect(server)?;
    ask(&stream, message)?;
    stream.read(&mut [0]).map(drop)
}

fn time(mut round_trip: impl FnMut(&mut [u8]) -> io::Result<()>) -> Result<()> {
    let mut serial = 0_u64;
    for line in io::stdin().lines() {
        let length = Duration::from_micros(line?.parse()?);
        let (mut times, mut elapsed, start) = (Vec::new(), Duration::ZERO, Instant::now());
        while times.is_empty() || elapsed < length {
            serial += 1;
            let mut request = [0; MESSAGE_LENGTH];
            request.as_chunks_mut().0.fill(serial.to_be_bytes());
            let (mut message, sent) = (request, Instant::now());
            round_trip(&mut message)?;
            let answered = Instant::now();
            if message != request {
                return Err("a reply differs from its request".into());
            }
            times.push(answered - sent);
            elapsed = answered - start;
        }
        let times: Latencies = times.into_iter().collect();
        let (count, median) = (times.count(), times.percentile(50.0));
        println!("{count} {median} {}", elapsed.as_secs_f64());
    }
    Ok(())
}

fn hold(
    mut open: impl FnMut() -> io::Result<TcpStream>,
    exchange: fn(&TcpStream, &mut [u8]) -> io::Result<()>,
) -> Result<()> {
    let (mut streams, mut newest, mut buffer) = (Vec::new(), 0, Vec::new());
    for line in io::stdin().lines() {
        let [new, count, length]: [usize; 3] = numbers(&line?)?;
        if new > 0 {
            newest = streams.len();
        }
        for _ in 0..new {
            streams.push(without_delay(open()?)?);
        }
        buffer.resize(length.max(buffer.len()), 1);
        for stream in &streams[newest..] {
            (0..count).try_for_each(|_| exchange(stream, &mut buffer[..length]))?;
        }
        println!("done");
    }
    Ok(())
}

fn numbers<T: FromStr, const N: usize>(line: &str) -> Result<[T; N]> {
    let numbers: Option<Vec<T>> = line.split(' ').map(|it| it.parse().ok()).collect();
    let numbers = numbers.and_then(|it| it.try_into().ok());
    Ok(numbers.ok_or_else(|| format!("{line:?} is not {N} numbers"))?)
}

/// What a stretch of round trips showed.
pub(super) struct Timing {
    pub(super) count: u64,
    /// In microseconds.
    pub(super) median: f64,
    /// Round trips a second.
    pub(super) rate: f64,
}

impl Timing {
    pub(super) fn parse(line: &str) -> Result<Self> {
        let [count, median, seconds]: [f64; 3] = numbers(line)?;
        Ok(Self {
            count: count as u64,
            median,
            rate: count / seconds,
        })
    }
}

/// This executable, running in one of its roles.
pub(super) struct Running {
    pub(super) program: Program,
    lines_read: usize,
}

impl Running {
    pub(super) fn start(bench: &Bench, contender: Contender, core: Core, role: &str) -> Self {
        let mut command = contender.command(server::executable());
        command.arg("serve").args(role.split(' '));
        Self {
            program: start(bench, core, &mut command),
            lines_read: 0,
        }
    }

    /// Waits for the next line that it prints.
    pub(super) fn read_line(&mut self) -> Result<String> {
        let mut line = None;
        wait_until("the program answers", || {
            let ended = !matches!(self.program.process.wait(Duration::ZERO), Ok(None));
            let stdout = self.program.stdout();
            let next = stdout.split_inclusive('\n').nth(self.lines_read);
            line = next.and_then(|it| it.strip_suffix('\n')).map(String::from);
            line.is_some() || ended
        });
        self.lines_read += 1;
        Ok(line.ok_or_else(|| format!("a program ended early: {}", self.program.stderr()))?)
    }
}
