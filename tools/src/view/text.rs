//! A process's report for a person.

use std::fmt::{self, Display, Formatter};
use std::time::SystemTime;

use sidewire_control::view::{Device, Protocol, Socket, State, Summary, Totals};

use super::collect::Report;
use super::rings;
use super::table::Column::{Left, Right};
use super::table::{Table, printable};
use super::units::{age, counted, microseconds, or_dash};

/// Descriptors named beside one reason.
const MOST_NAMED: usize = 4;

impl Display for Report {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        writeln!(out, "{}", headline(self))?;
        write!(out, "{}{}", sockets(&self.sockets), reasons(&self.sockets))?;
        write!(
            out,
            "{}{}{}",
            groups(&self.sockets),
            kernel_flows(&self.sockets),
            devices(&self.summary.devices)
        )?;
        if !self.summary.counters.is_empty() {
            writeln!(out)?;
            write_traffic(out, &self.summary)?;
            write_rings(out, self)?;
            write_stacks(out, &self.summary)?;
            write_troubles(out, &self.summary)?;
        }
        Ok(())
    }
}

pub(super) fn headline(report: &Report) -> String {
    let accelerated = report.sockets.iter().filter(|it| it.accelerated).count();
    let verdict = match report.sockets.len() as u64 {
        0 => "no TCP or UDP socket".into(),
        all => format!("{accelerated} of {} accelerated", counted(all, "socket")),
    };
    let command = printable(&report.command);
    format!("{command} (process {}): {verdict}", report.pid)
}

/// The cells that say which socket it is: descriptor, protocol, state and the two addresses.
pub(super) fn identity(socket: &Socket) -> [String; 5] {
    let state = match socket.state {
        State::Established => "ESTAB",
        State::SynSent => "SYN-SENT",
        State::SynReceived => "SYN-RECV",
        State::FinWait1 => "FIN-WAIT-1",
        State::FinWait2 => "FIN-WAIT-2",
        State::TimeWait => "TIME-WAIT",
        State::Unconnected => "UNCONN",
        State::CloseWait => "CLOSE-WAIT",
        State::LastAck => "LAST-ACK",
        State::Listen => "LISTEN",
        State::Closing => "CLOSING",
    };
    let [local, peer] = [socket.local, socket.peer].map(|it| it.map(|it| it.to_string()));
    [
        or_dash(socket.fd),
        protocol(socket.protocol).into(),
        state.into(),
        local.unwrap_or("*".into()),
        peer.unwrap_or("*".into()),
    ]
}

pub(super) fn protocol(protocol: Protocol) -> &'static str {
    match protocol {
        Protocol::Tcp => "tcp",
        Protocol::Udp => "udp",
    }
}

fn verdict(socket: &Socket) -> String {
    let devices = socket.via.iter();
    let devices = devices.map(|via| format!("{} on {}", via.driver, via.interface));
    let stack = socket.stack.filter(|&it| it > 0);
    let places: Vec<_> = devices
        .chain(stack.map(|it| format!("stack {it}")))
        .collect();
    match socket.accelerated {
        true if rings::carry(socket) => "yes, shared memory".into(),
        true => format!("yes, {}", places.join(", ")),
        false => "no".into(),
    }
}

/// The kernel's time for an idle connection says nothing of the ring beside it.
pub(super) fn round_trip(socket: &Socket) -> String {
    let tcp = socket.tcp.as_ref().filter(|_| !rings::carry(socket));
    microseconds(tcp.map_or(0, |tcp| tcp.rtt_us))
}

fn sockets(sockets: &[Socket]) -> impl Display {
    let columns = [
        Right("FD"),
        Left("PROTO"),
        Left("STATE"),
        Right("RECV-Q"),
        Right("SEND-Q"),
        Left("LOCAL"),
        Left("PEER"),
        Right("RTT"),
        Right("RETRANS"),
        Right("DROPS"),
        Left("ACCELERATED"),
    ];
    let row = |socket: &Socket| {
        let [fd, protocol, state, local, peer] = identity(socket);
        let tcp = socket.tcp.as_ref().filter(|_| !rings::carry(socket));
        [
            fd,
            protocol,
            state,
            socket.receive_queue.to_string(),
            socket.send_queue.to_string(),
            local,
            peer,
            round_trip(socket),
            or_dash(tcp.map(|tcp| tcp.retransmissions)),
            or_dash(socket.drops),
            verdict(socket),
        ]
    };
    Table::new(columns, sockets.iter().map(row))
}

/// Each reason once, beside the descriptors that have it.
pub(super) fn reasons(sockets: &[Socket]) -> impl Display {
    let mut groups: Vec<(&String, Vec<String>)> = Vec::new();
    for socket in sockets {
        let Some(reason) = &socket.reason else {
            continue;
        };
        match groups.iter_mut().find(|(known, _)| *known == reason) {
            Some((_, descriptors)) => descriptors.push(or_dash(socket.fd)),
            None => groups.push((reason, vec![or_dash(socket.fd)])),
        }
    }
    let rows = groups.into_iter().map(|(reason, descriptors)| {
        let named = match descriptors.split_at(descriptors.len().min(MOST_NAMED)) {
            (all, []) => all.join(", "),
            (first, rest) => format!("{} and {} more", first.join(", "), rest.len()),
        };
        [named, reason.clone()]
    });
    Table::new([Right("FD"), Left("NOT ACCELERATED BECAUSE")], rows)
}

