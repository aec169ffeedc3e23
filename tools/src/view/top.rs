//! `sidewire top`: the same as `stat`, live, with rates and the busiest sockets first.

use std::collections::HashMap;
use std::fmt::{self, Display, Formatter};
use std::io::{self, Write};
use std::process::ExitCode;
use std::time::{Duration, Instant};

use sidewire_control::view::{Device, Socket};

use super::collect::{self, Report};
use super::table::Column::{Left, Right};
use super::table::Table;
use super::units::{or_dash, scaled};
use super::{Error, conclude, pid_parser, rings, say, stat, text};

const HOME: &str = "\x1b[H";
const ERASE_LINE: &str = "\x1b[K";
const ERASE_BELOW: &str = "\x1b[J";
const FEWEST_SOCKETS: usize = 5;
/// Shared memory has no packets to rank it by, so this many of its bytes count as one.
const BYTES_OF_A_MESSAGE: f64 = 64.0;

#[derive(clap::Args)]
#[command(after_help = "Ctrl-C ends it. Without a terminal, each screen follows the last.")]
pub(crate) struct Arguments {
    /// The process [default: all of yours that run under sidewire]
    #[arg(value_parser = pid_parser())]
    pid: Option<i32>,
    /// The time between two screens
    #[arg(long, value_name = "SECONDS", default_value = "1", value_parser = interval)]
    interval: Duration,
    /// End after this many screens
    #[arg(long, value_name = "N")]
    count: Option<u64>,
}

fn interval(seconds: &str) -> Result<Duration, &'static str> {
    let seconds = seconds
        .parse()
        .ok()
        .filter(|it| (0.1..=86_400.0).contains(it));
    let interval = seconds.map(Duration::from_secs_f64);
    interval.ok_or("use a number of seconds from 0.1 to 86400")
}

pub(crate) fn main(arguments: Arguments) -> ExitCode {
    conclude(watch(&arguments))
}

fn watch(arguments: &Arguments) -> Result<(), Error> {
    let (mut earlier, mut then) = (Vec::new(), Instant::now());
    for number in 0..arguments.count.unwrap_or(u64::MAX) {
        if number > 0 {
            std::thread::sleep(arguments.interval.saturating_sub(then.elapsed()));
        }
        let seconds = std::mem::replace(&mut then, Instant::now())
            .elapsed()
            .as_secs_f64();
        let (reports, errors) = match collect::reports(arguments.pid) {
            Err(error) if error.is_the_end() && number > 0 => {
                say("the process has ended");
                break;
            }
            Err(error @ Error::Stopped(_)) => (Vec::new(), vec![error]),
            outcome => outcome?,
        };
        let size = terminal_size();
        draw(&screen(&reports, &earlier, seconds, &errors, size), size)?;
        earlier = reports;
    }
    Ok(())
}

/// Rows and columns, if standard output is a terminal that has them.
fn terminal_size() -> Option<(usize, usize)> {
    let mut size = [0_u16; 4];
    // SAFETY: the kernel writes one `winsize`, which is four such numbers.
    unsafe { libc::ioctl(libc::STDOUT_FILENO, libc::TIOCGWINSZ, size.as_mut_ptr()) };
    (size[0] > 0 && size[1] > 0).then_some((size[0].into(), size[1].into()))
}

fn screen(
    reports: &[Report],
    earlier: &[Report],
    seconds: f64,
    errors: &[Error],
    size: Option<(usize, usize)>,
) -> String {
    let panel = |report: &Report| {
        let mut panel = Panel {
            report,
            earlier: earlier.iter().find(|earlier| earlier.pid == report.pid),
            seconds,
            most_sockets: 1,
        };
        panel.most_sockets = size.map_or(usize::MAX, |(rows, _)| {
            let room = (rows / reports.len()).saturating_sub(panel.to_string().lines().count());
            room.max(FEWEST_SOCKETS)
        });
        panel.to_string()
    };
    let errors = errors.iter().map(|error| format!("{error}\n"));
    let parts: Vec<_> = errors.chain(reports.iter().map(panel)).collect();
    if parts.is_empty() {
        stat::NOBODY.into()
    } else {
        parts.join("\n")
    }
}

fn draw(screen: &str, size: Option<(usize, usize)>) -> io::Result<()> {
    let mut output = io::stdout().lock();
    let Some((rows, columns)) = size else {
        return writeln!(output, "{screen}");
    };
    let cut = |line: &str| line.chars().take(columns - 1).collect::<String>() + ERASE_LINE + "\n";
    let lines: String = screen.lines().take(rows - 1).map(cut).collect();
    output.write_all(format!("{HOME}{lines}{ERASE_BELOW}").as_bytes())?;
    output.flush()
}

/// One process's part of the screen.
struct Panel<'a> {
    report: &'a Report,
    earlier: Option<&'a Report>,
    seconds: f64,
    most_sockets: usize,
}

/// Packets in and out, bytes in and out, and packets lost: retransmitted, or dropped unread.
fn socket_totals(socket: &Socket) -> [Option<u64>; 5] {
    let Some(tcp) = &socket.tcp else {
        return [socket.datagrams_received, None, None, None, socket.drops];
    };
    if rings::carry(socket) {
        return [
            None,
            None,
            Some(tcp.bytes_received),
            Some(tcp.bytes_sent),
            None,
        ];
    }
    [
        tcp.segments_received,
        tcp.segments_sent,
        tcp.bytes_received,
        tcp.bytes_sent,
        tcp.retransmissions,
    ]
    .map(Some)
}

