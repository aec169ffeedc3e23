//! One run: the benchmarks that were asked for, one after another.

use std::fs;
use std::path::PathBuf;
use std::time::{Duration, Instant};

use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::value_parser;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use serde_json::{Value, json};
use sidewire_lab::echo::Cores;
use sidewire_tests::{drivers, lab, uses_real_ports};

use crate::frame::{Report, Results};
use crate::server::executable;
use crate::{BENCHMARKS, Bench, Benchmark, Result};

#[derive(clap::Args)]
pub(crate) struct Run {
    /// The benchmarks to run [default: all]
    #[arg(value_name = "BENCHMARK", value_parser = names())]
    names: Vec<String>,
    /// Print the benchmarks' names, and run none
    #[arg(long)]
    list: bool,
    /// How many turns each contender takes
    #[arg(long, default_value_t = 15, value_parser = value_parser!(u32).range(1..))]
    #[arg(default_value_if("smoke", "true", "1"))]
    rounds: u32,
    /// The length of a turn, in milliseconds
    #[arg(long, default_value_t = 200, default_value_if("smoke", "true", "20"))]
    turn_ms: u64,
    /// Only show that each benchmark works: one short round, at small sizes
    #[arg(long)]
    smoke: bool,
    /// Fail if a target is missed
    #[arg(long)]
    check: bool,
    /// A libvma.so that `doorbell` also counts and times
    #[arg(long, value_name = "LIBRARY", value_parser = library)]
    vma: Option<PathBuf>,
    /// The folder for results.json and the plots [default: bench-results beside this program]
    #[arg(long, value_name = "FOLDER")]
    out: Option<PathBuf>,
}

/// The dynamic loader would only warn of a missing one.
fn library(path: &str) -> std::result::Result<PathBuf, String> {
    let found = fs::canonicalize(path).ok().filter(|it| it.is_file());
    found.ok_or("no such file; give the path of libvma.so".into())
}

fn names() -> PossibleValuesParser {
    let value = |benchmark: &Benchmark| PossibleValue::new(benchmark.name).help(benchmark.title);
    PossibleValuesParser::new(BENCHMARKS.iter().map(value))
}

impl Run {
    pub(crate) fn start(self) -> Result<()> {
        if self.list {
            self.chosen().for_each(|it| println!("{}", it.name));
            return Ok(());
        }
        allow_many_descriptors()?;
        let beside = || executable().with_file_name("bench-results");
        let folder = self.out.clone().unwrap_or_else(beside);
        let mut results = Results::new(&folder, self.describe()?)?;
        let mut failures = Vec::new();
        for benchmark in self.chosen() {
            let (start, mut report) = (Instant::now(), Report::default());
            let outcome = (benchmark.run)(&self.bench()?, &mut report);
            results.publish(benchmark, report)?;
            println!("\nIt took {:.1} s.", start.elapsed().as_secs_f64());
            failures.extend(outcome.err().map(|it| format!("{}: {it}", benchmark.name)));
        }
        let ((met, missed), folder) = (results.tally(), folder.display());
        println!("\nTargets: {met} met, {missed} missed. The JSON and the plots are in {folder}.");
        if self.check && missed > 0 {
            failures.push(format!("{missed} of the targets were missed"));
        }
        match failures.is_empty() {
            true => Ok(()),
            false => Err(failures.join("\n").into()),
        }
    }

    fn chosen(&self) -> impl Iterator<Item = &Benchmark> {
        let named = |name| self.names.is_empty() || self.names.iter().any(|it| it == name);
        BENCHMARKS.iter().filter(move |it| named(it.name))
    }

    fn bench(&self) -> Result<Bench> {
        let cores = Cores::choose()?;
        if cores.are_one() {
            return Err("the server and its peer need a core each; allow two".into());
        }
        Ok(Bench {
            lab: lab(),
            cores,
            drivers: drivers(),
            rounds: self.rounds,
            turn: Duration::from_millis(self.turn_ms),
            smoke: self.smoke,
            vma: self.vma.clone(),
        })
    }

    /// Prints the conditions of the run, and gives them for the JSON.
    fn describe(&self) -> Result<Value> {
        let processors = fs::read_to_string("/proc/cpuinfo")?;
        let mut lines = processors.lines();
        let model = lines.find_map(|line| line.strip_prefix("model name\t: "));
        let processor = model.unwrap_or("Unknown processor");
        let system = rustix::system::uname();
        let linux = system.release().to_string_lossy();
        let loads = fs::read_to_string("/proc/loadavg")?;
        let load: f64 = loads.split(' ').next().unwrap_or_default().parse()?;
        let link = match uses_real_ports() {
            true => "two cabled ports",
            false => "a veth pair (no NIC)",
        };
        let (rounds, turn_ms) = (self.rounds, self.turn_ms);
        println!(
            "{processor}, Linux {linux}, load {load}, over {link}; {rounds} rounds of {turn_ms} ms."
        );
        Ok(json!({
            "processor": processor,
            "linux": linux,
            "load": load,
            "link": link,
            "rounds": rounds,
            "turn_ms": turn_ms,
            "smoke": self.smoke,
        }))
    }
}

/// Every program that a benchmark starts inherits the limit.
fn allow_many_descriptors() -> Result<()> {
    let limit = getrlimit(Resource::Nofile);
    let current = limit.maximum;
    Ok(setrlimit(Resource::Nofile, Rlimit { current, ..limit })?)
}
