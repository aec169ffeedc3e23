//! What `TCP_INFO` says of a kernel socket.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{SOL_TCP, TCP_INFO};
use sidewire_stack::TcpState;
use sidewire_sys::kernel;

/// The bits of `tcpi_options`.
const TIMESTAMPS: u8 = 1;
const SACK: u8 = 2;
const WINDOW_SCALE: u8 = 4;
const ECN: u8 = 8;
const MICROSECOND_TIMESTAMPS: u8 = 64;

/// The offsets of fields.
const PROBES: usize = 3;
const BACKOFF: usize = 4;
const UNACKNOWLEDGED: usize = 24;
const LAST_DATA_SENT: usize = 44;
const LAST_DATA_RECEIVED: usize = 52;
const LAST_ACK_RECEIVED: usize = 56;
const RTT: usize = 68;
const BYTES_ACKNOWLEDGED: usize = 120;
const BYTES_RECEIVED: usize = 128;
const SEGMENTS_IN: usize = 140;
const UNSENT: usize = 144;
const DATA_SEGMENTS_IN: usize = 152;
const DATA_SEGMENTS_OUT: usize = 156;

/// The start of `struct tcp_info`.
#[derive(Clone, Copy)]
pub struct Info([u8; 160]);

impl Info {
    pub fn get(fd: RawFd) -> Self {
        Self(kernel::option_bytes(fd, SOL_TCP, TCP_INFO))
    }

    fn word(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.0.as_chunks().0[offset / 4])
    }

    fn has(&self, options: u8) -> bool {
        self.0[5] & options != 0
    }

    pub fn is(&self, state: TcpState) -> bool {
        self.0[0] == state as u8
    }

    /// What the connection uses that a snapshot cannot hold.
    pub fn unportable_feature(&self) -> Option<&'static str> {
        let features = [
            (self.is(TcpState::SynReceived), "Fast Open"),
            (self.has(ECN), "ECN"),
            (
                self.has(MICROSECOND_TIMESTAMPS),
                "TCP timestamps in microseconds",
            ),
        ];
        features
            .into_iter()
            .find_map(|(used, name)| used.then_some(name))
    }

    /// A FIN counts as one.
    pub fn bytes_received(&self) -> u64 {
        u64::from_ne_bytes(self.0.as_chunks().0[BYTES_RECEIVED / 8])
    }

    pub fn has_written(&self) -> bool {
        self.has_outgoing() || self.word(DATA_SEGMENTS_OUT) > 0
    }

    /// How often the timer for retransmissions, or for probes of a closed window, has run out in a row.
    pub fn backoff(&self) -> u8 {
        self.0[BACKOFF]
    }

    pub fn has_unanswered_keep_alive(&self) -> bool {
        self.0[PROBES] > 0 && !self.has_outgoing()
    }

    /// Grows when the peer acknowledges more or, unless it `needs_progress`, sends anything.
    pub fn sign_of_life(&self, needs_progress: bool) -> u64 {
        match needs_progress {
            true => u64::from_ne_bytes(self.0.as_chunks().0[BYTES_ACKNOWLEDGED / 8]),
            false => self.word(SEGMENTS_IN).into(),
        }
    }

    fn since_latest(&self, events: [usize; 2]) -> Duration {
        Duration::from_millis(self.word(events[0]).min(self.word(events[1])).into())
    }

    /// Since the peer last sent data or acknowledged anything.
    pub fn silence(&self) -> Duration {
        self.since_latest([LAST_DATA_RECEIVED, LAST_ACK_RECEIVED])
    }

    pub(crate) fn waited(&self) -> Duration {
        match self.word(UNACKNOWLEDGED) {
            0 => Duration::ZERO,
            _ => self.since_latest([LAST_DATA_SENT, LAST_ACK_RECEIVED]),
        }
    }

    pub fn has_outgoing(&self) -> bool {
        self.word(UNACKNOWLEDGED) > 0 || self.unsent() > 0
    }

    pub(crate) fn unsent(&self) -> usize {
        self.word(UNSENT) as usize
    }

    pub(crate) fn has_received(&self) -> bool {
        self.word(DATA_SEGMENTS_IN) > 0
    }

    pub(crate) fn has_sack(&self) -> bool {
        self.has(SACK)
    }

    pub(crate) fn has_timestamps(&self) -> bool {
        self.has(TIMESTAMPS)
    }

    pub(crate) fn window_scale(&self) -> Option<(u8, u8)> {
        self.has(WINDOW_SCALE)
            .then_some((self.0[6] & 0xf, self.0[6] >> 4))
    }

    pub(crate) fn rtt(&self) -> Duration {
        Duration::from_micros(self.word(RTT).into())
    }
}
