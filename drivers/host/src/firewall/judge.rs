//! Follows a flow's later packets through the chains, along every way that they might take.
//!
//! Nothing that passes changes the packet, so a chain treats it the same whoever jumps there,
//! and each chain's outcome is worked out once.

use super::packet::{Entry, Packet};
use super::ruleset::{Base, Field, Hook, Lookup, Rule, Ruleset, Span, Step};
use super::set::{Data, Found};
use super::truth::{Bits, Memory, Truth, host_order};
use super::verdict::{Effect, Verdict};
use super::{Direction, Objection, Packets, Transport};

/// Twice what nftables allows. iptables-legacy has no limit, but the caller's stack has.
const DEEPEST_JUMP: usize = 32;
/// Bounds the one cost that is not linear: many rules that each search the same large map.
const MOST_WORK: usize = 1 << 20;
const CONNTRACK_PRIORITY: i32 = -200;
/// The verdict register, and sixteen of four bytes.
const REGISTER_BYTES: usize = 80;

const FIN: u8 = 0x01;
const SYN: u8 = 0x02;
const RST: u8 = 0x04;
const PSH: u8 = 0x08;
const ACK: u8 = 0x10;
const LATER_TCP_FLAGS: [u8; 6] = [ACK, PSH | ACK, FIN | ACK, FIN | PSH | ACK, RST, RST | ACK];

pub(super) fn judge(
    ruleset: &Ruleset,
    packets: &Packets<'_>,
    is_first: bool,
) -> Result<(), Objection> {
    let mut walk = Walk {
        is_first,
        ruleset,
        packet: Packet::new(packets),
        registers: Memory::UNKNOWN,
        outcomes: Vec::new(),
        notrack_rule: (0, 0),
        work: 0,
    };
    let replied = packets.tracking.is_some_and(|tracking| tracking.replied);
    // An answer could come at any time and establish the flow, unless it goes to a group.
    let may_be_answered = !packets.source_and_destination().1.ip().is_multicast();
    for flags in LATER_TCP_FLAGS.into_iter().chain(is_first.then_some(SYN)) {
        if packets.flow.transport == Transport::Tcp {
            walk.packet.set_tcp_flags(flags);
        }
        walk.hooks(packets, replied)?;
        if !replied && may_be_answered && packets.tracking.is_some() {
            walk.hooks(packets, true)?;
        }
        if !walk.packet.flags_were_read() {
            break;
        }
    }
    Ok(())
}

/// How a packet may leave a chain.
#[derive(Clone, Copy, Default)]
struct Outcome {
    may_accept: bool,
    may_return: bool,
    notrack: Truth,
}

/// A chain that is being followed.
struct Progress {
    chain: usize,
    rule: u64,
    depth: usize,
    /// Whether the packet gets as far as this rule.
    reached: Truth,
    outcome: Outcome,
}

struct Walk<'a> {
    ruleset: &'a Ruleset,
    packet: Packet<'a>,
    /// The packet starts its flow.
    is_first: bool,
    registers: Memory<REGISTER_BYTES>,
    /// By chain, for the packet as it is now.
    outcomes: Vec<Option<Outcome>>,
    /// The chain and the number of the last `notrack` that was met.
    notrack_rule: (usize, u64),
    work: usize,
}

