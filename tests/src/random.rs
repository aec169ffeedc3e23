//! Seeded choices for the stress tests, and their settings.

use std::time::Duration;
use std::{env, thread};

/// SplitMix64.
pub struct Random(u64);

impl Random {
    pub fn new(seed: u64) -> Self {
        Self(seed)
    }

    pub fn below(&mut self, limit: usize) -> usize {
        self.0 = self.0.wrapping_add(0x9e37_79b9_7f4a_7c15);
        let mixed = (self.0 ^ self.0 >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let mixed = (mixed ^ mixed >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
        (mixed ^ mixed >> 31) as usize % limit
    }

    /// From 1 to two to the power of `bits`, with every order of magnitude equally likely.
    pub fn magnitude(&mut self, bits: usize) -> usize {
        let limit = 1 << self.below(bits + 1);
        1 + self.below(limit)
    }

    /// Sleeps for up to two to the power of `bits` microseconds.
    pub fn pause(&mut self, bits: usize) {
        thread::sleep(Duration::from_micros(self.magnitude(bits) as u64));
    }
}

/// A whole number from the environment.
pub fn setting(name: &str, default: u64) -> u64 {
    env::var(name).map_or(default, |value| {
        let number = value.parse();
        number.unwrap_or_else(|_| panic!("{name} cannot be {value:?}; use a whole number"))
    })
}
