//! A kernel's TCP stream, which a veth delivers in long unfinished packets.

use std::io::Write;
use std::net::{IpAddr, SocketAddr, TcpStream};
use std::time::Instant;

use etherparse::{
    IpHeaders, NetSlice, PacketBuilder, PacketBuilderStep, SlicedPacket, TcpHeader,
    TcpOptionElement, TransportSlice,
};
use sidewire_drivers::{Checksums, Flow, Opened, Protocol, QueueId};
use sidewire_lab::Lab;

use crate::bench::{PORT, TIMEOUT};
use crate::guest::open;

const SEGMENT: u16 = 1400;
const LENGTH: usize = 1 << 20;

#[test]
fn a_long_tcp_packet_arrives_as_the_frames_that_a_nic_would_have_sent() {
    for ipv6 in [false, true] {
        let lab = Lab::new().unwrap();
        lab.near.enter().unwrap();
        let near: IpAddr = if ipv6 {
            lab.near.ipv6().into()
        } else {
            lab.near.ipv4().into()
        };
        let mut driver = open();
        driver
            .device
            .steer(
                &Flow {
                    protocol: Protocol::Tcp,
                    local_address: near,
                    local_port: PORT,
                    remote: None,
                },
                QueueId::FIRST,
            )
            .unwrap();
        let data: Vec<u8> = (0..LENGTH).map(|index| (index % 251) as u8).collect();
        std::thread::scope(|scope| {
            scope.spawn(|| {
                let stream = lab
                    .far
                    .run(|| TcpStream::connect_timeout(&SocketAddr::new(near, PORT), TIMEOUT));
                stream.unwrap().write_all(&data).unwrap();
            });
            assert!(read_to_fin(&lab, &mut driver, ipv6) == data);
        });
        let counters = lab.near.counters().unwrap();
        assert_eq!(counters.tcp_in, 0);
        assert!(
            counters.frames_in < driver.queue.counters().received,
            "no packet was cut"
        );
    }
}

/// The least of a TCP receiver: it takes what comes in order, and acknowledges each segment.
fn read_to_fin(lab: &Lab, driver: &mut Opened, ipv6: bool) -> Vec<u8> {
    let (syn, _) = next_segment(driver);
    let first = syn.sequence_number.wrapping_add(1);
    let answer = |sequence, taken: usize| {
        to_far(lab, ipv6)
            .tcp(PORT, syn.source_port, sequence, u16::MAX)
            .ack(first.wrapping_add(taken as u32))
    };
    let size = [TcpOptionElement::MaximumSegmentSize(SEGMENT)];
    send(driver, answer(0, 0).syn().options(&size).unwrap());
    let mut stream = Vec::new();
    loop {
        let (header, payload) = next_segment(driver);
        assert!(payload.len() <= SEGMENT.into());
        if header.sequence_number == first.wrapping_add(stream.len() as u32) {
            stream.extend(payload);
            if header.fin {
                return stream;
            }
        }
        send(driver, answer(1, stream.len()));
    }
}

fn to_far(lab: &Lab, ipv6: bool) -> PacketBuilderStep<IpHeaders> {
    let (near, far) = (lab.near.interface(), lab.far.interface());
    let ethernet = PacketBuilder::ethernet2(near.mac, far.mac);
    match ipv6 {
        true => ethernet.ipv6(near.ipv6.octets(), far.ipv6.octets(), 64),
        false => ethernet.ipv4(near.ipv4.octets(), far.ipv4.octets(), 64),
    }
}

fn send(driver: &mut Opened, segment: PacketBuilderStep<TcpHeader>) {
    let mut room = driver.queue.reserve(segment.size(0)).unwrap();
    segment.write(&mut room, &[]).unwrap();
    driver.queue.commit(Checksums::Filled);
    driver.queue.flush().unwrap();
}

/// Checks the checksums itself, whatever softnic says of them.
fn next_segment(driver: &mut Opened) -> (TcpHeader, Vec<u8>) {
    let (mut frame, start) = (Vec::new(), Instant::now());
    while driver
        .queue
        .receive(1, &mut |received| frame = received.bytes.to_vec())
        == Ok(0)
    {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::yield_now();
    }
    let packet = SlicedPacket::from_ethernet(&frame).unwrap();
    let Some(TransportSlice::Tcp(tcp)) = packet.transport else {
        panic!("{packet:?}")
    };
    let sum = match packet.net.unwrap() {
        NetSlice::Ipv4(ip) => {
            assert_eq!(
                ip.header().to_header().calc_header_checksum(),
                ip.header().header_checksum()
            );
            tcp.calc_checksum_ipv4(ip.header().source(), ip.header().destination())
        }
        NetSlice::Ipv6(ip) => {
            tcp.calc_checksum_ipv6(ip.header().source(), ip.header().destination())
        }
        other => panic!("{other:?}"),
    };
    assert_eq!(sum, Ok(tcp.checksum()));
    (tcp.to_header(), tcp.payload().to_vec())
}
