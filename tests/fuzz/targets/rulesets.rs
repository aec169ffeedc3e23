//! Dumps of nftables and tables of iptables-legacy, and then flows judged by them.
#![no_main]

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    sidewire_host::fuzzing::judge_by_ruleset(input);
});
