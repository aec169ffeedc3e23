//! One run of a case, in a process and a lab of its own.

use std::error::Error;
use std::fs::File;
use std::io::{BufRead, BufReader, Read, Seek, Write};
use std::net::{IpAddr, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::process::Command;
use std::{env, mem, thread};

use rustix::fs::{MemfdFlags, memfd_create};
use rustix::thread::move_into_link_name_space;
use serde_json::Value;

use super::case::{Case, Proof, Setting, Variant};
use super::report::{Carrier, Line, Observation};
use super::ring_proof::{Claims, await_ring};
use crate::{
    Allowance, Counters, Firewall, Host, Lab, TIME_LIMIT, clear_settings, counters, drivers,
    is_emulated, product,
};

type Fallible<T> = Result<T, Box<dyn Error + Send + Sync>>;

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Stack {
    Linux,
    Sidewire,
    /// sidewire with `--same-host off`.
    WithoutRings,
}

/// A part of a case, and who was to carry it.
pub(crate) struct Stretch {
    pub(crate) carrier: Carrier,
    pub(crate) counted: Counters,
    /// What the kernel counted, without the starts of flows that a firewall must see.
    pub(crate) excess: Counters,
}

/// Reads the kernel's counters at the end of each stretch.
struct Meter {
    variant: Variant,
    counters: Counters,
    udp_flows: u64,
    allowance: Allowance,
}

impl Meter {
    fn start(host: &Host, variant: Variant) -> Self {
        Self {
            variant,
            counters: counters(host),
            udp_flows: 0,
            allowance: Allowance::default(),
        }
    }

    fn end_stretch(&mut self, host: &Host, carrier: Carrier) -> Stretch {
        let now = counters(host);
        let counted = now - mem::replace(&mut self.counters, now);
        if self.variant.setting == Setting::Firewalled {
            // Asking takes a process, and unspent flows are kept, so it can wait for a datagram.
            let flows = match counted.udp_in + counted.udp_out {
                0 => self.udp_flows,
                _ => Firewall::of(host).udp_flows(),
            };
            let started = flows - mem::replace(&mut self.udp_flows, flows);
            self.allowance.add_starts(&counted, started);
            if self.variant.proof == Proof::Sending {
                self.allowance.add_all_arrivals(&counted);
            }
        }
        let is_claimed = self.variant.proof != Proof::Nothing || carrier == Carrier::Kernel;
        Stretch {
            carrier,
            counted,
            excess: if is_claimed {
                self.allowance.spend(counted).without_time_waits()
            } else {
                Counters::default()
            },
        }
    }
}

#[derive(Default)]
pub(crate) struct Run {
    pub(crate) observations: Vec<Observation>,
    pub(crate) stretches: Vec<Stretch>,
    /// On rings, these are the proof, and the stretches are not.
    pub(crate) claims: Option<Claims>,
    pub(crate) expected_warnings: Vec<String>,
    pub(crate) stderr: String,
    /// Why the case did not reach its end.
    pub(crate) failure: Option<String>,
}

impl Run {
    pub(crate) fn of(case: &Case, variant: Variant, stack: Stack) -> Self {
        let mut run = Self {
            claims: variant.is_on_rings().then(Claims::default),
            ..Self::default()
        };
        let mut stderr = File::from(memfd_create("stderr", MemfdFlags::CLOEXEC).unwrap());
        let mut command = command(case, variant, stack);
        command.stderr(stderr.try_clone().unwrap());
        run.failure = run
            .supervise(command, variant, stack)
            .err()
            .map(|error| error.to_string());
        stderr.rewind().unwrap();
        stderr.read_to_string(&mut run.stderr).unwrap();
        run
    }

    fn supervise(&mut self, mut command: Command, variant: Variant, stack: Stack) -> Fallible<()> {
        let mut lab = match is_emulated(&driver(variant)) {
            true => sidewire_connectx::lab(Default::default()).0,
            false => Lab::new()?,
        };
        introduce(&lab, [lab.far.ipv4().into(), lab.far.ipv6().into()])?;
        match variant.setting {
            Setting::Bare
            | Setting::Skipping
            | Setting::Trusting
            | Setting::Xdp
            | Setting::Connectx
            | Setting::Rings
            | Setting::OwnAddressRings => {}
            Setting::Firewalled => _ = Firewall::load(&lab.near),
            Setting::TwoPaths => _ = lab.add_link()?,
        }
        let (channel, its_end) = UnixStream::pair()?;
        channel.set_read_timeout(Some(TIME_LIMIT / 2))?;
        let peer = if variant.is_on_rings() {
            &lab.near
        } else {
            &lab.far
        };
        command
            .arg(peer.namespace_path())
            .stdin(OwnedFd::from(its_end));
        let meter = Meter::start(&lab.near, variant);
        let process = lab.near.spawn(&mut command)?;
        drop(command);
        self.serve(&channel, process.id(), &mut lab, meter, stack)?;
        match process.wait(TIME_LIMIT)? {
            Some(status) if status.success() => Ok(()),
            Some(status) => Err(format!("the case ended with {status}").into()),
            None => Err("the case did not exit".into()),
        }
    }

    fn serve(
        &mut self,
        mut channel: &UnixStream,
        pid: u32,
        lab: &mut Lab,
        mut meter: Meter,
        stack: Stack,
    ) -> Fallible<()> {
        let mut carrier = Carrier::Sidewire;
        let mut has_spare_link = meter.variant.setting == Setting::TwoPaths;
        for line in BufReader::new(channel).lines() {
            let line = line.map_err(|error| format!("the case hangs: {error}"))?;
            match Line::parse(&line).ok_or(format!("the case said {line:?}"))? {
                Line::Observation(observation) => {
                    self.observations.push(observation);
                    continue;
                }
                Line::OnRing(reading) => {
                    if carrier == Carrier::Sidewire {
                        self.claims.get_or_insert_default().begin(reading);
                    }
                    continue;
                }
                Line::OffRing(reading) => {
                    self.claims.get_or_insert_default().end(reading);
                    continue;
                }
                Line::AwaitClaimedRing(..) if carrier != Carrier::Sidewire => {}
                Line::AwaitRing(pid, ports) | Line::AwaitClaimedRing(pid, ports) => {
                    if stack == Stack::Sidewire {
                        await_ring(pid, ports)?;
                    }
                }
                Line::Stat(pointer) => {
                    let number = by_descriptor(crate::stat(pid))
                        .pointer(&pointer)
                        .and_then(|it| it.as_u64().or(it.as_bool().map(u64::from)));
                    channel.write_all(&number.unwrap_or(0).to_ne_bytes())?;
                }
                Line::Warning(text) => self.expected_warnings.push(text),
                Line::Carrier(next) => {
                    self.stretches.push(meter.end_stretch(&lab.near, carrier));
                    self.claims.iter_mut().for_each(Claims::end_stretch);
                    carrier = next;
                }
                Line::Command { namespace, words } => run_in(&namespace, &words)?,
                Line::AddLink if has_spare_link => has_spare_link = false,
                Line::AddLink => drop(lab.add_link()?),
            }
            channel.write_all(b"\n")?;
        }
        Ok(())
    }
}

/// The report, with its sockets as a map.
fn by_descriptor(mut report: Value) -> Value {
    let sockets = report["sockets"].as_array().into_iter().flatten();
    report["sockets"] = sockets
        .map(|it| (it["fd"].to_string(), it.clone()))
        .collect();
    report
}

fn driver(variant: Variant) -> String {
    match variant.setting {
        Setting::Xdp => "xdp".into(),
        Setting::Connectx => "verbs".into(),
        _ => drivers().remove(0),
    }
}

fn command(case: &Case, variant: Variant, stack: Stack) -> Command {
    let mut command = Command::new(env::current_exe().unwrap());
    clear_settings(&mut command).args([super::AS_CASE, case.name(), &variant.to_string()]);
    if stack != Stack::Linux {
        command
            .env("LD_PRELOAD", &product().library)
            .env("SIDEWIRE_DRIVER", driver(variant))
            .envs(
                variant
                    .exclusive
                    .then_some(("SIDEWIRE_EXCLUSIVE_MULTICAST", "1")),
            )
            .envs(variant.has_stacks.then_some(("SIDEWIRE_STACKS", "thread")))
            .envs(match variant.setting {
                Setting::Skipping => Some(("SIDEWIRE_FIREWALL", "skip")),
                Setting::Trusting => Some(("SIDEWIRE_TRUST_GENERATED_CODE", "1")),
                _ => None,
            })
            .env(
                "SIDEWIRE_PROFILE",
                // Only under `latency` does a connection move to a ring with no traffic.
                if variant.spins || variant.is_on_rings() {
                    "latency"
                } else {
                    "default"
                },
            )
            .envs((stack == Stack::WithoutRings).then_some(("SIDEWIRE_SAME_HOST", "off")));
        if variant.is_on_rings() && !variant.spins {
            command.envs([("SIDEWIRE_SPIN_US", "50"), ("SIDEWIRE_WARM", "off")]);
        }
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
            to.set_read_timeout(Some(TIME_LIMIT))?;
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
