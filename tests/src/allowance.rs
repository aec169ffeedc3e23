//! What the kernel rightly carries behind a firewall: the start of each flow, which it must judge.

use sidewire_lab::Counters;

/// What a peer can send before the program takes the connection: one receive buffer, in the
/// batches in which a veth delivers it.
const EARLY_SEGMENTS: u64 = 32;

/// Packets that the kernel may still carry. A flow's start can span two readings of the counters,
/// so what is not spent in one interval is kept for the next.
#[derive(Debug, Default)]
pub struct Allowance(Counters);

impl Allowance {
    /// Each handshake that the kernel counted in `seen`, and a datagram each way for each UDP flow.
    pub fn add_starts(&mut self, seen: &Counters, udp_flows: u64) {
        let (active, passive) = (seen.tcp_active_opens, seen.tcp_passive_opens);
        self.0.tcp_in += active + 2 * passive + seen.tcp_listen_drops;
        self.0.tcp_out += 2 * active + passive;
        self.0.tcp_retransmitted += seen.tcp_syns_retransmitted;
        self.0.udp_in += udp_flows;
        self.0.udp_out += udp_flows;
    }

    /// For peers that do not wait for the program: what each sends first, the kernel's ACKs, and a
    /// FIN for a connection that is closed unused. A reply and its FIN are still too much.
    pub fn add_early_segments(&mut self, seen: &Counters) {
        let connections = seen.tcp_active_opens + seen.tcp_passive_opens;
        self.0.tcp_in += EARLY_SEGMENTS * connections;
        self.0.tcp_out += EARLY_SEGMENTS * connections;
        self.0.tcp_data_out += connections;
    }

    /// For senders that do not wait until the program has read their first datagram.
    pub fn add_early_datagrams(&mut self, udp_flows: u64) {
        self.0.udp_in += EARLY_SEGMENTS * udp_flows;
    }

    /// For a program that reads late: all that arrived, and the ACKs. Nothing that it sent itself.
    pub fn add_all_arrivals(&mut self, seen: &Counters) {
        self.0.tcp_in += seen.tcp_in;
        self.0.tcp_out += seen.tcp_out.saturating_sub(seen.tcp_data_out);
        self.0.udp_in += seen.udp_in - seen.udp_discarded;
    }

    /// Gives `seen` without the packets that are allowed.
    pub fn spend(&mut self, seen: Counters) -> Counters {
        let excess = |allowed: &mut u64, counted: u64| {
            let spent = counted.min(*allowed);
            *allowed -= spent;
            counted - spent
        };
        let left = &mut self.0;
        let tcp_data_out = excess(&mut left.tcp_data_out, seen.tcp_data_out);
        let delivered = seen.udp_in - seen.udp_discarded;
        Counters {
            tcp_in: excess(&mut left.tcp_in, seen.tcp_in),
            // Data cannot pass as a handshake's unspent segments.
            tcp_out: excess(&mut left.tcp_out, seen.tcp_out).max(tcp_data_out),
            tcp_data_out,
            tcp_retransmitted: excess(&mut left.tcp_retransmitted, seen.tcp_retransmitted),
            udp_in: excess(&mut left.udp_in, delivered) + seen.udp_discarded,
            udp_out: excess(&mut left.udp_out, seen.udp_out),
            ..seen
        }
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::{TcpListener, TcpStream, UdpSocket};

    use sidewire_lab::Lab;

    use super::*;
    use crate::{Firewall, counters};

    #[test]
    fn it_covers_the_start_of_each_flow_and_not_one_packet_more() {
        let lab = Lab::new().unwrap();
        let (near, far) = (&lab.near, &lab.far);
        let firewall = Firewall::load(near);
        let excess = || {
            let (mut allowance, seen) = (Allowance::default(), counters(near));
            allowance.add_starts(&seen, firewall.udp_flows());
            allowance.spend(seen)
        };
        let mut connections = [(near, far), (far, near)].map(|(client, server)| {
            let listener = server.run(|| TcpListener::bind((server.ipv4(), 0)));
            let listener = listener.unwrap();
            let stream = client.run(|| TcpStream::connect(listener.local_addr()?));
            (stream.unwrap(), listener.accept().unwrap().0)
        });
        let [ours, theirs] = [near, far].map(|it| it.run(|| UdpSocket::bind((it.ipv4(), 0))));
        let (ours, theirs) = (ours.unwrap(), theirs.unwrap());
        let send = |from: &UdpSocket, to: &UdpSocket| {
            from.send_to(b"x", to.local_addr().unwrap()).unwrap();
            to.recv(&mut [0]).unwrap();
        };
        send(&ours, &theirs);
        send(&theirs, &ours);
        assert_eq!(excess().kernel_packets(), 0);

        send(&ours, &theirs);
        assert_eq!(excess().kernel_packets(), 1);
        let (client, server) = &mut connections[0];
        client.write_all(b"x").unwrap();
        server.read_exact(&mut [0]).unwrap();
        assert_eq!((excess().tcp_out, excess().tcp_data_out), (1, 1));
    }
}
