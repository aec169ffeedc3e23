//! smoltcp's TCP socket: the states, the sequence numbers, reassembly and the unread bytes.
//!
//! Nothing outside this module names a smoltcp socket. The methods keep it away from the inputs
//! that it handles badly; `tests/stack/smoltcp_defects.rs` shows each of those.

mod deferred;
mod engine;
mod replay;

pub(super) use engine::{Engine, MAX_PAYLOAD};

use super::header::OptionBytes;
use super::info::TcpState;
use super::segment::{Flags, MAX_WINDOW_SHIFT, Offer};
use super::seq::{Block, Seq};
use deferred::Deferred;
use engine::Output;
use smoltcp::iface::{SocketHandle, SocketSet, SocketStorage};
use smoltcp::socket::tcp::{Socket, SocketBuffer, State};

/// The sizes of a socket's buffers, which are fixed for its life.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Capacity {
    /// For unread bytes, and those beyond a gap.
    pub(super) receive: usize,
    /// For bytes in flight.
    pub(super) send: usize,
}

impl Capacity {
    /// Two full segments each way.
    pub(super) const SMALL: Self = Self {
        receive: 3 << 10,
        send: 3 << 10,
    };
    /// smoltcp refuses more.
    pub(super) const LIMIT: usize = 1 << 30;
}

/// What became of a segment's data.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Placement {
    /// It is readable, and there was no gap.
    InOrder,
    /// There is or was a gap. The block holds the data, unless that is readable now.
    Reassembled(Option<Block>),
    /// It would have opened one gap too many.
    Refused,
}

pub(super) struct Machine {
    sockets: SocketSet<'static>,
    handle: SocketHandle,
    capacity: Capacity,
    /// The socket's state, as of its last change.
    state: TcpState,
    /// Our sequence numbers less smoltcp's, which are predictable and cannot be set.
    offset: u32,
    unacknowledged: Seq,
    send_next: Seq,
    receive_next: Seq,
    unread: usize,
    /// The end of the window that smoltcp last announced. It takes nothing past that.
    edge: Seq,
    /// The scale of smoltcp's windows, which follows from the capacity.
    shift: u8,
    has_gaps: bool,
    /// How far smoltcp is behind the numbers above.
    deferred: Deferred,
}

impl Machine {
    /// A socket that has sent a SYN numbered `initial`.
    pub(super) fn connect(engine: &mut Engine, initial: Seq, capacity: Capacity) -> Self {
        engine.prepare();
        let buffer = |size| SocketBuffer::new(vec![0; size]);
        let (mut socket, storage) = crate::config::apart(engine.set_apart, || {
            let socket = Socket::new(buffer(capacity.receive), buffer(capacity.send));
            (socket, Vec::from([SocketStorage::EMPTY]))
        });
        socket.set_nagle_enabled(false);
        socket.set_ack_delay(None);
        engine.connect(&mut socket);
        let mut sockets = SocketSet::new(storage);
        let handle = sockets.add(socket);
        let syn = engine.drain(&mut sockets);
        Self {
            offset: syn.map_or(0, |syn| initial.0.wrapping_sub(syn.seq.0)),
            sockets,
            handle,
            capacity,
            state: TcpState::SynSent,
            unacknowledged: initial,
            send_next: initial + 1,
            receive_next: Seq(0),
            unread: 0,
            edge: Seq(0),
            shift: (capacity.receive.ilog2() + 1).saturating_sub(16) as u8,
            has_gaps: false,
            deferred: Deferred::new(initial),
        }
    }

    /// Takes the peer's SYN. Unless that `acknowledges` ours, both ends opened at once.
    pub(super) fn receive_syn(&mut self, engine: &mut Engine, seq: Seq, acknowledges: bool) {
        let offer = Offer {
            mss: MAX_PAYLOAD as u16,
            window_shift: Some(MAX_WINDOW_SHIFT),
            sack: true,
            timestamp: None,
        };
        let options = OptionBytes::of_syn(&offer, None);
        let mut header = engine::header(seq, self.inner(self.send_next), Flags::SYN);
        header.flags.set(Flags::ACK, acknowledges);
        engine.feed(&mut self.sockets, header, options.as_slice(), &[]);
        self.receive_next = seq + 1;
        // smoltcp scales the unscaled window of its SYN, so that one must never be relied on.
        self.edge = self.receive_next;
        self.note_state();
        if acknowledges {
            // The window of a SYN is not scaled either, so it takes another segment to open it.
            self.feed(engine, self.receive_next, self.send_next, Flags::ACK, &[]);
        }
    }

