//! A transfer over a link that loses packets, and over a long one, beside the kernel's; and
//! the memory that a flood of SYNs takes.

use std::io::{self, Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::thread::sleep;
use std::time::{Duration, Instant};

use sidewire_tests::{Lab, Loss, Phantom, Program, TIME_LIMIT};

use crate::application::{Carrier, Comparison};
use crate::c_library::reset_on_close;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result, server};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "bad-link",
    title: "One stream on a bad link",
    run: |bench, report| {
        lossy(bench, report)?;
        long(bench, report)?;
        let mut drivers = bench.drivers.iter();
        drivers.try_for_each(|driver| flood(bench, driver, report))
    },
};

const PORT: u16 = 7000;
const MIB: u64 = 1 << 20;
const BLOCK: usize = 128 << 10;
const ROUND_TRIP: Duration = Duration::from_millis(20);
/// A turn takes up to a second, so there are fewer than in other benchmarks.
const MOST_ROUNDS: u32 = 5;

/// What the near host sends, and what it receives.
type Lengths = [u64; 2];

fn directions(length: u64) -> [(&'static str, Lengths); 2] {
    [("sending", [length, 0]), ("receiving", [0, length])]
}

fn in_lab(bench: &Bench, lab: Lab) -> Bench {
    Bench {
        vma: None,
        lab,
        drivers: bench.drivers.clone(),
        rounds: bench.rounds.min(MOST_ROUNDS),
        ..*bench
    }
}

/// Without offloads, so that each loss is one segment.
fn lossy(bench: &Bench, report: &mut Report) -> Result<()> {
    let bench = &in_lab(bench, sidewire_tests::lab());
    bench.lab.set_offloads(false)?;
    let sizes = [(1, 2 * MIB), (3, 2 * MIB), (10, MIB / 4)];
    for &(percent, length) in bench.size(&sizes[..], &[(3, MIB / 8)]) {
        for (direction, lengths) in directions(length) {
            let [inbound, outbound] = lengths.map(|length| percent * u32::from(length > 0));
            let loss = Loss::start(&bench.lab.far, inbound, outbound);
            let turns = Comparison::run(bench, |carrier| transfer(bench, carrier, lengths))?;
            loss.end();
            let measure = format!("{direction} {} KiB at {percent}% loss", length >> 10);
            let aim = |row: Row| if inbound == 3 { row.at_most(3.0) } else { row };
            turns.report(report, (&measure, Unit("ms")), |time| time * 1e3, aim);
        }
    }
    Ok(())
}

fn long(bench: &Bench, report: &mut Report) -> Result<()> {
    let bench = &in_lab(bench, Lab::with_round_trip(ROUND_TRIP)?);
    let length = bench.size(64 * MIB, MIB / 2);
    for (direction, lengths) in directions(length) {
        let turns = Comparison::run(bench, |carrier| transfer(bench, carrier, lengths))?;
        let measure = format!("{direction} at a round trip of {ROUND_TRIP:?}");
        let rate = |time: &f64| length as f64 * 8e-6 / time;
        turns.report(report, (&measure, Unit("Mbit/s")), rate, |row| {
            row.at_least(0.8)
        });
    }
    Ok(())
}

fn flood(bench: &Bench, driver: &str, report: &mut Report) -> Result<()> {
    let bench = &in_lab(bench, sidewire_tests::lab());
    let (server, count) = (
        start(bench, Some(driver), [0, 0]),
        bench.size(100_000, 1000),
    );
    let resident = || server.memory("VmRSS").ok_or("the server has ended");
    let before = resident()?;
    Phantom::new(&bench.lab, PORT).flood(count, || sleep(Duration::from_millis(10)));
    let growth = resident()?.saturating_sub(before) as f64 / 1024.0;
    let measure = format!("memory gained from {count} SYNs");
    report.add(Row::new(measure, driver, growth, Unit("MiB")).at_most(8.0));
    talk_to(server, &bench.lab, [0, 0]).map(drop)
}

/// The seconds from the request to the last byte, on a new connection.
fn transfer(bench: &Bench, carrier: Carrier<'_>, lengths: Lengths) -> Result<f64> {
    let lab = &bench.lab;
    // Otherwise a kernel starts each connection with what it learnt from the last.
    for host in [&lab.near, &lab.far] {
        host.run(|| std::fs::write("/proc/sys/net/ipv4/tcp_no_metrics_save", "1"))?;
    }
    talk_to(start(bench, carrier, lengths), lab, lengths)
}

fn start(bench: &Bench, carrier: Carrier<'_>, lengths: Lengths) -> Program {
    let (lab, mut command) = (&bench.lab, server::command(carrier));
    command.args(["stream", &format!("{}:{PORT}", lab.near.ipv4())]);
    command.args(lengths.map(|length| length.to_string()));
    let server = Program::start(&lab.near, bench.cores.server.pin(&mut command));
    server.wait_for_output("ready\n");
    server
}

fn talk_to(server: Program, lab: &Lab, lengths: Lengths) -> Result<f64> {
    let (time, _stream) = lab
        .far
        .run(|| {
            let mut stream = TcpStream::connect((lab.near.ipv4(), PORT))?;
            stream.set_read_timeout(Some(TIME_LIMIT))?;
            stream.set_nodelay(true)?;
            receive(&mut stream, 1)?;
            let start = Instant::now();
            send(&mut stream, 1 + lengths[1])?;
            receive(&mut stream, 1 + lengths[0])?;
            let time = start.elapsed();
            stream.shutdown(Shutdown::Write)?;
            reset_on_close(&stream).and(Ok((time, stream)))
        })
        .map_err(|error| format!("{error}\n{}", server.stderr()))?;
    server.succeed();
    Ok(time.as_secs_f64())
}

/// The near host's program.
#[derive(clap::Args)]
pub(crate) struct Stream {
    address: SocketAddr,
    to_send: u64,
    to_receive: u64,
}

impl Stream {
    pub(crate) fn serve(&self) -> io::Result<()> {
        let listener = TcpListener::bind(self.address)?;
        println!("ready");
        let mut stream = listener.accept()?.0;
        stream.set_nodelay(true)?;
        send(&mut stream, 1)?;
        receive(&mut stream, 1 + self.to_receive)?;
        send(&mut stream, 1 + self.to_send)?;
        stream.read_to_end(&mut Vec::new())?;
        reset_on_close(&stream)
    }
}

fn blocks(length: u64) -> impl Iterator<Item = usize> {
    let starts = (0..length).step_by(BLOCK);
    starts.map(move |start| BLOCK.min((length - start) as usize))
}

fn send(stream: &mut TcpStream, length: u64) -> io::Result<()> {
    let block = vec![0; BLOCK];
    blocks(length).try_for_each(|size| stream.write_all(&block[..size]))
}

fn receive(stream: &mut TcpStream, length: u64) -> io::Result<()> {
    let mut block = vec![0; BLOCK];
    blocks(length).try_for_each(|size| stream.read_exact(&mut block[..size]))
}
