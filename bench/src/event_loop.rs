//! An ordinary echo server around `epoll_wait`. Beside its sockets, the set holds a timer and
//! standard input, which are always the kernel's.

use std::io::{self, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use libc::epoll_event;
use rustix::time::{TimerfdClockId, TimerfdFlags, timerfd_create};
use sidewire_lab::echo::{MESSAGE_LENGTH, Protocol, announce};

use crate::c_library::{check, reset_on_close};

const INPUT: u64 = u64::MAX;
const TIMER: u64 = u64::MAX - 1;
const SOCKET: u64 = u64::MAX - 2;

/// Serves until a peer hangs up. Answers each line of standard input with its count of connections.
pub(crate) fn serve(protocol: Protocol, address: IpAddr) -> io::Result<()> {
    let set = Set::new()?;
    let timer = timerfd_create(TimerfdClockId::Monotonic, TimerfdFlags::CLOEXEC)?;
    set.add(&timer, TIMER)?;
    set.add(&io::stdin(), INPUT)?;
    match protocol {
        Protocol::Tcp => serve_streams(&set, TcpListener::bind((address, 0))?),
        Protocol::Udp => serve_datagrams(&set, UdpSocket::bind((address, 0))?),
    }
}

fn serve_streams(set: &Set, listener: TcpListener) -> io::Result<()> {
    set.add(&listener, SOCKET)?;
    announce(listener.local_addr()?)?;
    let (mut streams, mut message) = (Vec::<TcpStream>::new(), [0; MESSAGE_LENGTH]);
    set.run(|token| {
        if token == INPUT {
            println!("{}", streams.len());
            return Ok(io::stdin().read_line(&mut String::new())? > 0);
        } else if token == SOCKET {
            let (stream, _) = listener.accept()?;
            stream.set_nodelay(true)?;
            reset_on_close(&stream)?;
            set.add(&stream, streams.len() as u64)?;
            streams.push(stream);
            return Ok(true);
        }
        let stream = &mut streams[token as usize];
        match stream.read(&mut message) {
            Ok(length @ 1..) => stream.write_all(&message[..length]).map(|()| true),
            _ => Ok(false),
        }
    })
}

fn serve_datagrams(set: &Set, socket: UdpSocket) -> io::Result<()> {
    set.add(&socket, SOCKET)?;
    announce(socket.local_addr()?)?;
    let mut message = [0; MESSAGE_LENGTH];
    set.run(|token| {
        if token == SOCKET {
            let (length, peer) = socket.recv_from(&mut message)?;
            socket.send_to(&message[..length], peer)?;
        }
        Ok(token == SOCKET)
    })
}

/// Through the C library, where a preloaded one can see it.
struct Set(OwnedFd);

impl Set {
    fn new() -> io::Result<Self> {
        // SAFETY: the descriptor is new, and so ours.
        Ok(Self(unsafe {
            OwnedFd::from_raw_fd(check(libc::epoll_create1(0))?)
        }))
    }

    fn add(&self, member: &impl AsRawFd, token: u64) -> io::Result<()> {
        let mut event = epoll_event {
            events: libc::EPOLLIN as u32,
            u64: token,
        };
        let (set, member) = (self.0.as_raw_fd(), member.as_raw_fd());
        // SAFETY: `event` outlives the call.
        check(unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, member, &mut event) }).map(drop)
    }

    /// Gives `handle` the token of each ready member, for as long as it says to go on.
    fn run(&self, mut handle: impl FnMut(u64) -> io::Result<bool>) -> io::Result<()> {
        let mut events = [epoll_event { events: 0, u64: 0 }; 64];
        loop {
            let (room, length) = (events.as_mut_ptr(), events.len() as i32);
            // SAFETY: `events` has room for `length` entries.
            let count = check(unsafe { libc::epoll_wait(self.0.as_raw_fd(), room, length, -1) })?;
            for event in &events[..count as usize] {
                if !handle(event.u64)? {
                    return Ok(());
                }
            }
        }
    }
}