    /// Takes an acknowledgment of something new. A duplicate would make smoltcp retransmit.
    #[inline]
    pub(super) fn receive_ack(&mut self, engine: &mut Engine, ack: Seq) {
        match self.state {
            TcpState::Established => self.unacknowledged = ack,
            _ => self.receive_ack_in_smoltcp(engine, ack),
        }
    }

    #[inline(never)]
    fn receive_ack_in_smoltcp(&mut self, engine: &mut Engine, ack: Seq) {
        self.feed(engine, self.receive_next, ack, Flags::ACK, &[]);
        self.note_state();
    }

    /// Takes data for which [`Self::has_room`] holds, and an acknowledgment that may be old.
    #[inline]
    pub(super) fn receive_data(
        &mut self,
        engine: &mut Engine,
        seq: Seq,
        ack: Seq,
        payload: &[u8],
    ) -> Placement {
        let ack = ack.later(self.unacknowledged);
        match seq == self.receive_next && self.defer_receive(ack, payload) {
            true => Placement::InOrder,
            false => {
                self.deferred.expect_more_for_smoltcp();
                self.receive_in_smoltcp(engine, seq, ack, payload)
            }
        }
    }

    #[inline(never)]
    fn receive_in_smoltcp(
        &mut self,
        engine: &mut Engine,
        seq: Seq,
        ack: Seq,
        payload: &[u8],
    ) -> Placement {
        self.catch_up(engine);
        debug_assert!(seq >= self.receive_next && seq + payload.len() <= self.edge);
        let in_order = seq == self.receive_next;
        let answer = self.feed(engine, seq, ack, Flags::ACK, payload);
        let unread = self.socket().recv_queue();
        self.receive_next += unread - self.unread;
        self.unread = unread;
        if self.state != TcpState::Established {
            self.note_state();
        }
        match answer {
            Some(block) => {
                self.has_gaps = block.is_some();
                Placement::Reassembled(block.filter(|_| !in_order))
            }
            None if in_order => Placement::InOrder,
            None => Placement::Refused,
        }
    }

    /// Takes the peer's FIN, once all data before it is in.
    pub(super) fn receive_fin(&mut self, engine: &mut Engine) {
        self.catch_up(engine);
        let flags = Flags::FIN | Flags::ACK;
        self.feed(engine, self.receive_next, self.unacknowledged, flags, &[]);
        self.receive_next += 1;
        self.note_state();
        // A FIN at the very edge leaves smoltcp a negative window, in which no ACK is acceptable.
        if self.receive_next > self.edge {
            self.announce_window(engine);
        }
    }

    /// Whether the buffer can hold data up to `end`.
    #[inline]
    pub(super) fn has_room(&mut self, engine: &mut Engine, end: Seq) -> bool {
        self.surely_has_room(end) || self.has_room_exactly(engine, end)
    }

    /// Catching up may round the edge down, by less than a unit of the window for each of its steps.
    #[inline(always)]
    fn surely_has_room(&self, end: Seq) -> bool {
        end + (4 << self.shift) <= self.edge
    }

    #[inline(never)]
    fn has_room_exactly(&mut self, engine: &mut Engine, end: Seq) -> bool {
        self.catch_up(engine);
        if end > self.edge {
            self.announce_window(engine);
        }
        end <= self.edge
    }

    /// Makes smoltcp announce its present window, by repeating a byte that it has.
    #[inline(never)]
    fn announce_window(&mut self, engine: &mut Engine) {
        let seq = self.receive_next - 1;
        self.feed(engine, seq, self.unacknowledged, Flags::ACK, &[0]);
    }

    /// Returns the SACK block of smoltcp's answer, if it answers at once.
    #[inline(always)]
    fn feed(
        &mut self,
        engine: &mut Engine,
        seq: Seq,
        ack: Seq,
        flags: Flags,
        payload: &[u8],
    ) -> Option<Option<Block>> {
        (self.unacknowledged, self.deferred.acknowledged) = (ack, ack);
        let header = engine::header(seq, self.inner(ack), flags);
        let (answer, block) = engine.feed(&mut self.sockets, header, &[], payload)?;
        self.note_window(&answer);
        Some(block)
    }

    /// Takes note of `length` bytes, and then a FIN if `fin`, that have left.
    ///
    /// Returns false if smoltcp would not have sent them.
    #[inline]
    pub(super) fn send(&mut self, engine: &mut Engine, length: usize, fin: bool) -> bool {
        if !fin && self.defer_send(length) {
            return true;
        }
        self.catch_up(engine);
        !fin && self.defer_send(length) || self.send_in_smoltcp(engine, length, fin)
    }

