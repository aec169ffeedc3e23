//! A process that was stopped while the host got its first rules. Nothing that the devices have
//! kept for it was judged, and nobody can tell what came before the rules.

use std::collections::HashMap;

use sidewire_stack::Opening;

use super::{Runtime, deliver};
use crate::network::{Received, flow_of};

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
            self.network.receive(1, |received| {
                let opening = Opening::of(received.packet).filter(|it| !it.is_tcp);
                let rest = Received {
                    packet: &[],
                    ..received
                };
                datagrams.extend(opening.map(|it| (flow_of(it), received.packet.to_vec(), rest)));
            })
        });
        let mut verdicts = HashMap::new();
        for (flow, packet, rest) in &datagrams {
            let interface = rest.arrival.interface;
            let verdict = verdicts.entry((*flow, interface));
            if *verdict.or_insert_with(|| self.network.admits(*flow, interface)) {
                deliver(&mut self.stack, self.now, Received { packet, ..*rest });
            }
        }
    }
}
