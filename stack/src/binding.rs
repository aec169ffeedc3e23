//! Which listener or UDP socket a packet is for, when no flow claims it.

use crate::arena::Key;
use core::hash::{BuildHasherDefault, Hasher};
use core::net::{IpAddr, SocketAddr};
use std::collections::HashMap;

/// Where a listener or a UDP socket receives.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Binding {
    /// An unspecified address stands for all of its family.
    pub address: SocketAddr,
    /// `IPV6_V6ONLY`. Without it, `::` takes IPv4 too.
    pub v6_only: bool,
    /// `SO_BINDTODEVICE`
    pub interface: Option<u32>,
}

impl Binding {
    /// Whether a packet for its port may be for this socket.
    pub fn takes(&self, destination: &IpAddr, interface: u32) -> bool {
        self.fit(destination, interface, false).is_some()
    }

    /// How closely this fits a packet for its port, if at all. Linux ranks an exact address first,
    /// then a connected socket, then an interface, then the packet's own family.
    #[inline]
    pub(crate) fn fit(&self, destination: &IpAddr, interface: u32, connected: bool) -> Option<u8> {
        let address = self.address.ip();
        let exact = !address.is_unspecified();
        let same_family = address.is_ipv4() == destination.is_ipv4();
        let takes_address = match exact {
            true => address == *destination,
            false => same_family || address.is_ipv6() && !self.v6_only,
        };
        let fits = takes_address && self.interface.is_none_or(|bound| bound == interface);
        fits.then(|| {
            let rank = [exact, connected, self.interface.is_some(), same_family];
            rank.iter().fold(0, |sum, &bit| 2 * sum + u8::from(bit))
        })
    }
}

/// The sockets bound to each port, oldest first.
#[derive(Default)]
pub(crate) struct PortTable(HashMap<u16, Vec<Key>, BuildHasherDefault<PortHasher>>);

impl PortTable {
    pub(crate) fn insert(&mut self, port: u16, key: Key) {
        self.0.entry(port).or_default().push(key);
    }

    pub(crate) fn remove(&mut self, port: u16, key: Key) {
        let Some(keys) = self.0.get_mut(&port) else {
            return;
        };
        keys.retain(|other| *other != key);
        if keys.is_empty() {
            self.0.remove(&port);
        }
    }

    #[inline]
    pub(crate) fn get(&self, port: u16) -> &[Key] {
        self.0.get(&port).map_or(&[], Vec::as_slice)
    }
}

/// The best of `keys` by `fit`. Among equals the newest wins.
#[inline]
pub(crate) fn choose(keys: &[Key], fit: impl Fn(Key) -> Option<u8>) -> Option<Key> {
    if let [only] = *keys {
        return fit(only).map(|_| only);
    }
    let fitting = keys.iter().filter_map(|&key| Some((fit(key)?, key)));
    fitting.max_by_key(|&(rank, _)| rank).map(|(_, key)| key)
}

/// The program chooses the ports in the table, not a peer, so the hash needs no key.
#[derive(Default)]
struct PortHasher(u64);

impl Hasher for PortHasher {
    #[inline]
    fn write(&mut self, bytes: &[u8]) {
        for &byte in bytes {
            self.0 = self.0 << 8 | u64::from(byte);
        }
    }

    #[inline]
    fn write_u16(&mut self, port: u16) {
        self.0 = port.into();
    }

    #[inline]
    fn finish(&self) -> u64 {
        self.0.wrapping_mul(0x9e37_79b9_7f4a_7c15)
    }
}
