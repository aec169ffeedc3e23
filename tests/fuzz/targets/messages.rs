//! Addresses, control messages and options from the program, on accelerated sockets. Needs root.
#![no_main]

#[path = "../../../preload/runtime/tests/in_process/messages.rs"]
mod messages;
#[path = "../../../preload/runtime/tests/in_process/socket.rs"]
mod socket;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    messages::withstand(input);
});
