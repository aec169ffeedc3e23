//! Debian's own clients and servers, both under the same contender.

use std::process::Command;

use sidewire_tests::{Program, Protocol};

use super::contender::{
    Contender, LONGEST_SEGMENT, LOOPBACK, RING, Segments, Turns, start, with_data_segments,
};
use super::postgres::Cluster;
use crate::frame::{Report, Unit};
use crate::{Bench, Result, redis, throughput};

const PORT: u16 = 7000;

pub(super) fn iperf3(bench: &Bench, report: &mut Report) -> Result<()> {
    let bytes: u64 = bench.size(1536 << 20, 512 << 20);
    let turns = Turns::take(bench.rounds, |contender| {
        let server = serve(bench, contender, "iperf3 --server --one-off --port");
        let line = format!("iperf3 --json --client {LOOPBACK} --port {PORT} --bytes {bytes}");
        let client = command(contender, &line);
        let summary = run_client(bench, contender, client, bytes / LONGEST_SEGMENT)?;
        server.succeed();
        throughput::gigabits_in(&summary)
    })?;
    let row = turns.ratio("one stream of iperf3", RING, Unit("Gbit/s"));
    report.add(row.at_least(2.0));
    Ok(())
}

pub(super) fn redis(bench: &Bench, report: &mut Report) -> Result<()> {
    let requests = bench.size(20_000, 4000);
    let turns = Turns::take(bench.rounds, |contender| {
        let _server = serve(bench, contender, "redis-server --save --port");
        let client = |test, count| {
            format!("redis-benchmark --csv -h {LOOPBACK} -p {PORT} -c 1 -t {test} -n {count}")
        };
        sidewire_tests::run(&bench.lab.near, &client("set", 1));
        let client = command(contender, &client("get", requests));
        redis::rate_in(&run_client(bench, contender, client, 2 * requests)?)
    })?;
    let row = turns.ratio("redis GET, one client", RING, Unit("requests/s"));
    report.add(row.at_least(5.0));
    Ok(())
}

pub(super) fn pgbench(bench: &Bench, report: &mut Report) -> Result<()> {
    let cluster = Cluster::create(bench)?;
    let compare = |measure, rounds, clients: u64, each: u64| -> Result<_> {
        let turns = Turns::take(rounds, |contender| {
            let _server = cluster.serve(contender);
            let line = format!("pgbench --select-only --no-vacuum -c {clients} -t {each}");
            let client = cluster.command(contender, &line);
            transactions_in(&run_client(bench, contender, client, 2 * clients * each)?)
        })?;
        Ok(turns.ratio(measure, RING, Unit("transactions/s")))
    };
    let (measure, each) = ("pgbench, select only, one client", bench.size(3000, 2000));
    report.add(compare(measure, bench.rounds, 1, each)?.at_least(1.3));
    // Its turns are the longest, and it has no target.
    let rounds = bench.rounds.div_ceil(3);
    let measure = "the same with 8 clients, whose backends share a core";
    report.add(compare(measure, rounds, 8, bench.size(2000, 800))?);
    Ok(())
}

fn transactions_in(summary: &str) -> Result<f64> {
    let rest = summary.lines().find_map(|line| line.strip_prefix("tps = "));
    let rate = rest.and_then(|it| it.split(' ').next());
    Ok(rate.ok_or("pgbench gave no rate")?.parse()?)
}

/// `line` ends with the option that names the port.
fn serve(bench: &Bench, contender: Contender, line: &str) -> Program {
    let mut command = command(contender, &format!("{line} {PORT}"));
    let server = start(bench, bench.cores.server, &mut command);
    server.wait_for_port(Protocol::Tcp, PORT);
    server
}

/// Runs a client whose traffic takes at least `sent` segments, and returns what it printed.
///
/// A connection is the kernel's until it has shown that it is busy, and the client's figure
/// includes that start. It is a larger share of a smoke run's short turn.
fn run_client(
    bench: &Bench,
    contender: Contender,
    mut client: Command,
    sent: u64,
) -> Result<String> {
    let run = || Ok(start(bench, bench.cores.peer, &mut client).succeed());
    let (output, carried) = with_data_segments(bench, run)?;
    contender.check(Segments { sent, carried }, bench.size(0.1, 0.5))?;
    Ok(output)
}

fn command(contender: Contender, line: &str) -> Command {
    crate::application::command(line, |program| contender.command(program))
}
