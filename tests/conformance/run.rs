//! One run of a case, in a process and a lab of its own.

use crate::case::{Case, Variant};
use crate::report::{Carrier, Line, Observation};
use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::move_into_link_name_space;
use sidewire_tests::{Counters, Lab, PATIENCE, clear_settings, counters, drivers, product};
use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, thread};

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stack {
    Linux,
    Sidewire,
}

#[derive(Default)]
pub(crate) struct Run {
    pub(crate) observations: Vec<Observation>,
    /// Who was to carry each stretch of the case, and what the kernel counted in it.
    pub(crate) stretches: Vec<(Carrier, Counters)>,
    pub(crate) expected_warnings: Vec<String>,
    pub(crate) stderr: String,
    /// Why the case did not reach its end.
    pub(crate) failure: Option<String>,
}

impl Run {
    pub(crate) fn of(case: &Case, variant: Variant, stack: Stack) -> Self {
        let mut run = Self::default();
        let mut stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC).unwrap());
        let mut command = command(case, variant, stack);
        command.stderr(stderr.try_clone().unwrap());
        run.failure = run.supervise(command).err().map(|error| error.to_string());
        stderr.rewind().unwrap();
        stderr.read_to_string(&mut run.stderr).unwrap();
        run
    }

    fn supervise(&mut self, mut command: Command) -> Fallible<()> {
        let mut lab = Lab::new()?;
        introduce(&lab, [lab.far.ipv4().into(), lab.far.ipv6().into()])?;
        let (channel, its_end) = UnixStream::pair()?;
        channel.set_read_timeout(Some(PATIENCE / 2))?;
        command
            .arg(lab.far.namespace_path())
            .stdin(OwnedFd::from(its_end));
        let start = counters(&lab.near);
        let process = lab.near.spawn(&mut command)?;
        drop(command);
        self.serve(&channel, &mut lab, start)?;
        match process.wait(PATIENCE)? {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(format!("the case ended with {status}").into()),
            None => Err("the case did not exit".into()),
        }
    }

    fn serve(&mut self, mut channel: &UnixStream, lab: &mut Lab, start: Counters) -> Fallible<()> {
        let mut stretch = (Carrier::Sidewire, start);
        for line in BufReader::new(channel).lines() {
            let line = line.map_err(|error| format!("the case hangs: {error}"))?;
            match Line::parse(&line).ok_or(format!("the case said {line:?}"))? {
                Line::Observation(observation) => {
                    self.observations.push(observation);
                    continue;
                }
                Line::Warning(text) => self.expected_warnings.push(text),
                Line::Carrier(next) => {
                    let now = counters(&lab.near);
                    self.stretches.push((stretch.0, now - stretch.1));
                    stretch = (next, now);
                }
                Line::Command { namespace, words } => run_in(&namespace, &words)?,
                Line::AddLink => drop(lab.add_link()?),
            }
            channel.write_all(b"\n")?;
        }
        Ok(())
    }
}

fn command(case: &Case, variant: Variant, stack: Stack) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    clear_settings(&mut command).args([crate::AS_CASE, case.name(), &variant.to_string()]);
    if stack == Stack::Sidewire {
        command
            .env("LD_PRELOAD", &product().library)
            .env("SIDEWIRE_DRIVER", &drivers()[0])
            .envs(
                variant
                    .exclusive
                    .then_some(("SIDEWIRE_EXCLUSIVE_MULTICAST", "1")),
            )
            .env(
                "SIDEWIRE_PROFILE",
                if variant.spins { "latency" } else { "default" },
            );
    }
    command
}

/// Lets the hosts learn each other's MAC address. Otherwise the first datagram may go through
/// the kernel, and a case that sends only one would prove nothing.
fn introduce(lab: &Lab, far_addresses: [IpAddr; 2]) -> Fallible<()> {
    for (far, near) in far_addresses
        .into_iter()
        .zip([IpAddr::from(lab.near.ipv4()), lab.near.ipv6().into()])
    {
        let (ours, theirs) = (
            lab.near.run(|| UdpSocket::bind((near, 0)))?,
            lab.far.run(|| UdpSocket::bind((far, 0)))?,
        );
        for (from, to) in [(&ours, &theirs), (&theirs, &ours)] {
            to.set_read_timeout(Some(PATIENCE))?;
            from.send_to(b"", to.local_addr()?)?;
            to.recv(&mut [])?;
        }
    }
    Ok(())
}

/// The runner starts a case's commands, because the preload acts when a process is started.
fn run_in(namespace: &str, words: &str) -> Fallible<()> {
    let (program, arguments) = words.split_once(' ').ok_or("a command has arguments")?;
    let inside = || {
        move_into_link_name_space(File::open(namespace)?.as_fd(), None)?;
        Command::new(program).args(arguments.split(' ')).output()
    };
    let output = thread::scope(|scope| scope.spawn(inside).join().unwrap())?;
    match output.status.success() {
        true => Ok(()),
        false => Err(format!("{words}: {}", String::from_utf8_lossy(&output.stderr)).into()),
    }
}
