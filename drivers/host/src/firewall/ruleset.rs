//! Chains and rules in the one form to which both nftables and iptables are reduced.

use super::set::Set;
use super::verdict::{Effect, Verdict};

#[derive(Debug, Default, PartialEq)]
pub(super) struct Ruleset {
    /// Each as a message names it, such as "nftables table inet filter".
    pub(super) tables: Vec<String>,
    pub(super) chains: Vec<Chain>,
    pub(super) sets: Vec<Set>,
    pub(super) bases: Vec<Base>,
    /// Whether a rule switches conntrack on, for IPv4 and for IPv6.
    pub(super) tracks: [bool; 2],
}

#[derive(Debug, PartialEq)]
pub(super) struct Chain {
    pub(super) table: usize,
    pub(super) name: String,
    pub(super) rules: Vec<Rule>,
}

#[derive(Debug, PartialEq)]
pub(super) struct Rule {
    /// Its handle in nftables, or its line number in iptables-legacy.
    pub(super) number: u64,
    pub(super) steps: Vec<Step>,
}

/// A chain's place on a hook.
#[derive(Debug, PartialEq)]
pub(super) struct Base {
    pub(super) chain: usize,
    pub(super) family: Family,
    pub(super) hook: Hook,
    pub(super) priority: i32,
    /// For the ingress and egress hooks.
    pub(super) devices: Vec<Device>,
    /// A NAT chain sees only the first packet of a flow.
    pub(super) is_nat: bool,
    pub(super) drops_by_default: bool,
}

#[derive(Debug, PartialEq)]
pub(super) struct Device {
    pub(super) name: String,
    pub(super) is_prefix: bool,
    /// Before Linux 6.16 a hook follows its device through a change of name, unannounced.
    pub(super) index: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Family {
    Ip,
    Ip6,
    Inet,
    Netdev,
}

/// In the order in which a packet meets them. The host's own packets never meet `forward`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Hook {
    Ingress,
    Prerouting,
    Input,
    Output,
    Postrouting,
    Egress,
}

/// A place in nftables' registers, in bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) struct Span {
    pub(super) offset: u8,
    /// From 1 to 16.
    pub(super) length: u8,
}

/// A rule runs its steps in order, and stops at the first that does not match.
#[derive(Debug, PartialEq)]
pub(super) enum Step {
    Test(Condition),
    Load(Field, Span),
    /// Loads something that we cannot know, or fails to and so does not match.
    LoadUnknown,
    Constant(u128, Span),
    Mask {
        from: Span,
        to: Span,
        mask: u128,
        xor: u128,
    },
    SwapBytes {
        from: Span,
        to: Span,
    },
    Compare {
        from: Span,
        low: u128,
        high: u128,
        inverted: bool,
    },
    Lookup(Lookup),
    /// A limit or a quota of this rule's own, which each packet uses up.
    Meter(Effect),
    Notrack,
    Verdict(Verdict),
}

#[derive(Debug, PartialEq)]
pub(super) struct Lookup {
    pub(super) set: usize,
    pub(super) key: u8,
    /// Where a map's data go, unless they are verdicts.
    pub(super) data: Option<u8>,
    pub(super) gives_verdict: bool,
    pub(super) inverted: bool,
}

