//! What matters to an order: how soon a lost one is sent again, and what the first costs after a
//! quiet spell. A trader on the near host answers each request of an exchange with an order.

mod cold;
mod lost;
mod trader;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener, UdpSocket};
use std::os::fd::{AsFd, OwnedFd};
use std::process::Command;
use std::time::Instant;

use rustix::io::Errno;
use rustix::net::{RecvFlags, SendFlags, recv, send, sockopt};
use sidewire_lab::echo::{MESSAGE_LENGTH, Protocol};
use sidewire_tests::{Counters, Program, TIME_LIMIT};

pub(crate) use cold::BENCHMARK as COLD;
pub(crate) use lost::BENCHMARK as LOST;
pub(crate) use trader::Trader;

use crate::application::Carrier;
use crate::{Bench, Result, server};

type Message = [u8; MESSAGE_LENGTH];

/// The first byte of a request. An order starts with a figure.
#[derive(Clone, Copy)]
enum Ask {
    /// The nanoseconds from the arrival of the request before to the departure of its order.
    Cost,
    /// The congestion window, in segments.
    Window,
    /// After this order the trader makes no socket call until it is told to.
    Pause,
    Leave,
}

/// The far end, and its trader. It is used from a thread on the far host and the peer's core.
struct Exchange<'a> {
    bench: &'a Bench,
    carrier: Carrier<'a>,
    socket: OwnedFd,
    trader: Program,
    /// The near host's, once the two ends have met.
    counters: Counters,
}

impl<'a> Exchange<'a> {
    /// Runs `work` with a trader under the latency profile.
    fn visit<T: Send>(
        bench: &'a Bench,
        (carrier, protocol): (Carrier<'a>, Protocol),
        prepare: impl FnOnce(&mut Command) + Send,
        work: impl FnOnce(&mut Self) -> io::Result<T> + Send,
    ) -> Result<T> {
        let outcome = bench.lab.far.run(|| {
            let mut command = server::command(carrier);
            command.args(["trader", &protocol.to_string()]);
            prepare(command.env("SIDEWIRE_PROFILE", "latency"));
            let (socket, trader) = meet(bench, protocol, command)?;
            bench.cores.peer.enter()?;
            let counters = Counters::default();
            let mut exchange = Self {
                bench,
                carrier,
                socket,
                trader,
                counters,
            };
            (0..bench.size(200, 20)).try_for_each(|_| exchange.ask(Ask::Cost).map(drop))?;
            exchange.counters = bench.lab.near.counters().map_err(io::Error::other)?;
            let result = work(&mut exchange)?;
            exchange.leave(protocol).map(|()| result)
        });
        Ok(outcome?)
    }

    fn request(&self, ask: Ask) -> io::Result<()> {
        let request: Message = [ask as u8; _];
        Ok(send(&self.socket, &request, SendFlags::NOSIGNAL).map(drop)?)
    }

    /// Spins for the next order, and gives its figure.
    fn order(&self) -> io::Result<u64> {
        let (mut order, start) = ([0; MESSAGE_LENGTH], Instant::now());
        loop {
            match recv(&self.socket, &mut order, RecvFlags::DONTWAIT) {
                Ok((MESSAGE_LENGTH, _)) => return Ok(u64::from_ne_bytes(order.as_chunks().0[0])),
                Ok(_) => return Err(ErrorKind::UnexpectedEof.into()),
                Err(Errno::AGAIN) if start.elapsed() < TIME_LIMIT => {}
                Err(errno) => return Err(errno.into()),
            }
        }
    }

    fn ask(&self, ask: Ask) -> io::Result<u64> {
        self.request(ask).and_then(|()| self.order())
    }

    /// A reset leaves nothing to be sent again during some later turn.
    fn leave(self, protocol: Protocol) -> io::Result<()> {
        let seen = self.bench.lab.near.counters().map_err(io::Error::other)? - self.counters;
        if (seen.kernel_packets() == 0) != self.carrier.is_some() {
            let carrier = self.carrier;
            return Err(io::Error::other(format!(
                "{carrier:?} went the wrong way: {seen:?}"
            )));
        }
        match protocol {
            Protocol::Tcp => sockopt::set_socket_linger(&self.socket, Some(Default::default()))?,
            Protocol::Udp => self.request(Ask::Leave)?,
        }
        drop(self.socket);
        self.trader.succeed();
        Ok(())
    }
}

/// Starts the trader, which makes the first move.
fn meet(bench: &Bench, protocol: Protocol, mut command: Command) -> io::Result<(OwnedFd, Program)> {
    let local = (bench.lab.far.ipv4(), 0);
    let mut start = |address: SocketAddr| {
        let command = bench.cores.server.pin(command.arg(address.to_string()));
        Program::start(&bench.lab.near, command)
    };
    let patient = |socket: &dyn AsFd| {
        sockopt::set_socket_timeout(socket, sockopt::Timeout::Recv, Some(TIME_LIMIT))
    };
    if protocol == Protocol::Tcp {
        let listener = TcpListener::bind(local)?;
        let trader = start(listener.local_addr()?);
        patient(&listener)?;
        let (stream, _) = listener.accept()?;
        stream.set_nodelay(true)?;
        return Ok((stream.into(), trader));
    }
    let socket = UdpSocket::bind(local)?;
    let trader = start(socket.local_addr()?);
    patient(&socket)?;
    socket.connect(socket.recv_from(&mut [])?.1)?;
    Ok((socket.into(), trader))
}
