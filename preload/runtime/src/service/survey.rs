//! What the `Process` knows of its devices and sockets, in the report's terms. Nothing here changes
//! what the program would see.

use sidewire_control::view::{Group, Page, Socket, Summary, Totals, totals};
use sidewire_stack::DropReason;

use super::kernel_sockets::SOCKETS_IN_A_PAGE;
use crate::process::{self, Process};
use crate::section::Section;
use crate::shard::Shard;
use crate::socket::describe_connection;
use crate::table;

/// With the longest of reasons, these still fit in an answer beside a page of sockets.
const GROUPS_IN_A_PAGE: usize = 128;
/// The most kernel flows that are listed for one socket. They take their room from the groups.
const FLOWS_OF_A_SOCKET: usize = 32;

pub(super) fn summary(process: &mut Process) -> Summary {
    let (stacks, stacks_shared) = (process.shard_count() as u32, process.obstacle_to_shards());
    let network = process.network().0;
    let (fault_count, faults) = network.incidents().faults();
    let mut summary = Summary {
        devices: network.describe_devices(),
        counters: totals([
            ("device_faults", fault_count),
            ("stack_moves", process::moves()),
        ]),
        limits: totals(network.incidents().limits()),
        faults,
        stacks,
        stacks_shared,
        ..Summary::default()
    };
    add(&mut summary.counters, process.ring_counters());
    process.each_shard(|shard, network| {
        network.count_frames(&mut shard.engine.links, &mut summary.devices);
        add(&mut summary.limits, shard.engine.links.incidents().limits());
        let counters = shard.engine.stack.counters();
        add(
            &mut summary.drops,
            DropReason::ALL
                .iter()
                .map(|&it| (it.name(), counters.dropped(it))),
        );
        add(
            &mut summary.counters,
            [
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
                ("rehearsals", shard.warming.rehearsals),
            ],
        );
    });
    summary
}

fn add(totals: &mut Totals, counts: impl IntoIterator<Item = (&'static str, u64)>) {
    for (name, count) in counts {
        *totals.entry(name.into()).or_default() += count;
    }
}

/// Adds our side to sockets that the kernel has described. The program's threads get their turn
/// between any two.
pub(super) fn complete(section: &mut Section, page: &mut Page) {
    let mut room = GROUPS_IN_A_PAGE;
    for socket in &mut page.sockets {
        let process = section.process();
        socket
            .fd
            .and_then(table::socket)
            .into_iter()
            .for_each(|it| process.refresh_ring(it));
        let recorded = socket
            .inode
            .and_then(|it| process.network().0.reasons().get(it).cloned());
        let reason = match socket.fd.and_then(table::socket) {
            None => recorded,
            Some(key) => process.inspect(
                key,
                |Shard {
                     sockets, engine, ..
                 },
                 network| {
                    let mut groups = sockets[key].describe_groups(engine, network, 0);
                    socket.groups = groups.by_ref().take(room).collect();
                    room -= socket.groups.len();
                    page.unfinished.extend(groups.next().and(socket.fd));
                    socket.stack = sockets[key].is_ours().then(|| process.shard_of(key) as u32);
                    sockets[key]
                        .describe(engine, network, recorded.as_ref(), socket)
                        .err()
                },
            ),
        };
        socket.reason = reason.map(|reason| reason.to_string());
        // A socket none of whose flows is accelerated has their cause as its own.
        if let (Some(reason), Some(flow)) = (&mut socket.reason, socket.kernel_flows.first()) {
            reason.clone_from(&flow.reason);
        }
        socket.kernel_flows.truncate(room.min(FLOWS_OF_A_SOCKET));
        room -= socket.kernel_flows.len();
        section.yield_lock();
    }
}

pub(super) fn groups(process: &Process, fd: i32, from: u32) -> Vec<Group> {
    let list = |key| {
        process.inspect(key, |shard, network| {
            let groups = shard.sockets[key].describe_groups(&shard.engine, network, from as usize);
            groups.take(GROUPS_IN_A_PAGE).collect()
        })
    };
    table::socket(fd).map(list).unwrap_or_default()
}

pub(super) fn orphans(process: &mut Process, from: u32) -> Page {
    let (network, engine) = process.network();
    let all = engine.stack.orphans();
    let some = all.iter().skip(from as usize).take(SOCKETS_IN_A_PAGE);
    let sockets = some.map(|&(id, _)| {
        let mut socket = Socket::default();
        let described = describe_connection(engine, network, id, &mut socket);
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
