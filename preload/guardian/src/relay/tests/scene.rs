//! A connection in a network namespace of the test's own, and the means to watch its relay.

use std::fs;
use std::io::{ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

use rustix::net::sockopt;
use rustix::thread::{Gid, Uid, UnshareFlags, unshare_unsafe};
use sidewire_sys::kernel;

use crate::relay::{Backlog, start};

/// It is there to end a hang, not to measure.
const TIME_LIMIT: Duration = Duration::from_secs(30);
/// More than the kernel's queues hold.
pub(super) const HUGE: usize = 48 << 20;

/// Moves the test's thread to a new network namespace.
pub(super) fn isolate() {
    // SAFETY: the table of descriptors stays shared.
    unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.expect("these tests need root");
    ip("link set lo up");
}

pub(super) fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status();
    assert!(status.unwrap().success());
}

/// The program's socket and the peer's, in a new namespace.
pub(super) fn connection() -> (TcpStream, TcpStream) {
    isolate();
    connect("127.0.0.1:80", "127.0.0.1:80")
}

/// The program is the server.
pub(super) fn connect(bound: &str, target: &str) -> (TcpStream, TcpStream) {
    let listener = TcpListener::bind(bound).unwrap();
    let peer = TcpStream::connect(target).unwrap();
    let (socket, _) = listener.accept().unwrap();
    for end in [&socket, &peer] {
        end.set_read_timeout(Some(TIME_LIMIT)).unwrap();
        end.set_write_timeout(Some(TIME_LIMIT)).unwrap();
    }
    (socket, peer)
}

pub(super) fn relayed(socket: TcpStream, backlog: Backlog<'_>) -> TcpStream {
    start(socket.as_raw_fd(), backlog).unwrap().into()
}

pub(super) fn unread(unread: &[u8]) -> Backlog<'_> {
    Backlog {
        unread,
        ..Backlog::default()
    }
}

pub(super) fn unsent(unsent: &[u8]) -> Backlog<'_> {
    Backlog {
        unsent,
        ..Backlog::default()
    }
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Caller {
    pub(super) is_root: bool,
    pub(super) has_namespaces: bool,
}

impl Caller {
    /// Works in a thread of its own, since the changes cannot be undone.
    pub(super) fn relayed(self, socket: TcpStream, backlog: Backlog<'_>) -> TcpStream {
        let work = || {
            if !self.has_namespaces {
                // Linux refuses a user namespace to whoever is in a `chroot`.
                // SAFETY: the table of descriptors stays shared.
                unsafe { unshare_unsafe(UnshareFlags::FS) }.unwrap();
                rustix::process::chroot("/usr").unwrap();
            }
            if !self.is_root {
                rustix::thread::set_thread_gid(Gid::from_raw(65534)).unwrap();
                rustix::thread::set_thread_uid(Uid::from_raw(65534)).unwrap();
            }
            relayed(socket, backlog)
        };
        thread::scope(|scope| scope.spawn(work).join().unwrap())
    }
}

pub(super) fn pattern(length: usize) -> Vec<u8> {
    (0..length).map(|index| (index % 251) as u8).collect()
}

pub(super) fn write(mut socket: &TcpStream, bytes: &[u8]) {
    socket.write_all(bytes).unwrap();
}

#[track_caller]
pub(super) fn expect(mut socket: &TcpStream, wanted: &[u8]) {
    let mut got = vec![0; wanted.len()];
    socket.read_exact(&mut got).unwrap();
    assert!(got == wanted, "{:?}", &got[..got.len().min(32)]);
}

#[track_caller]
pub(super) fn expect_end(mut socket: &TcpStream) {
    assert_eq!(socket.read(&mut [0]).unwrap(), 0);
}

#[track_caller]
pub(super) fn expect_reset(mut socket: &TcpStream) {
    let outcome = socket.read(&mut [0]).map_err(|error| error.kind());
    assert_eq!(outcome, Err(ErrorKind::ConnectionReset));
}

pub(super) fn reset(socket: TcpStream) {
    sockopt::set_socket_linger(&socket, Some(Duration::ZERO)).unwrap();
}

#[track_caller]
pub(super) fn wait_for_event(socket: &TcpStream, event: i16) {
    wait_until(|| kernel::readiness(socket.as_raw_fd(), event) & event != 0);
}

#[track_caller]
pub(super) fn wait_until(mut condition: impl FnMut() -> bool) {
    let start = Instant::now();
    while !condition() {
        assert!(start.elapsed() < TIME_LIMIT, "gave up waiting");
        thread::sleep(Duration::from_millis(2));
    }
}

/// The folders in `/proc` of the other processes in this thread's network namespace.
fn neighbours() -> Vec<PathBuf> {
    let network = |folder: &Path| fs::read_link(folder.join("ns/net")).ok();
    let ours = network(Path::new("/proc/thread-self"));
    let is_other = |name: &str| name.parse().is_ok_and(|pid: u32| pid != std::process::id());
    (fs::read_dir("/proc").unwrap().flatten())
        .filter(|entry| entry.file_name().to_str().is_some_and(is_other))
        .map(|entry| entry.path())
        .filter(|folder| network(folder) == ours)
        .collect()
}

pub(super) fn relay_process() -> PathBuf {
    let [folder] = neighbours().try_into().unwrap();
    folder
}

#[track_caller]
pub(super) fn expect_exit() {
    wait_until(|| neighbours().is_empty());
}
