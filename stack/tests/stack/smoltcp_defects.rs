//! Faults of smoltcp 0.14's socket. Each test shows one on a bare socket and then its absence from
//! the stack, so that after an upgrade a failing first half names a guard that can go.

use sidewire_stack::TcpState;
use sidewire_stack_harness::notation::{self, End};
use sidewire_stack_harness::script::{OFFER, Script};
use sidewire_stack_harness::{byte_at, packet};
use smoltcp::iface::{Config, Interface, SocketHandle, SocketSet};
use smoltcp::phy::{Device, Loopback, Medium, RxToken, TxToken};
use smoltcp::socket::tcp::{RecvError, Socket, SocketBuffer, State};
use smoltcp::time::{Duration, Instant};
use smoltcp::wire::HardwareAddress;
use std::net::Shutdown;
use std::panic::{AssertUnwindSafe, catch_unwind};

/// An accepted smoltcp socket with nothing around it.
struct Bare {
    interface: Interface,
    device: Loopback,
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    now: Instant,
    local: End,
    peer: End,
}

impl Bare {
    fn established(receive_buffer: usize) -> Self {
        let mut device = Loopback::new(Medium::Ip);
        let mut interface =
            Interface::new(Config::new(HardwareAddress::Ip), &mut device, Instant::ZERO);
        interface.set_any_ip(true);
        let buffer = |size| SocketBuffer::new(vec![0; size]);
        let mut socket = Socket::new(buffer(receive_buffer), buffer(4096));
        socket.set_ack_delay(None);
        socket.listen(80).unwrap();
        let mut sockets = SocketSet::new(Vec::new());
        let Script { local, peer, .. } = Script::new();
        let handle = sockets.add(socket);
        let mut bare = Self {
            interface,
            device,
            sockets,
            handle,
            now: Instant::ZERO,
            local,
            peer,
        };
        assert_eq!(bare.exchange(&format!("S 0 {OFFER}")), ["S. 0 ack 1"]);
        bare.inject(". 1 ack 1");
        bare
    }

    fn socket(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }

    fn write(&mut self, length: usize) {
        let bytes: Vec<u8> = (0..length).map(byte_at).collect();
        self.socket().send_slice(&bytes).unwrap();
    }

    fn inject(&mut self, segment: &str) {
        let packet = notation::build(segment, self.peer, self.local);
        let token = self.device.transmit(self.now).unwrap();
        token.consume(packet.len(), |room| room.copy_from_slice(&packet));
        self.interface
            .poll_ingress_single(self.now, &mut self.device, &mut self.sockets);
    }

    /// What the socket sends when it is polled once, `seconds` later.
    fn after(&mut self, seconds: u64) -> Vec<String> {
        self.now += Duration::from_secs(seconds);
        self.interface
            .poll_egress(self.now, &mut self.device, &mut self.sockets);
        let mut sent = Vec::new();
        while let Some((token, _)) = self.device.receive(self.now) {
            let mut packet = token.consume(<[u8]>::to_vec);
            // smoltcp's loopback device leaves the checksums out.
            packet::seal(&mut packet);
            let segment = notation::parse(&packet);
            if segment.max_seg_size.is_some() {
                self.local.initial = segment.seq_number.0 as u32;
            }
            sent.push(notation::describe(&packet, self.local, self.peer));
        }
        sent
    }

    fn exchange(&mut self, segment: &str) -> Vec<String> {
        self.inject(segment);
        self.after(0)
    }

    fn has_timer(&mut self) -> bool {
        self.interface.poll_at(self.now, &self.sockets).is_some()
    }
}

#[test]
fn data_past_the_first_window_does_not_panic() {
    let segments = [". 1:60001 ack 1", ". 60001:120001 ack 1"];
    let mut bare = Bare::established(65_536);
    assert!(catch_unwind(AssertUnwindSafe(|| segments.map(|it| bare.inject(it)))).is_err());

    let mut script = Script::established();
    segments.iter().for_each(|segment| script.inject(segment));
    assert_eq!(script.read(200_000), Ok(98_304));
}

#[test]
fn a_window_update_is_heard_after_both_ends_have_closed() {
    let mut bare = Bare::established(4096);
    bare.exchange("F. 1 ack 1 win 0");
    bare.write(10);
    bare.socket().close();
    assert!(
        !bare
            .exchange(". 2 ack 1")
            .iter()
            .any(|it| it.contains("1:11"))
    );

    let mut script = Script::established();
    script.exchange("F. 1 ack 1 win 0", &[". 1 ack 2"]);
    script.write(10);
    script.close();
    script.exchange(". 2 ack 1", &["FP. 1:11 ack 2"]);
}

