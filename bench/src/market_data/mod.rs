//! A sequenced multicast feed, and the programs that subscribe to it.

pub(crate) mod burst;
mod exchange;
mod subscribers;
pub(crate) mod tick_to_trade;

use std::fmt;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::process::Command;

use sidewire_lab::Counters;

pub(crate) use subscribers::Subscriber;

use crate::{Bench, Result, server};

const FEED: SocketAddrV4 = SocketAddrV4::new(Ipv4Addr::new(239, 1, 1, 1), 7000);
/// Of a tick, and of an order.
const MESSAGE_LENGTH: usize = 64;

/// A tick, or the order that answers it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Tick {
    sequence: u64,
    price: u64,
}

impl Tick {
    /// The trader buys below this.
    const FAIR_PRICE: u64 = 100;
    /// The feed's last tick has this price.
    const CLOSE: u64 = u64::MAX;

    fn encode(self) -> [u8; MESSAGE_LENGTH] {
        let mut message = [0; MESSAGE_LENGTH];
        message[..8].copy_from_slice(&self.sequence.to_be_bytes());
        message[8..16].copy_from_slice(&self.price.to_be_bytes());
        message
    }

    fn decode(message: &[u8; MESSAGE_LENGTH]) -> Self {
        let word = |index: usize| u64::from_be_bytes(message.as_chunks().0[index]);
        Self {
            sequence: word(0),
            price: word(1),
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Contender<'a> {
    BlockingKernel,
    SpinningKernel,
    /// The blocking program, with this driver and otherwise default settings.
    Shared(&'a str),
    /// The same with `--exclusive-multicast`.
    Exclusive(&'a str),
}

impl<'a> Contender<'a> {
    /// XDP cannot share a group, and the `ud` driver's gateway shares every one.
    fn accelerated(bench: &'a Bench) -> impl Iterator<Item = Self> {
        let drivers = bench.drivers.iter();
        let all = drivers.flat_map(|driver| [Self::Shared(driver), Self::Exclusive(driver)]);
        all.filter(|it| !matches!(it, Self::Shared("xdp") | Self::Exclusive("ud")))
    }

    fn driver(self) -> Option<&'a str> {
        match self {
            Self::Shared(driver) | Self::Exclusive(driver) => Some(driver),
            Self::BlockingKernel | Self::SpinningKernel => None,
        }
    }

    /// What sets it apart from others with its driver.
    fn manner(self) -> &'static str {
        match self {
            Self::BlockingKernel => "blocking",
            Self::SpinningKernel => "spinning",
            Self::Shared(_) => "shared",
            Self::Exclusive(_) => "exclusive",
        }
    }

    /// The next arguments name the [`Subscriber`]'s job.
    fn command(self, bench: &Bench) -> Command {
        let mut command = server::command(self.driver());
        command
            .args(["subscriber", &bench.lab.near.ipv4().to_string()])
            .args((self == Self::SpinningKernel).then_some("--spin"));
        if let Self::Exclusive(_) = self {
            command.env("SIDEWIRE_EXCLUSIVE_MULTICAST", "1");
        }
        bench.cores.server.pin(&mut command);
        command
    }

    /// Runs a turn, which counts only if it went the way that the name promises.
    fn checked<T>(self, bench: &Bench, turn: impl FnOnce() -> Result<T>) -> Result<T> {
        let before = bench.lab.near.counters()?;
        let result = turn()?;
        let seen: Counters = bench.lab.near.counters()? - before;
        let as_promised = match self {
            Self::BlockingKernel | Self::SpinningKernel => seen.kernel_carried() > 0,
            Self::Shared(_) => seen.kernel_carried() == 0,
            Self::Exclusive(_) => seen.kernel_packets() == 0,
        };
        match as_promised {
            true => Ok(result),
            false => Err(format!("{self} went the wrong way: {seen:?}").into()),
        }
    }
}

impl fmt::Display for Contender<'_> {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self.driver() {
            Some(driver) => write!(formatter, "sidewire, {driver}, {}", self.manner()),
            None => write!(formatter, "{} kernel", self.manner()),
        }
    }
}
