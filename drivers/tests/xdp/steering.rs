//! Which frames the XDP program takes.

use std::net::{Ipv4Addr, SocketAddr};

use sidewire_drivers::{Flow, Opened, Protocol, QueueId};
use sidewire_lab::Lab;

use crate::frames::{TCP, UDP, datagram, frame, inserted, overwritten};
use crate::wire::Wire;
use crate::{ip, lab, next_frame, port, xdp};

struct Bench {
    driver: Opened,
    far: Wire,
    kernel: Wire,
    lab: Lab,
}

impl Bench {
    fn new() -> Self {
        let lab = lab();
        Self {
            driver: xdp("eth0"),
            far: lab.far.run(|| Wire::on("eth0")),
            kernel: Wire::on("eth0"),
            lab,
        }
    }

    /// Steers the usual UDP port in both families.
    fn with_ports() -> Self {
        let mut bench = Self::new();
        let near = &bench.lab.near;
        for flow in [
            port(Protocol::Udp, near.ipv4()),
            port(Protocol::Udp, near.ipv6()),
        ] {
            bench.driver.device.steer(&flow, QueueId::FIRST).unwrap();
        }
        bench
    }

    #[track_caller]
    fn takes(&mut self, frame: &[u8]) {
        self.far.send(frame);
        assert_eq!(next_frame(&mut self.driver).0, frame);
    }

    #[track_caller]
    fn passes(&mut self, frame: &[u8]) {
        self.far.send(frame);
        // The kernel takes a VLAN tag out before a packet socket sees the frame.
        assert!(self.kernel.next().ends_with(&frame[frame.len().min(16)..]));
        assert_eq!(self.driver.queue.receive(1, &mut |_| {}), Ok(0));
    }
}

#[test]
fn a_port_rule_takes_its_address_port_and_protocol_alone() {
    let mut bench = Bench::with_ports();
    for (far, near, other) in [
        ("198.18.0.2:9", "198.18.0.1", "198.18.0.3"),
        ("[2001:db8::2]:9", "[2001:db8::1]", "[2001:db8::3]"),
    ] {
        bench.takes(&frame(UDP, far, &format!("{near}:7000")));
        bench.passes(&frame(UDP, far, &format!("{near}:7001")));
        bench.passes(&frame(UDP, far, &format!("{other}:7000")));
        bench.passes(&frame(TCP, far, &format!("{near}:7000")));
        bench.passes(&frame(136, far, &format!("{near}:7000")));
    }
    // The IPv4 address, at the start of an IPv6 one.
    bench.passes(&frame(UDP, "[2001:db8::2]:9", "[c612:1::]:7000"));
}

#[test]
fn a_connection_rule_takes_its_peer_alone() {
    let mut bench = Bench::new();
    for (near, far, others) in [
        (
            "198.18.0.1:7000",
            "198.18.0.2:9",
            ["198.18.0.2:10", "198.18.0.3:9"],
        ),
        (
            "[2001:db8::1]:7000",
            "[2001:db8::2]:9",
            ["[2001:db8::2]:10", "[2001:db8::3]:9"],
        ),
    ] {
        let flow = Flow {
            remote: far.parse().ok(),
            ..port(Protocol::Tcp, near.parse::<SocketAddr>().unwrap().ip())
        };
        let rules = [(); 2].map(|()| bench.driver.device.steer(&flow, QueueId::FIRST).unwrap());
        for other in others {
            bench.passes(&frame(TCP, other, near));
        }
        for rule in rules {
            bench.takes(&frame(TCP, far, near));
            bench.driver.device.release(rule);
        }
        bench.passes(&frame(TCP, far, near));
    }
}

#[test]
fn fragments_stay_with_the_kernel() {
    let mut bench = Bench::with_ports();
    for flags_and_offset in [[0x20, 0], [0x20, 1], [0, 1], [0x10, 0]] {
        bench.passes(&overwritten(&datagram(0), 20, &flags_and_offset));
    }
    let ipv6 = frame(44, "[2001:db8::2]:9", "[2001:db8::1]:7000");
    bench.passes(&inserted(&ipv6, 54, &[UDP, 0, 0, 1, 0, 0, 0, 1]));
}

#[test]
fn datagrams_follow_their_first_fragment_into_the_kernel() {
    let mut bench = Bench::with_ports();
    bench.passes(&overwritten(&datagram(0), 20, &[0x20, 1]));
    bench.takes(&datagram(0));
    bench.passes(&overwritten(&datagram(0), 20, &[0x20, 0]));
    bench.passes(&datagram(0));
}

#[test]
fn ports_are_found_behind_ip_options() {
    let mut bench = Bench::with_ports();
    let longest = overwritten(&datagram(0), 14, &[0x4f]);
    bench.takes(&inserted(&longest, 34, &[1; 40]));
    // Here our ports are the options.
    bench.passes(&overwritten(&datagram(0), 14, &[0x46]));
}

#[test]
fn tagged_and_malformed_frames_stay_with_the_kernel() {
    let mut bench = Bench::with_ports();
    bench.passes(&inserted(&datagram(0), 12, &[0x81, 0, 0, 5]));
    for version_and_length in [0x40, 0x44, 0x55, 0x4f] {
        bench.passes(&overwritten(&datagram(0), 14, &[version_and_length]));
    }
    for length in 14..42 {
        bench.passes(&datagram(0)[..length]);
    }
}

#[test]
fn a_group_can_be_steered_only_exclusively() {
    let mut bench = Bench::new();
    let group = port(Protocol::Udp, Ipv4Addr::new(239, 1, 1, 1));
    assert!(bench.driver.device.steer(&group, QueueId::FIRST).is_err());
    bench
        .driver
        .device
        .steer_exclusively(&group, QueueId::FIRST)
        .unwrap();
    let frame = frame(UDP, "198.18.0.2:9", "239.1.1.1:7000");
    bench.takes(&overwritten(&frame, 0, &[1, 0, 0x5e, 1, 1, 1]));
}

#[test]
fn a_frame_for_another_mac_address_is_dropped_until_that_is_ours() {
    let mut bench = Bench::with_ports();
    let foreign = overwritten(&datagram(0), 5, &[7]);
    bench.far.send(&foreign);
    bench.takes(&datagram(0));
    assert_eq!(bench.driver.queue.counters().receive_errors, 1);

    ip("link set eth0 address 02:00:00:00:00:07");
    bench.far.send(&foreign);
    crate::wait_until(|| bench.driver.queue.receive(1, &mut |_| {}) == Ok(1));
}

#[test]
fn a_flow_that_no_frame_can_have_is_refused() {
    let mut bench = Bench::new();
    let mixed = Flow {
        remote: "[2001:db8::2]:9".parse().ok(),
        ..port(Protocol::Tcp, bench.lab.near.ipv4())
    };
    for flow in [mixed, port(Protocol::Tcp, Ipv4Addr::UNSPECIFIED)] {
        let error = bench
            .driver
            .device
            .steer(&flow, QueueId::FIRST)
            .unwrap_err();
        assert_eq!(error.errno, rustix::io::Errno::INVAL);
    }
}
