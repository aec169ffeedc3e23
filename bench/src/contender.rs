//! The echo servers that are compared.

use std::fmt;
use std::process::Command;
use std::time::Duration;

use sidewire_lab::Lab;
use sidewire_lab::echo::{Protocol, Session, Turn};

use crate::{Bench, Result, floor, server};

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Contender<'a> {
    BlockingKernel,
    SpinningKernel,
    Floor,
    /// The blocking server, with this driver and otherwise default settings.
    Sidewire(&'a str),
    /// A server that waits in `epoll_wait`, likewise.
    Epoll(&'a str),
    /// The blocking kernel once more: how far its ratio is from 1 shows the noise.
    Control,
}

impl Contender<'_> {
    pub(crate) fn start(self, bench: &Bench, protocol: Protocol) -> Result<Session<'_>> {
        let command = self.command(&bench.lab, protocol);
        Ok(Session::start(&bench.lab, bench.cores, protocol, command)?)
    }

    /// A turn counts only if the kernel carried all of it, or none, as the name promises.
    pub(crate) fn take_turn(self, bench: &Bench, session: &mut Session<'_>) -> Result<Turn> {
        self.take_turn_of(bench.turn, session)
    }

    pub(crate) fn take_turn_of(self, length: Duration, session: &mut Session<'_>) -> Result<Turn> {
        let turn = session.turn(length)?;
        let bypassed = turn.counters.kernel_packets() == 0;
        if bypassed != matches!(self, Self::Floor | Self::Sidewire(_) | Self::Epoll(_)) {
            return Err(format!("{self} went the wrong way: {:?}", turn.counters).into());
        }
        Ok(turn)
    }

    fn command(self, lab: &Lab, protocol: Protocol) -> Command {
        let mut command = match self {
            Self::Floor => return floor::command(lab),
            Self::Sidewire(driver) | Self::Epoll(driver) => server::command(Some(driver)),
            _ => server::command(None),
        };
        let mut arguments = echo_arguments(lab, protocol);
        if let Self::Epoll(_) = self {
            arguments[0] = "event-loop".into();
        }
        command
            .args(arguments)
            .args((self == Self::SpinningKernel).then_some("--spin"));
        command
    }
}

pub(crate) fn echo_arguments(lab: &Lab, protocol: Protocol) -> [String; 3] {
    [
        "echo".into(),
        protocol.to_string(),
        lab.near.ipv4().to_string(),
    ]
}

impl fmt::Display for Contender<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::BlockingKernel => formatter.pad("blocking kernel"),
            Self::SpinningKernel => formatter.pad("spinning kernel"),
            Self::Floor => formatter.pad("floor"),
            Self::Sidewire(driver) => formatter.pad(&format!("sidewire, {driver}")),
            Self::Epoll(driver) => formatter.pad(&format!("sidewire, {driver}, epoll")),
            Self::Control => formatter.pad("blocking kernel again"),
        }
    }
}
