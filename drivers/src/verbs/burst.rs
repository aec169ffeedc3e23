//! The buffers for long TCP packets, which the device cuts into frames.

use rdma_sys::{ibv_send_flags, ibv_send_wr, ibv_sge, ibv_wr_opcode, tso_t};

use super::pool::Slots;
use crate::Cut;

/// Together they keep a 100 Gbit/s link busy for 40 µs.
pub(super) const COUNT: usize = 8;
pub(super) const LONGEST: usize = 64 << 10;
/// Ethernet, IPv6, and TCP with timestamps, in the 16-byte units of an mlx5's descriptor.
pub(super) const LONGEST_HEADERS: u16 = 96;

pub(super) struct Bursts {
    slots: Slots,
    /// For each slot, how many sends must have completed before it is free.
    busy_until: [u64; COUNT],
    next: usize,
    /// The length of the packet in the next slot, and its cut, while it awaits its `commit`.
    reserved: Option<(usize, Cut)>,
}

impl Bursts {
    pub(super) fn new(slots: Slots) -> Self {
        Self {
            slots,
            busy_until: [0; COUNT],
            next: 0,
            reserved: None,
        }
    }

    /// The next slot, unless the device may still read it.
    pub(super) fn reserve(&mut self, completed: u64, length: usize, cut: Cut) -> Option<*mut u8> {
        (completed >= self.busy_until[self.next]).then(|| {
            self.reserved = Some((length, cut));
            self.slots.address(self.next)
        })
    }

    /// Takes the reserved packet as send number `sent`. The caller joins request and buffer.
    pub(super) fn take(&mut self, sent: u64) -> Option<(ibv_send_wr, ibv_sge)> {
        let (length, cut) = self.reserved.take()?;
        let start = self.slots.address(self.next);
        self.busy_until[self.next] = sent;
        self.next = (self.next + 1) % COUNT;
        // SAFETY: a request is numbers and raw pointers.
        let mut request: ibv_send_wr = unsafe { std::mem::zeroed() };
        request.wr_id = sent;
        request.opcode = ibv_wr_opcode::IBV_WR_TSO;
        request.num_sge = 1;
        request.send_flags =
            (ibv_send_flags::IBV_SEND_SIGNALED | ibv_send_flags::IBV_SEND_IP_CSUM).0;
        request.bind_mw_tso_union.tso = tso_t {
            hdr: start.cast(),
            hdr_sz: cut.headers,
            mss: cut.segment,
        };
        let headers = usize::from(cut.headers);
        let payload = ibv_sge {
            addr: start.wrapping_add(headers).expose_provenance() as u64,
            length: (length - headers) as u32,
            lkey: self.slots.key,
        };
        Some((request, payload))
    }
}
