//! The moment at which a flow changes engines. Both queues may have been getting its frames.

use std::collections::VecDeque;
use std::hash::{BuildHasher, RandomState};
use std::net::SocketAddr;
use std::time::Duration;

use sidewire_stack::{Instant, Opening, ends_of};

use super::{Engine, deliver};
use crate::clock;

/// The two copies of a frame reach their queues at most this far apart.
const SKEW: Duration = Duration::from_micros(200);
/// A flow that never lets the queues be found in step is cut after this long anyway.
const LONGEST_SEARCH: Duration = Duration::from_millis(20);

impl Engine {
    /// Takes what has come, for a holder of the lock who is not the engine's own thread.
    pub fn catch_up(&mut self) {
        self.now = clock::now();
        self.turn();
    }

    /// Takes what has come, and gives `to` the segments of the connection with these ends.
    pub fn forward(&mut self, ends: (SocketAddr, SocketAddr), to: &mut Self) {
        (self.now, to.now) = (clock::now(), clock::now());
        self.sift_frames(|received| {
            let is_theirs = ends_of(received.packet) == Some(ends)
                && Opening::of(received.packet).is_none_or(|it| it.is_tcp);
            if is_theirs {
                deliver(&mut to.stack, to.now, *received);
            }
            !is_theirs
        });
        self.transmit();
        to.transmit();
    }
}

/// Takes frames from both engines until each has had the same datagrams for `port`. A socket that
/// moves at that point loses none, and gets none twice.
pub fn align(one: &mut Engine, other: &mut Engine, port: u16) {
    let (start, hasher) = (clock::now(), RandomState::new());
    // For each engine: the datagrams of which the other has yet to show a copy.
    let mut unmatched: [VecDeque<(u64, Instant)>; 2] = Default::default();
    loop {
        let now = clock::now();
        for (side, engine) in [&mut *one, &mut *other].into_iter().enumerate() {
            engine.sift_frames(|received| {
                if Opening::of(received.packet)
                    .is_some_and(|it| !it.is_tcp && it.destination.port() == port)
                {
                    let hash = hasher.hash_one(received.packet);
                    match unmatched[1 - side].iter().position(|it| it.0 == hash) {
                        Some(position) => _ = unmatched[1 - side].remove(position),
                        None => unmatched[side].push_back((hash, clock::now())),
                    }
                }
                true
            });
        }
        // Old ones have no copy to come: it was taken before we began, or predates the second rule.
        (unmatched.iter_mut()).for_each(|it| it.retain(|it| now < it.1 + SKEW));
        let is_in_step = now > start + SKEW && unmatched.iter().all(VecDeque::is_empty);
        if is_in_step || now > start + LONGEST_SEARCH {
            return [one, other].into_iter().for_each(Engine::transmit);
        }
    }
}
