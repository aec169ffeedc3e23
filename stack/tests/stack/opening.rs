//! Active opens.

use sidewire_stack::{Config, Stack, TcpError, TcpOptions, TcpState};
use sidewire_stack_harness::script::{CONNECTION, INTERFACE, OFFER, Script, options};
use std::net::Shutdown;
use std::time::Duration;

fn syn_sent() -> Script {
    Script::new().connecting(&TcpOptions::default())
}

#[test]
fn the_syn_offers_what_linux_offers() {
    let ipv6 = Script::between("[fd00::1]:80", "[fd00::2]:5000");
    for (script, mss) in [(Script::new(), 1460), (ipv6, 1440)] {
        let script = script.connecting(&TcpOptions::default());
        let syn = script.last_segment();
        assert_eq!((syn.max_seg_size, syn.window_scale), (Some(mss), Some(10)));
        assert!(syn.sack_permitted && syn.timestamp.is_some());
    }
}

#[test]
fn a_connecting_socket_is_not_ready_until_the_syn_ack() {
    let mut script = syn_sent();
    assert_eq!(
        (script.state(), script.readiness()),
        (TcpState::SynSent, "".into())
    );
    assert_eq!(script.try_write(1, false), Err(TcpError::WouldBlock));
    assert_eq!(script.read(1), Err(TcpError::WouldBlock));
    script.exchange(&format!("S. 0 ack 1 {OFFER}"), &[". 1 ack 1"]);
    assert_eq!(script.events(), ["all"]);
    assert_eq!(script.readiness(), "OUT");
    assert_eq!(script.error(), None);
}

#[test]
fn a_refusal_is_reported_once() {
    let mut script = syn_sent();
    script.exchange("R 0", &[]);
    script.exchange("R. 0 ack 2", &[]);
    assert_eq!(script.state(), TcpState::SynSent);
    script.exchange("R. 0 ack 1", &[]);
    assert_eq!(script.readiness(), "IN OUT ERR HUP RDHUP");
    assert_eq!(script.read(1), Err(TcpError::Refused));
    assert_eq!(script.read(1), Ok(0));
    assert_eq!(script.try_write(1, false), Err(TcpError::BrokenPipe));
}

#[test]
fn the_syn_is_repeated_on_the_schedule_of_linux() {
    let mut script = syn_sent();
    for seconds in [1, 1, 1, 1, 1, 2, 4, 8, 16, 32] {
        script.expect_after(seconds * 1000, &["S 0"]);
    }
    assert_eq!(script.wait_for_end(), 64_000);
    assert_eq!(script.error(), Some(TcpError::TimedOut));
}

#[test]
fn options_shorten_the_wait() {
    let mut script = Script::new().connecting(&options(|it| it.syn_retries = Some(1)));
    assert_eq!(script.wait_for_end(), 3000);
    let timeout = Some(Duration::from_millis(1500));
    let mut script = Script::new().connecting(&options(|it| it.user_timeout = timeout));
    assert_eq!(script.wait_for_end(), 1500);
}

#[test]
fn a_peer_that_remembers_an_old_connection_is_reset_and_asked_again() {
    let mut script = syn_sent();
    script.exchange(". 70 ack 900", &["R 900"]);
    script.expect_after(10, &["S 0"]);
}

#[test]
fn a_repeated_syn_ack_is_acknowledged_again() {
    Script::established().exchange(&format!("S. 0 ack 1 {OFFER}"), &[". 1 ack 1"]);
}

#[test]
fn both_ends_may_open_at_once() {
    let mut script = syn_sent();
    script.exchange(&format!("S 0 {OFFER}"), &["S. 0 ack 1"]);
    assert_eq!(script.state(), TcpState::SynReceived);
    script.exchange(&format!("S. 0 ack 1 {OFFER}"), &[". 1 ack 1"]);
    script.write(10);
    script.expect(&["P. 1:11 ack 1"]);
}

#[test]
fn shutdown_abandons_the_attempt() {
    let mut script = syn_sent();
    assert_eq!(script.shutdown(Shutdown::Write), Ok(()));
    script.expect(&[]);
    assert_eq!(script.readiness(), "OUT ERR HUP");
    assert_eq!(script.error(), Some(TcpError::Reset));
    assert_eq!(script.read(1), Err(TcpError::NotConnected));
}

#[test]
fn endpoints_must_be_free_and_unicast() {
    let defaults = TcpOptions::default();
    assert_eq!(syn_sent().connect(&defaults), Err(TcpError::AddressInUse));
    for peer in ["0.0.0.0:1", "224.0.0.1:1", "10.0.0.2:0", "[fd00::2]:1"] {
        let outcome = Script::between("10.0.0.1:80", peer).connect(&defaults);
        assert_eq!(outcome, Err(TcpError::InvalidAddress));
    }
}

#[test]
fn initial_sequence_numbers_depend_on_the_secret_and_the_flow_and_follow_the_clock() {
    let initial = |secret, port, millis| {
        let mut script = Script::new();
        let config = Config {
            secret: [secret; 16],
            ..Config::default()
        };
        script.stack = Stack::new(config, script.now);
        script.peer.address.set_port(port);
        script.wait(millis);
        script.connecting(&TcpOptions::default()).local.initial
    };
    let base = initial(1, 5000, 0);
    assert!(base.abs_diff(initial(2, 5000, 0)) > 1 << 16);
    assert!(base.abs_diff(initial(1, 5001, 0)) > 1 << 16);
    assert_eq!(initial(1, 5000, 1).wrapping_sub(base), 1_000_000 / 64);
}

#[test]
fn a_link_local_peer_keeps_its_interface() {
    let mut script = Script::between("[fe80::1%3]:80", "[fe80::2%3]:5000");
    let (local, peer) = (script.local.address, script.peer.address);
    let id = script
        .stack
        .connect(script.now, local, peer, &TcpOptions::default(), CONNECTION);
    script.stack.transmit(script.now, &mut script.wire);
    assert_eq!(script.wire.last_route.unwrap().interface, Some(INTERFACE));
    assert_eq!(script.stack.endpoints(id.unwrap()), (local, peer));
}
