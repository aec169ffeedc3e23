//! Marks the fragments of multicast datagrams as they enter the kernel.
//!
//! A socket filter sees a datagram only after reassembly, when nothing in its headers shows that no
//! flow rule could match it. The packet type survives, and IP treats broadcast as it does multicast.

use libc::{NFT_PAYLOAD_NETWORK_HEADER, PACKET_BROADCAST, PACKET_MULTICAST};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, netdevice};
use sidewire_sys::PrivateFd;

use super::nftables::{Expressions, FLAGS_AND_OFFSET, Payload};
use super::programs;
use super::table::Table;
use crate::bpf::IngressLink;
use crate::headers::{ETHERNET_HEADER, FRAGMENT_BITS, Family, IPV6_FRAGMENT, UDP};

/// While it lives, the interface's multicast fragments have the type `PACKET_BROADCAST`. It works
/// beside any driver, and needs `CAP_NET_ADMIN`, with either `CAP_BPF` or nftables.
pub struct FragmentMarker(Means);

enum Means {
    Program { _link: IngressLink },
    Table(Table),
}

impl FragmentMarker {
    pub fn new(interface: &str) -> Result<Self, Errno> {
        let program = sidewire_host::capabilities()
            .bpf
            .then(|| Self::by_program(interface));
        program
            .and_then(Result::ok)
            .map_or_else(|| Self::by_table(interface), Ok)
    }

    /// As [`Device::follow_rename`](crate::Device::follow_rename).
    pub fn follow_rename(&mut self, name: &str) -> Result<(), Errno> {
        match &mut self.0 {
            Means::Program { .. } => Ok(()),
            Means::Table(table) => table.follow_rename(name),
        }
    }

    fn by_program(interface: &str) -> Result<Self, Errno> {
        let (kind, flags) = (SocketType::DGRAM, SocketFlags::CLOEXEC);
        let socket = PrivateFd::new(net::socket_with(AddressFamily::UNIX, kind, flags, None)?)?;
        let index = netdevice::name_to_index(&socket, interface)?;
        let link = IngressLink::new(&programs::mark_fragments(), index)?;
        Ok(Self(Means::Program { _link: link }))
    }

    fn by_table(interface: &str) -> Result<Self, Errno> {
        let mut table = Table::new(interface)?;
        let ipv4 = multicast(Family::V4, UDP);
        let ipv4 = ipv4.has_any_of(FLAGS_AND_OFFSET, &FRAGMENT_BITS.to_be_bytes());
        for fragments in [ipv4, multicast(Family::V6, IPV6_FRAGMENT)] {
            table.add_rule(fragments.then_set_packet_type(PACKET_BROADCAST))?;
        }
        Ok(Self(Means::Table(table)))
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
