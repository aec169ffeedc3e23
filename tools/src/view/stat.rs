//! `sidewire stat`: every socket of a process, accelerated or not and why.

use std::io::{self, Write};
use std::process::ExitCode;

use serde::Serialize;

use super::collect::{self, Report};
use super::prometheus::Metrics;
use super::{Error, conclude, pid_parser, say};

pub(super) const NOBODY: &str = "No process under sidewire has a TCP or UDP socket.\n";

#[derive(clap::Args)]
#[command(after_help = "\
A process shows itself to its owner and to root.

The exit status is 0, or 1 if the process that was named cannot be shown.")]
pub(crate) struct Arguments {
    /// The process [default: all of yours that run under sidewire]
    #[arg(value_parser = pid_parser())]
    pid: Option<i32>,
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
    /// Print the totals for node_exporter's text-file collector
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,
}

#[derive(Serialize)]
struct Document {
    processes: Vec<Report>,
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    conclude(print(&arguments))
}

fn print(arguments: &Arguments) -> Result<(), Error> {
    let (processes, errors) = collect::reports(arguments.pid)?;
    errors.iter().for_each(say);
    let text = if arguments.json {
        serde_json::to_string_pretty(&Document { processes }).map_err(io::Error::from)? + "\n"
    } else if arguments.prometheus {
        Metrics::of(&processes).to_string()
    } else if processes.is_empty() && errors.is_empty() {
        NOBODY.into()
    } else {
        let texts = processes.iter().map(Report::to_string);
        texts.collect::<Vec<_>>().join("\n")
    };
    Ok(io::stdout().write_all(text.as_bytes())?)
}
