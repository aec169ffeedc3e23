//! Reading a burst of ticks that arrived while the program was busy elsewhere.

use std::io::{self, BufRead, BufReader, ErrorKind, Write};
use std::process::Stdio;
use std::time::{Duration, Instant};

use sidewire_lab::echo::Latencies;
use sidewire_tests::TIME_LIMIT;

use super::exchange::Publisher;
use super::{Contender, Tick};
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "multicast-burst",
    title: "Reading a queued burst of 64-byte multicast datagrams",
    run,
};

/// As many as a receive buffer of the default size holds.
const BURST: u32 = 250;

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut contenders = vec![Contender::BlockingKernel];
    contenders.extend(Contender::accelerated(bench));
    let rates = bench.in_turn(&contenders, |&it| take_turn(bench, it))?;
    for (contender, ours) in contenders.iter().zip(&rates).skip(1) {
        let measure = format!("recv rate, {}, to the kernel's", contender.manner());
        let (driver, unit) = (contender.driver().unwrap_or_default(), Unit("million/s"));
        report.add(Row::ratio(measure, driver, [ours, &rates[0]], unit, |&it| it).at_least(4.0));
    }
    Ok(())
}

/// The rate in the turn's median burst, in millions a second.
fn take_turn(bench: &Bench, contender: Contender<'_>) -> Result<f64> {
    let (near, far) = (&bench.lab.near, &bench.lab.far);
    let mut command = contender.command(bench);
    command.stdin(Stdio::piped()).stdout(Stdio::piped());
    let mut reader = near.spawn(command.arg("drain"))?;
    let mut input = reader.stdin.take().ok_or("it has no input")?;
    let mut output = BufReader::new(reader.stdout.take().ok_or("it has no output")?).lines();
    let mut answer = || output.next().ok_or(ErrorKind::UnexpectedEof)?;
    answer()?;
    let mut publisher = Publisher::new(far)?;
    let time_bursts = || -> io::Result<Latencies> {
        bench.cores.peer.enter()?;
        let (end, mut times) = (Instant::now() + bench.turn / 2, Vec::new());
        while times.is_empty() || Instant::now() < end {
            (0..BURST).try_for_each(|_| publisher.publish(Tick::FAIR_PRICE).map(drop))?;
            input.write_all(format!("{BURST}\n").as_bytes())?;
            let nanoseconds = answer()?.parse().map_err(io::Error::other)?;
            times.push(Duration::from_nanos(nanoseconds));
        }
        Ok(times.into_iter().collect())
    };
    let times = contender.checked(bench, || Ok(far.run(time_bursts)?))?;
    drop(input);
    reader.wait(TIME_LIMIT)?;
    Ok(f64::from(BURST) / times.percentile(50.0))
}
