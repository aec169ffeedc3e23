//! A scripted peer and a capturing wire, for the stack's tests and its fuzz target.

#![expect(
    clippy::new_without_default,
    reason = "nothing here is generic over them"
)]

pub mod garbage;
pub mod notation;
pub mod packet;
pub mod script;
pub mod wire;

use sidewire_stack::Binding;

/// Every stream in the tests has this byte at `position`.
pub fn byte_at(position: usize) -> u8 {
    ((position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

pub fn binding(address: &str) -> Binding {
    Binding {
        address: address.parse().unwrap(),
        v6_only: false,
        interface: None,
    }
}
