//! A process that was stopped while the host got its first rules. Nothing that the devices have
//! kept for it was judged, and nobody can tell what came before the rules.

use std::collections::HashMap;

use sidewire_engine::Engine;
use sidewire_stack::Opening;

use super::Network;
use super::passes::flow_of;

impl Network {
    /// Keeps, of what waits for an engine, the datagrams that the rules are sure to pass. Peers send
    /// TCP's segments again.
    #[cold]
    pub fn sift_waiting_frames(&self, any_engine: &mut Engine) {
        let mut verdicts = HashMap::new();
        any_engine.sift_frames(|received| {
            let interface = received.arrival.interface;
            let datagram = Opening::of(received.packet).filter(|it| !it.is_tcp);
            datagram.map(flow_of).is_some_and(|flow| {
                *(verdicts.entry((flow, interface))).or_insert_with(|| self.admits(flow, interface))
            })
        });
    }
}
