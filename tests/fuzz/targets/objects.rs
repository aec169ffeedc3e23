//! ELF files, for the scan for system call instructions.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sidewire_sites::fuzzing::withstand(input));
