//! Keeping the way from a frame to its answer warm while the program spins.
//!
//! A processor forgets code that it does not run: its caches lose the instructions, and its
//! predictors the branches. So an *understudy*, a second runtime whose network is a mirror, now and
//! then takes the real one's place to read a message and answer it. It shares no state with the
//! real one, whose own memory is only prefetched.

use std::net::SocketAddr;
use std::time::Duration;
use std::{mem, ptr};

use libc::{MSG_DONTWAIT, MSG_ERRQUEUE, c_int, iovec, msghdr};
use sidewire_drivers::{Protocol, prefetch};
use sidewire_stack::{Binding, Config, Instant, Stack, TcpOptions};
use sidewire_sys::address::Family;

use super::timestamps::Request;
use super::{Connection, Role, Socket};
use crate::clock::NEVER;
use crate::message::Message;
use crate::network::{Claim, HOSTS, Lease};
use crate::outcome::{Outcome, Stop};
use crate::runtime::Runtime;
use crate::section::Section;
use crate::start;
use crate::table::SocketKey;

/// A frame that comes during a rehearsal waits for its end, so they must be rare as well as recent.
const INTERVAL: Duration = Duration::from_micros(50);
/// How many of the program's sockets are visited each time.
const SOCKETS_AT_ONCE: usize = 8;
const MESSAGE_LENGTH: usize = 64;
const PORT: u16 = 9;

pub(crate) struct Warming {
    due: Instant,
    understudy: Option<Box<Understudy>>,
    /// The next of the program's sockets to visit.
    next: SocketKey,
    /// The protocols take turns, if the program uses both.
    favours_tcp: bool,
    /// Rehearsed again while the visits find no accelerated socket.
    part: Option<Part>,
}

impl Warming {
    pub(crate) fn new() -> Self {
        Self {
            due: if start::settings().warm() {
                Instant::default()
            } else {
                NEVER
            },
            understudy: None,
            next: 0,
            favours_tcp: false,
            part: None,
        }
    }
}

struct Understudy {
    runtime: Runtime,
    /// Of each pair of sockets, the first has a message on its way to it.
    streams: [SocketKey; 2],
    datagrams: [SocketKey; 2],
}

/// What a rehearsal copies of one of the program's sockets.
#[derive(Clone, Copy)]
struct Part {
    protocol: Protocol,
    timestamps: Request,
}

fn end(host: usize) -> SocketAddr {
    SocketAddr::new(HOSTS[host], PORT)
}

fn binding(host: usize) -> Binding {
    Binding {
        address: end(host),
        v6_only: false,
        interface: None,
    }
}

impl Understudy {
    #[cold]
    fn new(real: &Runtime) -> Option<Box<Self>> {
        let mut runtime = Runtime::new();
        runtime.warming.due = NEVER;
        runtime.network = real.network.mirror()?;
        let config = Config {
            early_probes: start::settings().early_probes(),
            ..Config::default()
        };
        runtime.stack = Stack::new(config, runtime.now);
        let streams = runtime.connect_in_mirror()?;
        let datagrams = [0, 1].map(|host| runtime.bind_in_mirror(host));
        Some(Box::new(Self {
            runtime,
            streams,
            datagrams,
        }))
    }
}

impl Runtime {
    /// It has no descriptor, so only a pin keeps it.
    fn add_mirror_socket(&mut self, protocol: Protocol) -> SocketKey {
        let mut socket = Socket::new(Family::Ipv4, protocol, true);
        socket.file.pins = 1;
        self.sockets.insert(socket)
    }

    fn connect_in_mirror(&mut self) -> Option<[SocketKey; 2]> {
        let keys = [(); 2].map(|()| self.add_mirror_socket(Protocol::Tcp));
        let tokens = keys.map(|key| self.add_endpoint(Some(key), Lease::None));
        let options = TcpOptions {
            no_delay: true,
            ..TcpOptions::default()
        };
        let token = self.add_endpoint(None, Lease::None);
        let listener = self.stack.listen(binding(0), 1, &options, token);
        let client = self
            .stack
            .connect(self.now, end(1), end(0), &options, tokens[1])
            .ok()?;
        // One turn sends the SYN, and three take the segments of the handshake.
        (0..4).for_each(|_| self.turn());
        let server = self.stack.accept(listener, tokens[0])?;
        for (host, id) in [server, client].into_iter().enumerate() {
            let (token, announced) = (tokens[host], true);
            self.sockets[keys[host]].role = Role::Connection(Connection {
                id,
                token,
                announced,
                frozen: false,
            });
        }
        Some(keys)
    }

    fn bind_in_mirror(&mut self, host: usize) -> SocketKey {
        let key = self.add_mirror_socket(Protocol::Udp);
        let claim = Claim {
            protocol: Protocol::Udp,
            binding: binding(host),
            remote: Some(end(1 - host)),
        };
        self.sockets[key].role = Role::Datagram(self.open_datagram(key, claim, Lease::None));
        key
    }

