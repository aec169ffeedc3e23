//! The receive queue's rules, and the completion channel's.

#![allow(clippy::undocumented_unsafe_blocks)]

use std::net::UdpSocket;

use rdma_sys::ibv_qp_state::{IBV_QPS_ERR, IBV_QPS_INIT, IBV_QPS_RTR};
use rdma_sys::ibv_wc_status::{
    IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR,
};
use rdma_sys::{ibv_req_notify_cq, ibv_sge, ibv_wc_flags};
use rustix::io::Errno;

use crate::bench::{
    Bench, DEPTH, PORT, frame_of, next_completion, poll, register, slot_of, statuses,
};

fn next_payload_byte(bench: &Bench) -> u8 {
    frame_of(&next_completion(bench.receives))[42]
}

#[test]
fn receives_count_from_rtr() {
    let bench = Bench::new(DEPTH);
    bench.enter(&[IBV_QPS_INIT]);
    bench.create_flow(|_| ()).unwrap();
    bench.post_receive(bench.slot(0)).unwrap();
    bench.arrive(&[1]);
    bench.enter(&[IBV_QPS_RTR]);
    bench.arrive(&[2]);
    assert_eq!(next_payload_byte(&bench), 2);
}

#[test]
fn a_frame_with_no_receive_posted_is_dropped() {
    let bench = Bench::ready();
    bench.arrive(&[1]);
    bench.post_receive(bench.slot(0)).unwrap();
    bench.arrive(&[2]);
    bench.arrive(&[3]);
    assert_eq!(next_payload_byte(&bench), 2);
    assert_eq!(statuses(bench.receives), []);
    assert_eq!(bench.drops().out_of_buffer, 2);
}

#[test]
fn a_slot_is_free_only_once_its_completion_is_polled() {
    let bench = Bench::ready();
    (0..DEPTH as usize).for_each(|index| bench.post_receive(bench.slot(index)).unwrap());
    bench.arrive(&[1]);
    assert_eq!(bench.post_receive(bench.slot(9)), Err(Errno::NOMEM));
    next_completion(bench.receives);
    assert_eq!(bench.post_receive(bench.slot(9)), Ok(()));
}

#[test]
fn a_short_or_read_only_buffer_stops_the_queue_pair() {
    for status in [IBV_WC_LOC_LEN_ERR, IBV_WC_LOC_PROT_ERR] {
        let bench = Bench::ready();
        let buffer = match status {
            IBV_WC_LOC_LEN_ERR => ibv_sge {
                length: 141,
                ..bench.slot(0)
            },
            _ => slot_of(register(bench.domain, false), 0),
        };
        bench.post_receive(buffer).unwrap();
        bench.post_receive(bench.slot(1)).unwrap();
        bench.arrive(&[0; 100]);
        assert_eq!(statuses(bench.receives), [status, IBV_WC_WR_FLUSH_ERR]);
    }
}

#[test]
fn more_receives_than_the_completion_queue_holds_can_ruin_it() {
    let bench = Bench::ready_with(3);
    for index in 0..4 {
        bench.post_receive(bench.slot(index)).unwrap();
        bench.arrive(&[0]);
    }
    assert_eq!(poll(bench.receives).err(), Some(Errno::OVERFLOW));
}

#[test]
fn a_short_frame_arrives_padded() {
    let bench = Bench::ready();
    bench.datagram(0, &[0xee; 64]);
    bench.post_receive(bench.slot(0)).unwrap();
    bench.arrive(&[9]);
    let entry = next_completion(bench.receives);
    assert_eq!(frame_of(&entry)[42..], [&[9][..], &[0; 17]].concat());
}

#[test]
fn only_ipv4_has_its_checksums_vouched_for() {
    let bench = Bench::ready();
    bench
        .create_flow(|rule| rule.attribute.num_of_specs = 1)
        .unwrap();
    let (near, far) = (&bench.lab.near, &bench.lab.far);
    let ipv6 = far.run(|| UdpSocket::bind((far.ipv6(), 0))).unwrap();
    (0..2).for_each(|index| bench.post_receive(bench.slot(index)).unwrap());
    bench.peer.send(&[4]).unwrap();
    assert_eq!(
        next_completion(bench.receives).wc_flags,
        ibv_wc_flags::IBV_WC_IP_CSUM_OK.0
    );
    ipv6.send_to(&[6], (near.ipv6(), PORT)).unwrap();
    assert_eq!(next_completion(bench.receives).wc_flags, 0);
}

#[test]
fn the_channel_fires_once_for_each_request() {
    let bench = Bench::ready();
    (0..4).for_each(|index| bench.post_receive(bench.slot(index)).unwrap());
    bench.arrive(&[1]);
    assert_eq!(bench.cq_event(), Err(Errno::AGAIN), "it was never armed");
    assert_eq!(statuses(bench.receives), [IBV_WC_SUCCESS]);
    unsafe { ibv_req_notify_cq(bench.receives, 0) };
    assert_eq!(bench.cq_event(), Err(Errno::AGAIN), "nothing has come");
    bench.arrive(&[2]);
    assert_eq!(bench.cq_event(), Ok(bench.receives));
    bench.arrive(&[3]);
    assert_eq!(
        bench.cq_event(),
        Err(Errno::AGAIN),
        "it was not armed again"
    );
}

#[test]
fn the_error_state_flushes_the_receives_and_fires_the_channel() {
    let bench = Bench::ready();
    bench.post_receive(bench.slot(0)).unwrap();
    unsafe { ibv_req_notify_cq(bench.receives, 0) };
    bench.enter(&[IBV_QPS_ERR]);
    assert_eq!(bench.cq_event(), Ok(bench.receives));
    assert_eq!(statuses(bench.receives), [IBV_WC_WR_FLUSH_ERR]);
}
