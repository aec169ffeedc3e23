//! Passive opens.

use sidewire_stack::{Binding, DropReason, Event, Readiness, TcpError, TcpOptions, Token};
use sidewire_stack_harness::binding;
use sidewire_stack_harness::script::{LISTENER, OFFER, Script, options};
use std::time::Duration;

fn listening(backlog: usize) -> Script {
    Script::new().listening(backlog, &TcpOptions::default())
}

fn ask(script: &mut Script, port: u16) {
    script.peer.address.set_port(port);
    script.exchange(&format!("S 0 {OFFER}"), &["S. 0 ack 1"]);
}

fn open(script: &mut Script, port: u16) {
    ask(script, port);
    script.exchange(". 1 ack 1", &[]);
}

#[test]
fn one_listener_takes_both_families() {
    for script in [
        Script::new(),
        Script::between("[fd00::1]:80", "[fd00::2]:1"),
    ] {
        let mut script = script.listening(5, &TcpOptions::default());
        ask(&mut script, 5000);
        assert!(!script.accept());
        script.exchange("P. 1:11 ack 1", &[". 1 ack 11"]);
        assert_eq!(script.events(), ["accept"]);
        assert_eq!(
            script.stack.listener_readiness(script.listener.unwrap()),
            Readiness::IN
        );
        assert!(script.accept());
        let endpoints = (script.local.address, script.peer.address);
        assert_eq!(script.stack.endpoints(script.id()), endpoints);
        assert_eq!(script.read(100), Ok(10));
    }
}

#[test]
fn a_syn_that_no_binding_fits_is_refused() {
    let v6_only = Binding {
        v6_only: true,
        ..binding("[::]:80")
    };
    let elsewhere = Binding {
        interface: Some(9),
        ..binding("0.0.0.0:80")
    };
    for binding in [
        v6_only,
        elsewhere,
        binding("10.0.0.9:80"),
        binding("0.0.0.0:81"),
    ] {
        let mut script = Script::new();
        script
            .stack
            .listen(binding, 5, &TcpOptions::default(), LISTENER);
        script.exchange("S 0", &["R. 0 ack 1"]);
    }
}

#[test]
fn the_closest_binding_wins_and_then_the_newest() {
    let mut script = listening(100);
    for token in [7, 8] {
        script.stack.listen(
            binding("10.0.0.1:80"),
            100,
            &TcpOptions::default(),
            Token(token),
        );
    }
    let mut counts = [0; 2];
    for port in 1..=100 {
        open(&mut script, port);
        let Some(Event::Ready { token, .. }) = script.stack.poll_event() else {
            panic!()
        };
        counts[token.0 as usize - 7] += 1;
    }
    assert_eq!(counts, [0, 100]);
}

#[test]
fn the_syn_ack_offers_only_what_the_syn_did() {
    let mut script = listening(5);
    script.exchange("S 0", &["S. 0 ack 1"]);
    let answer = script.last_segment();
    assert_eq!(
        (answer.max_seg_size, answer.window_scale),
        (Some(1460), None)
    );
    assert!(!answer.sack_permitted && answer.timestamp.is_none());
    script.exchange(". 1 ack 1 win 5000", &[]);
    script.accept();
    script.write(600);
    script.expect(&[". 1:537 ack 1", "P. 537:601 ack 1"]);
}

#[test]
fn the_syn_ack_is_repeated_five_times() {
    let mut script = listening(5);
    ask(&mut script, 5000);
    for seconds in [1, 2, 4, 8, 16] {
        script.expect_after(seconds * 1000, &["S. 0 ack 1"]);
    }
    script.expect_after(32_000, &[]);
    assert_eq!(script.stack.next_deadline(), None);
    script.exchange(". 1 ack 1", &["R 1"]);
}

#[test]
fn a_request_answers_a_repeated_syn_and_yields_only_to_an_exact_reset() {
    let mut script = listening(5);
    ask(&mut script, 5000);
    let initial = script.local.initial;
    script.exchange("R 2", &[]);
    script.exchange(". 1 ack 7", &["R 7"]);
    script.wait(1);
    ask(&mut script, 5000);
    assert_eq!(script.local.initial, initial);
    script.exchange("R 1", &[]);
    script.exchange(". 1 ack 1", &["R 1"]);
}

#[test]
fn the_queue_holds_one_more_than_the_backlog() {
    let mut script = listening(1);
    ask(&mut script, 3);
    let late = script.packet(". 1 ack 1");
    open(&mut script, 1);
    open(&mut script, 2);
    script.deliver(&late);
    script.peer.address.set_port(4);
    script.exchange("S 0", &[]);
    assert_eq!(script.dropped(DropReason::BacklogFull), 2);
    assert_eq!(script.stack.queued(script.listener.unwrap()), 2);
    let mut accept = |packet: &[u8]| {
        script.deliver(packet);
        assert!(script.accept());
        script.stack.endpoints(script.id()).1.port()
    };
    assert_eq!([accept(&[]), accept(&late), accept(&[])], [1, 2, 3]);
}

#[test]
fn a_client_connects_through_a_syn_flood() {
    let mut script = listening(16);
    for port in 1..=1000 {
        ask(&mut script, port);
    }
    assert_eq!(script.stack.counters().syn_cookies_sent, 1000 - 17);
    script.peer.address.set_port(5000);
    script.exchange("S 0 mss 1460 sackok shift 7 ts 5:0", &["S. 0 ack 1"]);
    script.exchange(". 1 ack 129", &["R 129"]);
    script.exchange(". 2 ack 1", &["R 1"]);
    script.exchange(". 1 ack 1 ts 6:0", &[]);
    assert!(script.accept());
    let info = script.info();
    assert_eq!((info.send_mss, info.window_scale), (1448, Some((7, 10))));
    assert!(info.sack && info.timestamps);
}

#[test]
fn closing_resets_what_was_not_accepted() {
    let mut script = listening(5);
    ask(&mut script, 1);
    let (half_open, late) = ((script.local, script.peer), script.packet(". 1 ack 1"));
    open(&mut script, 2);
    script
        .stack
        .close_listener(script.now, script.listener.unwrap());
    script.expect(&["R. 1 ack 1"]);
    assert!(script.events().is_empty());
    (script.local, script.peer) = half_open;
    script.deliver(&late);
    script.expect(&["R 1"]);
    assert_eq!(script.stack.next_deadline(), None);
}

#[test]
fn a_connection_reset_in_the_queue_is_still_accepted() {
    let mut script = listening(5);
    open(&mut script, 1);
    script.exchange("R 1", &[]);
    assert!(script.accept());
    assert_eq!(script.read(1), Err(TcpError::Reset));
}

#[test]
fn a_deferred_accept_waits_for_data_or_its_time() {
    let deferring = options(|it| it.defer_accept = Some(Duration::from_secs(3)));
    let mut script = Script::new().listening(5, &deferring);
    open(&mut script, 1);
    assert!(!script.accept());
    script.exchange("P. 1:2 ack 1", &[". 1 ack 2"]);
    assert!(script.accept());
    open(&mut script, 2);
    script.expect_after(3000, &["S. 0 ack 1"]);
    script.exchange(". 1 ack 1", &[]);
    assert!(script.accept());
    assert_eq!(script.stack.options(script.id()), &deferring);
}
