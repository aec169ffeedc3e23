//! A long cable: frames pass between two interfaces after a delay. Unlike netem, it needs nothing
//! of the kernel but packet sockets.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::thread;
use std::time::{Duration, Instant};

use crate::Tap;

/// How often an idle relay looks whether it is still wanted.
const IDLE: Duration = Duration::from_millis(200);
/// Frames are read in batches while others are under way, each of which may be this much late.
const TICK: Duration = Duration::from_micros(100);

/// Its threads end soon after it is dropped.
pub(crate) struct Relay(Arc<AtomicBool>);

impl Relay {
    pub(crate) fn start(taps: [Tap; 2], delay: Duration) -> io::Result<Self> {
        let (relay, taps) = (Self(Arc::default()), Arc::new(taps));
        for side in 0..2 {
            let (taps, is_dropped) = (taps.clone(), relay.0.clone());
            thread::Builder::new()
                .name("lab relay".into())
                .spawn(move || {
                    let mut under_way = VecDeque::new();
                    while !is_dropped.load(Relaxed) {
                        carry(&taps[side], &taps[1 - side], delay, &mut under_way);
                    }
                })?;
        }
        Ok(relay)
    }
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.0.store(true, Relaxed);
    }
}

fn carry(from: &Tap, to: &Tap, delay: Duration, under_way: &mut VecDeque<(Instant, Vec<u8>)>) {
    match under_way.is_empty() {
        true => from.wait(IDLE),
        false => thread::sleep(TICK),
    }
    while let Some(frame) = from.receive_with_offloads() {
        under_way.push_back((Instant::now() + delay, frame));
    }
    let now = Instant::now();
    while let Some((_, frame)) = under_way.pop_front_if(|(due, _)| *due <= now) {
        // A link that is down loses it.
        let _ = to.send_with_offloads(&frame);
    }
}
