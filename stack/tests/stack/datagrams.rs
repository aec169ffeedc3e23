//! UDP.

use sidewire_stack::{
    Datagram, DatagramHeader, DatagramId, DropReason, Event, Readiness, Route, SendError, Token,
};
use sidewire_stack_harness::script::{INTERFACE, Script};
use sidewire_stack_harness::{binding, packet};
use smoltcp::wire::UdpPacket;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;

const LOCAL: &str = "10.0.0.1:53";
const PEER: &str = "10.0.0.2:5000";

fn bound(address: &str) -> (Script, DatagramId) {
    let mut script = Script::new();
    let id = script.stack.bind_datagram(binding(address), Token(0));
    (script, id)
}

fn receive(
    script: &mut Script,
    id: DatagramId,
    room: usize,
    peek: bool,
) -> Option<(Datagram, Vec<u8>)> {
    let mut bytes = vec![0; room];
    let (first, second) = bytes.split_at_mut(room / 2);
    let buffers = &mut [IoSliceMut::new(first), IoSliceMut::new(second)];
    let datagram = script.stack.receive_datagram(id, buffers, peek)?;
    bytes.truncate(datagram.length);
    Some((datagram, bytes))
}

/// The tokens of the sockets that take a datagram.
pub(crate) fn takers(script: &mut Script, from: &str, to: &str) -> Vec<u64> {
    script.deliver(&packet::udp(from, to, b"x"));
    let token = |event| match event {
        Event::Ready {
            token,
            edges: Readiness::IN,
        } => token.0,
        other => panic!("{other:?}"),
    };
    std::iter::from_fn(|| script.stack.poll_event())
        .map(token)
        .collect()
}

#[test]
fn boundaries_survive_empty_datagrams_peeks_and_short_buffers() {
    let (mut script, id) = bound(LOCAL);
    for payload in [&b""[..], b"abcdef", b"gh"] {
        script.deliver(&packet::udp(PEER, LOCAL, payload));
    }
    assert_eq!(script.stack.next_datagram_length(id), Some(0));
    let mut next =
        |room, peek| receive(&mut script, id, room, peek).map(|(it, bytes)| (it.length, bytes));
    assert_eq!(next(9, false), Some((0, vec![])));
    assert_eq!(next(9, true), Some((6, b"abcdef".into())));
    assert_eq!(next(4, false), Some((6, b"abcd".into())));
    assert_eq!(next(9, false), Some((2, b"gh".into())));
    assert_eq!(next(9, false), None);
}

#[test]
fn a_dual_stack_socket_learns_where_each_datagram_came_from() {
    let (mut script, id) = bound("[::]:53");
    for (from, to) in [(PEER, LOCAL), ("[fe80::2%3]:9", "[fe80::1]:53")] {
        script.deliver(&packet::udp(from, to, b"x"));
        let expected = Datagram {
            length: 1,
            source: from.parse().unwrap(),
            destination: to.parse::<SocketAddr>().unwrap().ip(),
            interface: INTERFACE,
            ttl: 57,
            tos: 0,
            arrived: sidewire_stack::Stamp::default(),
            dropped: 0,
        };
        assert_eq!(receive(&mut script, id, 9, false).unwrap().0, expected);
    }
}

#[test]
fn a_full_buffer_drops_the_newest_and_says_so() {
    let (mut script, id) = bound(LOCAL);
    for index in 0..300_u16 {
        script.deliver(&packet::udp(PEER, LOCAL, &index.to_be_bytes().repeat(33)));
    }
    assert_eq!(script.dropped(DropReason::ReceiveBufferFull), 44);
    for index in 0..256_u16 {
        assert_eq!(
            receive(&mut script, id, 99, false).unwrap().1,
            index.to_be_bytes().repeat(33)
        );
    }
    script.stack.set_datagram_buffer(id, 2304);
    script.deliver(&packet::udp(PEER, LOCAL, &[1; 8000]));
    assert_eq!(receive(&mut script, id, 0, false).unwrap().0.dropped, 44);
}

