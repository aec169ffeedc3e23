//! The user's settings.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| sidewire_in_process::settings::withstand(input));
