//! The user's settings.
#![no_main]

#[path = "../../../preload/runtime/tests/in_process/settings.rs"]
mod settings;

libfuzzer_sys::fuzz_target!(|input: &[u8]| settings::withstand(input));
