//! Sockets. Each has a real kernel socket at the program's descriptor, and a state that says how
//! much of its work is ours.

mod adoption;
mod blocking;
mod choice;
mod connection;
mod datagram;
mod datagram_input;
mod datagram_output;
mod deadlines;
mod description;
mod ephemeral;
mod express;
mod flows;
mod frozen;
mod hand_back;
mod info;
mod kernel_half;
mod listener;
mod local;
mod manager;
mod mirror;
mod moving;
mod multicast;
mod options;
mod order;
mod overlap;
mod pending;
mod sighting;
mod splice;
mod state;
mod stream;
pub(crate) mod strict;
mod timestamps;
mod unaccepted;
pub(crate) mod unreadable;
mod urgent;

use std::collections::VecDeque;
use std::os::fd::RawFd;

use rustix::io::Errno;
use sidewire_control::Reason;
use sidewire_drivers::Protocol;
use sidewire_engine::{Engine, SocketKey};
use sidewire_host::RouteQuery;
use sidewire_network::{Claim, Network};
use sidewire_stack::{ConnectionId, DatagramId, Route, Token};
use sidewire_sys::address::Family;
use sidewire_sys::kernel;

use crate::file::File;
use crate::file::epoll::Sets;
use crate::identity;
use crate::outcome::Stop;
use crate::sharing::Sharing;

pub(crate) use blocking::Blocking;
pub(crate) use connection::Connecting;
pub(crate) use datagram_output::Unsent;
pub(crate) use deadlines::TICK as DEADLINE_TICK;
pub(crate) use description::describe_connection;
pub(crate) use express::Plain;
pub(crate) use frozen::{FrozenSockets, private_copy};
pub use info::SIOCATMARK;
pub(crate) use listener::{Accepted, Listener};
pub(crate) use local::{Local, note_local};
pub(crate) use manager::{Lender, Parts};
pub(crate) use mirror::Exchange;
pub(crate) use options::{Options, is_frequent_option};
pub(crate) use splice::{CHUNK, Pipe};
pub(crate) use timestamps::{Request, Stamping, is_option as is_timestamp_option};

pub(crate) struct Socket {
    key: SocketKey,
    file: File,
    /// Only [`Socket::set_state`] replaces it.
    state: State,
    family: Family,
    protocol: Protocol,
    nonblocking: bool,
    options: Options,
    /// An error that we hold in place of the kernel, which the next call reports and clears.
    error: Option<Errno>,
    /// The kernel's half may hold an error.
    error_suspected: bool,
    /// It was handed back before `connect` had reported its success.
    owes_connect: bool,
    accepted: bool,
    origin: Origin,
    standing: strict::Standing,
    /// It has been a connection of ours, which its kernel socket does not know.
    was_connected: bool,
    /// It is a UDP socket that the program has bound to a port of its own choice.
    has_named_port: bool,
    /// Why it is the kernel's for good, once its leftovers are read.
    parting_reason: Option<Box<Reason>>,
    /// It has been a listener. Only some kernels let such a socket connect.
    has_listened: bool,
    /// Calls on it that are running in the kernel.
    kernel_calls: u32,
    /// While it is shared: the count of changes at which its options were as we have them.
    known_since: Option<usize>,
    /// How many connections in its kernel socket's queue came before its options last changed.
    queued_unlike: u32,
    unaccepted: VecDeque<unaccepted::Unaccepted>,
    departures: Option<Box<timestamps::Departures>>,
    multicast: Option<Box<multicast::Multicast>>,
    carried: Option<Box<deadlines::Carried>>,
    untimed: Option<Box<deadlines::Untimed>>,
    /// Why the kernel gets a UDP socket's unicast, which does not rule out its multicast.
    unicast_obstacle: Option<Reason>,
    /// The destination and the sender of a screened datagram that the kernel has just delivered.
    sighting: Option<sighting::Sighting>,
    /// A call has failed for a smaller path MTU, of which we may not have heard yet.
    has_met_smaller_mtu: bool,
    /// Its error queue has grown, and nobody has been woken for that yet.
    has_new_notice: bool,
}

