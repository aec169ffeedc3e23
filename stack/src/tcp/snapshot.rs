//! A connection as plain data, on its way between this stack and another.

use super::error::TcpError;
use super::header::{Header, OptionBytes};
use super::segment::{Flags, HEADER, Offer, TIMESTAMPS_PREFIX};
use super::seq::Seq;
use crate::ip;
use crate::time::Instant;
use crate::wire::{Path, Route};
use core::net::SocketAddr;
use core::time::Duration;

/// How far our FIN has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum FinState {
    /// The program may still write.
    Unwritten,
    Queued,
    Sent,
    Acknowledged,
}

/// The peer's latest urgent byte.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Urgent {
    /// Its sequence number.
    pub mark: u32,
    pub byte: UrgentByte,
}

/// How far an urgent byte has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum UrgentByte {
    /// Only a pointer to it has arrived.
    Announced,
    Arrived(u8),
    /// The program has had it by `MSG_OOB`.
    Read,
}

/// Everything that the peer or the program could miss.
///
/// Data beyond a gap is left out. The peer keeps that until it is acknowledged, and sends it again.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Snapshot {
    pub local: SocketAddr,
    pub remote: SocketAddr,
    pub taken_at: Instant,
    /// What the peer has not acknowledged.
    pub outgoing: Vec<u8>,
    /// The sequence number of its first byte, or of the FIN if it is empty.
    pub outgoing_start: u32,
    /// How many of its bytes have been sent.
    pub sent: usize,
    pub fin: FinState,
    /// What the program has not read.
    pub unread: Vec<u8>,
    /// The sequence number of its first byte, or of the peer's FIN if it is empty.
    pub unread_start: u32,
    /// If the program has yet to read past it.
    pub urgent: Option<Urgent>,
    pub fin_received: bool,
    /// The peer's FIN came before ours, so that this end owes no TIME-WAIT.
    pub closed_last: bool,
    /// The program has shut the reading half, or the peer's stream has ended.
    pub receive_shut: bool,
    /// The connection has ended other than by an exchange of FINs.
    pub aborted: bool,
    /// `SO_ERROR`, if the program has yet to learn of it.
    pub error: Option<TcpError>,
    /// The peer may be waiting for an acknowledgment or for a window.
    pub owes_ack: bool,
    /// The peer's MSS option.
    pub mss: u16,
    pub sack: bool,
    /// The peer's shift and ours, if windows are scaled.
    pub window_scale: Option<(u8, u8)>,
    /// Our timestamp clock at `taken_at`, in milliseconds, if timestamps are in use.
    pub timestamp: Option<u32>,
    /// The latest of the peer's, or zero if that is not known.
    pub peer_timestamp: u32,
    /// The peer's window, in bytes from `outgoing_start`.
    pub send_window: u32,
    /// The largest that it has been.
    pub max_send_window: u32,
    /// What we have promised to take, in bytes from the end of `unread`.
    pub receive_window: u32,
    /// Zero if it is not known.
    pub rtt: Duration,
    pub shortest_rtt: Duration,
    /// For how long the peer has sent nothing.
    pub silence: Duration,
    /// For how long the retransmission timer has run.
    pub waited: Duration,
}

/// What a connection does if its peer stays silent. A stack that cannot be told this by a snapshot has
/// to be held to it in another way.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Deadlines {
    pub last_heard: Instant,
    /// Only an acknowledgment of more bytes puts them off, rather than any segment.
    pub needs_progress: bool,
    /// When it fails, unless it has yet to count towards that.
    pub give_up: Option<Instant>,
    /// When the next keep-alive is due, and how many are still to be sent.
    pub keep_alive: Option<(Instant, u32)>,
}

impl Snapshot {
    /// The sequence number after `unread`.
    pub fn unread_end(&self) -> u32 {
        (Seq(self.unread_start) + self.unread.len()).0
    }

    /// `unread` in three: what lies before the urgent byte, that byte, and the rest. Only the first
    /// has anything unless the byte is among them.
    pub fn unread_around_mark(&self) -> [&[u8]; 3] {
        let offset =
            (self.urgent).map_or(usize::MAX, |it| Seq(it.mark).since(Seq(self.unread_start)));
        let (before, rest) = self.unread.split_at(offset.min(self.unread.len()));
        let (byte, after) = rest.split_at(rest.len().min(1));
        [before, byte, after]
    }

    /// The IP packet from the peer that follows the first of those, and brings the second.
    pub fn urgent_packet(&self) -> Vec<u8> {
        let [before, byte, _] = self.unread_around_mark();
        // It comes before our FIN is restored, and so must not acknowledge that.
        let earlier = Self {
            outgoing: Vec::new(),
            unread: Vec::new(),
            fin: FinState::Unwritten,
            ..*self
        };
        earlier.packet_with(Seq(self.unread_start) + before.len(), Flags::ACK, &[], byte)
    }

