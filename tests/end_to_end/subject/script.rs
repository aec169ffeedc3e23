//! What the subject does with its connections, once it has them all.

use std::io::{self, ErrorKind, Read, Write};
use std::net::TcpStream;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};
use std::{process, thread};

use super::payload::{self, Payload};

pub(super) fn run(script: &str, streams: Vec<TcpStream>) -> io::Result<()> {
    match script {
        "echo" => echo_on_threads(streams),
        "echo-with-epoll" => echo_with_epoll(streams),
        "sleep-then-echo" => {
            println!("sleeping");
            io::stdin().read_line(&mut String::new())?;
            echo_on_threads(streams)
        }
        "exchange" => {
            println!("{}", payload::exchange(&streams[0])?);
            Ok(())
        }
        "fill-and-exit" => fill_and_exit(&streams[0]),
        _ => panic!("unknown script {script}"),
    }
}

/// Returns whether there may be more.
pub(super) fn echo_once(mut stream: &TcpStream) -> io::Result<bool> {
    let mut buffer = [0; 4096];
    let length = stream.read(&mut buffer)?;
    stream.write_all(&buffer[..length])?;
    Ok(length > 0)
}

fn echo_on_threads(streams: Vec<TcpStream>) -> io::Result<()> {
    let start = |stream| thread::spawn(move || while echo_once(&stream).unwrap() {});
    let threads: Vec<_> = streams.into_iter().map(start).collect();
    threads
        .into_iter()
        .for_each(|thread| thread.join().unwrap());
    Ok(())
}

/// The sockets do not block, so a false event is an error.
fn echo_with_epoll(streams: Vec<TcpStream>) -> io::Result<()> {
    let set = Epoll::new();
    for (index, stream) in streams.iter().enumerate() {
        stream.set_nonblocking(true)?;
        set.add(stream, index);
    }
    let mut streams: Vec<_> = streams.into_iter().map(Some).collect();
    while streams.iter().any(Option::is_some) {
        for index in set.wait() {
            let stream = streams[index]
                .as_ref()
                .expect("a closed socket has no events");
            if !echo_once(stream)? {
                streams[index] = None;
            }
        }
    }
    Ok(())
}

pub(super) struct Epoll(OwnedFd);

impl Epoll {
    pub(super) fn new() -> Self {
        // SAFETY: the call takes no pointer, and the descriptor is new.
        Self(unsafe { OwnedFd::from_raw_fd(libc::epoll_create1(0)) })
    }

    pub(super) fn add(&self, stream: &TcpStream, index: usize) {
        let mut event = libc::epoll_event {
            events: libc::EPOLLIN as u32,
            u64: index as u64,
        };
        let (set, fd) = (self.0.as_raw_fd(), stream.as_raw_fd());
        // SAFETY: the event outlives the call.
        let result = unsafe { libc::epoll_ctl(set, libc::EPOLL_CTL_ADD, fd, &mut event) };
        assert_eq!(result, 0);
    }

    pub(super) fn wait(&self) -> impl Iterator<Item = usize> {
        let mut events = [libc::epoll_event { events: 0, u64: 0 }; 16];
        let (set, room) = (self.0.as_raw_fd(), events.len() as _);
        let count = loop {
            // SAFETY: there is room for that many events.
            match unsafe { libc::epoll_wait(set, events.as_mut_ptr(), room, -1) } {
                -1 => assert_eq!(io::Error::last_os_error().kind(), ErrorKind::Interrupted),
                count => break count as usize,
            }
        };
        let ready = events.into_iter().take(count);
        ready.map(|event| event.u64 as usize)
    }
}

/// Writes until nothing more is taken, and exits without closing the socket.
fn fill_and_exit(mut stream: &TcpStream) -> io::Result<()> {
    stream.set_nonblocking(true)?;
    let (mut payload, mut block, mut written) = (Payload::new(0), [0; 8192], 0);
    loop {
        payload.fill(&mut block);
        let taken = match stream.write(&block) {
            Err(error) if error.kind() == ErrorKind::WouldBlock => 0,
            result => result?,
        };
        written += taken;
        if taken < block.len() {
            println!("{written} written");
            process::exit(0);
        }
    }
}
