//! The rules for flows.

use std::net::UdpSocket;

use rdma_sys::ibv_flow_flags;
use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR};
use rustix::io::Errno;

use crate::bench::{Bench, DEPTH, PORT, Rule, TIMEOUT, statuses};

#[test]
fn a_malformed_flow_is_refused() {
    type Change = fn(&mut Rule);
    let cases: [(&str, Change, Errno); 9] = [
        ("priority", |rule| rule.attribute.priority = 8, Errno::NOMEM),
        ("port", |rule| rule.attribute.port = 2, Errno::INVAL),
        ("flags", |rule| rule.attribute.flags = 1, Errno::INVAL),
        (
            "comp_mask",
            |rule| rule.attribute.comp_mask = 1,
            Errno::INVAL,
        ),
        ("size", |rule| rule.ipv4.size = 20, Errno::INVAL),
        ("type", |rule| rule.udp.type_ = 0, Errno::INVAL),
        (
            "IPv4 in IPv6's type",
            |rule| {
                (rule.ethernet.val.ether_type, rule.ethernet.mask.ether_type) =
                    (0x86dd_u16.to_be(), !0)
            },
            Errno::INVAL,
        ),
        (
            "part of a field",
            |rule| rule.udp.mask.dst_port = 0x00ff,
            Errno::OPNOTSUPP,
        ),
        (
            "VLAN",
            |rule| rule.ethernet.mask.vlan_tag = !0,
            Errno::OPNOTSUPP,
        ),
    ];
    let bench = Bench::new(DEPTH);
    for (name, change, errno) in cases {
        assert_eq!(bench.create_flow(change), Err(errno), "{name}");
    }
    assert!(
        bench
            .create_flow(|rule| rule.attribute.priority = 7)
            .is_ok()
    );
}

/// Whether a datagram to `PORT` reaches the queue pair, and whether the kernel.
fn takers(change: fn(&mut Rule)) -> (bool, bool) {
    let bench = Bench::new(DEPTH);
    bench.enter(&[IBV_QPS_INIT, IBV_QPS_RTR]);
    bench.create_flow(change).unwrap();
    bench.post_receive(bench.slot(0)).unwrap();
    let listener = UdpSocket::bind((bench.lab.near.ipv4(), PORT)).unwrap();
    listener.set_read_timeout(Some(TIMEOUT)).unwrap();
    bench.arrive(&[0]);
    listener.set_nonblocking(true).unwrap();
    (
        !statuses(bench.receives).is_empty(),
        listener.recv(&mut [0]).is_ok(),
    )
}

#[test]
fn a_match_takes_the_frame_from_the_kernel() {
    assert_eq!(takers(|_| ()), (true, false));
}

#[test]
fn dont_trap_leaves_the_kernel_its_copy() {
    assert_eq!(
        takers(|rule| rule.attribute.flags = ibv_flow_flags::IBV_FLOW_ATTR_FLAGS_DONT_TRAP.0),
        (true, true)
    );
}

#[test]
fn values_are_big_endian() {
    assert_eq!(
        takers(|rule| rule.udp.val.dst_port = PORT.to_le()),
        (false, true)
    );
    assert_eq!(
        takers(|rule| rule.ipv4.val.dst_ip = rule.ipv4.val.dst_ip.swap_bytes()),
        (false, true)
    );
}

#[test]
fn the_ethernet_address_must_match_too() {
    assert_eq!(
        takers(|rule| rule.ethernet.val.dst_mac[5] ^= 8),
        (false, true)
    );
}