    /// The peer's SYN as an IP packet, less its timestamp, if the program has read nothing yet.
    pub fn opening_packet(&self) -> Vec<u8> {
        let offer = Offer {
            mss: self.mss,
            window_shift: self.window_scale.map(|(peer, _)| peer),
            sack: self.sack,
            timestamp: None,
        };
        let options = OptionBytes::of_syn(&offer, None);
        let seq = Seq(self.unread_start) - 1;
        self.packet_with(seq, Flags::SYN, options.as_slice(), &[])
    }

    /// IP packets from the peer that finish that handshake, and then bring `unread` in pieces of
    /// at most `size` bytes.
    pub fn delivering_packets(&self, size: usize) -> impl Iterator<Item = Vec<u8>> {
        let pieces = [&[][..]].into_iter().chain(self.unread.chunks(size.max(1)));
        pieces.scan(Seq(self.unread_start), |next, piece| {
            let packet = self.packet_with(*next, Flags::ACK, &[], piece);
            *next += piece.len();
            Some(packet)
        })
    }

    /// IP packets from the peer that bring an established connection with these queues, and with
    /// our FIN sent if it was, to the present state.
    pub fn closing_packets(&self) -> Vec<Vec<u8>> {
        let (end, mut packets) = (Seq(self.unread_end()), Vec::new());
        if self.fin_received {
            packets.push(self.packet_from_peer(end, Flags::FIN | Flags::ACK));
        } else if self.fin == FinState::Acknowledged {
            packets.push(self.packet_from_peer(end, Flags::ACK));
        }
        if self.aborted {
            packets.push(self.packet_from_peer(end + usize::from(self.fin_received), Flags::RST));
        }
        packets
    }

    /// The IP packet from the peer that acknowledges all before `outgoing`, echoes that timestamp, and
    /// closes the window.
    pub fn acknowledging_packet(&self, echo: u32) -> Vec<u8> {
        let closed = Self {
            outgoing: Vec::new(),
            unread: Vec::new(),
            fin: FinState::Unwritten,
            send_window: 0,
            ..*self
        };
        closed.echoing_packet(Seq(self.unread_end()), Flags::ACK, echo)
    }

    /// The same with the window as it is, for a connection without timestamps.
    pub fn answering_packet(&self) -> Vec<u8> {
        self.packet_from_peer(Seq(self.unread_end()), Flags::ACK)
    }

    fn packet_from_peer(&self, seq: Seq, flags: Flags) -> Vec<u8> {
        self.echoing_packet(seq, flags, 0)
    }

    fn echoing_packet(&self, seq: Seq, flags: Flags, echo: u32) -> Vec<u8> {
        // Linux lets a new connection take over a closed one's ports only if that had timestamps.
        let stamps = self.timestamp.map(|_| {
            let value = self.peer_timestamp.to_be_bytes();
            [TIMESTAMPS_PREFIX, value, echo.to_be_bytes()].concat()
        });
        self.packet_with(seq, flags, &stamps.unwrap_or_default(), &[])
    }

    fn packet_with(&self, seq: Seq, flags: Flags, options: &[u8], data: &[u8]) -> Vec<u8> {
        let shift = self.window_scale.map_or(0, |(peer, _)| peer);
        let pointer = self
            .urgent
            .filter(|it| flags == Flags::ACK && Seq(it.mark) >= seq);
        let pointer = pointer.and_then(|it| u16::try_from(Seq(it.mark).since(seq) + 1).ok());
        let header = Header {
            seq,
            ack: Seq(self.outgoing_start) + usize::from(self.fin == FinState::Acknowledged),
            flags: pointer.map_or(flags, |_| flags | Flags::URG),
            window: (self.send_window >> shift).try_into().unwrap_or(u16::MAX),
            timestamps: None,
        };
        let route = Route {
            source: self.remote.ip(),
            destination: self.local.ip(),
            interface: None,
            tos: 0,
            ports: None,
            hint: 0,
        };
        let path = Path {
            mtu: ip::MAX_PACKET,
            checksum_offload: true,
        };
        let ip = ip::Header::new(&route, path, ip::TCP, u8::MAX);
        let mut packet = vec![0; ip.len() + HEADER + options.len()];
        packet.extend(data);
        ip.write(&mut packet);
        let ports = [self.remote.port(), self.local.port()];
        let segment = &mut packet[ip.len()..];
        header.write(ports, options, segment);
        segment[18..HEADER].copy_from_slice(&pointer.unwrap_or(0).to_be_bytes());
        ip::sealed(&packet).unwrap_or(packet)
    }
}
