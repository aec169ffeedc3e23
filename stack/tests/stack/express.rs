//! A short way must give what the general way gives, or decline.

use sidewire_stack::{
    Arrival, Channel, DatagramHeader, DatagramId, DatagramTemplate, Prediction, ReceiveMode, Route,
    Sources, Stack, TcpOptions, Token,
};
use sidewire_stack_harness::script::{INTERFACE, Script};
use sidewire_stack_harness::{binding, byte_at, packet};
use std::io::{IoSlice, IoSliceMut};

const LOCAL: &str = "10.0.0.1:53";
const PEER: &str = "10.0.0.2:5000";
const FEED: &str = "239.1.1.1:53";
const ARRIVAL: Arrival = Arrival {
    interface: INTERFACE,
    checksums_verified: false,
};

/// The source and the payload.
type Taken = Option<(String, Vec<u8>)>;

fn catch(stack: &mut Stack, id: DatagramId, packet: &[u8], arrival: Arrival) -> Taken {
    let (source, payload) = stack.catch_datagram(id, packet, arrival, 64)?;
    Some((source.to_string(), payload.into()))
}

fn take(stack: &mut Stack, id: DatagramId) -> Taken {
    let mut room = [0; 99];
    let datagram = stack.receive_datagram(id, &mut [IoSliceMut::new(&mut room)], false)?;
    Some((datagram.source.to_string(), room[..datagram.length].into()))
}

/// Sends the packet the general way, and says whether a second would be caught.
fn is_learned(script: &mut Script, id: DatagramId, packet: &[u8]) -> bool {
    script.deliver(packet);
    assert_eq!(
        catch(&mut script.stack, id, packet, ARRIVAL),
        None,
        "it overtook"
    );
    take(&mut script.stack, id);
    catch(&mut script.stack, id, packet, ARRIVAL).is_some()
}

#[test]
fn whatever_is_caught_is_what_the_general_way_delivers() {
    let mut script = Script::new();
    let id = script.stack.bind_datagram(binding("0.0.0.0:53"), Token(0));
    let mut model = packet::udp(PEER, LOCAL, b"price");
    model.extend([0; 13]);
    assert!(is_learned(&mut script, id, &model));
    let mut caught = 0;
    for checksums_verified in [false, true] {
        let arrival = Arrival {
            checksums_verified,
            ..ARRIVAL
        };
        let flipped = (0..8 * model.len()).map(|bit| {
            let mut packet = model.clone();
            packet[bit / 8] ^= 1 << (bit % 8);
            packet
        });
        for packet in flipped.chain((0..model.len()).map(|length| model[..length].into())) {
            let stack = &mut script.stack;
            if let found @ Some(_) = catch(stack, id, &packet, arrival) {
                stack.handle_unpredicted(Default::default(), &packet, arrival);
                assert_eq!(found, take(stack, id), "{packet:x?}");
                caught += 1;
            }
        }
    }
    assert!(caught > 200, "{caught}");
    let too_long = packet::udp(PEER, LOCAL, &[1; 65]);
    assert_eq!(catch(&mut script.stack, id, &too_long, ARRIVAL), None);
    let elsewhere = Arrival {
        interface: INTERFACE + 1,
        ..ARRIVAL
    };
    assert_eq!(catch(&mut script.stack, id, &model, elsewhere), None);
}

#[test]
fn a_better_binding_ends_the_catching() {
    let (mut script, packet) = (Script::new(), packet::udp(PEER, LOCAL, b"x"));
    let id = script.stack.bind_datagram(binding("0.0.0.0:53"), Token(0));
    assert!(is_learned(&mut script, id, &packet));
    script.stack.bind_datagram(binding(LOCAL), Token(1));
    assert!(!is_learned(&mut script, id, &packet));
}

#[test]
fn only_the_one_member_of_a_group_catches() {
    let (mut script, packet) = (Script::new(), packet::udp(PEER, FEED, b"x"));
    let ids = [0, 1].map(|token| script.stack.bind_datagram(binding(FEED), Token(token)));
    let channel = Channel {
        interface: INTERFACE,
        group: [239, 1, 1, 1].into(),
    };
    for (id, is_alone) in ids.into_iter().zip([true, false]) {
        script
            .stack
            .subscribe(id, channel, Sources::Except(Vec::new()));
        assert_eq!(is_learned(&mut script, ids[0], &packet), is_alone);
    }
    script.stack.unsubscribe(ids[1], channel);
    assert!(is_learned(&mut script, ids[0], &packet));
    script.stack.unsubscribe(ids[0], channel);
    assert_eq!(catch(&mut script.stack, ids[0], &packet, ARRIVAL), None);
}

