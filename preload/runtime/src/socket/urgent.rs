//! The calls and the signal that go with urgent data from the peer.

use libc::{MSG_OOB, MSG_PEEK, MSG_TRUNC, c_int};
use sidewire_engine::Engine;

use super::Socket;
use crate::message::Message;
use crate::outcome::{Outcome, Stop};

impl Socket {
    /// `MSG_OOB`, which never waits.
    #[cold]
    pub(crate) fn receive_urgent(
        &mut self,
        engine: &mut Engine,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        let id = self.connection().ok_or(Stop::Kernel)?;
        engine.drive();
        let byte = engine.stack.receive_urgent(id, flags & MSG_PEEK != 0)?;
        let (length, reported) = match byte {
            None => (0, 0),
            Some(_) if message.length() == 0 => (0, MSG_OOB | MSG_TRUNC),
            Some(_) if flags & MSG_TRUNC != 0 => (1, MSG_OOB),
            Some(byte) => (message.fill(&[byte])?, MSG_OOB),
        };
        message.clear_name();
        message.set_control(reported, |_| {});
        Ok(length)
    }
}
