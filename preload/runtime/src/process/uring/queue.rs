//! Our own view of a ring's submission queue.

use std::ops::Range;
use std::os::fd::{BorrowedFd, RawFd};
use std::ptr;

use rustix::io_uring::{IORING_OFF_SQ_RING, IORING_OFF_SQES, IoringSetupFlags, io_uring_params};
use rustix::mm::{self, MapFlags, ProtFlags};

use super::listing::Listing;

const NO_MMAP: u32 = 1 << 14;
const NO_SQARRAY: u32 = 1 << 16;
const SQE_MIXED: u32 = 1 << 19;
/// Up to `IORING_SETUP_SQ_REWIND`. A later flag might change the layout.
const KNOWN_FLAGS: u32 = (1 << 21) - 1;

/// `io_uring_sqe`
#[derive(Clone, Copy, PartialEq, Eq)]
#[repr(C)]
pub(super) struct Entry {
    pub(super) opcode: u8,
    pub(super) flags: u8,
    pub(super) priority: u16,
    pub(super) fd: RawFd,
    pub(super) offset: u64,
    pub(super) address: u64,
    pub(super) length: u32,
    pub(super) operation_flags: u32,
    pub(super) user_data: u64,
    pub(super) buffer_and_personality: u32,
    pub(super) input: RawFd,
    pub(super) rest: [u64; 2],
}

/// How the queue is laid out, or the ways in which it may be.
pub(super) struct Layout {
    entries: u32,
    head: u32,
    tail: u32,
    /// Where the array is that maps positions to entries. `None` stands for having none.
    arrays: Vec<Option<u32>>,
    entry_sizes: Vec<usize>,
    /// The program's own memory for the queue and the entries.
    memory: Option<[u64; 2]>,
    /// Every entry that we see is one that the kernel will see.
    is_exact: bool,
}

impl Layout {
    /// From what `io_uring_setup` has filled in.
    pub(super) fn of(parameters: &io_uring_params) -> Option<Self> {
        let (flags, offsets) = (parameters.flags.bits(), &parameters.sq_off);
        let is_wide = parameters.flags.contains(IoringSetupFlags::SQE128);
        let memory = [parameters.cq_off.user_addr, offsets.user_addr].map(|it| it.ptr as u64);
        (flags & !KNOWN_FLAGS == 0).then(|| Self {
            entries: parameters.sq_entries,
            head: offsets.head,
            tail: offsets.tail,
            arrays: vec![(flags & NO_SQARRAY == 0).then_some(offsets.array)],
            entry_sizes: vec![size_of::<Entry>() << u8::from(is_wide)],
            memory: (flags & NO_MMAP != 0).then_some(memory),
            is_exact: flags & SQE_MIXED == 0,
        })
    }

    /// For a ring whose set-up we did not see. The kernel does not tell its flags, so this allows
    /// for all that fit the program's mappings. A ring of our own, as large, shows the offsets.
    pub(super) fn guess(listing: &Listing) -> Option<Self> {
        let (entries, completions) = listing.sizes()?;
        let [queue_room, entries_room] = listing.mapped_lengths()?;
        let twin = |flags| {
            let mut parameters = io_uring_params::default();
            (parameters.flags, parameters.cq_entries) =
                (IoringSetupFlags::CQSIZE | flags, completions);
            // SAFETY: the parameters name no descriptor and no memory.
            unsafe { rustix::io_uring::io_uring_setup(entries, &mut parameters) }.ok()?;
            Some(parameters)
        };
        let mut layout = Self::of(&twin(IoringSetupFlags::empty())?)?;
        layout
            .arrays
            .extend(twin(IoringSetupFlags::CQE32).map(|it| Some(it.sq_off.array)));
        layout.arrays.retain(|array| {
            array.is_some_and(|it| it as usize + 4 * entries as usize <= queue_room)
        });
        layout.arrays.push(None);
        layout.entry_sizes.push(2 * size_of::<Entry>());
        layout
            .entry_sizes
            .retain(|size| size * entries as usize <= entries_room);
        layout.is_exact = false;
        (!layout.entry_sizes.is_empty()).then_some(layout)
    }
}

