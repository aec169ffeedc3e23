//! How long a segment may be, and what ICMP says about the path.

use super::{Actions, Connection};
use crate::config::{BlackHoles, Config};
use crate::counters::DropReason;
use crate::ip;
use crate::tcp::Shared;
use crate::tcp::icmp::{Problem, Report};
use crate::tcp::segment::{HEADER, MIN_MSS, TIMESTAMPS_LENGTH};
use crate::time::{Instant, Nanos, SECOND};

/// `net.ipv4.route.mtu_expires`
const LEARNED_MTU_LIFETIME: Nanos = 600 * SECOND;

pub(super) struct SegmentSize {
    /// The most data in one of our segments.
    pub(super) mss: usize,
    pub(super) mtu: usize,
    /// The peer's MSS option, within `TCP_MAXSEG`.
    pub(super) peer: u16,
    /// `TCP_MAXSEG` at the time of the handshake.
    pub(super) advertised: u16,
    /// `net.ipv4.tcp_min_snd_mss`
    least: u16,
    /// An MTU that a router reported, or that timeouts suggest, and when to forget it. The kernel
    /// does not learn these for us: it knows no such connection.
    learned: (usize, Instant),
}

impl SegmentSize {
    pub(super) fn new(config: &Config) -> Self {
        Self {
            least: config.min_mss.max(MIN_MSS),
            mss: 536,
            mtu: 1500,
            peer: 536,
            advertised: u16::MAX,
            learned: (usize::MAX, Instant::default()),
        }
    }
}

impl Connection {
    #[inline]
    pub(super) fn note_mtu(&mut self, now: Instant, mtu: usize) {
        let (learned, expires) = self.size.learned;
        let mtu = if now < expires { mtu.min(learned) } else { mtu };
        if mtu != self.size.mtu {
            self.change_mtu(mtu);
        }
    }

    #[cold]
    fn change_mtu(&mut self, mtu: usize) {
        self.size.mtu = mtu;
        self.size_segments();
        let mss = self.size.mss;
        self.recovery.resend_if(|block| block.len() > mss);
    }

    pub(super) fn size_segments(&mut self) {
        let longest = self.size.peer.min(self.envelope.mss(self.size.mtu));
        let mss = usize::from(longest.max(self.size.least));
        // Two segments must fit in the peer's window, or each would wait for a delayed ACK.
        let bound = match self.send_window.largest {
            0 => mss,
            tiny @ ..=536 => tiny,
            window => window / 2,
        };
        self.size.mss = mss.min(bound).max(MIN_MSS.into()) - self.option_length();
    }

    pub(super) fn option_length(&self) -> usize {
        self.clock.map_or(0, |_| TIMESTAMPS_LENGTH)
    }

    pub(super) fn advertised_mss(&self) -> u16 {
        self.size.advertised.min(self.envelope.mss(self.size.mtu))
    }

    /// Shrinks the segments after a long silence, since the path may be dropping them for their length.
    pub(super) fn suspect_black_hole(&mut self, now: Instant, rules: BlackHoles) {
        let present = self.size.mss + self.option_length();
        let mss = match now < self.size.learned.1 && present <= rules.base_mss {
            true => (present / 2).max(rules.min_mss),
            false => rules.base_mss,
        };
        let headers = ip::header_length(&self.envelope.route.destination) + HEADER;
        self.learn_mtu(now, self.size.mtu.min(mss + headers));
    }

    fn learn_mtu(&mut self, now: Instant, mtu: usize) {
        self.size.learned = (mtu, now.after(LEARNED_MTU_LIFETIME));
        self.actions |= Actions::READ_PATH;
    }

    pub(in crate::tcp) fn handle_report(
        &mut self,
        now: Instant,
        report: &Report,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        // RFC 5927, section 4.1
        let (first, last) = (self.machine.unacknowledged(), self.machine.send_next());
        if !report.seq.is_within(first, last) {
            return Err(DropReason::Unacceptable);
        }
        match report.problem {
            Problem::TooBig { mtu } if mtu < self.size.mtu => self.learn_mtu(now, mtu),
            Problem::TooBig { .. } => {}
            Problem::Undeliverable(error) if self.is_opening() => self.fail(error, shared),
            Problem::Undeliverable(error) => self.soft_error = Some(error),
        }
        Ok(())
    }
}
