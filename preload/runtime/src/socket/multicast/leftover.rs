//! One datagram that is kept after a hand-back, and its form in the ledger.

use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use sidewire_stack::{Datagram, Stamp};
use sidewire_sys::address::as_ipv6;

use crate::socket::order::Place;

const WORDS: usize = 16;

#[derive(Clone)]
pub(super) struct Leftover {
    pub(super) datagram: Datagram,
    pub(super) payload: Vec<u8>,
    pub(super) place: Place,
}

fn halves(address: IpAddr) -> [u64; 2] {
    let bits = as_ipv6(address).to_bits();
    [(bits >> 64) as u64, bits as u64]
}

fn address(high: u64, low: u64) -> IpAddr {
    Ipv6Addr::from_bits(u128::from(high) << 64 | u128::from(low)).to_canonical()
}

impl Leftover {
    pub(super) fn encode(&self) -> Vec<u8> {
        let (it, stamp) = (&self.datagram, self.datagram.arrived);
        let scope = match it.source {
            SocketAddr::V4(_) => 0,
            SocketAddr::V6(source) => source.scope_id(),
        };
        let ([a, b], [c, d]) = (halves(it.source.ip()), halves(it.destination));
        let [time, follows_untimed] = self.place.to_words();
        #[rustfmt::skip]
        let words: [u64; WORDS] = [
            self.payload.len() as u64, a, b, it.source.port().into(), scope.into(), c, d,
            it.interface.into(), it.ttl.into(), it.tos.into(), it.dropped.into(),
            stamp.software, stamp.hardware, stamp.earliest, time, follows_untimed,
        ];
        [words.map(u64::to_ne_bytes).as_flattened(), &self.payload].concat()
    }

    /// Takes one from the start of `bytes`.
    pub(super) fn decode(bytes: &mut &[u8]) -> Option<Self> {
        let (words, _) = bytes.split_off(..WORDS * 8)?.as_chunks();
        #[rustfmt::skip]
        let [
            length, a, b, port, scope, c, d,
            interface, ttl, tos, dropped,
            software, hardware, earliest, time, follows_untimed,
        ] = words.first_chunk::<WORDS>()?.map(u64::from_ne_bytes);
        let mut source = SocketAddr::new(address(a, b), port as u16);
        if let SocketAddr::V6(source) = &mut source {
            source.set_scope_id(scope as u32);
        }
        Some(Self {
            payload: bytes.split_off(..length as usize)?.to_vec(),
            place: Place::from_words([time, follows_untimed]),
            datagram: Datagram {
                length: length as usize,
                source,
                destination: address(c, d),
                interface: interface as u32,
                ttl: ttl as u8,
                tos: tos as u8,
                arrived: Stamp {
                    software,
                    hardware,
                    earliest,
                },
                dropped: dropped as u32,
            },
        })
    }
}
