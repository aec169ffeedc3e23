//! Fields by their offsets. As in the kernel's ABI, one that is past the end reads as zero.

pub(crate) trait Fields {
    fn array<const N: usize>(&self, offset: usize) -> [u8; N];

    /// Does nothing past the end, where an older caller has no room.
    fn put<const N: usize>(&mut self, offset: usize, value: [u8; N]);

    fn u8(&self, offset: usize) -> u8 {
        self.array::<1>(offset)[0]
    }

    fn u16(&self, offset: usize) -> u16 {
        u16::from_ne_bytes(self.array(offset))
    }

    fn u32(&self, offset: usize) -> u32 {
        u32::from_ne_bytes(self.array(offset))
    }

    fn u64(&self, offset: usize) -> u64 {
        u64::from_ne_bytes(self.array(offset))
    }

    fn be16(&self, offset: usize) -> u16 {
        u16::from_be_bytes(self.array(offset))
    }

    fn be32(&self, offset: usize) -> u32 {
        u32::from_be_bytes(self.array(offset))
    }

    fn be64(&self, offset: usize) -> u64 {
        u64::from_be_bytes(self.array(offset))
    }

    fn put32(&mut self, offset: usize, value: u32) {
        self.put(offset, value.to_ne_bytes());
    }
}

impl Fields for [u8] {
    fn array<const N: usize>(&self, offset: usize) -> [u8; N] {
        let field = self.get(offset..).and_then(<[u8]>::first_chunk);
        field.copied().unwrap_or([0; N])
    }

    fn put<const N: usize>(&mut self, offset: usize, value: [u8; N]) {
        if let Some(field) = self.get_mut(offset..).and_then(<[u8]>::first_chunk_mut) {
            *field = value;
        }
    }
}
