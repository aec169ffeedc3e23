//! `setsockopt`. An option is one that we keep, one that is harmless, or foreign: that takes the
//! socket to the kernel.

use libc::*;
use rustix::io::Errno;
use sidewire_drivers::Protocol;

use super::{Options, SO_BINDTOIFINDEX, foreign};
use crate::kernel;
use crate::outcome::{Outcome, Stop};
use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::socket::{Role, info, multicast, timestamps};
use crate::table::SocketKey;

const SO_PREFER_BUSY_POLL: c_int = 69;
const SO_BUSY_POLL_BUDGET: c_int = 70;
const IP_RECVERR_RFC4884: c_int = 26;
const IPV6_RECVERR_RFC4884: c_int = 31;

/// Whether an option means nothing to our half, or is served by the kernel's.
fn is_harmless(protocol: Protocol, level: c_int, name: c_int, value: &[u8]) -> bool {
    let tcp = protocol == Protocol::Tcp;
    match (level, name) {
        (
            SOL_SOCKET,
            SO_REUSEADDR | SO_BROADCAST | SO_DEBUG | SO_PRIORITY | SO_OOBINLINE | SO_SNDLOWAT,
        )
        | (
            SOL_SOCKET,
            SO_BUSY_POLL | SO_PREFER_BUSY_POLL | SO_BUSY_POLL_BUDGET | SO_INCOMING_CPU,
        )
        | (SOL_SOCKET, SO_BSDCOMPAT | SO_PASSCRED | SO_DETACH_FILTER | SO_LOCK_FILTER)
        | (SOL_IP, IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT | IP_RECVERR | IP_RECVERR_RFC4884)
        | (SOL_IPV6, IPV6_V6ONLY | IPV6_FREEBIND | IPV6_RECVERR | IPV6_RECVERR_RFC4884)
        | (SOL_IPV6, IPV6_MTU_DISCOVER | IPV6_DONTFRAG) => true,
        _ if multicast::is_option(level, name) => true,
        // A client that finds no Fast Open does without.
        (SOL_TCP, TCP_FASTOPEN | TCP_FASTOPEN_KEY | TCP_QUICKACK) => tcp,
        (SOL_TCP, TCP_CONGESTION) => {
            value.split(|&byte| byte == 0).next() == Some(info::CONGESTION_CONTROL)
        }
        (SOL_SOCKET, SO_PEEK_OFF | SO_MAX_PACING_RATE) => value.iter().all(|&byte| byte == 0xff),
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF) | (SOL_TCP, TCP_LINGER2) => false,
        // The rest are off by default.
        _ => value.iter().all(|&byte| byte == 0) && value.len() <= size_of::<u64>(),
    }
}

impl Runtime {
    pub(crate) fn set_option(
        &mut self,
        key: SocketKey,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Outcome<()> {
        if matches!(self.sockets[key].role, Role::Shared) {
            self.sharing.note_change();
        }
        if timestamps::is_option(level, name) {
            return self.set_timestamps(key, name, value);
        }
        if self.set_multicast_option(key, level, name, value)? {
            return Ok(());
        }
        let socket = &mut self.sockets[key];
        let connected = socket.is_connection();
        let is_foreign = match (level, name) {
            // The port of a listener or UDP socket of ours is steered already.
            (SOL_SOCKET, SO_REUSEPORT) => {
                socket.is_ours() && !connected && value.iter().any(|&byte| byte != 0)
            }
            (SOL_SOCKET, SO_LOCK_FILTER) if socket.is_frozen() => true,
            _ => {
                !Options::default().read_back(-1, level, name, value)
                    && !is_harmless(socket.protocol, level, name, value)
            }
        };
        if is_foreign {
            return self.set_foreign_option(key, level, name, value);
        }
        if connected
            && matches!(
                (level, name),
                (SOL_IPV6, IPV6_V6ONLY) | (SOL_TCP, TCP_FASTOPEN)
            )
        {
            return Err(Errno::INVAL.into());
        }
        socket.set_in_kernel(level, name, value)?;
        if socket.protocol == Protocol::Tcp && !connected {
            socket.options.remember(level, name, value);
            socket.note_new_options();
        }
        self.apply_options(key, level, name, value)
    }

    /// An option that only the kernel can honour takes the socket there, if the kernel accepts it.
    pub(in crate::socket) fn set_foreign_option(
        &mut self,
        key: SocketKey,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Outcome<()> {
        let socket = &self.sockets[key];
        let reason = foreign::reason(level, name);
        if !socket.is_connection() {
            kernel::set_option(socket.file.fd(), level, name, value)?;
            self.leave_to_kernel(key, reason);
            return Ok(());
        }
        // A mistake must not cost a connection its acceleration, so another socket tries first.
        let trial = kernel::socket(socket.family.raw(), SOCK_STREAM | SOCK_CLOEXEC, 0)?;
        let accepted = kernel::set_option(trial, level, name, value);
        kernel::close(trial)?;
        if accepted != Err(Errno::NOTCONN) {
            accepted?;
        }
        match self.leave_to_kernel(key, reason) {
            true => Err(Stop::Kernel),
            false => Err(Errno::NOPROTOOPT.into()),
        }
    }

    fn apply_options(
        &mut self,
        key: SocketKey,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Outcome<()> {
        self.drive();
        let socket = &self.sockets[key];
        let options = &socket.options.tcp;
        let rebinds = matches!(
            (level, name),
            (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX)
        );
        match &socket.role {
            Role::Connection(connection) if (level, name) == (SOL_TCP, TCP_QUICKACK) => {
                self.stack
                    .quick_ack(self.now, connection.id, !value.starts_with(&[0; 4]));
            }
            Role::Connection(connection) => {
                self.stack.set_options(self.now, connection.id, options)
            }
            Role::Listener(_) if rebinds => {
                _ = self.leave_to_kernel(key, Reason::Feature("SO_BINDTODEVICE after listen"))
            }
            Role::Listener(listener) => self.stack.set_listener_options(listener.id, options),
            Role::Datagram(_) if rebinds => return self.name_datagram_socket(key, |_| Ok(())),
            Role::Datagram(datagram) => {
                if let Some(size) = options.receive_buffer {
                    self.stack.set_datagram_buffer(datagram.id, size);
                }
            }
            Role::Fresh | Role::Shared | Role::Pending(_) | Role::Kernel | Role::Stranded => {}
        }
        self.pump();
        Ok(())
    }
}
