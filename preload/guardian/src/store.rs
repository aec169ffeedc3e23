//! The two files in memory that hold our connections' records and unacknowledged bytes.

use std::cell::UnsafeCell;
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::{ptr, slice};

use rustix::fs::{FallocateFlags, MemfdFlags, fallocate};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use sidewire_stack::{Block, Record};
use sidewire_sys::{Lock, PrivateFd, check_file_size, kernel, memory_file};

use crate::program::contract::NAME;

/// A file grows by at least this, which is whole pages on any processor.
const CHUNK: usize = 64 << 10;
const SMALLEST_BLOCK: usize = 4096;
/// Blocks from this size on count against `--memory-mb`.
const LARGE: usize = 16 << 10;
/// Of each size up to a mebibyte, so many bytes of free blocks keep their pages, so that connections
/// which come and go cost no system call.
const SPARE_BYTES: usize = 1 << 20;
const MOST_SPARES: usize = 16;

static LARGE_BYTES: AtomicUsize = AtomicUsize::new(0);

/// The bytes in large blocks that are in use.
pub fn large_bytes() -> usize {
    LARGE_BYTES.load(Relaxed)
}

/// It is never dropped, and its memory never unmapped. A child gets none of it.
pub struct Store {
    records: PrivateFd,
    blocks: PrivateFd,
    lock: Lock,
    lists: UnsafeCell<Lists>,
    has_warned: AtomicBool,
}

// SAFETY: `lists` is used only under the lock.
unsafe impl Sync for Store {}

#[derive(Default)]
struct Lists {
    free_records: Vec<&'static Record>,
    records_length: usize,
    /// By the logarithm of their size: the free blocks that have pages, and those that have none.
    spares: [Vec<Block>; 32],
    holes: [Vec<Block>; 32],
    /// The end of the file, where no block has been yet.
    rest: Block,
}

impl Store {
    pub fn new() -> Result<&'static Self, Errno> {
        let file = || PrivateFd::new(memory_file(NAME, MemfdFlags::NOEXEC_SEAL)?);
        Ok(Box::leak(Box::new(Self {
            records: file()?,
            blocks: file()?,
            lock: Lock::new(),
            lists: UnsafeCell::default(),
            has_warned: AtomicBool::new(false),
        })))
    }

    pub(crate) fn files(&self) -> [RawFd; 2] {
        [self.records.as_raw_fd(), self.blocks.as_raw_fd()]
    }

    fn with_lists<T>(&self, work: impl FnOnce(&mut Lists) -> T) -> T {
        // SAFETY: the lock is held, and no `work` takes it again.
        let locked = || work(unsafe { &mut *self.lists.get() });
        self.lock.hold(kernel::thread_id() as u32, locked)
    }

    #[cold]
    fn add_records(&self, lists: &mut Lists) -> Result<(), Errno> {
        let size = chunk_after(lists.records_length);
        let chunk = extend(&self.records, lists.records_length, size)?;
        provide(&self.records, &chunk)?;
        lists.records_length += size;
        // SAFETY: a mapping is aligned, any bytes are a record, and this borrow is its only one.
        let (_, records, _) = unsafe { chunk.bytes.align_to::<Record>() };
        lists.free_records.extend(records.iter().rev());
        Ok(())
    }

    /// A block that has no pages yet.
    fn carve(&self, rest: &mut Block, size: usize) -> Result<Block, Errno> {
        if rest.bytes.len() < size {
            let length = rest.offset as usize + rest.bytes.len();
            *rest = extend(&self.blocks, length, chunk_after(length).max(size))?;
        }
        let (bytes, others) = std::mem::take(&mut rest.bytes).split_at_mut(size);
        let offset = rest.offset;
        (rest.bytes, rest.offset) = (others, offset + size as u64);
        Ok(Block { bytes, offset })
    }

    fn try_block(&self, size: usize) -> Result<Block, Errno> {
        let class = size.ilog2() as usize;
        let (block, has_pages) = self.with_lists(|lists| {
            if let Some(spare) = lists.spares[class].pop() {
                return Ok((spare, true));
            }
            let hole = lists.holes[class].pop();
            let hole = hole.map_or_else(|| self.carve(&mut lists.rest, size), Ok);
            hole.map(|it| (it, false))
        })?;
        if !has_pages && let Err(errno) = provide(&self.blocks, &block) {
            self.with_lists(|lists| lists.holes[class].push(block));
            return Err(errno);
        }
        Ok(block)
    }

    #[cold]
    fn warn(&self, errno: Errno) {
        if !self.has_warned.swap(true, Relaxed) {
            tracing::warn!(
                "some written bytes will be lost if this process is killed, since shared memory cannot grow ({errno}); raise its limits on memory and file size"
            );
        }
    }
}

