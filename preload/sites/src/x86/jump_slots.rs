//! A `syscall` has room only for a short jump. These are the places within its reach that can
//! take a long one.

use std::iter::successors;
use std::ops::Range;

use iced_x86::{FlowControl, Instruction, Mnemonic, OpKind};

use super::{decoder, falls_through};
use crate::image::Segment;
use crate::unwind::Functions;

pub(super) const LONG_JUMP: u64 = 5;
const FUNCTION_ALIGNMENT: u64 = 16;
/// A longer function is not decoded just for its padding.
const LONGEST_NEIGHBOUR: u64 = 4096;
/// No more instructions than this lie within a short jump.
const NEIGHBOURS: usize = 128;

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum JumpSlot {
    /// Bytes that are never executed.
    Padding(u64),
    /// An instruction that runs as well elsewhere, and is long enough for two jumps that overlap. If
    /// it has only five bytes, the second borrows one.
    Movable {
        place: Range<u64>,
        /// Where in it there are 32 bits that count from its end.
        relative: Option<usize>,
    },
}

fn is_filler(instruction: &Instruction) -> bool {
    matches!(instruction.mnemonic(), Mnemonic::Nop | Mnemonic::Int3)
}

/// The bytes that align what follows a function, if they have room for a long jump.
fn padding_after(
    code: &Segment<'_>,
    functions: &Functions<'_>,
    function: Range<u64>,
) -> Option<u64> {
    let (start, end) = (
        function.end,
        function.end.checked_next_multiple_of(FUNCTION_ALIGNMENT)?,
    );
    let is_padding = start + LONG_JUMP <= end
        && end <= code.end()
        && function.end - function.start <= LONGEST_NEIGHBOUR
        && functions.at_or_before(end - 1)? == function
        && decoder(code, start..end).iter().all(|it| is_filler(&it))
        && decoder(code, function)
            .iter()
            .last()
            .is_some_and(|it| !it.is_invalid() && !falls_through(&it));
    is_padding.then_some(start)
}

/// The slots of the site `body[site]`, the least intrusive first.
pub(super) fn near(
    code: &Segment<'_>,
    functions: &Functions<'_>,
    body: &[Instruction],
    site: usize,
) -> Vec<JumpSlot> {
    let end = body[site].next_ip();
    let reaches = |address: u64| i8::try_from(address.wrapping_sub(end) as i64).is_ok();
    let last = functions.at_or_before(end + i8::MAX as u64);
    let around = successors(last, |next| {
        functions.at_or_before(next.start.checked_sub(1)?)
    });
    let paddings = (around
        .take_while(|it| it.end.saturating_add(128) >= end)
        .take(NEIGHBOURS))
    .filter(|function| reaches(function.end))
    .filter_map(|function| padding_after(code, functions, function));
    let neighbours = &body[site.saturating_sub(NEIGHBOURS)..body.len().min(site + NEIGHBOURS)];
    let mut movable: Vec<_> = (neighbours.iter())
        .filter(|it| it.len() as u64 >= LONG_JUMP && reaches(it.ip() + 1))
        .filter(|it| it.flow_control() == FlowControl::Next || it.is_jcc_near() || it.is_jmp_near())
        .collect();
    // A fault in a moved instruction would be reported at an address that no symbol has.
    let may_fault = |it: &Instruction| {
        !is_filler(it)
            && it.mnemonic() != Mnemonic::Lea
            && it.op_kinds().any(|kind| kind == OpKind::Memory)
    };
    movable.sort_by_key(|it| {
        (
            it.len() as u64 == LONG_JUMP,
            !is_filler(it),
            may_fault(it),
            it.ip().abs_diff(body[site].ip()),
        )
    });
    let movable = movable.into_iter().map(|it| describe(code, it));
    paddings.map(JumpSlot::Padding).chain(movable).collect()
}

fn describe(code: &Segment<'_>, instruction: &Instruction) -> JumpSlot {
    let place = instruction.ip()..instruction.next_ip();
    let relative = if instruction.is_ip_rel_memory_operand() {
        let mut decoder = decoder(code, place.clone());
        let again = decoder.decode();
        Some(decoder.get_constant_offsets(&again).displacement_offset())
    } else {
        (instruction.flow_control() != FlowControl::Next).then(|| instruction.len() - 4)
    };
    JumpSlot::Movable { place, relative }
}
