//! How much memory an interface's frames get, and in what pieces.

use super::umem::HEADROOM;
use crate::headers::ETHERNET_HEADER;

/// Drivers want room for two VLAN tags and the frame check sequence, and round
/// a chunk's room down to a multiple of 128.
const DRIVER_SLACK: usize = 12 + 128;
/// `struct skb_shared_info`, which shares a page with a frame that is in one piece.
const SHARED_INFO: usize = 320;
const SMALL_CHUNK: usize = 2048;
const LARGE_CHUNK: usize = 4096;
/// Shared among the receive queues. With the transmit memory it fits the usual
/// limit of 8 MiB on locked memory.
const RECEIVE_BYTES: usize = 4 << 20;
const TRANSMIT_BYTES: usize = 1 << 20;
/// Drivers post chunks in batches, and starve on fewer.
const FEWEST_CHUNKS: u32 = 256;
/// Beyond the NIC's ring: for frames that wait for us, while the ring is kept full.
const SPARE_CHUNKS: u32 = 256;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) struct Layout {
    pub(super) queues: u32,
    pub(super) max_frame: usize,
    pub(super) chunk_size: usize,
    /// A frame may take several chunks, which needs Linux 6.6.
    pub(super) multi_buffer: bool,
    /// For each queue.
    pub(super) receive_chunks: u32,
    pub(super) transmit_chunks: u32,
}

impl Layout {
    pub(super) fn new(mtu: u32, queues: u32) -> Self {
        let max_frame = mtu as usize + ETHERNET_HEADER;
        let fits = |chunk_size| HEADROOM + max_frame + DRIVER_SLACK <= chunk_size;
        let chunk_size = if fits(SMALL_CHUNK) {
            SMALL_CHUNK
        } else {
            LARGE_CHUNK
        };
        let share = (RECEIVE_BYTES / chunk_size) as u32 / queues.next_power_of_two();
        Self {
            queues,
            max_frame,
            chunk_size,
            multi_buffer: !fits(LARGE_CHUNK - SHARED_INFO),
            receive_chunks: share.max(FEWEST_CHUNKS),
            transmit_chunks: (TRANSMIT_BYTES / chunk_size) as u32,
        }
    }

    /// The same with enough chunks to fill receive rings of this length, as zero-copy drivers try to.
    pub(super) fn filling(self, ring: u32) -> Self {
        Self {
            receive_chunks: self.receive_chunks.max(ring.saturating_add(SPARE_CHUNKS)),
            ..self
        }
    }

    pub(super) fn locked_bytes(&self) -> usize {
        let receiving = self.queues as usize * self.receive_chunks as usize;
        (receiving + self.transmit_chunks as usize) * self.chunk_size
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn chunks_grow_with_the_mtu_and_then_chain() {
        let shape = |mtu| Layout::new(mtu, 1);
        let shapes = [1500, 3000, 9000].map(shape);
        let shapes = shapes.map(|layout| (layout.chunk_size, layout.multi_buffer));
        assert_eq!(shapes, [(2048, false), (4096, false), (4096, true)]);
    }

    #[test]
    fn queues_share_the_memory_down_to_a_floor() {
        let mebibytes = [1, 3, 8, 16, 64].map(|n| Layout::new(1500, n).locked_bytes() >> 20);
        assert_eq!(mebibytes, [5, 4, 5, 9, 33]);
    }

    #[test]
    fn every_queue_can_fill_the_nics_ring_with_chunks_to_spare() {
        let chunks = |queues, ring| Layout::new(1500, queues).filling(ring).receive_chunks;
        assert_eq!(
            [chunks(1, 512), chunks(16, 512), chunks(16, 2048)],
            [2048, 768, 2304]
        );
    }
}
