//! Addresses, control messages and options from the program, on accelerated sockets. Needs root.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sidewire_in_process::messages::withstand(input);
});
