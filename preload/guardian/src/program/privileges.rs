//! What a program does first: it takes its name, and gives up what it does not need.

use core::ffi::CStr;

use crate::linux::{self, call};

const PR_SET_DUMPABLE: usize = 4;
const PR_SET_NAME: usize = 15;
const CAPABILITY_VERSION_3: u32 = 0x2008_0522;

pub(crate) fn begin(name: &CStr, capabilities: u32) {
    // SAFETY: the kernel reads a C string. A tracer could use our capabilities and our sockets.
    unsafe {
        let _ = call(linux::PRCTL, [PR_SET_DUMPABLE, 0]);
        let _ = call(linux::PRCTL, [PR_SET_NAME, name.as_ptr() as _]);
    }
    keep_only(capabilities);
}

pub(crate) fn keep_only(wanted: u32) {
    let (mut header, mut sets) = ([CAPABILITY_VERSION_3, 0], [0_u32; 6]);
    // SAFETY: both calls take a header and two triples of sets.
    unsafe {
        let _ = call(linux::CAPGET, [&raw mut header as _, &raw mut sets as _]);
        sets = [sets[1] & wanted, sets[1] & wanted, 0, 0, 0, 0];
        if call(linux::CAPSET, [&raw mut header as _, &raw mut sets as _]).is_err() {
            linux::exit(1);
        }
    }
}
