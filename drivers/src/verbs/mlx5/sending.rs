//! The send ring, of 64-byte blocks. A descriptor is laid out as libmlx5 does it for an adapter that
//! needs the Ethernet header inline, since every adapter takes that and `mlx5dv` does not tell.
//!
//! ```text
//! 0         16         30            48      52
//! │ control │ Ethernet │ first 18 B  │ count │ the rest of a short frame ...
//!                                    │ the place of the rest of a long one │
//! ```

use std::ptr;

use super::barriers;
use super::completions::Completions;
use super::receiving::buffer_segment;
use crate::verbs::mlx5dv::{CompletionLayout, QueuePairLayout};
use crate::verbs::objects::Objects;
use crate::verbs::pool::Slots;
use crate::verbs::queue_pair::LONGEST_INLINE;
use crate::verbs::rings::{Burst, Departure, SEND_DEPTH, SendRing};
use crate::{Checksums, DeviceError};

const BLOCK: usize = 64;
/// A descriptor gives its length in these.
const UNIT: usize = 16;
const LONGEST: usize = 4 * BLOCK;
const HEADERS: usize = 30;
const INLINE_HEADERS: usize = 18;
const DATA: usize = HEADERS + INLINE_HEADERS;
/// A short frame is written in one piece from here. Its first bytes then make way for the count.
const SHORT_FRAME: usize = HEADERS + size_of::<u32>();

const SEND: u32 = 0x0a;
const SEGMENT: u32 = 0x0e;
const SIGNAL_FLAGS: usize = 11;
const SIGNALLED: u8 = 2 << 2;
const BOTH_CHECKSUMS: u8 = 0b11 << 6;
const INLINE: u32 = 1 << 31;
/// `MLX5_CQE_REQ`
const SENT: u8 = 0;

const _: () = assert!(SHORT_FRAME + LONGEST_INLINE <= LONGEST);

/// What one store moves to a BlueFlame register.
#[cfg(target_arch = "x86_64")]
type Piece = std::arch::x86_64::__m128i;
#[cfg(target_arch = "aarch64")]
type Piece = u64;

#[repr(C, align(64))]
struct Scratch([u8; LONGEST]);

pub(in crate::verbs) struct Sends {
    /// Where the next descriptor is built: in the ring, or in `scratch` if it might pass the end.
    next: *mut u8,
    /// The length of the frame that is reserved.
    length: usize,
    /// How many blocks have been committed, which wraps.
    head: u16,
    /// The last descriptor in one piece, its blocks, and where it starts in the ring.
    last: *mut u8,
    last_blocks: usize,
    /// The first word of a plain send's descriptor, without its index and length.
    control: u64,
    ring: *mut u8,
    mask: u16,
    /// The last index in the ring at which any descriptor fits.
    last_straight: u16,
    record: *mut u32,
    /// The half of the BlueFlame register whose turn it is, and the size of each.
    register: *mut u8,
    half: usize,
    /// The longest descriptor that is written there whole.
    longest_pushed: usize,
    slots: Slots,
    /// Used in turn, so that a reservation leaves the last descriptor whole.
    scratch: Box<[Scratch; 2]>,
    /// At the index of each signalled descriptor: how many sends its completion stands for.
    counts: Box<[u64]>,
    completions: Completions,
}

// SAFETY: the rings are memory that only this and the device use.
unsafe impl Send for Sends {}

/// libmlx5's own switch, for hosts on which BlueFlame misbehaves. `mlx5dv` does not pass it on.
fn is_blue_flame_off() -> bool {
    std::env::var_os("MLX5_SHUT_UP_BF").is_some_and(|it| it != "0")
}

impl Sends {
    pub(super) fn new(
        objects: &Objects,
        pair: &QueuePairLayout,
        completions: &CompletionLayout,
    ) -> Option<Self> {
        let (ring, half) = (&pair.sends, pair.half as usize);
        // The ring is never full, and the halves differ in one bit of their address.
        let is_usable = ring.stride as usize == BLOCK
            && (SEND_DEPTH * LONGEST / BLOCK..=1 << 15).contains(&(ring.entries as usize))
            && (half == 0 || half.is_power_of_two() && pair.register.addr() & half == 0);
        is_usable.then(|| Self {
            next: ring.start,
            length: 0,
            head: 0,
            last: ring.start,
            last_blocks: 0,
            control: u64::from(SEND) << 32 | u64::from(objects.number()) << 8,
            ring: ring.start,
            mask: (ring.entries - 1) as u16,
            last_straight: (ring.entries as usize - LONGEST / BLOCK) as u16,
            record: pair.record.cast::<u32>().wrapping_add(1),
            register: pair.register,
            half,
            longest_pushed: if is_blue_flame_off() { 0 } else { half },
            slots: objects.send_slots(),
            scratch: Box::new([const { Scratch([0; LONGEST]) }; 2]),
            counts: vec![0; ring.entries as usize].into(),
            completions: Completions::new(objects, completions, SENT),
        })
    }

