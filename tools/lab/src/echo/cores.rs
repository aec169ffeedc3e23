//! A core for the program that is measured, and one for its peer.

use std::io;
use std::os::unix::process::CommandExt;
use std::process::Command;

use rustix::thread::{CpuSet, sched_getaffinity, sched_setaffinity};

use super::Waiting;
use crate::error::{During, Error};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Core(usize);

/// The last two cores that this process may use.
#[derive(Clone, Copy, Debug)]
pub struct Cores {
    pub server: Core,
    pub peer: Core,
}

impl Core {
    /// Moves the calling thread here.
    pub fn enter(self) -> io::Result<()> {
        let mut only = CpuSet::new();
        only.set(self.0);
        Ok(sched_setaffinity(None, &only)?)
    }

    /// Makes `command` start here.
    pub fn pin(self, command: &mut Command) -> &mut Command {
        // SAFETY: the closure makes one system call, and neither allocates nor locks.
        unsafe { command.pre_exec(move || self.enter()) }
    }
}

impl Cores {
    pub fn choose() -> Result<Self, Error> {
        let allowed = sched_getaffinity(None).during("read this process's cores")?;
        let cores = (0..CpuSet::MAX_CPU).filter(|&core| allowed.is_set(core));
        let mut cores = cores.map(Core);
        let server = cores.next_back().unwrap_or(Core(0));
        let peer = cores.next_back().unwrap_or(server);
        Ok(Self { server, peer })
    }

    /// On a single core, whoever spins keeps the other side from answering.
    pub fn are_one(self) -> bool {
        self.server == self.peer
    }

    pub(super) fn peer_waiting(self) -> Waiting {
        match self.are_one() {
            true => Waiting::Block,
            false => Waiting::Spin,
        }
    }
}
