//! Keys carry a generation, so a stale one names nothing, and never a successor.

use sidewire_stack::Token;
use slotmap::{DefaultKey, Key, KeyData};

slotmap::new_key_type! {
    /// One of the program's sockets. It stays the same on every engine.
    pub struct SocketKey;
}

/// The stack carries the key of an endpoint as a token.
#[inline]
pub fn key_of(token: Token) -> DefaultKey {
    KeyData::from_ffi(token.0).into()
}

pub fn token_of(key: DefaultKey) -> Token {
    Token(key.data().as_ffi())
}
