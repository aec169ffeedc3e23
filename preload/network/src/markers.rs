//! Telling other processes that we serve accepted connections on a port. The kernel's tables do
//! not show those, and a listener that steered the whole port would reset them.
//!
//! A marker is an abstract UNIX socket. It belongs to the network namespace and ends with the
//! process.

use std::collections::HashMap;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use sidewire_engine::clock;
use sidewire_sys::{PrivateFd, kernel};

/// Any user can take a name like a guardian's.
const LONGEST_TAKEOVER: Duration = Duration::from_secs(1);

#[derive(Default)]
pub(crate) struct Markers {
    /// By port, with the number of connections.
    held: HashMap<u16, (Option<Marker>, usize)>,
}

struct Marker {
    name: String,
    _socket: PrivateFd,
}

fn prefix(port: u16) -> String {
    format!("sidewire/tcp/{port}/")
}

impl Marker {
    fn new(port: u16) -> Option<Self> {
        let socket = net::socket_with(
            AddressFamily::UNIX,
            SocketType::STREAM,
            SocketFlags::CLOEXEC,
            None,
        )
        .ok()?;
        let name = format!(
            "{}{}",
            prefix(port),
            rustix::fs::fstat(&socket).ok()?.st_ino
        );
        net::bind(
            &socket,
            &SocketAddrUnix::new_abstract_name(name.as_bytes()).ok()?,
        )
        .ok()?;
        let _socket = PrivateFd::new(socket).ok()?;
        Some(Self { name, _socket })
    }
}

impl Markers {
    pub(crate) fn add(&mut self, port: u16) {
        let (marker, count) = self.held.entry(port).or_default();
        *marker = marker.take().or_else(|| Marker::new(port));
        *count += 1;
    }

    pub(crate) fn remove(&mut self, port: u16) {
        match self.held.get_mut(&port) {
            Some((_, count @ 2..)) => *count -= 1,
            _ => drop(self.held.remove(&port)),
        }
    }

    /// Whether another process has marked the port.
    pub(crate) fn is_marked_elsewhere(&self, port: u16) -> bool {
        let ours = self.held.get(&port).and_then(|(marker, _)| marker.as_ref());
        let prefix = prefix(port);
        has_name(|name| name.starts_with(&prefix) && ours.is_none_or(|ours| ours.name != name))
    }
}

/// Waits while a guardian takes over a dead process's connections, which until then show nowhere.
/// Says whether none is at it any more.
pub fn await_guardians() -> bool {
    let deadline = clock::now() + LONGEST_TAKEOVER;
    while has_name(|name| name.starts_with(sidewire_guardian::BUSY)) {
        if clock::now() > deadline {
            return false;
        }
        let _ = kernel::poll(&mut [], Some(Duration::from_millis(1)));
    }
    true
}

/// Whether the network namespace has an abstract UNIX socket whose name is `wanted`.
fn has_name(wanted: impl Fn(&str) -> bool) -> bool {
    let table = std::fs::read("/proc/thread-self/net/unix").unwrap_or_default();
    let table = String::from_utf8_lossy(&table);
    let rows = table.lines();
    rows.filter_map(|row| Some(row.rsplit_once(" @")?.1))
        .any(wanted)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_port_is_marked_for_others_until_its_last_connection_ends() {
        let (mut ours, theirs, port) = (Markers::default(), Markers::default(), 1);
        ours.add(port);
        ours.add(port);
        ours.remove(port);
        assert!(theirs.is_marked_elsewhere(port));
        assert!(!ours.is_marked_elsewhere(port));
        ours.remove(port);
        // Another test's child holds the socket until it calls `exec`.
        assert!((0..10_000).any(|_| !theirs.is_marked_elsewhere(port)));
    }
}
