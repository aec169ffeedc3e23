//! `sidewire demo`: one echo program, on the kernel and under sidewire, across a wire and within
//! one host.

mod client;
mod error;
mod histogram;
mod pair;
mod report;
mod same_host;
mod wire;

use std::env;
use std::io::{self, Write};
use std::net::{IpAddr, SocketAddr};
use std::process::ExitCode;

use error::Error;
use sidewire_lab::echo::{self, Cores, Protocol, Waiting};
use sidewire_lab::{Lab, become_privileged};

use crate::messages::fail;
use crate::shared_memory;

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// What carries sidewire's frames; xdp needs root
    #[arg(long, default_value = "softnic", value_parser = ["softnic", "xdp"])]
    driver: String,
    /// Be the echo program, on this address
    #[arg(long, hide = true)]
    serve: Option<IpAddr>,
    /// Be the client of the echo program at this address
    #[arg(long, hide = true)]
    ask: Option<SocketAddr>,
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    let outcome = match (arguments.serve, arguments.ask) {
        (Some(address), _) => {
            echo::serve(Protocol::Tcp, address, Waiting::Block).map_err(Error::Io)
        }
        (_, Some(server)) => client::run(server).map_err(Error::Io),
        _ => demonstrate(&arguments.driver),
    };
    outcome.map_or_else(fail, |()| ExitCode::SUCCESS)
}

fn demonstrate(driver: &str) -> Result<(), Error> {
    let (sidewire, cores) = (env::current_exe()?, Cores::choose()?);
    let lab = match become_privileged().and_then(|()| Lab::new()) {
        Ok(lab) => {
            wire::show(&sidewire, &lab, cores, driver)?;
            Some(lab)
        }
        Err(error @ sidewire_lab::Error::Forbidden { .. }) => {
            writeln!(io::stdout(), "The part on two hosts is left out: {error}.")?;
            None
        }
        Err(error) => return Err(error.into()),
    };
    writeln!(io::stdout())?;
    if let Err(missing) = shared_memory::probe() {
        writeln!(io::stdout(), "The part on one host is left out: {missing}.")?;
        return lab.map(drop).ok_or(Error::NothingToShow);
    }
    match lab {
        Some(lab) => lab.near.run(|| same_host::show(&sidewire, cores)),
        None => same_host::show(&sidewire, cores),
    }
}
