//! The demo's first part: an echo program and a plain peer on two virtual hosts.

use std::io::{self, IsTerminal, Write};
use std::path::Path;
use std::process::Command;
use std::time::Duration;

use sidewire_control::settings::Setting;
use sidewire_lab::Lab;
use sidewire_lab::echo::{self, Cores, Protocol, Session};

use super::error::Error;
use super::report::{Record, Report};

/// The two take short turns, so that a machine's drift touches both alike.
const ROUNDS: usize = 15;
const TURN: Duration = Duration::from_millis(150);

pub(super) fn show(sidewire: &Path, lab: &Lab, cores: Cores, driver: &str) -> Result<(), Error> {
    let mut out = io::stdout();
    write!(out, "{}", introduction(lab, cores, driver))?;

    let mut report = Report::new(driver);
    for round in 1..=ROUNDS {
        let plain = echo_program(Command::new(sidewire), lab);
        take_turn(lab, cores, plain, &mut report.kernel)?;
        let accelerated = echo_program(launcher(sidewire, driver), lab);
        take_turn(lab, cores, accelerated, &mut report.sidewire)?;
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
