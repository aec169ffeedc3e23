//! A process that was stopped while the host got its first rules. Nothing that the devices have
//! kept for it was judged, and nobody can tell what came before the rules.

use std::collections::HashMap;

use sidewire_host::firewall::{Flow, Transport};
use sidewire_stack::ends_of_datagram;

use super::{Runtime, deliver};

/// More than any device holds, yet a flood cannot keep us for ever.
const MOST_FRAMES: usize = 1 << 16;

impl Runtime {
    /// For before any frame is taken from a device.
    #[inline]
    pub(crate) fn notice_stop(&mut self) {
        if self.network.has_been_stopped(self.now) && self.network.has_missed_first_rules() {
            self.sift_waiting_frames();
        }
    }

    /// Keeps the datagrams that the rules are sure to pass. Peers send TCP's segments again.
    #[cold]
    fn sift_waiting_frames(&mut self) {
        let mut datagrams = Vec::new();
        (0..MOST_FRAMES).all(|_| {
            self.network.receive(1, |packet, arrival, stamp| {
                let ends = ends_of_datagram(packet);
                datagrams.extend(ends.map(|ends| (ends, packet.to_vec(), arrival, stamp)));
            })
        });
        let mut verdicts = HashMap::new();
        for (ends, packet, arrival, stamp) in datagrams {
            let (flow, interface) = (Flow::new(Transport::Udp, ends), arrival.interface);
            let verdict = verdicts.entry((flow, interface));
            if *verdict.or_insert_with(|| self.network.admits_first_datagram(flow, interface)) {
                deliver(&mut self.stack, self.now, &packet, arrival, stamp);
            }
        }
    }
}
