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

/// The offsets of `tcpi_unacked`, `tcpi_rtt`, `tcpi_notsent_bytes`, `tcpi_data_segs_in` and
/// `tcpi_data_segs_out`.
const UNACKNOWLEDGED: usize = 24;
const RTT: usize = 68;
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

    pub fn has_written(&self) -> bool {
        self.has_outgoing() || self.word(DATA_SEGMENTS_OUT) > 0
    }

    pub(crate) fn has_outgoing(&self) -> bool {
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