    /// Prefetches what an exchange on the socket touches, and says what kind it is.
    fn visit(&mut self, key: SocketKey) -> Option<Part> {
        let socket = self.sockets.get(key)?;
        match &socket.role {
            Role::Connection(it) => self.stack.visit_connection(it.id, prefetch::range),
            Role::Datagram(it) => self.stack.visit_datagram_socket(it.id, prefetch::range),
            _ => return None,
        }
        prefetch::value(socket);
        Some(Part {
            protocol: socket.protocol,
            timestamps: socket.options.timestamps,
        })
    }

    /// Visits the next few sockets, and picks one to rehearse.
    fn visit_some(&mut self) -> Option<Part> {
        let places = self.sockets.capacity();
        self.warming.favours_tcp ^= true;
        let mut chosen: Option<Part> = None;
        for _ in 0..places.min(SOCKETS_AT_ONCE) {
            self.warming.next = (self.warming.next + 1) % places;
            let is_favoured =
                |part: &Part| (part.protocol == Protocol::Tcp) == self.warming.favours_tcp;
            let kept = chosen.filter(is_favoured);
            chosen = kept.or(self.visit(self.warming.next)).or(chosen);
        }
        self.warming.part = chosen.or(self.warming.part);
        self.warming.part
    }
}

impl Section {
    /// For a call that has found nothing to do.
    #[inline]
    pub(crate) fn keep_warm(&mut self) {
        if self.now >= self.warming.due {
            self.warm_if_quiet();
        }
    }

    #[inline(never)]
    fn warm_if_quiet(&mut self) {
        self.warming.due = self.last_traffic + INTERVAL;
        if self.now >= self.warming.due {
            self.warming.due = self.now + INTERVAL;
            let part = self.visit_some();
            self.rehearse(part);
        }
    }

    /// For a send with the warm-up flag.
    pub(crate) fn warm_socket(&mut self, key: SocketKey) {
        // The service thread takes a rehearsal for a drive, and leaves the timers to this thread.
        self.drive();
        let part = self.visit(key);
        self.rehearse(part);
    }

    fn rehearse(&mut self, part: Option<Part>) {
        let Some(part) = part else { return };
        let understudy = self.warming.understudy.take();
        let Some(mut understudy) = understudy.or_else(|| Understudy::new(self)) else {
            return;
        };
        let pair = match part.protocol {
            Protocol::Tcp => &mut understudy.streams,
            Protocol::Udp => &mut understudy.datagrams,
        };
        mem::swap(&mut **self, &mut understudy.runtime);
        let outcome = self.answer(pair[0], part.timestamps);
        mem::swap(&mut **self, &mut understudy.runtime);
        pair.reverse();
        self.network.warm_devices();
        match outcome {
            Ok(()) => self.warming.understudy = Some(understudy),
            Err(stop) => {
                tracing::warn!("warming has stopped: its own exchange failed with {stop:?}");
                self.warming.due = NEVER;
            }
        }
    }

    /// Reads what has come to one of the understudy's sockets, and sends a message from it.
    fn answer(&mut self, key: SocketKey, timestamps: Request) -> Outcome<()> {
        let socket = &mut self.sockets[key];
        socket.options.timestamps = timestamps;
        if let Role::Datagram(datagram) = &mut socket.role {
            // It has no kernel half to give a turn to.
            datagram.order = Default::default();
        }
        if timestamps.is_on() {
            self.network.start_stamping();
        }
        match self.transfer(key, Some(MSG_DONTWAIT)) {
            Ok(_) | Err(Stop::Errno(rustix::io::Errno::AGAIN)) => {}
            Err(stop) => return Err(stop),
        }
        self.transfer(key, None)?;
        while self.sockets[key].has_notices() {
            self.transfer(key, Some(MSG_ERRQUEUE))?;
        }
        self.stack.catch_up();
        Ok(())
    }

    /// Receives with these flags, or else sends.
    fn transfer(&mut self, key: SocketKey, receive: Option<c_int>) -> Outcome<usize> {
        let (mut data, mut control) = ([0_u8; MESSAGE_LENGTH], [0_u8; 128]);
        let mut buffer = iovec {
            iov_base: data.as_mut_ptr().cast(),
            iov_len: data.len(),
        };
        let header = msghdr {
            msg_name: ptr::null_mut(),
            msg_namelen: 0,
            msg_iov: &mut buffer,
            msg_iovlen: 1,
            msg_control: control.as_mut_ptr().cast(),
            msg_controllen: receive.map_or(0, |_| control.len()),
            msg_flags: 0,
        };
        // SAFETY: the buffers outlive the message.
        let mut message = unsafe { Message::new(header) }?;
        match receive {
            Some(flags) => self.receive(key, &mut message, flags),
            None => self.send(key, &message, MSG_DONTWAIT),
        }
    }
}
