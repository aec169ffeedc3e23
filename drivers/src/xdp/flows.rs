//! The steered flows, and the map in which the XDP program finds them.

use std::os::fd::AsRawFd;

use rustix::io::Errno;

use super::key::{self, Key};
use super::plan::refused;
use crate::bpf::Map;
use crate::steered::Steered;
use crate::{DeviceError, Flow, FlowId, OpenError, QueueId};

/// The map's buckets, 16 bytes for each possible entry, are allocated at once.
const CAPACITY: u32 = 1 << 17;

pub(super) struct Flows {
    map: Map<{ key::LENGTH }>,
    steered: Steered<Key>,
}

impl Flows {
    pub(super) fn new() -> Result<Self, OpenError> {
        Ok(Self {
            map: Map::hash(CAPACITY).map_err(refused("making a BPF map"))?,
            steered: Steered::new(),
        })
    }

    pub(super) fn map(&self) -> &impl AsRawFd {
        &self.map
    }

    pub(super) fn add(&mut self, flow: &Flow) -> Result<FlowId, DeviceError> {
        // Flows that differ only in an IPv6 scope or flow label share a key.
        let remote = flow
            .remote
            .map(|remote| (remote.ip(), remote.port()).into());
        let flow = Flow { remote, ..*flow };
        let install = || {
            let key = key::of(&flow).ok_or(Errno::INVAL)?;
            self.map.insert(&key, 0).map(|()| key)
        };
        let failed = DeviceError::of("steering a flow");
        self.steered
            .add(&flow, QueueId::FIRST, || install().map_err(failed))
    }

    pub(super) fn remove(&mut self, flow: FlowId) {
        if let Some(key) = self.steered.remove(flow)
            && let Err(errno) = self.map.remove(&key)
        {
            tracing::warn!(%errno, "a flow stays hidden from the kernel");
        }
    }
}

/// The program, and with it the map, lasts as long as the queue does.
impl Drop for Flows {
    fn drop(&mut self) {
        for key in self.steered.rules() {
            let _ = self.map.remove(key);
        }
    }
}
