//! `setsockopt`. An option is one that we keep, one that is harmless, or foreign: that takes the
//! socket to the kernel.

use libc::*;
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_stack::TcpOptions;
use sidewire_sys::address::Family;
use sidewire_sys::kernel;

use super::{Options, SO_BINDTOIFINDEX, foreign};
use crate::outcome::{Outcome, Stop};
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
        (SOL_SOCKET, SO_REUSEADDR | SO_BROADCAST | SO_DEBUG | SO_SNDLOWAT)
        | (
            SOL_SOCKET,
            SO_BUSY_POLL | SO_PREFER_BUSY_POLL | SO_BUSY_POLL_BUDGET | SO_INCOMING_CPU,
        )
        | (SOL_SOCKET, SO_BSDCOMPAT | SO_PASSCRED | SO_DETACH_FILTER | SO_LOCK_FILTER)
        | (SOL_IP, IP_FREEBIND | IP_BIND_ADDRESS_NO_PORT | IP_RECVERR_RFC4884)
        | (SOL_IPV6, IPV6_V6ONLY | IPV6_FREEBIND | IPV6_RECVERR_RFC4884)
        | (SOL_IPV6, IPV6_MTU_DISCOVER | IPV6_DONTFRAG) => true,
        // Where it has an effect, the socket leaves once its kernel half has the value.
        (SOL_SOCKET, SO_PRIORITY) => true,
        (SOL_IP, IP_RECVERR) | (SOL_IPV6, IPV6_RECVERR) if !tcp => true,
        _ if multicast::is_option(level, name) => true,
        // A listener is left to the kernel if the host's settings give these any effect.
        (SOL_TCP, TCP_FASTOPEN | TCP_FASTOPEN_KEY) => tcp,
        (SOL_TCP, TCP_CONGESTION) => {
            value.split(|&byte| byte == 0).next() == Some(info::CONGESTION_CONTROL)
        }
        (SOL_SOCKET, SO_PEEK_OFF | SO_MAX_PACING_RATE) => value.iter().all(|&byte| byte == 0xff),
        (SOL_IP, IP_OPTIONS) => value.is_empty(),
        // Even zero does something with these, or would to a frozen socket.
        (SOL_SOCKET, SO_ATTACH_FILTER | SO_ATTACH_BPF | foreign::SO_BUF_LOCK)
        | (SOL_TCP, TCP_LINGER2 | TCP_REPAIR | TCP_REPAIR_QUEUE | TCP_QUEUE_SEQ)
        | (SOL_TCP, TCP_REPAIR_OPTIONS | TCP_REPAIR_WINDOW | TCP_TIMESTAMP) => false,
        // The rest are off by default.
        _ => value.iter().all(|&byte| byte == 0) && value.len() <= size_of::<u64>(),
    }
}

/// An option's value as a number. The IP level takes a single byte too.
fn number(value: &[u8]) -> c_int {
    let byte = value.first().map_or(0, |&byte| byte.into());
    value
        .first_chunk()
        .map_or(byte, |int| c_int::from_ne_bytes(*int))
}

/// Fails as Linux does on a connection, where an unconnected placeholder would answer otherwise.
fn check_on_connection(level: c_int, name: c_int, value: &[u8]) -> Result<(), Errno> {
    match (level, name) {
        (SOL_IPV6, IPV6_V6ONLY) | (SOL_TCP, TCP_FASTOPEN | TCP_FASTOPEN_NO_COOKIE) => {
            Err(Errno::INVAL)
        }
        (SOL_TCP, TCP_FASTOPEN_CONNECT | TCP_WINDOW_CLAMP) if number(value) == 0 => {
            Err(Errno::INVAL)
        }
        (SOL_TCP, TCP_QUEUE_SEQ) => Err(Errno::PERM),
        _ => Ok(()),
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
        if level == SOL_SOCKET
            && matches!(name, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_LOCK_FILTER)
            && matches!(self.sockets[key].role, Role::Listener(_))
        {
            // Its kernel socket has a filter of ours, which has to go first.
            self.leave_to_kernel(key, foreign::reason(level, name));
            return Err(Stop::Kernel);
        }
        let socket = &mut self.sockets[key];
        let connected = socket.is_connection();
        let has_level = level != SOL_IPV6 || socket.family == Family::Ipv6;
        if connected && has_level {
            check_on_connection(level, name, value)?;
        }
        let is_foreign = match (level, name) {
            // The port of a listener or UDP socket of ours is steered already.
            (SOL_SOCKET, SO_REUSEPORT) => {
                socket.is_ours() && !connected && value.iter().any(|&byte| byte != 0)
            }
            (SOL_SOCKET, SO_LOCK_FILTER) if socket.is_frozen() => true,
            (SOL_IP, IP_MTU_DISCOVER) | (SOL_IPV6, IPV6_MTU_DISCOVER) => {
                socket.protocol == Protocol::Tcp && !foreign::follows_path_mtu(number(value))
            }
            _ => {
                !Options::default().read_back(-1, level, name, value)
                    && !is_harmless(socket.protocol, level, name, value)
            }
        };
        if is_foreign {
            return self.set_foreign_option(key, level, name, value);
        }
        socket.set_in_kernel(level, name, value)?;
        if socket.protocol == Protocol::Tcp && !connected {
            socket.options.remember(level, name, value);
            socket.note_new_options();
        }
        if let (SOL_SOCKET, SO_PRIORITY) | (SOL_IP, IP_TOS) = (level, name)
            && socket.is_ours()
            && let Err(reason) = self.network.check_priority(socket.file.fd())
        {
            let has_left = self.leave_to_kernel(key, reason);
            return has_left.then_some(()).ok_or(Errno::NOPROTOOPT.into());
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
            let fd = socket.file.fd();
            // A filter must not judge what is queued already, nor our peeks move the offset.
            if level == SOL_SOCKET && matches!(name, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_PEEK_OFF)
            {
                self.hand_back_datagrams(key);
            }
            kernel::set_option(fd, level, name, value)?;
            if (level, name) == (SOL_SOCKET, SO_PEEK_OFF) {
                self.return_leftovers(key);
            }
            self.leave_to_kernel(key, reason);
            return Ok(());
        }
        // A mistake must not cost a connection its acceleration, so another socket tries first.
        if let Ok(trial) = kernel::socket(socket.family.raw(), SOCK_STREAM | SOCK_CLOEXEC, 0) {
            let accepted = kernel::set_option(trial, level, name, value);
            kernel::close(trial)?;
            if accepted != Err(Errno::NOTCONN) {
                accepted?;
            }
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
                    .quick_ack(self.now, connection.id, number(value) != 0);
            }
            Role::Connection(connection) => {
                self.stack.set_options(self.now, connection.id, options);
                if (level, name) == (SOL_TCP, TCP_NODELAY) && options.no_delay
                    || (level, name) == (SOL_TCP, TCP_CORK) && !options.cork
                {
                    self.stack.push(self.now, connection.id);
                }
            }
            Role::Listener(_) if rebinds => {
                _ = self.leave_to_kernel(key, Reason::Feature("SO_BINDTODEVICE after listen"))
            }
            Role::Listener(listener) => {
                let fd = socket.file.fd();
                // `listen` has cleared what was set before it.
                let options = TcpOptions {
                    delays_acks: kernel::int_option(fd, SOL_TCP, TCP_QUICKACK) == 0,
                    ..options.clone()
                };
                self.stack.set_listener_options(listener.id, &options);
                if let Err(reason) = self.network.sysctls.check_listener(fd) {
                    self.leave_to_kernel(key, reason);
                }
            }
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
