//! Sockets that move whole between two stacks. The simulation also moves connections at random.

use crate::datagrams::takers;
use sidewire_stack::{
    Absent, Arrival, Channel, DropReason, Event, Overhearing, Sources, Stack, TcpError, TcpOptions,
    TcpState, Token,
};
use sidewire_stack_harness::script::{INTERFACE, OFFER, Script};
use sidewire_stack_harness::{binding, packet};
use std::io::IoSliceMut;

const LOCAL: &str = "10.0.0.1:53";
const PEER: &str = "10.0.0.2:5000";

/// Gives the script a new stack, and returns the old one.
fn replace_stack(script: &mut Script) -> Stack {
    let new = Stack::new(script.stack.config().clone(), script.now);
    std::mem::replace(&mut script.stack, new)
}

#[track_caller]
fn migrate(script: &mut Script) {
    let moved = script.stack.take_connection(script.id());
    let mut old = replace_stack(script);
    script.id = Some(script.stack.put_connection(script.now, moved));
    assert!(!old.has_connections() && !old.has_output() && !old.has_lingering_ports());
    assert_eq!((old.poll_event(), old.next_deadline()), (None, None));
}

fn absent(script: &Script) -> Absent {
    Absent::Connection(script.local.address, script.peer.address)
}

fn drops(script: &Script) -> u64 {
    DropReason::ALL.iter().map(|&it| script.dropped(it)).sum()
}

#[test]
fn a_handshake_keeps_its_deadline() {
    let mut script = Script::new().connecting(&TcpOptions::default());
    script.wait(400);
    migrate(&mut script);
    script.expect_after(600, &["S 0"]);
    assert_eq!(script.answered(OFFER).state(), TcpState::Established);
}

#[test]
fn a_move_changes_no_segment_and_no_event() {
    let run = |between: fn(&mut Script)| {
        let (mut script, mut seen) = (Script::established(), Vec::new());
        script.write(2500);
        let segments = [". 101:201 ack 1", ". 1:101 ack 1001", "F. 201 ack 1001"];
        for segment in segments {
            script.inject(segment);
            for _ in 0..20 {
                between(&mut script);
                seen.push((script.sent(), script.events(), script.info()));
                script.wait(17);
            }
        }
        assert_eq!(script.read(999), Ok(200));
        seen
    };
    assert_eq!(run(migrate), run(|_| {}));
}

#[test]
fn the_new_wire_does_not_see_the_old_one_s_hint() {
    let mut script = Script::new();
    script.wire.hint = 7;
    let mut script = script.connecting(&TcpOptions::default()).answered(OFFER);
    script.wire.hint = 0;
    migrate(&mut script);
    script.write(1);
    assert_eq!(script.wire.last_route.unwrap().hint, 0);
}

#[test]
fn an_accepted_connection_outlives_its_listener_s_stack() {
    let mut script = Script::new().listening(1, &TcpOptions::default());
    script.exchange("S 0", &["S. 0 ack 1"]);
    script.inject(". 1:11 ack 1");
    assert!(script.accept());
    script.events();
    migrate(&mut script);
    assert_eq!(script.read(99), Ok(10));
}

#[test]
fn a_connection_that_was_reset_keeps_its_error_and_holds_no_flow() {
    let mut script = Script::established();
    script.inject("R 1");
    migrate(&mut script);
    assert_eq!(script.events(), ["all"]);
    assert_eq!(script.error(), Some(TcpError::Reset));
    script.exchange(". 1 ack 1", &["R 1"]);
    script.close();
    assert_eq!(script.events(), ["finished"]);
}

#[test]
fn time_wait_moves_with_its_connection_and_ends_on_time() {
    let mut script = Script::established().fin_wait_2();
    script.inject("F. 1 ack 2");
    migrate(&mut script);
    script.expect(&[". 2 ack 2"]);
    script.wait(59_000);
    migrate(&mut script);
    script.exchange(". 0:1 ack 2", &[". 2 ack 2"]);
    script.wait(1_000);
    script.exchange(". 0:1 ack 2", &["R 2"]);
}

#[test]
fn a_connection_displaces_an_orphan_on_its_flow() {
    let (mut script, mut other) = (Script::established(), Script::established());
    other.close();
    let moved = script.stack.take_connection(script.id());
    script.stack = other.stack;
    script.id = Some(script.stack.put_connection(script.now, moved));
    assert_eq!(script.events(), ["finished"]);
    assert!(!script.stack.has_lingering_ports());
    script.exchange("F. 1 ack 1", &[". 1 ack 2"]);
}

#[test]
fn a_closed_connection_stays_where_it_is() {
    let mut script = Script::established();
    script.close();
    let moved = script.stack.take_connection(script.id());
    script.id = Some(script.stack.put_connection(script.now, moved));
    assert_eq!(script.state(), TcpState::Closed);
    script.expect(&["F. 1 ack 1"]);
}