#[test]
fn a_template_writes_the_same_packets() {
    let payload: Vec<u8> = (0..1473).map(byte_at).collect();
    let mut route = Route {
        source: [10, 0, 0, 1].into(),
        destination: [10, 0, 0, 2].into(),
        interface: None,
        tos: 0xb8,
        ports: None,
        hint: 0,
    };
    for variant in 0..4 {
        let header = DatagramHeader {
            source_port: 53,
            destination_port: 9,
            ttl: 7,
            dont_fragment: variant & 1 != 0,
        };
        let [mut general, mut short] = [Script::new(), Script::new()];
        general.wire.path.checksum_offload = variant & 2 != 0;
        short.wire.path = general.wire.path;
        let template = DatagramTemplate::new(route, header, &mut short.wire).unwrap();
        for data in (0..=payload.len()).map(|length| &payload[..length]) {
            let slices = [IoSlice::new(data)];
            let outcome =
                (general.stack).send_datagram(&mut route, header, &slices, &mut general.wire);
            let is_sent = (short.stack).send_by_template(&template, data, &mut short.wire);
            assert_eq!(
                (is_sent, short.wire.packets.pop()),
                (outcome.is_ok(), general.wire.packets.pop())
            );
        }
    }
}

#[test]
fn a_predicted_segment_does_what_it_would_do_the_general_way() {
    let start = || {
        let offer = "mss 1000 sackok shift 7 ts 1:0";
        let mut script = Script::new()
            .connecting(&TcpOptions::default())
            .answered(offer);
        script.deliver(&script.packet("P. 1:4 ack 1 ts 2:0"));
        script
    };
    let mut model = start().packet("P. 4:9 ack 1 ts 3:0");
    model.extend([0; 3]);
    let flipped = (0..8 * model.len()).map(|bit| {
        let mut packet = model.clone();
        packet[bit / 8] ^= 1 << (bit % 8);
        packet
    });
    let packets: Vec<_> = flipped
        .chain((0..=model.len()).map(|length| model[..length].into()))
        .collect();
    let mut predicted = 0;
    for (packet, checksums_verified) in packets.iter().flat_map(|it| [(it, false), (it, true)]) {
        let arrival = Arrival {
            checksums_verified,
            ..ARRIVAL
        };
        let (mut short, mut general) = (start(), start());
        if short.stack.handle_predicted(short.now, packet, arrival) == Prediction::Missed {
            continue;
        }
        predicted += 1;
        general
            .stack
            .handle_unpredicted(general.now, packet, arrival);
        let [short, general] = [short, general].map(
            |Script {
                 mut stack,
                 mut wire,
                 now,
                 id,
                 ..
             }| {
                let (id, mut room) = (id.unwrap(), [0; 99]);
                let info = format!("{:?} {:?}", stack.info(now, id), stack.counters());
                let read = stack.receive(
                    now,
                    id,
                    &mut [IoSliceMut::new(&mut room)],
                    0,
                    ReceiveMode::Consume,
                );
                stack
                    .send(now, id, &[IoSlice::new(b"answer")], 0, false, &mut wire)
                    .unwrap();
                stack.transmit(now, &mut wire);
                (info, read, room, wire.packets)
            },
        );
        assert_eq!(short, general, "{packet:x?}");
    }
    assert!(predicted > 200, "{predicted}");
}

#[test]
fn a_flow_that_changes_hands_is_predicted_again() {
    let mut script = Script::new()
        .connecting(&TcpOptions::default())
        .answered("mss 1000 sackok shift 7 ts 1:0");
    let is_predicted = |script: &mut Script, segment| {
        let packet = script.packet(segment);
        script.stack.handle_predicted(script.now, &packet, ARRIVAL) != Prediction::Missed
    };
    script.deliver(&script.packet("P. 1:4 ack 1 ts 2:0"));
    assert!(is_predicted(&mut script, "P. 4:9 ack 1 ts 3:0"));
    let moved = script.stack.take_connection(script.id());
    script.id = Some(script.stack.put_connection(script.now, moved));
    assert!((0..2).any(|_| is_predicted(&mut script, "P. 9:12 ack 1 ts 4:0")));
}

#[test]
fn a_datagram_is_taken_whole_or_not_at_all() {
    let mut script = Script::new();
    let id = script.stack.bind_datagram(binding(LOCAL), Token(0));
    let payload = |number: usize| Vec::from_iter((number..number + 300).map(byte_at));
    let (mut room, mut declined) = ([0; 300], 0);
    script.deliver(&packet::udp(PEER, LOCAL, &payload(0)));
    // With one always waiting, the payloads go round the end of their storage.
    for number in 0..100 {
        script.deliver(&packet::udp(PEER, LOCAL, &payload(number + 1)));
        let stack = &mut script.stack;
        assert_eq!(stack.take_datagram(id, &mut room[1..], |_| ()), None);
        if stack.take_datagram(id, &mut room, |it| it.length) != Some(300) {
            declined += 1;
            stack.receive_datagram(id, &mut [IoSliceMut::new(&mut room)], false);
        }
        assert_eq!(room[..], payload(number));
    }
    assert!((1..20).contains(&declined), "{declined}");
}
