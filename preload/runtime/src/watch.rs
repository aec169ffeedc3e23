//! What each call on a socket has to see to beside its own work. It is one word, so that a call
//! which has none of it pays one test.

use std::sync::atomic::AtomicU8;
use std::sync::atomic::Ordering::Relaxed;

/// `--strict` with `--only`
pub(crate) const STRICT: u8 = 1;
/// Some socket is shared, and its review may be due.
pub(crate) const REVIEW: u8 = 2;
/// Sockets follow the threads that use them.
pub(crate) const FOLLOW: u8 = 4;
/// The home shard is lent.
pub(crate) const LOAN: u8 = 8;

static FLAGS: AtomicU8 = AtomicU8::new(0);

#[inline(always)]
pub(crate) fn has(flags: u8) -> bool {
    FLAGS.load(Relaxed) & flags != 0
}

pub(crate) fn set(flag: u8, is_on: bool) {
    match (has(flag), is_on) {
        (false, true) => _ = FLAGS.fetch_or(flag, Relaxed),
        (true, false) => _ = FLAGS.fetch_and(!flag, Relaxed),
        _ => {}
    }
}
