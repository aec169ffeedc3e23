//! The memory that a socket's next small exchange will touch, for a caller that can prefetch it.

use std::collections::VecDeque;

/// The length of a typical small message.
pub(crate) const MESSAGE: usize = 128;

/// Is called with the start and the length of each piece of memory.
pub type Visit = fn(*const u8, usize);

pub(crate) fn value<T>(value: &T, visit: Visit) {
    visit(core::ptr::from_ref(value).cast(), size_of::<T>());
}

/// The front of a queue that is nearly empty, and the place after it.
pub(crate) fn queue<T>(queue: &VecDeque<T>, visit: Visit) {
    visit(queue.as_slices().0.as_ptr().cast(), 2 * size_of::<T>());
}
