//! The far host's side: plain kernel sockets, and the stopwatch.

use std::io::{self, ErrorKind, Read};
use std::net::{TcpStream, UdpSocket};
use std::time::{Duration, Instant};

use sidewire_lab::Host;
use sidewire_tests::TIME_LIMIT;

use super::{FEED, MESSAGE_LENGTH, Tick};

pub(super) struct Publisher {
    socket: UdpSocket,
    sequence: u64,
}

impl Publisher {
    /// Its address chooses the interface.
    pub(super) fn new(host: &Host) -> io::Result<Self> {
        let socket = host.run(|| UdpSocket::bind((host.ipv4(), 0)))?;
        socket.connect(FEED)?;
        let sequence = 0;
        Ok(Self { socket, sequence })
    }

    pub(super) fn publish(&mut self, price: u64) -> io::Result<Tick> {
        self.sequence += 1;
        let sequence = self.sequence;
        let tick = Tick { sequence, price };
        self.socket.send(&tick.encode()).map(|_| tick)
    }

    /// From before a cheap tick is sent until its order has been read from `orders`, by spinning.
    pub(super) fn time_an_order(&mut self, mut orders: &TcpStream) -> io::Result<Duration> {
        let (mut order, mut filled) = ([0; MESSAGE_LENGTH], 0);
        let start = Instant::now();
        let tick = self.publish(Tick::FAIR_PRICE - 1)?;
        while filled < MESSAGE_LENGTH {
            match orders.read(&mut order[filled..]) {
                Ok(0) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok(length) => filled += length,
                Err(it) if it.kind() == ErrorKind::WouldBlock && start.elapsed() < TIME_LIMIT => {}
                Err(error) => return Err(error),
            }
        }
        let elapsed = start.elapsed();
        match Tick::decode(&order) == tick {
            true => Ok(elapsed),
            false => Err(io::Error::other("an order is not for the last tick")),
        }
    }
}
