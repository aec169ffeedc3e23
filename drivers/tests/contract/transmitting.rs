//! Frames on their way out.

use std::io::Read;
use std::net::TcpListener;

use etherparse::{SlicedPacket, TransportSlice};
use sidewire_drivers::{Checksums, Cut, DriverKind, Protocol, QueueId, TransmitError};

use crate::rig::{Addresses, PORT, Rig, TIMEOUT, bind, eventually, pattern, read};

pub(crate) fn frames_of_every_size_arrive_intact(mut rig: Rig) {
    let before = rig.lab.near.counters().unwrap();
    for addresses in rig.families() {
        let socket = bind(&rig.lab.far, addresses.far, 0);
        let longest =
            rig.driver.queue.offloads().max_frame - rig.datagram(addresses, &socket, &[]).len();
        for length in (0..260).chain([longest - 1, longest]) {
            let payload = pattern(length, length);
            rig.send(
                &rig.datagram(addresses, &socket, &payload),
                Checksums::Filled,
            );
            assert_eq!(read(&socket), payload);
        }
    }
    assert_eq!(
        (rig.lab.near.counters().unwrap() - before).kernel_packets(),
        0
    );
}

/// With offloads off, the far host checks what it gets.
pub(crate) fn the_device_fills_in_checksums_if_it_offers_to(mut rig: Rig) {
    let offered = rig.driver.queue.offloads().transmit_checksums;
    let send = |rig: &mut Rig, mut frame: Vec<u8>| match offered {
        true => rig.send(spoil_checksums(&mut frame), Checksums::Device),
        false => rig.send(&frame, Checksums::Filled),
    };
    for (offloads, port) in [(true, PORT), (false, PORT + 1)] {
        if !offloads {
            rig = rig.without_offloads();
        }
        for addresses in rig.families() {
            let socket = bind(&rig.lab.far, addresses.far, 0);
            for length in [0, 3, 900] {
                let datagram = rig.datagram(addresses, &socket, &pattern(1, length));
                send(&mut rig, datagram);
                assert_eq!(read(&socket), pattern(1, length));
            }
            let listener = rig
                .lab
                .far
                .run(|| TcpListener::bind((addresses.far, 0)))
                .unwrap();
            let target = listener.local_addr().unwrap().port();
            let flow = rig
                .driver
                .device
                .steer(&addresses.flow(Protocol::Tcp, port), QueueId::FIRST)
                .unwrap();
            let mut syn = Vec::new();
            rig.outgoing(addresses)
                .tcp(port, target, 41, 1000)
                .syn()
                .write(&mut syn, &[])
                .unwrap();
            send(&mut rig, syn);
            let mut answers = std::iter::repeat_with(|| rig.next_frame().tcp());
            assert_eq!(
                answers
                    .find(|tcp| tcp.source_port == target)
                    .unwrap()
                    .acknowledgment_number,
                42
            );
            rig.driver.device.release(flow);
        }
    }
}

fn spoil_checksums(frame: &mut [u8]) -> &[u8] {
    let ipv4 = frame[12..14] == [8, 0];
    let field = match SlicedPacket::from_ethernet(frame).unwrap().transport {
        Some(TransportSlice::Udp(_)) => 6,
        _ => 16,
    };
    frame[if ipv4 { 34 } else { 54 } + field] ^= 0x5a;
    if ipv4 {
        frame[24] ^= 0x5a;
    }
    frame
}

/// Nothing calls `receive`, so sending must free its own slots.
pub(crate) fn frames_leave_in_order_for_many_laps(mut rig: Rig) {
    const BURST: usize = 50;
    let addresses = rig.ipv4();
    let socket = bind(&rig.lab.far, addresses.far, 0);
    let message = |number| pattern(number, number * 13 % 700);
    for first in (0..2500).step_by(BURST) {
        for number in first..first + BURST {
            rig.queue(
                &rig.datagram(addresses, &socket, &message(number)),
                Checksums::Filled,
            );
        }
        rig.driver.queue.flush().unwrap();
        (first..first + BURST).for_each(|number| assert_eq!(read(&socket), message(number)));
    }
    eventually("the count", || {
        rig.driver.queue.counters().transmitted == 2500
    });
    assert_eq!(rig.driver.queue.counters().transmit_errors, 0);
}

