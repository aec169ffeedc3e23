//! The calls that make memory executable. Some runtimes are known to put no system call there.

use std::ffi::c_void;

use sidewire_runtime::calls;
use sidewire_runtime::calls::numbered::{Call, Mmap, Mprotect, PkeyMprotect, Shmat, words};

use crate::objects::Object;

/// Each runtime is known by a symbol that its object defines: V8, HotSpot, .NET, Ruby and PCRE.
const COMPILERS: [&[u8]; 8] = [
    b"_ZN2v82V810GetVersionEv",
    b"JNI_CreateJavaVM",
    b"g_dacTable",
    b"ruby_init",
    b"pcre2_jit_compile_8",
    b"pcre2_jit_compile_16",
    b"pcre2_jit_compile_32",
    b"pcre_jit_exec",
];
/// These also call any function that their program names, `mmap` among them.
const FOREIGN_CALLERS: [&[u8]; 3] = [
    b"ffi_closure_alloc",
    b"PyInit__cffi_backend",
    b"luaJIT_setmode",
];

/// The third argument of each is the one that its row's guard reads.
macro_rules! mapping {
    ($($name:ident = $row:ident;)*) => {$(
        const _: () = {
            next_symbol!($name);

            unsafe extern "C" fn vouching(a: usize, b: usize, c: usize, d: usize, e: usize, f: usize) -> usize {
                type Function = unsafe extern "C" fn(usize, usize, usize, usize, usize, usize) -> usize;
                // SAFETY: it is this function in the next library, and these are the program's arguments.
                calls::vouching_for_mapping(|| unsafe {
                    std::mem::transmute::<*mut c_void, Function>(NEXT.get_or_find())(a, b, c, d, e, f)
                })
            }

            jump!($name, |arguments, caller| match judge::<$row>(arguments, caller) {
                true => vouching as _,
                false => NEXT.get_or_find(),
            });
        };
    )*};
}

mapping! {
    mmap = Mmap;
    mmap64 = Mmap;
    mprotect = Mprotect;
    pkey_mprotect = PkeyMprotect;
    shmat = Shmat;
}

/// Says whether a known runtime is making memory executable.
fn judge<C: Call>(arguments: [usize; 3], caller: *mut c_void) -> bool {
    // SAFETY: the guards of these rows read no memory.
    if !unsafe { C::is_ours(words(arguments)) } {
        return false;
    }
    let object = Object::running_at(caller);
    // SAFETY: `caller` is a return address in that object's code.
    let is_known = object.is_some_and(|it| unsafe { is_known(it, caller.cast()) });
    if !is_known {
        calls::before_generating(object.map(Object::path).filter(|it| !it.is_empty()));
    }
    is_known
}

/// # Safety
/// `caller` is a return address.
unsafe fn is_known(object: Object, caller: *const u8) -> bool {
    let is_any = |symbols: &[&[u8]]| symbols.iter().any(|it| object.symbol(it).is_some());
    // SAFETY: `caller` is a return address.
    is_any(&COMPILERS) || is_any(&FOREIGN_CALLERS) && unsafe { follows_linked_call(caller) }
}

/// Whether the call names its target, as opposed to going through a function pointer.
///
/// # Safety
/// `next` is a return address.
unsafe fn follows_linked_call(next: *const u8) -> bool {
    // SAFETY: a call comes before it, and no object's code begins with one.
    let before = unsafe { next.sub(6).cast::<[u8; 6]>().read() };
    match cfg!(target_arch = "x86_64") {
        // `call name@PLT` or `call *name@GOTPCREL(%rip)`.
        true => matches!(before, [_, 0xe8, ..] | [0xff, 0x15, ..]),
        // `bl`
        false => before[5] & 0xfc == 0x94,
    }
}
