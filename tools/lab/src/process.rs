//! A child process that cannot outlive its owner.

use std::io;
use std::os::fd::OwnedFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, ChildStderr, ChildStdin, ChildStdout, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::io::{Errno, retry_on_intr};
use rustix::process::{self, Pid, PidfdFlags, Signal, WaitId, WaitIdOptions};

/// A child in a process group of its own. Dropping it kills the whole group.
#[derive(Debug)]
pub struct Process {
    pub stdin: Option<ChildStdin>,
    pub stdout: Option<ChildStdout>,
    pub stderr: Option<ChildStderr>,
    /// Reaped only on drop, so that nobody else can be given the group's id.
    child: Child,
    exited: OwnedFd,
}

impl Process {
    /// Starts a child that is also killed when the calling thread ends.
    pub fn spawn(command: &mut Command) -> io::Result<Self> {
        let parent = process::getpid();
        let die_with_parent = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            match process::getppid() == Some(parent) {
                true => Ok(()),
                false => Err(Errno::SRCH.into()),
            }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        let mut child = unsafe { command.pre_exec(die_with_parent) }
            .process_group(0)
            .spawn()?;
        let exited = process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty())
            .inspect_err(|_| kill_and_reap(&mut child))?;
        Ok(Self {
            stdin: child.stdin.take(),
            stdout: child.stdout.take(),
            stderr: child.stderr.take(),
            child,
            exited,
        })
    }

    pub fn id(&self) -> u32 {
        self.child.id()
    }

    /// Sends a signal, such as `libc::SIGINT`, to the child alone.
    pub fn signal(&self, signal: i32) -> io::Result<()> {
        let signal = Signal::from_named_raw(signal).ok_or(Errno::INVAL)?;
        Ok(process::kill_process(Pid::from_child(&self.child), signal)?)
    }

    /// The child's exit status, or `None` if it still runs after `limit`.
    pub fn wait(&self, limit: Duration) -> io::Result<Option<ExitStatus>> {
        let deadline = Instant::now() + limit;
        retry_on_intr(|| {
            let left = deadline.saturating_duration_since(Instant::now());
            let left = Timespec::try_from(left).map_err(|_| Errno::INVAL)?;
            poll(&mut [PollFd::new(&self.exited, PollFlags::IN)], Some(&left))
        })?;
        let options = WaitIdOptions::EXITED | WaitIdOptions::NOHANG | WaitIdOptions::NOWAIT;
        let status = process::waitid(WaitId::Pid(Pid::from_child(&self.child)), options)?;
        let raw = status.and_then(|status| {
            let code = status.exit_status().map(|code| code << 8);
            code.or(status.terminating_signal())
        });
        Ok(raw.map(ExitStatus::from_raw))
    }
}

impl Drop for Process {
    fn drop(&mut self) {
        kill_and_reap(&mut self.child);
    }
}

fn kill_and_reap(child: &mut Child) {
    let _ = process::kill_process_group(Pid::from_child(child), Signal::KILL);
    // The child may have left its group.
    let _ = child.kill();
    let _ = child.wait();
}
