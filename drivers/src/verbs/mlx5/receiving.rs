//! The receive ring. Each descriptor names the same buffer for good, so posting is only a count.

use super::barriers;
use super::completions::Completions;
use crate::DeviceError;
use crate::verbs::mlx5dv::{CompletionLayout, QueuePairLayout};
use crate::verbs::objects::Objects;
use crate::verbs::pool::Slots;
use crate::verbs::rings::{Arrival, RECEIVE_BATCH, ReceiveRing};

/// `MLX5_CQE_RESP_SEND`
const RECEIVED: u8 = 2;

/// `struct mlx5_wqe_data_seg`, which sends use too.
pub(super) fn buffer_segment(start: *mut u8, length: usize, slots: &Slots) -> [u64; 2] {
    let length_and_key = (length as u64) << 32 | u64::from(slots.key());
    [length_and_key, start.expose_provenance() as u64].map(u64::to_be)
}

pub(in crate::verbs) struct Receives {
    completions: Completions,
    record: *mut u32,
}

// SAFETY: the rings are memory that only this and the device use.
unsafe impl Send for Receives {}

impl Receives {
    pub(super) fn new(
        objects: &Objects,
        pair: &QueuePairLayout,
        completions: &CompletionLayout,
    ) -> Option<Self> {
        let (ring, slots) = (&pair.receives, objects.receive_slots());
        if ring.stride as usize != size_of::<[u64; 2]>() || ring.entries as usize != slots.count() {
            return None;
        }
        for index in 0..slots.count() {
            let segment = buffer_segment(slots.address(index as u64), slots.size(), &slots);
            // SAFETY: the ring has so many descriptors of this size, and none is posted.
            unsafe { ring.start.cast::<[u64; 2]>().add(index).write(segment) };
        }
        Some(Self {
            completions: Completions::new(objects, completions, RECEIVED),
            record: pair.record.cast(),
        })
    }
}

impl ReceiveRing for Receives {
    #[inline(always)]
    fn poll(&mut self) -> Result<Option<Arrival>, DeviceError> {
        self.completions.poll(|entry, timestamp| Arrival {
            length: entry.length(),
            checksums_verified: entry.checksums_verified(),
            timestamp,
        })
    }

    fn post(&mut self, first: u64) -> Result<(), DeviceError> {
        // Our reads of the buffers come first, and so does room for their completions.
        barriers::after_ownership();
        self.completions.acknowledge();
        barriers::before_record();
        let posted = (first + RECEIVE_BATCH as u64) as u16;
        // SAFETY: the record is this queue pair's.
        unsafe { self.record.write_volatile(u32::from(posted).to_be()) };
        Ok(())
    }

    fn arm(&mut self, events: u32) -> Result<(), DeviceError> {
        self.completions.arm(events);
        Ok(())
    }

    fn start_timestamps(&mut self) -> bool {
        self.completions.start_timestamps()
    }

    fn restart(&mut self) {
        self.completions.drain();
    }
}
