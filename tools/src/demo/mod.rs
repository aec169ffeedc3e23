//! `sidewire demo`: one echo program, on the kernel and under sidewire.

mod histogram;
mod report;

use std::env;
use std::io::{self, IsTerminal, Write};
use std::net::IpAddr;
use std::path::Path;
use std::process::{Command, ExitCode};
use std::time::Duration;

use report::{Record, Report};
use sidewire_control::settings::Setting;
use sidewire_lab::echo::{self, Cores, Protocol, Session, Waiting};
use sidewire_lab::{Lab, become_privileged};

use crate::messages::fail;

/// The two take short turns, so that a machine's drift touches both alike.
const ROUNDS: usize = 15;
const TURN: Duration = Duration::from_millis(150);

#[derive(clap::Args)]
pub(crate) struct Arguments {
    /// What carries sidewire's frames; xdp needs root
    #[arg(long, default_value = "softnic", value_parser = ["softnic", "xdp"])]
    driver: String,
    /// Be the echo program, on this address
    #[arg(long, hide = true)]
    serve: Option<IpAddr>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Lab(#[from] sidewire_lab::Error),
    #[error(transparent)]
    Io(#[from] io::Error),
    #[error("the kernel carried sidewire's traffic; SIDEWIRE_LOG=debug shows why")]
    NotBypassed,
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    let outcome = match arguments.serve {
        Some(address) => echo::serve(Protocol::Tcp, address, Waiting::Block).map_err(Error::Io),
        None => demonstrate(&arguments.driver),
    };
    outcome.map_or_else(fail, |()| ExitCode::SUCCESS)
}

fn demonstrate(driver: &str) -> Result<(), Error> {
    let sidewire = env::current_exe()?;
    become_privileged()?;
    let (lab, cores) = (Lab::new()?, Cores::choose()?);
    let mut out = io::stdout();
    write!(out, "{}", introduction(&lab, cores, driver))?;

    let mut report = Report::new(driver);
    for round in 1..=ROUNDS {
        let plain = echo_program(Command::new(&sidewire), &lab);
        take_turn(&lab, cores, plain, &mut report.kernel)?;
        let accelerated = echo_program(launcher(&sidewire, driver), &lab);
        take_turn(&lab, cores, accelerated, &mut report.sidewire)?;
        show_progress(&mut out, round)?;
    }
    write!(out, "\n\n{report}")?;
    report.bypassed().then_some(()).ok_or(Error::NotBypassed)
}

fn introduction(lab: &Lab, cores: Cores, driver: &str) -> String {
    let (near, far, length) = (lab.near.ipv4(), lab.far.ipv4(), echo::MESSAGE_LENGTH);
    let caveat = match cores.are_one() {
        true => "Both must share one core here, and sidewire needs one of its own to be fast.\n",
        false => "",
    };
    format!(
        "Two hosts in network namespaces, joined by a veth pair. A plain Linux peer\n\
         ({far}) sends {length}-byte TCP messages to a blocking echo program ({near}),\n\
         which takes turns on the kernel and under `sidewire run --driver {driver}`.\n\
         {caveat}\n"
    )
}

fn launcher(sidewire: &Path, driver: &str) -> Command {
    let mut command = Command::new(sidewire);
    command.args(["run", "--strict", "--driver", driver, "--"]);
    // An interface of the real host means nothing in the lab.
    command
        .arg(sidewire)
        .env_remove(Setting::Interface.variable());
    command
}

fn echo_program(mut command: Command, lab: &Lab) -> Command {
    command.args(["demo", "--serve", &lab.near.ipv4().to_string()]);
    command.env_remove("LD_PRELOAD");
    command
}

fn take_turn(lab: &Lab, cores: Cores, server: Command, record: &mut Record) -> Result<(), Error> {
    record.add(Session::start(lab, cores, Protocol::Tcp, server)?.turn(TURN)?);
    Ok(())
}

fn show_progress(out: &mut io::Stdout, round: usize) -> io::Result<()> {
    match (out.is_terminal(), round) {
        (true, _) => write!(
            out,
            "\r[{:ROUNDS$}] round {round} of {ROUNDS}",
            "#".repeat(round)
        )?,
        (false, 1) => write!(out, "{ROUNDS} rounds: 1")?,
        (false, _) => write!(out, " {round}")?,
    }
    out.flush()
}
