//! Keeps a connection's [`Record`] true.

use super::{Connection, Owner};
use crate::tcp::record::Record;
use crate::tcp::seq::Seq;
use core::net::IpAddr;
use core::sync::atomic::Ordering::Release;

impl Connection {
    #[inline(always)]
    fn record(&self) -> &'static Record {
        self.outbox.bytes.record()
    }

    /// For a connection that has just become established, or ours. Its queue begins at `start`.
    pub(super) fn begin_record(&self, start: Seq, is_outgoing: bool) {
        self.outbox.bytes.number_from(start);
        let (record, flow) = (self.record(), self.flow());
        let ends = [
            (flow.local, flow.local_port),
            (flow.remote, flow.remote_port),
        ];
        for (end, (address, port)) in ends.into_iter().enumerate() {
            let octets = match address {
                IpAddr::V4(address) => address.to_ipv6_mapped().octets(),
                IpAddr::V6(address) => address.octets(),
            };
            for (word, bytes) in record.addresses[end].iter().zip(octets.as_chunks().0) {
                word.store(u32::from_ne_bytes(*bytes), Release);
            }
            record.ports[end].store(port.into(), Release);
        }
        let (peer, ours) = self.window_scale().unwrap_or_default();
        (record.shifts).store(u32::from(peer) | u32::from(ours) << 16, Release);
        record.mss.store(self.size.peer.into(), Release);
        let offset = self.clock.map_or(0, |clock| clock.offset());
        record.timestamp_offset.store(offset, Release);
        record.is_outgoing.store(is_outgoing.into(), Release);
        self.record_sent(self.machine.send_next());
        self.record_received(self.machine.receive_next() - usize::from(self.fin_received));
        self.record_settings();
    }

    /// For a change of options or owner, and for the peer's FIN. It makes the record live.
    pub(super) fn record_settings(&self) {
        let (record, route) = (self.record(), &self.envelope.route);
        (record.interface).store(route.interface.unwrap_or(0), Release);
        record.tos.store(route.tos.into(), Release);
        record.ttl.store(self.envelope.ttl().into(), Release);
        let resets = self.options.abort_on_close || matches!(self.owner, Owner::Listener);
        let flags = [
            (Record::LIVE, !self.is_opening()),
            (Record::RESETS, resets),
            (Record::FIN_RECEIVED, self.fin_received),
            (Record::SACK, self.recovery.has_sack()),
            (Record::TIMESTAMPS, self.clock.is_some()),
        ];
        let flags = flags.iter().map(|&(flag, is_on)| flag * u32::from(is_on));
        record.flags.store(flags.sum(), Release);
    }

    /// Comes before the segment leaves. A stack that took over with a lower number would ignore the
    /// peer's acknowledgments.
    #[inline(always)]
    pub(super) fn record_sent(&self, end: Seq) {
        self.record().sent.store(end.0, Release);
    }

    /// Comes before the bytes are acknowledged.
    #[inline(always)]
    pub(super) fn record_received(&self, end: Seq) {
        self.record_unread();
        self.record().received.store(end.0, Release);
    }

    #[inline(always)]
    pub(super) fn record_unread(&self) {
        (self.record().unread).store(self.machine.unread() as u32, Release);
    }

    /// For a connection that another stack is about to go on with, and may send all of.
    pub(crate) fn record_all_as_sent(&self) {
        let pending = self.outbox.unsent + usize::from(self.outbox.fin_pending);
        self.record_sent(self.machine.send_next() + pending);
    }

    pub(crate) fn record_as_outgoing(&self) {
        self.record().is_outgoing.store(1, Release);
    }

    pub(crate) fn drop_record(&mut self) {
        self.outbox.bytes.drop_record();
    }

    /// The written bytes that would be lost with the process.
    pub(crate) fn unstored(&self) -> usize {
        let bytes = &self.outbox.bytes;
        if bytes.is_stored() { 0 } else { bytes.len() }
    }
}
