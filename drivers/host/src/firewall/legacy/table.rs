//! One table of iptables-legacy: a run of `struct ipt_entry` or `struct ip6t_entry`, each
//! followed by its matches and its target.

use crate::firewall::ruleset::End::{Destination, Source};
use crate::firewall::ruleset::{
    Base, Chain, Condition, Family, Field, Hook, Rule, Ruleset, Side, Step,
};
use crate::firewall::truth::number;
use crate::firewall::verdict::{Effect, Verdict};
use crate::firewall::xtables::{Extension, Structure};

/// The size of `struct ipt_getinfo`: a name, a mask of hooks, each hook's first and last entry,
/// the number of entries and their size.
pub(super) const INFO: usize = 84;
pub(super) const NAME: usize = 32;
const CHAIN_NAMES: [&str; 5] = ["PREROUTING", "INPUT", "FORWARD", "OUTPUT", "POSTROUTING"];
/// A match or a target starts with its size, its name and its revision.
const EXTENSION_HEADER: usize = 32;

const DROP: i32 = -1;
const ACCEPT: i32 = -2;
const QUEUE: i32 = -4;
const RETURN: i32 = -5;

/// The offsets within an entry.
struct Layout {
    address_length: usize,
    flags: usize,
    /// Of the target's offset, which that of the next entry follows.
    target: usize,
    /// Of the matches, which the 16 bytes of counters precede.
    matches: usize,
    goto_flag: u8,
}

const LAYOUTS: [Layout; 2] = [
    Layout {
        address_length: 4,
        flags: 82,
        target: 88,
        matches: 112,
        goto_flag: 2,
    },
    Layout {
        address_length: 16,
        flags: 131,
        target: 140,
        matches: 168,
        goto_flag: 4,
    },
];

#[derive(Debug, PartialEq)]
pub(in crate::firewall) struct Table {
    pub(in crate::firewall) ipv6: bool,
    pub(in crate::firewall) info: [u8; INFO],
    pub(in crate::firewall) entries: Vec<u8>,
}

impl Table {
    /// Clears the counters, so that two readings of the same rules are equal.
    pub(in crate::firewall) fn new(ipv6: bool, info: [u8; INFO], entries: Vec<u8>) -> Self {
        let mut table = Self {
            ipv6,
            info,
            entries,
        };
        let (end, mut offset) = (table.layout().matches, 0);
        while let Some(length) = table.entry(offset).map(|entry| entry.0.len()) {
            table.entries[offset + end - 16..offset + end].fill(0);
            offset += length;
        }
        table
    }

    /// `None` if the table makes no sense, so that the ruleset cannot be trusted.
    pub(in crate::firewall) fn add_to(&self, ruleset: &mut Ruleset) -> Option<()> {
        let (info, table) = (Structure(&self.info), ruleset.tables.len());
        let name = info.text(0, NAME)?;
        let program = if self.ipv6 { "ip6tables" } else { "iptables" };
        ruleset
            .tables
            .push(format!("{program}-legacy table {name}"));
        let starts = self.chain_starts()?;
        let first = ruleset.chains.len();
        let chain_at = |offset: usize| {
            let found = starts.binary_search_by_key(&offset, |start| start.offset);
            Some(first + found.ok()?)
        };
        for (index, start) in starts.iter().enumerate() {
            let end = match start.hook {
                Some(hook) => info.u32(56 + 4 * hook)? as usize,
                None => usize::MAX,
            };
            let next = starts
                .get(index + 1)
                .map_or(self.entries.len(), |next| next.offset);
            let (mut rules, mut offset) = (Vec::new(), start.offset);
            // The entry that names the next chain ends up in this one, after its `RETURN`.
            while offset < end.min(next) {
                let entry = self.entry(offset)?;
                offset += entry.0.len();
                let tracks = &mut ruleset.tracks[usize::from(self.ipv6)];
                let steps = self.steps(entry, offset, &chain_at, tracks)?;
                let number = rules.len() as u64 + 1;
                rules.push(Rule { number, steps });
            }
            ruleset.chains.push(Chain {
                table,
                name: start.name.clone(),
                rules,
            });
            if let Some(hook) = start.hook.and_then(|hook| Hook::of_ip(hook as u32)) {
                let (_, _, policy) = self.target(self.entry(end).filter(|_| offset == end)?)?;
                ruleset.bases.push(Base {
                    chain: first + index,
                    family: if self.ipv6 { Family::Ip6 } else { Family::Ip },
                    hook,
                    // All that matters is whether it comes before conntrack.
                    priority: if name == "raw" { -300 } else { 0 },
                    devices: Vec::new(),
                    is_nat: name == "nat",
                    drops_by_default: policy.u32(0)? as i32 != ACCEPT,
                });
            }
        }
        Some(())
    }