struct Region {
    start: *mut u8,
    /// 0 if the memory is the program's.
    mapped: usize,
}

impl Region {
    fn map(ring: RawFd, offset: u64, length: usize) -> Option<Self> {
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address, and refuses a number that is not open.
        let start = unsafe {
            mm::mmap(
                ptr::null_mut(),
                length,
                access,
                MapFlags::SHARED,
                BorrowedFd::borrow_raw(ring),
                offset,
            )
        };
        Some(Self {
            start: start.ok()?.cast(),
            mapped: length,
        })
    }
}

impl Drop for Region {
    fn drop(&mut self) {
        if self.mapped > 0 {
            // SAFETY: the mapping is ours.
            let _ = unsafe { mm::munmap(self.start.cast(), self.mapped) };
        }
    }
}

/// Its mappings keep the ring alive, so it must go when the program closes that.
pub(super) struct Queue {
    layout: Layout,
    queue: Region,
    entries: Region,
}

/// An entry's place in a [`Queue`].
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) struct Slot(usize);

impl Queue {
    pub(super) fn open(ring: RawFd, layout: Layout) -> Option<Self> {
        let count = layout.entries as usize;
        let ends = layout
            .arrays
            .iter()
            .flatten()
            .map(|&array| array as usize + 4 * count);
        let queue_length = ends.fold(layout.head.max(layout.tail) as usize + 4, usize::max);
        let [queue, entries] = match layout.memory {
            Some(addresses) => addresses.map(|address| Region {
                start: ptr::with_exposed_provenance_mut(address as usize),
                mapped: 0,
            }),
            None => [
                Region::map(ring, IORING_OFF_SQ_RING, queue_length)?,
                Region::map(ring, IORING_OFF_SQES, count * layout.entry_sizes.last()?)?,
            ],
        };
        Some(Self {
            layout,
            queue,
            entries,
        })
    }

    fn word(&self, offset: u32) -> u32 {
        // SAFETY: the layout's offsets lie in the region.
        unsafe {
            self.queue
                .start
                .add(offset as usize)
                .cast::<u32>()
                .read_volatile()
        }
    }

    /// The positions that the kernel is about to read, if it is asked for `count` entries. Under
    /// `IORING_SETUP_SQ_REWIND` the head and the tail stay at zero.
    pub(super) fn pending(&self, count: u32) -> Range<u64> {
        let (head, tail) = (self.word(self.layout.head), self.word(self.layout.tail));
        let queued = if (head, tail) == (0, 0) {
            count
        } else {
            tail.wrapping_sub(head)
        };
        head.into()..u64::from(head) + u64::from(queued.min(count).min(self.layout.entries))
    }

    pub(super) fn has_consumed(&self, position: u64) -> bool {
        let (head, tail) = (self.word(self.layout.head), self.word(self.layout.tail));
        (position as u32).wrapping_sub(head) >= tail.wrapping_sub(head)
    }

    /// Where the entry at a position is, by each possible layout.
    pub(super) fn slots(&self, position: u64) -> impl Iterator<Item = Slot> {
        let position = position as u32 & (self.layout.entries - 1);
        let indices = (self.layout.arrays.iter())
            .map(move |array| array.map_or(position, |array| self.word(array + 4 * position)));
        (indices.filter(|&index| index < self.layout.entries)).flat_map(|index| {
            (self.layout.entry_sizes.iter()).map(move |size| Slot(index as usize * size))
        })
    }

    pub(super) fn get(&self, slot: Slot) -> Entry {
        // SAFETY: every slot lies in the region.
        unsafe {
            self.entries
                .start
                .add(slot.0)
                .cast::<Entry>()
                .read_volatile()
        }
    }

    pub(super) fn set(&self, slot: Slot, entry: Entry) {
        // SAFETY: every slot lies in the region.
        unsafe {
            self.entries
                .start
                .add(slot.0)
                .cast::<Entry>()
                .write_volatile(entry)
        }
    }

    pub(super) fn is_exact(&self) -> bool {
        self.layout.is_exact
    }
}