#[test]
fn acks_keep_their_sequence_number_after_a_timeout() {
    let mut bare = Bare::established(4096);
    bare.write(2000);
    bare.after(0);
    bare.after(0);
    assert_eq!(bare.after(2), [". 1:1001 ack 1"]);
    bare.inject(". 11:21 ack 1");
    assert_eq!(bare.after(0)[0], ". 1001 ack 1 sack 11:21");

    let mut script = Script::established();
    script.write(2000);
    script.wait(2000);
    script.sent();
    script.exchange(". 11:21 ack 1", &[". 2001 ack 1 sack 11:21"]);
}

#[test]
fn a_window_that_closes_on_data_in_flight_does_not_lose_the_timer() {
    let mut bare = Bare::established(4096);
    bare.write(1000);
    bare.after(0);
    bare.exchange(". 1 ack 1 win 0");
    bare.after(2);
    assert!(!bare.has_timer());

    let mut script = Script::established();
    script.write(1000);
    for _ in 0..30 {
        script.inject(". 1 ack 1 win 0");
        script.wait(120_000);
        assert_eq!(script.sent().last().unwrap(), "P. 1:1001 ack 1");
    }
    script.exchange(". 1 ack 1", &["P. 1:1001 ack 1"]);
}

#[test]
fn duplicate_acks_do_not_lose_the_timer_of_a_lone_fin() {
    let mut bare = Bare::established(4096);
    bare.socket().close();
    bare.after(0);
    (0..3).for_each(|_| drop(bare.exchange(". 1 ack 1")));
    assert!(!bare.has_timer());

    let mut script = Script::established();
    script.close();
    script.sent();
    (0..4).for_each(|_| script.exchange(". 1 ack 1", &[]));
    script.expect_after(70, &["F. 1 ack 1"]);
}

#[test]
fn data_with_an_old_ack_is_taken() {
    let mut bare = Bare::established(4096);
    bare.write(10);
    bare.after(0);
    bare.exchange(". 1 ack 11");
    bare.exchange("P. 1:6 ack 1");
    assert_eq!(bare.socket().recv_queue(), 0);

    let mut script = Script::established();
    script.write(10);
    script.inject(". 1 ack 11");
    script.inject("P. 1:6 ack 1");
    assert_eq!(script.read(9), Ok(5));
}

#[test]
fn the_fin_of_a_segment_cut_by_the_window_is_not_taken() {
    let mut bare = Bare::established(3000);
    bare.exchange("F. 1:3501 ack 1");
    assert_eq!(bare.socket().recv_slice(&mut [0; 4000]), Ok(3000));
    assert_eq!(
        bare.socket().recv_slice(&mut [0; 4000]),
        Err(RecvError::Finished)
    );

    let mut script = Script::established_with(|it| it.receive_buffer = Some(4000));
    script.exchange("F. 1:3501 ack 1", &[". 1 ack 3001"]);
    assert_eq!(
        (script.read(4000), script.state()),
        (Ok(3000), TcpState::Established)
    );
    script.sent();
    script.exchange("F. 3001:3501 ack 1", &[". 1 ack 3502"]);
    assert_eq!((script.read(4000), script.read(1)), (Ok(500), Ok(0)));
}

#[test]
fn unread_bytes_outlive_time_wait() {
    let mut bare = Bare::established(4096);
    bare.socket().close();
    bare.after(0);
    bare.exchange("F. 1:11 ack 2");
    bare.after(100);
    assert_eq!(bare.socket().recv_queue(), 0);

    let mut script = Script::established().fin_wait_2();
    script.inject("F. 1:11 ack 2");
    script.wait(100_000);
    assert_eq!(script.read(99), Ok(10));
}

#[test]
fn a_timeout_spares_an_idle_connection() {
    let mut bare = Bare::established(4096);
    bare.socket().set_timeout(Some(Duration::from_secs(5)));
    bare.after(100);
    assert_eq!(bare.socket().state(), State::Closed);

    let timeout = Some(std::time::Duration::from_secs(5));
    let mut script = Script::established_with(|it| it.user_timeout = timeout);
    script.wait(100_000);
    assert_eq!(script.state(), TcpState::Established);
}

#[test]
fn a_fin_that_fills_the_window_does_not_block_later_acks() {
    let mut bare = Bare::established(4096);
    bare.write(10);
    bare.after(0);
    bare.inject("F. 1:4097 ack 1");
    bare.inject(". 4098 ack 11");
    assert_eq!(bare.socket().send_queue(), 10);

    let mut script = Script::established();
    script.inject("F. 1:4097 ack 1");
    script.shutdown(Shutdown::Read).unwrap();
    script.write(10);
    script.inject(". 4098 ack 11");
    script.write(4090);
    assert_eq!(script.stack.unacknowledged(script.id()), 4090);
}
