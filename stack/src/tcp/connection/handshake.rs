//! Opening a connection.

use super::{Actions, Connection, SendWindow};
use crate::config::Config;
use crate::counters::DropReason;
use crate::flow::Flow;
use crate::tcp::Shared;
use crate::tcp::error::TcpError;
use crate::tcp::header::{Envelope, Header};
use crate::tcp::info::TcpState;
use crate::tcp::machine::{Capacity, Machine};
use crate::tcp::options::TcpOptions;
use crate::tcp::recovery::rtt::{self, INITIAL_TIMEOUT};
use crate::tcp::request::Handshake;
use crate::tcp::segment::{Flags, Offer, Segment};
use crate::tcp::seq::Seq;
use crate::tcp::timestamps::TimestampClock;
use crate::tcp::window::ReceiveWindow;
use crate::time::{self, Instant, MILLISECOND, Nanos};
use crate::wire::{Busy, Path, Wire};

/// How soon to try again after resetting what the peer remembered of an earlier connection.
const QUICK_RETRY: Nanos = 10 * MILLISECOND;
/// How long the handshake's last ACK waits to leave with data, if the program has asked for that.
const FIRST_WRITE_WAIT: Nanos = 200 * MILLISECOND;

impl Connection {
    pub(in crate::tcp) fn connect(
        now: Instant,
        flow: &Flow,
        scope: u32,
        initial: Seq,
        options: &TcpOptions,
        shared: &mut Shared,
    ) -> Self {
        let machine = Machine::connect(&mut shared.engine, initial, Capacity::SMALL);
        let envelope = Envelope::new(flow, scope, options, &shared.config);
        let window = ReceiveWindow::new(options, &shared.config);
        let mut connection = Self::new(now, machine, (envelope, scope), window, options, shared);
        let offset = shared.secrets.timestamp_offset(flow);
        connection.clock = (shared.config.timestamps).then(|| TimestampClock::new(now, offset, 0));
        connection.size.advertised = options.max_segment.unwrap_or(u16::MAX);
        connection.acks.interactive = options.delays_acks;
        connection.actions = Actions::SYN;
        connection.timers.stalled_since = Some(now);
        connection.timers.retry_at = now.after(INITIAL_TIMEOUT);
        connection
    }

    /// The connection that a request becomes, just before it takes the peer's ACK.
    pub(in crate::tcp) fn accept(
        now: Instant,
        handshake: &Handshake,
        options: &TcpOptions,
        shared: &mut Shared,
    ) -> Self {
        let (syn, engine) = (&handshake.syn, &mut shared.engine);
        let machine =
            Machine::established(engine, handshake.initial + 1, syn.seq + 1, Capacity::SMALL);
        let envelope = (handshake.envelope, syn.interface);
        let mut connection = Self::new(now, machine, envelope, handshake.window, options, shared);
        connection.clock = handshake.clock;
        connection.acks.interactive = options.delays_acks;
        connection.size.advertised = handshake.max_segment;
        connection.actions = Actions::READ_PATH;
        connection.agree(syn.seq, &syn.offer, 0);
        if let Some(rtt) = handshake.rtt {
            connection.recovery.sample_rtt(now, rtt);
        }
        connection.begin_record(handshake.initial + 1, false);
        connection
    }

    pub(super) fn agree(&mut self, seq: Seq, offer: &Offer, window: usize) {
        self.recovery.set_sack(offer.sack);
        self.size.peer = offer.mss.min(self.size.advertised);
        self.send_window = SendWindow {
            end: self.machine.send_next() + window,
            size: window,
            largest: window,
            shift: offer.window_shift,
            updated_by: seq,
            resent_until: None,
        };
        self.size_segments();
    }

    pub(super) fn send_syn(
        &mut self,
        now: Instant,
        wire: &mut impl Wire,
        path: Path,
        config: &Config,
    ) -> Result<(), Busy> {
        let is_first = self.machine.state() == TcpState::SynSent;
        let is_scaled = is_first && config.window_scaling || self.send_window.shift.is_some();
        let offer = Offer {
            mss: self.advertised_mss(),
            window_shift: is_scaled.then_some(self.receive_window.shift()),
            sack: is_first && config.sack || self.recovery.has_sack(),
            timestamp: None,
        };
        let mut header = Header {
            seq: self.machine.unacknowledged(),
            ack: self.machine.receive_next(),
            flags: Flags::SYN,
            window: self.receive_window.initial(),
            timestamps: self.clock.map(|clock| clock.stamp(now)),
        };
        header.flags.set(Flags::ACK, !is_first);
        self.envelope.send_syn(wire, path, header, &offer)?;
        self.recovery.on_syn_sent(now);
        Ok(())
    }

