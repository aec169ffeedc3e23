//! Replies and notices from the kernel.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sidewire_host::fuzzing::read_as_everything(input);
});
