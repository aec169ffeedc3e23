//! Marks the fragments of multicast datagrams as they enter the kernel.
//!
//! A socket filter sees a datagram only after reassembly, when nothing in its headers shows that no
//! flow rule could match it. The packet type survives, and IP treats broadcast as it does multicast.

use libc::{NFT_PAYLOAD_NETWORK_HEADER, PACKET_BROADCAST, PACKET_MULTICAST};
use rustix::io::Errno;

use super::Shield;
use super::nftables::{Expressions, FLAGS_AND_OFFSET, Payload};
use crate::headers::{ETHERNET_HEADER, FRAGMENT_BITS, Family, UDP};

const IPV6_FRAGMENT: u8 = 44;

/// While it lives, the interface's multicast fragments have the type `PACKET_BROADCAST`. It works
/// beside any driver, and needs nftables and `CAP_NET_ADMIN`.
pub struct FragmentMarker {
    _table: Shield,
}

impl FragmentMarker {
    pub fn new(interface: &str) -> Result<Self, Errno> {
        let table = Shield::new(interface)?;
        let ipv4 = multicast(Family::V4, UDP);
        let ipv4 = ipv4.has_any_of(FLAGS_AND_OFFSET, &FRAGMENT_BITS.to_be_bytes());
        for fragments in [ipv4, multicast(Family::V6, IPV6_FRAGMENT)] {
            table.add_rule(fragments.then_set_packet_type(PACKET_BROADCAST))?;
        }
        Ok(Self { _table: table })
    }
}

fn multicast(family: Family, protocol: u8) -> Expressions {
    let next_header = Payload {
        header: NFT_PAYLOAD_NETWORK_HEADER,
        offset: family.protocol() - ETHERNET_HEADER,
        length: 1,
    };
    Expressions::default()
        .has_packet_type(PACKET_MULTICAST)
        .carries(&family.ether_type().to_be_bytes())
        .equals(next_header, &[protocol])
}
