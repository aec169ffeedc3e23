//! Following the writes whose departure, or acknowledgment, is owed a timestamp.

use sidewire_drivers::Clock;
use sidewire_engine::SocketKey;

use super::Shard;
use crate::events;

impl Shard {
    pub(crate) fn note_marks(&mut self, key: SocketKey) {
        if !self.marked.contains(&key) {
            self.marked.push(key);
        }
        self.time_marks();
    }

    /// Has flushes timed for as long as some mark has yet to leave.
    pub(crate) fn time_marks(&mut self) {
        let wanted = self
            .marked
            .iter()
            .filter_map(|&key| self.sockets.get(key)?.next_clock());
        let best = wanted.max_by_key(|&it| it == Clock::Hardware);
        self.engine.links.time_departures(best);
    }

    #[inline(never)]
    pub(crate) fn follow_marks(&mut self) {
        let mut marked = std::mem::take(&mut self.marked);
        marked.retain(|&key| {
            let socket = self.sockets.get_mut(key);
            let remain = socket.map(|it| it.follow_marks(&mut self.engine));
            remain.inspect(|_| self.announce_notices(key)) == Some(true)
        });
        self.marked = marked;
        self.time_marks();
    }

    pub(crate) fn announce_notices(&mut self, key: SocketKey) {
        let socket = &mut self.sockets[key];
        if socket.take_new_notice() {
            self.sets
                .wake(socket.file_mut(), events::ERROR, &mut self.engine.sleepers);
        }
    }
}
