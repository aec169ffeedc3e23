//! The calls and the signal that go with urgent data from the peer.

use libc::{MSG_OOB, MSG_PEEK, MSG_TRUNC, c_int};
use sidewire_stack::{ConnectionId, Token};
use sidewire_sys::Owner;

use crate::message::Message;
use crate::outcome::Outcome;
use crate::runtime::Runtime;

impl Runtime {
    #[cold]
    pub(crate) fn signal_urgent_data(&mut self, token: Token) {
        let key = self.endpoints.get(token.0 as usize).and_then(|it| it.owner);
        if let Some(owner) = key.and_then(|key| Owner::of(self.sockets[key].file.fd())) {
            owner.signal();
        }
    }

    /// `MSG_OOB`, which never waits.
    #[cold]
    pub(super) fn receive_urgent(
        &mut self,
        id: ConnectionId,
        message: &mut Message,
        flags: c_int,
    ) -> Outcome<usize> {
        self.drive();
        let byte = self.stack.receive_urgent(id, flags & MSG_PEEK != 0)?;
        let (length, reported) = match byte {
            None => (0, 0),
            Some(_) if message.length == 0 => (0, MSG_OOB | MSG_TRUNC),
            Some(_) if flags & MSG_TRUNC != 0 => (1, MSG_OOB),
            Some(byte) => (message.fill(&[byte])?, MSG_OOB),
        };
        message.header.msg_namelen = 0;
        message.set_control(reported, |_| {});
        Ok(length)
    }
}
