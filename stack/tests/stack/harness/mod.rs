//! What the tests share.

pub(crate) mod notation;
pub(crate) mod packet;
pub(crate) mod script;
pub(crate) mod wire;

use sidewire_stack::Binding;

/// Every stream in the tests has this byte at `position`.
pub(crate) fn byte_at(position: usize) -> u8 {
    ((position as u64).wrapping_mul(0x9e37_79b9_7f4a_7c15) >> 56) as u8
}

pub(crate) fn binding(address: &str) -> Binding {
    Binding {
        address: address.parse().unwrap(),
        v6_only: false,
        interface: None,
    }
}
