//! What is left of a connection that we closed first.

use super::Shared;
use super::header::{Envelope, Header};
use super::replies::{Reply, Throttle};
use super::segment::{Flags, Segment};
use super::seq::Seq;
use super::snapshot::{FinState, Snapshot};
use super::timestamps::TimestampClock;
use crate::flow::Flow;
use crate::time::{Instant, Nanos, SECOND};
use core::net::SocketAddr;
use core::time::Duration;

const DURATION: Nanos = 60 * SECOND;

pub(crate) struct TimeWait {
    envelope: Envelope,
    /// The ACK of the peer's FIN.
    last_ack: Header,
    clock: Option<TimestampClock>,
    throttle: Throttle,
    expires: Instant,
    /// The path's retransmission timeout.
    timeout: Nanos,
}

/// What a segment means for a flow in TIME-WAIT.
pub(super) enum Verdict {
    Stay,
    End,
    /// It is a SYN that cannot be an old duplicate.
    Reopen,
}

impl TimeWait {
    pub(super) fn new(
        now: Instant,
        envelope: Envelope,
        last_ack: Header,
        clock: Option<TimestampClock>,
        timeout: Nanos,
    ) -> Self {
        Self {
            envelope,
            last_ack,
            clock,
            throttle: Throttle::default(),
            expires: now.after(DURATION),
            timeout,
        }
    }

    pub(super) fn flow(&self) -> Flow {
        self.envelope.flow()
    }

    pub(super) fn expires(&self) -> Instant {
        self.expires
    }

    /// SND.NXT
    pub(super) fn send_next(&self) -> Seq {
        self.last_ack.seq
    }

    pub(super) fn reset_route(&mut self) {
        self.envelope.route.hint = 0;
    }

    pub(super) fn handle_segment(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Verdict {
        let stamps = self.clock.zip(segment.timestamps);
        let is_stale = stamps.is_some_and(|(clock, it)| clock.is_stale(now, it.value));
        let is_newer = stamps.is_some_and(|(clock, it)| clock.is_newer(it.value));
        let is_expected = segment.seq == self.last_ack.ack && segment.end() == segment.seq;
        if segment.has(Flags::RST) {
            return if is_expected && !shared.config.time_wait_ignores_resets {
                Verdict::End
            } else {
                Verdict::Stay
            };
        }
        // RFC 6191
        if segment.is_opening() && !is_stale && (is_newer || segment.seq > self.last_ack.ack) {
            return Verdict::Reopen;
        }
        if segment.has(Flags::FIN) && segment.end() == self.last_ack.ack {
            self.expires = now.after(DURATION);
        }
        if (is_stale || !is_expected) && self.throttle.admits(now, segment) {
            self.acknowledge(now, shared);
        }
        Verdict::Stay
    }

    fn acknowledge(&self, now: Instant, shared: &mut Shared) {
        shared.reply(Reply {
            envelope: self.envelope,
            header: Header {
                timestamps: self.clock.map(|clock| clock.stamp(now)),
                ..self.last_ack
            },
            offer: None,
        });
    }

    /// What no longer matters, such as the MSS and the windows, is not kept and so made up.
    pub(crate) fn snapshot(&self, now: Instant, local: SocketAddr, remote: SocketAddr) -> Snapshot {
        let (stamp, window) = (self.clock.map(|it| it.stamp(now)), u16::MAX.into());
        Snapshot {
            local,
            remote,
            taken_at: now,
            outgoing: Vec::new(),
            outgoing_start: (self.last_ack.seq - 1).0,
            sent: 0,
            fin: FinState::Acknowledged,
            unread: Vec::new(),
            unread_start: (self.last_ack.ack - 1).0,
            urgent: None,
            fin_received: true,
            closed_last: false,
            receive_shut: true,
            aborted: false,
            error: None,
            owes_ack: false,
            mss: 536,
            sack: false,
            window_scale: None,
            timestamp: stamp.map(|it| it.value),
            peer_timestamp: stamp.map_or(0, |it| it.echo),
            send_window: window,
            max_send_window: window,
            receive_window: self.last_ack.window.into(),
            rtt: Duration::ZERO,
            shortest_rtt: Duration::ZERO,
            silence: Duration::ZERO,
            waited: Duration::ZERO,
        }
    }

    /// When the peer's FIN last came, and how long it may take to repeat it.
    pub(crate) fn last_fin(&self) -> (Instant, Duration) {
        let time = Instant::from_nanos(self.expires.as_nanos().saturating_sub(DURATION));
        (time, Duration::from_nanos(self.timeout))
    }

    /// Whether we may connect again at once: timestamps tell the new segments from the old.
    pub(super) fn is_reusable(&self) -> bool {
        self.clock.is_some()
    }

    /// An initial sequence number beyond any window of the old connection (RFC 1122, 4.2.2.13).
    pub(super) fn successor(&self) -> Seq {
        self.last_ack.seq + usize::from(u16::MAX) + 2
    }
}
