//! One direction of the relay. A byte stays in its source's queue until the sink has taken it.

use crate::end::{End, State};

pub(crate) struct Stream {
    /// How many bytes of the source come before `backlog`.
    after: u64,
    backlog: &'static [u8],
    /// How many of those that follow are dropped.
    duplicates: u64,
    ending: Option<Ending>,
    /// The sink has refused bytes. They are dropped, so that their writer does not block.
    has_lost: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Ending {
    Fin,
    Reset,
}

impl Stream {
    pub(crate) fn new(after: u64, backlog: &'static [u8], duplicates: u64) -> Self {
        Self {
            after,
            backlog,
            duplicates,
            ending: None,
            has_lost: false,
        }
    }

    /// `None` until the sink has been given every byte.
    pub(crate) fn ending(&self) -> Option<Ending> {
        self.ending
    }

    pub(crate) fn has_lost(&self) -> bool {
        self.has_lost
    }

    /// Moves at most one batch, and says whether anything has changed.
    pub(crate) fn step(&mut self, source: &mut End, sink: &mut End, room: &mut [u8]) -> bool {
        if self.ending.is_some() {
            return false;
        }
        if self.after > 0 {
            let room = at_most(room, self.after);
            match self.copy(source, sink, room) {
                Copied::Bytes(count) => self.after -= count as u64,
                // The backlog must not follow a gap.
                Copied::EndOfStream => {
                    source.count_as_reset();
                    self.ending = Some(Ending::Reset);
                }
                Copied::SourceEmpty | Copied::SinkFull => return false,
            }
            return true;
        }
        if self.duplicates > 0 {
            match source.discard(at_most(room, self.duplicates)) {
                Some(0) => self.duplicates = 0,
                Some(count) => {
                    self.duplicates -= count as u64;
                    return true;
                }
                None => {}
            }
        }
        if !self.backlog.is_empty() {
            let taken = self.give(sink, self.backlog, false);
            self.backlog = &self.backlog[taken.unwrap_or(0)..];
            return taken.is_some();
        }
        let copied = match self.duplicates {
            0 => self.copy(source, sink, room),
            _ => Copied::SourceEmpty,
        };
        match (copied, source.state()) {
            (Copied::Bytes(_), _) => {}
            (Copied::SourceEmpty | Copied::EndOfStream, State::Reset) => {
                self.ending = Some(Ending::Reset);
            }
            (Copied::EndOfStream, _) => {
                sink.send_fin();
                self.ending = Some(Ending::Fin);
            }
            (Copied::SourceEmpty | Copied::SinkFull, _) => return false,
        }
        true
    }

    fn copy(&mut self, source: &mut End, sink: &mut End, room: &mut [u8]) -> Copied {
        let count = match source.peek(room) {
            None => return Copied::SourceEmpty,
            Some(0) => return Copied::EndOfStream,
            Some(count) => count,
        };
        // A read stops before an urgent byte, so only the first can be one.
        let is_urgent = source.is_next_urgent();
        let count = if is_urgent { 1 } else { count };
        let Some(taken) = self.give(sink, &room[..count], is_urgent) else {
            return Copied::SinkFull;
        };
        source.discard(&mut room[..taken]);
        Copied::Bytes(taken)
    }

    /// How many of the bytes are done with.
    fn give(&mut self, sink: &mut End, bytes: &[u8], is_urgent: bool) -> Option<usize> {
        let taken = sink.send(bytes, is_urgent)?;
        self.has_lost |= taken == 0;
        Some(if taken == 0 { bytes.len() } else { taken })
    }
}

enum Copied {
    Bytes(usize),
    SourceEmpty,
    SinkFull,
    EndOfStream,
}

fn at_most(room: &mut [u8], count: u64) -> &mut [u8] {
    let length = room.len().min(count as usize);
    &mut room[..length]
}
