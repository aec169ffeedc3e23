//! Falling back to the kernel passes every functional test, so each test also
//! shows from the kernel's own counters that it did not carry the traffic.

use sidewire_lab::{Counters, Host};

/// The first datagram for a neighbour whose MAC address is unknown may go
/// through the kernel, which resolves it.
const DATAGRAMS_TO_RESOLVE_A_NEIGHBOUR: u64 = 2;
/// A flow rule ends with its connection, and on a busy machine the peer may still repeat a segment.
const STRAYS_AFTER_CLOSE: u64 = 2;
const STRAYS_AFTER_EXIT: u64 = 6;

pub fn counters(host: &Host) -> Counters {
    host.counters().unwrap_or_else(|error| panic!("{error}"))
}

/// Asserts that at least `frames` frames have crossed the host's links, and
/// that its kernel has had no connection and, resolving aside, handled no UDP.
#[track_caller]
pub fn assert_bypassed(host: &Host, frames: u64) {
    assert_bypassed_since(host, Counters::default(), frames);
}

/// The same, for the time since `earlier` was read.
#[track_caller]
pub fn assert_bypassed_since(host: &Host, earlier: Counters, frames: u64) {
    assert_only_strays(counters(host) - earlier, frames);
}

#[track_caller]
pub(crate) fn assert_only_strays(seen: Counters, frames: u64) {
    let seen = seen.without_time_waits();
    let strays = seen.tcp_in.min(STRAYS_AFTER_CLOSE);
    let resets = seen.tcp_resets_out.min(seen.tcp_out).min(strays);
    let excused = strays + resets + seen.udp_out.min(DATAGRAMS_TO_RESOLVE_A_NEIGHBOUR);
    assert!(
        seen.kernel_packets() == excused,
        "the kernel carried traffic: {seen:?}"
    );
    assert_frames(seen, frames);
}

/// For a program that has ended: its peer's last few packets found it gone, and
/// the kernel answered them.
#[track_caller]
pub fn assert_bypassed_before_exit(host: &Host, frames: u64) {
    let seen = counters(host).without_time_waits();
    assert!(
        seen.tcp_out == seen.tcp_resets_out && seen.kernel_packets() <= STRAYS_AFTER_EXIT,
        "the kernel carried traffic: {seen:?}"
    );
    assert_frames(seen, frames);
}

#[track_caller]
fn assert_frames(seen: Counters, frames: u64) {
    assert!(
        seen.frames() >= frames,
        "expected at least {frames} frames: {seen:?}"
    );
}
