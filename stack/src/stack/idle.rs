//! Work for when the caller is idle: bringing smoltcp up to date, and prefetching.

use super::Stack;
use crate::arena::Key;

const PLACES: usize = u16::BITS as usize;

/// Connections that were read or written lately, and so may have work deferred. One that loses its
/// place to another does that work when it next has to.
#[derive(Default)]
pub(super) struct Recent {
    keys: [Option<Key>; PLACES],
    /// A bit for each place that is taken.
    taken: u16,
}

impl Recent {
    #[inline]
    pub(super) fn note(&mut self, key: Key) {
        let place = key.index() % PLACES;
        self.keys[place] = Some(key);
        self.taken |= 1 << place;
    }

    pub(super) fn forget(&mut self, key: Key) {
        let place = key.index() % PLACES;
        if self.keys[place].take_if(|it| *it == key).is_some() {
            self.taken &= !(1 << place);
        }
    }

    fn pop(&mut self) -> Option<Key> {
        let place = self.taken.trailing_zeros() as usize;
        self.taken &= self.taken.wrapping_sub(1);
        *self.keys.get(place)?
    }
}

impl Stack {
    /// Does a little of the work that a later packet or call would otherwise have to. It changes
    /// nothing that the caller or a peer can see, and need never be called.
    #[inline]
    pub fn catch_up(&mut self) {
        if self.recent.taken != 0 {
            self.catch_up_one();
        }
    }

    /// Shows the memory that the connection's next small exchange will touch.
    pub fn visit_connection(&self, id: super::ConnectionId, visit: crate::Visit) {
        if let Some(connection) = self.connection(id) {
            connection.visit(visit);
            self.tcp.visit_predictions(id.0, visit);
            self.tcp.shared.events.visit(visit);
        }
    }

    #[inline(never)]
    fn catch_up_one(&mut self) {
        if let Some(key) = self.recent.pop() {
            self.tcp.catch_up(key);
        }
    }
}