fn groups(sockets: &[Socket]) -> impl Display {
    let rows = sockets.iter().flat_map(|socket| {
        socket.groups.iter().map(|group| {
            let verdict = group.reason.as_ref().map(|reason| format!("no: {reason}"));
            [
                or_dash(socket.fd),
                or_dash(group.address),
                group.interface.clone(),
                verdict.unwrap_or("yes".into()),
            ]
        })
    });
    let columns = [
        Right("FD"),
        Left("GROUP"),
        Left("INTERFACE"),
        Left("ACCELERATED"),
    ];
    Table::new(columns, rows)
}

fn kernel_flows(sockets: &[Socket]) -> impl Display {
    let rows = sockets.iter().flat_map(|socket| {
        let flows = socket.kernel_flows.iter();
        flows.map(|it| {
            [
                or_dash(socket.fd),
                or_dash(it.local),
                or_dash(it.peer),
                it.reason.clone(),
            ]
        })
    });
    let columns = [
        Right("FD"),
        Left("LOCAL"),
        Left("PEER"),
        Left("FLOW NOT ACCELERATED BECAUSE"),
    ];
    Table::new(columns, rows)
}

pub(super) fn link(device: &Device) -> String {
    if device.up { "up" } else { "DOWN" }.into()
}

fn devices(devices: &[Device]) -> impl Display {
    let columns = [
        Left("INTERFACE"),
        Left("DRIVER"),
        Left("LINK"),
        Right("MTU"),
        Right("FRAMES IN"),
        Right("FRAMES OUT"),
        Left("DROPS"),
    ];
    let row = |device: &Device| {
        [
            device.interface.clone(),
            device.driver.clone(),
            link(device),
            device.mtu.to_string(),
            device.frames_received.to_string(),
            device.frames_sent.to_string(),
            listed(&device.drops),
        ]
    };
    Table::new(columns, devices.iter().map(row))
}

/// Those that are not zero.
fn listed(totals: &Totals) -> String {
    let happened = totals.iter().filter(|&(_, &count)| count > 0);
    let items = happened.map(|(name, count)| format!("{} {count}", name.replace('_', " ")));
    let list = items.collect::<Vec<_>>().join(", ");
    if list.is_empty() { "none".into() } else { list }
}

fn write_line(out: &mut impl fmt::Write, label: &str, text: &str) -> fmt::Result {
    writeln!(out, "  {label:16}{}", printable(text))
}

fn counter(summary: &Summary, name: &str) -> u64 {
    summary.counters.get(name).copied().unwrap_or(0)
}

/// Nothing for a process that has had no device, and so no packets of ours.
fn write_traffic(out: &mut Formatter<'_>, summary: &Summary) -> fmt::Result {
    if !has_had_a_device(summary) {
        return Ok(());
    }
    let count = |name: &str| counter(summary, name);
    let both_ways = |noun: &str| {
        let [received, sent] = ["received", "sent"].map(|way| count(&format!("{noun}s_{way}")));
        format!("{} in, {sent} out", counted(received, noun))
    };
    let tcp = format!(
        "{}; {} ({}, {})",
        both_ways("segment"),
        counted(count("retransmissions"), "retransmission"),
        counted(count("tail_probes"), "tail probe"),
        counted(count("retransmission_timeouts"), "timeout"),
    );
    write_line(out, "TCP", &tcp)?;
    write_line(out, "UDP", &both_ways("datagram"))
}

pub(super) fn has_had_a_device(summary: &Summary) -> bool {
    !summary.devices.is_empty() || !summary.faults.is_empty()
}

/// Nothing for a process that has never used shared memory.
pub(super) fn write_rings(out: &mut impl fmt::Write, report: &Report) -> fmt::Result {
    let [entries, exits, relays] =
        ["ring_entries", "ring_exits", "ring_relays"].map(|it| counter(&report.summary, it));
    if entries == 0 {
        return Ok(());
    }
    let text = format!(
        "{} now; {} in, {exits} out, {}",
        counted(rings::count(&report.sockets), "connection"),
        counted(entries, "move"),
        counted(relays, "relay"),
    );
    write_line(out, "Shared memory", &text)
}

/// Nothing for a process that has one, and has wanted no more.
fn write_stacks(out: &mut Formatter<'_>, summary: &Summary) -> fmt::Result {
    let text = match (summary.stacks, &summary.stacks_shared) {
        (..=1, None) => return Ok(()),
        (count, None) => count.to_string(),
        (count, Some(cause)) => format!("{count}; threads share one, because {cause}"),
    };
    write_line(out, "Stacks", &text)
}

pub(super) fn write_troubles(out: &mut impl fmt::Write, summary: &Summary) -> fmt::Result {
    write_line(out, "Dropped", &listed(&summary.drops))?;
    write_line(out, "Limits reached", &listed(&summary.limits))?;
    let now = SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default();
    summary.faults.iter().try_for_each(|fault| {
        let when = age(now.as_secs().saturating_sub(fault.time));
        let text = format!("{}, {when}: {}", fault.interface, fault.cause);
        write_line(out, "DEVICE LOST", &text)
    })
}
