//! What the runtime knows of its devices and sockets, in the report's terms. Nothing here changes
//! what the program would see.

use sidewire_control::Reason;
use sidewire_control::view::{Group, Page, Socket, State, Summary, Tcp, totals};
use sidewire_stack::{ConnectionId, DropReason};

use super::kernel_sockets::SOCKETS_IN_A_PAGE;
use crate::clock;
use crate::network::Lease;
use crate::runtime::Runtime;
use crate::section::Section;
use crate::socket::Role;
use crate::table::{self, SocketKey};

/// With the longest of reasons, these still fit in an answer beside a page of sockets.
const GROUPS_IN_A_PAGE: usize = 128;
/// They take their room from the groups.
const FLOWS_OF_A_SOCKET: usize = 32;

pub(super) fn summary(runtime: &mut Runtime) -> Summary {
    let counters = runtime.stack.counters();
    let drops = DropReason::ALL.iter();
    Summary {
        drops: totals(drops.map(|&reason| (reason.name(), counters.dropped(reason)))),
        counters: totals([
            ("segments_received", counters.segments_received),
            ("segments_sent", counters.segments_sent),
            ("datagrams_received", counters.datagrams_received),
            ("datagrams_sent", counters.datagrams_sent),
            ("active_opens", counters.active_opens),
            ("passive_opens", counters.passive_opens),
            ("resets_sent", counters.resets_sent),
            ("retransmissions", counters.retransmissions),
            ("retransmission_timeouts", counters.retransmission_timeouts),
            ("tail_probes", counters.tail_probes),
            ("syn_cookies_sent", counters.syn_cookies_sent),
            ("device_faults", runtime.network.incidents.fault_count),
        ]),
        limits: totals(runtime.network.incidents.limits()),
        faults: runtime.network.incidents.faults.iter().cloned().collect(),
        devices: runtime.network.describe_devices(),
    }
}

/// Adds our side to sockets that the kernel has described. The program's threads get their turn
/// between any two.
pub(super) fn complete(runtime: &mut Section, page: &mut Page) {
    let mut room = GROUPS_IN_A_PAGE;
    for socket in &mut page.sockets {
        let key = socket.fd.and_then(table::socket);
        if let Some(key) = key {
            let mut groups = runtime.describe_groups(key, 0);
            socket.groups = groups.by_ref().take(room).collect();
            room -= socket.groups.len();
            page.unfinished.extend(groups.next().and(socket.fd));
        }
        let recorded = socket.inode.and_then(|inode| runtime.reasons.get(inode));
        let reason = match key {
            Some(key) => runtime.describe(key, recorded, socket).err(),
            None => recorded.cloned(),
        };
        socket.reason = reason.map(|reason| reason.to_string());
        // A socket none of whose flows is accelerated has their cause as its own.
        if let (Some(reason), Some(flow)) = (&mut socket.reason, socket.kernel_flows.first()) {
            reason.clone_from(&flow.reason);
        }
        socket.kernel_flows.truncate(room.min(FLOWS_OF_A_SOCKET));
        room -= socket.kernel_flows.len();
        runtime.yield_lock();
    }
}

pub(super) fn groups(runtime: &Runtime, fd: i32, from: u32) -> Vec<Group> {
    let keys = table::socket(fd).into_iter();
    let groups = keys.flat_map(|key| runtime.describe_groups(key, from as usize));
    groups.take(GROUPS_IN_A_PAGE).collect()
}

pub(super) fn orphans(runtime: &Runtime, from: u32) -> Page {
    let all = runtime.stack.orphans();
    let some = all.iter().skip(from as usize).take(SOCKETS_IN_A_PAGE);
    let sockets = some.map(|&(id, _)| {
        let mut socket = Socket::default();
        let described = runtime.describe_connection(id, &mut socket);
        socket.reason = described.err().map(|reason| reason.to_string());
        socket
    });
    let next = from.saturating_add(SOCKETS_IN_A_PAGE as u32);
    Page {
        sockets: sockets.collect(),
        next: ((next as usize) < all.len()).then_some(next),
        unfinished: Vec::new(),
    }
}

