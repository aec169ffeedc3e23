//! The runner's side of the proof on rings: while a connection is claimed, the kernel's own
//! counters for its sockets must not show one byte.

use std::collections::BTreeMap;

use serde_json::Value;

use super::report::{Ports, Reading};
use crate::{TIME_LIMIT, holds_within, stat};

/// No ring is full with fewer bytes.
const SMALLEST_RING: u64 = 16 << 10;

#[derive(Default)]
pub(crate) struct Claims {
    /// What the kernel had carried for each connection when its claim began.
    open: BTreeMap<Ports, u64>,
    /// What it carried during each claim that has ended.
    carried: Vec<u64>,
    /// Claims that a stretch's end found with no socket left to read.
    unread: usize,
}

impl Claims {
    pub(crate) fn begin(&mut self, Reading { ports, bytes }: Reading) {
        self.open.entry(ports).or_insert(bytes);
    }

    pub(crate) fn end(&mut self, Reading { ports, bytes }: Reading) {
        if let Some(before) = self.open.remove(&ports) {
            self.carried.push(bytes.saturating_sub(before));
        }
    }

    pub(crate) fn end_stretch(&mut self) {
        self.unread += std::mem::take(&mut self.open).len();
    }

    /// Whether there were claims, and each has had its second reading.
    pub(crate) fn are_complete(&self) -> bool {
        !self.carried.is_empty() && self.unread == 0
    }

    pub(crate) fn faults(&self) -> impl Iterator<Item = String> {
        let broken = self.carried.iter().enumerate().filter(|it| *it.1 > 0);
        let broken = broken.map(|(index, bytes)| {
            format!("the kernel carried {bytes} bytes that were a ring's, in claim {index}")
        });
        broken.chain((self.unread > 0).then(|| "a claim has no second reading".into()))
    }

    /// Whether every broken claim may be that of a ring that stayed full.
    pub(crate) fn may_have_stalled(&self) -> bool {
        let least = self.carried.iter().filter(|&&bytes| bytes > 0).min();
        least.is_some_and(|&bytes| bytes >= SMALLEST_RING)
    }
}

/// Waits until `sidewire stat` shows each of the process's ends of the connection on a ring.
pub(crate) fn await_ring(pid: u32, ports: Ports) -> Result<(), String> {
    let mut ends = Vec::new();
    let has_moved = holds_within(TIME_LIMIT / 6, || {
        let report = stat(pid);
        let sockets = report["sockets"].as_array().into_iter().flatten();
        ends = (sockets.filter(|it| ports_of(it) == Some(ports)).cloned()).collect();
        !ends.is_empty() && ends.iter().all(|it| it["via"][0]["driver"] == "ring")
    });
    match has_moved {
        true => Ok(()),
        false => Err(format!("no ring came for {}", Value::from(ends))),
    }
}

fn ports_of(socket: &Value) -> Option<Ports> {
    let port = |end: &str| socket[end].as_str()?.rsplit_once(':')?.1.parse().ok();
    Some(Ports::of(port("local")?, port("peer")?))
}
