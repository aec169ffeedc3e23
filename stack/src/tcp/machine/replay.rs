//! Brings a new socket to a given point of a connection, by playing the peer's part to it.
//!
//! That is how an accepted connection gets its socket, and how one changes the size of its buffers.

use super::{Capacity, Engine, MAX_PAYLOAD, Machine};
use crate::tcp::info::TcpState;
use crate::tcp::seq::Seq;

impl Machine {
    /// An established socket with nothing in flight and nothing to read.
    pub(in crate::tcp) fn established(
        engine: &mut Engine,
        send_next: Seq,
        receive_next: Seq,
        capacity: Capacity,
    ) -> Self {
        let mut machine = Self::connect(engine, send_next - 1, capacity);
        machine.receive_syn(engine, receive_next - 1, true);
        machine
    }

    /// smoltcp does not give up the bytes beyond a gap, and once both ends have closed no buffer
    /// can fill.
    #[inline]
    pub(in crate::tcp) fn can_resize(&self) -> bool {
        use TcpState::{CloseWait, Established, FinWait1, FinWait2};
        !self.has_gaps && matches!(self.state, Established | CloseWait | FinWait1 | FinWait2)
    }

    /// Carries on in a socket of another capacity, which holds the unread bytes and those in flight.
    #[cold]
    pub(in crate::tcp) fn resize(
        &mut self,
        engine: &mut Engine,
        capacity: Capacity,
        in_flight: usize,
    ) {
        debug_assert!(self.can_resize());
        let fin_received = self.state == TcpState::CloseWait;
        let fin_acknowledged = self.state == TcpState::FinWait2;
        let mut next = Self::established(
            engine,
            self.unacknowledged - usize::from(fin_acknowledged),
            self.receive_next - self.unread - usize::from(fin_received),
            capacity,
        );
        self.read(|bytes| next.replay_received(engine, bytes));
        let fin_sent = fin_acknowledged || self.state == TcpState::FinWait1;
        next.send(engine, in_flight, fin_sent);
        if fin_acknowledged {
            next.receive_ack(engine, next.send_next);
        }
        if fin_received {
            next.receive_fin(engine);
        }
        debug_assert_eq!(next.position(), self.position());
        *self = next;
    }

    pub(in crate::tcp) fn replay_received(&mut self, engine: &mut Engine, bytes: &[u8]) -> usize {
        for chunk in bytes.chunks(MAX_PAYLOAD) {
            if self.has_room(engine, self.receive_next + chunk.len()) {
                self.receive_in_smoltcp(engine, self.receive_next, self.unacknowledged, chunk);
            }
        }
        bytes.len()
    }

    pub(super) fn position(&self) -> (TcpState, [Seq; 3]) {
        let numbers = [self.unacknowledged, self.send_next, self.receive_next];
        (self.state, numbers)
    }
}
