//! The ways in which a connection ends.

use super::acks::SackReport;
use super::{Actions, Connection, Owner};
use crate::tcp::Shared;
use crate::tcp::error::TcpError;
use crate::tcp::info::TcpState;
use crate::tcp::segment::Flags;
use crate::tcp::send_queue::SendQueue;
use crate::tcp::time_wait::TimeWait;
use crate::time::Instant;
use std::net::Shutdown;

impl Connection {
    pub(crate) fn shutdown(&mut self, how: Shutdown, shared: &mut Shared) -> Result<(), TcpError> {
        if self.is_opening() {
            self.abort(shared);
            return Ok(());
        }
        let has_ended = self.has_ended();
        self.receive_shut |= how != Shutdown::Write;
        if how != Shutdown::Read && !self.send_shut {
            self.send_shut = true;
            self.outbox.fin_pending = !has_ended;
        }
        self.wake_all(shared);
        match has_ended {
            true => Err(TcpError::NotConnected),
            false => Ok(()),
        }
    }

    pub(crate) fn close(&mut self, now: Instant, shared: &mut Shared) {
        self.owner = match self.owner {
            Owner::Nobody(_) => return,
            Owner::Listener => Owner::Nobody(None),
            Owner::Program(token) => {
                shared.events.forget(token);
                Owner::Nobody(Some(token))
            }
        };
        if self.holds_flow {
            shared.lingering.add(self.flow().local_port);
        }
        // RFC 2525, section 2.17: the peer must learn that its data was not read.
        if self.machine.unread() > 0 || self.options.abort_on_close || self.is_opening() {
            self.abort(shared);
        } else if self.shutdown(Shutdown::Both, shared).is_ok() {
            self.limit_wait_for_fin(now, shared);
        }
    }

    /// What `connect` with `AF_UNSPEC` does: drops both queues, and leaves neither half shut.
    pub(crate) fn abort(&mut self, shared: &mut Shared) {
        let discarded = self.discard(usize::MAX);
        self.urgent = None;
        if self.has_ended() {
            return;
        }
        let is_peer_waiting = match self.state() {
            TcpState::SynSent => false,
            TcpState::Closing | TcpState::LastAck => self.outbox.has_pending() || discarded > 0,
            _ => true,
        };
        self.fail(TcpError::Reset, shared);
        self.actions.set(Actions::RESET, is_peer_waiting);
        (self.receive_shut, self.send_shut, self.fin_received) = (false, false, false);
    }

    pub(crate) fn kill(&mut self, shared: &mut Shared) {
        if !self.has_ended() {
            self.reset(TcpError::Killed, shared);
        }
    }

    /// Ends the connection and tells the peer.
    pub(super) fn reset(&mut self, error: TcpError, shared: &mut Shared) {
        self.fail(error, shared);
        self.actions = Actions::RESET;
    }

    pub(super) fn time_out(&mut self, shared: &mut Shared) {
        self.fail(self.soft_error.unwrap_or(TcpError::TimedOut), shared);
    }

    pub(in crate::tcp) fn fail(&mut self, error: TcpError, shared: &mut Shared) {
        self.error = Some(error);
        self.end(shared);
    }

    /// Ends the connection without a word to the peer.
    pub(super) fn end(&mut self, shared: &mut Shared) {
        self.was_aborted = self.machine.state() != TcpState::Closed;
        self.machine.abort();
        self.acks.cancel();
        self.note_end(shared);
    }

    fn note_end(&mut self, shared: &mut Shared) {
        (self.receive_shut, self.send_shut) = (true, true);
        self.outbox.bytes = SendQueue::none();
        (self.outbox.unsent, self.outbox.fin_pending) = (0, false);
        self.sacks = SackReport::default();
        self.actions = Actions::empty();
        self.wake_all(shared);
    }

    /// A segment has moved smoltcp on.
    #[cold]
    pub(super) fn note_new_state(&mut self, shared: &mut Shared) {
        match self.machine.state() {
            TcpState::Closed => self.end(shared),
            TcpState::TimeWait => self.note_end(shared),
            _ => {
                self.limit_wait_for_fin(self.timers.last_heard, shared);
                self.wake_all(shared);
            }
        }
    }

    fn limit_wait_for_fin(&mut self, now: Instant, shared: &Shared) {
        if self.machine.state() == TcpState::FinWait2 && self.is_orphan() {
            self.timers.abandon_at = now + shared.config.fin_timeout;
        }
    }

    /// Whether `time_wait` is this connection's, and not that of a later one on its flow.
    pub(in crate::tcp) fn has_left(&self, time_wait: &TimeWait) -> bool {
        self.machine.state() == TcpState::TimeWait
            && time_wait.send_next() == self.machine.send_next()
    }

    /// What must stay of a connection that has ended.
    pub(in crate::tcp) fn time_wait(&self, now: Instant) -> Option<TimeWait> {
        (self.machine.state() == TcpState::TimeWait).then(|| {
            let last_ack = self.header(now, self.machine.send_next(), Flags::ACK);
            let timeout = self.recovery.rtt().timeout();
            TimeWait::new(now, self.envelope, last_ack, self.clock, timeout)
        })
    }
}
