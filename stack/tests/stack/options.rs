//! Socket options take effect.

use sidewire_stack::{Arrival, TcpError};
use sidewire_stack_harness::packet;
use sidewire_stack_harness::script::{OFFER, Script, options};
use std::time::Duration;

#[test]
fn no_delay_sends_what_nagle_held() {
    let mut script = Script::established();
    script.write(10);
    script.write(10);
    script.set(|it| it.no_delay = true);
    script.expect(&["P. 1:11 ack 1", "P. 11:21 ack 1"]);
    script.write(10);
    script.expect(&["P. 21:31 ack 1"]);
}

#[test]
fn a_cork_holds_a_short_segment_until_it_is_pulled_or_times_out() {
    let mut script = Script::established_with(|it| it.cork = true);
    script.write(10);
    script.expect_after(210, &["P. 1:11 ack 1"]);
    script.inject(". 1 ack 11");
    script.write(1010);
    script.expect(&[". 11:1011 ack 1"]);
    script.set(|it| it.cork = false);
    script.expect(&["P. 1011:1021 ack 1"]);
}

#[test]
fn more_joins_one_write_to_the_next() {
    let mut script = Script::established_with(|it| it.no_delay = true);
    assert_eq!(script.try_write(10, true), Ok(10));
    script.expect(&[]);
    script.write(10);
    script.expect(&["P. 1:21 ack 1"]);
}

#[test]
fn a_push_sends_what_more_or_a_cork_held() {
    let mut script = Script::established_with(|it| it.no_delay = true);
    assert_eq!(script.try_write(10, true), Ok(10));
    script.stack.push(script.now, script.id());
    script.expect(&["P. 1:11 ack 1"]);
    script.set(|it| it.cork = true);
    script.write(10);
    script.expect(&[]);
    script.stack.push(script.now, script.id());
    script.expect(&["P. 11:21 ack 1"]);
}

#[test]
fn the_last_ack_of_the_handshake_can_wait_for_the_first_write() {
    let delaying = options(|it| it.delays_acks = true);
    let deferring = options(|it| it.defer_accept = Some(Duration::from_secs(1)));
    let [mut talker, mut silent] = [delaying, deferring].map(|options| {
        let mut script = Script::new().connecting(&options);
        script.exchange("S. 0 ack 1", &[]);
        script
    });
    talker.write(10);
    talker.expect(&["P. 1:11 ack 1"]);
    silent.expect_after(200, &[". 1 ack 1"]);
}

fn keeping_alive() -> Script {
    Script::established_with(|it| {
        it.keep_alive = true;
        it.keep_idle = Duration::from_secs(10);
        it.keep_interval = Duration::from_secs(2);
        it.keep_count = 2;
    })
}

#[test]
fn keep_alives_count_only_while_unanswered() {
    let mut script = keeping_alive();
    script.expect_after(10_000, &[". 0 ack 1"]);
    script.inject(". 1 ack 1");
    script.expect_after(10_000, &[". 0 ack 1"]);
    script.expect_after(2000, &[". 0 ack 1"]);
    script.expect_after(2000, &["R. 1 ack 1"]);
    assert_eq!(script.error(), Some(TcpError::TimedOut));
}

#[test]
fn the_user_timeout_replaces_every_count() {
    let limit =
        |script: &mut Script| script.set(|it| it.user_timeout = Some(Duration::from_secs(20)));
    let mut idle = keeping_alive();
    limit(&mut idle);
    assert_eq!(idle.wait_for_end(), 20_000);
    // It counts from the first timeout, which a tail probe puts off.
    for (window, stalls_at) in [(1000, 280), (0, 210)] {
        let mut script = Script::established();
        limit(&mut script);
        script.inject(&format!(". 1 ack 1 win {window}"));
        script.write(10);
        assert_eq!(script.wait_for_end(), 20_000 + stalls_at);
        assert_eq!(script.error(), Some(TcpError::TimedOut));
    }
}

#[test]
fn each_family_has_its_own_header_fields() {
    let marked = options(|it| {
        (it.tos, it.ttl) = (0x13, Some(9));
        (it.traffic_class, it.hop_limit) = (0x20, Some(8));
    });
    let ipv6 = Script::between("[fd00::1]:80", "[fd00::2]:5000");
    for (script, fields) in [(Script::new(), (0x10, 9)), (ipv6, (0x20, 8))] {
        let mut script = script.connecting(&marked).answered(OFFER);
        assert_eq!(
            (packet::tos(&script.last), packet::ttl(&script.last)),
            fields
        );
        script.set(|it| *it = options(|_| {}));
        script.exchange("P. 1:2 ack 1", &[". 1 ack 2"]);
        assert_eq!(
            (packet::tos(&script.last), packet::ttl(&script.last)),
            (0, 64)
        );
    }
}

#[test]
fn the_maximum_segment_binds_both_ends() {
    let script = Script::new().connecting(&options(|it| it.max_segment = Some(300)));
    assert_eq!(script.last_segment().max_seg_size, Some(300));
    let mut script = script.answered(OFFER);
    script.write(400);
    script.expect(&[". 1:301 ack 1", "P. 301:401 ack 1"]);
}

#[test]
fn the_receive_low_water_mark_holds_back_readiness_but_not_reading() {
    let mut script = Script::established_with(|it| it.receive_low_water = 20);
    script.inject("P. 1:20 ack 1");
    assert_eq!(
        (script.readiness(), script.events()),
        ("OUT".into(), vec![])
    );
    script.inject("P. 20:21 ack 1");
    assert_eq!(script.events(), ["IN PRI"]);
    assert_eq!(
        (script.read(15), script.readiness()),
        (Ok(15), "OUT".into())
    );
    script.set(|it| it.receive_low_water = 5);
    assert_eq!(script.events(), ["IN PRI"]);
}

#[test]
fn the_unsent_low_water_mark_holds_back_the_writer() {
    let mut script = Script::established_with(|it| it.unsent_low_water = Some(4000));
    // Ten segments leave, and one buffer of half the peer's window stays.
    assert_eq!(script.try_write(80_000, false), Ok(10_000 + 32_000));
    assert_eq!(script.try_write(1, false), Err(TcpError::WouldBlock));
    script.inject(". 1 ack 10001");
    script.sent();
    assert_eq!(script.stack.unsent(script.id()), 12_000);
    assert!(script.events().is_empty());
    script.inject(". 1 ack 16001");
    script.sent();
    assert_eq!(script.events(), ["OUT"]);
}

#[test]
fn a_larger_buffer_takes_effect_at_once() {
    let mut script = Script::established_with(|it| {
        (it.send_buffer, it.receive_buffer) = (Some(5000), Some(4000));
    });
    assert_eq!(script.try_write(9000, false), Ok(5000));
    script.sent();
    script.set(|it| (it.send_buffer, it.receive_buffer) = (Some(50_000), Some(40_000)));
    assert_eq!(script.events(), ["OUT"]);
    script.expect(&[". 5001 ack 1"]);
    assert_eq!(script.last_segment().window_len, 30_000);
}

#[test]
fn a_connection_bound_to_an_interface_uses_no_other() {
    let mut script = Script::established();
    script.set(|it| it.interface = Some(9));
    script.exchange("P. 1:2 ack 1", &[]);
    let arrival = Arrival {
        interface: 9,
        checksums_verified: true,
    };
    script
        .stack
        .handle_packet(script.now, &script.packet("P. 1:2 ack 1"), arrival);
    script.expect(&[". 1 ack 2"]);
    assert_eq!(script.wire.last_route.unwrap().interface, Some(9));
}
