//! An ELF object as the loader has laid it out, or would.

use std::ops::Range;

use elf::endian::LittleEndian;
use elf::{ElfBytes, abi};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Machine {
    X86_64,
    Aarch64,
}

#[derive(Clone, Copy)]
pub(crate) struct Segment<'a> {
    pub(crate) address: u64,
    pub(crate) bytes: &'a [u8],
    pub(crate) is_code: bool,
    /// Where it starts in the object's file.
    pub(crate) offset: u64,
}

impl<'a> Segment<'a> {
    pub(crate) fn end(&self) -> u64 {
        self.address + self.bytes.len() as u64
    }

    pub(crate) fn contains(&self, address: u64) -> bool {
        (self.address..self.end()).contains(&address)
    }

    pub(crate) fn get(&self, range: Range<u64>) -> Option<&'a [u8]> {
        let index = |address: u64| usize::try_from(address.checked_sub(self.address)?).ok();
        self.bytes.get(index(range.start)?..index(range.end)?)
    }
}

#[derive(Clone)]
pub struct Image<'a> {
    pub(crate) machine: Machine,
    pub(crate) segments: Vec<Segment<'a>>,
    /// The address of `.eh_frame_hdr`.
    pub(crate) unwind_index: Option<u64>,
}

impl<'a> Image<'a> {
    /// No segment ends beyond this, so that sums of addresses cannot overflow.
    const HIGHEST: u64 = 1 << 62;
    /// Linkers make a handful. With many that overlap, a small file would be much work.
    const MOST_SEGMENTS: usize = 64;

    /// `None` unless the bytes are a 64-bit ELF file for a processor that we know.
    pub fn of_file(file: &'a [u8]) -> Option<Self> {
        let elf = ElfBytes::<LittleEndian>::minimal_parse(file).ok()?;
        let machine = match elf.ehdr.e_machine {
            abi::EM_X86_64 => Machine::X86_64,
            abi::EM_AARCH64 => Machine::Aarch64,
            _ => return None,
        };
        let mut image = Self::new(machine);
        for header in elf.segments()? {
            match header.p_type {
                abi::PT_GNU_EH_FRAME => image.unwind_index = Some(header.p_vaddr),
                abi::PT_LOAD if header.p_vaddr < Self::HIGHEST => image.segments.push(Segment {
                    address: header.p_vaddr,
                    bytes: elf.segment_data(&header).ok()?,
                    is_code: header.p_flags & abi::PF_X != 0,
                    offset: header.p_offset,
                }),
                _ => {}
            }
        }
        (image.segments.len() <= Self::MOST_SEGMENTS).then_some(image)
    }

    pub(crate) fn new(machine: Machine) -> Self {
        Self {
            machine,
            segments: Vec::new(),
            unwind_index: None,
        }
    }

    pub(crate) fn code(&self) -> impl Iterator<Item = &Segment<'a>> {
        self.segments.iter().filter(|segment| segment.is_code)
    }

    pub(crate) fn segment_at(&self, address: u64) -> Option<&Segment<'a>> {
        self.segments.iter().find(|it| it.contains(address))
    }

    /// The bytes from `address` to the end of its segment.
    pub(crate) fn from(&self, address: u64) -> Option<&'a [u8]> {
        let segment = self.segment_at(address)?;
        segment.get(address..segment.end())
    }
}
