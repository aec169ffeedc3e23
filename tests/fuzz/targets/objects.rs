//! ELF files, for the scan for system call instructions.
#![no_main]

#[path = "../../../preload/sites/tests/garbage.rs"]
mod garbage;

libfuzzer_sys::fuzz_target!(|input: &[u8]| garbage::withstand(input));
