//! What a listener does that involves other sockets.

use libc::c_int;
use rustix::io::Errno;
use sidewire_drivers::Protocol;
use sidewire_engine::SocketKey;
use sidewire_network::Lease;
use sidewire_stack::Token;
use sidewire_sys::address::Name;
use sidewire_sys::{filter, kernel};

use super::Process;
use crate::outcome::Outcome;
use crate::socket::{Accepted, Listener, Socket, State};
use crate::table;

impl Process {
    /// One attempt at `accept`, on a listener of ours.
    pub(crate) fn try_accept(
        &mut self,
        key: SocketKey,
        flags: c_int,
        ask_kernel: bool,
    ) -> Outcome<Option<Accepted>> {
        match self.manage(key).choose_queue(ask_kernel)? {
            // Nobody else in the process can take it in between, so this does not block.
            (true, _) => {
                let (new, name) = kernel::accept(self.sockets[key].fd(), flags)?;
                filter::detach(new);
                self.detach(new);
                Ok(Some(Accepted::Kernels(new, name)))
            }
            (false, true) => self.accept_ours(key, flags),
            (false, false) => Ok(None),
        }
    }

    fn accept_ours(&mut self, key: SocketKey, flags: c_int) -> Outcome<Option<Accepted>> {
        let (family, State::Listener(listener)) =
            (self.sockets[key].family(), self.sockets[key].state())
        else {
            return Ok(None);
        };
        let listener = (listener.id(), listener.token());
        let fd = kernel::socket(family.raw(), libc::SOCK_STREAM | flags, 0)
            .inspect_err(|&errno| self.network.incidents().note_errno(errno))?;
        self.detach(fd);
        if !table::has_room_for(fd) {
            let _ = kernel::close(fd);
            return Err(Errno::MFILE.into());
        }
        let options = self.sockets[key].options().inherit(fd);
        let socket = Socket::new(family, Protocol::Tcp, flags & libc::SOCK_NONBLOCK != 0);
        let new = self.add_socket(fd, socket.accepted(Some(options)));
        let Some(peer) = self.manage(new).accept_from(listener) else {
            self.detach(fd);
            let _ = kernel::close(fd);
            return Ok(None);
        };
        Ok(Some(Accepted::Ours(fd, Name::new(family, peer))))
    }

    /// `shutdown` of a listener, which may listen again.
    pub(crate) fn stop_listening(&mut self, key: SocketKey) -> Outcome<()> {
        if let Some(listener) = self.manage(key).stop_listening()? {
            let lease = self.end_listener(listener);
            self.slowly(None, |network, engine| network.end_lease(engine, lease));
        }
        Ok(())
    }

    /// Brings home the open connections that a listener's flow rule covers.
    pub(super) fn accepted_by(&mut self, listener: Token) -> Vec<SocketKey> {
        let tokens = self.network.accepted_by(listener);
        let keys: Vec<_> = tokens.filter_map(|it| self.network.owner(it)).collect();
        keys.iter().for_each(|&key| self.bring_home(key));
        keys
    }

    /// Gives the connections that it accepted flow rules of their own, and returns the port's.
    pub(super) fn end_listener(&mut self, listener: Listener) -> Lease {
        let token = listener.token();
        self.accepted_by(token);
        listener.close(&mut self.home.engine, &mut self.network);
        self.attend();
        self.network
            .leave_time_waits_of(&mut self.home.engine, token);
        for connection in self.network.accepted_by(token).collect::<Vec<_>>() {
            let owner = self.network.owner(connection);
            match (
                self.slowly(None, |network, engine| {
                    network.steer_alone(engine, connection)
                }),
                owner,
            ) {
                (Ok(Some(local)), Some(owner)) => self.manage(owner).outlive_listener(local),
                (Ok(_), _) => {}
                (Err(reason), _) => {
                    tracing::info!("a connection cannot be steered without its listener: {reason}");
                    self.hand_back_endpoint(connection, owner);
                }
            }
        }
        self.network.end_listener(&mut self.home.engine, token)
    }

    /// The connection stays as it is if the kernel cannot take it.
    fn hand_back_endpoint(&mut self, token: Token, owner: Option<SocketKey>) {
        if let Some(owner) = owner {
            let _ = self.hand_back(&[owner]);
        } else if let Some((id, _)) = self
            .engine
            .stack
            .orphans()
            .into_iter()
            .find(|it| it.1 == token)
        {
            let _ = self
                .network
                .hand_back_orphan(&mut self.home.engine, id, token);
        }
    }
}
