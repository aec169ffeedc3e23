//! The window that we offer, and the buffer size behind it.
//!
//! No memory stands behind a window when it is offered: the socket's buffer grows as data comes.

use crate::config::Config;
use crate::tcp::machine::Capacity;
use crate::tcp::options::TcpOptions;
use crate::tcp::segment::MAX_WINDOW_SHIFT;
use crate::tcp::seq::Seq;
use crate::time::{Instant, MILLISECOND, Nanos};

const MIN_BUFFER: usize = 2304;
pub(super) const MAX_BUFFER: usize = Capacity::LIMIT / 4;

#[derive(Clone, Copy)]
pub(super) struct ReceiveWindow {
    /// `SO_RCVBUF`
    buffer: usize,
    /// How far the buffer may grow.
    max_buffer: usize,
    /// Whether it follows the rate of reading.
    grows: bool,
    shift: u8,
    /// The last ACK that we sent, and its window in bytes.
    acknowledged: Seq,
    offered: usize,
    /// The furthest that any window has reached.
    edge: Seq,
    /// Bytes that the program has read since `period_start`.
    read: usize,
    period_start: Instant,
}

impl ReceiveWindow {
    pub(super) fn new(options: &TcpOptions, config: &Config) -> Self {
        let mut window = Self {
            buffer: config.receive_buffer.clamp(MIN_BUFFER, MAX_BUFFER),
            max_buffer: 0,
            grows: true,
            shift: 0,
            acknowledged: Seq(0),
            offered: 0,
            edge: Seq(0),
            read: 0,
            period_start: Instant::default(),
        };
        window.configure(options, config);
        // Linux's own choice, since its kernel may have to take the handshake over.
        let reach = window.max_buffer >> usize::from(options.receive_buffer.is_some());
        let bits = reach.ilog2().saturating_sub(15);
        window.shift = (bits as u8).min(MAX_WINDOW_SHIFT);
        window
    }

    pub(super) fn configure(&mut self, options: &TcpOptions, config: &Config) {
        let most = options.receive_buffer.unwrap_or(config.max_receive_buffer);
        self.grows = config.grows_receive_buffer;
        self.max_buffer = most.clamp(MIN_BUFFER, MAX_BUFFER);
        self.buffer = match options.receive_buffer {
            Some(_) => self.max_buffer,
            None => self.buffer.max(options.receive_low_water.saturating_mul(2)),
        }
        .min(self.max_buffer);
    }

    /// Opens the window of our SYN at `next`.
    pub(super) fn start(&mut self, now: Instant, next: Seq, is_scaled: bool) {
        if !is_scaled {
            self.shift = 0;
        }
        self.period_start = now;
        self.edge = next;
        self.note_sent(next, self.initial().into());
    }

    /// Takes over the promise of `window` bytes from `next` on.
    pub(super) fn resume(&mut self, now: Instant, next: Seq, window: u32, shift: u8) {
        self.shift = shift.min(MAX_WINDOW_SHIFT);
        self.period_start = now;
        self.edge = next;
        self.note_sent(
            next,
            (window as usize).min(usize::from(u16::MAX) << self.shift),
        );
    }

    /// The window of a SYN, which is never scaled.
    pub(super) fn initial(&self) -> u16 {
        self.space().try_into().unwrap_or(u16::MAX)
    }

    /// How many unread bytes we allow. Linux spends the rest of the buffer on overhead.
    #[inline]
    pub(super) fn space(&self) -> usize {
        (self.buffer / 4 * 3).max(1 << self.shift)
    }

    /// The window to offer now, in bytes. `storage` is the most that the socket could hold.
    #[inline]
    pub(super) fn offer(&self, next: Seq, unread: usize, storage: usize, mss: usize) -> usize {
        let fraction = (1 << self.shift) - 1;
        let space = self.space().min(storage);
        let free = space.saturating_sub(unread);
        // RFC 9293, section 3.8.6.2.2: no silly windows.
        let free = if free < mss.min(space / 2) { 0 } else { free };
        let free = free.min(usize::from(u16::MAX) << self.shift) & !fraction;
        let promised = self.promised(next);
        if free >= promised {
            free
        } else if unread + promised < self.buffer.min(storage) {
            (promised + fraction) & !fraction
        } else {
            // Rounding up for ever would let a stream of small segments grow without bound. What
            // this takes back is still accepted.
            promised & !fraction
        }
    }

    /// What is left of the last window sent.
    #[inline]
    pub(super) fn promised(&self, next: Seq) -> usize {
        (self.acknowledged + self.offered).since(next)
    }

    #[inline]
    pub(super) fn note_sent(&mut self, ack: Seq, window: usize) {
        (self.acknowledged, self.offered) = (ack, window);
        self.edge = self.edge.later(ack + window);
    }

    /// Keeps the buffer ahead of a sender in slow start, as long as the program keeps up.
    #[inline]
    pub(super) fn note_read(&mut self, now: Instant, count: usize, rtt: Nanos) {
        self.read += count;
        let period = rtt.max(MILLISECOND);
        let elapsed = now.since(self.period_start);
        if elapsed >= period && self.grows {
            let per_period = self.read / (elapsed / period) as usize;
            let wanted = per_period.saturating_mul(6).min(self.max_buffer);
            self.buffer = self.buffer.max(wanted);
            (self.read, self.period_start) = (0, now);
        }
    }

    #[inline]
    pub(super) fn shift(&self) -> u8 {
        self.shift
    }

    #[inline]
    pub(super) fn edge(&self) -> Seq {
        self.edge
    }

    #[inline]
    pub(super) fn acknowledged(&self) -> Seq {
        self.acknowledged
    }

    pub(super) fn buffer(&self) -> usize {
        self.buffer
    }

    /// `SO_RCVLOWAT` as it applies: Linux caps it at what is sure to fit.
    #[inline]
    pub(super) fn low_water(&self, options: &TcpOptions) -> usize {
        options.receive_low_water.min(self.max_buffer / 2).max(1)
    }
}
