//! The `sidewire` command.

mod demo;
mod doctor;
mod gateway;
mod help_files;
#[cfg(test)]
mod manual;
mod messages;
mod run;
mod shared_memory;
mod view;

use std::process::ExitCode;

use clap::Parser;

/// Run unmodified programs on a kernel-bypass network stack
#[derive(Parser)]
#[command(name = "sidewire", version)]
enum Command {
    /// Run a program with its TCP and UDP sockets accelerated
    Run(Box<run::Arguments>),
    /// Show every socket of a running program, accelerated or not and why
    Stat(view::stat::Arguments),
    /// Show the same live, with rates
    Top(view::top::Arguments),
    /// Capture a running program's accelerated frames as pcapng
    Dump(view::dump::Arguments),
    /// Say which driver each interface would get, why not a better one, and the fix
    Doctor(doctor::Arguments),
    /// Time an echo program on the kernel and under sidewire, between two virtual hosts and within one
    Demo(demo::Arguments),
    /// Join `--driver ud` to Ethernet, on an RDMA device without raw-packet queue pairs
    Gateway(gateway::Arguments),
    /// Write the man pages and shell completions, for a package
    #[command(hide = true)]
    WriteHelpFiles(help_files::Arguments),
}

fn main() -> ExitCode {
    match Command::parse() {
        Command::Run(arguments) => run::main(*arguments),
        Command::Stat(arguments) => view::stat::main(arguments),
        Command::Top(arguments) => view::top::main(arguments),
        Command::Dump(arguments) => view::dump::main(arguments),
        Command::Doctor(arguments) => doctor::main(arguments),
        Command::Demo(arguments) => demo::main(arguments),
        Command::Gateway(arguments) => gateway::main(arguments),
        Command::WriteHelpFiles(arguments) => help_files::main(arguments),
    }
}
