//! The device's own timestamps, where it has them.

use std::time::{SystemTime, UNIX_EPOCH};

use sidewire_drivers::{Checksums, Clock, DriverKind};

use crate::rig::{PORT, Rig, TIMEOUT, bind, eventually, read};
use crate::sleeping::settle;

fn now() -> u64 {
    let time = SystemTime::now().duration_since(UNIX_EPOCH).unwrap();
    time.as_nanos() as u64
}

fn start(rig: &mut Rig) -> Option<Clock> {
    let clock = rig.driver.queue.start_timestamps();
    let expected = match rig.kind {
        DriverKind::Softnic => Some(Clock::System),
        DriverKind::Verbs => Some(Clock::Hardware),
        _ => None,
    };
    assert_eq!(clock, expected);
    clock
}

fn next_timestamp(rig: &mut Rig) -> Option<u64> {
    let mut timestamp = None;
    eventually("a frame", || {
        let mut note = |frame: sidewire_drivers::Frame<'_>| timestamp = frame.timestamp;
        rig.driver.queue.receive(1, &mut note) == Ok(1)
    });
    timestamp.map(u64::from)
}

pub(crate) fn a_frame_has_the_time_of_its_arrival_once_that_is_asked_for(mut rig: Rig) {
    rig.steer_udp(rig.ipv4(), PORT);
    let peer = rig.peer(rig.ipv4(), PORT);
    peer.send(b"early").unwrap();
    let is_softnic = rig.kind == DriverKind::Softnic;
    assert_eq!(rig.driver.queue.always_stamps(), is_softnic);
    assert_eq!(next_timestamp(&mut rig).is_some(), is_softnic);
    let clock = start(&mut rig);
    settle(&mut rig);
    let before = now();
    peer.send(b"stamped").unwrap();
    assert!(rig.is_woken(TIMEOUT));
    // Once a later datagram has arrived, that one certainly has.
    rig.assert_kernel_gets(rig.ipv4(), PORT + 1);
    let unread = now();
    let timestamp = next_timestamp(&mut rig);
    assert_eq!(timestamp.is_some(), clock.is_some());
    // A real NIC's clock is right only if something keeps it so.
    if clock == Some(Clock::System) || rig.is_emulated() {
        assert!((before..=unread).contains(&timestamp.unwrap()));
    }
}

pub(crate) fn a_timed_flush_says_when_the_last_frame_left(mut rig: Rig) {
    let clock = start(&mut rig);
    let socket = bind(&rig.lab.far, rig.ipv4().far, 0);
    let frame = rig.datagram(rig.ipv4(), &socket, b"order");
    assert_eq!(rig.driver.queue.flush_timed(), Ok(None));
    // Some of these would have been signalled anyway.
    for count in 1..20 {
        // The emulated adapter may take longer than a flush waits.
        eventually("a timestamp", || {
            let before = now();
            (0..count).for_each(|_| rig.queue(&frame, Checksums::Filled));
            let timestamp = rig.driver.queue.flush_timed().unwrap();
            assert!(timestamp.is_some() == clock.is_some() || rig.is_emulated());
            if clock == Some(Clock::System) || rig.is_emulated() {
                assert!(timestamp.is_none_or(|it| (before..=now()).contains(&it.get())));
            }
            (0..count).for_each(|_| assert_eq!(read(&socket), b"order"));
            timestamp.is_some() == clock.is_some()
        });
    }
}