impl Runtime {
    /// What `stat` says against the socket, unless that is excused.
    pub(crate) fn why_not_accelerated(
        &self,
        key: SocketKey,
        recorded: Option<&Reason>,
    ) -> Option<String> {
        let mut socket = Socket::default();
        let reason = self.describe(key, recorded, &mut socket).err()?;
        let flow = socket.kernel_flows.into_iter().next();
        (flow.map(|flow| flow.reason))
            .or_else(|| (!reason.is_excused()).then(|| reason.to_string()))
    }

    /// Fails with the reason if the socket is not accelerated.
    fn describe(
        &self,
        key: SocketKey,
        cause: Option<&Reason>,
        socket: &mut Socket,
    ) -> Result<(), Reason> {
        let recorded = || cause.cloned().unwrap_or(Reason::Unused);
        let other_drops = |count| self.sockets[key].other_drops(count as u32).into();
        socket.drops = socket.drops.map(other_drops);
        let token = match &self.sockets[key].role {
            Role::Connection(it) => return self.describe_connection(it.id, socket),
            Role::Listener(listener) => {
                socket.receive_queue += self.stack.queued(listener.id, 0).count() as u64;
                listener.token
            }
            Role::Datagram(datagram) => {
                let queue = self.stack.datagram_queue(datagram.id);
                socket.receive_queue += queue.charged as u64;
                socket.drops = Some(socket.drops.unwrap_or(0) + u64::from(queue.dropped));
                socket.datagrams_received = Some(queue.received);
                datagram.token
            }
            Role::Shared => return Err(self.sockets[key].reason_while_shared()),
            Role::Pending(it) if it.is_connecting && socket.state == State::SynSent => {
                return Err(Reason::Handshake);
            }
            Role::Pending(_) => return Err(cause.cloned().unwrap_or(Reason::Handshake)),
            Role::Stranded => return Err(Reason::Stranded),
            Role::Fresh | Role::Kernel => return Err(recorded()),
        };
        let (mut via, otherwise) = match self.endpoints[token.0 as usize].lease {
            Lease::Claim(claim) => (self.network.devices_of_claim(claim), Reason::NoDevice),
            _ => (Vec::new(), recorded()),
        };
        let others;
        (others, socket.kernel_flows) = self.describe_flows(key);
        for device in others.into_iter().chain(self.devices_of_groups(key)) {
            if !via.contains(&device) {
                via.push(device);
            }
        }
        (socket.accelerated, socket.via) = (!via.is_empty(), via);
        socket.accelerated.then_some(()).ok_or(otherwise)
    }

    fn describe_connection(&self, id: ConnectionId, socket: &mut Socket) -> Result<(), Reason> {
        let info = self.stack.info(clock::now(), id);
        let (local, peer) = self.stack.endpoints(id);
        (socket.local, socket.peer) = (Some(local), Some(peer));
        socket.state = State::numbered(info.state as u8);
        socket.receive_queue = self.stack.unread(id) as u64;
        socket.send_queue = self.stack.unacknowledged(id) as u64;
        socket.tcp = Some(Tcp {
            rtt_us: info.rtt.as_micros() as u64,
            min_rtt_us: info.min_rtt.min(info.rtt).as_micros() as u64,
            retransmissions: info.total_retransmissions.into(),
            congestion_window: info.congestion_window.into(),
            segments_received: info.segments_received.into(),
            segments_sent: info.segments_sent.into(),
            bytes_received: info.bytes_received,
            bytes_sent: info.bytes_sent,
        });
        let options = self.stack.options(id);
        let via = self.network.device_between(local, peer, options);
        (socket.via, socket.accelerated) = (vec![via?], true);
        Ok(())
    }
}
