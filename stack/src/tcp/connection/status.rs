//! What the program can see of a connection without changing it.

use super::Connection;
use super::acks::ACK_DELAY;
use crate::event::Readiness;
use crate::flow;
use crate::footprint::{self, Visit};
use crate::tcp::info::{TcpInfo, TcpState};
use crate::time::Instant;
use core::net::SocketAddr;
use core::time::Duration;

impl Connection {
    pub(crate) fn endpoints(&self) -> (SocketAddr, SocketAddr) {
        let flow = self.flow();
        (
            flow::endpoint(flow.local, flow.local_port, self.scope),
            flow::endpoint(flow.remote, flow.remote_port, self.scope),
        )
    }

    /// Leaves out smoltcp's buffers, which a small exchange touches only after its answer has left.
    pub(crate) fn visit(&self, visit: Visit) {
        footprint::value(self, visit);
        self.outbox.bytes.visit(visit);
        self.recovery.visit(visit);
        self.arrivals.iter().for_each(|it| it.visit(visit));
    }

    /// smoltcp hears of a close only when the FIN can leave. Linux changes state at the call.
    #[inline]
    pub(crate) fn state(&self) -> TcpState {
        match self.machine.state() {
            TcpState::Established if self.outbox.fin_pending => TcpState::FinWait1,
            TcpState::CloseWait if self.outbox.fin_pending => TcpState::LastAck,
            TcpState::TimeWait => TcpState::Closed,
            state => state,
        }
    }

    /// Follows Linux's `tcp_poll`.
    #[inline]
    pub(crate) fn readiness(&self) -> Readiness {
        let mut ready = Readiness::empty();
        let is_shut = self.receive_shut && self.send_shut;
        ready.set(Readiness::HUP, is_shut || self.has_ended());
        ready.set(Readiness::ERR, self.error.is_some());
        ready.set(Readiness::IN | Readiness::RDHUP, self.receive_shut);
        if self.is_opening() {
            return ready;
        }
        match self.urgent {
            Some(urgent) => ready |= self.urgent_readiness(urgent),
            None if self.is_readable() => ready |= Readiness::IN,
            None => {}
        }
        match self.send_shut || self.is_writable() {
            true => ready |= Readiness::OUT,
            false => self.outbox.awaited.set(true),
        }
        ready
    }

    #[inline]
    pub(super) fn is_readable(&self) -> bool {
        self.is_enough_to_read(self.machine.unread())
    }

    /// Below `SO_RCVLOWAT`, data counts only if the window leaves no hope of more.
    #[inline]
    pub(super) fn is_enough_to_read(&self, unread: usize) -> bool {
        let window = &self.receive_window;
        let is_window_full = || window.promised(self.machine.receive_next()) <= self.acks.peer_mss;
        unread >= window.low_water(&self.options) || unread > 0 && is_window_full()
    }

    /// A third of the buffer must be free, so that a writer is not woken for every ACK.
    #[inline]
    pub(super) fn is_writable(&self) -> bool {
        let (outbox, queued) = (&self.outbox, self.outbox.bytes.len());
        let low_water = self.options.unsent_low_water;
        outbox.limit > queued + queued / 2
            && low_water.is_none_or(|limit| 2 * outbox.unsent < limit.max(1))
    }

    #[inline]
    pub(crate) fn unread(&self) -> usize {
        self.machine.unread()
    }

    /// `TCP_INQ`, in which a FIN counts as a byte.
    pub(crate) fn queued_input(&self) -> usize {
        self.machine.unread() + usize::from(self.fin_received)
    }

    /// `SIOCOUTQ`, in which a FIN counts as a byte.
    pub(crate) fn unacknowledged(&self) -> usize {
        let (first, next) = (self.machine.unacknowledged(), self.machine.send_next());
        match self.is_opening() || self.has_ended() {
            true => 0,
            false => next.since(first) + self.unsent(),
        }
    }

    /// `SIOCOUTQNSD`
    pub(crate) fn unsent(&self) -> usize {
        self.outbox.unsent + usize::from(self.outbox.fin_pending)
    }

    pub(super) fn window_scale(&self) -> Option<(u8, u8)> {
        (self.send_window.shift).map(|peer| (peer, self.receive_window.shift()))
    }

    pub(crate) fn info(&self, now: Instant) -> TcpInfo {
        let (totals, timers) = (&self.totals, &self.timers);
        let last_data = self.acks.last_data;
        let mut info = TcpInfo {
            state: self.state(),
            timestamps: self.clock.is_some(),
            window_scale: self.window_scale(),
            ack_timeout: Duration::from_nanos(last_data.map_or(0, |_| ACK_DELAY)),
            send_mss: self.size.mss as u32,
            receive_mss: self.acks.peer_mss as u32,
            advertised_mss: usize::from(self.advertised_mss()).saturating_sub(self.option_length())
                as u32,
            path_mtu: self.size.mtu as u32,
            since_data_sent: now.saturating_duration_since(self.recovery.last_sent()),
            since_data_received: now
                .saturating_duration_since(last_data.unwrap_or(timers.last_heard)),
            since_ack_received: now.saturating_duration_since(timers.last_heard),
            send_window: self.send_window.size as u32,
            receive_window: self.receive_window.promised(self.machine.receive_next()) as u32,
            window_clamp: self.receive_window.space(),
            send_buffer: self.outbox.limit,
            receive_buffer: self.receive_window.buffer(),
            unsent_bytes: self.unsent(),
            total_retransmissions: totals.retransmissions,
            bytes_sent: totals.bytes_sent,
            bytes_retransmitted: totals.bytes_retransmitted,
            bytes_acknowledged: totals.bytes_acknowledged,
            bytes_received: totals.bytes_received,
            segments_sent: totals.segments_sent,
            segments_received: totals.segments_received,
            ..TcpInfo::default()
        };
        self.recovery.describe(&mut info);
        match self.is_opening() {
            true => info.retransmits = timers.probes,
            false => info.probes = timers.probes,
        }
        info.backoff = info.backoff.max(timers.backoff);
        info
    }
}
