//! What every subcommand writes to standard error.

use std::fmt::Display;
use std::io::{self, Write};
use std::process::ExitCode;

/// Writes one line in one piece. Failing to is no reason to stop.
pub(crate) fn say(message: impl Display) {
    let _ = io::stderr().write_all(format!("sidewire: {message}\n").as_bytes());
}

pub(crate) fn fail(error: impl Display) -> ExitCode {
    say(error);
    ExitCode::FAILURE
}
