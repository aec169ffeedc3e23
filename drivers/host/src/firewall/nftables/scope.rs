//! One table's chains and sets, by the names under which its rules refer to them.

use std::collections::BTreeMap;

use crate::firewall::ruleset::{Base, Chain, Device, Family, Hook, Rule, Ruleset};
use crate::firewall::set::{Set, Shape};
use crate::netlink::Attributes;

const SET_HAS_INTERVALS: u32 = 0x04;
const SET_HAS_TIMEOUTS: u32 = 0x10;
const SET_IS_DYNAMIC: u32 = 0x20;
const DATA_ARE_VERDICTS: u32 = 0xffff_ff00;
const LONGEST_KEY: u32 = 64;

#[derive(Debug, Default, PartialEq)]
pub(super) struct Table {
    index: usize,
    /// Tells it from an earlier table of the same name.
    handle: Option<[u8; 8]>,
    is_lookalike: bool,
    chains: BTreeMap<String, usize>,
    sets: BTreeMap<String, SetEntry>,
}

#[derive(Debug, PartialEq)]
struct SetEntry {
    index: usize,
    object_type: Option<u32>,
    has_verdicts: bool,
    is_searched: bool,
}

/// What the contents of one table can refer to.
pub(super) struct Scope<'a> {
    family: Family,
    ruleset: &'a mut Ruleset,
    table: &'a mut Table,
}

impl Table {
    pub(super) fn new(index: usize, handle: Option<[u8; 8]>, is_lookalike: bool) -> Self {
        Self {
            index,
            handle,
            is_lookalike,
            ..Self::default()
        }
    }

    pub(super) fn scope<'a>(&'a mut self, family: Family, ruleset: &'a mut Ruleset) -> Scope<'a> {
        Scope {
            family,
            ruleset,
            table: self,
        }
    }

    /// The sets whose elements can decide something.
    pub(super) fn sets_to_read(&self, ruleset: &Ruleset) -> Vec<String> {
        let matters = |set: &SetEntry| {
            set.is_searched && (set.has_verdicts || !ruleset.sets[set.index].is_volatile)
        };
        let sets = self.sets.iter().filter(|(_, set)| matters(set));
        sets.map(|(name, _)| name.clone()).collect()
    }
}

impl Scope<'_> {
    pub(super) fn family(&self) -> Family {
        self.family
    }

    pub(super) fn chain(&self, name: &str) -> Option<usize> {
        self.table.chains.get(name).copied()
    }

    pub(super) fn set(&mut self, name: &str) -> Option<&mut Set> {
        Some(&mut self.ruleset.sets[self.table.sets.get(name)?.index])
    }

    pub(super) fn push_rule(&mut self, chain: usize, rule: Rule) {
        self.ruleset.chains[chain].rules.push(rule);
    }

    pub(super) fn set_to_search(&mut self, name: &str) -> Option<usize> {
        let set = self.table.sets.get_mut(name)?;
        set.is_searched = true;
        // We are not told of a lookalike's new elements, which could have any verdict.
        (!self.table.is_lookalike || !set.has_verdicts).then_some(set.index)
    }

    pub(super) fn object_type(&self, map: &str) -> Option<u32> {
        self.table.sets.get(map)?.object_type
    }

    /// Notes that conntrack is on for a family, which by default is the table's.
    pub(super) fn track(&mut self, family: Option<Family>) {
        let family = family.unwrap_or(self.family);
        for ipv6 in [false, true] {
            self.ruleset.tracks[usize::from(ipv6)] |= family.carries(ipv6);
        }
    }

    /// Table, handle, name, hook, policy, use, type. A hook has a number and a priority.
    pub(super) fn add_chain(&mut self, data: Attributes<'_>) -> Option<()> {
        let (chain, name) = (self.ruleset.chains.len(), data.string(3)?);
        // Names that are not UTF-8 can come out the same.
        if self.table.chains.insert(name.clone(), chain).is_some() {
            return None;
        }
        self.ruleset.chains.push(Chain {
            table: self.table.index,
            name,
            rules: Vec::new(),
        });
        if data.bytes(4).is_none() {
            return Some(());
        }
        let place = data.nested(4)?;
        let hook = match (self.family, place.be32(1)?) {
            (Family::Netdev, 0) => Hook::Ingress,
            (Family::Netdev, _) => Hook::Egress,
            (_, number) if number == libc::NF_INET_FORWARD as u32 => return Some(()),
            (_, number) => Hook::of_ip(number)?,
        };
        self.ruleset.bases.push(Base {
            chain,
            family: self.family,
            hook,
            priority: place.be32(2)? as i32,
            devices: devices(place),
            is_nat: data.string(7)? == "nat",
            drops_by_default: data.be32(5)? != libc::NF_ACCEPT as u32,
        });
        Some(())
    }

    /// Table, name, flags, key type, key length, data type. The ninth is a description, the
    /// fifteenth the type of its objects, and the seventeenth and eighteenth are expressions.
    pub(super) fn add_set(&mut self, data: Attributes<'_>) -> Option<()> {
        let flags = data.be32(3).unwrap_or(0);
        let fields = data.nested(9).and_then(|description| description.nested(2));
        let fields: Vec<usize> = (fields.into_iter().flat_map(Attributes::list))
            .map(|field| Some(field?.be32(1).filter(|&n| n <= LONGEST_KEY)? as usize))
            .collect::<Option<_>>()?;
        let mut set = Set::default();
        set.key_length = data.be32(5).filter(|&length| length <= LONGEST_KEY)? as usize;
        set.shape = match fields.len() {
            _ if flags & SET_HAS_INTERVALS == 0 => Shape::Keys,
            0 | 1 => Shape::Boundaries,
            _ => Shape::Ranges(fields),
        };
        set.is_volatile =
            flags & (SET_HAS_TIMEOUTS | SET_IS_DYNAMIC) != 0 || self.table.is_lookalike;
        set.is_metered = has_meter(data, 17, 18);
        let entry = SetEntry {
            index: self.ruleset.sets.len(),
            object_type: data.be32(15),
            has_verdicts: data.be32(6) == Some(DATA_ARE_VERDICTS),
            is_searched: false,
        };
        self.ruleset.sets.push(set);
        let namesake = self.table.sets.insert(data.string(2)?, entry);
        namesake.is_none().then_some(())
    }
}

/// A hook's third attribute is one device, and its fourth a list of names and prefixes.
fn devices(hook: Attributes<'_>) -> Vec<Device> {
    const PREFIX: u16 = 2;
    let listed = hook.nested(4).into_iter().flat_map(Attributes::all);
    (listed.chain(hook.bytes(3).map(|name| (1, name))))
        .map(|(kind, name)| {
            let whole = name.strip_suffix(&[0]).unwrap_or(name);
            Device {
                name: String::from_utf8_lossy(whole).into_owned(),
                is_prefix: kind == PREFIX,
                index: None,
            }
        })
        .collect()
}

/// Whether a set or an element has an expression that does more than count.
pub(super) fn has_meter(owner: Attributes<'_>, one: u16, several: u16) -> bool {
    let several = owner.nested(several).into_iter().flat_map(Attributes::list);
    (several.flatten().chain(owner.nested(one)))
        .any(|expression| !matches!(expression.bytes(1), Some(b"counter\0" | b"last\0")))
}
