//! `setsockopt`. An option is one that we keep, one that is harmless, or foreign: that takes the
//! socket to the kernel.

use libc::*;
use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_engine::Engine;
use sidewire_stack::TcpOptions;
use sidewire_sys::address::Family;
use sidewire_sys::kernel;

use super::{Options, SO_BINDTOIFINDEX, foreign};
use crate::outcome::{Outcome, Stop};
use crate::socket::{Manager, Refusal, Socket, State, timestamps};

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
        _ if super::is_for_multicast(level, name) => true,
        // A listener is left to the kernel if the host's settings give these any effect.
        (SOL_TCP, TCP_FASTOPEN | TCP_FASTOPEN_KEY) => tcp,
        (SOL_TCP, TCP_CONGESTION) => {
            value.split(|&byte| byte == 0).next() == Some(super::CONGESTION_CONTROL)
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

/// Whether a busy connection may change it at each message.
pub(crate) fn is_frequent_option(level: c_int, name: c_int) -> bool {
    matches!(
        (level, name),
        (SOL_TCP, TCP_QUICKACK | TCP_NODELAY | TCP_CORK)
            | (SOL_SOCKET, SO_RCVTIMEO | SO_SNDTIMEO | SO_RCVLOWAT)
    )
}

impl Socket {
    /// Sets a connection's frequent options, which need no more than its engine. `None` for any other.
    pub(crate) fn set_frequent_option(
        &mut self,
        engine: &mut Engine,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Option<Outcome<()>> {
        (is_frequent_option(level, name) && self.is_connection()).then(|| {
            self.set_in_kernel(level, name, value)?;
            engine.drive();
            self.apply_to_connection(engine, (level, name), value);
            engine.transmit();
            Ok(())
        })
    }

    fn apply_to_connection(&self, engine: &mut Engine, option: (c_int, c_int), value: &[u8]) {
        let (Some(id), options) = (self.connection(), &self.options.tcp) else {
            return;
        };
        if option == (SOL_TCP, TCP_QUICKACK) {
            return engine.stack.quick_ack(engine.now, id, number(value) != 0);
        }
        engine.stack.set_options(engine.now, id, options);
        if option == (SOL_TCP, TCP_NODELAY) && options.no_delay
            || option == (SOL_TCP, TCP_CORK) && !options.cork
        {
            engine.stack.push(engine.now, id);
        }
    }
}

impl Manager<'_> {
    pub(crate) fn set_option(
        &mut self,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Result<(), Refusal> {
        self.socket.forget_template();
        if matches!(self.socket.state, State::Shared) {
            self.sharing.note_change();
        }
        if timestamps::is_option(level, name) {
            return self.set_timestamps(name, value);
        }
        if self.set_multicast_option(level, name, value)? {
            return Ok(());
        }
        if level == SOL_SOCKET
            && matches!(name, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_LOCK_FILTER)
            && matches!(self.socket.state, State::Listener(_))
        {
            // Its kernel socket has a filter of ours, which has to go first.
            return Err(Refusal::Leave(
                foreign::reason(level, name),
                Err(Stop::Kernel),
                Errno::NOPROTOOPT,
            ));
        }
        let connected = self.socket.is_connection();
        let has_level = level != SOL_IPV6 || self.socket.family == Family::Ipv6;
        if connected && has_level {
            check_on_connection(level, name, value)?;
        }
        let is_foreign = match (level, name) {
            // The port of a listener or UDP socket of ours is steered already.
            (SOL_SOCKET, SO_REUSEPORT) => {
                self.socket.is_ours() && !connected && value.iter().any(|&byte| byte != 0)
            }
            (SOL_SOCKET, SO_LOCK_FILTER) if self.socket.is_frozen() => true,
            (SOL_IP, IP_MTU_DISCOVER) | (SOL_IPV6, IPV6_MTU_DISCOVER) => {
                self.socket.protocol == Protocol::Tcp && !foreign::follows_path_mtu(number(value))
            }
            _ => {
                !Options::default().read_back(-1, level, name, value)
                    && !is_harmless(self.socket.protocol, level, name, value)
            }
        };
        if is_foreign {
            return self.set_foreign_option(level, name, value);
        }
        self.socket.set_in_kernel(level, name, value)?;
        if self.socket.protocol == Protocol::Tcp && !connected {
            self.socket.options.remember(level, name, value);
            self.socket.note_new_options();
        }
        if let (SOL_SOCKET, SO_PRIORITY) | (SOL_IP, IP_TOS) = (level, name)
            && self.socket.is_ours()
            && let Err(reason) = self.network.check_priority(self.socket.file.fd())
        {
            return Err(Refusal::Leave(reason, Ok(()), Errno::NOPROTOOPT));
        }
        self.apply_options(level, name, value)
    }

    /// An option that only the kernel can honour takes the socket there, if the kernel accepts it.
    pub(in crate::socket) fn set_foreign_option(
        &mut self,
        level: c_int,
        name: c_int,
        value: &[u8],
    ) -> Result<(), Refusal> {
        let reason = foreign::reason(level, name);
        if !self.socket.is_connection() {
            let fd = self.socket.file.fd();
            // A filter must not judge what is queued already, nor our peeks move the offset.
            if level == SOL_SOCKET && matches!(name, SO_ATTACH_FILTER | SO_ATTACH_BPF | SO_PEEK_OFF)
            {
                self.hand_back_datagrams();
            }
            kernel::set_option(fd, level, name, value)?;
            if (level, name) == (SOL_SOCKET, SO_PEEK_OFF) {
                self.return_leftovers();
            }
            return Err(Refusal::Leave(reason, Ok(()), Errno::NOPROTOOPT));
        }
        // A mistake must not cost a connection its acceleration, so another socket tries first.
        if let Ok(trial) = kernel::socket(self.socket.family.raw(), SOCK_STREAM | SOCK_CLOEXEC, 0) {
            let accepted = kernel::set_option(trial, level, name, value);
            kernel::close(trial)?;
            if accepted != Err(Errno::NOTCONN) {
                accepted?;
            }
        }
        Err(Refusal::Leave(reason, Err(Stop::Kernel), Errno::NOPROTOOPT))
    }

    fn apply_options(&mut self, level: c_int, name: c_int, value: &[u8]) -> Result<(), Refusal> {
        self.engine.drive();
        let options = &self.socket.options.tcp;
        let rebinds = matches!(
            (level, name),
            (SOL_SOCKET, SO_BINDTODEVICE | SO_BINDTOIFINDEX)
        );
        match &self.socket.state {
            State::Connection(_) => {
                self.socket
                    .apply_to_connection(self.engine, (level, name), value)
            }
            State::Listener(_) if rebinds => {
                return Err(Refusal::Leave(
                    Reason::Feature("SO_BINDTODEVICE after listen"),
                    Ok(()),
                    Errno::NOPROTOOPT,
                ));
            }
            State::Listener(listener) => {
                let fd = self.socket.file.fd();
                // `listen` has cleared what was set before it.
                let options = TcpOptions {
                    delays_acks: kernel::int_option(fd, SOL_TCP, TCP_QUICKACK) == 0,
                    ..options.clone()
                };
                self.engine
                    .stack
                    .set_listener_options(listener.id(), &options);
                if let Err(reason) = self.network.check_fast_open(fd) {
                    return Err(Refusal::Leave(reason, Ok(()), Errno::NOPROTOOPT));
                }
            }
            State::Datagram(_) if rebinds => return self.follow_naming(true),
            State::Datagram(datagram) => {
                if let Some(size) = options.receive_buffer {
                    self.engine.stack.set_datagram_buffer(datagram.id, size);
                }
            }
            _ => {}
        }
        self.engine.transmit();
        Ok(())
    }
}
