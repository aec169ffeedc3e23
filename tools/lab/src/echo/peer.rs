//! The side that asks and holds the stopwatch: a plain kernel socket.

use std::io::{self, ErrorKind};
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::OwnedFd;
use std::time::{Duration, Instant};

use rustix::io::Errno;
use rustix::net::sockopt::{self, Timeout};
use rustix::net::{RecvFlags, SendFlags, connect_unspec, recv, send};

use super::{MESSAGE_LENGTH, Protocol, Waiting};

pub(super) const TIMEOUT: Duration = Duration::from_secs(20);

pub(super) struct Peer {
    socket: OwnedFd,
    protocol: Protocol,
    sent: u64,
}

impl Peer {
    pub(super) fn connect(protocol: Protocol, server: SocketAddr) -> io::Result<Self> {
        let socket = match protocol {
            Protocol::Tcp => connect_stream(server)?,
            Protocol::Udp => connect_datagrams(server)?,
        };
        sockopt::set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT))?;
        Ok(Self {
            socket,
            protocol,
            sent: 0,
        })
    }

    /// Sends a message unlike the last, and checks what comes back.
    pub(super) fn round_trip(&mut self, waiting: Waiting) -> io::Result<Duration> {
        self.sent += 1;
        let mut request = [0; MESSAGE_LENGTH];
        request.as_chunks_mut().0.fill(self.sent.to_be_bytes());
        let mut reply = [0; MESSAGE_LENGTH];

        let start = Instant::now();
        send(&self.socket, &request, SendFlags::NOSIGNAL)?;
        self.receive(&mut reply, waiting, start)?;
        let elapsed = start.elapsed();

        if reply != request {
            return Err(io::Error::other("a reply differs from its request"));
        }
        Ok(elapsed)
    }

    /// Resets a stream, which leaves nothing to retransmit into the next session.
    /// Says whether the server will notice.
    pub(super) fn hang_up(&self) -> bool {
        self.protocol == Protocol::Tcp && connect_unspec(&self.socket).is_ok()
    }

    fn receive(&self, mut rest: &mut [u8], waiting: Waiting, start: Instant) -> io::Result<()> {
        let flags = match waiting {
            Waiting::Block => RecvFlags::empty(),
            Waiting::Spin => RecvFlags::DONTWAIT,
        };
        while !rest.is_empty() {
            match recv(&self.socket, &mut *rest, flags) {
                Ok((0, _)) => return Err(ErrorKind::UnexpectedEof.into()),
                Ok((length, _)) => rest = &mut rest[length..],
                Err(Errno::AGAIN | Errno::INTR) if start.elapsed() < TIMEOUT => {}
                Err(Errno::AGAIN) => return Err(ErrorKind::TimedOut.into()),
                Err(errno) => return Err(errno.into()),
            }
        }
        Ok(())
    }
}

fn connect_stream(server: SocketAddr) -> io::Result<OwnedFd> {
    let stream = TcpStream::connect_timeout(&server, TIMEOUT)?;
    stream.set_nodelay(true)?;
    Ok(stream.into())
}

fn connect_datagrams(server: SocketAddr) -> io::Result<OwnedFd> {
    let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
    socket.connect(server)?;
    Ok(socket.into())
}
