//! A redirected call leaves every vector register as it was, whichever of them are in use.

use std::arch::asm;
use std::arch::x86_64::{__cpuid_count, _xgetbv};
use std::ops::Range;

use super::*;

/// The bits of `xsave` for SSE, AVX, and the three parts of AVX-512.
const COMPONENTS: [u32; 5] = [1, 2, 5, 6, 7];
const MXCSR: Range<usize> = 24..28;
const HEADER: usize = 512;

/// In the standard layout of `xsave`.
#[repr(align(64))]
struct State([u8; 4096]);

fn enabled() -> u32 {
    // SAFETY: no site is redirected on a processor without the instruction.
    unsafe { _xgetbv(0) as u32 & 0xe6 }
}

/// Where the registers of these components are.
fn places(components: u32) -> impl Iterator<Item = Range<usize>> {
    let place = |bit| match (bit, __cpuid_count(0xd, bit)) {
        (1, _) => 160..416,
        (_, it) => it.ebx as usize..(it.ebx + it.eax) as usize,
    };
    let is_wanted = move |bit: &u32| components & enabled() & 1 << bit != 0;
    COMPONENTS.into_iter().filter(is_wanted).map(place)
}

impl State {
    /// The other components are clear.
    fn random(components: u32, mxcsr: u32) -> Self {
        let mut bytes = [0; 4096];
        places(components).for_each(|place| fastrand::fill(&mut bytes[place]));
        bytes[MXCSR].copy_from_slice(&mxcsr.to_ne_bytes());
        bytes[HEADER] = (components & enabled()) as u8;
        Self(bytes)
    }
}

pub(crate) fn spoil() {
    static SPOILT: LazyLock<State> = LazyLock::new(|| State::random(!0, 0x1fbf));
    // SAFETY: the state is valid, and a C function may change these registers.
    unsafe {
        asm!("xrstor64 [{}]", in(reg) &raw const *SPOILT, in("eax") enabled(), in("edx") 0,
            clobber_abi("C"));
    }
}

#[test]
fn the_vector_registers_are_kept() {
    let (_alone, library, rewriter) = (LOADER.lock(), Library::open(), Rewriter::new());
    let function = library.function(c"padded");
    rewriter.catch_up::<Parent>(true).unwrap();
    for in_use in [0, 0x02, 0x06, 0x42, 0xa2, 0xe6] {
        let (before, mut after) = (State::random(in_use, 0x1f80), State([0; 4096]));
        let result: c_long;
        // SAFETY: both states are aligned and `before` is valid. The function takes one integer,
        // and may change only the registers that the C ABI lets it.
        unsafe {
            asm!("xrstor64 [rsi]", "call rcx",
                "xchg rax, r13", "xor edx, edx", "xsave64 [r12]",
                in("rsi") &raw const before, in("r12") &raw mut after, in("rcx") function,
                in("rdi") SYS_getppid, in("eax") enabled(), in("edx") 0,
                inout("r13") c_long::from(enabled()) => result, clobber_abi("C"));
        }
        assert_eq!(result, ANSWER);
        for place in places(!0).chain([MXCSR]) {
            let [before, after] = [&before, &after].map(|it| &it.0[place.clone()]);
            assert_eq!(before, after, "at {place:?}, with {in_use:#x} in use");
        }
    }
}