#[test]
fn the_closest_socket_takes_a_datagram() {
    let (mut script, _) = bound("0.0.0.0:53");
    let connected = script.stack.bind_datagram(binding(LOCAL), Token(1));
    script
        .stack
        .rebind_datagram(connected, binding(LOCAL), Some(PEER.parse().unwrap()));
    let exact = script.stack.bind_datagram(binding(LOCAL), Token(2));
    script.stack.bind_datagram(binding("[::]:53"), Token(3));
    assert_eq!(takers(&mut script, PEER, LOCAL), [1]);
    assert_eq!(takers(&mut script, "10.0.0.2:5001", LOCAL), [2]);
    assert_eq!(takers(&mut script, PEER, "10.0.0.9:53"), [0]);
    assert_eq!(takers(&mut script, PEER, "255.255.255.255:53"), [0, 3]);
    script.stack.close_datagram(exact);
    assert_eq!(takers(&mut script, "10.0.0.2:5001", LOCAL), [0]);
    script
        .stack
        .rebind_datagram(connected, binding(LOCAL), None);
    assert_eq!(takers(&mut script, "10.0.0.2:5001", LOCAL), [1]);
    assert_eq!(takers(&mut script, PEER, "10.0.0.1:54"), []);
}

#[test]
fn the_newest_of_equal_sockets_takes_every_flow() {
    let (mut script, _) = bound(LOCAL);
    script.stack.bind_datagram(binding(LOCAL), Token(1));
    for port in 1..=100 {
        assert_eq!(takers(&mut script, &format!("10.0.0.2:{port}"), LOCAL), [1]);
    }
}

#[test]
fn only_ipv4_may_leave_the_checksum_out() {
    let (mut script, _) = bound("[::]:53");
    for (from, to, offset) in [(PEER, LOCAL, 26), ("[fd00::2]:9", "[fd00::1]:53", 46)] {
        let mut packet = packet::udp(from, to, b"x");
        packet[offset] ^= 1;
        script.deliver(&packet);
        packet[offset..offset + 2].fill(0);
        script.deliver(&packet);
    }
    assert_eq!(script.stack.counters().datagrams_received, 1);
    assert_eq!(script.dropped(DropReason::Checksum), 3);
}

#[test]
fn every_length_that_fits_is_sent_intact() {
    let header = DatagramHeader {
        source_port: 53,
        destination_port: 9,
        ttl: 7,
        dont_fragment: true,
    };
    let payload: Vec<u8> = (0..1500).map(sidewire_stack_harness::byte_at).collect();
    for (source, destination, most) in
        [("10.0.0.1", "10.0.0.2", 1472), ("fd00::1", "fd00::2", 1452)]
    {
        let [source, destination] = [source, destination].map(|it| it.parse().unwrap());
        let mut route = Route {
            source,
            destination,
            interface: None,
            tos: 0xb8,
            ports: None,
            hint: 0,
        };
        let mut script = Script::new();
        let mut send = |length: usize| {
            let data = [&payload[..length / 3], &payload[length / 3..length]].map(IoSlice::new);
            let outcome = script
                .stack
                .send_datagram(&mut route, header, &data, &mut script.wire);
            outcome.map(|()| script.wire.packets.pop().unwrap())
        };
        for length in 0..=most {
            let packet = send(length).unwrap();
            let datagram = UdpPacket::new_checked(packet::payload(&packet)).unwrap();
            assert_ne!(datagram.checksum(), 0);
            assert_eq!(
                (datagram.dst_port(), datagram.payload()),
                (9, &payload[..length])
            );
            assert_eq!((packet::ttl(&packet), packet::tos(&packet)), (7, 0xb8));
        }
        assert_eq!(send(most + 1), Err(SendError::TooLong));
    }
}
