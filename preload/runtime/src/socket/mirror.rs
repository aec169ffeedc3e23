//! The sockets on which warming rehearses: two hosts' ends of a connection and of a UDP flow, on
//! an engine whose frames all come back to it.

use std::net::SocketAddr;

use sidewire_drivers::{Protocol, prefetch};
use sidewire_engine::{Engine, MIRROR_HOSTS, SocketKey, token_of};
use sidewire_network::Claim;
use sidewire_stack::{Binding, TcpOptions};
use sidewire_sys::address::Family;
use slotmap::SlotMap;

use super::{Connection, Datagram, Request, Socket, State};
use crate::file::epoll::Sets;

const PORT: u16 = 9;

/// What a rehearsal copies of one of the program's sockets.
#[derive(Clone, Copy)]
pub(crate) struct Exchange {
    pub(crate) protocol: Protocol,
    pub(crate) timestamps: Request,
}

fn end(host: usize) -> SocketAddr {
    SocketAddr::new(MIRROR_HOSTS[host], PORT)
}

fn binding(host: usize) -> Binding {
    Binding {
        address: end(host),
        v6_only: false,
        interface: None,
    }
}

impl Socket {
    /// The two ends of the connection, and then those of the flow.
    pub(crate) fn in_mirror(engine: &mut Engine) -> Option<[(SocketKey, Self); 4]> {
        let (mut keys, mut endpoints) = (SlotMap::<SocketKey, ()>::with_key(), SlotMap::new());
        let tokens: [_; 5] = std::array::from_fn(|_| token_of(endpoints.insert(())));
        let options = TcpOptions {
            no_delay: true,
            ..TcpOptions::default()
        };
        let listener = engine.stack.listen(binding(0), 1, &options, tokens[4]);
        let client = (engine.stack)
            .connect(engine.now, end(1), end(0), &options, tokens[1])
            .ok()?;
        // One turn sends the SYN, and three take the segments of the handshake.
        (0..4).for_each(|_| engine.turn());
        let ids = [engine.stack.accept(listener, tokens[0])?, client];
        Some(std::array::from_fn(|index| {
            let (key, token, host) = (keys.insert(()), tokens[index], index % 2);
            let (protocol, state) = if index < 2 {
                let (id, announced, frozen) = (ids[host], true, false);
                (
                    Protocol::Tcp,
                    State::Connection(Connection {
                        id,
                        token,
                        announced,
                        frozen,
                    }),
                )
            } else {
                let (protocol, remote) = (Protocol::Udp, Some(end(1 - host)));
                let claim = Claim {
                    protocol,
                    binding: binding(host),
                    remote,
                };
                (
                    protocol,
                    State::Datagram(Datagram::open(engine, claim, token, None)),
                )
            };
            let mut socket = Self::new(Family::Ipv4, protocol, true).with_key(key);
            // It has no descriptor, so only a pin keeps it.
            socket.file.pin();
            socket.set_state(engine, &mut Sets::default(), state);
            engine.set_owner(token, Some(key));
            (key, socket)
        }))
    }

    /// Makes one of the mirror's sockets like the program's.
    pub(crate) fn imitate(&mut self, engine: &mut Engine, exchange: Exchange) {
        self.options.set_timestamps(exchange.timestamps);
        if exchange.timestamps.is_on() {
            engine.links.start_stamping();
        }
        if let Some(order) = self.order() {
            // It has no kernel half to give a turn to.
            *order = Default::default();
        }
    }

    /// Prefetches what an exchange on one of the program's touches, and says what kind it is.
    pub(crate) fn prefetch(&self, engine: &Engine) -> Option<Exchange> {
        match &self.state {
            State::Connection(it) => engine.stack.visit_connection(it.id, prefetch::range),
            State::Datagram(it) => engine.stack.visit_datagram_socket(it.id, prefetch::range),
            _ => return None,
        }
        prefetch::value(self);
        Some(Exchange {
            protocol: self.protocol,
            timestamps: self.options.timestamps(),
        })
    }
}
