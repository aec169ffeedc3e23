//! Links that go down, and devices that go away.

use std::time::{Duration, Instant};

use sidewire_drivers::Checksums;

use crate::rig::{PORT, Rig, TIMEOUT, bind, eventually};
use crate::sleeping::settle;

pub(crate) fn a_link_that_goes_down_and_up_is_no_error(mut rig: Rig) {
    let addresses = rig.ipv4();
    rig.steer_udp(addresses, PORT);
    let socket = bind(&rig.lab.far, addresses.far, 0);
    let frame = rig.datagram(addresses, &socket, b"out");
    rig.link("set", &["down"]);
    settle(&mut rig);
    rig.send(&frame, Checksums::Filled);
    rig.link("set", &["up"]);
    socket
        .set_read_timeout(Some(Duration::from_millis(20)))
        .unwrap();
    eventually("a frame to leave", || {
        rig.send(&frame, Checksums::Filled);
        socket.recv(&mut [0; 8]).is_ok()
    });
    eventually("a frame to arrive", || {
        let _ = socket.send_to(b"in", (addresses.near, PORT));
        rig.receive(1)
            .pop()
            .is_some_and(|frame| frame.payload() == b"in")
    });
}

pub(crate) fn a_removed_device_wakes_the_sleeper_with_an_error(mut rig: Rig) {
    rig.steer_udp(rig.ipv4(), PORT);
    // Down first, so that the removal itself has to wake us.
    rig.link("set", &["down"]);
    settle(&mut rig);
    rig.link("delete", &[]);
    eventually("an error", || {
        assert!(rig.is_woken(TIMEOUT));
        rig.driver.queue.arm().is_err()
    });
}

pub(crate) fn a_removed_device_is_noticed_while_spinning(mut rig: Rig) {
    let flow = rig.steer_udp(rig.ipv4(), PORT);
    rig.link("delete", &[]);
    let start = Instant::now();
    while (0..10_000).all(|_| rig.driver.queue.receive(1, &mut |_| ()).is_ok()) {
        assert!(start.elapsed() < TIMEOUT);
    }
    rig.driver.device.release(flow);
}