    /// Writes the control segment, and the Ethernet segment up to its headers. Gives the blocks
    /// of a descriptor that ends at `end`.
    #[inline(always)]
    #[expect(clippy::manual_div_ceil, reason = "it would guard against overflow")]
    fn begin(&self, opcode: u32, end: usize, checksums: u8, [segment, headers]: [u16; 2]) -> usize {
        let units = (end + (UNIT - 1)) / UNIT;
        let control = self.control ^ u64::from(SEND ^ opcode) << 32;
        let control = control | u64::from(self.head) << 40 | units as u64;
        let offloads = u64::from(checksums) << 24 | u64::from(segment);
        // SAFETY: `next` has room for a whole descriptor, and is aligned for one.
        unsafe {
            (self.next.cast::<[u64; 3]>()).write([control.to_be(), 0, offloads.to_be()]);
            self.next.add(24).cast::<u32>().write(0);
            self.next.add(28).cast::<u16>().write(headers.to_be());
        }
        (end + (BLOCK - 1)) / BLOCK
    }

    /// Makes a descriptor of the frame that is reserved, and gives its blocks.
    #[inline(always)]
    fn describe(&self, number: u64, checksums: Checksums) -> usize {
        let (descriptor, rest) = (self.next, self.length - INLINE_HEADERS);
        // SAFETY: the descriptor has room for a short frame, and every frame is longer than the headers.
        let end = unsafe {
            let (headers, data) = (descriptor.add(HEADERS), descriptor.add(DATA));
            if self.length <= LONGEST_INLINE {
                ptr::copy(descriptor.add(SHORT_FRAME), headers, INLINE_HEADERS);
                data.cast::<u32>().write((INLINE | rest as u32).to_be());
                SHORT_FRAME + self.length
            } else {
                std::hint::cold_path();
                let frame = self.slots.address(number);
                ptr::copy_nonoverlapping(frame, headers, INLINE_HEADERS);
                let segment = buffer_segment(frame.add(INLINE_HEADERS), rest, &self.slots);
                data.cast::<[u64; 2]>().write(segment);
                DATA + UNIT
            }
        };
        let checksums = u8::from(checksums == Checksums::Device) * BOTH_CHECKSUMS;
        self.begin(SEND, end, checksums, [0, INLINE_HEADERS as u16])
    }

    /// Puts the descriptor that has been built in the ring, and finds the next one's place.
    #[inline(always)]
    fn advance(&mut self, blocks: usize) {
        let start = self.head & self.mask;
        (self.last, self.last_blocks) = (self.next, blocks);
        self.head = self.head.wrapping_add(blocks as u16);
        let end = usize::from(start) + blocks;
        if end <= usize::from(self.last_straight) {
            self.next = self.ring.wrapping_add(end * BLOCK);
        } else {
            self.advance_near_the_end(start);
        }
    }

    #[cold]
    fn advance_near_the_end(&mut self, start: u16) {
        if start > self.last_straight {
            for block in 0..self.last_blocks {
                let place = self.block(start.wrapping_add(block as u16));
                // SAFETY: the scratch has the descriptor, and the device is done with these blocks.
                unsafe { ptr::copy_nonoverlapping(self.last.add(block * BLOCK), place, BLOCK) };
            }
        }
        self.next = match self.head & self.mask > self.last_straight {
            true => {
                let is_first_taken = self.last == self.scratch.as_mut_ptr().cast();
                self.scratch
                    .as_mut_ptr()
                    .wrapping_add(is_first_taken.into())
                    .cast()
            }
            false => self.block(self.head),
        };
    }

    fn block(&self, index: u16) -> *mut u8 {
        self.ring
            .wrapping_add(usize::from(index & self.mask) * BLOCK)
    }

