//! The send queue's rules.

#![allow(clippy::undocumented_unsafe_blocks)]

use rdma_sys::ibv_qp_state::{IBV_QPS_INIT, IBV_QPS_RTR};
use rdma_sys::ibv_wc_status::{IBV_WC_LOC_PROT_ERR, IBV_WC_SUCCESS, IBV_WC_WR_FLUSH_ERR};
use rdma_sys::{ibv_event_type, ibv_post_send, ibv_send_flags, ibv_sge, ibv_wr_opcode, tso_t};
use rustix::io::Errno;
use sidewire_drivers::softnic::ENTRY_POINTS as VERBS;

use crate::bench::{
    Bench, DEPTH, INLINE, PLAIN, SIGNALLED, SLOT, outcome, poll, register, send_request, slot_of,
    statuses,
};

#[test]
fn nothing_is_sent_before_rts() {
    let bench = Bench::new(DEPTH);
    bench.enter(&[IBV_QPS_INIT, IBV_QPS_RTR]);
    assert_eq!(
        bench.send(bench.datagram(0, &[0; 64]), PLAIN),
        Err(Errno::INVAL)
    );
}

#[test]
fn with_no_send_signalled_the_queue_stays_full() {
    let bench = Bench::ready();
    let frame = bench.datagram(0, &[0; 64]);
    (0..DEPTH).for_each(|_| bench.send(frame, PLAIN).unwrap());
    assert_eq!(statuses(bench.sends), []);
    assert_eq!(bench.send(frame, SIGNALLED), Err(Errno::NOMEM));
}

#[test]
fn polling_a_completion_frees_the_slots_up_to_it() {
    let bench = Bench::ready();
    let frame = bench.datagram(0, &[0; 64]);
    (0..DEPTH).for_each(|number| {
        bench
            .send(frame, if number == 2 { SIGNALLED } else { PLAIN })
            .unwrap()
    });
    assert_eq!(bench.send(frame, PLAIN), Err(Errno::NOMEM));
    assert_eq!(statuses(bench.sends), [IBV_WC_SUCCESS]);
    assert_eq!(
        [(); 4].map(|()| bench.send(frame, PLAIN)),
        [Ok(()), Ok(()), Ok(()), Err(Errno::NOMEM)]
    );
}

#[test]
fn inline_data_needs_no_key_but_must_fit_the_grant() {
    let bench = Bench::ready();
    let longest = bench.granted.max_inline_data as usize - 42;
    let unkeyed = |length| ibv_sge {
        lkey: 0,
        ..bench.datagram(0, &vec![1; length])
    };
    assert_eq!(bench.send(unkeyed(longest + 1), INLINE), Err(Errno::NOMEM));
    assert_eq!(bench.send(unkeyed(longest), INLINE), Ok(()));
    assert_eq!(bench.peer_reads().len(), longest);
}

#[test]
fn a_burst_needs_a_queue_pair_that_was_made_for_its_headers() {
    let bench = Bench::ready();
    let (mut payload, mut headers) = (bench.slot(0), [0_u8; 54]);
    let mut request = send_request(&mut payload, ibv_send_flags::IBV_SEND_IP_CSUM);
    request.opcode = ibv_wr_opcode::IBV_WR_TSO;
    request.bind_mw_tso_union.tso = tso_t {
        hdr: headers.as_mut_ptr().cast(),
        hdr_sz: 54,
        mss: 100,
    };
    let code = unsafe { ibv_post_send(bench.pair, &mut request, &mut std::ptr::null_mut()) };
    assert_eq!(outcome(code), Err(Errno::INVAL));
}

#[test]
fn a_chain_stops_at_the_request_that_is_refused() {
    let bench = Bench::ready();
    let mut frame = bench.datagram(0, &[5; 64]);
    let [mut first, mut second] = [(); 2].map(|()| send_request(&mut frame, PLAIN));
    second.opcode = ibv_wr_opcode::IBV_WR_RDMA_WRITE;
    first.next = &mut second;
    let mut refused = std::ptr::null_mut();
    assert_eq!(
        outcome(unsafe { ibv_post_send(bench.pair, &mut first, &mut refused) }),
        Err(Errno::INVAL)
    );
    assert_eq!(refused, first.next);
    assert_eq!(bench.peer_reads(), [5; 64]);
}

#[test]
fn a_buffer_outside_its_region_stops_the_queue_pair() {
    let cases: [fn(&Bench) -> ibv_sge; 4] = [
        |bench| ibv_sge {
            lkey: bench.slot(0).lkey + 1,
            ..bench.slot(0)
        },
        |bench| ibv_sge {
            length: SLOT as u32 + 1,
            ..bench.slot(15)
        },
        |bench| {
            slot_of(
                register(unsafe { (VERBS.alloc_pd)(bench.context) }, true),
                0,
            )
        },
        |bench| {
            let region = register(bench.domain, true);
            let stale = slot_of(region, 0);
            unsafe { (VERBS.dereg_mr)(region) };
            stale
        },
    ];
    for buffer in cases {
        let bench = Bench::ready();
        bench.post_receive(bench.slot(1)).unwrap();
        bench.send(buffer(&bench), PLAIN).unwrap();
        bench.send(bench.datagram(0, &[0; 64]), PLAIN).unwrap();
        assert_eq!(
            statuses(bench.sends),
            [IBV_WC_LOC_PROT_ERR, IBV_WC_WR_FLUSH_ERR]
        );
        assert_eq!(statuses(bench.receives), [IBV_WC_WR_FLUSH_ERR]);
    }
}

#[test]
fn a_runt_or_a_giant_completes_and_is_lost() {
    let bench = Bench::ready();
    assert_eq!(
        bench.send(
            ibv_sge {
                length: 17,
                ..bench.slot(0)
            },
            PLAIN
        ),
        Err(Errno::INVAL)
    );
    for (slot, payload) in [17, 1473, 18].into_iter().enumerate() {
        bench
            .send(bench.datagram(slot, &vec![0; payload]), SIGNALLED)
            .unwrap();
    }
    assert_eq!(statuses(bench.sends), [IBV_WC_SUCCESS; 3]);
    assert_eq!(bench.peer_reads().len(), 18);
    assert_eq!(bench.drops().transmit_errors, 2);
}

#[test]
fn a_buffer_is_the_devices_until_its_completion_unless_it_is_inline() {
    let bench = Bench::ready();
    for (flags, spoiled) in [(SIGNALLED | INLINE, 0), (SIGNALLED, 1)] {
        bench.send(bench.datagram(0, &[1; 64]), flags).unwrap();
        bench.datagram(0, &[2; 65]);
        assert_eq!(statuses(bench.sends), [IBV_WC_SUCCESS]);
        assert_eq!(bench.drops().transmit_errors, spoiled);
    }
}

#[test]
fn an_overrun_ruins_the_completion_queue() {
    let bench = Bench::ready_with(3);
    (0..4).for_each(|_| bench.send(bench.datagram(0, &[0; 64]), SIGNALLED).unwrap());
    assert_eq!(
        [(); 2].map(|()| poll(bench.sends).err()),
        [Some(Errno::OVERFLOW); 2]
    );
    assert_eq!(bench.async_event(), ibv_event_type::IBV_EVENT_CQ_ERR as u32);
}