/// With offloads off, the far host gets frames, and checks them.
pub(crate) fn bursts_arrive_in_order_if_the_device_offers_to_cut_them(mut rig: Rig) {
    if matches!(rig.kind, DriverKind::Xdp | DriverKind::Ud) {
        let cut = Cut {
            headers: 54,
            segment: 1000,
        };
        assert_eq!(rig.driver.queue.longest_burst(), 0);
        let refusal = rig.driver.queue.reserve_burst(3054, cut).unwrap_err();
        return assert_eq!(refusal, TransmitError::TooLong);
    }
    send_bursts(&mut rig);
    let mut rig = rig.without_offloads();
    let before = rig.lab.far.counters().unwrap();
    let frames = send_bursts(&mut rig);
    assert!((rig.lab.far.counters().unwrap() - before).frames_in >= frames);
}

/// Each burst follows a frame that has only been queued. Returns how many frames all that makes.
fn send_bursts(rig: &mut Rig) -> u64 {
    const SEGMENT: usize = 1000;
    let mut frames = 0;
    for addresses in rig.families() {
        let flow = rig
            .driver
            .device
            .steer(&addresses.flow(Protocol::Tcp, PORT), QueueId::FIRST);
        let listener = rig.lab.far.run(|| TcpListener::bind((addresses.far, 0)));
        let listener = listener.unwrap();
        let mut client = Client::connect(rig, addresses, listener.local_addr().unwrap().port());
        let (mut stream, _) = listener.accept().unwrap();
        stream.set_read_timeout(Some(TIMEOUT)).unwrap();
        for length in (2 * SEGMENT..30 * SEGMENT).step_by(1750) {
            let sent = pattern(length, length);
            rig.queue(&client.segment(rig, &sent[..10]), Checksums::Device);
            let burst = client.segment(rig, &sent[10..]);
            let cut = Cut {
                headers: (burst.len() - sent[10..].len()) as u16,
                segment: SEGMENT as u16,
            };
            let room = rig.driver.queue.reserve_burst(burst.len(), cut).unwrap();
            room.copy_from_slice(&burst);
            rig.driver.queue.commit_burst().unwrap();
            let mut received = vec![0; length];
            stream.read_exact(&mut received).unwrap();
            assert!(received == sent);
            frames += 1 + (length - 10).div_ceil(SEGMENT) as u64;
        }
        rig.driver.device.release(flow.unwrap());
    }
    assert_eq!(rig.driver.queue.counters().transmit_errors, 0);
    frames
}

/// The sending half of a connection to the far host, on a link that loses nothing.
struct Client {
    addresses: Addresses,
    port: u16,
    seq: u32,
    ack: u32,
}

impl Client {
    fn connect(rig: &mut Rig, addresses: Addresses, port: u16) -> Self {
        let mut syn = Vec::new();
        let builder = rig.outgoing(addresses).tcp(PORT, port, 0, 1000).syn();
        builder.write(&mut syn, &[]).unwrap();
        rig.send(&syn, Checksums::Filled);
        let mut answers = std::iter::repeat_with(|| rig.next_frame().tcp());
        let answer = answers.find(|tcp| tcp.syn && tcp.source_port == port);
        let mut client = Self {
            addresses,
            port,
            seq: 1,
            ack: answer.unwrap().sequence_number.wrapping_add(1),
        };
        rig.send(&client.segment(rig, &[]), Checksums::Filled);
        client
    }

    fn segment(&mut self, rig: &Rig, payload: &[u8]) -> Vec<u8> {
        let mut frame = Vec::new();
        let builder = rig.outgoing(self.addresses);
        let builder = builder.tcp(PORT, self.port, self.seq, 1000).ack(self.ack);
        builder.write(&mut frame, payload).unwrap();
        self.seq += payload.len() as u32;
        frame
    }
}

pub(crate) fn an_oversized_frame_is_refused_and_counted(mut rig: Rig) {
    for length in [rig.driver.queue.offloads().max_frame + 1, usize::MAX] {
        assert_eq!(
            rig.driver.queue.reserve(length).unwrap_err(),
            TransmitError::TooLong
        );
    }
    assert_eq!(rig.driver.queue.counters().transmit_errors, 2);
}

pub(crate) fn an_abandoned_reservation_sends_nothing(mut rig: Rig) {
    let addresses = rig.ipv4();
    let socket = bind(&rig.lab.far, addresses.far, 0);
    let abandoned = rig.datagram(addresses, &socket, b"never committed");
    rig.driver
        .queue
        .reserve(abandoned.len())
        .unwrap()
        .copy_from_slice(&abandoned);
    rig.driver.queue.flush().unwrap();
    rig.send(
        &rig.datagram(addresses, &socket, b"sent"),
        Checksums::Filled,
    );
    assert_eq!(read(&socket), b"sent");
}
