//! One connection's shared memory: a page of words, and a buffer for each direction.

use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::ptr::{self, NonNull};
use std::sync::Arc;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{self, AtomicU64, Ordering};

use rustix::fs::{self, MemfdFlags, SealFlags};
use rustix::io::Errno;
use rustix::mm::{self, Advice, MapFlags, ProtFlags};
use sidewire_ring::{Direction, Memory, Word};
use sidewire_sys::{check_file_size, memory_file};

/// Smaller buffers lose to the kernel on one processor.
const CAPACITY: usize = 1 << 20;
/// The largest page that Linux has, so that the buffers start on one.
const HEADER: usize = 64 << 10;
const SIZE: usize = HEADER + 2 * CAPACITY;
const CACHE_LINE: usize = 64;
/// Some processors fetch cache lines in pairs.
const LINE: usize = 2 * CACHE_LINE;
/// The lines of one end: for its tail, for its head, and for what seldom changes.
const WORDS: usize = 3 * LINE;

/// With these, no page can be taken away or added, and the file stays writable.
const SEALS: SealFlags = SealFlags::SHRINK
    .union(SealFlags::GROW)
    .union(SealFlags::SEAL);

#[inline(always)]
fn prefetch<const FOR_WRITING: bool>(place: *const u8) {
    // SAFETY: a prefetch changes nothing that a program can see, and never faults.
    #[cfg(target_arch = "x86_64")]
    unsafe {
        match FOR_WRITING {
            true => {
                std::arch::asm!("prefetchw [{}]", in(reg) place, options(nostack, readonly, preserves_flags))
            }
            false => {
                std::arch::asm!("prefetcht0 [{}]", in(reg) place, options(nostack, readonly, preserves_flags))
            }
        }
    }
    #[cfg(not(target_arch = "x86_64"))]
    let _ = place;
}

struct Region(NonNull<u8>);

// SAFETY: it is only an address, and all that lies there is shared with another process anyway.
unsafe impl Send for Region {}
// SAFETY: as for `Send`.
unsafe impl Sync for Region {}

impl Drop for Region {
    fn drop(&mut self) {
        // SAFETY: every pointer into it is held beside an `Arc` of it.
        let _ = unsafe { mm::munmap(self.0.as_ptr().cast(), SIZE) };
    }
}

pub(super) struct Mapping {
    start: NonNull<u8>,
    /// 0 for the end that has made the file, and 1 for the other.
    side: usize,
    region: Arc<Region>,
}

#[inline(always)]
fn place_of(word: Word) -> usize {
    match word {
        Word::Tail => 0,
        Word::Base => 8,
        Word::Head => LINE,
        other => 2 * LINE + 8 * other as usize,
    }
}

/// The common word lies among those of the direction's writer that seldom change.
const AGREED: usize = 2 * LINE + 8 * Word::COUNT;
const _: () = assert!(AGREED + 8 <= WORDS);

impl Mapping {
    /// Also gives the file, for the peer.
    pub(super) fn create() -> Result<(Self, OwnedFd), Errno> {
        check_file_size(SIZE)?;
        let file = memory_file(c"sidewire-ring", MemfdFlags::NOEXEC_SEAL)?;
        fs::ftruncate(&file, SIZE as u64)?;
        fs::fcntl_add_seals(&file, SEALS)?;
        Ok((Self::map(file.as_fd(), 0)?, file))
    }

    /// Whether a stranger's file is one in memory that keeps its size. Until that is known, most
    /// calls on it could block.
    pub(super) fn is_sealed(file: BorrowedFd<'_>) -> bool {
        fs::fcntl_get_seals(file).is_ok_and(|seals| seals.contains(SEALS))
    }

    /// For the peer's file, which [is sealed](Self::is_sealed). One of huge pages could fail a fault.
    pub(super) fn open(file: BorrowedFd<'_>) -> Result<Self, Errno> {
        let is_tmpfs = fs::fstatfs(file)?.f_type == libc::TMPFS_MAGIC;
        match is_tmpfs && fs::fstat(file)?.st_size == SIZE as i64 {
            true => Self::map(file, 1),
            false => Err(Errno::PROTO),
        }
    }

    fn map(file: BorrowedFd<'_>, side: usize) -> Result<Self, Errno> {
        let rights = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: the kernel chooses a free address, and the advice is for the new mapping.
        let start = unsafe {
            let start = mm::mmap(ptr::null_mut(), SIZE, rights, MapFlags::SHARED, file, 0)?;
            let _ = mm::madvise(start, SIZE, Advice::LinuxDontFork);
            let _ = mm::madvise(start, SIZE, Advice::LinuxNoHugepage);
            NonNull::new(start.cast()).ok_or(Errno::NOMEM)?
        };
        tracing::debug!("mapped the ring in descriptor {}", file.as_raw_fd());
        let region = Arc::new(Region(start));
        Ok(Self {
            start,
            side,
            region,
        })
    }

