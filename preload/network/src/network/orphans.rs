//! Giving connections to the kernel, above all the *orphans*: those that the program has closed.

use std::os::fd::{AsRawFd, RawFd};
use std::time::Duration;

use rustix::io::Errno;
use sidewire_engine::{Engine, Holder, SocketKey, key_of};
use sidewire_host::firewall::{Flow, Transport};
use sidewire_repair as repair;
use sidewire_repair::Stamps;
use sidewire_stack::{ConnectionId, Snapshot, TcpState, Token};
use sidewire_sys::address::Family;

use super::Network;
use super::time_wait::socket_for_closed;
use crate::loopback;

/// A packet in the peer's name for a restored socket, in case the peer does not answer its first byte.
pub struct Answer {
    flow: Flow,
    packet: Vec<u8>,
    round_trip: Duration,
}

impl Answer {
    /// The peer's own should have come within this time.
    pub fn expected_within(&self) -> Duration {
        2 * self.round_trip
    }
}

fn flow_of(snapshot: &Snapshot) -> Flow {
    Flow::new(Transport::Tcp, (snapshot.local, snapshot.remote))
}

impl Network {
    /// Puts a connection into the kernel socket `fd`.
    pub fn restore(
        &mut self,
        engine: &mut Engine,
        id: ConnectionId,
        token: Token,
        fd: RawFd,
        family: Family,
        stamps: &Stamps,
    ) -> Result<Option<Answer>, Errno> {
        if let Some(pass) = &self.endpoints[key_of(token)].pass {
            self.return_entry(pass);
        }
        let quietly = self.strays.is_quiet();
        if !quietly {
            engine.stack.resend_if_overdue(engine.now, id);
            engine.transmit();
        }
        engine.stack.record_all_as_sent(id);
        self.moving(fd, |network| {
            let mut answer = None;
            network.with_snapshot(engine, id, |snapshot, inject| {
                answer = repair::is_left_to_peer(snapshot, quietly).then(|| Answer {
                    flow: flow_of(snapshot),
                    packet: snapshot.answering_packet(),
                    round_trip: snapshot.rtt,
                });
                repair::restore(fd, family, snapshot, stamps, quietly, inject)
            })?;
            engine.stack.drop_record(id);
            Ok(answer)
        })
    }

    pub fn answer_for_peer(&mut self, answer: &Answer) {
        let _ = self.as_peer_of(&answer.flow, |inject| {
            inject(&answer.packet);
            loopback::await_delivery();
            Ok(())
        });
    }

    /// Lets `work` give the kernel packets in the peer's name, each of which takes effect at once.
    pub fn with_snapshot(
        &mut self,
        engine: &mut Engine,
        id: ConnectionId,
        work: impl FnOnce(&Snapshot, &mut dyn FnMut(&[u8])) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let snapshot = engine
            .stack
            .snapshot(engine.now, id)
            .ok_or(Errno::NOTCONN)?;
        self.as_peer(&snapshot, |inject| {
            work(&snapshot, &mut |packet| {
                inject(packet);
                loopback::await_delivery();
            })
        })
    }

    /// The same, where a packet may take effect later.
    pub(super) fn as_peer(
        &mut self,
        snapshot: &Snapshot,
        work: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        self.as_peer_of(&flow_of(snapshot), work)
    }

    fn as_peer_of(
        &mut self,
        flow: &Flow,
        work: impl FnOnce(&mut dyn FnMut(&[u8])) -> Result<(), Errno>,
    ) -> Result<(), Errno> {
        let mut is_lent = None;
        let result = work(&mut |packet| {
            is_lent.get_or_insert_with(|| self.lend_entry(flow));
            self.inject(packet);
        });
        if is_lent == Some(true) {
            self.recall_entry(flow);
        }
        result
    }

    /// Restores a connection that the program has closed into a new socket, and closes that.
    fn restore_closed(
        &mut self,
        engine: &mut Engine,
        id: ConnectionId,
        token: Token,
    ) -> Result<(), Errno> {
        let (local, _) = engine.stack.endpoints(id);
        let frozen = self.endpoints[key_of(token)].frozen.take();
        let _cover = frozen.as_ref().map(|_| repair::cover(local));
        if let Some(frozen) = frozen {
            repair::thaw(frozen.as_raw_fd());
        }
        if engine.stack.state(id) == TcpState::FinWait2 {
            self.end_pass(token);
            return self.leave_half_closed(engine, id, token);
        }
        let socket = socket_for_closed(local.ip())?;
        self.restore(
            engine,
            id,
            token,
            socket.as_raw_fd(),
            Family::of(local.ip()),
            &Stamps::default(),
        )
        .map(drop)
    }

    /// Forgets a connection that the kernel now has. Gives the listener whose rule still covers it.
    pub fn let_go(
        &mut self,
        engine: &mut dyn Holder,
        id: ConnectionId,
        token: Token,
    ) -> Option<SocketKey> {
        engine.stack.forget(id);
        let lease = self.take_endpoint(engine, token);
        let listener = self.covering_listener(&lease);
        self.surrender(engine, lease);
        listener
    }

    /// Has the kernel finish the connections that the program has closed, since the process is
    /// about to go. Gives the listeners that have to follow.
    pub fn hand_back_orphans(&mut self, engine: &mut Engine) -> Vec<SocketKey> {
        let (mut listeners, mut staying) = (Vec::new(), Vec::new());
        for (id, token) in engine.stack.orphans() {
            let has_ended = engine.stack.state(id) == TcpState::Closed;
            let stays = has_ended || self.is_better_ended_here(engine, id, token);
            if !stays && self.restore_closed(engine, id, token).is_ok() {
                listeners.extend(self.let_go(engine, id, token));
            } else if engine.stack.unacknowledged(id) == 0 {
                self.write_off(engine, id, token);
            } else {
                staying.push(token);
            }
        }
        self.leave_time_waits(engine);
        if !listeners.is_empty() {
            staying
                .into_iter()
                .for_each(|token| _ = self.steer_alone(engine, token));
        }
        listeners
    }

    /// Has the kernel finish one that the rules no longer let us. Gives the listener to follow.
    pub fn hand_back_orphan(
        &mut self,
        engine: &mut Engine,
        id: ConnectionId,
        token: Token,
    ) -> Result<Option<SocketKey>, Errno> {
        self.keep_quiet(engine);
        self.restore_closed(engine, id, token)?;
        Ok(self.let_go(engine, id, token))
    }

    /// An unaccepted connection that has not moved is reset.
    pub fn conclude_move(
        &mut self,
        engine: &mut Engine,
        id: ConnectionId,
        token: Token,
        moved: Result<(), Errno>,
    ) -> Result<(), Errno> {
        if moved.is_ok() {
            self.let_go(engine, id, token);
        } else {
            engine.stack.abort(engine.now, id);
            engine.stack.close(engine.now, id);
            engine.transmit();
        }
        moved
    }
}
