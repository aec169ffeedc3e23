//! The program that sends the orders. It knows nothing of sidewire.

use std::ffi::c_int;
use std::io::{self, ErrorKind};
use std::mem;
use std::net::{Ipv4Addr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{
    SOF_TIMESTAMPING_OPT_TSONLY, SOF_TIMESTAMPING_RX_SOFTWARE, SOF_TIMESTAMPING_SOFTWARE,
    SOF_TIMESTAMPING_TX_SOFTWARE,
};
use sidewire_lab::echo::{MESSAGE_LENGTH, Protocol};

use super::{Ask, Message};
use crate::Result;
use crate::c_library::{check, set_option};

#[derive(clap::Args)]
pub(crate) struct Trader {
    protocol: Protocol,
    exchange: SocketAddr,
    /// Time each order by the socket's timestamps
    #[arg(long)]
    timed: bool,
}

/// Its calls go through the C library.
struct Connection(OwnedFd);

impl Connection {
    fn open(protocol: Protocol, exchange: SocketAddr) -> io::Result<Self> {
        if protocol == Protocol::Tcp {
            let stream = TcpStream::connect(exchange)?;
            stream.set_nodelay(true)?;
            return Ok(Self(stream.into()));
        }
        let socket = UdpSocket::bind((Ipv4Addr::UNSPECIFIED, 0))?;
        socket.connect(exchange)?;
        Ok(Self(socket.into()))
    }

    fn ask_for_timestamps(&self) -> io::Result<()> {
        let flags = SOF_TIMESTAMPING_RX_SOFTWARE
            | SOF_TIMESTAMPING_TX_SOFTWARE
            | SOF_TIMESTAMPING_SOFTWARE
            | SOF_TIMESTAMPING_OPT_TSONLY;
        set_option(&self.0, libc::SOL_SOCKET, libc::SO_TIMESTAMPING, flags)
    }

    /// Gives the length, and the software timestamp or 0.
    fn receive(&self, message: &mut Message, flags: c_int) -> io::Result<(usize, u64)> {
        let mut control = [0_u64; 16];
        let mut buffer = libc::iovec {
            iov_base: message.as_mut_ptr().cast(),
            iov_len: message.len(),
        };
        // SAFETY: all zeros is a valid `msghdr`, and its buffers outlive the call.
        let length = check(unsafe {
            let mut header: libc::msghdr = mem::zeroed();
            (header.msg_iov, header.msg_iovlen) = (&mut buffer, 1);
            header.msg_control = control.as_mut_ptr().cast();
            header.msg_controllen = size_of_val(&control);
            libc::recvmsg(self.0.as_raw_fd(), &mut header, flags)
        })?;
        // The times come first, after a header of two words.
        Ok((length as usize, control[2] * 1_000_000_000 + control[3]))
    }

    fn send(&self, message: &[u8]) -> io::Result<()> {
        let (fd, start) = (self.0.as_raw_fd(), message.as_ptr().cast());
        // SAFETY: the message has that length.
        check(unsafe { libc::send(fd, start, message.len(), libc::MSG_NOSIGNAL) }).map(drop)
    }

    fn window(&self) -> io::Result<u64> {
        // SAFETY: the structure is plain numbers, and has the length given.
        unsafe {
            let mut info: libc::tcp_info = mem::zeroed();
            let (value, mut length) = ((&raw mut info).cast(), size_of_val(&info) as u32);
            let fd = self.0.as_raw_fd();
            check(libc::getsockopt(
                fd,
                libc::SOL_TCP,
                libc::TCP_INFO,
                value,
                &mut length,
            ))?;
            Ok(info.tcpi_snd_cwnd.into())
        }
    }
}

impl Trader {
    pub(crate) fn run(self) -> Result<()> {
        let connection = Connection::open(self.protocol, self.exchange)?;
        if self.protocol == Protocol::Udp {
            connection.send(&[])?;
        }
        if self.timed {
            connection.ask_for_timestamps()?;
        }
        match self.trade(&connection) {
            Err(error) if error.kind() == ErrorKind::ConnectionReset => Ok(()),
            ended => Ok(ended?),
        }
    }

    fn trade(&self, connection: &Connection) -> io::Result<()> {
        let (mut message, mut cost): (Message, u64) = ([0; MESSAGE_LENGTH], 0);
        loop {
            let (length, arrived) = connection.receive(&mut message, 0)?;
            let ask = message[0];
            if length == 0 || ask == Ask::Leave as u8 {
                return Ok(());
            }
            let figure = if ask == Ask::Window as u8 {
                connection.window()?
            } else {
                cost
            };
            message[..8].copy_from_slice(&figure.to_ne_bytes());
            connection.send(&message)?;
            if ask == Ask::Pause as u8 {
                io::stdin().read_line(&mut String::new())?;
            }
            if self.timed
                && let Ok((_, left)) = connection.receive(&mut message, libc::MSG_ERRQUEUE)
            {
                cost = left.saturating_sub(arrived);
            }
        }
    }
}
