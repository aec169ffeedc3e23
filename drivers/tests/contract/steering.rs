//! Which frames are ours, and which the kernel's.

use std::io::ErrorKind;
use std::net::{SocketAddr, TcpStream};

use sidewire_drivers::{Flow, Protocol};

use crate::rig::{Addresses, PATIENCE, PORT, Rig, bind, pattern, read};

/// Frames keep their order, so nothing else was steered if a new frame comes first.
fn assert_nothing_came(rig: &mut Rig) {
    const SPARE_PORT: u16 = 9;
    let flow = rig.steer_udp(rig.ipv4(), SPARE_PORT);
    assert_we_get(rig, rig.ipv4(), SPARE_PORT);
    rig.driver.release(flow);
}

fn assert_we_get(rig: &mut Rig, addresses: Addresses, port: u16) {
    rig.peer(addresses, port).send(&port.to_be_bytes()).unwrap();
    assert_eq!(rig.next_payload(), port.to_be_bytes());
}

pub(crate) fn other_traffic_stays_with_the_kernel(mut rig: Rig) {
    let [ipv4, ipv6] = rig.families();
    rig.steer_udp(ipv4, PORT);
    rig.steer_udp(
        Addresses {
            near: [198, 18, 0, 99].into(),
            ..ipv4
        },
        PORT + 1,
    );
    rig.assert_kernel_gets(ipv4, PORT + 1);
    rig.assert_kernel_gets(ipv4, PORT + 2);
    rig.assert_kernel_gets(ipv6, PORT);
    let target = SocketAddr::new(ipv4.near, PORT);
    let attempt = rig
        .lab
        .far
        .run(|| TcpStream::connect_timeout(&target, PATIENCE));
    assert_eq!(attempt.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_nothing_came(&mut rig);
}

pub(crate) fn a_connections_rule_takes_only_its_peer(mut rig: Rig) {
    for addresses in rig.families() {
        let peer = rig.peer(addresses, PORT);
        let remote = Some(peer.local_addr().unwrap());
        rig.driver
            .steer(&Flow {
                remote,
                ..addresses.flow(Protocol::Udp, PORT)
            })
            .unwrap();
        rig.assert_kernel_gets(addresses, PORT);
        let port_wide = rig.steer_udp(addresses, PORT);
        peer.send(b"under both rules").unwrap();
        assert_eq!(rig.next_payload(), b"under both rules");
        rig.driver.release(port_wide);
        peer.send(b"under its own").unwrap();
        assert_eq!(rig.next_payload(), b"under its own");
    }
}

pub(crate) fn a_flow_steered_twice_is_released_twice(mut rig: Rig) {
    let addresses = rig.ipv4();
    let [first, second] = [(); 2].map(|()| rig.steer_udp(addresses, PORT));
    assert_we_get(&mut rig, addresses, PORT);
    rig.driver.release(first);
    assert_we_get(&mut rig, addresses, PORT);
    rig.driver.release(second);
    rig.assert_kernel_gets(addresses, PORT);
    assert_nothing_came(&mut rig);
}

pub(crate) fn a_frame_that_came_before_the_release_is_delivered(mut rig: Rig) {
    let flow = rig.steer_udp(rig.ipv4(), PORT);
    rig.peer(rig.ipv4(), PORT).send(b"just in time").unwrap();
    // This one follows it, so it has arrived.
    rig.assert_kernel_gets(rig.ipv4(), PORT + 1);
    rig.driver.release(flow);
    assert_eq!(rig.next_payload(), b"just in time");
}

pub(crate) fn a_frame_that_the_kernel_got_is_not_delivered(mut rig: Rig) {
    let addresses = rig.ipv4();
    rig.driver
        .steer(&addresses.flow(Protocol::Tcp, PORT))
        .unwrap();
    rig.assert_kernel_gets(addresses, PORT);
    rig.steer_udp(addresses, PORT);
    assert_nothing_came(&mut rig);
}

pub(crate) fn fragments_stay_with_the_kernel(mut rig: Rig) {
    for addresses in rig.families() {
        rig.steer_udp(addresses, PORT);
        let listener = bind(&rig.lab.near, addresses.near, PORT);
        rig.peer(addresses, PORT).send(&pattern(0, 12_000)).unwrap();
        assert_eq!(read(&listener), pattern(0, 12_000));
    }
    assert_nothing_came(&mut rig);
}

pub(crate) fn many_flows_are_told_apart(mut rig: Rig) {
    let addresses = rig.ipv4();
    let ports = (10_000..).step_by(37).take(300);
    let flows: Vec<_> = ports
        .map(|port| (port, rig.steer_udp(addresses, port)))
        .collect();
    for (port, flow) in flows {
        let sampled = port % 10 == 0;
        if sampled {
            rig.assert_kernel_gets(addresses, port + 1);
            assert_we_get(&mut rig, addresses, port);
        }
        rig.driver.release(flow);
        if sampled {
            rig.assert_kernel_gets(addresses, port);
        }
    }
    assert_nothing_came(&mut rig);
}

pub(crate) fn closing_gives_every_flow_back(mut rig: Rig) {
    let addresses = rig.ipv4();
    rig.steer_udp(addresses, PORT);
    let (listener, peer) = (
        bind(&rig.lab.near, addresses.near, PORT),
        rig.peer(addresses, PORT),
    );
    drop(rig.driver);
    peer.send(b"the kernel's again").unwrap();
    assert_eq!(read(&listener), b"the kernel's again");
}
