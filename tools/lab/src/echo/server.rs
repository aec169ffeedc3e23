//! An ordinary echo server. It knows nothing of sidewire.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{IpAddr, SocketAddr, TcpListener, UdpSocket};

use super::{MESSAGE_LENGTH, Protocol};

/// How a program waits for its next message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waiting {
    Block,
    /// Asks a non-blocking socket again and again.
    Spin,
}

/// Serves one peer, on a free port of `address`, until that peer hangs up.
pub fn serve(protocol: Protocol, address: IpAddr, waiting: Waiting) -> io::Result<()> {
    let served = match protocol {
        Protocol::Tcp => serve_stream(address, waiting),
        Protocol::Udp => serve_datagrams(address, waiting),
    };
    served.or_else(|error| match error.kind() {
        ErrorKind::ConnectionReset => Ok(()),
        _ => Err(error),
    })
}

/// Tells the [`Session`](super::Session) that started this process where it is ready.
pub fn announce(address: SocketAddr) -> io::Result<()> {
    writeln!(io::stdout(), "{address}")
}

fn serve_stream(address: IpAddr, waiting: Waiting) -> io::Result<()> {
    let listener = TcpListener::bind((address, 0))?;
    announce(listener.local_addr()?)?;
    let (mut stream, _) = listener.accept()?;
    stream.set_nodelay(true)?;
    stream.set_nonblocking(waiting == Waiting::Spin)?;
    let mut message = [0; MESSAGE_LENGTH];
    loop {
        match spin(|| stream.read(&mut message))? {
            0 => return Ok(()),
            length => stream.write_all(&message[..length])?,
        }
    }
}

fn serve_datagrams(address: IpAddr, waiting: Waiting) -> io::Result<()> {
    let socket = UdpSocket::bind((address, 0))?;
    socket.set_nonblocking(waiting == Waiting::Spin)?;
    announce(socket.local_addr()?)?;
    let mut message = [0; MESSAGE_LENGTH];
    loop {
        let (length, peer) = spin(|| socket.recv_from(&mut message))?;
        socket.send_to(&message[..length], peer)?;
    }
}

fn spin<T>(mut receive: impl FnMut() -> io::Result<T>) -> io::Result<T> {
    loop {
        match receive() {
            Err(error) if error.kind() == ErrorKind::WouldBlock => {}
            result => return result,
        }
    }
}