/// One socket on the home shard, with the shared state that it may change, but no other socket. The
/// modules below this one each add what they need.
pub(crate) struct Manager<'a> {
    socket: &'a mut Socket,
    engine: &'a mut Engine,
    sets: &'a mut Sets,
    lender: Option<Lender>,
    network: &'a mut Network,
    sharing: &'a mut Sharing,
    frozen: &'a mut FrozenSockets,
}

/// Why a call has no result, where the socket may have to go to the kernel for it.
pub(crate) enum Refusal {
    Stop(Stop),
    /// It cannot be accelerated, and the call is the kernel's.
    Decline(Reason),
    /// The same after the kernel has made the call, which has succeeded.
    DeclineAfterwards(Reason),
    /// The socket must go to the kernel, and the call has this result. If it cannot, this error.
    Leave(Reason, Result<(), Stop>, Errno),
}

impl<T: Into<Stop>> From<T> for Refusal {
    fn from(stop: T) -> Self {
        Self::Stop(stop.into())
    }
}

/// How the process came by a socket.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) enum Origin {
    /// At this count of [`identity::births`]. While that stands, no child can have inherited it.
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
// A plain tag, with the states that no call finds ordinary last, takes the fewest instructions to test.
#[repr(u8)]
pub(crate) enum State {
    /// The kernel's, but nothing yet rules out acceleration.
    Fresh,
    /// Both halves take connections.
    Listener(Listener),
    /// Ours alone. The kernel socket is an unconnected placeholder, or frozen.
    Connection(Connection),
    /// Both halves carry datagrams.
    Datagram(Datagram),
    /// A connection within this host, with shared memory. Its kernel socket stays connected.
    Ring(Box<local::OnRing>),
    /// The kernel's for now, since another process may hold it too.
    Shared,
    /// The kernel's for now, while it shakes hands or the host's rules keep it there. TCP only.
    Pending(pending::Pending),
    /// The kernel's for now: a TCP connection within this host, which may yet get a ring.
    Local(Local),
    /// The kernel's for good. It is kept only for the calls that were in progress.
    Kernel,
}

/// Our half of a UDP socket.
pub(crate) struct Datagram {
    id: DatagramId,
    token: Token,
    /// Its port is 0 again if the kernel chose it and the socket was then disconnected.
    claim: Claim,
    /// The last datagram's question to the path cache, and the answer.
    route: Option<(RouteQuery, Route)>,
    repeat: Box<Option<express::Repeat>>,
    channels: Box<multicast::Channels>,
    flows: Box<flows::Flows>,
    order: order::Order,
    /// Whether the datagram that the program has looked at, and not yet taken, is the kernel's.
    peeked_at_kernel: Option<bool>,
    /// The engine's count of ICMP errors when the kernel's half last had no error.
    icmp_errors: u64,
    /// The kernel's half has sent, and may have no room for more.
    may_be_full: bool,
    /// The kernel's half has sent to a peer of ours, and that may not have left yet.
    is_behind_kernel: bool,
}

#[derive(Clone, Copy)]
pub(crate) struct Connection {
    id: ConnectionId,
    token: Token,
    /// `connect` has returned its final answer, or `accept` made it.
    announced: bool,
    /// Its kernel socket is connected and in repair mode: see [`frozen`].
    frozen: bool,
}

impl Connection {
    #[inline]
    pub(crate) fn id(&self) -> ConnectionId {
        self.id
    }

    #[inline]
    pub(crate) fn token(&self) -> Token {
        self.token
    }
}

impl Socket {
    /// For one that is [`State::Shared`].
    pub(crate) fn reason_while_shared(&self) -> Reason {
        match (self.has_leftovers(), &self.parting_reason) {
            (_, Some(reason)) => Reason::clone(reason),
            (true, None) => Reason::Leftovers,
            (false, None) => Reason::Shared,
        }
    }

