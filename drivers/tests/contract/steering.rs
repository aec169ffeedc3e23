//! Which frames are ours, and which the kernel's.

use std::collections::BTreeSet;
use std::io::ErrorKind;
use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::process::Command;
use std::thread;

use rustix::io::Errno;
use sidewire_drivers::{DriverKind, Flow, Protocol, QueueId};

use crate::rig::{Addresses, PORT, Rig, TIMEOUT, bind, eventually, pattern, read};

/// Frames keep their order, so nothing else was steered if a new frame comes first.
fn assert_nothing_came(rig: &mut Rig) {
    const SPARE_PORT: u16 = 9;
    let flow = rig.steer_udp(rig.ipv4(), SPARE_PORT);
    assert_we_get(rig, rig.ipv4(), SPARE_PORT);
    rig.driver.device.release(flow);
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
        .run(|| TcpStream::connect_timeout(&target, TIMEOUT));
    assert_eq!(attempt.unwrap_err().kind(), ErrorKind::ConnectionRefused);
    assert_nothing_came(&mut rig);
}

pub(crate) fn a_connections_rule_takes_only_its_peer(mut rig: Rig) {
    for addresses in rig.families() {
        let peer = rig.peer(addresses, PORT);
        let remote = Some(peer.local_addr().unwrap());
        rig.driver
            .device
            .steer(
                &Flow {
                    remote,
                    ..addresses.flow(Protocol::Udp, PORT)
                },
                QueueId::FIRST,
            )
            .unwrap();
        rig.assert_kernel_gets(addresses, PORT);
        let port_wide = rig.steer_udp(addresses, PORT);
        peer.send(b"under both rules").unwrap();
        assert_eq!(rig.next_payload(), b"under both rules");
        rig.driver.device.release(port_wide);
        peer.send(b"under its own").unwrap();
        assert_eq!(rig.next_payload(), b"under its own");
    }
}

pub(crate) fn a_shared_groups_rule_takes_only_its_sender(rig: Rig) {
    a_groups_rule_takes_only_its_sender(rig, false);
}

pub(crate) fn an_exclusive_groups_rule_takes_only_its_sender(rig: Rig) {
    a_groups_rule_takes_only_its_sender(rig, true);
}

fn a_groups_rule_takes_only_its_sender(mut rig: Rig, is_exclusive: bool) {
    let groups = ["239.1.2.3", "ff05::123"].map(|group| group.parse::<IpAddr>().unwrap());
    for (addresses, group) in rig.families().into_iter().zip(groups) {
        let subscriber = bind(&rig.lab.near, group, PORT);
        let joined = match (group, addresses.near) {
            (IpAddr::V4(group), IpAddr::V4(near)) => subscriber.join_multicast_v4(&group, &near),
            (IpAddr::V6(group), _) => {
                subscriber.join_multicast_v6(&group, rig.lab.near.interface().index)
            }
            _ => unreachable!(),
        };
        joined.unwrap();
        let [chosen, other] = [(); 2].map(|()| bind(&rig.lab.far, addresses.far, 0));
        let send = |from: &UdpSocket, text: &[u8]| from.send_to(text, (group, PORT)).unwrap();
        let flow = Flow {
            local_address: group,
            remote: Some(chosen.local_addr().unwrap()),
            ..addresses.flow(Protocol::Udp, PORT)
        };
        // The other sender's port, at an address that is not its own.
        let elsewhere = Flow {
            remote: Some((addresses.near, other.local_addr().unwrap().port()).into()),
            ..flow
        };
        let [steered, _] = [flow, elsewhere].map(|flow| match is_exclusive {
            true => rig.driver.device.steer_exclusively(&flow, QueueId::FIRST),
            false => rig.driver.device.steer(&flow, QueueId::FIRST),
        });
        if let (DriverKind::Xdp, false) | (DriverKind::Ud, true) = (rig.kind, is_exclusive) {
            assert_eq!(steered.unwrap_err().errno, Errno::OPNOTSUPP);
        } else {
            send(&other, b"other");
            assert_eq!(read(&subscriber), b"other");
            send(&chosen, b"chosen");
            assert_eq!(rig.next_payload(), b"chosen");
            if !is_exclusive {
                assert_eq!(read(&subscriber), b"chosen");
            }
            rig.driver.device.release(steered.unwrap());
        }
        send(&chosen, b"the kernel's");
        assert_eq!(read(&subscriber), b"the kernel's");
    }
    assert_nothing_came(&mut rig);
}

