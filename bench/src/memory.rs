//! The resident memory of a process at rest, and of each idle connection.

use std::io::{self, Read, Write};
use std::net::{SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::Duration;

use sidewire_tests::{Program, Protocol};

use crate::application::check_way;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "memory",
    title: "Memory",
    run: |bench, report| {
        let mut drivers = bench.drivers.iter();
        drivers.try_for_each(|driver| measure(bench, driver, report))
    },
};

const PORT: u16 = 7000;
/// What each connection carries in each direction, which makes its buffers grow.
const TRAFFIC: usize = 32 << 10;
/// Buffers that have grown shrink once their connection is idle.
const REST: Duration = Duration::from_millis(1500);

/// Echoes once on each connection, and keeps it.
#[derive(clap::Args)]
pub(crate) struct Subject {
    address: SocketAddr,
}

impl Subject {
    pub(crate) fn run(self) -> Result<()> {
        let (mut kept, mut bytes) = (Vec::new(), [0; TRAFFIC]);
        for stream in TcpListener::bind(self.address)?.incoming() {
            let mut stream = stream?;
            stream.set_nodelay(true)?;
            stream.read_exact(&mut bytes)?;
            stream.write_all(&bytes)?;
            kept.push(stream);
        }
        Ok(())
    }
}

fn measure(bench: &Bench, driver: &str, report: &mut Report) -> Result<()> {
    let (near, count) = (&bench.lab.near, bench.size(3000, 20));
    let address = SocketAddr::from((near.ipv4(), PORT));
    let mut command = server::command(Some(driver));
    let server = Program::start(near, command.args(["memory", &address.to_string()]));
    server.wait_for_port(Protocol::Tcp, PORT);

    let (before, mut peers) = (near.counters()?, Vec::new());
    let mut kibibytes_with = |more: usize| -> Result<f64> {
        let visits = || {
            (0..more)
                .map(|_| visit(address))
                .collect::<io::Result<Vec<_>>>()
        };
        peers.extend(bench.lab.far.run(visits)?);
        sleep(bench.size(REST, Duration::ZERO));
        resident_kibibytes(&server).ok_or("the server's memory cannot be read".into())
    };
    let (at_rest, with_all) = (kibibytes_with(1)?, kibibytes_with(count)?);
    check_way(Some(driver), near.counters()? - before)?;

    let each = (with_all - at_rest) / count as f64;
    report.add(Row::new("a process at rest", driver, at_rest / 1024.0, Unit("MiB")).at_most(32.0));
    report.add(Row::new("an idle connection", driver, each, Unit("KiB")).at_most(16.0));
    // A reset leaves nothing for the next server's kernel to see.
    peers.iter().try_for_each(rustix::net::connect_unspec)?;
    Ok(())
}

fn visit(server: SocketAddr) -> io::Result<TcpStream> {
    let (mut stream, mut bytes) = (TcpStream::connect(server)?, [0; TRAFFIC]);
    stream.set_nodelay(true)?;
    stream.write_all(&bytes)?;
    stream.read_exact(&mut bytes).map(|()| stream)
}

/// Huge pages are counted apart from the rest.
fn resident_kibibytes(program: &Program) -> Option<f64> {
    let status = program.proc_file("status");
    let field = |name| kibibytes_in(&status, name);
    Some(field("VmRSS:")? + field("HugetlbPages:").unwrap_or(0.0))
}

/// A size in the text of a `/proc` file such as `status`.
pub(crate) fn kibibytes_in(file: &str, field: &str) -> Option<f64> {
    let rest = file.lines().find_map(|line| line.strip_prefix(field))?;
    rest.split_whitespace().next()?.parse().ok()
}
