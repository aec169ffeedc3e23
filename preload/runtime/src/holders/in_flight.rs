//! Where a socket may be after an `SCM_RIGHTS` that we did not see: in any process, or still in the
//! queue of a Unix socket. Linux shows how many descriptors a queue has, but not which.

use std::collections::BTreeSet;
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_sys::kernel;

use super::Holders;
use super::processes::{self, Inode, Pid, Process};

/// One of our Unix sockets.
struct Channel {
    /// The process that made its other end, or 0 if that is outside our PID namespace. One that
    /// sends datagrams to an address has none.
    peer: Option<Pid>,
    has_unread_output: bool,
}

impl Channel {
    fn at(fd: RawFd) -> Option<Self> {
        if !is_channel(fd) {
            return None;
        }
        let credentials: [u8; 8] = kernel::option_bytes(fd, libc::SOL_SOCKET, libc::SO_PEERCRED);
        let (&[peer, user], _) = credentials.as_chunks() else {
            return None;
        };
        Some(Self {
            peer: (u32::from_ne_bytes(user) != u32::MAX).then_some(Pid::from_ne_bytes(peer)),
            has_unread_output: kernel::queue_length(fd, libc::TIOCOUTQ) > 0,
        })
    }

    fn leads_out_of_sight(&self) -> bool {
        self.peer.is_none_or(|peer| peer == 0)
    }
}

pub(crate) fn is_channel(fd: RawFd) -> bool {
    kernel::int_option(fd, libc::SOL_SOCKET, libc::SO_DOMAIN) == libc::AF_UNIX
}

/// Those of `sockets` that no other process holds or may yet receive. `open` has all our descriptors.
pub(crate) fn ours_alone(sockets: &[RawFd], open: &[RawFd]) -> Vec<RawFd> {
    // A service's output goes by a Unix socket to a logger that it may not inspect.
    let others =
        (open.iter()).filter(|fd| ![libc::STDOUT_FILENO, libc::STDERR_FILENO].contains(fd));
    let channels: Vec<Channel> = others.filter_map(|&fd| Channel::at(fd)).collect();
    // The queues come first, since a descriptor moves from there to a process.
    if channels.iter().any(Channel::leads_out_of_sight) || is_any_queued(&channels) != Ok(false) {
        return Vec::new();
    }
    let mut holders = Holders::of_anyone();
    (channels.iter().filter_map(|it| it.peer)).for_each(|peer| holders.add_partner(peer));
    holders.alone(sockets)
}

/// Both ends of a connection belong to the network namespace of the process that opened it. So we
/// look at the sockets of ours, and at those of each peer that has yet to read what we have sent.
fn is_any_queued(channels: &[Channel]) -> Result<bool, Errno> {
    let local = unix_sockets().ok_or(Errno::NOENT)?;
    // A connection that nobody has accepted yet has no inode, and no process to ask.
    if local.contains(&0) {
        return Ok(true);
    }
    let behind = channels.iter().filter(|it| it.has_unread_output);
    let behind: Vec<Pid> = behind.filter_map(|it| it.peer).collect();
    if local.is_empty() && behind.is_empty() {
        return Ok(false);
    }
    for (pid, _) in processes::list()? {
        let (is_behind, mut is_queued) = (behind.contains(&pid), false);
        let look = |thread, fd, inode| {
            is_queued |=
                (is_behind || local.contains(&inode)) && processes::has_queued_files(thread, fd);
        };
        let listed = Process::read(pid).and_then(|process| process.sockets(look));
        if is_queued || is_behind && listed.is_err() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// Those of our network namespace.
fn unix_sockets() -> Option<BTreeSet<Inode>> {
    let table = std::fs::read("/proc/thread-self/net/unix").ok()?;
    let inode = |line: &str| line.split_ascii_whitespace().nth(6)?.parse().ok();
    Some(
        String::from_utf8_lossy(&table)
            .lines()
            .filter_map(inode)
            .collect(),
    )
}
