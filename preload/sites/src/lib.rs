//! Finds the system call instructions that a program has outside the C library, and redirects them
//! to a function of ours. It knows nothing of sockets: its user says which calls matter.

mod aarch64;
mod breakpoints;
#[cfg(target_arch = "x86_64")]
mod entry;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod generated;
mod image;
mod loaded;
mod pages;
mod unwind;
mod x86;

use std::ffi::c_long;

pub use image::{Image, Machine};
pub use loaded::{Failure, Redirected, Rewriter, small_program_may_call, with_objects_loaded};
use rustix::io::Errno;

/// What the call sites are redirected to.
pub trait Handler {
    /// The kinds of call for which [`Redirected`] says whether a site can make one.
    const NOTABLE: &[&[c_long]] = &[];

    /// Whether a site that makes only this call has to be redirected.
    fn matters(number: c_long) -> bool;

    /// Whether code that may be written at run time counts against the process.
    fn heeds_generated_code() -> bool {
        false
    }

    /// Makes the call in the site's place, or gives `None` to have it go to the kernel.
    ///
    /// # Safety
    /// The arguments are valid for the system call.
    unsafe fn handle(number: c_long, arguments: [usize; 6]) -> Option<Result<usize, Errno>>;
}

/// A system call instruction that may make a call that matters.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Site {
    address: u64,
    /// `None` if we cannot be sure enough of the instructions around it to change any.
    slots: Option<Vec<x86::JumpSlot>>,
}

impl Site {
    fn unrewritable(address: u64) -> Self {
        Self {
            address,
            slots: None,
        }
    }

    pub fn address(&self) -> u64 {
        self.address
    }
}

/// Why a site stays as it is. Each continues "makes system calls without the C library, and".
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Obstacle {
    #[error("rewriting them is off; use --rewrite auto")]
    Off,
    #[error("its code has no unwind tables to rewrite it by, as with Go")]
    NoUnwindTables,
    #[error("its code cannot be read")]
    Unreadable,
    #[error("a debugger has a breakpoint on one; set it later")]
    Breakpoint,
    #[error("it may change its own code")]
    Writable,
    #[error("may have generated code by them before the scan; use --rewrite start")]
    Generated,
    #[error("they cannot be redirected on this processor")]
    Processor,
    #[error("one cannot be redirected, since the addresses that it can jump to are taken")]
    NoRoom,
    #[error("its code may not be changed ({0})")]
    Refused(Errno),
}

/// The sites of an object, by address.
pub fn find(image: &Image<'_>, matters: impl Fn(c_long) -> bool) -> Vec<Site> {
    let mut sites = Vec::new();
    for code in image.code() {
        match image.machine {
            Machine::X86_64 => x86::find(image, code, &matters, &mut sites),
            Machine::Aarch64 => aarch64::find(code, &matters, &mut sites),
        }
    }
    sites
}
