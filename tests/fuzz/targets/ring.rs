//! Calls on one end of a ring, whose peer writes anything into the shared memory.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sidewire_ring::fuzzing::withstand(input));
