//! Finding `syscall` instructions. Their two bytes also occur inside other instructions and in
//! tables, so each hit is confirmed by decoding.

mod jump_slots;
mod numbers;
mod patch;

use std::ffi::c_long;
use std::ops::Range;

use iced_x86::{Code, Decoder, DecoderOptions, FlowControl, Instruction, Mnemonic};

pub(crate) use jump_slots::JumpSlot;
pub(crate) use patch::Patches;

use crate::image::Segment;
use crate::unwind::Functions;
use crate::{Image, Site};

/// The end of `mov rax, 15`, whose call never matters. libgcc has the pair as a constant, and decoding
/// that would cost every shell the decoder's tables.
const BEFORE_SIGRETURN: [u8; 6] = [0xc7, 0xc0, 0x0f, 0, 0, 0];
const SYSCALL: [u8; 2] = [0x0f, 0x05];
/// Outside the unwind tables, decoding starts this far before a hit. A decoder that starts inside an
/// instruction soon finds the real boundaries.
const RUN_UP: u64 = 192;
/// So many bytes of instructions that a program may execute are code, and no table.
const CONVINCING_RUN: u64 = 128;

fn decoder<'a>(code: &Segment<'a>, range: Range<u64>) -> Decoder<'a> {
    let bytes = code.get(range.clone()).unwrap_or_default();
    Decoder::with_ip(64, bytes, range.start, DecoderOptions::NONE)
}

fn is_syscall(instruction: &Instruction) -> bool {
    instruction.code() == Code::Syscall
}

fn falls_through(instruction: &Instruction) -> bool {
    use FlowControl::{Exception, IndirectBranch, Return, UnconditionalBranch};
    !matches!(
        instruction.flow_control(),
        UnconditionalBranch | IndirectBranch | Return | Exception
    )
}

pub(crate) fn find(
    image: &Image<'_>,
    code: &Segment<'_>,
    matters: &impl Fn(c_long) -> bool,
    sites: &mut Vec<Site>,
) {
    let functions = Functions::of(image);
    let hits = memchr::memmem::find_iter(code.bytes, &SYSCALL);
    let hits = hits.filter(|&index| !code.bytes[..index].ends_with(&BEFORE_SIGRETURN));
    let mut hits = hits.map(|index| code.address + index as u64).peekable();
    // Tables that overlap must not make us decode anything twice.
    let mut decoded = code.address;
    while let Some(hit) = hits.next() {
        let function = functions.as_ref().and_then(|all| all.at_or_before(hit));
        let function = function.filter(|it| it.start >= code.address && it.end <= code.end());
        let (start, mut doubtful) = match function {
            Some(function) if function.contains(&hit) && function.start >= decoded => {
                let mut within = vec![hit];
                within.extend(std::iter::from_fn(|| hits.next_if(|&it| it < function.end)));
                decoded = function.end;
                let start = function.start;
                let confirm = |all| in_function(code, all, function, &within, matters);
                match functions.as_ref().and_then(confirm) {
                    Some(found) => {
                        sites.extend(found);
                        continue;
                    }
                    None => (start, within),
                }
            }
            Some(function) if function.end <= hit => (function.end, vec![hit]),
            _ => (code.address, vec![hit]),
        };
        doubtful.retain(|&hit| looks_like_a_site(code, start, hit, matters));
        sites.extend(doubtful.into_iter().map(Site::unrewritable));
    }
}

/// The `kinds` of call that one of the `sites` can make. They are all rewritable, so each has a function.
pub(crate) fn possible_calls<'a>(
    image: &Image<'_>,
    sites: &[Site],
    kinds: &[&'a [c_long]],
) -> Vec<&'a [c_long]> {
    let all = Functions::of(image);
    let function_of = |site: &Site| all.as_ref()?.at_or_before(site.address);
    let mut functions: Vec<_> = sites.iter().filter_map(function_of).collect();
    functions.dedup();
    let body_of = |it: Range<u64>| {
        Some(
            decoder(image.segment_at(it.start)?, it)
                .into_iter()
                .collect(),
        )
    };
    let bodies: Vec<Vec<Instruction>> = functions.into_iter().filter_map(body_of).collect();
    let is_possible = |kind: &&[c_long]| {
        let is_it = |number| kind.contains(&number);
        (bodies.iter()).any(|body| numbers::calls_that_matter(body, &is_it).next().is_some())
    };
    kinds.iter().copied().filter(is_possible).collect()
}

/// `None` if the function holds something that is no instruction.
fn in_function(
    code: &Segment<'_>,
    functions: &Functions<'_>,
    function: Range<u64>,
    hits: &[u64],
    matters: &impl Fn(c_long) -> bool,
) -> Option<Vec<Site>> {
    let (mut first_pass, mut instruction) = (decoder(code, function.clone()), Instruction::new());
    while !is_syscall(&instruction) {
        if first_pass.ip() > *hits.last()? {
            return Some(Vec::new());
        }
        first_pass.decode_out(&mut instruction);
        if instruction.is_invalid() {
            return None;
        }
    }
    let body: Vec<Instruction> = decoder(code, function).into_iter().collect();
    if body.iter().any(Instruction::is_invalid) {
        return None;
    }
    let site = |index: usize| {
        let address = body[index].next_ip() - SYSCALL.len() as u64;
        // A prefix would apply to the jump that takes the instruction's place.
        let is_bare = body[index].ip() == address;
        Site {
            address,
            slots: is_bare.then(|| jump_slots::near(code, functions, &body, index)),
        }
    };
    Some(
        numbers::calls_that_matter(&body, matters)
            .map(site)
            .collect(),
    )
}

/// For a hit in bytes that may be code or data, which begin at `start`.
fn looks_like_a_site(
    code: &Segment<'_>,
    start: u64,
    hit: u64,
    matters: &impl Fn(c_long) -> bool,
) -> bool {
    let Some(before) = run_up(code, hit.saturating_sub(RUN_UP).max(start), hit) else {
        return false;
    };
    // A table of small numbers decodes too, but as arithmetic.
    let has_moves = before.iter().any(|it| it.mnemonic() == Mnemonic::Mov);
    let first = before.first().map_or(hit, Instruction::ip);
    let is_code = hit == start || has_moves && (first == start || hit - first >= CONVINCING_RUN);
    numbers::last_constant(&before).map_or(is_code, matters)
}

/// The plausible instructions that lead to `hit`, if decoding from `first` finds a `syscall` there.
fn run_up(code: &Segment<'_>, first: u64, hit: u64) -> Option<Vec<Instruction>> {
    let mut run = Vec::new();
    for instruction in decoder(code, first..hit + SYSCALL.len() as u64) {
        // Zeros decode, but no compiler writes that instruction.
        let is_zeros = code.get(instruction.ip()..instruction.next_ip()) == Some(&[0, 0]);
        match instruction.is_invalid() || instruction.is_privileged() || is_zeros {
            true => run.clear(),
            false => run.push(instruction),
        }
    }
    let last = run.pop()?;
    (last.ip() == hit && is_syscall(&last)).then_some(run)
}
