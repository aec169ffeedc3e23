//! One busy connection among many idle ones, all in one epoll set.

use std::io;
use std::net::TcpStream;

use sidewire_lab::echo::{Latencies, Protocol};
use sidewire_tests::wait_until;

use crate::contender::Contender;
use crate::frame::{Report, Row, Unit};
use crate::{Bench, Benchmark, Result};

pub(crate) const BENCHMARK: Benchmark = Benchmark {
    name: "idle-crowd",
    title: "One busy connection among idle ones",
    run,
};

/// Below the listener's backlog. A SYN that finds that full is repeated only after a second.
const BATCH: usize = 100;

fn run(bench: &Bench, report: &mut Report) -> Result<()> {
    let crowd = bench.size(10_000, 50);
    for driver in &bench.drivers {
        let results = bench.in_turn(&[crowd, 0], |&idle| take_turn(bench, driver, idle))?;
        let measure = format!("TCP p50 among {crowd} to alone");
        let (sides, unit) = ([&results[0], &results[1]], Unit::MICROSECONDS);
        report.add(Row::ratio(measure, driver, sides, unit, |it| it.percentile(50.0)).at_most(1.1));
    }
    Ok(())
}

fn take_turn(bench: &Bench, driver: &str, idle: usize) -> Result<Latencies> {
    let contender = Contender::Epoll(driver);
    // The server's resets end these, so they must outlive it.
    let mut crowd = Vec::new();
    let mut session = contender.start(bench, Protocol::Tcp)?;
    let address = session.address();
    while crowd.len() < idle {
        let batch = (0..BATCH.min(idle - crowd.len())).map(|_| TcpStream::connect(address));
        crowd.extend(
            bench
                .lab
                .far
                .run(|| batch.collect::<io::Result<Vec<_>>>())?,
        );
        wait_until("all are accepted", || {
            session
                .ask_server()
                .is_ok_and(|count| count > crowd.len() as u64)
        });
    }
    Ok(contender.take_turn(bench, &mut session)?.latencies)
}
