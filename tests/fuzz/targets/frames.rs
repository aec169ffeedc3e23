//! Packets and calls, starting from each TCP state.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sidewire_stack_harness::garbage::withstand(input));