pub(crate) fn a_running_flow_loses_nothing_when_it_is_steered(mut rig: Rig) {
    // Few enough for the kernel's socket and every driver's queue to hold.
    const DATAGRAMS: u8 = 100;
    let addresses = rig.ipv4();
    for port in (10_000..).step_by(1024).take(50) {
        let (listener, peer) = (
            bind(&rig.lab.near, addresses.near, port),
            rig.peer(addresses, port),
        );
        let flow = Flow {
            remote: Some(peer.local_addr().unwrap()),
            ..addresses.flow(Protocol::Udp, port)
        };
        let mut seen = BTreeSet::new();
        thread::scope(|scope| {
            scope.spawn(|| (0..DATAGRAMS).for_each(|number| _ = peer.send(&[number]).unwrap()));
            seen.insert(read(&listener)[0]);
            rig.driver.device.steer(&flow, QueueId::FIRST).unwrap();
        });
        listener.set_nonblocking(true).unwrap();
        eventually("every datagram", || {
            let mut number = [0];
            while listener.recv(&mut number).is_ok() {
                seen.insert(number[0]);
            }
            seen.extend(rig.receive(128).iter().map(|frame| frame.payload()[0]));
            seen.len() == DATAGRAMS.into()
        });
        rig.receive(128);
    }
}

pub(crate) fn a_frame_for_another_mac_address_is_not_ours(mut rig: Rig) {
    let addresses = rig.ipv4();
    rig.steer_udp(addresses, PORT);
    let (near, device) = (
        addresses.near.to_string(),
        rig.lab.far.interface().name.clone(),
    );
    let neighbour = |rig: &Rig, verb: &str, rest: &[&str]| {
        let mut command = Command::new("ip");
        command
            .args(["neighbour", verb, &near, "dev", &device])
            .args(rest);
        assert!(rig.lab.far.run(|| command.status()).unwrap().success());
    };
    neighbour(&rig, "replace", &["lladdr", "02:00:00:00:77:77"]);
    rig.peer(addresses, PORT).send(b"astray").unwrap();
    neighbour(&rig, "delete", &[]);
    assert_we_get(&mut rig, addresses, PORT);
}

pub(crate) fn flows_stay_ours_on_a_renamed_interface(mut rig: Rig) {
    let addresses = rig.ipv4();
    rig.steer_udp(addresses, PORT);
    let listener = bind(&rig.lab.near, addresses.near, PORT);
    listener.set_nonblocking(true).unwrap();
    let original = rig.lab.near.interface().name.clone();
    for (port, [old, new]) in (PORT + 1..).zip([[&original, "renamed0"], ["renamed0", &original]]) {
        // Before Linux 6.2, only an interface that is down can be renamed.
        for change in [[old, "down"].as_slice(), &[old, "name", new, "up"]] {
            let status = Command::new("ip")
                .args(["link", "set"])
                .args(change)
                .status();
            assert!(status.unwrap().success());
        }
        rig.driver.device.follow_rename(new).unwrap();
        rig.steer_udp(addresses, port);
        assert_we_get(&mut rig, addresses, PORT);
        assert_we_get(&mut rig, addresses, port);
        rig.assert_kernel_gets(addresses, PORT - 1);
        assert_eq!(
            listener.recv(&mut [0]).unwrap_err().kind(),
            ErrorKind::WouldBlock
        );
    }
}

pub(crate) fn a_flow_steered_twice_is_released_twice(mut rig: Rig) {
    let addresses = rig.ipv4();
    let [first, second] = [(); 2].map(|()| rig.steer_udp(addresses, PORT));
    assert_we_get(&mut rig, addresses, PORT);
    rig.driver.device.release(first);
    assert_we_get(&mut rig, addresses, PORT);
    rig.driver.device.release(second);
    rig.assert_kernel_gets(addresses, PORT);
    assert_nothing_came(&mut rig);
}

pub(crate) fn a_frame_that_came_before_the_release_is_delivered(mut rig: Rig) {
    let flow = rig.steer_udp(rig.ipv4(), PORT);
    rig.peer(rig.ipv4(), PORT).send(b"just in time").unwrap();
    // This one follows it, so it has arrived.
    rig.assert_kernel_gets(rig.ipv4(), PORT + 1);
    rig.driver.device.release(flow);
    assert_eq!(rig.next_payload(), b"just in time");
}

pub(crate) fn a_frame_that_the_kernel_got_is_not_delivered(mut rig: Rig) {
    let addresses = rig.ipv4();
    rig.driver
        .device
        .steer(&addresses.flow(Protocol::Tcp, PORT), QueueId::FIRST)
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
        rig.driver.device.release(flow);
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
