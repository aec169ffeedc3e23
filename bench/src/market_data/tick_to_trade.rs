//! From a multicast tick to the TCP order that answers it, as the exchange sees it.

use std::io;
use std::net::{TcpListener, TcpStream};
use std::time::{Duration, Instant};

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use sidewire_lab::echo::Latencies;
use sidewire_tests::TIME_LIMIT;

use super::exchange::Publisher;
use super::{Contender, Tick};
use crate::frame::{Report, Rounds, Row, Unit};
use crate::{Bench, Benchmark, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "tick-to-trade",
    title: "Tick to trade",
    run,
};

/// How a feed runs. Its last tick in each cycle is answered.
struct Pace {
    name: &'static str,
    cycle: Duration,
    /// Ticks in a cycle, and the time between them.
    ticks: u32,
    gap: Duration,
}

const PACES: [Pace; 2] = [
    Pace {
        name: "sparse",
        cycle: Duration::from_micros(400),
        ticks: 2,
        gap: Duration::from_micros(200),
    },
    Pace {
        name: "bursty",
        cycle: Duration::from_micros(500),
        ticks: 16,
        gap: Duration::ZERO,
    },
];
const WARM_UP_ORDERS: usize = 50;

type Turn = Vec<Latencies>;

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let mut contenders = vec![Contender::BlockingKernel, Contender::SpinningKernel];
    contenders.extend(Contender::accelerated(bench));
    let results = bench.in_turn(&contenders, |&it| take_turn(bench, it))?;
    let all: Vec<_> = contenders.into_iter().zip(results).collect();
    (0..PACES.len()).for_each(|pace| add_rows(report, &all, pace));
    Ok(())
}

fn add_rows(report: &mut Report, all: &[(Contender<'_>, Rounds<Turn>)], pace: usize) {
    let (name, unit) = (PACES[pace].name, Unit::MICROSECONDS);
    let mut series = Vec::new();
    for (contender, rounds) in all {
        let (driver, manner) = (contender.driver().unwrap_or("kernel"), contender.manner());
        // One turn is too short for a tail.
        let pooled = Latencies::pooled(rounds.iter().map(|turn| &turn[pace]));
        for percent in [50.0, 99.0, 99.9] {
            let measure = format!("{name}, {manner}: p{percent}");
            report.add(Row::new(measure, driver, pooled.percentile(percent), unit));
        }
        series.push((contender.to_string(), pooled));
        for (baseline, theirs) in all.iter().take(2).filter(|_| contender.driver().is_some()) {
            let measure = format!("{name}, {manner}: p50 to {baseline}");
            let median = |turn: &Turn| turn[pace].percentile(50.0);
            let row = Row::ratio(measure, driver, [rounds, theirs], unit, median);
            report.add(match baseline {
                Contender::BlockingKernel => row.at_most(0.55),
                _ => row,
            });
        }
    }
    report.plot_percentiles(name, &format!("Tick to trade, {name} feed"), &series);
}

/// Each turn has a fresh trader, so that none spins or holds the interface during another's.
fn take_turn(bench: &Bench, contender: Contender<'_>) -> Result<Turn> {
    let (near, far) = (&bench.lab.near, &bench.lab.far);
    let listener = far.run(|| TcpListener::bind((far.ipv4(), 0)))?;
    set_socket_timeout(&listener, Timeout::Recv, Some(TIME_LIMIT))?;
    let mut command = contender.command(bench);
    let trader = near.spawn(command.args(["trade", &listener.local_addr()?.to_string()]))?;
    let (orders, _) = listener.accept()?;
    orders.set_nonblocking(true)?;
    let mut publisher = Publisher::new(far)?;
    (0..WARM_UP_ORDERS).try_for_each(|_| publisher.time_an_order(&orders).map(drop))?;
    let turn = contender.checked(bench, || {
        let each = |pace| run_feed(bench, pace, &mut publisher, &orders);
        Ok(far.run(|| PACES.iter().map(each).collect::<io::Result<_>>())?)
    })?;
    // A reset leaves nothing to be sent again into the next turn.
    rustix::net::connect_unspec(&orders)?;
    publisher.publish(Tick::CLOSE)?;
    match trader.wait(TIME_LIMIT)? {
        Some(status) if status.success() => Ok(turn),
        status => Err(format!("the trader of {contender} ended with {status:?}").into()),
    }
}

fn run_feed(
    bench: &Bench,
    pace: &Pace,
    publisher: &mut Publisher,
    orders: &TcpStream,
) -> io::Result<Latencies> {
    bench.cores.peer.enter()?;
    let spin_until = |time| while Instant::now() < time {};
    let (end, mut times) = (Instant::now() + bench.turn, Vec::new());
    while times.is_empty() || Instant::now() < end {
        let start = Instant::now();
        for sent in 1..pace.ticks {
            publisher.publish(Tick::FAIR_PRICE)?;
            spin_until(start + pace.gap * sent);
        }
        times.push(publisher.time_an_order(orders)?);
        spin_until(start + pace.cycle);
    }
    Ok(times.into_iter().collect())
}
