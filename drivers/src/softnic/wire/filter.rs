//! The kernel's coarse filter: it admits our destination ports, and perhaps more.
//!
//! Replacing a filter takes time in proportion to its length, so many ports are
//! merged into a few ranges. It also takes a compilation, which connections come
//! and go too often to pay for: a connection's port is admitted with its whole
//! block, and the filter is not narrowed when the connection ends.

use std::collections::btree_map::Entry;
use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;

use libc::{
    BPF_ABS, BPF_B, BPF_H, BPF_IMM, BPF_IND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JGT, BPF_JMP, BPF_LD,
    BPF_LDX, BPF_MSH, BPF_RET, sock_filter,
};

use crate::headers::{ETHER_TYPE_IPV4, ETHER_TYPE_IPV6, ETHERNET_HEADER};

const MOST_RANGES: usize = 32;
/// With more ports, the ranges cover most of the space between them anyway. Admitting each one's
/// whole block then saves replacing the filter for the next.
const CROWD: usize = 128;
const BLOCK_MASK: u16 = 1023;

#[derive(Default)]
pub(super) struct PortFilter {
    /// How many flows name each port. `None` counts those that name no port.
    flows: BTreeMap<Option<u16>, usize>,
    /// The same for flows with a remote end.
    connections: BTreeMap<u16, usize>,
    /// The first port of each block that has been admitted for a connection.
    blocks: BTreeSet<u16>,
    /// What the kernel's filter admits.
    ranges: Vec<RangeInclusive<u16>>,
}

impl PortFilter {
    /// Says whether the program has changed.
    pub(super) fn insert(&mut self, port: Option<u16>) -> bool {
        let flows = self.flows.entry(port).or_default();
        *flows += 1;
        let Some(port) = port else {
            return *flows == 1;
        };
        !self.admits(port) && self.merge()
    }

    /// `insert`, for a flow with a remote end.
    pub(super) fn insert_connection(&mut self, port: u16) -> bool {
        *self.connections.entry(port).or_default() += 1;
        if self.admits(port) {
            return false;
        }
        self.blocks.insert(port & !BLOCK_MASK);
        self.merge()
    }

    pub(super) fn remove_connection(&mut self, port: u16) {
        if let Entry::Occupied(mut count) = self.connections.entry(port) {
            *count.get_mut() -= 1;
            if *count.get() == 0 {
                count.remove();
            }
        }
    }

    pub(super) fn admits_everything(&self) -> bool {
        self.flows.contains_key(&None)
    }

    fn admits(&self, port: u16) -> bool {
        self.ranges.iter().any(|range| range.contains(&port))
    }

    /// Says whether the program has changed. With many ports, it stays wide.
    pub(super) fn remove(&mut self, port: Option<u16>) -> bool {
        let flows = self.flows.entry(port).or_insert(1);
        *flows -= 1;
        if *flows > 0 {
            return false;
        }
        self.flows.remove(&port);
        port.is_none() || (self.flows.len() <= MOST_RANGES && self.merge())
    }

    /// Notes that the kernel did not take the last program.
    pub(super) fn invalidate(&mut self) {
        self.ranges.clear();
    }

    /// Leaves out the widest gaps between the ports.
    fn merge(&mut self) -> bool {
        let is_crowded = self.flows.len() > CROWD;
        let span = |port: u16| {
            let has_block = is_crowded || self.blocks.contains(&(port & !BLOCK_MASK));
            // The first block holds the host's own services.
            match has_block && port > BLOCK_MASK {
                true => [port & !BLOCK_MASK, port | BLOCK_MASK],
                false => [port, port],
            }
        };
        let ports = self.flows.keys().flatten().chain(self.connections.keys());
        let blocks = self.blocks.iter().filter(|&&first| first > 0);
        let mut spans: Vec<_> = ports.chain(blocks).copied().map(span).collect();
        spans.sort_unstable();
        spans.dedup();
        let gap = |index: usize| spans[index][0] - spans[index - 1][1];
        let mut starts: Vec<usize> = (1..spans.len()).filter(|&index| gap(index) > 1).collect();
        if starts.len() >= MOST_RANGES {
            starts.select_nth_unstable_by_key(MOST_RANGES - 1, |&index| {
                std::cmp::Reverse(gap(index))
            });
            starts.truncate(MOST_RANGES - 1);
        }
        starts.extend([0, spans.len()]);
        starts.sort_unstable();
        starts.dedup();
        let ranges = starts
            .windows(2)
            .map(|run| spans[run[0]][0]..=spans[run[1] - 1][1])
            .collect();
        std::mem::replace(&mut self.ranges, ranges) != self.ranges
    }

