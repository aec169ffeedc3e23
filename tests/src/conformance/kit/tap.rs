//! The packets that arrive at the peer, as a capture there shows them.

use super::*;

const ETHERNET_HEADER: usize = 14;
const TCP_FLAGS: &[(c_int, &str)] = &[(1, "FIN"), (2, "SYN"), (4, "RST"), (16, "ACK"), (32, "URG")];
const TCP_PUSH: c_int = 8;

pub struct Tap(Descriptor);

/// The fields of a TCP segment or a UDP datagram that a program can influence.
#[derive(Debug)]
pub struct Packet {
    pub destination_mac: Bytes,
    pub traffic_class: u8,
    pub hop_limit: u8,
    pub dont_fragment: bool,
    /// Without PSH, which a sender may set as it likes.
    pub tcp_flags: Flags,
    pub payload: Bytes,
}

impl Tap {
    /// Starts to capture what arrives on the peer's `eth0`.
    pub fn new() -> Self {
        Self::on("eth0")
    }

    pub fn on(interface: &str) -> Self {
        let socket = Host::Peer.socket(AF_PACKET, SOCK_RAW, 0);
        let mut request = [0u8; size_of::<ifreq>()];
        request[..interface.len()].copy_from_slice(interface.as_bytes());
        raw::system_call!(SYS_ioctl, socket.fd, SIOCGIFINDEX, request.as_mut_ptr()).unwrap();
        let mut link = RawAddress::empty()
            .with_family(AF_PACKET)
            .with_length(size_of::<sockaddr_ll>() as socklen_t);
        link.bytes[2..4].copy_from_slice(&(ETH_P_ALL as u16).to_be_bytes());
        link.bytes[4..8].copy_from_slice(&request[IFNAMSIZ..][..4]);
        socket.set(SOL_PACKET, PACKET_IGNORE_OUTGOING, 1).unwrap();
        socket.bind_raw(link).unwrap();
        socket
            .set(SOL_SOCKET, SO_RCVTIMEO, time_value(TIME_LIMIT_MS))
            .unwrap();
        Self(socket)
    }

    pub fn next(&self) -> Packet {
        loop {
            if let Some(packet) = parse(&self.0.read(1 << 17).expect("a packet arrives").0) {
                return packet;
            }
        }
    }

    pub fn next_with_data(&self) -> Packet {
        std::iter::repeat_with(|| self.next())
            .find(|packet| !packet.payload.0.is_empty())
            .unwrap()
    }

    /// The packets that have arrived and have not been looked at.
    pub fn drain(&self) -> Vec<Packet> {
        let frames = std::iter::from_fn(|| self.0.recv(1 << 17, MSG_DONTWAIT).ok());
        frames.filter_map(|frame| parse(&frame.0)).collect()
    }
}

fn parse(frame: &[u8]) -> Option<Packet> {
    let ip = &frame[ETHERNET_HEADER..];
    let (traffic_class, hop_limit, dont_fragment, protocol, transport) = match frame[12..14] {
        [0x08, 0x00] => (
            ip[1],
            ip[8],
            ip[6] & 0x40 != 0,
            ip[9],
            &ip[usize::from(ip[0] & 15) * 4..],
        ),
        [0x86, 0xdd] => (ip[0] << 4 | ip[1] >> 4, ip[7], true, ip[6], &ip[40..]),
        _ => return None,
    };
    let (header, bits) = match c_int::from(protocol) {
        IPPROTO_TCP => (
            usize::from(transport[12] >> 4) * 4,
            c_int::from(transport[13]) & !TCP_PUSH,
        ),
        IPPROTO_UDP => (8, 0),
        _ => return None,
    };
    Some(Packet {
        destination_mac: Bytes(frame[..6].into()),
        traffic_class,
        hop_limit,
        dont_fragment,
        tcp_flags: Flags {
            bits,
            names: TCP_FLAGS,
        },
        payload: Bytes(transport[header..].into()),
    })
}
