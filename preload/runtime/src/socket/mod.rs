//! Sockets. Each has a real kernel socket at the program's descriptor, and a role that says how
//! much of its work is ours.

mod choice;
mod connection;
mod datagram;
mod datagram_input;
mod datagram_output;
mod ephemeral;
mod express;
mod flows;
mod frozen;
mod info;
mod kernel_stream;
mod listener;
mod multicast;
mod occupancy;
mod options;
mod order;
mod overlap;
mod pending;
mod sighting;
mod splice;
mod stream;
mod timestamps;
mod transfer;
mod unaccepted;
pub(crate) mod unreadable;
mod urgent;
mod warming;

use std::collections::VecDeque;
use std::mem;
use std::os::fd::RawFd;
use std::time::Duration;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_stack::{ConnectionId, Token};
use sidewire_sys::address::Family;
use sidewire_sys::kernel;

use crate::file::File;
use crate::hand_over::{Impossible, spawning};
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::strict::Standing;
use crate::table::{self, Key, SocketKey};
use crate::wait::Patience;
use crate::{events, log, start};

pub(crate) use express::Plain;
pub(crate) use frozen::FrozenSockets;
pub use info::SIOCATMARK;
pub(crate) use listener::{Accepted, Listener};
pub(crate) use multicast::Senders;
pub(crate) use options::Options;
pub(crate) use order::MixedSockets;
pub(crate) use splice::Pipe;
pub(crate) use timestamps::{Request, is_option as is_timestamp_option};
pub(crate) use unaccepted::Unaccepted;
pub(crate) use warming::Warming;

pub(crate) struct Socket {
    pub(crate) file: File,
    pub(crate) role: Role,
    pub(crate) family: Family,
    pub(crate) protocol: Protocol,
    pub(crate) nonblocking: bool,
    pub(crate) options: Options,
    /// An error of the runtime's own, which the next call reports and clears.
    pub(crate) error: Option<Errno>,
    /// The kernel's half may hold an error.
    pub(crate) error_suspected: bool,
    /// It was handed back before `connect` had reported its success.
    pub(crate) owes_connect: bool,
    pub(crate) accepted: bool,
    pub(crate) origin: Origin,
    pub(crate) standing: Standing,
    /// It has been a connection of ours, which its kernel socket does not know.
    was_connected: bool,
    /// It is a UDP socket that the program has bound to a port of its own choice.
    pub(crate) has_named_port: bool,
    /// Why it is the kernel's for good, once its leftovers are read.
    pub(crate) parting_reason: Option<Box<Reason>>,
    /// It has been a listener. Only some kernels let such a socket connect.
    has_listened: bool,
    /// A Unix socket was closed while this one was open, before the first scan.
    pub(crate) has_outlived_channel: bool,
    /// Calls on it that are running in the kernel.
    pub(crate) lent: u32,
    /// While it is shared: the count of changes at which its options were as we have them.
    pub(crate) known_since: Option<usize>,
    /// How many connections in its kernel socket's queue came before its options last changed.
    queued_unlike: u32,
    pub(crate) unaccepted: VecDeque<Unaccepted>,
    departures: Option<Box<timestamps::Departures>>,
    multicast: Option<Box<multicast::Multicast>>,
    /// Why the kernel gets a UDP socket's unicast, which does not rule out its multicast.
    unicast_obstacle: Option<Reason>,
}

/// How the process came by a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// At this count of [`spawning::births`]. While that stands, no child can have inherited it.
    Made(u64),
    /// In `SCM_RIGHTS`.
    Received,
    /// Made or used by calls that we did not see.
    Unknown,
}

