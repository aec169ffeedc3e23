//! Builds a ruleset from the messages of nftables' dumps.

use std::collections::BTreeMap;

use libc::{NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE, NFT_MSG_NEWSET, NFT_MSG_NEWSETELEM};

use super::expression::{self, value};
use super::{HEADER, TABLE_NAME, command, family, has_our_name, has_owner};
use crate::firewall::ruleset::{Base, Chain, Device, Family, Hook, Rule, Ruleset};
use crate::firewall::set::{Data, Element, Set, Shape};
use crate::netlink::{Attributes, Message};

const TABLE_IS_DORMANT: u32 = 1;
const SET_HAS_INTERVALS: u32 = 0x04;
const SET_HAS_TIMEOUTS: u32 = 0x10;
const SET_IS_DYNAMIC: u32 = 0x20;
const ELEMENT_CLOSES_INTERVAL: u32 = 1;
const ELEMENT_CATCHES_ALL: u32 = 2;
const DATA_ARE_VERDICTS: u32 = 0xffff_ff00;
const LONGEST_KEY: u32 = 64;

/// Takes tables, then chains, sets, rules and elements, since each names those before it.
#[derive(Debug, Default, PartialEq)]
pub(in crate::firewall) struct Builder {
    ruleset: Ruleset,
    /// By the family's number and the name.
    tables: BTreeMap<(u8, String), Table>,
    /// Some table is named like softnic's and is not.
    pub(super) has_lookalike: bool,
}

#[derive(Debug, PartialEq)]
struct Table {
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
    pub(super) family: Family,
    pub(super) ruleset: &'a mut Ruleset,
    table: &'a mut Table,
}

impl Builder {
    /// `None` if the message makes no sense, so that the ruleset cannot be trusted.
    pub(in crate::firewall) fn add(&mut self, message: Message<'_>) -> Option<()> {
        let (&[number, ..], attributes) = message.split::<HEADER>()?;
        let Some(family) = family(number.into()) else {
            return Some(());
        };
        let key = (number, attributes.string(TABLE_NAME)?);
        if command(message) == libc::NFT_MSG_NEWTABLE {
            return self.add_table(key, family, attributes);
        }
        let Some(table) = self.tables.get_mut(&key) else {
            return Some(());
        };
        let mut scope = Scope {
            family,
            ruleset: &mut self.ruleset,
            table,
        };
        match command(message) {
            NFT_MSG_NEWCHAIN => scope.add_chain(attributes),
            NFT_MSG_NEWSET => scope.add_set(attributes),
            NFT_MSG_NEWRULE => scope.add_rule(attributes),
            NFT_MSG_NEWSETELEM => scope.add_elements(attributes),
            _ => None,
        }
    }

    /// Name, flags, use, handle.
    fn add_table(&mut self, key: (u8, String), family: Family, data: Attributes<'_>) -> Option<()> {
        let is_lookalike = has_our_name(key.0, key.1.as_bytes());
        if is_lookalike && has_owner(data) {
            return Some(());
        }
        self.has_lookalike |= is_lookalike;
        if data.be32(2)? & TABLE_IS_DORMANT == 0 {
            let table = Table {
                index: self.ruleset.tables.len(),
                handle: data.array(4),
                is_lookalike,
                chains: BTreeMap::new(),
                sets: BTreeMap::new(),
            };
            let family = match family {
                Family::Ip => "ip",
                Family::Ip6 => "ip6",
                Family::Inet => "inet",
                Family::Netdev => "netdev",
            };
            (self.ruleset.tables).push(format!("nftables table {family} {}", key.1));
            self.tables.insert(key, table);
        }
        Some(())
    }

    /// The family and the name of each table that matters.
    pub(super) fn tables(&self) -> Vec<(u8, String)> {
        self.tables.keys().cloned().collect()
    }

    /// The sets of a table whose elements can decide something.
    pub(super) fn sets_to_read(&self, table: &(u8, String)) -> Vec<String> {
        let sets = self
            .tables
            .get(table)
            .into_iter()
            .flat_map(|table| &table.sets);
        sets.filter(|(_, set)| {
            set.is_searched && (set.has_verdicts || !self.ruleset.sets[set.index].is_volatile)
        })
        .map(|(name, _)| name.clone())
        .collect()
    }

    pub(in crate::firewall) fn finish(mut self) -> Ruleset {
        self.ruleset.sets.iter_mut().for_each(Set::index);
        self.ruleset
    }
}

impl Scope<'_> {
    pub(super) fn chain(&self, name: &str) -> Option<usize> {
        self.table.chains.get(name).copied()
    }

    pub(super) fn set(&self, name: &str) -> Option<usize> {
        Some(self.table.sets.get(name)?.index)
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
    fn add_chain(&mut self, data: Attributes<'_>) -> Option<()> {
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
    fn add_set(&mut self, data: Attributes<'_>) -> Option<()> {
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

    /// Table, chain, handle, expressions.
    fn add_rule(&mut self, data: Attributes<'_>) -> Option<()> {
        let chain = self.chain(&data.string(2)?)?;
        let number = u64::from_be_bytes(data.array(3)?);
        let mut steps = Vec::new();
        for expression in data.nested(4)?.list() {
            steps.extend(expression::decode(expression?, self));
        }
        self.ruleset.chains[chain]
            .rules
            .push(Rule { number, steps });
        Some(())
    }

    /// Table, set, elements. An element has a key, data and flags. Its tenth attribute is the
    /// end of its range, and its seventh and eleventh are expressions.
    fn add_elements(&mut self, list: Attributes<'_>) -> Option<()> {
        let index = self.set(&list.string(2)?)?;
        for element in list.nested(3)?.list() {
            let element = element?;
            let flags = element.be32(3).unwrap_or(0);
            let data = match expression::verdict(element, 2, self) {
                Some(verdict) => Data::Verdict(verdict),
                None => Data::Value(value(element, 2).unwrap_or_default().into()),
            };
            let set = &mut self.ruleset.sets[index];
            set.is_metered |= has_meter(element, 7, 11);
            if flags & ELEMENT_CATCHES_ALL != 0 {
                set.catch_all = Some(data);
                continue;
            }
            let last_key = value(element, 10).map(Box::from);
            if last_key.is_some() && set.shape == Shape::Boundaries {
                set.shape = Shape::Ranges(vec![set.key_length]);
            }
            set.elements.push(Element {
                key: value(element, 1)?.into(),
                last_key,
                data: (flags & ELEMENT_CLOSES_INTERVAL == 0).then_some(data),
            });
        }
        Some(())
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
fn has_meter(owner: Attributes<'_>, one: u16, several: u16) -> bool {
    let several = owner.nested(several).into_iter().flat_map(Attributes::list);
    (several.flatten().chain(owner.nested(one)))
        .any(|expression| !matches!(expression.bytes(1), Some(b"counter\0" | b"last\0")))
}
