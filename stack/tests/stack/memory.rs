//! What the stack allocates, counted for each thread so that tests can run side by side.

use sidewire_stack::{
    Busy, Config, DatagramHeader, DropReason, Path, ReceiveMode, Route, Stack, TcpOptions, Wire,
};
use sidewire_stack_harness::script::{CONNECTION, OFFER, Script};
use sidewire_stack_harness::{binding, packet};
use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::io::{IoSlice, IoSliceMut};
use std::time::Duration;

thread_local! {
    static ALLOCATIONS: Cell<usize> = const { Cell::new(0) };
    static LIVE_BYTES: Cell<isize> = const { Cell::new(0) };
}

/// How much of the heap `value` holds.
pub(crate) fn freed_by_dropping<T>(value: T) -> isize {
    let before = LIVE_BYTES.get();
    drop(value);
    before - LIVE_BYTES.get()
}

struct Counting;

#[global_allocator]
static ALLOCATOR: Counting = Counting;

// SAFETY: every request goes to the system's allocator unchanged.
unsafe impl GlobalAlloc for Counting {
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        ALLOCATIONS.set(ALLOCATIONS.get() + 1);
        LIVE_BYTES.set(LIVE_BYTES.get() + layout.size() as isize);
        // SAFETY: the caller keeps `alloc`'s contract.
        unsafe { System.alloc(layout) }
    }

    unsafe fn dealloc(&self, pointer: *mut u8, layout: Layout) {
        LIVE_BYTES.set(LIVE_BYTES.get() - layout.size() as isize);
        // SAFETY: the caller keeps `dealloc`'s contract.
        unsafe { System.dealloc(pointer, layout) }
    }
}

/// Counts packets, in a frame that it reuses.
struct Sink(usize);

impl Wire for Sink {
    fn path(&mut self, _: &mut Route) -> Path {
        Path {
            mtu: 1500,
            checksum_offload: false,
        }
    }

