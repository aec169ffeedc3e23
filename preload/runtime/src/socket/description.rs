//! A socket as `sidewire stat` shows it. Nothing here changes what the program would see.

use sidewire_control::{Reason, view};
use sidewire_engine::{Engine, clock, connection_query};
use sidewire_network::Network;
use sidewire_stack::ConnectionId;

use super::{Socket, State};

impl Socket {
    /// What `stat` says against the socket, unless that is excused.
    pub(crate) fn why_not_accelerated(
        &self,
        engine: &Engine,
        network: &Network,
        recorded: Option<&Reason>,
    ) -> Option<String> {
        let mut socket = view::Socket::default();
        let reason = self
            .describe(engine, network, recorded, &mut socket)
            .err()?;
        let flow = socket.kernel_flows.into_iter().next();
        (flow.map(|flow| flow.reason))
            .or_else(|| (!reason.is_excused()).then(|| reason.to_string()))
    }

    /// Fails with the reason if the socket is not accelerated.
    pub(crate) fn describe(
        &self,
        engine: &Engine,
        network: &Network,
        cause: Option<&Reason>,
        socket: &mut view::Socket,
    ) -> Result<(), Reason> {
        let recorded = || cause.cloned().unwrap_or(Reason::Unused);
        let other_drops = |count| self.other_drops(count as u32).into();
        socket.drops = socket.drops.map(other_drops);
        let token = match &self.state {
            State::Connection(it) => return describe_connection(engine, network, it.id, socket),
            State::Listener(listener) => {
                socket.receive_queue += engine.stack.queued(listener.id()) as u64;
                listener.token()
            }
            State::Datagram(datagram) => {
                let queue = engine.stack.datagram_queue(datagram.id);
                socket.receive_queue += queue.charged as u64;
                socket.drops = Some(socket.drops.unwrap_or(0) + u64::from(queue.dropped));
                socket.datagrams_received = Some(queue.received);
                datagram.token
            }
            State::Shared => return Err(self.reason_while_shared()),
            State::Local(_) | State::Ring(_) => return self.describe_local(socket),
            State::Pending(it) if it.is_connecting() && socket.state == view::State::SynSent => {
                return Err(Reason::Handshake);
            }
            State::Pending(_) => return Err(cause.cloned().unwrap_or(Reason::Handshake)),
            State::Fresh | State::Kernel => return Err(recorded()),
        };
        let (mut via, otherwise) = match network.devices_of(network.lease(token)) {
            Some(devices) => (devices, Reason::NoDevice),
            None => (Vec::new(), recorded()),
        };
        let others;
        (others, socket.kernel_flows) = self.describe_flows(network);
        for device in others.into_iter().chain(self.devices_of_groups(network)) {
            if !via.contains(&device) {
                via.push(device);
            }
        }
        (socket.accelerated, socket.via) = (!via.is_empty(), via);
        socket.accelerated.then_some(()).ok_or(otherwise)
    }
}

pub(crate) fn describe_connection(
    engine: &Engine,
    network: &Network,
    id: ConnectionId,
    socket: &mut view::Socket,
) -> Result<(), Reason> {
    let info = engine.stack.info(clock::now(), id);
    let (local, peer) = engine.stack.endpoints(id);
    (socket.local, socket.peer) = (Some(local), Some(peer));
    socket.state = view::State::numbered(info.state as u8);
    socket.receive_queue = engine.stack.unread(id) as u64;
    socket.send_queue = engine.stack.unacknowledged(id) as u64;
    socket.tcp = Some(view::Tcp {
        rtt_us: info.rtt.as_micros() as u64,
        min_rtt_us: info.min_rtt.min(info.rtt).as_micros() as u64,
        retransmissions: info.total_retransmissions.into(),
        congestion_window: info.congestion_window.into(),
        segments_received: info.segments_received.into(),
        segments_sent: info.segments_sent.into(),
        bytes_received: info.bytes_received,
        bytes_sent: info.bytes_sent,
    });
    let options = engine.stack.options(id);
    let via = network.device_between(&engine.links, &connection_query(local, peer, options));
    (socket.via, socket.accelerated) = (vec![via?], true);
    Ok(())
}
