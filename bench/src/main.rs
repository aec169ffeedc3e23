//! Every figure that sidewire publishes. `docs/performance.md` gives the method.

mod application;
mod bad_link;
mod c_library;
mod contender;
#[cfg(target_arch = "x86_64")]
mod doorbell;
mod event_loop;
mod firewall;
mod floor;
mod footprint;
mod frame;
mod hand_over;
mod idle_crowd;
mod inline_calls;
mod instructions;
mod market_data;
mod memory;
mod orders;
mod own_time;
mod redis;
mod role;
mod round_trip;
mod run;
mod same_host;
mod server;
mod set_up;
mod threads;
mod throughput;
mod watched;

use std::error::Error;
use std::process::ExitCode;

use clap::Parser;
use sidewire_lab::echo::Protocol;

use frame::{Bench, Benchmark};

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const PROTOCOLS: [Protocol; 2] = [Protocol::Tcp, Protocol::Udp];

/// In the order in which they run.
const BENCHMARKS: &[Benchmark] = &[
    round_trip::BENCHMARK,
    instructions::BENCHMARK,
    #[cfg(target_arch = "x86_64")]
    doorbell::BENCHMARK,
    own_time::BENCHMARK,
    market_data::tick_to_trade::BENCHMARK,
    market_data::burst::BENCHMARK,
    idle_crowd::BENCHMARK,
    orders::LOST,
    orders::COLD,
    throughput::BENCHMARK,
    bad_link::BENCHMARK,
    redis::BENCHMARK,
    same_host::BENCHMARK,
    set_up::BENCHMARK,
    inline_calls::BENCHMARK,
    firewall::BENCHMARK,
    threads::BENCHMARK,
    watched::BENCHMARK,
    memory::BENCHMARK,
    footprint::BENCHMARK,
    hand_over::BENCHMARK,
];

/// Measure sidewire beside the kernel. Needs root.
#[derive(Parser)]
#[command(bin_name = "sidewire-bench", disable_help_subcommand = true)]
struct Arguments {
    #[command(flatten)]
    run: run::Run,
    #[command(subcommand)]
    command: Option<Command>,
}

#[derive(clap::Subcommand)]
enum Command {
    #[command(hide = true, subcommand)]
    Serve(role::Role),
}

fn main() -> ExitCode {
    let arguments = Arguments::parse();
    let outcome = match arguments.command {
        Some(Command::Serve(role)) => role.run(),
        None => arguments.run.start(),
    };
    let Err(error) = outcome else {
        return ExitCode::SUCCESS;
    };
    eprintln!("sidewire-bench: {error}");
    ExitCode::FAILURE
}
