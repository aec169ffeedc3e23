//! The four numbers that name a conversation, and a table that a peer cannot unbalance.

use crate::ip;
use core::hash::{BuildHasher, Hash, Hasher};
use core::net::{IpAddr, SocketAddr, SocketAddrV6};
use siphasher::sip::SipHasher13;
use std::collections::HashMap;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Flow {
    pub(crate) local_port: u16,
    pub(crate) remote_port: u16,
    pub(crate) local: IpAddr,
    pub(crate) remote: IpAddr,
}

impl Flow {
    pub(crate) fn new(local: SocketAddr, remote: SocketAddr) -> Self {
        Self {
            local_port: local.port(),
            remote_port: remote.port(),
            local: local.ip(),
            remote: remote.ip(),
        }
    }
}

impl Hash for Flow {
    #[inline]
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        if let (IpAddr::V4(local), IpAddr::V4(remote)) = (self.local, self.remote) {
            hasher.write_u64(u64::from(local.to_bits()) << 32 | u64::from(remote.to_bits()));
        } else {
            hasher.write(&ip::to_v6(self.local).octets());
            hasher.write(&ip::to_v6(self.remote).octets());
        }
        hasher.write_u32(u32::from(self.local_port) << 16 | u32::from(self.remote_port));
    }
}

/// An endpoint as the program sees it: a link-local address carries its interface.
#[inline]
pub(crate) fn endpoint(address: IpAddr, port: u16, interface: u32) -> SocketAddr {
    match address {
        IpAddr::V6(v6) if ip::is_scoped(&address) => {
            SocketAddrV6::new(v6, port, 0, interface).into()
        }
        _ => SocketAddr::new(address, port),
    }
}

/// What a keyed hash is for. Each purpose has its own key, so that none reveals another.
#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    Table,
    Sequence,
    Cookie,
}

/// SipHash under a secret key.
#[derive(Clone)]
pub(crate) struct Keyed(SipHasher13);

impl Keyed {
    pub(crate) fn new(secret: &[u8; 16], purpose: Purpose) -> Self {
        let derive = |half| SipHasher13::new_with_key(secret).hash(&[purpose as u8, half]);
        Self(SipHasher13::new_with_keys(derive(0), derive(1)))
    }
}

impl BuildHasher for Keyed {
    type Hasher = SipHasher13;

    #[inline]
    fn build_hasher(&self) -> SipHasher13 {
        self.0
    }
}

pub(crate) struct FlowTable<T> {
    map: HashMap<Flow, T, Keyed>,
    /// Packets come in trains, so the last answer often saves the hash.
    last: Option<(Flow, T)>,
}

impl<T: Copy> FlowTable<T> {
    pub(crate) fn new(secret: &[u8; 16]) -> Self {
        Self {
            map: HashMap::with_hasher(Keyed::new(secret, Purpose::Table)),
            last: None,
        }
    }

    #[inline(always)]
    pub(crate) fn get(&mut self, flow: &Flow) -> Option<T> {
        match &self.last {
            Some((last, value)) if last == flow => Some(*value),
            _ if self.map.is_empty() => None,
            _ => self.look_up(flow),
        }
    }

    fn look_up(&mut self, flow: &Flow) -> Option<T> {
        let value = *self.map.get(flow)?;
        self.last = Some((*flow, value));
        Some(value)
    }

    pub(crate) fn insert(&mut self, flow: Flow, value: T) {
        self.last = Some((flow, value));
        self.map.insert(flow, value);
    }

    pub(crate) fn remove(&mut self, flow: &Flow) {
        self.last = None;
        self.map.remove(flow);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn flows_that_collide_under_one_secret_do_not_under_another() {
        let [known, other] = [1, 2].map(|byte| FlowTable::<()>::new(&[byte; 16]));
        let flow = |port| Flow::new(([10, 0, 0, 1], 80).into(), ([10, 0, 0, 2], port).into());
        let collides = |table: &FlowTable<()>, flow: &Flow| {
            table.map.hasher().hash_one(flow).is_multiple_of(64)
        };
        let chosen = (0..6400).map(flow).filter(|flow| collides(&known, flow));
        assert!(chosen.clone().count() > 50);
        assert!(chosen.filter(|flow| collides(&other, flow)).count() < 10);
    }
}
