//! Making, changing and destroying objects.

#![allow(clippy::undocumented_unsafe_blocks)]

use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS};
use rdma_sys::{
    ibv_end_poll, ibv_poll_cq_attr, ibv_qp_attr_mask as Mask, ibv_req_notify_cq, ibv_start_poll,
};
use rustix::io::Errno;
use rustix::thread::CapabilitySet;
use sidewire_drivers::softnic::ENTRY_POINTS as VERBS;

use crate::bench::{Bench, DEPTH, SIGNALLED, give_up, made, outcome};

#[test]
fn a_queue_pair_and_a_flow_need_net_raw_at_the_time_of_the_call() {
    let bench = Bench::ready();
    give_up(CapabilitySet::NET_RAW);
    assert_eq!(bench.create_pair(|_| ()).err(), Some(Errno::PERM));
    assert_eq!(bench.create_flow(|_| ()), Err(Errno::PERM));
    bench.send(bench.datagram(0, &[7; 64]), SIGNALLED).unwrap();
    assert_eq!(bench.peer_reads(), [7; 64], "what exists keeps working");
}

#[test]
fn limits_are_rounded_up_or_refused() {
    let bench = Bench::new(DEPTH);
    let (_, granted) = bench
        .create_pair(|asked| asked.cap.max_send_wr = 100)
        .unwrap();
    assert_eq!((granted.max_send_wr, granted.max_inline_data), (128, 140));
    assert_eq!(
        bench
            .create_pair(|asked| asked.cap.max_inline_data = 1000)
            .err(),
        Some(Errno::INVAL)
    );
    assert_eq!(
        bench
            .create_pair(|asked| asked.cap.max_recv_wr = 1 << 16)
            .err(),
        Some(Errno::INVAL)
    );
    assert_eq!(bench.create_queue(0, 0), Err(Errno::INVAL));
}

#[test]
fn each_state_follows_the_last_and_takes_just_its_attributes() {
    let bench = Bench::new(DEPTH);
    let (port, key) = (Mask::IBV_QP_PORT.0, Mask::IBV_QP_PKEY_INDEX.0);
    for (state, extra, number) in [
        (IBV_QPS_RTR, 0, 1),
        (IBV_QPS_INIT, 0, 1),
        (IBV_QPS_INIT, port | key, 1),
        (IBV_QPS_INIT, port, 2),
    ] {
        assert_eq!(bench.modify(state, extra, number), Err(Errno::INVAL));
    }
    bench.enter(&[IBV_QPS_INIT]);
    assert_eq!(bench.modify(IBV_QPS_RTS, 0, 1), Err(Errno::INVAL));
    assert_eq!(bench.modify(IBV_QPS_RTR, port, 1), Err(Errno::INVAL));
    bench.enter(&[IBV_QPS_RTR, IBV_QPS_RTS]);
}

#[test]
fn only_mapped_memory_can_be_registered() {
    let bench = Bench::new(DEPTH);
    let nowhere = std::ptr::without_provenance_mut(4096);
    assert_eq!(
        made(unsafe { (VERBS.reg_mr)(bench.domain, nowhere, 64, 0) }),
        Err(Errno::FAULT)
    );
}

#[test]
fn an_object_in_use_cannot_be_destroyed() {
    let bench = Bench::new(DEPTH);
    let flow = bench.create_flow(|_| ()).unwrap();
    unsafe {
        assert_eq!(outcome((VERBS.destroy_qp)(bench.pair)), Err(Errno::BUSY));
        assert_eq!(outcome((VERBS.destroy_cq)(bench.sends)), Err(Errno::BUSY));
        assert_eq!(
            outcome((VERBS.destroy_comp_channel)(bench.channel)),
            Err(Errno::BUSY)
        );
        assert_eq!(outcome((VERBS.dealloc_pd)(bench.domain)), Err(Errno::BUSY));
        let in_order = [
            bench.extended().ibv_destroy_flow.unwrap()(flow),
            (VERBS.destroy_qp)(bench.pair),
            (VERBS.destroy_cq)(bench.sends),
            (VERBS.destroy_cq)(bench.receives),
            (VERBS.destroy_comp_channel)(bench.channel),
            (VERBS.dereg_mr)(bench.region),
            (VERBS.dealloc_pd)(bench.domain),
            (VERBS.close_device)(bench.context),
        ];
        assert_eq!(in_order, [0; 8]);
    }
}

/// libibverbs would wait for ever.
#[test]
fn a_queue_cannot_be_destroyed_before_its_events_are_acknowledged() {
    let bench = Bench::new(DEPTH);
    bench.enter(&[IBV_QPS_INIT, IBV_QPS_RTR, IBV_QPS_RTS]);
    unsafe {
        ibv_req_notify_cq(bench.sends, 0);
        bench.send(bench.datagram(0, &[0; 64]), SIGNALLED).unwrap();
        assert_eq!(bench.cq_event(), Ok(bench.sends));
        assert_eq!((VERBS.destroy_qp)(bench.pair), 0);
        assert_eq!(outcome((VERBS.destroy_cq)(bench.sends)), Err(Errno::DEADLK));
        (VERBS.ack_cq_events)(bench.sends, 1);
        assert_eq!((VERBS.destroy_cq)(bench.sends), 0);
    }
}

/// An mlx5 would wait for its own lock.
#[test]
fn a_batch_of_polling_ends_before_the_next_starts() {
    let bench = Bench::ready();
    let start = || {
        outcome(unsafe {
            ibv_start_poll(bench.sends.cast(), &mut ibv_poll_cq_attr { comp_mask: 0 })
        })
    };
    bench.send(bench.datagram(0, &[0; 64]), SIGNALLED).unwrap();
    assert_eq!([start(), start()], [Ok(()), Err(Errno::DEADLK)]);
    unsafe { ibv_end_poll(bench.sends.cast()) };
    assert_eq!(start(), Err(Errno::NOENT));
}

#[test]
fn a_field_that_was_not_asked_for_has_no_reader() {
    let bench = Bench::new(DEPTH);
    let has_length = |fields| unsafe {
        (*bench.create_queue(DEPTH, fields).unwrap())
            .read_byte_len
            .is_some()
    };
    assert_eq!([has_length(0), has_length(1)], [false, true]);
}
