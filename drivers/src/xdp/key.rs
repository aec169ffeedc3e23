//! A flow as the XDP program looks it up. Fields are in network order, an IPv4
//! address fills the start of its field, and a port's rule has zeros for the remote end.

use std::net::IpAddr;

use crate::headers::{TCP, UDP};
use crate::{Flow, Protocol};

pub(super) const LOCAL_ADDRESS: usize = 0;
pub(super) const LOCAL_PORT: usize = 16;
pub(super) const PROTOCOL: usize = 18;
pub(super) const IP_VERSION: usize = 19;
pub(super) const REMOTE_PORT: usize = 20;
pub(super) const REMOTE_ADDRESS: usize = 24;
pub(super) const LENGTH: usize = 40;

pub(super) type Key = [u8; LENGTH];

/// `None` for a flow that no frame can belong to.
pub(super) fn of(flow: &Flow) -> Option<Key> {
    let local = flow.local_address;
    let mut key = [0; LENGTH];
    put_end(
        &mut key,
        (LOCAL_ADDRESS, local),
        (LOCAL_PORT, flow.local_port),
    );
    key[IP_VERSION] = if local.is_ipv4() { 4 } else { 6 };
    key[PROTOCOL] = match flow.protocol {
        Protocol::Tcp => TCP,
        Protocol::Udp => UDP,
    };
    if let Some(remote) = flow.remote {
        let address = remote.ip();
        if address.is_ipv4() != local.is_ipv4() || address.is_unspecified() {
            return None;
        }
        put_end(
            &mut key,
            (REMOTE_ADDRESS, address),
            (REMOTE_PORT, remote.port()),
        );
    }
    (!local.is_unspecified()).then_some(key)
}

fn put_end(key: &mut Key, address: (usize, IpAddr), port: (usize, u16)) {
    let mut put = |field: usize, bytes: &[u8]| key[field..][..bytes.len()].copy_from_slice(bytes);
    match address {
        (field, IpAddr::V4(address)) => put(field, &address.octets()),
        (field, IpAddr::V6(address)) => put(field, &address.octets()),
    }
    put(port.0, &port.1.to_be_bytes());
}
