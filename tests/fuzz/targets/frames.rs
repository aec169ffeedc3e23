//! Packets and calls, starting from each TCP state.
#![no_main]

#[path = "../../../stack/tests/stack/garbage.rs"]
mod garbage;
#[expect(dead_code, reason = "the scripted tests use the rest")]
#[path = "../../../stack/tests/stack/harness/mod.rs"]
mod harness;

libfuzzer_sys::fuzz_target!(|input: &[u8]| garbage::withstand(input));