#[expect(
    clippy::large_enum_variant,
    reason = "a box would cost each datagram a load"
)]
pub(crate) enum Role {
    /// The kernel's, but nothing yet rules out acceleration.
    Fresh,
    /// Both halves take connections.
    Listener(Listener),
    /// Ours alone. The kernel socket is an unconnected placeholder, or frozen.
    Connection(Connection),
    /// Both halves carry datagrams.
    Datagram(datagram::Datagram),
    /// The kernel's for now, since another process may hold it too.
    Shared,
    /// The kernel's for now, while it shakes hands or the host's rules keep it there. TCP only.
    Pending(pending::Pending),
    /// The kernel's for good. It is kept only for the calls that were in progress.
    Kernel,
    /// A connection of the process that this one was forked from.
    Stranded,
}

#[derive(Clone, Copy)]
pub(crate) struct Connection {
    pub(crate) id: ConnectionId,
    pub(crate) token: Token,
    /// `connect` has returned its final answer, or `accept` made it.
    pub(crate) announced: bool,
    /// Its kernel socket is: see [`frozen`].
    pub(crate) frozen: bool,
}

impl Socket {
    /// For one that is [`Role::Shared`].
    pub(crate) fn reason_while_shared(&self) -> Reason {
        match (self.has_leftovers(), &self.parting_reason) {
            (_, Some(reason)) => Reason::clone(reason),
            (true, None) => Reason::Leftovers,
            (false, None) => Reason::Shared,
        }
    }

    pub(crate) fn new(family: Family, protocol: Protocol, nonblocking: bool) -> Self {
        Self {
            file: File::default(),
            role: Role::Fresh,
            family,
            protocol,
            nonblocking,
            options: Options::default(),
            error: None,
            error_suspected: false,
            owes_connect: false,
            accepted: false,
            origin: Origin::Made(spawning::births()),
            standing: Standing::default(),
            was_connected: false,
            has_named_port: false,
            parting_reason: None,
            has_listened: false,
            has_outlived_channel: false,
            lent: 0,
            known_since: None,
            queued_unlike: 0,
            unaccepted: VecDeque::new(),
            departures: None,
            multicast: None,
            unicast_obstacle: None,
        }
    }

    /// For a descriptor that we did not see being made, if it is a TCP or UDP socket.
    pub(crate) fn of_kernel(fd: RawFd) -> Option<Self> {
        let option = |name| kernel::int_option(fd, libc::SOL_SOCKET, name);
        let family = Family::from_raw(option(libc::SO_DOMAIN))?;
        let protocol = match (option(libc::SO_TYPE), option(libc::SO_PROTOCOL)) {
            (libc::SOCK_STREAM, libc::IPPROTO_TCP) => Protocol::Tcp,
            (libc::SOCK_DGRAM, libc::IPPROTO_UDP) => Protocol::Udp,
            _ => return None,
        };
        Some(Self {
            origin: Origin::Unknown,
            ..Self::new(family, protocol, false)
        })
    }

