//! Turning sites into jumps to their stubs. No instruction boundary moves, so any branch into the
//! function, and any thread that is stopped in it, goes on as before.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::{Range, RangeInclusive};

use super::SYSCALL;
use super::jump_slots::{JumpSlot, LONG_JUMP};
use crate::image::Segment;
use crate::pages::Stubs;
use crate::{Obstacle, Site};

const JUMP: u8 = 0xe9;
const SHORT_JUMP: u8 = 0xeb;
const STUB_LENGTH: usize = 35;
/// The step between two targets that differ only in a jump's top byte.
const TOP_BYTE_STEP: i64 = 1 << 24;

/// The 32 bits that lead from `end`, the end of an instruction, to `target`.
fn offset(end: u64, target: u64) -> Option<[u8; 4]> {
    let offset = i32::try_from(target.wrapping_sub(end) as i64).ok()?;
    Some(offset.to_le_bytes())
}

fn jump(from: u64, target: u64) -> Option<[u8; 5]> {
    let [a, b, c, d] = offset(from + LONG_JUMP, target)?;
    Some([JUMP, a, b, c, d])
}

fn target_of(jump: u64, offset: [u8; 4]) -> u64 {
    (jump + LONG_JUMP).wrapping_add_signed(i32::from_le_bytes(offset).into())
}

/// Downwards first, and then from afar: the heap of `brk` grows upwards from an executable.
fn top_bytes() -> impl Iterator<Item = i8> {
    (i8::MIN..0).rev().chain((0..=i8::MAX).rev())
}

/// The changes to one object's code.
pub(crate) struct Patches {
    /// Where every stub leads.
    entry: u64,
    stubs: Stubs,
    /// The bytes that jumps consist of, whether we wrote them or found them there.
    bytes: BTreeMap<u64, u8>,
    /// Bytes that we must leave alone, since a debugger will write the old ones back.
    breakpoints: BTreeSet<u64>,
}

impl Patches {
    pub(crate) fn new(entry: u64, breakpoints: BTreeSet<u64>) -> Self {
        Self {
            entry,
            stubs: Stubs::new(),
            bytes: BTreeMap::new(),
            breakpoints,
        }
    }

    /// Sites must come last first, since one may borrow the bytes of the next. With
    /// `prefers_borrowing` it does so if it can, which leaves the slots to neighbours that cannot.
    pub(crate) fn redirect(
        &mut self,
        code: &Segment<'_>,
        site: &Site,
        prefers_borrowing: bool,
    ) -> Result<(), Obstacle> {
        let slots = site.slots.as_ref().ok_or(Obstacle::NoUnwindTables)?;
        let site = site.address;
        if self.breakpoints.contains(&site) {
            return Err(Obstacle::Breakpoint);
        } else if prefers_borrowing && self.by_borrowing(code, site).is_some() {
            return Ok(());
        }
        let long_jump = slots.iter().find_map(|slot| match slot {
            &JumpSlot::Padding(start) => self.by_padding(site, start),
            JumpSlot::Movable { place, relative } => self.by_moving(code, site, place, *relative),
        });
        match long_jump {
            Some(to) => self.write(site, &[SHORT_JUMP, to.wrapping_sub(site + 2) as u8]),
            None => self.by_borrowing(code, site).ok_or(Obstacle::NoRoom)?,
        }
        Ok(())
    }

    /// The stubs, made executable, and the new bytes of the object's code.
    pub(crate) fn seal(mut self) -> Result<(Stubs, BTreeMap<u64, u8>), Obstacle> {
        self.stubs.seal().map_err(Obstacle::Refused)?;
        Ok((self.stubs, self.bytes))
    }

    fn write(&mut self, address: u64, bytes: &[u8]) {
        self.bytes.extend((address..).zip(bytes.iter().copied()));
    }

    fn is_unused(&self, place: Range<u64>) -> bool {
        self.bytes.range(place.clone()).next().is_none()
            && self.breakpoints.range(place).next().is_none()
    }

    /// The byte that will be at an address, if a jump can count on that.
    fn borrowable(&self, code: &Segment<'_>, address: u64) -> Option<u8> {
        let is_unpatched_site = || code.get(address..address + 2) == Some(&SYSCALL);
        match self.bytes.get(&address) {
            Some(&byte) => Some(byte),
            None if self.breakpoints.contains(&address) || is_unpatched_site() => None,
            None => code.get(address..address + 1)?.first().copied(),
        }
    }