    /// A built-in chain starts where its hook does, and another after the entry that names it.
    fn chain_starts(&self) -> Option<Vec<Start>> {
        let info = Structure(&self.info);
        let mut starts = Vec::new();
        for (hook, name) in CHAIN_NAMES.into_iter().enumerate() {
            if info.u32(32)? >> hook & 1 != 0 {
                starts.push(Start {
                    offset: info.u32(36 + 4 * hook)? as usize,
                    name: name.into(),
                    hook: Some(hook),
                });
            }
        }
        let mut offset = 0;
        while offset < self.entries.len() {
            let entry = self.entry(offset)?;
            offset += entry.0.len();
            let (target, _, data) = self.target(entry)?;
            if target == "ERROR" && offset < self.entries.len() {
                let (name, hook) = (data.text(0, 30)?, None);
                starts.push(Start { offset, name, hook });
            }
        }
        starts.sort_by_key(|start| start.offset);
        Some(starts)
    }

    fn steps(
        &self,
        entry: Structure<'_>,
        next_entry: usize,
        chain_at: &dyn Fn(usize) -> Option<usize>,
        tracks: &mut bool,
    ) -> Option<Vec<Step>> {
        let layout = self.layout();
        let mut steps: Vec<_> = self
            .conditions(entry)?
            .into_iter()
            .map(Step::Test)
            .collect();
        let (mut offset, target) = (layout.matches, usize::from(entry.u16(layout.target)?));
        while offset <= target {
            let (name, revision, data) = extension(entry, offset)?;
            let extension = Extension {
                name: &name,
                revision,
                data,
                ipv6: self.ipv6,
            };
            *tracks |= extension.needs_conntrack();
            if offset < target {
                steps.push(extension.as_match());
                offset += EXTENSION_HEADER + data.0.len();
                continue;
            }
            let is_goto = entry.u8(layout.flags)? & layout.goto_flag != 0;
            let verdict = |code| match code {
                ACCEPT => Some(Verdict::Accept),
                RETURN => Some(Verdict::Return),
                DROP => Some(Verdict::Objection(Effect::Drop)),
                QUEUE => Some(Verdict::Objection(Effect::Queue)),
                ..0 => None,
                // A rule without a target jumps to the next.
                _ if code as usize == next_entry => Some(Verdict::Continue),
                _ if is_goto => chain_at(code as usize).map(Verdict::Goto),
                _ => chain_at(code as usize).map(Verdict::Jump),
            };
            match &*name {
                "" => match verdict(data.u32(0)? as i32) {
                    Some(Verdict::Continue) => {}
                    verdict => steps.push(verdict.map_or(Effect::Unknown.into(), Step::Verdict)),
                },
                _ => steps.push(extension.as_target()),
            }
            return Some(steps);
        }
        None
    }

    /// The addresses, interfaces and protocol with which every entry starts.
    fn conditions(&self, entry: Structure<'_>) -> Option<Vec<Condition>> {
        let layout = self.layout();
        let (flags, inverted) = (entry.u8(layout.flags)?, entry.u8(layout.flags + 1)?);
        let length = layout.address_length;
        let names = 4 * length;
        let mut all = Vec::new();
        for (field, offset, length, bit) in [
            (Field::Address(Source), 0, length, 0x08),
            (Field::Address(Destination), length, length, 0x10),
            (Field::InterfaceName(Side::In), names, 16, 0x01),
            (Field::InterfaceName(Side::Out), names + 16, 16, 0x02),
        ] {
            let value = number(entry.bytes(offset, length)?);
            let mask = number(entry.bytes(offset + 2 * length, length)?);
            // Linux masks a rule's interface name, but not its IPv4 address.
            let is_masked = self.ipv6 || matches!(field, Field::InterfaceName(_));
            let value = if is_masked { value & mask } else { value };
            if (mask, value, inverted & bit) != (0, 0, 0) {
                all.push(Condition::Masked(field, mask, value).inverted_if(inverted & bit != 0));
            }
        }
        // The first flag means that IPv6's protocol is set, or that IPv4 must be a fragment.
        let protocol = entry.u16(names + 64)?;
        if protocol != 0 && (!self.ipv6 || flags & 1 != 0) {
            let test = Condition::equals(Field::Protocol, protocol);
            all.push(test.inverted_if(inverted & 0x40 != 0));
        }
        if !self.ipv6 && (flags & 1 != 0) != (inverted & 0x20 != 0) {
            all.push(if flags & 1 != 0 {
                Condition::NEVER
            } else {
                Condition::Maybe
            });
        }
        Some(all)
    }

    fn layout(&self) -> &'static Layout {
        &LAYOUTS[usize::from(self.ipv6)]
    }

    fn entry(&self, offset: usize) -> Option<Structure<'_>> {
        let rest = Structure(self.entries.get(offset..)?);
        let length = usize::from(rest.u16(self.layout().target + 2)?);
        let entry = rest.bytes(0, length)?;
        (length >= self.layout().matches).then_some(Structure(entry))
    }

    fn target<'a>(&self, entry: Structure<'a>) -> Option<(String, u32, Structure<'a>)> {
        extension(entry, entry.u16(self.layout().target)?.into())
    }
}

struct Start {
    offset: usize,
    name: String,
    hook: Option<usize>,
}

/// The name, the revision and the data of the match or the target at `offset`.
fn extension(entry: Structure<'_>, offset: usize) -> Option<(String, u32, Structure<'_>)> {
    let whole = Structure(entry.bytes(offset, entry.u16(offset)?.into())?);
    let data = Structure(whole.0.get(EXTENSION_HEADER..)?);
    Some((whole.text(2, 29)?, whole.u8(31)?.into(), data))
}
