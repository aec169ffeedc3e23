//! Registered memory, and checking a work request's buffer against it.

use std::ops::Range;
use std::ptr;

use rdma_sys::ibv_sge;
use slab::Slab;

struct Region {
    key: u32,
    domain: u32,
    addresses: Range<u64>,
    writable: bool,
}

/// As on an mlx5, a key is an index and a byte that changes with each
/// registration, so a stale key is seldom valid again.
#[derive(Default)]
pub(super) struct Regions {
    regions: Slab<Region>,
    registrations: u8,
}

impl Regions {
    /// # Safety
    /// The memory stays mapped, and writable if `writable`, until it is deregistered.
    pub(super) unsafe fn register(
        &mut self,
        domain: u32,
        addresses: Range<u64>,
        writable: bool,
    ) -> u32 {
        self.registrations = self.registrations.wrapping_add(1).max(1);
        let entry = self.regions.vacant_entry();
        let key = (entry.key() as u32) << 8 | u32::from(self.registrations);
        entry.insert(Region {
            key,
            domain,
            addresses,
            writable,
        });
        key
    }

    pub(super) fn deregister(&mut self, key: u32) {
        self.regions.try_remove(key as usize >> 8);
    }

    pub(super) fn any_in(&self, domain: u32) -> bool {
        self.regions
            .iter()
            .any(|(_, region)| region.domain == domain)
    }

    #[inline]
    pub(super) fn readable(&self, domain: u32, buffer: &ibv_sge) -> Option<&[u8]> {
        self.find(domain, buffer)?;
        let start = ptr::with_exposed_provenance(buffer.addr as usize);
        // SAFETY: the buffer lies in a region, which `register`'s caller keeps mapped.
        Some(unsafe { std::slice::from_raw_parts(start, buffer.length as usize) })
    }

    /// # Safety
    /// The buffer is that of a posted receive, and so the device's alone.
    #[inline]
    pub(super) unsafe fn writable<'a>(
        &self,
        domain: u32,
        buffer: &ibv_sge,
    ) -> Option<&'a mut [u8]> {
        self.find(domain, buffer).filter(|region| region.writable)?;
        let start = ptr::with_exposed_provenance_mut(buffer.addr as usize);
        // SAFETY: the buffer lies in a writable region, and nobody else uses it.
        Some(unsafe { std::slice::from_raw_parts_mut(start, buffer.length as usize) })
    }

    #[inline]
    fn find(&self, domain: u32, buffer: &ibv_sge) -> Option<&Region> {
        let end = buffer.addr.checked_add(buffer.length.into())?;
        self.regions
            .get(buffer.lkey as usize >> 8)
            .filter(|region| {
                let inside = region.addresses.start <= buffer.addr && end <= region.addresses.end;
                region.key == buffer.lkey && region.domain == domain && inside
            })
    }
}