/// Packets a second, from the rates of [`socket_totals`].
fn activity(rates: &[Option<f64>; 5]) -> f64 {
    match *rates {
        [None, None, Some(received), Some(sent), _] => (received + sent) / BYTES_OF_A_MESSAGE,
        [received, sent, ..] => received.unwrap_or(0.0) + sent.unwrap_or(0.0),
    }
}

/// Short, and near the left edge, so that a narrow terminal still shows it.
fn carrier(socket: &Socket) -> String {
    let mut drivers: Vec<_> = socket.via.iter().map(|via| via.driver.as_str()).collect();
    drivers.dedup();
    if socket.accelerated {
        drivers.join(",")
    } else {
        "kernel".into()
    }
}

fn device_totals(device: &Device) -> [Option<u64>; 3] {
    let dropped = device.drops.values().sum();
    [device.frames_received, device.frames_sent, dropped].map(Some)
}

impl Panel<'_> {
    /// A total that has started again, as after a hand-over, has no rate.
    fn rates<const N: usize>(
        &self,
        now: [Option<u64>; N],
        before: Option<[Option<u64>; N]>,
    ) -> [Option<f64>; N] {
        std::array::from_fn(|index| {
            Some(now[index]?.checked_sub(before?[index]?)? as f64 / self.seconds)
        })
    }

    fn busiest_first(&self) -> Vec<(&Socket, [Option<f64>; 5])> {
        let key = |socket: &Socket| (socket.inode, socket.local, socket.peer, socket.accelerated);
        let earlier = self.earlier.iter().flat_map(|report| &report.sockets);
        let earlier: HashMap<_, _> = earlier.map(|it| (key(it), socket_totals(it))).collect();
        let rates = |it| self.rates(socket_totals(it), earlier.get(&key(it)).copied());
        let mut sockets: Vec<_> = self
            .report
            .sockets
            .iter()
            .map(|it| (it, rates(it)))
            .collect();
        sockets.sort_by(|(_, one), (_, other)| activity(other).total_cmp(&activity(one)));
        sockets
    }

    fn sockets(&self) -> impl Display {
        let columns = [
            Right("FD"),
            Left("DRIVER"),
            Left("PROTO"),
            Left("STATE"),
            Left("LOCAL"),
            Left("PEER"),
            Right("IN/s"),
            Right("OUT/s"),
            Right("B IN/s"),
            Right("B OUT/s"),
            Right("LOST/s"),
            Right("RECV-Q"),
            Right("SEND-Q"),
            Right("RTT"),
        ];
        let sockets = self.busiest_first().into_iter().take(self.most_sockets);
        let rows = sockets.map(|(socket, rates)| {
            let queues = [socket.receive_queue, socket.send_queue];
            let [fd, identity @ ..] = text::identity(socket);
            let mut cells = ([fd, carrier(socket)].into_iter().chain(identity))
                .chain(rates.map(|rate| or_dash(rate.map(scaled))))
                .chain(queues.map(|queue| queue.to_string()))
                .chain([text::round_trip(socket)]);
            std::array::from_fn(|_| cells.next().unwrap_or_default())
        });
        Table::new(columns, rows)
    }

    fn devices(&self) -> impl Display {
        let columns = [
            Left("INTERFACE"),
            Left("DRIVER"),
            Left("LINK"),
            Right("FRAMES IN/s"),
            Right("FRAMES OUT/s"),
            Right("DROPS/s"),
        ];
        let row = |device: &Device| {
            let mut earlier = self.earlier.iter().flat_map(|it| &it.summary.devices);
            let earlier = earlier.find(|earlier| earlier.interface == device.interface);
            let rates = self.rates(device_totals(device), earlier.map(device_totals));
            let [received, sent, dropped] = rates.map(|rate| or_dash(rate.map(scaled)));
            let (interface, driver) = (device.interface.clone(), device.driver.clone());
            [
                interface,
                driver,
                text::link(device),
                received,
                sent,
                dropped,
            ]
        };
        Table::new(columns, self.report.summary.devices.iter().map(row))
    }
}

impl Display for Panel<'_> {
    fn fmt(&self, out: &mut Formatter<'_>) -> fmt::Result {
        let Report {
            sockets, summary, ..
        } = self.report;
        write!(out, "{}\n{}", text::headline(self.report), self.sockets())?;
        if let hidden @ 1.. = sockets.len().saturating_sub(self.most_sockets) {
            writeln!(out, "  and {hidden} more")?;
        }
        write!(out, "{}{}", text::reasons(sockets), self.devices())?;
        if !summary.counters.is_empty() {
            writeln!(out)?;
            text::write_rings(out, self.report)?;
            text::write_troubles(out, summary)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use sidewire_control::view::Summary;

    use super::*;

    fn report(received: impl Iterator<Item = u64>) -> [Report; 1] {
        let sockets = (3..).zip(received).map(|(fd, received)| Socket {
            fd: Some(fd),
            inode: Some(fd as u64),
            datagrams_received: Some(received),
            ..Socket::default()
        });
        [Report {
            pid: 7,
            command: "feed\x1b".into(),
            sockets: sockets.collect(),
            summary: Summary::default(),
        }]
    }

    #[test]
    fn the_busiest_sockets_fill_the_terminal() {
        let (before, now) = (
            report([500; 30].into_iter()),
            report((1..=30).map(|n| 500 + n * 1000)),
        );
        let screen = screen(&now, &before, 2.0, &[], Some((12, 200)));
        let lines: Vec<_> = screen.lines().collect();
        assert_eq!(lines[0], "feed? (process 7): 0 of 30 sockets accelerated");
        let first: Vec<_> = lines[3].split_whitespace().collect();
        assert_eq!((first[0], first[1], first[6]), ("32", "kernel", "15k"));
        assert_eq!((lines.len(), lines[10]), (11, "  and 23 more"));
    }
}