    fn by_padding(&mut self, site: u64, start: u64) -> Option<u64> {
        self.is_unused(start..start + LONG_JUMP).then_some(())?;
        let stub = self.reserve_near(site, STUB_LENGTH)?;
        let jump = jump(start, stub)?;
        self.fill_stub(stub, site)?;
        self.write(start, &jump);
        Some(start)
    }

    /// The instruction's first six bytes become `e9 e9 a b c d`. That is a jump by `e9 a b c` to
    /// its copy, and from the second byte on a jump by `a b c d` to the site's stub.
    fn by_moving(
        &mut self,
        code: &Segment<'_>,
        site: u64,
        place: &Range<u64>,
        relative: Option<usize>,
    ) -> Option<u64> {
        self.is_unused(place.clone()).then_some(())?;
        let borrowed = match place.end - place.start {
            LONG_JUMP if place.end == site => Some(SHORT_JUMP),
            LONG_JUMP => Some(self.borrowable(code, place.end)?),
            _ => None,
        };
        let mut moved = code.get(place.clone())?.to_vec();
        let room = self.reserve_near(site, 256 + moved.len() + LONG_JUMP as usize)?;
        let [low, ..] = offset(place.start + LONG_JUMP, room)?;
        let copy = room + u64::from(JUMP.wrapping_sub(low));
        let [_, a, b, c] = offset(place.start + LONG_JUMP, copy)?;
        let copy_end = copy + moved.len() as u64;
        if let Some(index) = relative {
            let field = moved.get_mut(index..)?.first_chunk_mut()?;
            let target = place
                .end
                .wrapping_add_signed(i32::from_le_bytes(*field).into());
            *field = offset(copy_end, target)?;
        }
        moved.extend(jump(copy_end, place.end)?);
        let mut choices = top_bytes()
            .map(|it| it as u8)
            .filter(|&d| borrowed.is_none_or(|it| it == d));
        let d = choices.find(|&d| {
            let stub = target_of(place.start + 1, [a, b, c, d]);
            self.reserve_stub(stub..=stub, site).is_some()
        })?;
        self.stubs.write(copy, &moved);
        self.write(place.start, &[JUMP, JUMP, a, b, c, d]);
        Some(place.start + 1)
    }

    /// The site becomes the start of a long jump, whose other three bytes are those that follow it.
    /// This comes last, since a debugger's breakpoint in them would send the jump astray.
    fn by_borrowing(&mut self, code: &Segment<'_>, site: u64) -> Option<()> {
        let byte = |address| self.borrowable(code, address);
        let [b, c, d] = [byte(site + 2)?, byte(site + 3)?, byte(site + 4)?];
        let first = target_of(site, [0, b, c, d]);
        let stub = self.reserve_stub(first..=first.checked_add(255)?, site)?;
        self.write(site, &[JUMP, (stub - first) as u8, b, c, d]);
        Some(())
    }

    fn reserve_near(&mut self, address: u64, length: usize) -> Option<u64> {
        let reach = 1 << 30;
        let mapped = address.saturating_sub(reach)..=address + reach;
        self.stubs.reserve_mapped(mapped, length).or_else(|| {
            top_bytes()
                .filter(|top| top.unsigned_abs() < 120)
                .find_map(|top| {
                    let page = address.checked_add_signed(i64::from(top) * TOP_BYTE_STEP)? & !0xfff;
                    self.stubs.reserve(page..=page + 0xe00, length)
                })
        })
    }

    fn reserve_stub(&mut self, starts: RangeInclusive<u64>, site: u64) -> Option<u64> {
        let stub = self.stubs.reserve(starts, STUB_LENGTH)?;
        self.fill_stub(stub, site).map(|()| stub)
    }

    /// A `syscall` overwrites `rcx` and `r11`, so they can tell the entry its two ways back: to the
    /// instruction after the site, and to a real `syscall` that then goes there.
    fn fill_stub(&mut self, stub: u64, site: u64) -> Option<()> {
        let after = site + SYSCALL.len() as u64;
        let code = [
            &[0x48, 0x8d, 0x0d][..], // lea rcx, [after]
            &offset(stub + 7, after)?,
            &[0x4c, 0x8d, 0x1d, 6, 0, 0, 0], // lea r11, [the syscall]
            &[0xff, 0x25, 7, 0, 0, 0],       // jmp [the entry's address]
            &SYSCALL,
            &jump(stub + 22, after)?,
            &self.entry.to_le_bytes(),
        ];
        self.stubs.write(stub, &code.concat());
        Some(())
    }
}
