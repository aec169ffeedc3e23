//! Builds a ruleset from the messages of nftables' dumps.

use std::collections::BTreeMap;

use libc::{NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE, NFT_MSG_NEWSET, NFT_MSG_NEWSETELEM};

use super::expression::{self, value};
use super::scope::{Scope, Table, has_meter};
use super::{HEADER, TABLE_NAME, command, family, has_our_name, has_owner};
use crate::firewall::ruleset::{Family, Rule, Ruleset};
use crate::firewall::set::{Data, Element, Set, Shape};
use crate::netlink::{Attributes, Message};

const TABLE_IS_DORMANT: u32 = 1;
const ELEMENT_CLOSES_INTERVAL: u32 = 1;
const ELEMENT_CATCHES_ALL: u32 = 2;

/// Takes tables, then chains, sets, rules and elements, since each names those before it.
#[derive(Debug, Default, PartialEq)]
pub(in crate::firewall) struct Builder {
    ruleset: Ruleset,
    /// By the family's number and the name.
    tables: BTreeMap<(u8, String), Table>,
    /// Some table is named like softnic's and is not.
    has_lookalike: bool,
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
        let scope = &mut table.scope(family, &mut self.ruleset);
        match command(message) {
            NFT_MSG_NEWCHAIN => scope.add_chain(attributes),
            NFT_MSG_NEWSET => scope.add_set(attributes),
            NFT_MSG_NEWRULE => add_rule(scope, attributes),
            NFT_MSG_NEWSETELEM => add_elements(scope, attributes),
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
            let table = Table::new(self.ruleset.tables.len(), data.array(4), is_lookalike);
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

    pub(super) fn sets_to_read(&self, table: &(u8, String)) -> Vec<String> {
        self.tables[table].sets_to_read(&self.ruleset)
    }

    /// The rules, and whether a table that is not softnic's is named as if it were.
    pub(in crate::firewall) fn finish(mut self) -> (Ruleset, bool) {
        self.ruleset.sets.iter_mut().for_each(Set::index);
        (self.ruleset, self.has_lookalike)
    }
}

/// Table, chain, handle, expressions.
fn add_rule(scope: &mut Scope<'_>, data: Attributes<'_>) -> Option<()> {
    let chain = scope.chain(&data.string(2)?)?;
    let number = u64::from_be_bytes(data.array(3)?);
    let mut steps = Vec::new();
    for expression in data.nested(4)?.list() {
        steps.extend(expression::decode(expression?, scope));
    }
    scope.push_rule(chain, Rule { number, steps });
    Some(())
}

/// Table, set, elements. An element has a key, data and flags. Its tenth attribute is the
/// end of its range, and its seventh and eleventh are expressions.
fn add_elements(scope: &mut Scope<'_>, list: Attributes<'_>) -> Option<()> {
    let name = list.string(2)?;
    for element in list.nested(3)?.list() {
        let element = element?;
        let flags = element.be32(3).unwrap_or(0);
        let data = match expression::verdict(element, 2, scope) {
            Some(verdict) => Data::Verdict(verdict),
            None => Data::Value(value(element, 2).unwrap_or_default().into()),
        };
        let set = scope.set(&name)?;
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
