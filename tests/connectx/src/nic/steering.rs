//! Flow rules, ranked as Linux's `drivers/infiniband/hw/mlx5/fs.c` ranks them.

use std::collections::{BTreeMap, HashMap};

use rustix::io::Errno;

use super::frame::{IPV4, IPV6, Layout, TCP, UDP, ether_type};
use crate::bytes::Fields;

const DONT_TRAP: u32 = 1 << 1;
const LAST_PRIORITY: u16 = 7;
/// Rules that keep a group from the kernel share one table, after all others.
const MULTICAST_RANK: u16 = 2 * LAST_PRIORITY + 2;

// Where the fields lie in a key. The two MAC addresses and the type come first, as in a frame.
const TYPE: usize = 12;
const TAG: usize = 14;
const ADDRESSES: usize = 16;
const PROTOCOL: usize = 48;
const PORTS: usize = 49;
type Key = [u8; 53];

#[derive(Clone, Copy, PartialEq, Eq)]
pub(crate) struct Destination {
    pub(crate) queue_pair: u32,
    pub(crate) tag: u32,
}

pub(crate) struct Rule {
    value: Key,
    mask: Key,
    rank: u16,
    destination: Destination,
}

impl Rule {
    /// From `struct ib_uverbs_flow_attr` and the specifications after it.
    pub(crate) fn parse(attribute: &[u8], queue_pair: u32) -> Result<Self, Errno> {
        let (priority, flags) = (attribute.u16(6), attribute.u32(12));
        if attribute.u32(0) != 0 || attribute.u8(11) != 1 || flags & !DONT_TRAP != 0 {
            return Err(Errno::INVAL);
        }
        if priority > LAST_PRIORITY {
            return Err(Errno::NOMEM);
        }
        let mut rule = Self {
            value: [0; _],
            mask: [0; _],
            rank: 2 * priority + u16::from(flags == 0),
            destination: Destination { queue_pair, tag: 0 },
        };
        let mut rest = attribute.get(16..).unwrap_or_default();
        for _ in 0..attribute.u8(8) {
            let size = usize::from(rest.u16(4)).max(8);
            let specification;
            (specification, rest) = rest.split_at_checked(size).ok_or(Errno::INVAL)?;
            rule.add(specification.u32(0), &specification[8..])?;
        }
        (rule.value.iter_mut().zip(rule.mask)).for_each(|(value, mask)| *value &= mask);
        if rule.value[0] & 1 != 0 && flags == 0 {
            rule.rank = MULTICAST_RANK;
        }
        Ok(rule)
    }

    fn add(&mut self, kind: u32, body: &[u8]) -> Result<(), Errno> {
        let (value, mask) = body.split_at(body.len() / 2);
        let (place, length) = match kind {
            0x20 => (0, 16),
            0x30 => self.insist(TYPE, &IPV4.to_be_bytes(), (ADDRESSES, 8))?,
            0x31 => self.insist(TYPE, &IPV6.to_be_bytes(), (ADDRESSES, 32))?,
            0x40 => self.insist(PROTOCOL, &[TCP], (PORTS, 4))?,
            0x41 => self.insist(PROTOCOL, &[UDP], (PORTS, 4))?,
            0x1000 => {
                self.destination.tag = body.u32(0);
                return Ok(());
            }
            _ => return Err(Errno::INVAL),
        };
        if mask.len() < length || mask[length..].iter().any(|&byte| byte != 0) {
            return Err(Errno::OPNOTSUPP);
        }
        self.value[place..][..length].copy_from_slice(&value[..length]);
        self.mask[place..][..length].copy_from_slice(&mask[..length]);
        Ok(())
    }

    /// Matches a field that a specification implies, which no earlier one may contradict.
    fn insist<T>(&mut self, place: usize, value: &[u8], then: T) -> Result<T, Errno> {
        let field = place..place + value.len();
        if self.mask[place] != 0 && self.value[field.clone()] != *value {
            return Err(Errno::INVAL);
        }
        self.value[field.clone()].copy_from_slice(value);
        self.mask[field].fill(0xff);
        Ok(then)
    }
}

/// The rules of one rank that have one mask.
struct Group {
    mask: Key,
    entries: HashMap<Key, Vec<Destination>>,
}

#[derive(Default)]
pub(crate) struct Steering {
    rules: HashMap<u32, Rule>,
    ranks: BTreeMap<u16, Vec<Group>>,
}

impl Steering {
    pub(crate) fn insert(&mut self, handle: u32, rule: Rule) {
        let groups = self.ranks.entry(rule.rank).or_default();
        if !groups.iter().any(|it| it.mask == rule.mask) {
            let (mask, entries) = (rule.mask, HashMap::new());
            groups.push(Group { mask, entries });
        }
        self.entry(&rule).push(rule.destination);
        self.rules.insert(handle, rule);
    }

    pub(crate) fn remove(&mut self, handle: u32) {
        if let Some(rule) = self.rules.remove(&handle) {
            let entry = self.entry(&rule);
            entry.extract_if(.., |it| *it == rule.destination).next();
        }
    }

    fn entry(&mut self, rule: &Rule) -> &mut Vec<Destination> {
        let mut groups = self.ranks.get_mut(&rule.rank).into_iter().flatten();
        let group = groups.find(|it| it.mask == rule.mask).unwrap();
        group.entries.entry(rule.value).or_default()
    }

    pub(crate) fn count(&self) -> usize {
        self.rules.len()
    }

    /// The handles of the rules that lead to a queue pair.
    pub(crate) fn leading_to(&self, queue_pair: u32) -> impl Iterator<Item = u32> {
        let rules = self.rules.iter();
        (rules.filter(move |(_, it)| it.destination.queue_pair == queue_pair)).map(|(&it, _)| it)
    }

    /// Where a frame goes, and whether the kernel gets it too. In each rank, one entry matches at most.
    pub(crate) fn judge(&self, frame: &[u8]) -> (Vec<Destination>, bool) {
        let (key, mut all) = (key_of(frame), Vec::new());
        for (&rank, groups) in &self.ranks {
            let matching = groups.iter().find_map(|group| {
                let masked = std::array::from_fn(|index| key[index] & group.mask[index]);
                group
                    .entries
                    .get::<Key>(&masked)
                    .filter(|it| !it.is_empty())
            });
            let Some(entry) = matching else { continue };
            let is_first = |&(index, it): &(usize, &Destination)| !entry[..index].contains(it);
            all.extend(entry.iter().enumerate().filter(is_first).map(|it| it.1));
            if rank % 2 == 1 || rank == MULTICAST_RANK {
                return (all, false);
            }
        }
        (all, true)
    }
}

fn key_of(frame: &[u8]) -> Key {
    let mut key: Key = [0; _];
    let (kind, network) = ether_type(frame);
    key.put(0, frame.array::<TYPE>(0));
    key.put(TYPE, kind.to_be_bytes());
    if network > TAG {
        key.put(TAG, frame.array::<2>(TAG));
    }
    if let Some(layout) = Layout::of(frame) {
        let addresses = layout.addresses(frame);
        key[ADDRESSES..][..addresses.len()].copy_from_slice(addresses);
        key[PROTOCOL] = layout.protocol;
        if let Some(transport) = layout.transport {
            // A specification has the destination first.
            key.put(PORTS, frame.array::<2>(transport + 2));
            key.put(PORTS + 2, frame.array::<2>(transport));
        }
    }
    key
}
