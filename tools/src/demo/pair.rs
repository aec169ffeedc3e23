//! The echo program and its client on loopback, each on a core of its own.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr};
use std::process::{Command, Stdio};
use std::time::Duration;

use rustix::net::netlink::SOCK_DIAG;
use sidewire_host::netlink::{Message, Request, Socket};
use sidewire_lab::Process;
use sidewire_lab::echo::{Core, Cores, Latencies};

use crate::shared_memory::SOCK_DIAG_BY_FAMILY;

pub(super) const ADDRESS: Ipv4Addr = Ipv4Addr::LOCALHOST;

const TCP_ESTABLISHED: u32 = 1;
const INET_DIAG_INFO: u16 = 2;
/// Where `struct tcp_info` has `tcpi_data_segs_in` and `tcpi_data_segs_out`.
const DATA_SEGMENTS: [usize; 2] = [152, 156];

/// What a stretch of round trips showed.
pub(super) struct Turn {
    pub(super) latencies: Latencies,
    /// The segments with data that the kernel carried for the connection meanwhile.
    pub(super) segments: u64,
}

/// Dropping it ends both programs.
pub(super) struct Pair {
    client: Process,
    _server: Process,
    port: u16,
}

impl Pair {
    /// `program` makes a command that runs `sidewire`.
    pub(super) fn start(cores: Cores, program: impl Fn() -> Command) -> io::Result<Self> {
        let start = |core: Core, role: &str, address: String| {
            let mut command = program();
            command.args(["demo", role, &address]);
            command.stdin(Stdio::piped()).stdout(Stdio::piped());
            Process::spawn(core.pin(command.env_remove("LD_PRELOAD")))
        };
        let mut server = start(cores.server, "--serve", ADDRESS.to_string())?;
        let address: SocketAddr = read_line(&mut server)?.parse().map_err(io::Error::other)?;
        let mut pair = Self {
            client: start(cores.peer, "--ask", address.to_string())?,
            _server: server,
            port: address.port(),
        };
        // The kernel has no counts before the client has connected.
        pair.time(Duration::ZERO)?;
        Ok(pair)
    }

    pub(super) fn turn(&mut self, length: Duration) -> io::Result<Turn> {
        let before = self.data_segments()?;
        Ok(Turn {
            latencies: self.time(length)?,
            segments: self.data_segments()? - before,
        })
    }

    fn time(&mut self, length: Duration) -> io::Result<Latencies> {
        let stdin = self.client.stdin.as_mut().ok_or(ErrorKind::BrokenPipe)?;
        writeln!(stdin, "{}", length.as_millis())?;
        let line = read_line(&mut self.client)?;
        let times = line.split_whitespace().map(str::parse);
        let times = times.map(|time| time.map(Duration::from_nanos).map_err(io::Error::other));
        times.collect()
    }

    /// In both directions, by the kernel's own count for the server's socket. The host's totals
    /// would not do, since other programs may share its loopback.
    fn data_segments(&self) -> io::Result<u64> {
        // `struct inet_diag_req_v2`. A dump keeps to its source port.
        let mut header = [0; 56];
        let extensions = 1 << (INET_DIAG_INFO - 1);
        header[..3].copy_from_slice(&[libc::AF_INET as u8, libc::IPPROTO_TCP as u8, extensions]);
        header[4..8].copy_from_slice(&(1_u32 << TCP_ESTABLISHED).to_ne_bytes());
        header[8..10].copy_from_slice(&self.port.to_be_bytes());
        let request = Request::dump(SOCK_DIAG_BY_FAMILY, &header);
        let counts = Socket::open_ordinary(Some(SOCK_DIAG))?.request(&request, segments_of)?;
        let count = counts.into_iter().reduce(|one, other| one + other);
        count.ok_or_else(|| io::Error::other("the kernel has no count for its connection"))
    }
}

/// Reads a `struct inet_diag_msg`, if its source is our address.
fn segments_of(message: Message<'_>) -> Option<u64> {
    let (fields, attributes) = message.split::<72>()?;
    let info = attributes.bytes(INET_DIAG_INFO)?;
    let count = |at: usize| {
        Some(u64::from(u32::from_ne_bytes(
            *info.get(at..)?.first_chunk()?,
        )))
    };
    let [received, sent] = DATA_SEGMENTS.map(count);
    (fields[8..12] == ADDRESS.octets()).then_some(received? + sent?)
}

/// Each program writes a line only when one is awaited, so no read goes past it.
fn read_line(program: &mut Process) -> io::Result<String> {
    let stdout = program.stdout.as_mut().ok_or(ErrorKind::BrokenPipe)?;
    let line = BufReader::new(stdout).lines().next();
    line.ok_or_else(|| io::Error::other("it ended"))?
}
