//! Leaving a closed connection to the kernel, which then acknowledges the peer's FIN for us.

use std::net::IpAddr;
use std::os::fd::{AsRawFd, OwnedFd};

use libc::{SO_REUSEADDR, SO_REUSEPORT, SOL_SOCKET, SOL_TCP, TCP_LINGER2, c_int};
use rustix::io::Errno;
use sidewire_engine::{Engine, Holder, clock, key_of};
use sidewire_host::sysctl::ephemeral_ports;
use sidewire_repair as repair;
use sidewire_repair::Stamps;
use sidewire_stack::{ConnectionId, Instant, Snapshot, TcpState, Token};
use sidewire_sys::address::Family;
use sidewire_sys::kernel;

use super::Network;
use super::last_acks::Closed;

const TIME_WAIT_SECONDS: c_int = 60;

/// A socket for a connection that the program has closed. A restarted program can have its port,
/// whichever of the two options it binds with.
pub(super) fn socket_for_closed(local: IpAddr) -> Result<OwnedFd, Errno> {
    let socket = kernel::own_socket(Family::of(local).raw(), libc::SOCK_STREAM, 0)?;
    for name in [SO_REUSEADDR, SO_REUSEPORT] {
        kernel::set_int_option(socket.as_raw_fd(), SOL_SOCKET, name, 1)?;
    }
    Ok(socket)
}

/// An outgoing connection's TIME-WAIT record keeps its port from every program and destination. So
/// we add one only while the host's records, whoever left them, are under a quarter of the ports.
fn can_afford_record(was_accepted: bool) -> bool {
    if was_accepted {
        return true;
    }
    let table = std::fs::read_to_string("/proc/thread-self/net/sockstat").unwrap_or_default();
    let records = table.split_whitespace().skip_while(|&it| it != "tw").nth(1);
    (records.and_then(|it| it.parse::<u32>().ok())).is_some_and(|it| it < ephemeral_ports() / 4)
}

impl Network {
    /// Ends the flow rules that closed connections have had for long enough. Says when to come again.
    pub fn end_last_acks(&mut self, engine: &mut dyn Holder) -> Instant {
        engine.now = clock::now();
        while let Some((closed, lease)) = self.take_expired_last_ack(engine) {
            self.leave_time_wait(engine, closed);
            self.end_lease(engine, lease);
        }
        self.next_last_ack()
    }

    /// For a listener whose flow rule is about to go.
    pub fn leave_time_waits_of(&mut self, engine: &mut Engine, listener: Token) {
        if let Some(port) = self.port_of(self.lease(listener)) {
            self.leave_time_waits_on(engine, port);
        }
    }

    /// For a port whose flow rule is about to go.
    pub(super) fn leave_time_waits_on(&mut self, engine: &mut Engine, port: u16) {
        for closed in self.take_last_acks_on(port) {
            self.leave_time_wait(engine, closed);
        }
    }

    /// For when every flow rule is about to go.
    pub(super) fn leave_time_waits(&mut self, engine: &mut Engine) {
        let (list, leases) = self.take_last_acks();
        list.into_iter()
            .for_each(|it| self.leave_time_wait(engine, it));
        for lease in leases {
            self.end_lease(engine, lease);
        }
    }

    /// The kernel enters TIME-WAIT only by acknowledging a FIN, which the peer then sees twice. So
    /// a connection of our own opening stays one step short, in FIN-WAIT-2, which answers a FIN as
    /// well. An accepted one cannot: that state would turn its peer's next SYN away.
    fn leave_time_wait(&mut self, engine: &mut Engine, closed: Closed) {
        if !self.strays.is_quiet()
            && closed.may_be_repeated(&mut engine.stack, engine.now)
            && can_afford_record(closed.was_accepted)
            && let Some(mut snapshot) = engine.stack.snapshot_of_time_wait(engine.now, closed.ends)
        {
            snapshot.fin_received = closed.was_accepted;
            if let Err(errno) = self.leave_acknowledged(snapshot, TIME_WAIT_SECONDS) {
                tracing::debug!("the kernel will not wait on {:?}: {errno}", closed.ends);
            }
        }
    }

    /// For one whose peer has acknowledged our FIN, and has yet to send its own. The caller may
    /// forget it, whether or not the kernel was told.
    pub(super) fn leave_half_closed(
        &mut self,
        engine: &mut Engine,
        id: ConnectionId,
        token: Token,
    ) -> Result<(), Errno> {
        if !can_afford_record(self.was_accepted(token)) {
            return Ok(());
        }
        let snapshot = engine
            .stack
            .snapshot(engine.now, id)
            .ok_or(Errno::NOTCONN)?;
        self.leave_acknowledged(snapshot, 0)
    }

    /// Whether it lacks only the acknowledgment of its FIN, which is not worth a port that is scarce.
    /// Still less is it worth a device that stays open in a process which has dropped root.
    pub(super) fn is_better_ended_here(
        &self,
        engine: &mut Engine,
        id: ConnectionId,
        token: Token,
    ) -> bool {
        !self.has_dropped_privileges
            && matches!(
                engine.stack.state(id),
                TcpState::FinWait1 | TcpState::Closing
            )
            && engine.stack.unacknowledged(id) == 1
            && !can_afford_record(self.was_accepted(token))
    }

    fn was_accepted(&self, token: Token) -> bool {
        let opened = self.endpoints[key_of(token)].connection;
        opened.is_some_and(|it| it.was_accepted)
    }

    /// The kernel waits so many `seconds` for the peer's FIN, or with 0 as long as the host says.
    fn leave_acknowledged(&mut self, mut snapshot: Snapshot, seconds: c_int) -> Result<(), Errno> {
        // Without timestamps, the kernel would let no later connection take these ports over.
        snapshot.timestamp.get_or_insert(0);
        let socket = socket_for_closed(snapshot.local.ip())?;
        let (fd, family) = (socket.as_raw_fd(), Family::of(snapshot.local.ip()));
        kernel::set_int_option(fd, SOL_TCP, TCP_LINGER2, seconds)?;
        // If the host's rules drop our packet, the kernel repeats the FIN and the peer answers that.
        self.as_peer(&snapshot, |inject| {
            repair::restore(fd, family, &snapshot, &Stamps::default(), true, inject)
        })
    }
}