impl Walk<'_> {
    fn hooks(&mut self, packets: &Packets<'_>, replied: bool) -> Result<(), Objection> {
        let (ruleset, interface, is_first) = (self.ruleset, packets.interface, self.is_first);
        let ipv6 = packets.flow.local.is_ipv6();
        let mut bases = ruleset.bases.iter().filter(|base| {
            (is_first || !base.is_nat)
                && base.family.carries(ipv6)
                && base.hook.is_inbound() == (packets.direction != Direction::Outbound)
                && base.is_on(interface.index, &interface.name)
        });
        self.work = 0;
        self.packet.set_entry(Entry::NotYet);
        self.outcomes.clear();
        let mut notrack = Truth::No;
        for base in bases.clone().take_while(|base| precedes_conntrack(base)) {
            notrack = notrack.or(self.base(base)?);
        }
        let entry = match (notrack, packets.tracking) {
            (Truth::Yes, _) => Entry::Untracked,
            (Truth::Maybe, _) => return Err(self.doubtful_notrack()),
            (Truth::No, Some(_)) => Entry::Attached { replied },
            (Truth::No, None) if ruleset.tracks[usize::from(ipv6)] => {
                return Err(Objection::Untracked);
            }
            (Truth::No, None) => Entry::Unknown,
        };
        bases.try_for_each(|base| {
            if precedes_conntrack(base) {
                return Ok(());
            }
            // With conntrack's own priority, whichever was registered last runs first.
            let is_tied = shares_conntracks_hook(base) && base.priority == CONNTRACK_PRIORITY;
            let is_sure = !is_tied && base.hook != Hook::Egress;
            let entry = if is_sure { entry } else { Entry::Unknown };
            if self.packet.set_entry(entry) {
                self.outcomes.clear();
            }
            match self.base(base)? {
                Truth::Maybe | Truth::Yes if is_tied => Err(self.doubtful_notrack()),
                _ => Ok(()),
            }
        })
    }

    /// Says whether the packet meets a `notrack`.
    fn base(&mut self, base: &Base) -> Result<Truth, Objection> {
        self.outcomes.resize(self.ruleset.chains.len(), None);
        let outcome = self.chain(base.chain, 0)?;
        match outcome.may_return && base.drops_by_default {
            true => Err(self.objection(base.chain, None, Effect::Drop)),
            false => Ok(outcome.notrack),
        }
    }

    fn chain(&mut self, chain: usize, depth: usize) -> Result<Outcome, Objection> {
        if let Some(outcome) = self.outcomes[chain] {
            return Ok(outcome);
        }
        let mut progress = Progress {
            chain,
            rule: 0,
            depth,
            reached: Truth::Yes,
            outcome: Outcome::default(),
        };
        for rule in &self.ruleset.chains[chain].rules {
            progress.rule = rule.number;
            self.rule(rule, &mut progress)?;
            if progress.reached == Truth::No {
                break;
            }
        }
        progress.outcome.may_return |= progress.reached != Truth::No;
        self.outcomes[chain] = Some(progress.outcome);
        Ok(progress.outcome)
    }

    fn rule(&mut self, rule: &Rule, at: &mut Progress) -> Result<(), Objection> {
        self.registers = Memory::UNKNOWN;
        let mut matches = Truth::Yes;
        let mut meter = None;
        for step in &rule.steps {
            let decides = match step {
                Step::Lookup(lookup) => lookup.gives_verdict,
                step => matches!(step, Step::Verdict(_) | Step::Notrack),
            };
            if let Some(effect) = meter.filter(|_| decides) {
                return Err(self.object(at, effect));
            }
            matches = matches.and(match step {
                Step::Verdict(verdict) => self.verdict(*verdict, matches, at)?,
                Step::Lookup(lookup) => self.lookup(lookup, matches, at)?,
                Step::Meter(effect) => {
                    meter = Some(*effect);
                    Truth::Maybe
                }
                Step::Notrack => {
                    at.outcome.notrack = at.outcome.notrack.or(at.reached.and(matches));
                    self.notrack_rule = (at.chain, at.rule);
                    Truth::Yes
                }
                step => self.compute(step),
            });
            if matches == Truth::No {
                break;
            }
        }
        Ok(())
    }

    /// Follows a verdict that is given if `given`. Says whether the rule goes on after it.
    fn verdict(
        &mut self,
        verdict: Verdict,
        given: Truth,
        at: &mut Progress,
    ) -> Result<Truth, Objection> {
        let leaves = match verdict {
            Verdict::Continue => return Ok(Truth::Yes),
            Verdict::Objection(effect) => return Err(self.object(at, effect)),
            Verdict::Accept => {
                at.outcome.may_accept = true;
                Truth::Yes
            }
            Verdict::Return => {
                at.outcome.may_return = true;
                Truth::Yes
            }
            Verdict::Jump(_) | Verdict::Goto(_) if at.depth == DEEPEST_JUMP => {
                return Err(self.object(at, Effect::TooComplex));
            }
            Verdict::Jump(chain) | Verdict::Goto(chain) => {
                let inner = self.chain(chain, at.depth + 1)?;
                let notrack = at.reached.and(given).and(inner.notrack);
                at.outcome.notrack = at.outcome.notrack.or(notrack);
                at.outcome.may_accept |= inner.may_accept;
                if let Verdict::Goto(_) = verdict {
                    at.outcome.may_return |= inner.may_return;
                    Truth::Yes
                } else if inner.may_accept && inner.may_return {
                    Truth::Maybe
                } else {
                    inner.may_accept.into()
                }
            }
        };
        at.reached = at.reached.and(given.and(leaves).inverted_if(true));
        Ok(Truth::No)
    }

    /// Says whether the rule goes on after the lookup.
    fn lookup(
        &mut self,
        lookup: &Lookup,
        matches: Truth,
        at: &mut Progress,
    ) -> Result<Truth, Objection> {
        let set = &self.ruleset.sets[lookup.set];
        let key = self.registers.bytes(lookup.key.into(), set.key_length);
        let found = set.look_up(key, &mut self.work);
        if self.work > MOST_WORK {
            return Err(self.object(at, Effect::TooComplex));
        }
        let is_found = match found {
            Found::Nothing => Truth::No,
            _ if set.is_metered => return Err(self.object(at, Effect::Limit)),
            // Kernels differ on whether a catch-all element counts in an inverted lookup.
            _ if lookup.inverted && set.catch_all.is_some() => Truth::Maybe,
            Found::This(Data::Verdict(verdict)) if lookup.gives_verdict => {
                return self.verdict(*verdict, matches, at);
            }
            Found::This(Data::Value(value)) => {
                if let Some(start) = lookup.data {
                    for (offset, &byte) in (start.into()..).zip(value) {
                        self.registers.write(offset, 1, Bits::exactly(byte));
                    }
                }
                Truth::Yes
            }
            Found::This(Data::Verdict(_)) => Truth::Yes,
            Found::Unknown if lookup.gives_verdict => {
                self.work += set.verdicts().len();
                for verdict in set.verdicts() {
                    self.verdict(*verdict, Truth::Maybe, at)?;
                }
                self.compute(&Step::LoadUnknown)
            }
            Found::Unknown if lookup.data.is_some() => self.compute(&Step::LoadUnknown),
            Found::Unknown => Truth::Maybe,
        };
        Ok(is_found.inverted_if(lookup.inverted))
    }

    /// Runs a step that only reads the packet and the registers. Not inlined, so that
    /// each jump between chains takes less of the caller's stack.
    #[inline(never)]
    fn compute(&mut self, step: &Step) -> Truth {
        let read = |span: Span| self.registers.read(span.offset.into(), span.length.into());
        let (to, bits) = match *step {
            Step::Test(ref condition) => return self.packet.satisfies(condition),
            Step::Compare {
                from,
                low,
                high,
                inverted,
            } => return read(from).within(low, high).inverted_if(inverted),
            Step::Load(field, to) => match self.packet.read(field) {
                None => return Truth::No,
                Some(Bits::UNKNOWN) => {
                    self.store(to, Bits::UNKNOWN);
                    return Truth::Maybe;
                }
                Some(bits) if is_in_host_order(field) => {
                    (to, bits.moved(|bits| host_order(bits, to.length.into())))
                }
                Some(bits) => (to, bits),
            },
            Step::Constant(value, to) => (to, Bits::exactly(value)),
            Step::Mask {
                from,
                to,
                mask,
                xor,
            } => (to, read(from).masked(mask, xor)),
            Step::SwapBytes { from, to } => {
                let swapped = read(from).moved(|bits| host_order(bits, to.length.into()));
                (self.registers).write(to.offset.into(), to.length.into(), swapped);
                return Truth::Yes;
            }
            _ => {
                self.registers = Memory::UNKNOWN;
                return Truth::Maybe;
            }
        };
        self.store(to, bits);
        Truth::Yes
    }

    /// Linux clears the rest of the last word, which a concatenated key includes.
    fn store(&mut self, to: Span, bits: Bits) {
        let (offset, length) = (usize::from(to.offset), usize::from(to.length));
        let padding = length.next_multiple_of(4) - length;
        self.registers.write(offset, length, bits);
        (self.registers).write(offset + length, padding, Bits::exactly(0_u8));
    }

    fn doubtful_notrack(&self) -> Objection {
        let (chain, rule) = self.notrack_rule;
        self.objection(chain, Some(rule), Effect::Track)
    }

    fn object(&self, at: &Progress, effect: Effect) -> Objection {
        self.objection(at.chain, Some(at.rule), effect)
    }

    #[cold]
    fn objection(&self, chain: usize, rule: Option<u64>, effect: Effect) -> Objection {
        Objection::Rule(self.ruleset.describe(chain, rule, effect).into())
    }
}

fn shares_conntracks_hook(base: &Base) -> bool {
    matches!(base.hook, Hook::Prerouting | Hook::Output)
}

fn precedes_conntrack(base: &Base) -> bool {
    base.hook == Hook::Ingress
        || (shares_conntracks_hook(base) && base.priority < CONNTRACK_PRIORITY)
}

/// Whether nftables loads the field as a number of the host's, and not as it is on the wire.
fn is_in_host_order(field: Field) -> bool {
    use Field::*;
    matches!(
        field,
        Mark | InterfaceIndex(_)
            | InterfaceType(_)
            | User
            | Group
            | AddressType(..)
            | ReversePathIndex
            | State
            | Status
            | ConntrackMark
    )
}
