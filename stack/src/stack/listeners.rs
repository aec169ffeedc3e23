//! Calls on TCP listeners.

use super::{ConnectionId, Stack};
use crate::arena::Key;
use crate::binding::Binding;
use crate::event::{Readiness, Token};
use crate::tcp::options::TcpOptions;
use crate::time::Instant;

/// Names a listener.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ListenerId(pub(super) Key);

impl Stack {
    /// Starts listening. Of listeners with equal bindings, the newest takes every connection.
    pub fn listen(
        &mut self,
        binding: Binding,
        backlog: usize,
        options: &TcpOptions,
        token: Token,
    ) -> ListenerId {
        let backlog = backlog.min(self.tcp.shared.config.max_backlog);
        ListenerId(self.tcp.listen(binding, backlog, options, token))
    }

    pub fn set_backlog(&mut self, id: ListenerId, backlog: usize) {
        let backlog = backlog.min(self.tcp.shared.config.max_backlog);
        if let Some(listener) = self.tcp.listener_mut(id.0) {
            listener.set_backlog(backlog);
        }
    }

    /// Sets the options of connections yet to come.
    pub fn set_listener_options(&mut self, id: ListenerId, options: &TcpOptions) {
        if let Some(listener) = self.tcp.listener_mut(id.0) {
            listener.set_options(options);
        }
    }

    pub fn listener_readiness(&self, id: ListenerId) -> Readiness {
        match self.can_accept(id) {
            true => Readiness::IN,
            false => Readiness::empty(),
        }
    }

    pub fn can_accept(&self, id: ListenerId) -> bool {
        let listener = self.tcp.listener(id.0);
        listener.is_some_and(|listener| listener.can_accept())
    }

    /// How many connections wait to be accepted.
    pub fn queued(&self, id: ListenerId) -> usize {
        self.tcp.listener(id.0).map_or(0, |it| it.queued())
    }

    /// Takes the oldest waiting connection. As on Linux, it may have been reset already.
    pub fn accept(&mut self, id: ListenerId, token: Token) -> Option<ConnectionId> {
        self.tcp.accept(id.0, token).map(ConnectionId)
    }

    /// Resets the connections that wait. The token is free at once.
    pub fn close_listener(&mut self, now: Instant, id: ListenerId) {
        self.tcp.close_listener(now, id.0);
    }
}
