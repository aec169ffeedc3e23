//! Takes a connection's snapshot, and carries on from one.

use super::{Actions, Connection, Owner, roomy};
use crate::event::Token;
use crate::flow::Flow;
use crate::tcp::Shared;
use crate::tcp::header::Envelope;
use crate::tcp::info::TcpState;
use crate::tcp::machine::{Capacity, Machine};
use crate::tcp::options::TcpOptions;
use crate::tcp::segment::{MAX_WINDOW_SHIFT, Offer};
use crate::tcp::seq::Seq;
use crate::tcp::snapshot::{FinState, Snapshot};
use crate::tcp::timestamps::TimestampClock;
use crate::tcp::window::ReceiveWindow;
use crate::time::{self, Instant};
use core::time::Duration;

const DELAYED_ACK: Duration = Duration::from_millis(50);

impl Connection {
    pub(crate) fn snapshot(&mut self, now: Instant) -> Snapshot {
        let ((local, remote), fin) = (self.endpoints(), self.fin_state());
        let unread = self.machine.peek(usize::MAX, <[u8]>::to_vec);
        let unread_end = self.machine.receive_next() - usize::from(self.fin_received);
        let in_flight = self.outbox.in_flight();
        let start = self.machine.send_next() - in_flight - usize::from(fin >= FinState::Sent);
        Snapshot {
            local,
            remote,
            taken_at: now,
            outgoing: self.outbox.bytes.get(0, self.outbox.bytes.len()).concat(),
            outgoing_start: start.0,
            sent: in_flight,
            fin,
            unread_start: (unread_end - unread.len()).0,
            unread,
            urgent: self.urgent,
            fin_received: self.fin_received,
            closed_last: self.machine.state() == TcpState::LastAck,
            receive_shut: self.receive_shut,
            aborted: self.was_aborted,
            error: self.error,
            mss: self.size.peer,
            sack: self.recovery.has_sack(),
            window_scale: self.window_scale(),
            timestamp: self.clock.map(|clock| clock.stamp(now).value),
            peer_timestamp: self.clock.map_or(0, |clock| clock.stamp(now).echo),
            send_window: self.send_window.end.since(start) as u32,
            owes_ack: true,
            max_send_window: self.send_window.largest as u32,
            receive_window: self.receive_window.edge().since(unread_end) as u32,
            rtt: Duration::from_nanos(self.recovery.rtt().smoothed()),
            shortest_rtt: Duration::from_nanos(self.recovery.rtt().minimum()),
            silence: now.saturating_duration_since(self.timers.last_heard),
            waited: match self.recovery.is_idle() {
                true => Duration::ZERO,
                false => self.time_without_news(now),
            },
        }
    }

    fn time_without_news(&self, now: Instant) -> Duration {
        now.saturating_duration_since(self.recovery.last_sent().max(self.timers.last_heard))
    }

    /// For a stack that will start the retransmission timer afresh: sends the oldest segment again
    /// now, unless the peer may only be delaying its acknowledgment.
    pub(crate) fn resend_if_overdue(&mut self, now: Instant) {
        let usual = DELAYED_ACK + Duration::from_nanos(self.recovery.rtt().smoothed());
        if !self.recovery.is_idle() && self.time_without_news(now) > usual {
            self.recovery.resend_oldest();
        }
    }

    fn fin_state(&self) -> FinState {
        match self.machine.state() {
            _ if self.was_aborted => FinState::Unwritten,
            _ if self.outbox.fin_pending => FinState::Queued,
            TcpState::FinWait1 | TcpState::Closing | TcpState::LastAck => FinState::Sent,
            TcpState::FinWait2 | TcpState::TimeWait | TcpState::Closed => FinState::Acknowledged,
            _ => FinState::Unwritten,
        }
    }

