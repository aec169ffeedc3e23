//! `sidewire stat`, `top` and `dump`: looking into a running process.

mod collect;
pub(crate) mod dump;
mod explanation;
mod kernel_tables;
mod pcapng;
mod process;
mod prometheus;
mod rings;
pub(crate) mod stat;
mod table;
mod text;
pub(crate) mod top;
mod units;

use std::io::{self, ErrorKind};
use std::process::ExitCode;

use sidewire_control::view::ClientError;

use crate::messages::{fail, say};

#[derive(Debug, thiserror::Error)]
enum Error {
    #[error("there is no process {0}")]
    NoProcess(i32),
    #[error("process {0} {1}")]
    Asking(i32, ClientError),
    #[error("process {0} is stopped, so it cannot answer; continue it with `kill -CONT {0}`")]
    Stopped(i32),
    #[error(
        "process {0} could not open the socket on which it answers; SIDEWIRE_LOG=info says why"
    )]
    NoChannel(i32),
    #[error("process {0} is in another network namespace, which cannot be entered ({1}); use sudo")]
    Namespace(i32, io::Error),
    #[error(
        "process {0} accelerates nothing, and Linux hides its sockets from this user; use sudo"
    )]
    Hidden(i32),
    #[error("process {0} accelerates nothing, so tcpdump sees all its traffic")]
    NothingToCapture(i32),
    #[error("process {0} has no device to capture from, and {1}")]
    OnlyRings(i32, String),
    #[error("a capture is not for a terminal; name a file, or pipe it into `tcpdump -r -`")]
    Terminal,
    #[error("cannot create {0}: {1}")]
    Create(String, io::Error),
    #[error("cannot write: {0}")]
    Output(#[from] io::Error),
}

impl Error {
    fn is_the_end(&self) -> bool {
        matches!(
            self,
            Self::NoProcess(_) | Self::Asking(_, ClientError::Gone)
        )
    }
}

/// A closed pipe is no failure: the reader, such as `head`, has seen enough.
fn conclude(outcome: Result<(), Error>) -> ExitCode {
    match outcome {
        Ok(()) => ExitCode::SUCCESS,
        Err(Error::Output(error)) if error.kind() == ErrorKind::BrokenPipe => ExitCode::SUCCESS,
        Err(error) => fail(error),
    }
}

fn pid_parser() -> impl clap::builder::TypedValueParser<Value = i32> {
    clap::value_parser!(i32).range(1..)
}