    fn send(
        &mut self,
        _: &mut Route,
        length: usize,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<(), Busy> {
        self.0 += 1;
        write(&mut [0; 1500][..length]);
        Ok(())
    }
}

/// Takes each packet, lets `answer` reply, and counts the allocations of it all.
fn allocations(
    script: &mut Script,
    packets: &[Vec<u8>],
    mut answer: impl FnMut(&mut Script, &mut Sink),
) -> usize {
    let (before, mut sink) = (ALLOCATIONS.get(), Sink(0));
    for packet in packets {
        script.now = script.now + Duration::from_millis(1);
        script.deliver(packet);
        script.stack.handle_timeouts(script.now);
        assert!(script.stack.poll_event().is_some());
        answer(script, &mut sink);
        script.stack.transmit(script.now, &mut sink);
    }
    assert_eq!(sink.0, packets.len());
    ALLOCATIONS.get() - before
}

#[test]
fn a_tcp_echo_allocates_nothing_from_the_first_message_on() {
    let mut script = Script::established();
    let request = |seq| script.packet(&format!("P. {seq}:{} ack {seq}", seq + 64));
    let packets: Vec<_> = (1..200_000).step_by(64).map(request).collect();
    let count = allocations(&mut script, &packets, |script, sink| {
        let (id, mut bytes) = (script.id(), [0; 64]);
        let received = script.receive(&mut [IoSliceMut::new(&mut bytes)], 0, ReceiveMode::Consume);
        let sent = script
            .stack
            .send(script.now, id, &[IoSlice::new(&bytes)], 0, false, sink);
        assert_eq!((received, sent), (Ok(64), Ok(64)));
    });
    assert_eq!(count, 0);
}

#[test]
fn a_udp_echo_allocates_nothing() {
    let mut script = Script::new();
    let id = script.stack.bind_datagram(binding("0.0.0.0:7"), CONNECTION);
    let packets = vec![packet::udp("10.0.0.2:9", "10.0.0.1:7", &[1; 64]); 1000];
    let count = allocations(&mut script, &packets, |script, sink| {
        let mut bytes = [0; 64];
        let got = script
            .stack
            .receive_datagram(id, &mut [IoSliceMut::new(&mut bytes)], false)
            .unwrap();
        let mut route = Route {
            source: got.destination,
            destination: got.source.ip(),
            interface: None,
            tos: 0,
            ports: None,
            hint: 0,
        };
        let header = DatagramHeader {
            source_port: 7,
            destination_port: 9,
            ttl: 64,
            dont_fragment: true,
        };
        script
            .stack
            .send_datagram(&mut route, header, &[IoSlice::new(&bytes)], sink)
            .unwrap();
    });
    assert_eq!(count, 0);
}

/// Opens a connection that carries 60 kB each way, out of order, and then falls idle.
fn carry_traffic(mut script: Script, port: u16) -> Script {
    script.peer.address.set_port(port);
    let mut script = script.connecting(&TcpOptions::default()).answered(OFFER);
    script.write(60_000);
    for ack in [10_001, 30_001, 60_001] {
        script.inject(&format!(". 1 ack {ack}"));
        script.sent();
    }
    script.inject(". 30001:60001 ack 60001");
    script.inject(". 1:30001 ack 60001");
    assert_eq!(script.read(60_000), Ok(60_000));
    script.wait(1000);
    script.sent();
    script
}

#[test]
fn an_idle_connection_shrinks_to_16_kib_and_a_finished_one_to_nothing() {
    let script = Script::new();
    let before = LIVE_BYTES.get();
    let mut script = (1..=100).fold(script, carry_traffic);
    let each = (LIVE_BYTES.get() - before) / 100;
    println!("{each} bytes for each idle connection");
    assert!(each <= 16 << 10);
    assert_eq!(script.stack.next_deadline(), None);

    let before = LIVE_BYTES.get();
    for port in 101..=200 {
        script = carry_traffic(script, port);
        script.inject("R 60001");
        script.close();
    }
    assert!(LIVE_BYTES.get() - before < 1000);
}

#[test]
fn a_syn_flood_is_bounded_by_the_backlog() {
    let mut script = Script::new().listening(128, &TcpOptions::default());
    let before = LIVE_BYTES.get();
    for index in 0..100_000 {
        script
            .peer
            .address
            .set_ip(std::net::Ipv4Addr::from_bits(0x0b00_0000 + index).into());
        script.inject("S 0");
    }
    assert!(LIVE_BYTES.get() - before < 512 << 10);
}

#[test]
fn retransmissions_to_a_peer_without_sack_leave_nothing_behind() {
    let mut script = Script::new()
        .connecting(&TcpOptions::default())
        .answered("mss 1000");
    script.write(10);
    script.sent();
    let before = LIVE_BYTES.get();
    for _ in 0..1000 {
        script.inject(". 1 ack 1 win 0");
        script.exchange(". 1 ack 1", &["P. 1:11 ack 1"]);
    }
    assert!(LIVE_BYTES.get() - before < 1000);
}

#[test]
fn at_the_limit_on_memory_buffers_stay_small_and_the_window_closes() {
    let mut script = Script::new();
    let config = Config {
        may_grow: |_| false,
        ..Config::default()
    };
    script.stack = Stack::new(config, script.now);
    let mut script = script.connecting(&TcpOptions::default()).answered(OFFER);
    script.exchange(". 1:16001 ack 1", &[". 1 ack 16001"]);
    script.inject(". 16001:32001 ack 1");
    script.exchange(". 32001:33001 ack 1", &[". 1 ack 32001"]);
    assert_eq!(script.last_segment().window_len, 0);
    assert_eq!(script.dropped(DropReason::MemoryLimit), 1);

    assert_eq!(script.read(99_000), Ok(32_000));
    script.expect(&[". 1 ack 32001"]);
    assert_ne!(script.last_segment().window_len, 0);
    script.inject(". 32001:92001 ack 1");
    assert_eq!(script.read(99_000), Ok(60_000));
    assert_eq!(script.try_write(99_000, false), Ok(16_384));
}
