//! Where functions start and end, from the unwind tables. Stripped objects keep those.

use std::ops::Range;

use gimli::{
    BaseAddresses, EhFrame, EhFrameHdr, EndianSlice, LittleEndian, ParsedEhFrameHdr, UnwindSection,
};

use crate::Image;

type Bytes<'a> = EndianSlice<'a, LittleEndian>;

pub(crate) struct Functions<'a> {
    bases: BaseAddresses,
    index: ParsedEhFrameHdr<Bytes<'a>>,
    frames: EhFrame<Bytes<'a>>,
}

impl<'a> Functions<'a> {
    pub(crate) fn of(image: &Image<'a>) -> Option<Self> {
        let address = image.unwind_index?;
        let bases = BaseAddresses::default().set_eh_frame_hdr(address);
        let index = EhFrameHdr::new(image.from(address)?, LittleEndian);
        let index = index.parse(&bases, 8).ok()?;
        let frames = index.eh_frame_ptr().direct().ok()?;
        Some(Self {
            bases: bases.set_eh_frame(frames),
            index,
            frames: EhFrame::new(image.from(frames)?, LittleEndian),
        })
    }

    /// The last function that starts at or before `address`. It may also end before it.
    pub(crate) fn at_or_before(&self, address: u64) -> Option<Range<u64>> {
        let table = self.index.table()?;
        let entry = table.lookup(address, &self.bases).ok()?.direct().ok()?;
        let offset = entry.checked_sub(self.index.eh_frame_ptr().pointer())?;
        let offset = gimli::EhFrameOffset(usize::try_from(offset).ok()?);
        let frame = (self.frames).fde_from_offset(&self.bases, offset, EhFrame::cie_from_offset);
        let frame = frame.ok().filter(|it| it.initial_address() <= address)?;
        Some(frame.initial_address()..frame.initial_address().checked_add(frame.len())?)
    }
}