    pub(in crate::tcp) fn import(
        now: Instant,
        snapshot: &Snapshot,
        (scope, token): (u32, Token),
        options: &TcpOptions,
        shared: &mut Shared,
    ) -> Self {
        let fit = |needed, small| {
            if needed <= small {
                small
            } else {
                roomy(needed)
            }
        };
        let capacity = Capacity {
            receive: fit(snapshot.unread.len(), Capacity::SMALL.receive),
            send: fit(snapshot.outgoing.len(), Capacity::SMALL.send),
        };
        let (first, unread) = (Seq(snapshot.outgoing_start), Seq(snapshot.unread_start));
        let mut machine = Machine::established(&mut shared.engine, first, unread, capacity);
        machine.replay_received(&mut shared.engine, &snapshot.unread);
        let flow = Flow::new(snapshot.local, snapshot.remote);
        let envelope = Envelope::new(&flow, scope, options, &shared.config);
        let mut window = ReceiveWindow::new(options, &shared.config);
        let shift = snapshot.window_scale.map_or(0, |(_, ours)| ours);
        window.resume(now, machine.receive_next(), snapshot.receive_window, shift);
        let mut connection = Self::new(now, machine, (envelope, scope), window, options, shared);
        connection.owner = Owner::Program(token);
        connection.import_agreement(now, snapshot);
        connection.import_outgoing(now.before(snapshot.waited), snapshot, shared);
        connection.timers.last_heard = now.before(snapshot.silence);
        connection.timers.keep_alive_from = connection.timers.last_heard;
        connection.import_closing(snapshot, shared);
        connection.urgent = snapshot.urgent;
        connection.begin_record(first, false);
        if snapshot.owes_ack {
            connection.acks.send_now();
        }
        connection.actions = Actions::READ_PATH;
        connection
    }

    fn import_agreement(&mut self, now: Instant, snapshot: &Snapshot) {
        self.clock =
            (snapshot.timestamp).map(|value| TimestampClock::resume(snapshot.taken_at, value));
        let offer = Offer {
            mss: snapshot.mss,
            window_shift: (snapshot.window_scale).map(|(peer, _)| peer.min(MAX_WINDOW_SHIFT)),
            sack: snapshot.sack,
            timestamp: None,
        };
        let window = snapshot.send_window as usize;
        self.agree(self.machine.receive_next() - 1, &offer, window);
        self.send_window.largest = window.max(snapshot.max_send_window as usize);
        self.size_segments();
        self.is_imported = true;
        if !snapshot.rtt.is_zero() {
            self.recovery.sample_rtt(now, time::nanos(snapshot.rtt));
        }
    }

    /// The other stack may have gone on sending since the snapshot, as far as the window allowed.
    /// So all of that counts as sent, to make its ACKs acceptable, and as lost, to have it sent.
    fn import_outgoing(&mut self, now: Instant, snapshot: &Snapshot, shared: &mut Shared) {
        let (first, bytes) = (self.machine.send_next(), &snapshot.outgoing);
        let sent = if snapshot.fin >= FinState::Sent {
            bytes.len()
        } else {
            snapshot.sent.min(bytes.len())
        };
        let reach = sent.max(self.send_window.size.min(bytes.len()));
        let fin = match snapshot.fin {
            FinState::Unwritten => false,
            FinState::Queued => self.send_window.size > bytes.len(),
            FinState::Sent | FinState::Acknowledged => true,
        };
        self.outbox.fin_pending = snapshot.fin == FinState::Queued && !fin;
        self.outbox.bytes.push(bytes);
        self.outbox.unsent = bytes.len() - reach;
        self.machine.send(&mut shared.engine, reach, fin);
        let mut end = first;
        for segment in [&bytes[..sent], &bytes[sent..reach]]
            .iter()
            .flat_map(|it| it.chunks(self.size.mss))
        {
            end += segment.len();
            self.recovery.on_send(now, end);
        }
        if snapshot.fin == FinState::Acknowledged {
            self.machine.receive_ack(&mut shared.engine, end + 1);
        } else if fin {
            self.recovery.on_send(now, end + 1);
        }
        if snapshot.fin < FinState::Sent {
            self.recovery.resend_if(|block| block.start >= first + sent);
        }
    }

    fn import_closing(&mut self, snapshot: &Snapshot, shared: &mut Shared) {
        self.send_shut = snapshot.fin != FinState::Unwritten;
        self.receive_shut = snapshot.receive_shut || snapshot.fin_received;
        self.fin_received = snapshot.fin_received;
        if snapshot.fin_received {
            self.machine.receive_fin(&mut shared.engine);
        }
    }
}