    pub(super) fn program(&self) -> Vec<sock_filter> {
        if self.admits_everything() {
            return vec![ACCEPT];
        }
        let mut program = LOAD_DESTINATION_PORT.to_vec();
        for range in &self.ranges {
            let (first, last) = (u32::from(*range.start()), u32::from(*range.end()));
            program.extend([
                jump(BPF_JGT, last, 2, 0),
                jump(BPF_JGE, first, 0, 1),
                ACCEPT,
            ]);
        }
        program.push(REJECT);
        program
    }
}

const ACCEPT: sock_filter = step(BPF_RET, u32::MAX);
const REJECT: sock_filter = step(BPF_RET, 0);

/// Puts the IP header's length in X, then what would be a destination port in A.
const LOAD_DESTINATION_PORT: [sock_filter; 8] = [
    step(BPF_LD | BPF_H | BPF_ABS, 12),
    jump(BPF_JEQ, ETHER_TYPE_IPV4 as u32, 4, 0),
    jump(BPF_JEQ, ETHER_TYPE_IPV6 as u32, 1, 0),
    REJECT,
    step(BPF_LDX | BPF_IMM, 40),
    step(BPF_JMP | BPF_JA, 1),
    step(BPF_LDX | BPF_B | BPF_MSH, ETHERNET_HEADER as u32),
    step(BPF_LD | BPF_H | BPF_IND, ETHERNET_HEADER as u32 + 2),
];

const fn step(code: u32, k: u32) -> sock_filter {
    sock_filter {
        code: code as u16,
        jt: 0,
        jf: 0,
        k,
    }
}

/// Compares A with `k`, then skips `jt` steps if the test holds and `jf` if not.
const fn jump(test: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter {
        code: (BPF_JMP | test) as u16,
        jt,
        jf,
        k,
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    proptest! {
        #[test]
        fn every_steered_port_is_admitted(ports in vec(any::<u16>(), 0..200), released in 0..200_usize) {
            let mut filter = PortFilter::default();
            ports.iter().for_each(|&port| _ = filter.insert(Some(port)));
            ports.iter().take(released).for_each(|&port| _ = filter.remove(Some(port)));
            prop_assert!(filter.ranges.len() <= MOST_RANGES);
            prop_assert!(ports.iter().skip(released).all(|&port| filter.admits(port)));
        }
    }

    #[test]
    fn connections_change_the_program_once_for_each_block() {
        let mut filter = PortFilter::default();
        let changes = (32768..61000).step_by(7).filter(|&port| {
            let changed = filter.insert_connection(port);
            assert!(filter.admits(port));
            filter.remove_connection(port);
            changed
        });
        assert_eq!(changes.count(), 28);
    }

    #[test]
    fn a_connection_stays_admitted_without_its_listener() {
        for port in [80, 8080] {
            let mut filter = PortFilter::default();
            filter.insert(Some(port));
            assert!(!filter.insert_connection(port) && !filter.remove(Some(port)));
            assert_eq!(filter.ranges, [port..=port]);
        }
    }

    #[test]
    fn a_few_ports_are_admitted_exactly() {
        let mut filter = PortFilter::default();
        assert!(
            [80, 81, 443, 9000]
                .iter()
                .all(|&port| filter.insert(Some(port)))
        );
        assert!(filter.remove(Some(443)));
        assert_eq!(filter.ranges, [80..=81, 9000..=9000]);
    }

    #[test]
    fn a_connection_on_a_steered_port_leaves_the_program_alone() {
        let mut filter = PortFilter::default();
        filter.insert(Some(80));
        assert!(!filter.insert(Some(80)) && !filter.remove(Some(80)));
    }

    #[test]
    fn a_crowd_of_ports_seldom_changes_the_program() {
        let mut filter = PortFilter::default();
        let scattered = (0..1000_u32).map(|index| (32768 + index * 7919 % 28232) as u16);
        let changes = scattered.filter(|&port| filter.insert(Some(port)));
        assert!(changes.count() <= CROWD + 28);
    }

    #[test]
    fn many_ephemeral_ports_do_not_admit_a_service() {
        let mut filter = PortFilter::default();
        (32768..61000)
            .step_by(29)
            .chain([7])
            .for_each(|port| _ = filter.insert(Some(port)));
        assert!(!filter.admits(22));
    }
}
