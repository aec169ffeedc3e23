//! Turning a request into its reply, in place and with no state.

use std::net::Ipv4Addr;

use smoltcp::wire::{IpAddress, IpProtocol, Ipv4Packet, TcpPacket, UdpPacket};

const ETHERNET_LENGTH: usize = 14;
const ARP_LENGTH: usize = 28;
const ARP_REPLY: u8 = 2;
const TCP_OPTION_NOP: u8 = 1;

/// Returns the length of the reply, if the frame is for `address` and needs one.
/// Any other frame is left as it came.
pub(super) fn reflect(frame: &mut [u8], mac: [u8; 6], address: Ipv4Addr) -> Option<usize> {
    let (header, packet) = frame.split_at_mut_checked(ETHERNET_LENGTH)?;
    let length = match i32::from(u16::from_be_bytes([header[12], header[13]])) {
        libc::ETH_P_IP => reflect_ip(packet, address)?,
        libc::ETH_P_ARP => answer_arp(packet.first_chunk_mut()?, mac, address)?,
        _ => return None,
    };
    header.copy_within(6..12, 0);
    header[6..12].copy_from_slice(&mac);
    Some(ETHERNET_LENGTH + length)
}

pub(super) fn is_reset(frame: &[u8], address: Ipv4Addr) -> bool {
    let packet = Ipv4Packet::new_checked(frame.get(ETHERNET_LENGTH..).unwrap_or_default());
    packet.is_ok_and(|packet| {
        (packet.dst_addr(), packet.next_header()) == (address, IpProtocol::Tcp)
            && TcpPacket::new_checked(packet.payload()).is_ok_and(|segment| segment.rst())
    })
}

/// RFC 826: the sender's two addresses are at 8, and the target's at 18.
fn answer_arp(packet: &mut [u8; ARP_LENGTH], mac: [u8; 6], address: Ipv4Addr) -> Option<usize> {
    if packet[24..] != address.octets() {
        return None;
    }
    packet[7] = ARP_REPLY;
    packet.copy_within(8..18, 18);
    packet[8..14].copy_from_slice(&mac);
    packet[14..18].copy_from_slice(&address.octets());
    Some(ARP_LENGTH)
}

/// Swapping the addresses leaves the header's checksum as it is.
fn reflect_ip(packet: &mut [u8], address: Ipv4Addr) -> Option<usize> {
    let mut packet = Ipv4Packet::new_checked(packet).ok()?;
    let peer = packet.src_addr();
    if packet.dst_addr() != address {
        return None;
    }
    match packet.next_header() {
        IpProtocol::Tcp => reflect_tcp(packet.payload_mut(), address.into(), peer.into())?,
        IpProtocol::Udp => reflect_udp(packet.payload_mut(), address.into(), peer.into())?,
        _ => return None,
    }
    packet.set_src_addr(address);
    packet.set_dst_addr(peer);
    Some(packet.total_len().into())
}

fn reflect_udp(datagram: &mut [u8], from: IpAddress, to: IpAddress) -> Option<()> {
    let mut datagram = UdpPacket::new_checked(datagram).ok()?;
    let (theirs, ours) = (datagram.src_port(), datagram.dst_port());
    datagram.set_src_port(ours);
    datagram.set_dst_port(theirs);
    datagram.fill_checksum(&from, &to);
    Some(())
}

/// The peer's own numbers say where both directions stand. No option is agreed to.
fn reflect_tcp(bytes: &mut [u8], from: IpAddress, to: IpAddress) -> Option<()> {
    let mut segment = TcpPacket::new_checked(bytes).ok()?;
    if segment.segment_len() == 0 {
        return None;
    }
    let (theirs, ours) = (segment.src_port(), segment.dst_port());
    let (sent, received) = (
        segment.ack_number(),
        segment.seq_number() + segment.segment_len(),
    );
    segment.set_src_port(ours);
    segment.set_dst_port(theirs);
    segment.set_seq_number(sent);
    segment.set_ack_number(received);
    segment.set_ack(true);
    segment.set_ece(false);
    segment.set_cwr(false);
    segment.set_window_len(u16::MAX);
    segment.options_mut().fill(TCP_OPTION_NOP);
    segment.fill_checksum(&from, &to);
    Some(())
}
