//! Ordinary programs that read the feed. They know nothing of sidewire.

use std::io::{self, ErrorKind, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::time::Instant;

use libc::{SO_RCVBUFFORCE, SOL_SOCKET, c_int};
use sidewire_tests::TIME_LIMIT;

use super::{FEED, MESSAGE_LENGTH, Tick};
use crate::Result;
use crate::c_library::set_option;

const RECEIVE_BUFFER: c_int = 4 << 20;

#[derive(clap::Args)]
pub(crate) struct Subscriber {
    interface: Ipv4Addr,
    #[arg(long)]
    spin: bool,
    #[command(subcommand)]
    job: Job,
}

#[derive(clap::Subcommand)]
enum Job {
    /// Answer each cheap tick with an order
    Trade { exchange: SocketAddr },
    /// For each count on standard input, read that many ticks and print the nanoseconds taken
    Drain,
}

struct Feed {
    socket: UdpSocket,
    sequence: u64,
}

impl Subscriber {
    pub(crate) fn run(self) -> Result<()> {
        let socket = UdpSocket::bind(FEED)?;
        // The host's limit, which may be lower, stands in a user namespace.
        let _ = set_option(&socket, SOL_SOCKET, SO_RCVBUFFORCE, RECEIVE_BUFFER);
        socket.join_multicast_v4(FEED.ip(), &self.interface)?;
        socket.set_nonblocking(self.spin)?;
        let sequence = 0;
        let feed = Feed { socket, sequence };
        match self.job {
            Job::Trade { exchange } => trade(feed, TcpStream::connect(exchange)?),
            Job::Drain => drain(feed),
        }
    }
}

impl Feed {
    /// Fails unless it is the next in sequence.
    fn next(&mut self) -> Result<Tick> {
        let mut message = [0; MESSAGE_LENGTH];
        while let Err(error) = self.socket.recv(&mut message) {
            if error.kind() != ErrorKind::WouldBlock {
                return Err(error.into());
            }
        }
        self.sequence += 1;
        match Tick::decode(&message) {
            tick if tick.sequence == self.sequence => Ok(tick),
            tick => Err(format!("tick {} came for {}", tick.sequence, self.sequence).into()),
        }
    }
}

fn trade(mut feed: Feed, mut orders: TcpStream) -> Result<()> {
    orders.set_nodelay(true)?;
    loop {
        match feed.next()? {
            tick if tick.price == Tick::CLOSE => return Ok(()),
            tick if tick.price < Tick::FAIR_PRICE => orders.write_all(&tick.encode())?,
            _ => {}
        }
    }
}

fn drain(mut feed: Feed) -> Result<()> {
    feed.socket.set_read_timeout(Some(TIME_LIMIT))?;
    println!("ready");
    for line in io::stdin().lines() {
        let (count, start): (u32, _) = (line?.parse()?, Instant::now());
        (0..count).try_for_each(|_| feed.next().map(drop))?;
        println!("{}", start.elapsed().as_nanos());
    }
    Ok(())
}