    #[inline(always)]
    fn writer_of(&self, direction: Direction) -> usize {
        self.side ^ usize::from(direction == Direction::Incoming)
    }

    #[inline(always)]
    fn word(&self, side: usize, place: usize) -> &AtomicU64 {
        // SAFETY: it is an aligned word of the header, which stays mapped while `self` lives.
        unsafe { self.start.add(side * WORDS + place).cast().as_ref() }
    }

    /// The peer may write there at any time, so no reference is ever made to it.
    #[inline(always)]
    fn bytes(&self, direction: Direction, offset: usize, length: usize) -> *mut u8 {
        assert!(offset <= CAPACITY && length <= CAPACITY - offset);
        let buffer = HEADER + self.writer_of(direction) * CAPACITY;
        self.start.as_ptr().wrapping_add(buffer + offset)
    }

    /// Frees what has been `used` of the outgoing buffer, but for its first page.
    pub(super) fn free(&self, used: usize) {
        let page = rustix::param::page_size();
        if let Some(length @ 1..) = used.next_multiple_of(page).checked_sub(page) {
            let start = self.bytes(Direction::Outgoing, page, length);
            // SAFETY: the pages stay mapped, and read as zeros afterwards.
            let _ = unsafe { mm::madvise(start.cast(), length, Advice::LinuxRemove) };
        }
    }

    /// One that sees the peer leave, or its `word` reach `value`. Our head is at `consumed`.
    pub(super) fn sentry(&self, word: Word, value: u64, consumed: u64) -> Sentry {
        let offset = consumed.wrapping_sub(self.load(Word::Base, Relaxed)) as usize % CAPACITY;
        let [word, left] = [word, Word::Left].map(|it| self.word(self.side ^ 1, place_of(it)));
        Sentry {
            word: NonNull::from(word),
            value,
            left: NonNull::from(left),
            next: self.bytes(Direction::Incoming, offset, 0),
            _region: self.region.clone(),
        }
    }
}

impl Memory for Mapping {
    const CAPACITY: usize = CAPACITY;
    const PAGE: usize = 4096;
    const PIECE: usize = 32 << 10;

    #[inline(always)]
    fn store(&self, word: Word, value: u64, order: Ordering) {
        self.word(self.side, place_of(word)).store(value, order);
    }

    #[inline(always)]
    fn load(&self, word: Word, order: Ordering) -> u64 {
        self.word(self.side ^ 1, place_of(word)).load(order)
    }

    fn agree(&self, direction: Direction, value: u64) -> u64 {
        let word = self.word(self.writer_of(direction), AGREED);
        (word.compare_exchange(0, value, AcqRel, Acquire)).map_or_else(|other| other, |_| value)
    }

    fn agreed(&self, direction: Direction, order: Ordering) -> u64 {
        self.word(self.writer_of(direction), AGREED).load(order)
    }

    #[inline(always)]
    fn fence(&self, order: Ordering) {
        atomic::fence(order);
    }

    #[inline(always)]
    fn write(&self, offset: usize, bytes: &[u8]) {
        let to = self.bytes(Direction::Outgoing, offset, bytes.len());
        // SAFETY: the range lies in the mapping, and the program's bytes do not.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) };
        // The reader has had the next line since the last lap. Taking it now spares the next write that wait.
        let next = to
            .wrapping_add(bytes.len())
            .map_addr(|it| it.next_multiple_of(CACHE_LINE));
        prefetch::<true>(next);
    }

    #[inline(always)]
    fn read(&self, direction: Direction, offset: usize, room: &mut [u8]) {
        let from = self.bytes(direction, offset, room.len());
        // SAFETY: the range lies in the mapping, and `room` does not. Any bytes are valid.
        unsafe { from.copy_to_nonoverlapping(room.as_mut_ptr(), room.len()) };
    }
}

/// Watches the peer's words without a lock.
pub(crate) struct Sentry {
    word: NonNull<AtomicU64>,
    value: u64,
    left: NonNull<AtomicU64>,
    /// Where the next byte is likely to lie.
    next: *const u8,
    _region: Arc<Region>,
}

impl Sentry {
    #[inline]
    pub(crate) fn has_news(&self) -> bool {
        // SAFETY: it keeps the mapping that has both words.
        let (word, left) = unsafe { (self.word.as_ref(), self.left.as_ref()) };
        let has_news = word.load(Relaxed) >= self.value || left.load(Relaxed) != 0;
        if has_news {
            prefetch::<false>(self.next);
        }
        has_news
    }
}