    pub(crate) fn new(family: Family, protocol: Protocol, nonblocking: bool) -> Self {
        Self {
            key: SocketKey::default(),
            file: File::default(),
            state: State::Fresh,
            family,
            protocol,
            nonblocking,
            options: Options::default(),
            error: None,
            error_suspected: false,
            owes_connect: false,
            accepted: false,
            origin: Origin::Made(identity::births()),
            standing: strict::Standing::default(),
            was_connected: false,
            has_named_port: false,
            parting_reason: None,
            has_listened: false,
            kernel_calls: 0,
            known_since: None,
            queued_unlike: 0,
            unaccepted: VecDeque::new(),
            departures: None,
            multicast: None,
            carried: None,
            untimed: None,
            unicast_obstacle: None,
            sighting: None,
            has_met_smaller_mtu: false,
            has_new_notice: false,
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

    /// A borrower's copy of its owner's, once the kernel has the socket. Our half is the owner's, and is
    /// forgotten.
    pub(crate) fn inherited(mut self) -> Self {
        let state = match &self.state {
            State::Kernel => State::Kernel,
            State::Local(_) => State::Local(Local::default()),
            State::Connection(it) => (self.owes_connect = !it.announced, State::Fresh).1,
            _ => State::Fresh,
        };
        if self.is_ours() {
            (self.departures, self.error) = (None, None);
        }
        if !matches!(self.state, State::Shared) {
            self.known_since = None;
        }
        std::mem::forget(std::mem::replace(&mut self.state, state));
        std::mem::forget(std::mem::take(&mut self.unaccepted));
        (self.file, self.kernel_calls) = (File::default(), 0);
        (self.carried, self.untimed) = (None, None);
        self
    }

    /// For a socket that is entering the table.
    pub(crate) fn with_key(self, key: SocketKey) -> Self {
        Self { key, ..self }
    }

    /// For one that has come from `accept`, with its listener's options if those are known.
    pub(crate) fn accepted(self, options: Option<Options>) -> Self {
        Self {
            accepted: true,
            options: options.unwrap_or_default(),
            ..self
        }
    }

    /// For one that has come in `SCM_RIGHTS`.
    pub(crate) fn received(self, accepted: bool) -> Self {
        Self {
            accepted,
            origin: Origin::Received,
            ..self
        }
    }

    #[inline]
    pub(crate) fn fd(&self) -> RawFd {
        self.file.fd()
    }

    #[inline]
    pub(crate) fn file(&self) -> &File {
        &self.file
    }

    #[inline]
    pub(crate) fn state(&self) -> &State {
        &self.state
    }

    #[inline]
    pub(crate) fn family(&self) -> Family {
        self.family
    }

    #[inline]
    pub(crate) fn protocol(&self) -> Protocol {
        self.protocol
    }

    #[inline]
    pub(crate) fn options(&self) -> &Options {
        &self.options
    }

    #[inline]
    pub(crate) fn origin(&self) -> Origin {
        self.origin
    }

    pub(crate) fn is_accepted(&self) -> bool {
        self.accepted
    }

    #[inline]
    pub(crate) fn file_mut(&mut self) -> &mut File {
        &mut self.file
    }

    pub(crate) fn set_nonblocking(&mut self, nonblocking: bool) {
        self.nonblocking = nonblocking;
    }

    /// The token of our half.
    pub(crate) fn token(&self) -> Option<Token> {
        match &self.state {
            State::Connection(it) => Some(it.token),
            State::Listener(it) => Some(it.token()),
            State::Datagram(it) => Some(it.token),
            _ => None,
        }
    }

    #[inline]
    pub(crate) fn connection(&self) -> Option<ConnectionId> {
        match self.state {
            State::Connection(connection) => Some(connection.id),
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
        matches!(self.state, State::Shared | State::Pending(_))
    }

    /// Whether it is shared, and yet we hold *leftovers*: datagrams or connections that come first.
    pub(crate) fn has_leftovers(&self) -> bool {
        !self.unaccepted.is_empty() || self.has_leftover_datagrams()
    }

    /// Whether the stack has a half of it.
    #[inline]
    pub(crate) fn is_ours(&self) -> bool {
        matches!(
            self.state,
            State::Connection(_) | State::Listener(_) | State::Datagram(_)
        )
    }

    pub(crate) fn has_error(&self) -> bool {
        self.error.is_some()
    }

    #[inline]
    pub(crate) fn take_error(&mut self) -> Result<(), Errno> {
        self.error.take().map_or(Ok(()), Err)
    }

    /// For the next call to report.
    pub(crate) fn leave_error(&mut self, error: Option<Errno>) {
        self.error = error;
    }

    /// How a call ends that is the kernel's, unless we have an error to report.
    pub(crate) fn error_or_kernel(&mut self) -> Stop {
        self.error.take().map_or(Stop::Kernel, Stop::Errno)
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
