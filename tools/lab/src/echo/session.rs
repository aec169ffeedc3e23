//! One echo server and its peer, each on a core of its own.

use std::io::{self, BufRead, BufReader, ErrorKind};
use std::net::SocketAddr;
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::retry_on_intr;

use super::peer::{Peer, TIMEOUT};
use super::{Cores, Latencies, Protocol};
use crate::error::{During, Error};
use crate::{Counters, Lab, Process};

/// Resolves neighbours, faults pages in and lets TCP settle on delayed ACKs.
const WARM_UP: Duration = Duration::from_millis(20);

/// What a stretch of round trips showed.
#[derive(Debug)]
pub struct Turn {
    pub latencies: Latencies,
    /// What the server's host carried meanwhile.
    pub counters: Counters,
}

/// A warmed-up server and peer. Dropping it ends both.
pub struct Session<'a> {
    lab: &'a Lab,
    cores: Cores,
    address: SocketAddr,
    peer: Peer,
    server: Process,
}

impl<'a> Session<'a> {
    /// `server` must [`announce`](super::announce) its address and then echo.
    pub fn start(
        lab: &'a Lab,
        cores: Cores,
        protocol: Protocol,
        mut server: Command,
    ) -> Result<Self, Error> {
        server.stdin(Stdio::piped()).stdout(Stdio::piped());
        cores.server.pin(&mut server);
        let mut server = lab
            .near
            .spawn(&mut server)
            .during("start the echo server")?;
        let address: SocketAddr = read_value(&mut server).during("start the echo server")?;
        let peer = lab.far.run(|| Peer::connect(protocol, address));
        let mut session = Self {
            lab,
            cores,
            address,
            peer: peer.during("connect to the echo server")?,
            server,
        };
        session.turn(WARM_UP)?;
        Ok(session)
    }

    /// Makes round trips, one after another, for `length`.
    pub fn turn(&mut self, length: Duration) -> Result<Turn, Error> {
        let (peer, cores) = (&mut self.peer, self.cores);
        let before = self.lab.near.counters()?;
        let latencies = self.lab.far.run(|| time_round_trips(peer, cores, length));
        Ok(Turn {
            latencies: latencies.during("exchange a message with the echo server")?,
            counters: self.lab.near.counters()? - before,
        })
    }

    /// Where the server listens.
    pub fn address(&self) -> SocketAddr {
        self.address
    }

    pub fn server(&self) -> &Process {
        &self.server
    }

    /// Writes a line to the server's standard input, and reads the number that it answers.
    pub fn ask_server(&mut self) -> Result<u64, Error> {
        let stdin = self
            .server
            .stdin
            .as_ref()
            .ok_or(ErrorKind::BrokenPipe.into());
        stdin
            .and_then(|stdin| Ok(rustix::io::write(stdin, b"\n")?))
            .and_then(|_| read_value(&mut self.server))
            .during("ask the echo server")
    }
}

/// Lets the server end by itself. Were it killed with a connection open, sidewire's
/// guardian would tell the peer through the kernel, during some later turn.
impl Drop for Session<'_> {
    fn drop(&mut self) {
        if self.peer.hang_up() {
            let _ = self.server.wait(TIMEOUT);
        }
    }
}

fn time_round_trips(peer: &mut Peer, cores: Cores, length: Duration) -> io::Result<Latencies> {
    cores.peer.enter()?;
    let mut times = vec![peer.round_trip(cores.peer_waiting())?];
    let start = Instant::now();
    while start.elapsed() < length {
        times.push(peer.round_trip(cores.peer_waiting())?);
    }
    Ok(times.into_iter().collect())
}

/// The server writes a line only when one is awaited, so no read goes past it.
fn read_value<T: std::str::FromStr>(server: &mut Process) -> io::Result<T> {
    let stdout = server.stdout.as_mut().ok_or(ErrorKind::BrokenPipe)?;
    let timeout = Timespec::try_from(TIMEOUT).map_err(io::Error::other)?;
    if retry_on_intr(|| poll(&mut [PollFd::new(stdout, PollFlags::IN)], Some(&timeout)))? == 0 {
        return Err(ErrorKind::TimedOut.into());
    }
    let line = BufReader::new(stdout).lines().next();
    let line = line.ok_or_else(|| io::Error::other("it ended"))??;
    line.parse()
        .map_err(|_| io::Error::other(format!("it wrote {line:?}")))
}