    /// The ring has descriptors up to `head`, and `last` is a copy of the last. If that `is_alone`,
    /// it is written whole to the register, which spares the adapter fetching it.
    #[inline(always)]
    fn ring_doorbell(&mut self, head: u16, (last, blocks): (*mut u8, usize), is_alone: bool) {
        let (register, length) = (self.register, blocks * BLOCK);
        barriers::before_record();
        // SAFETY: the record and the register are this queue pair's, and `last` has `length` bytes.
        unsafe {
            self.record.write_volatile(u32::from(head).to_be());
            barriers::around_doorbell();
            if is_alone && length <= self.longest_pushed {
                let mut block = 0;
                loop {
                    for offset in (0..BLOCK).step_by(size_of::<Piece>()) {
                        let piece = last.add(block + offset).cast::<Piece>().read();
                        (register.add(block + offset).cast::<Piece>()).write_volatile(piece);
                    }
                    block += BLOCK;
                    if block == length {
                        break;
                    }
                }
            } else {
                register
                    .cast::<u64>()
                    .write_volatile(last.cast::<u64>().read());
            }
        }
        barriers::around_doorbell();
        self.register = register.map_addr(|address| address ^ self.half);
    }

    #[inline(never)]
    fn ring_for_last(&mut self, is_alone: bool) {
        self.ring_doorbell(self.head, (self.last, self.last_blocks), is_alone);
    }

    fn last_in_ring(&self) -> *mut u8 {
        self.block(self.head.wrapping_sub(self.last_blocks as u16))
    }
}

impl SendRing for Sends {
    #[inline(always)]
    fn reserve(&mut self, number: u64, length: usize) -> *mut u8 {
        self.length = length;
        match length <= LONGEST_INLINE {
            true => self.next.wrapping_add(SHORT_FRAME),
            false => self.slots.address(number),
        }
    }

    #[inline(always)]
    fn commit(&mut self, number: u64, is_signalled: bool, checksums: Checksums) {
        self.advance(self.describe(number, checksums));
        if is_signalled {
            self.signal(number);
        }
    }

    #[cold]
    fn signal(&mut self, number: u64) {
        let in_ring = self.last_in_ring();
        self.counts[(in_ring.addr() - self.ring.addr()) / BLOCK] = number + 1;
        for descriptor in [self.last, in_ring] {
            // SAFETY: the descriptor has not been posted.
            unsafe { descriptor.add(SIGNAL_FLAGS).write(SIGNALLED) };
        }
    }

    #[inline(always)]
    fn post(&mut self, _first: u64, count: usize) -> Result<(), DeviceError> {
        self.ring_for_last(count == 1);
        Ok(())
    }

    /// Unless the descriptor has yet to be copied to the ring, the accounts wait for the doorbell.
    #[inline(always)]
    fn send_alone(&mut self, number: u64, checksums: Checksums) -> Result<(), DeviceError> {
        let blocks = self.describe(number, checksums);
        if self.head & self.mask <= self.last_straight {
            self.ring_doorbell(
                self.head.wrapping_add(blocks as u16),
                (self.next, blocks),
                true,
            );
            self.advance(blocks);
        } else {
            std::hint::cold_path();
            self.advance(blocks);
            self.ring_for_last(true);
        }
        Ok(())
    }

    fn post_burst(&mut self, number: u64, burst: Burst) -> Result<(), DeviceError> {
        let headers = usize::from(burst.cut.headers);
        let data = (HEADERS + headers).next_multiple_of(UNIT);
        // SAFETY: the caller has checked that the headers fit a descriptor, and lie within the burst.
        unsafe {
            ptr::copy_nonoverlapping(burst.start, self.next.add(HEADERS), headers);
            let payload = burst.start.add(headers);
            let segment = buffer_segment(payload, burst.length - headers, &self.slots);
            self.next.add(data).cast::<[u64; 2]>().write(segment);
        }
        let crate::Cut { headers, segment } = burst.cut;
        self.advance(self.begin(SEGMENT, data + UNIT, BOTH_CHECKSUMS, [segment, headers]));
        self.signal(number);
        self.ring_for_last(true);
        Ok(())
    }

    fn poll(&mut self) -> Result<Option<Departure>, DeviceError> {
        let departure = self.completions.poll(|entry, timestamp| Departure {
            count: self.counts[usize::from(entry.index() & self.mask)],
            timestamp,
        })?;
        Ok(departure.inspect(|_| self.completions.acknowledge()))
    }

    fn start_timestamps(&mut self) -> bool {
        self.completions.start_timestamps()
    }

    fn restart(&mut self) {
        self.completions.drain();
        (self.head, self.next) = (0, self.ring);
    }
}