impl sidewire_stack::Store for Store {
    fn record(&self) -> Option<&'static Record> {
        self.with_lists(|lists| {
            if lists.free_records.is_empty() {
                let _ = self.add_records(lists).map_err(|errno| self.warn(errno));
            }
            lists.free_records.pop()
        })
    }

    fn free_record(&self, record: &'static Record) {
        self.with_lists(|lists| lists.free_records.push(record));
    }

    fn block(&self, size: usize) -> Option<Block> {
        debug_assert!(size >= SMALLEST_BLOCK && size.is_power_of_two());
        let block = self.try_block(size).map_err(|it| self.warn(it)).ok()?;
        LARGE_BYTES.fetch_add(if size >= LARGE { size } else { 0 }, Relaxed);
        Some(block)
    }

    fn free_block(&self, block: Block) {
        let size = block.bytes.len();
        LARGE_BYTES.fetch_sub(if size >= LARGE { size } else { 0 }, Relaxed);
        let (class, most) = (size.ilog2() as usize, MOST_SPARES.min(SPARE_BYTES / size));
        let surplus = self.with_lists(|lists| match lists.spares[class].len() < most {
            true => (lists.spares[class].push(block), None).1,
            false => Some(block),
        });
        if let Some(block) = surplus {
            let punch = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            let _ = fallocate(&self.blocks, punch, block.offset, size as u64);
            self.with_lists(|lists| lists.holes[class].push(block));
        }
    }
}

/// Growing in proportion keeps the mappings few.
fn chunk_after(length: usize) -> usize {
    (length / 8 + 1).next_multiple_of(CHUNK)
}

/// Adds `size` bytes to a file that has `length`, and maps them.
fn extend(file: &PrivateFd, length: usize, size: usize) -> Result<Block, Errno> {
    check_file_size(length + size)?;
    rustix::fs::ftruncate(file, (length + size) as u64)?;
    let (access, offset) = (ProtFlags::READ | ProtFlags::WRITE, length as u64);
    // SAFETY: the kernel chooses the address, and the mapping is never removed.
    let bytes = unsafe {
        let start = mm::mmap(
            ptr::null_mut(),
            size,
            access,
            MapFlags::SHARED,
            file,
            offset,
        )?;
        let _ = mm::madvise(start, size, Advice::LinuxDontFork);
        slice::from_raw_parts_mut(start.cast(), size)
    };
    Ok(Block { bytes, offset })
}

/// Gives a block its pages. A write would fault for them under traffic, and raise `SIGBUS` if there
/// were none.
fn provide(file: &PrivateFd, block: &Block) -> Result<(), Errno> {
    let (start, size) = (block.bytes.as_ptr().cast_mut(), block.bytes.len());
    while let Err(errno) = fallocate(file, FallocateFlags::empty(), block.offset, size as u64) {
        if errno != Errno::INTR {
            return Err(errno);
        }
    }
    // SAFETY: this advice changes no byte. Linux before 5.14 refuses it.
    let _ = unsafe { mm::madvise(start.cast(), size, Advice::LinuxPopulateWrite) };
    Ok(())
}
