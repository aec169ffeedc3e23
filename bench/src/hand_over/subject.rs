//! The program whose calls are timed. After each, the kernel must confirm that the move happened.

use std::io;
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, FromRawFd};
use std::thread::sleep;
use std::time::{Duration, Instant};

use libc::c_int;
use sidewire_tests::conformance::kit::use_all;
use sidewire_tests::{TIME_LIMIT, unseen_call};

use super::*;
use crate::c_library::{check, mark, reset_on_close, set_option};

#[derive(clap::Args)]
pub(crate) struct Subject {
    peer: SocketAddr,
    #[arg(long)]
    accelerated: bool,
    /// Only hold one connection
    #[arg(long)]
    idle: bool,
    /// Only accept, with a system call before and after that marks the place in a trace
    #[arg(long)]
    marked: bool,
}

impl Subject {
    pub(crate) fn run(self) -> Result<()> {
        if self.idle {
            let connection = TcpStream::connect(self.peer)?;
            self.expect_accelerated(&connection)?;
            return Ok(report_and_wait()?);
        }
        let listener = kernel_listener()?;
        report_and_wait()?;
        if self.marked {
            return (0..SAMPLES).try_for_each(|_| self.accept_between_marks(&listener));
        }
        self.fork(1, USE_OF_ONE, RETURN_OF_ONE)?;
        for _ in 0..SAMPLES {
            let (adopted, _) = timed(ADOPTION, || listener.accept())?;
            self.expect_accelerated(&adopted)?;
            timed(HAND_OVER, || turn_on(&adopted, libc::SO_MARK))?;
            expect_with_kernel(&adopted)?;
            reset_on_close(&adopted)?;
        }
        drop(listener);
        self.fork(CROWD, USE_OF_CROWD, RETURN_OF_CROWD)
    }

    fn accept_between_marks(&self, listener: &TcpListener) -> Result<()> {
        mark();
        let (adopted, _) = listener.accept()?;
        mark();
        self.expect_accelerated(&adopted)?;
        Ok(reset_on_close(&adopted)?)
    }

    fn fork(&self, count: usize, fork_row: &str, return_row: &str) -> Result<()> {
        let connections = (0..count).map(|_| TcpStream::connect(self.peer));
        let connections = connections.collect::<io::Result<Vec<_>>>()?;
        connections
            .iter()
            .try_for_each(|ours| self.expect_accelerated(ours))?;
        let child = timed(fork_row, || fork_a_user(&connections))?;
        connections.iter().try_for_each(expect_with_kernel)?;
        sleep(REST);
        timed(return_row, || {
            end(child)?;
            connections
                .iter()
                .try_for_each(|ours| self.await_adoption(ours))
        })?;
        Ok(connections.iter().try_for_each(reset_on_close)?)
    }

    fn expect_accelerated(&self, connection: &TcpStream) -> Result<()> {
        match self.accelerated && is_with_kernel(connection) {
            true => Err("a connection is not accelerated".into()),
            false => Ok(()),
        }
    }

    /// The library's lock is held throughout an adoption, so the last call waits for its end.
    fn await_adoption(&self, connection: &TcpStream) -> Result<()> {
        let start = Instant::now();
        while self.expect_accelerated(connection).is_err() && start.elapsed() < TIME_LIMIT {
            sleep(Duration::from_micros(100));
        }
        connection.peer_addr()?;
        self.expect_accelerated(connection)
    }
}

pub(super) fn report_and_wait() -> io::Result<()> {
    println!("ready");
    io::stdin().read_line(&mut String::new()).map(drop)
}

pub(super) fn timed<T>(row: &str, call: impl FnOnce() -> T) -> T {
    let start = Instant::now();
    let result = call();
    let time = start.elapsed();
    println!("{row}\t{}", time.as_nanos());
    result
}

/// The kernel's socket of an adopted connection may still have its peer's name, but it refuses to
/// send even nothing.
pub(super) fn is_with_kernel(connection: &TcpStream) -> bool {
    let (fd, flags) = (
        connection.as_raw_fd(),
        libc::MSG_NOSIGNAL | libc::MSG_DONTWAIT,
    );
    // SAFETY: the length is zero, so the kernel does not read the null buffer.
    unsafe { unseen_call(libc::SYS_sendto, &[fd as usize, 0, 0, flags as usize]) == 0 }
}

fn expect_with_kernel(connection: &TcpStream) -> Result<()> {
    match is_with_kernel(connection) {
        true => Ok(()),
        false => Err("a connection was not handed to the kernel".into()),
    }
}

fn turn_on(socket: &impl AsRawFd, name: c_int) -> io::Result<()> {
    set_option::<c_int>(socket, libc::SOL_SOCKET, name, 1)
}

/// `SO_REUSEPORT` keeps a listener with the kernel.
fn kernel_listener() -> io::Result<TcpListener> {
    // SAFETY: the descriptor is new, and nobody else has it.
    let listener = unsafe {
        TcpListener::from_raw_fd(check(libc::socket(libc::AF_INET, libc::SOCK_STREAM, 0))?)
    };
    turn_on(&listener, libc::SO_REUSEPORT)?;
    rustix::net::bind(&listener, &SocketAddr::from((Ipv4Addr::UNSPECIFIED, PORT)))?;
    // SAFETY: `listen` takes no pointer.
    check(unsafe { libc::listen(listener.as_raw_fd(), 2 * SAMPLES as c_int) })?;
    Ok(listener)
}

/// Returns once the child has polled them all.
fn fork_a_user(connections: &[TcpStream]) -> io::Result<libc::pid_t> {
    let (mut done, tell) = io::pipe()?;
    // SAFETY: the process has no other thread of its own.
    let child = check(unsafe { libc::fork() })?;
    if child == 0 {
        use_all(connections.iter().map(AsRawFd::as_raw_fd));
        drop(tell);
        loop {
            std::thread::park();
        }
    }
    drop(tell);
    done.read_to_end(&mut Vec::new()).map(|_| child)
}

fn end(child: libc::pid_t) -> io::Result<()> {
    // SAFETY: the process is our child, and no status is asked for.
    unsafe {
        check(libc::kill(child, libc::SIGKILL))?;
        check(libc::waitpid(child, std::ptr::null_mut(), 0)).map(drop)
    }
}