#[test]
fn an_ignored_connection_is_in_use_and_gets_no_answer_until_it_is_heeded_as_often() {
    let mut script = Script::new().listening(1, &TcpOptions::default());
    let absent = absent(&script);
    script.stack.heed(absent);
    script.stack.divert_strays(true);
    (0..2).for_each(|_| script.stack.ignore(absent));
    for _ in 0..2 {
        script.exchange("S 0", &[]);
        script.exchange(". 1:11 ack 1", &[]);
        let outcome = script.connect(&TcpOptions::default());
        assert_eq!(outcome, Err(TcpError::AddressInUse));
        assert!(script.stack.lingers_on(80) && !script.stack.has_strays());
        script.stack.heed(absent);
    }
    assert!(drops(&script) == 0 && !script.stack.has_lingering_ports());
    script.exchange("S 0", &["S. 0 ack 1"]);
}

#[test]
fn a_socket_that_is_here_is_not_ignored() {
    let mut script = Script::established();
    script.stack.ignore(absent(&script));
    script.exchange("F. 1 ack 1", &[". 1 ack 2"]);
    script.events();
    script.stack.ignore(Absent::DatagramPort(53));
    script.stack.divert_strays(true);
    script.stack.bind_datagram(binding(LOCAL), Token(0));
    assert_eq!(takers(&mut script, PEER, LOCAL), [0]);
    assert_eq!(takers(&mut script, PEER, "10.0.0.9:53"), []);
    assert!(drops(&script) == 0 && !script.stack.has_strays());
    script.stack.heed(Absent::DatagramPort(53));
    script.deliver(&packet::udp(PEER, "10.0.0.9:53", b""));
    assert!(script.stack.has_strays());
}

#[test]
fn a_stack_that_diverts_answers_nothing_even_once_its_queue_is_full() {
    let mut script = Script::new();
    script.stack.divert_strays(true);
    let segments = ["S 0", "S. 0 ack 1", ". 1:9 ack 1", "F. 1 ack 1", "R 1"];
    for segment in segments.iter().cycle().take(4095) {
        script.exchange(segment, &[]);
    }
    script.deliver(&packet::udp(PEER, LOCAL, b"last"));
    script.exchange("S 0", &[]);
    assert_eq!(script.dropped(DropReason::NoSocket), 1);
    let strays = std::iter::from_fn(|| script.stack.poll_stray());
    assert_eq!(strays.count(), 4096);
}

#[test]
fn a_datagram_socket_keeps_its_queue_and_its_drops_but_expects_nothing() {
    let (mut script, token) = (Script::new(), Token(u64::MAX));
    let id = script.stack.bind_datagram(binding(LOCAL), token);
    script.stack.set_datagram_buffer(id, 1);
    let packet = packet::udp(PEER, LOCAL, b"price");
    let arrival = Arrival {
        interface: INTERFACE,
        checksums_verified: false,
    };
    (0..2).for_each(|_| script.deliver(&packet));
    let queue = script.stack.datagram_queue(id);
    let moved = script.stack.take_datagram_socket(id);
    assert_eq!(takers(&mut script, PEER, LOCAL), []);
    replace_stack(&mut script);

    let stack = &mut script.stack;
    let id = stack.put_datagram_socket(moved);
    assert_eq!((stack.datagram_queue(id), queue.dropped), (queue, 1));
    assert!(matches!(stack.poll_event(), Some(Event::Ready { token: it, .. }) if it == token));
    let mut room = [0; 5];
    stack.receive_datagram(id, &mut [IoSliceMut::new(&mut room)], false);
    assert_eq!(&room, b"price");
    assert_eq!(stack.catch_datagram(id, &packet, arrival, 64), None);
    (0..2).for_each(|_| script.deliver(&packet));
    assert_eq!(script.stack.datagram_queue(id).dropped, 2);
}

#[test]
fn memberships_and_overhearing_move_with_their_sockets() {
    let (mut script, feed) = (Script::new(), "239.1.1.1:53");
    let stack = &mut script.stack;
    let ids = [0, 1].map(|token| stack.bind_datagram(binding("0.0.0.0:53"), Token(token)));
    let channel = Channel {
        interface: INTERFACE,
        group: [239, 1, 1, 1].into(),
    };
    stack.subscribe(ids[0], channel, Sources::Only(vec![[10, 0, 0, 2].into()]));
    let (ipv4, ipv6) = (true, false);
    stack.overhear(ids[1], Overhearing { ipv4, ipv6 });
    let moved = ids.map(|id| stack.take_datagram_socket(id));
    assert_eq!(takers(&mut script, PEER, feed), []);
    replace_stack(&mut script);
    for moved in moved.into_iter().rev() {
        script.stack.put_datagram_socket(moved);
    }
    assert_eq!(takers(&mut script, PEER, feed), [0, 1]);
    assert_eq!(takers(&mut script, "10.0.0.3:1", feed), []);
}
