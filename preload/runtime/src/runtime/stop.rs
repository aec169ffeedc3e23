//! A process that was stopped while the host got its first rules. Nothing that the devices have
//! kept for it was judged, and nobody can tell what came before the rules.

use std::collections::HashMap;

use sidewire_stack::Opening;

use super::{Runtime, deliver};
use crate::network::flow_of;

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
                let flow = Opening::of(packet).filter(|it| !it.is_tcp).map(flow_of);
                datagrams.extend(flow.map(|flow| (flow, packet.to_vec(), arrival, stamp)));
            })
        });
        let mut verdicts = HashMap::new();
        for (flow, packet, arrival, stamp) in datagrams {
            let verdict = verdicts.entry((flow, arrival.interface));
            if *verdict.or_insert_with(|| self.network.admits(flow, arrival.interface)) {
                deliver(&mut self.stack, self.now, &packet, arrival, stamp);
            }
        }
    }
}
