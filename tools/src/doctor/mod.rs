//! `sidewire doctor`: what can be accelerated on this host, and what is in the
//! way. It asks what the runtime asks, and changes nothing.

mod busy_polling;
mod checks;
mod firewall;
mod interfaces;
mod report;
mod text;

use std::io::{self, ErrorKind, Write};
use std::process::ExitCode;

use report::{Problem, Report};
use sidewire_control::settings::Settings;
use sidewire_control::{Unavailable, preflight};
use sidewire_drivers::DriverKind;
use sidewire_host::Host;

use crate::messages::fail;

#[derive(clap::Args)]
#[command(after_help = "\
Run it as the user, and in the network namespace, that the program will have.

The exit status is 0 if some interface can be accelerated, and 1 if none can.")]
pub(crate) struct Arguments {
    /// Print the report as JSON
    #[arg(long)]
    json: bool,
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    let report = match examine() {
        Ok(report) => report,
        Err(error) => return fail(error),
    };
    match print(&report, arguments.json) {
        Err(error) if error.kind() != ErrorKind::BrokenPipe => {
            fail(format_args!("cannot write the report: {error}"))
        }
        _ if report.problem.is_some() => ExitCode::FAILURE,
        _ => ExitCode::SUCCESS,
    }
}

fn examine() -> Result<Report, Unavailable> {
    let host = Host::without_changes().map_err(Unavailable::Tables)?;
    let interfaces = host.interfaces().map_err(Unavailable::Tables)?;
    let problem = preflight(&Settings::default()).err().map(|why| match why {
        Unavailable::NoInterface => Problem::new(
            "no interface here is plain Ethernet",
            "give this network namespace a NIC, a veth or a macvlan",
        ),
        why => Problem::of(&why),
    });
    let reports: Vec<_> = interfaces.iter().map(interfaces::examine).collect();
    let polled = (interfaces.iter().zip(&reports))
        .filter(|(_, report)| report.driver == Some(DriverKind::Xdp.name()));
    let polled: Vec<_> = polled.map(|(interface, _)| interface).collect();
    Ok(Report {
        can_accelerate: problem.is_none(),
        problem,
        checks: checks::all(&host, &interfaces, &polled),
        interfaces: reports,
    })
}

fn print(report: &Report, json: bool) -> io::Result<()> {
    let mut output = io::stdout().lock();
    match json {
        true => writeln!(output, "{}", serde_json::to_string_pretty(report)?),
        false => write!(output, "{report}"),
    }
}