/// A test that needs no register. One of a field that the packet lacks is false.
#[derive(Debug, PartialEq)]
pub(super) enum Condition {
    Maybe,
    /// The field, masked, has this value.
    Masked(Field, u128, u128),
    Within(Field, u128, u128),
    Not(Box<Condition>),
    All(Vec<Condition>),
    Any(Vec<Condition>),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Field {
    /// An offset and a length in the IP header.
    Network(u8, u8),
    Transport(u8, u8),
    Address(End),
    Port(End),
    EtherType,
    /// `NFPROTO_IPV4` or `NFPROTO_IPV6`.
    Version,
    Protocol,
    Mark,
    PacketType,
    InterfaceIndex(Side),
    InterfaceName(Side),
    InterfaceType(Side),
    User,
    Group,
    /// Zero, in a packet of this version: it has no IPv6 extension header or IPv4 option.
    HasExtension {
        ipv6: bool,
    },
    /// An `RTN_` constant. With a side, an address is local only on that side's interface.
    AddressType(End, Option<Side>),
    /// Whether the source has a route. If strict, by the interface that the packet came by.
    HasReversePath {
        strict: bool,
    },
    /// The index of the interface that the packet came by, if the route to the source uses it.
    ReversePathIndex,
    /// One of the bits in [`state`].
    State,
    IsReply,
    Status,
    ConntrackMark,
    ConntrackVersion,
    ConntrackProtocol,
    /// An address in the direction of the flow's first packet. The reply's are the same, swapped.
    OriginalAddress {
        end: End,
        ipv6: bool,
    },
    OriginalPort(End),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum End {
    Source,
    Destination,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Side {
    In,
    Out,
}

/// The values of nftables' `ct state`.
pub(super) mod state {
    pub(crate) const INVALID: u128 = 1;
    pub(crate) const ESTABLISHED: u128 = 2;
    pub(crate) const RELATED: u128 = 4;
    pub(crate) const NEW: u128 = 8;
    pub(crate) const UNTRACKED: u128 = 64;
    pub(crate) const TRACKED: u128 = ESTABLISHED | RELATED | NEW;
}

impl Ruleset {
    /// Drops the base chains that do nothing, and puts the rest in a packet's order.
    pub(super) fn arrange(&mut self) {
        let chains = &self.chains;
        (self.bases).retain(|base| base.drops_by_default || !chains[base.chain].rules.is_empty());
        self.bases.sort_by_key(|base| (base.hook, base.priority));
    }

    pub(super) fn reads(&self, field: Field) -> bool {
        let rules = self.chains.iter().flat_map(|chain| &chain.rules);
        rules.flat_map(|rule| &rule.steps).any(|step| match step {
            Step::Test(condition) => condition.reads(field),
            Step::Load(loaded, _) => *loaded == field,
            _ => false,
        })
    }

    /// A rule with one of these effects that some base chain leads to, whatever the packet.
    pub(super) fn find(&self, effects: &[Effect]) -> Option<String> {
        let mut pending: Vec<_> = self.bases.iter().map(|base| base.chain).collect();
        let mut seen_chains = vec![false; self.chains.len()];
        let mut seen_sets = vec![false; self.sets.len()];
        while let Some(chain) = pending.pop() {
            if std::mem::replace(&mut seen_chains[chain], true) {
                continue;
            }
            for rule in &self.chains[chain].rules {
                let verdicts = rule.steps.iter().flat_map(|step| match step {
                    Step::Verdict(verdict) => std::slice::from_ref(verdict),
                    Step::Lookup(Lookup { set, .. }) if !seen_sets[*set] => {
                        seen_sets[*set] = true;
                        self.sets[*set].verdicts()
                    }
                    _ => &[],
                });
                for verdict in verdicts {
                    match *verdict {
                        Verdict::Jump(next) | Verdict::Goto(next) => pending.push(next),
                        Verdict::Objection(effect) if effects.contains(&effect) => {
                            return Some(self.describe(chain, Some(rule.number), effect));
                        }
                        _ => {}
                    }
                }
            }
        }
        None
    }

    /// Says what a rule, or else the chain's policy, may do to a flow.
    pub(super) fn describe(&self, chain: usize, rule: Option<u64>, effect: Effect) -> String {
        let Chain { table, name, .. } = &self.chains[chain];
        let (table, does) = (&self.tables[*table], effect.words());
        match rule {
            Some(handle) if table.starts_with("nftables") => {
                format!("the rule with handle {handle} of chain {name} in {table} {does}")
            }
            Some(number) => format!("rule {number} of chain {name} in {table} {does}"),
            None => format!("the policy of chain {name} in {table} {does}"),
        }
    }
}

impl Base {
    pub(super) fn is_on(&self, index: u32, name: &str) -> bool {
        !matches!(self.hook, Hook::Ingress | Hook::Egress)
            || self.devices.iter().any(|device| {
                device.index == Some(index)
                    || device.name == name
                    || (device.is_prefix && name.starts_with(&device.name))
            })
    }
}

impl Family {
    pub(super) fn carries(self, ipv6: bool) -> bool {
        self != if ipv6 { Self::Ip } else { Self::Ip6 }
    }
}

impl Hook {
    /// By its `NF_INET_` number.
    pub(super) fn of_ip(number: u32) -> Option<Self> {
        match number {
            0 => Some(Self::Prerouting),
            1 => Some(Self::Input),
            3 => Some(Self::Output),
            4 => Some(Self::Postrouting),
            5 => Some(Self::Ingress),
            _ => None,
        }
    }

    pub(super) fn is_inbound(self) -> bool {
        self <= Self::Input
    }
}

impl From<Effect> for Step {
    fn from(effect: Effect) -> Self {
        Self::Verdict(Verdict::Objection(effect))
    }
}

impl Condition {
    pub(super) const NEVER: Self = Self::Any(Vec::new());

    fn reads(&self, field: Field) -> bool {
        match self {
            Self::Maybe => false,
            Self::Masked(read, ..) | Self::Within(read, ..) => *read == field,
            Self::Not(inner) => inner.reads(field),
            Self::All(parts) | Self::Any(parts) => parts.iter().any(|it| it.reads(field)),
        }
    }

    pub(super) fn equals(field: Field, value: impl Into<u128>) -> Self {
        Self::Masked(field, u128::MAX, value.into())
    }

    pub(super) fn has_any_of(field: Field, bits: u128) -> Self {
        Self::Masked(field, bits, 0).inverted_if(true)
    }

    pub(super) fn inverted_if(self, inverted: bool) -> Self {
        match inverted {
            true => Self::Not(Box::new(self)),
            false => self,
        }
    }
}

impl End {
    pub(super) fn other(self) -> Self {
        match self {
            Self::Source => Self::Destination,
            Self::Destination => Self::Source,
        }
    }
}
