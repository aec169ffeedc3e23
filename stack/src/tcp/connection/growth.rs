//! Moves a connection to larger buffers when received data needs them, as far as memory allows.

use super::{ASSURED, Actions, Connection, roomy};
use crate::counters::DropReason;
use crate::tcp::Shared;
use crate::tcp::machine::Capacity;
use crate::tcp::seq::Seq;

impl Connection {
    /// A socket with a gap cannot grow, so it must hold both directions' windows beforehand.
    pub(super) fn prepare_for_gap(&mut self, shared: &mut Shared) {
        let promised = self.window_edge().since(self.machine.receive_next());
        let receive = (self.machine.unread() + promised).max(self.receive_window.space());
        let send = (self.recovery.window() as usize * self.size.mss).min(self.outbox.limit);
        let fit = |present: usize, needed: usize| match present < needed + needed / 4 {
            true => roomy(needed),
            false => present,
        };
        let present = self.machine.capacity();
        let capacity = Capacity {
            receive: fit(present.receive, receive),
            send: fit(present.send, send),
        };
        let may_grow = || (shared.config.may_grow)(capacity.receive + capacity.send);
        if self.machine.can_resize() && capacity != present && may_grow() {
            self.resize(capacity, shared);
        }
    }

    /// Makes room for `length` bytes that end at `end`, or else tells the peer where we stand.
    #[cold]
    pub(super) fn make_room(
        &mut self,
        end: Seq,
        length: usize,
        shared: &mut Shared,
    ) -> Result<(), DropReason> {
        if self.machine.can_resize() {
            let needed = self.machine.unread() + end.since(self.machine.receive_next());
            let receive = self.allowance(needed, length, shared);
            let receive = receive.ok_or_else(|| self.refuse_for_memory())?;
            let present = self.machine.capacity();
            let receive = receive.max(present.receive);
            self.resize(Capacity { receive, ..present }, shared);
        }
        if !self.machine.has_room(&mut shared.engine, end) {
            self.acks.send_now();
            return Err(DropReason::OutOfWindow);
        }
        Ok(())
    }

    /// A size for `needed` bytes. There is always one for a reader that would otherwise wait for
    /// ever: that has less than its low-water mark.
    fn allowance(&self, needed: usize, length: usize, shared: &Shared) -> Option<usize> {
        let is_awaited = needed - length < self.receive_window.low_water(&self.options);
        match roomy(needed) {
            size if is_awaited || (shared.config.may_grow)(size) => Some(size),
            _ => (needed <= ASSURED).then_some(ASSURED),
        }
    }

    /// Like Linux, closes the window, so that the peer waits rather than times out. Reading opens it.
    fn refuse_for_memory(&mut self) -> DropReason {
        match self.machine.unread() {
            0 => self.acks.send_now(),
            _ => {
                self.acks.cancel();
                self.actions |= Actions::CLOSE_WINDOW;
            }
        }
        DropReason::MemoryLimit
    }
}
