//! One stack, one connection, and a peer whose every segment the test writes.

use super::notation::{self, End};
use super::wire::Capture;
use super::{binding, byte_at};
use sidewire_stack::{
    Arrival, Config, ConnectionId, DropReason, Event, Instant, ListenerId, Readiness, ReceiveMode,
    Stack, TcpError, TcpInfo, TcpOptions, TcpState, Token,
};
use smoltcp::wire::{TcpControl, TcpRepr};
use std::io::{IoSlice, IoSliceMut};
use std::net::Shutdown;
use std::time::Duration;

pub const LISTENER: Token = Token(1);
pub const CONNECTION: Token = Token(2);
pub const INTERFACE: u32 = 3;
/// With the notation's default window of 1000, this offers 128,000 bytes.
pub const OFFER: &str = "mss 1000 sackok shift 7";
/// The round-trip time of the handshake, in milliseconds.
pub const RTT: u64 = 10;

pub struct Script {
    pub stack: Stack,
    pub wire: Capture,
    pub now: Instant,
    pub local: End,
    pub peer: End,
    pub listener: Option<ListenerId>,
    pub id: Option<ConnectionId>,
    /// The last packet that [`Self::sent`] took.
    pub last: Vec<u8>,
    written: usize,
    read: usize,
}

/// States to start from.
impl Script {
    pub fn new() -> Self {
        Self::between("10.0.0.1:80", "10.0.0.2:5000")
    }

    pub fn between(local: &str, peer: &str) -> Self {
        let now = Instant::from_nanos(1_000_000_000_000);
        let end = |address: &str, initial| End {
            address: address.parse().unwrap(),
            initial,
        };
        Self {
            stack: Stack::new(Config::default(), now),
            wire: Capture::new(),
            now,
            local: end(local, 0),
            // The peer's numbers wrap almost at once.
            peer: end(peer, u32::MAX - 150),
            listener: None,
            id: None,
            last: Vec::new(),
            written: 0,
            read: 0,
        }
    }

    pub fn configured(change: impl FnOnce(&mut Config)) -> Self {
        let (mut script, mut config) = (Self::new(), Config::default());
        change(&mut config);
        script.stack.reconfigure(config);
        script
    }

    pub fn listening(mut self, backlog: usize, options: &TcpOptions) -> Self {
        let binding = binding("[::]:80");
        self.listener = Some(self.stack.listen(binding, backlog, options, LISTENER));
        self
    }

    pub fn connecting(mut self, options: &TcpOptions) -> Self {
        self.connect(options).unwrap();
        self.expect(&["S 0"]);
        self
    }

    /// Completes an active open with a peer that offers `offer`.
    pub fn answered(mut self, offer: &str) -> Self {
        self.wait(RTT);
        self.exchange(&format!("S. 0 ack 1 win 65535 {offer}"), &[". 1 ack 1"]);
        self.events();
        self
    }

    pub fn established() -> Self {
        Self::established_with(|_| {})
    }

    pub fn established_with(change: impl FnOnce(&mut TcpOptions)) -> Self {
        Self::new().connecting(&options(change)).answered(OFFER)
    }

    pub fn close_wait() -> Self {
        let mut script = Self::established();
        script.exchange("F. 1 ack 1", &[". 1 ack 2"]);
        script.events();
        script
    }

    pub fn fin_wait_2(mut self) -> Self {
        self.shutdown(Shutdown::Write).unwrap();
        self.expect(&["F. 1 ack 1"]);
        self.exchange(". 1 ack 2", &[]);
        self.events();
        self
    }

    pub fn time_wait(self) -> Self {
        let mut script = self.fin_wait_2();
        script.exchange("F. 1 ack 2", &[". 2 ack 2"]);
        script.close();
        script.events();
        script
    }
}

pub fn options(change: impl FnOnce(&mut TcpOptions)) -> TcpOptions {
    let mut options = TcpOptions::default();
    change(&mut options);
    options
}

/// The peer and the clock.
impl Script {
    pub fn packet(&self, segment: &str) -> Vec<u8> {
        notation::build(segment, self.peer, self.local)
    }

    pub fn deliver(&mut self, packet: &[u8]) {
        let arrival = Arrival {
            interface: INTERFACE,
            checksums_verified: false,
        };
        self.stack.handle_packet(self.now, packet, arrival);
    }

    pub fn inject(&mut self, segment: &str) {
        self.deliver(&self.packet(segment));
    }

    /// What the stack has sent since the last call.
    pub fn sent(&mut self) -> Vec<String> {
        self.stack.transmit(self.now, &mut self.wire);
        let packets = std::mem::take(&mut self.wire.packets);
        let describe = |packet: Vec<u8>| {
            let segment = notation::parse(&packet);
            if segment.control == TcpControl::Syn {
                self.local.initial = segment.seq_number.0 as u32;
            }
            self.last = packet;
            notation::describe(&self.last, self.local, self.peer)
        };
        packets.into_iter().map(describe).collect()
    }

