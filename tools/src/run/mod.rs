//! `sidewire run`: becomes the program, with the library preloaded.

mod embedded;
mod flags;
mod inherited;
mod library;
mod obstacle;
mod pinning;
mod sanitizers;

use std::convert::Infallible;
use std::ffi::{OsStr, OsString};
use std::io;
use std::os::unix::process::CommandExt;
use std::process::{Command, ExitCode};

use sidewire_control::settings::{CpuError, Ignored, REPORTED_VARIABLE, Settings, WARNED_VARIABLE};
use sidewire_control::{Unavailable, log, preflight};

use crate::messages::say;
use crate::shared_memory;

#[derive(clap::Args)]
#[command(after_help = "\
Each flag overrides a variable (--spin-us is SIDEWIRE_SPIN_US, and so on), and
SIDEWIRE_LOG=debug shows what sidewire decides.

The exit status is the program's own, or 125 if sidewire refused to start it,
126 if it could not be executed, and 127 if it was not found.")]
pub(crate) struct Arguments {
    #[command(flatten)]
    flags: flags::Flags,
    /// The program and its arguments
    #[arg(required = true, trailing_var_arg = true)]
    command: Vec<OsString>,
}

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error(transparent)]
    Setting(#[from] flags::Error),
    #[error(transparent)]
    Cpu(#[from] CpuError),
    #[error(transparent)]
    Library(#[from] library::Error),
    #[error("not starting, because of --strict: {0}")]
    Strict(Hindrance),
    #[error("cannot run {}: {cause}", program.display())]
    Exec { program: OsString, cause: io::Error },
}

/// Why the kernel would carry the program's traffic to other hosts.
#[derive(Debug, thiserror::Error)]
enum Hindrance {
    #[error(transparent)]
    Program(obstacle::Obstacle),
    #[error(transparent)]
    Host(Unavailable),
}

impl Error {
    /// The statuses of a shell, and of `env`.
    fn status(&self) -> u8 {
        match self {
            Self::Exec { cause, .. } if cause.kind() == io::ErrorKind::NotFound => 127,
            Self::Exec { .. } => 126,
            _ => 125,
        }
    }
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    let Err(error) = exec(arguments);
    say(&error);
    error.status().into()
}

fn exec(arguments: Arguments) -> Result<Infallible, Error> {
    let program = arguments.command[0].clone();
    let mut command = Command::new(&program);
    command.args(&arguments.command[1..]);
    let (mut settings, ignored) = Settings::from_other_stacks();
    arguments.flags.apply(&mut settings, &mut command)?;
    report(&ignored, &mut command);
    pinning::apply(&settings, &mut command)?;
    library::preload(&mut command)?;
    sanitizers::prepare(&program, &mut command);
    command.env_remove(WARNED_VARIABLE);
    match settings.strict() {
        true => check(&program, &settings).map_err(Error::Strict)?,
        false => warn(&program, &settings, &mut command),
    }
    inherited::restore(&mut command);
    let cause = command.exec();
    Err(Error::Exec { program, cause })
}

fn report(ignored: &[Ignored], command: &mut Command) {
    let mut reported = std::env::var(REPORTED_VARIABLE).unwrap_or_default();
    for variable in ignored {
        say(variable);
        reported = format!("{reported} {}", variable.name());
        command.env(REPORTED_VARIABLE, reported.trim_start());
    }
}

fn check(program: &OsStr, settings: &Settings) -> Result<(), Hindrance> {
    preflight(settings).map_err(Hindrance::Host)?;
    obstacle::find(program).map_or(Ok(()), |obstacle| Err(Hindrance::Program(obstacle)))
}

/// The program's own obstacle comes first, since it rules out shared memory too.
fn warn(program: &OsStr, settings: &Settings, command: &mut Command) {
    if let Some(obstacle) = obstacle::find(program) {
        say(format_args!("running on the kernel: {obstacle}"));
    } else if let Err(cause) = preflight(settings) {
        let has_shared_memory = settings.same_host() && shared_memory::probe().is_ok();
        say(log::fallback(&cause, has_shared_memory));
        command.env(WARNED_VARIABLE, "1");
    }
}