    #[inline]
    pub(crate) fn connection(&self) -> Option<ConnectionId> {
        match self.role {
            Role::Connection(connection) => Some(connection.id),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn is_connection(&self) -> bool {
        self.connection().is_some()
    }

    /// Whether the kernel has all of it, and we may yet take it on.
    #[inline]
    pub(crate) fn awaits_adoption(&self) -> bool {
        matches!(self.role, Role::Shared | Role::Pending(_))
    }

    /// Whether it is shared, and yet we hold datagrams or connections that come first.
    pub(crate) fn has_leftovers(&self) -> bool {
        !self.unaccepted.is_empty() || self.multicast.as_ref().is_some_and(|it| it.has_leftovers())
    }

    /// Whether the stack has a half of it.
    pub(crate) fn is_ours(&self) -> bool {
        matches!(
            self.role,
            Role::Connection(_) | Role::Listener(_) | Role::Datagram(_)
        )
    }

    #[inline]
    fn patience(&self, flags: libc::c_int, timeout: Option<Duration>) -> Patience {
        // Another process may change the mode of a socket that it shares.
        let nonblocking = match self.role {
            Role::Shared => kernel::is_nonblocking(self.file.fd()),
            _ => self.nonblocking,
        };
        let waits = !nonblocking && flags & libc::MSG_DONTWAIT == 0;
        Patience::of_socket(if waits { timeout } else { Some(Duration::ZERO) })
    }

    #[inline]
    fn take_error(&mut self) -> Result<(), Errno> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// An error is left for the next call if this one has `moved` bytes to report.
    #[inline]
    fn check_error(&mut self, moved: usize) -> Result<(), Errno> {
        if moved == 0 {
            self.take_error()
        } else {
            self.error.map_or(Ok(()), Err)
        }
    }
}

impl Runtime {
    pub(crate) fn add_socket(&mut self, fd: RawFd, socket: Socket) -> SocketKey {
        self.sharing.note_socket();
        let key = self.sockets.insert(socket);
        self.attach(fd, Key::Socket(key));
        key
    }

    pub(crate) fn socket_keys(&self) -> Vec<SocketKey> {
        self.sockets.iter().map(|(key, _)| key).collect()
    }

    #[inline]
    pub(crate) fn socket_at(&mut self, fd: RawFd) -> Outcome<SocketKey> {
        let key = table::socket(fd).ok_or(Stop::Kernel)?;
        match self.sockets[key].role {
            Role::Stranded => Err(self.decline(key, Reason::Stranded)),
            Role::Kernel => Err(Stop::Kernel),
            Role::Pending(_) => self.pending_socket_at(fd, key),
            _ => Ok(key),
        }
    }

    /// The same for a call that may concern the error queue, which can outlast the rest of our half.
    #[inline]
    pub(crate) fn socket_or_error_queue_at(
        &mut self,
        fd: RawFd,
        concerns_it: bool,
    ) -> Outcome<SocketKey> {
        self.socket_at(fd).or_else(|stop| {
            let is_left = |&key: &SocketKey| concerns_it && self.sockets[key].has_own_error_queue();
            table::socket(fd).filter(is_left).ok_or(stop)
        })
    }

    #[cold]
    fn pending_socket_at(&mut self, fd: RawFd, key: SocketKey) -> Outcome<SocketKey> {
        self.reconsider(key);
        let key = table::socket(fd).filter(|&key| !matches!(self.sockets[key].role, Role::Kernel));
        key.ok_or(Stop::Kernel)
    }

    #[cold]
    fn warn_if_stranded(&self, key: SocketKey) {
        let socket = &self.sockets[key];
        if matches!(socket.role, Role::Stranded) {
            log::say(format_args!(
                "descriptor {} is an accelerated connection that stayed with the parent process: {}",
                socket.file.fd(),
                Impossible(self.stranded_by.unwrap_or(Errno::PERM))
            ));
        }
    }

    /// Changes the role, and with it how the socket is waited on.
    pub(crate) fn set_role(&mut self, key: SocketKey, role: Role) -> Role {
        if matches!(self.sockets[key].role, Role::Fresh | Role::Pending(_))
            && !matches!(role, Role::Shared | Role::Pending(_) | Role::Kernel)
        {
            self.learn_fired_one_shots(&[key]);
        }
        let socket = &mut self.sockets[key];
        let old = mem::replace(&mut socket.role, role);
        let sleepers = mem::take(&mut socket.file.sleepers);
        socket.file.kernel_ready = false;
        socket.standing.since = crate::clock::now();
        self.replace_memberships(Key::Socket(key));
        self.sleepers.ring(sleepers);
        self.move_timestamps(key, &old);
        self.wake_ups += 1;
        old
    }

    /// Gives the socket to the kernel for good, after which `key` is valid only if it is pinned.
    /// If a connection cannot go, this says why and returns false.
    #[cold]
    pub(crate) fn leave_to_kernel(&mut self, key: SocketKey, reason: Reason) -> bool {
        let fd = self.sockets[key].file.fd();
        if matches!(self.sockets[key].role, Role::Shared) {
            self.sharing.note_change();
        }
        if self.sockets[key].is_ours()
            && let Err(errno) = self.hand_back(&[key])
        {
            log::say(format_args!(
                "descriptor {fd} cannot go on, since {reason}: {}",
                Impossible(errno)
            ));
            return false;
        }
        if self.sockets[key].has_leftovers() {
            // It stays shared until they are taken, since only we can give them.
            self.sockets[key].parting_reason = Some(Box::new(reason));
            self.sharing.note_change();
            return true;
        }
        self.warn_if_stranded(key);
        self.set_role(key, Role::Kernel);
        self.record_reason(fd, reason);
        self.end_if_unused(Key::Socket(key));
        true
    }

    /// Keeps, for the log and for `sidewire stat`, why a descriptor's traffic is the kernel's.
    #[cold]
    pub(crate) fn record_reason(&mut self, fd: RawFd, reason: Reason) {
        tracing::info!("descriptor {fd} is not accelerated: {reason}");
        self.network.incidents.note_reason(&reason);
        self.reasons.record(fd, &reason);
        self.judge_reason(fd, &reason);
    }

    /// Ends an attempt to accelerate a socket, and says what becomes of the call.
    #[cold]
    fn decline(&mut self, key: SocketKey, reason: Reason) -> Stop {
        if let Reason::Unavailable(cause) = &reason {
            start::warn_unavailable(cause, start::settings().strict());
            if start::settings().strict() {
                self.record_reason(self.sockets[key].file.fd(), reason);
                return Errno::NODEV.into();
            }
        }
        self.leave_to_kernel(key, reason);
        Stop::Kernel
    }

    /// The program's last use of the socket is over.
    pub(crate) fn end_socket(&mut self, key: SocketKey) {
        match self.sockets.remove(key).role {
            Role::Connection(connection) => self.end_connection(connection),
            Role::Listener(listener) => {
                let lease = self.end_listener(listener);
                self.network.end_lease(lease);
            }
            Role::Datagram(datagram) => self.end_datagram(datagram),
            Role::Fresh | Role::Shared | Role::Pending(_) | Role::Kernel | Role::Stranded => {}
        }
    }

    #[inline]
    pub(crate) fn socket_readiness(&mut self, key: SocketKey) -> u32 {
        let socket = &mut self.sockets[key];
        let ready = match &mut socket.role {
            Role::Connection(connection) => events::of(self.stack.readiness(connection.id)),
            Role::Listener(listener) => events::of(self.stack.listener_readiness(listener.id)),
            Role::Datagram(datagram) => datagram.readiness(&self.stack, socket.file.fd()),
            Role::Shared if !socket.unaccepted.is_empty() => events::READABLE,
            Role::Shared
                if socket
                    .multicast
                    .as_ref()
                    .is_some_and(|it| it.has_leftovers()) =>
            {
                events::READABLE | events::WRITABLE | events::BAND_WRITABLE
            }
            Role::Fresh | Role::Shared | Role::Pending(_) | Role::Kernel | Role::Stranded => {
                // Notices keep it on our ready lists, which then stand for the whole of it.
                let kernels = || kernel::readiness(socket.file.fd(), !0) as u32;
                if socket.has_notices() { kernels() } else { 0 }
            }
        };
        ready
            | if socket.error.is_some() || socket.has_notices() {
                events::ERROR
            } else {
                0
            }
    }

    /// Fails the sockets that depended on a device which is gone. Listeners carry on in the kernel.
    pub(crate) fn fail_sockets_on(&mut self, addresses: &[std::net::IpAddr]) {
        for key in self.socket_keys() {
            let failed = match &self.sockets[key].role {
                &Role::Connection(Connection { id, .. }) => self.abort_if_on(id, addresses),
                Role::Datagram(datagram) => {
                    datagram.depends_on(addresses, self.network.has_links())
                }
                _ => false,
            };
            if failed {
                self.sockets[key].error = Some(Errno::NETDOWN);
                self.wake(Key::Socket(key), events::ALL);
            }
        }
        self.pump();
    }
}