    #[inline(never)]
    fn send_in_smoltcp(&mut self, engine: &mut Engine, length: usize, fin: bool) -> bool {
        let end = self.send_next + length + usize::from(fin);
        self.enqueue(length, fin);
        while self.send_next != end
            && let Some(output) = engine.drain(&mut self.sockets)
        {
            self.note_sent(&output);
        }
        self.send_next == end
    }

    /// What smoltcp writes never reaches the wire, so it needs only the length of the data.
    fn enqueue(&mut self, mut length: usize, fin: bool) {
        let socket = self.socket_mut();
        // A refusal shows when the socket sends less than it was given.
        while length > 0
            && let Ok(taken @ 1..) = socket.send(|room| [room.len().min(length); 2].into())
        {
            length -= taken;
        }
        if fin {
            socket.close();
            self.note_state();
        }
    }

    #[inline]
    fn note_sent(&mut self, output: &Output) {
        let seq = Seq(output.seq.0.wrapping_add(self.offset));
        self.send_next = seq + output.length + usize::from(output.fin);
        self.note_window(output);
    }

    #[inline]
    fn note_window(&mut self, output: &Output) {
        self.edge = output.ack + (usize::from(output.window) << self.shift);
    }

    fn note_state(&mut self) {
        self.state = match self.socket().state() {
            State::Closed => TcpState::Closed,
            State::Listen => TcpState::Listen,
            State::SynSent => TcpState::SynSent,
            State::SynReceived => TcpState::SynReceived,
            State::Established => TcpState::Established,
            State::FinWait1 => TcpState::FinWait1,
            State::FinWait2 => TcpState::FinWait2,
            State::CloseWait => TcpState::CloseWait,
            State::Closing => TcpState::Closing,
            State::LastAck => TcpState::LastAck,
            State::TimeWait => TcpState::TimeWait,
        };
    }

    /// Ends the connection. Unread bytes stay readable.
    pub(super) fn abort(&mut self) {
        self.socket_mut().abort();
        self.note_state();
    }

    /// Offers `take` the unread bytes, a run at a time, and drops as many as it says it took.
    #[inline]
    pub(super) fn read(&mut self, mut take: impl FnMut(&[u8]) -> usize) -> usize {
        let held @ [_, ..] = self.deferred.unread() else {
            return self.read_in_smoltcp(take);
        };
        let taken = take(held);
        self.deferred.consume(taken);
        self.unread -= taken;
        taken
    }

    #[inline(never)]
    fn read_in_smoltcp(&mut self, mut take: impl FnMut(&[u8]) -> usize) -> usize {
        let before = self.unread;
        while self.unread > 0 {
            let run = self.socket_mut().recv(|bytes| {
                let taken = take(bytes);
                (taken, (taken, bytes.len()))
            });
            let Ok((taken, offered)) = run else { break };
            self.unread -= taken;
            if taken < offered {
                break;
            }
        }
        before - self.unread
    }

    /// Shows `look` the first `limit` unread bytes.
    pub(super) fn peek<R>(&mut self, limit: usize, look: impl FnOnce(&[u8]) -> R) -> R {
        let length = limit.min(self.unread);
        if let Some(held) = self.deferred.unread().get(..length) {
            return look(held);
        }
        let socket = self.socket_mut();
        match socket.peek(length) {
            Ok(bytes) if bytes.len() == length => look(bytes),
            // smoltcp shows what lies past the wrap of its ring only by copying from the start.
            _ => {
                let mut bytes = vec![0; length];
                let copied = socket.peek_slice(&mut bytes).unwrap_or(0);
                look(&bytes[..copied])
            }
        }
    }

    #[inline]
    pub(super) fn state(&self) -> TcpState {
        self.state
    }

    /// SND.UNA
    #[inline]
    pub(super) fn unacknowledged(&self) -> Seq {
        self.unacknowledged
    }

    /// SND.NXT
    #[inline]
    pub(super) fn send_next(&self) -> Seq {
        self.send_next
    }

    /// RCV.NXT
    #[inline]
    pub(super) fn receive_next(&self) -> Seq {
        self.receive_next
    }

    #[inline]
    pub(super) fn unread(&self) -> usize {
        self.unread
    }

    #[inline]
    pub(super) fn has_gaps(&self) -> bool {
        self.has_gaps
    }

    #[inline]
    pub(super) fn capacity(&self) -> Capacity {
        self.capacity
    }

    #[inline]
    fn inner(&self, seq: Seq) -> Seq {
        Seq(seq.0.wrapping_sub(self.offset))
    }

    #[inline]
    fn socket(&self) -> &Socket<'static> {
        self.sockets.get(self.handle)
    }

    #[inline]
    fn socket_mut(&mut self) -> &mut Socket<'static> {
        self.sockets.get_mut(self.handle)
    }
}