    /// RFC 9293, section 3.10.7.3.
    pub(super) fn handle_in_syn_sent(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        let acknowledges = segment.has(Flags::ACK);
        if acknowledges && segment.ack != self.machine.send_next() {
            if !segment.has(Flags::RST) && self.timers.probes == 0 {
                self.timers.retry_at = self.timers.retry_at.min(now.after(QUICK_RETRY));
            }
            return shared.refuse(segment, self.scope);
        }
        match (segment.has(Flags::RST), segment.has(Flags::SYN)) {
            (true, _) if acknowledges => self.fail(TcpError::Refused, shared),
            (false, true) => self.receive_syn(now, segment, shared),
            _ => return Err(DropReason::Unacceptable),
        }
        Ok(())
    }

    fn receive_syn(&mut self, now: Instant, segment: &Segment<'_>, shared: &mut Shared) {
        let (offer, acknowledges) = (
            segment.offer().within(&shared.config),
            segment.has(Flags::ACK),
        );
        self.machine
            .receive_syn(&mut shared.engine, segment.seq, acknowledges);
        self.receive_window
            .start(now, segment.seq + 1, offer.window_shift.is_some());
        self.clock = self.clock.zip(offer.timestamp).map(|(mut clock, recent)| {
            clock.record(now, recent);
            clock
        });
        self.agree(segment.seq, &offer, segment.window.into());
        if acknowledges {
            match core::mem::take(&mut self.acks.interactive) || self.options.defer_accept.is_some()
            {
                true => self.acks.deadline = now.after(FIRST_WRITE_WAIT),
                false => self.acks.send_now(),
            }
            self.finish_opening(now, segment, shared);
        } else {
            self.actions |= Actions::SYN;
        }
    }

    /// Both ends have sent a SYN. Says whether `segment` goes on to be treated like any other.
    pub(super) fn handle_in_syn_received(
        &mut self,
        now: Instant,
        segment: &Segment<'_>,
        shared: &mut Shared,
    ) -> Result<bool, DropReason> {
        let next = self.machine.receive_next();
        let first = segment.seq + usize::from(segment.has(Flags::SYN));
        if segment.has(Flags::RST) && segment.seq == next {
            self.fail(TcpError::Reset, shared);
            return Ok(false);
        }
        if segment.has(Flags::RST) || !first.is_within(next, self.receive_window.edge()) {
            return Err(DropReason::OutOfWindow);
        }
        if !segment.has(Flags::ACK) {
            return Err(DropReason::Unacceptable);
        }
        if segment.ack != self.machine.send_next() {
            return shared.refuse(segment, self.scope).map(|()| false);
        }
        self.machine.receive_ack(&mut shared.engine, segment.ack);
        self.acks.send_now();
        self.finish_opening(now, segment, shared);
        Ok(!segment.has(Flags::SYN))
    }

    fn finish_opening(&mut self, now: Instant, segment: &Segment<'_>, shared: &mut Shared) {
        let rtt = match self.totals.segments_sent {
            1 => Some(now.since(self.recovery.last_sent())),
            _ => (self.clock).and_then(|clock| clock.round_trip(now, segment.timestamps)),
        };
        if let Some(rtt) = rtt {
            self.recovery.sample_rtt(now, rtt);
        }
        self.begin_record(self.machine.send_next(), true);
        self.actions -= Actions::SYN;
        self.totals.bytes_acknowledged = 1;
        self.soft_error = None;
        self.timers.note_heard(now);
        self.timers.note_progress();
        self.size_send_buffer(&shared.config);
        self.wake_all(shared);
    }

    /// The SYN has gone unanswered.
    pub(super) fn retry_syn(&mut self, now: Instant, shared: &mut Shared) {
        let config = &shared.config;
        let retries = self.options.syn_retries.unwrap_or(config.syn_retries);
        let timeout = self
            .options
            .user_timeout
            .map_or_else(|| rtt::total_timeout(INITIAL_TIMEOUT, retries), time::nanos);
        let limit = self.timers.stalled_since.unwrap_or(now).after(timeout);
        let linear = config.syn_linear_timeouts;
        if now >= limit || self.timers.probes >= retries.saturating_add(linear) {
            return self.time_out(shared);
        }
        self.timers.probes += 1;
        let wait = rtt::back_off(INITIAL_TIMEOUT, self.timers.probes.saturating_sub(linear));
        self.timers.retry_at = match self.options.user_timeout {
            Some(_) => now.after(wait).min(limit),
            None => now.after(wait),
        };
        self.actions |= Actions::SYN;
        self.totals.retransmissions += 1;
        shared.counters.retransmissions += 1;
    }
}