    pub fn last_segment(&self) -> TcpRepr<'_> {
        notation::parse(&self.last)
    }

    #[track_caller]
    pub fn expect(&mut self, segments: &[&str]) {
        assert_eq!(self.sent(), segments);
    }

    #[track_caller]
    pub fn exchange(&mut self, segment: &str, answers: &[&str]) {
        self.inject(segment);
        self.expect(answers);
    }

    /// Lets `millis` pass, and runs each timer on time.
    pub fn wait(&mut self, millis: u64) {
        let end = self.now + Duration::from_millis(millis);
        while self.tick(end) {}
        self.now = end;
    }

    fn tick(&mut self, end: Instant) -> bool {
        self.stack.transmit(self.now, &mut self.wire);
        let Some(deadline) = self.stack.next_deadline().filter(|it| *it <= end) else {
            return false;
        };
        self.now = self.now.max(deadline);
        self.stack.handle_timeouts(self.now);
        true
    }

    /// Expects silence for just under `millis`, and then `segments`.
    #[track_caller]
    pub fn expect_after(&mut self, millis: u64, segments: &[&str]) {
        self.wait(millis - 1);
        self.expect(&[]);
        self.wait(1);
        self.expect(segments);
    }

    /// Runs timers until the connection ends, and says how many milliseconds that took.
    pub fn wait_for_end(&mut self) -> u128 {
        let start = self.now;
        while self.state() != TcpState::Closed {
            assert!(self.tick(start + Duration::from_secs(86_400)), "no end");
        }
        self.now.saturating_duration_since(start).as_millis()
    }

    pub fn dropped(&self, reason: DropReason) -> u64 {
        self.stack.counters().dropped(reason)
    }
}

/// The program.
impl Script {
    pub fn id(&self) -> ConnectionId {
        self.id.unwrap()
    }

    pub fn connect(&mut self, options: &TcpOptions) -> Result<(), TcpError> {
        let (local, remote) = (self.local.address, self.peer.address);
        self.id = Some(
            self.stack
                .connect(self.now, local, remote, options, CONNECTION)?,
        );
        (self.written, self.read) = (0, 0);
        Ok(())
    }

    pub fn accept(&mut self) -> bool {
        self.id = self.stack.accept(self.listener.unwrap(), CONNECTION);
        self.id.is_some()
    }

    pub fn try_write(&mut self, length: usize, more: bool) -> Result<usize, TcpError> {
        let bytes: Vec<u8> = (self.written..self.written + length).map(byte_at).collect();
        let (id, data) = (self.id(), [IoSlice::new(&bytes)]);
        let count = self
            .stack
            .send(self.now, id, &data, 0, more, &mut self.wire)?;
        self.written += count;
        Ok(count)
    }

    #[track_caller]
    pub fn write(&mut self, length: usize) {
        assert_eq!(self.try_write(length, false), Ok(length));
    }

    /// Checks the bytes too.
    pub fn read(&mut self, length: usize) -> Result<usize, TcpError> {
        let mut bytes = vec![0; length];
        let count = self.receive(&mut [IoSliceMut::new(&mut bytes)], 0, ReceiveMode::Consume)?;
        let expected = (self.read - count..self.read).map(byte_at);
        assert!(expected.eq(bytes[..count].iter().copied()), "wrong data");
        Ok(count)
    }

    pub fn receive(
        &mut self,
        buffers: &mut [IoSliceMut<'_>],
        skip: usize,
        mode: ReceiveMode,
    ) -> Result<usize, TcpError> {
        let count = self
            .stack
            .receive(self.now, self.id(), buffers, skip, mode)?;
        self.read += if mode == ReceiveMode::Peek { 0 } else { count };
        Ok(count)
    }

    pub fn shutdown(&mut self, how: Shutdown) -> Result<(), TcpError> {
        self.stack.shutdown(self.now, self.id(), how)
    }

    pub fn close(&mut self) {
        self.stack.close(self.now, self.id());
    }

    pub fn set(&mut self, change: impl FnOnce(&mut TcpOptions)) {
        let mut options = self.stack.options(self.id()).clone();
        change(&mut options);
        self.stack.set_options(self.now, self.id(), &options);
    }

    pub fn state(&self) -> TcpState {
        self.stack.state(self.id())
    }

    pub fn info(&self) -> TcpInfo {
        self.stack.info(self.now, self.id())
    }

    pub fn error(&mut self) -> Option<TcpError> {
        self.stack.take_error(self.id())
    }

    /// As in `"IN OUT"`.
    pub fn readiness(&self) -> String {
        names(self.stack.readiness(self.id()))
    }

    /// Each is `"finished"`, `"urgent"`, `"accept"`, `"all"`, or the edges of the connection.
    pub fn events(&mut self) -> Vec<String> {
        let describe = |event| match event {
            Event::Urgent(CONNECTION) => "urgent".into(),
            Event::Finished(CONNECTION) => "finished".into(),
            Event::Ready {
                token: LISTENER,
                edges: Readiness::IN,
            } => "accept".into(),
            Event::Ready {
                token: CONNECTION,
                edges,
            } if edges.is_all() => "all".into(),
            Event::Ready {
                token: CONNECTION,
                edges,
            } => names(edges),
            other => panic!("{other:?}"),
        };
        std::iter::from_fn(|| self.stack.poll_event())
            .map(describe)
            .collect()
    }
}

fn names(readiness: Readiness) -> String {
    let names: Vec<_> = readiness.iter_names().map(|(name, _)| name).collect();
    names.join(" ")
}
