//! The process that tells our peers when this one has been killed.
//!
//! We list our connections in a table that it can read, and hold a pipe whose end it waits for.
//! There is no other way to reach it.

mod launch;
/// The library shares only this file with the guardian's program.
mod program {
    pub(crate) mod contract;
}
/// The root of that program, which the build script compiles. It is named here for `cargo fmt`.
#[cfg(false)]
mod program;
mod table;

use std::net::SocketAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use program::contract;
use rustix::fs::{MemfdFlags, Mode};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, ipproto};
use rustix::pipe::{PipeFlags, pipe_with};
use sidewire_sys::{PrivateFd, check_file_size, kernel, memory_file};
use table::Table;

pub use contract::NAME;

const PROGRAM: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/guardian"));
/// Room for a round of probes, which must not wait for one dead neighbour's.
const SEND_BUFFER: usize = 8 << 20;

/// Dropping it has the same effect as dying.
pub struct Guardian {
    table: Table,
    _lifeline: PrivateFd,
}

/// A connection's place in the table, if there was room.
#[derive(Debug)]
pub struct Guarded(Option<u32>);

impl Guardian {
    pub fn start() -> Result<Self, Errno> {
        let table = Table::new()?;
        let (far_end, lifeline) = pipe_with(PipeFlags::CLOEXEC)?;
        let _lifeline = PrivateFd::new(lifeline)?;
        // The death of a namespace's first process kills all the others, so a guardian could do
        // nothing there but show up as a child.
        if kernel::process_id() != 1 {
            let ipv4 = raw_socket(AddressFamily::INET)?;
            let ipv6 = match raw_socket(AddressFamily::INET6) {
                Err(Errno::AFNOSUPPORT) => None,
                socket => Some(socket?),
            };
            let mut given = [None; launch::DESCRIPTORS];
            given[contract::LIFELINE] = Some(far_end.as_raw_fd());
            given[contract::TABLE] = Some(table.as_raw_fd());
            given[contract::IPV4] = Some(ipv4.as_raw_fd());
            given[contract::IPV6] = ipv6.as_ref().map(AsRawFd::as_raw_fd);
            launch::orphan(executable()?.as_raw_fd(), given)?;
        }
        Ok(Self { table, _lifeline })
    }

    /// Has the peer reset if this process ends before [`Guardian::unguard`].
    pub fn guard(&mut self, local: SocketAddr, remote: SocketAddr) -> Guarded {
        let place = self.table.insert(local, remote);
        let failed = |errno: &Errno| tracing::warn!("cannot guard the peer {remote}: {errno}");
        Guarded(place.inspect_err(failed).ok())
    }

    pub fn unguard(&mut self, Guarded(place): Guarded) {
        if let Some(place) = place {
            self.table.remove(place);
        }
    }
}

fn raw_socket(family: AddressFamily) -> Result<OwnedFd, Errno> {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(family, SocketType::RAW, flags, Some(ipproto::RAW))?;
    net::sockopt::set_socket_send_buffer_size_force(&socket, SEND_BUFFER)
        .or_else(|_| net::sockopt::set_socket_send_buffer_size(&socket, SEND_BUFFER))?;
    Ok(socket)
}

fn executable() -> Result<OwnedFd, Errno> {
    check_file_size(PROGRAM.len())?;
    let file = memory_file(NAME, MemfdFlags::EXEC)?;
    // Linux lets no other process of the user's trace a program that the user cannot read.
    rustix::fs::fchmod(&file, Mode::XUSR)?;
    match rustix::io::write(&file, PROGRAM)? == PROGRAM.len() {
        true => Ok(file),
        false => Err(Errno::NOSPC),
    }
}
