//! Turns the expressions of a rule into steps. Attributes go by their numbers in
//! `<linux/netfilter/nf_tables.h>`, which each function lists in order, from 1.

use super::scope::Scope;
use crate::firewall::ruleset::End::{Destination, Source};
use crate::firewall::ruleset::{Condition, Family, Field, Lookup, Side, Span, Step};
use crate::firewall::truth::number;
use crate::firewall::verdict::{Effect, Verdict};
use crate::firewall::xtables::{Extension, Structure};
use crate::netlink::Attributes;

const VERDICT_REGISTER: u32 = 0;
const COUNTER_OBJECT: u32 = 1;

/// `None` for an expression that does nothing to a packet.
pub(super) fn decode(expression: Attributes<'_>, scope: &mut Scope<'_>) -> Option<Step> {
    let name = expression.string(1).unwrap_or_default();
    let data = expression.nested(2);
    let effect = |effect: Effect| Some(effect.into());
    if let "ct" | "connlimit" | "masq" | "redir" | "synproxy" | "flow_offload" = &*name {
        scope.track(None);
    }
    let step = match &*name {
        "counter" | "last" => return None,
        "notrack" => Some(Step::Notrack),
        "limit" => Some(Step::Meter(Effect::Limit)),
        "quota" => Some(Step::Meter(Effect::Quota)),
        "connlimit" => Some(Step::Test(Condition::Maybe)),
        "rt" | "socket" | "osf" | "numgen" | "hash" | "xfrm" | "tunnel" | "inner" => {
            Some(Step::LoadUnknown)
        }
        "reject" => effect(Effect::Reject),
        "queue" => effect(Effect::Queue),
        "log" => effect(Effect::Log),
        "masq" | "redir" => effect(Effect::Translate),
        "dup" | "fwd" | "tproxy" | "synproxy" | "flow_offload" => effect(Effect::Divert),
        name => data.and_then(|data| with_attributes(name, data, scope)),
    };
    step.or(effect(Effect::Unknown))
}

fn with_attributes(name: &str, data: Attributes<'_>, scope: &mut Scope<'_>) -> Option<Step> {
    match name {
        "immediate" => immediate(data, scope),
        "cmp" => compare(data),
        "range" => range(data),
        "bitwise" => Some(bitwise(data).unwrap_or(Step::LoadUnknown)),
        "byteorder" => Some(byteorder(data).unwrap_or(Step::LoadUnknown)),
        "payload" => payload(data, scope.family()),
        "exthdr" => extension_header(data),
        "meta" => meta(data, scope.family()),
        "ct" => conntrack(data, scope.family()),
        "fib" => fib(data),
        "lookup" => lookup(data, scope),
        "objref" => object(data, scope),
        "dynset" => {
            scope.set(&data.string(1)?)?.is_volatile = true;
            Some(Effect::Record.into())
        }
        "nat" => {
            scope.track(data.be32(2).and_then(super::family));
            Some(Effect::Translate.into())
        }
        "match" | "target" => xtables(name == "match", data, scope),
        _ => None,
    }
}

/// The four registers of 16 bytes overlay the sixteen of 4 bytes.
fn register(data: Attributes<'_>, kind: u16) -> Option<u8> {
    match data.be32(kind)? {
        wide @ 1..=4 => Some(wide as u8 * 16),
        narrow @ 8..=23 => Some((narrow as u8 - 4) * 4),
        _ => None,
    }
}

fn span(data: Attributes<'_>, kind: u16, length: usize) -> Option<Span> {
    let (offset, length) = (register(data, kind)?, u8::try_from(length).ok()?);
    (1..=16)
        .contains(&length)
        .then_some(Span { offset, length })
}

fn load(field: Field, data: Attributes<'_>, kind: u16, length: usize) -> Option<Step> {
    Some(Step::Load(field, span(data, kind, length)?))
}

/// The bytes in a nested `NFTA_DATA_VALUE`.
pub(super) fn value(data: Attributes<'_>, kind: u16) -> Option<&[u8]> {
    data.nested(kind)?.bytes(1)
}

/// A nested `NFTA_DATA_VERDICT`: code, chain.
pub(super) fn verdict(data: Attributes<'_>, kind: u16, scope: &Scope<'_>) -> Option<Verdict> {
    let verdict = data.nested(kind)?.nested(2)?;
    let chain = || scope.chain(&verdict.string(2)?);
    let known = match verdict.be32(1)? as i32 {
        libc::NF_ACCEPT => Some(Verdict::Accept),
        libc::NF_DROP => Some(Verdict::Objection(Effect::Drop)),
        libc::NF_QUEUE => Some(Verdict::Objection(Effect::Queue)),
        libc::NFT_CONTINUE => Some(Verdict::Continue),
        libc::NFT_RETURN => Some(Verdict::Return),
        libc::NFT_JUMP => chain().map(Verdict::Jump),
        libc::NFT_GOTO => chain().map(Verdict::Goto),
        _ => None,
    };
    known.or(Some(Verdict::Objection(Effect::Unknown)))
}

/// Destination, data.
fn immediate(data: Attributes<'_>, scope: &Scope<'_>) -> Option<Step> {
    if data.be32(1)? == VERDICT_REGISTER {
        return verdict(data, 2, scope).map(Step::Verdict);
    }
    let value = value(data, 2)?;
    Some(Step::Constant(number(value), span(data, 1, value.len())?))
}

/// Source, operator, data.
fn compare(data: Attributes<'_>) -> Option<Step> {
    let bytes = value(data, 3)?;
    let value = number(bytes);
    let (low, high, inverted) = match data.be32(2)? as i32 {
        libc::NFT_CMP_EQ => (value, value, false),
        libc::NFT_CMP_NEQ => (value, value, true),
        libc::NFT_CMP_LT => (value, u128::MAX, true),
        libc::NFT_CMP_LTE => (0, value, false),
        libc::NFT_CMP_GT => (0, value, true),
        libc::NFT_CMP_GTE => (value, u128::MAX, false),
        _ => return None,
    };
    Some(Step::Compare {
        from: span(data, 1, bytes.len())?,
        low,
        high,
        inverted,
    })
}

/// Source, operator, from, to.
fn range(data: Attributes<'_>) -> Option<Step> {
    let (low, high) = (value(data, 3)?, value(data, 4)?);
    Some(Step::Compare {
        from: span(data, 1, low.len())?,
        low: number(low),
        high: number(high),
        inverted: data.be32(2)? != 0,
    })
}

/// Source, destination, length, mask, xor. Shifts and the other operators have no mask.
fn bitwise(data: Attributes<'_>) -> Option<Step> {
    let (mask, xor) = (value(data, 4)?, value(data, 5)?);
    Some(Step::Mask {
        from: span(data, 1, mask.len())?,
        to: span(data, 2, mask.len())?,
        mask: number(mask),
        xor: number(xor),
    })
}

/// Source, destination, operator, length, size of each number.
fn byteorder(data: Attributes<'_>) -> Option<Step> {
    let length = data.be32(4).filter(|&all| Some(all) == data.be32(5))? as usize;
    Some(Step::SwapBytes {
        from: span(data, 1, length)?,
        to: span(data, 2, length)?,
    })
}

/// Destination, base, offset, length, source.
fn payload(data: Attributes<'_>, family: Family) -> Option<Step> {
    const NETWORK: u32 = 1;
    const TRANSPORT: u32 = 2;
    let (base, offset, length) = (data.be32(2)?, data.be32(3)?, data.be32(4)?);
    if data.bytes(5).is_some() {
        // In an `inet` table, bytes 8 to 11 are far more likely the TTL than part of an address.
        let addresses = if family == Family::Ip6 { 8 } else { 12 };
        return Some(match base {
            NETWORK if offset.saturating_add(length) > addresses => Effect::Rewrite.into(),
            TRANSPORT if offset < 4 => Effect::Rewrite.into(),
            _ => Effect::Change.into(),
        });
    }
    let field = match (base, u8::try_from(offset), u8::try_from(length)) {
        (NETWORK, Ok(offset), Ok(length @ 1..=16)) => Field::Network(offset, length),
        (TRANSPORT, Ok(offset), Ok(length @ 1..=16)) => Field::Transport(offset, length),
        (0, Ok(12), Ok(2)) if family == Family::Netdev => Field::EtherType,
        _ => return Some(Step::LoadUnknown),
    };
    load(field, data, 1, length as usize)
}

/// Destination, type, offset, length, flags, operator, source.
fn extension_header(data: Attributes<'_>) -> Option<Step> {
    if data.bytes(1).is_none() {
        return Some(Effect::Change.into());
    }
    let ipv6 = match (data.be32(6).unwrap_or(0), data.array(2)?) {
        (0, [0 | 43 | 44 | 51 | 60 | 135]) => true,
        (2, _) => false,
        _ => return Some(Step::LoadUnknown),
    };
    let field = Field::HasExtension { ipv6 };
    match data.be32(5).unwrap_or(0) & 1 {
        // Reading a field of a missing header ends the rule.
        0 => Some(Step::Test(Condition::equals(field, true))),
        _ => load(field, data, 1, 1),
    }
}

/// Destination, key, source.
fn meta(data: Attributes<'_>, family: Family) -> Option<Step> {
    let (field, length) = match data.be32(2)? as i32 {
        libc::NFT_META_NFTRACE if data.bytes(3).is_some() => return Some(Effect::Log.into()),
        _ if data.bytes(3).is_some() => return Some(Effect::Mark.into()),
        libc::NFT_META_PROTOCOL => (Field::EtherType, 2),
        libc::NFT_META_MARK => (Field::Mark, 4),
        libc::NFT_META_IIF => (Field::InterfaceIndex(Side::In), 4),
        libc::NFT_META_OIF => (Field::InterfaceIndex(Side::Out), 4),
        libc::NFT_META_IIFNAME => (Field::InterfaceName(Side::In), 16),
        libc::NFT_META_OIFNAME => (Field::InterfaceName(Side::Out), 16),
        libc::NFT_META_IIFTYPE => (Field::InterfaceType(Side::In), 2),
        libc::NFT_META_OIFTYPE => (Field::InterfaceType(Side::Out), 2),
        libc::NFT_META_SKUID => (Field::User, 4),
        libc::NFT_META_SKGID => (Field::Group, 4),
        libc::NFT_META_NFPROTO if family != Family::Netdev => (Field::Version, 1),
        libc::NFT_META_L4PROTO => (Field::Protocol, 1),
        libc::NFT_META_PKTTYPE => (Field::PacketType, 1),
        _ => return Some(Step::LoadUnknown),
    };
    load(field, data, 1, length)
}

/// Destination, key, direction, source.
fn conntrack(data: Attributes<'_>, family: Family) -> Option<Step> {
    let (source, destination) = match data.array(3) {
        Some([1]) => (Destination, Source),
        _ => (Source, Destination),
    };
    let address = |end, ipv6| {
        let length = if ipv6 { 16 } else { 4 };
        (Field::OriginalAddress { end, ipv6 }, length)
    };
    let is_one_version = matches!(family, Family::Ip | Family::Ip6);
    let (field, length) = match data.be32(2)? as i32 {
        libc::NFT_CT_ZONE if data.bytes(4).is_some() => return Some(Effect::Zone.into()),
        _ if data.bytes(4).is_some() => return Some(Effect::Track.into()),
        libc::NFT_CT_STATE => (Field::State, 4),
        libc::NFT_CT_DIRECTION => (Field::IsReply, 1),
        libc::NFT_CT_STATUS => (Field::Status, 4),
        libc::NFT_CT_MARK => (Field::ConntrackMark, 4),
        libc::NFT_CT_L3PROTOCOL => (Field::ConntrackVersion, 1),
        libc::NFT_CT_PROTOCOL => (Field::ConntrackProtocol, 1),
        libc::NFT_CT_PROTO_SRC => (Field::OriginalPort(source), 2),
        libc::NFT_CT_PROTO_DST => (Field::OriginalPort(destination), 2),
        libc::NFT_CT_SRC if is_one_version => address(source, family == Family::Ip6),
        libc::NFT_CT_DST if is_one_version => address(destination, family == Family::Ip6),
        libc::NFT_CT_SRC_IP => address(source, false),
        libc::NFT_CT_DST_IP => address(destination, false),
        libc::NFT_CT_SRC_IP6 => address(source, true),
        libc::NFT_CT_DST_IP6 => address(destination, true),
        _ => return Some(Step::LoadUnknown),
    };
    load(field, data, 1, length)
}

/// Destination, result, flags.
fn fib(data: Attributes<'_>) -> Option<Step> {
    const INDEX: u32 = 1;
    const NAME: u32 = 2;
    const ADDRESS_TYPE: u32 = 3;
    let flags = data.be32(3)?;
    let end = if flags & 1 != 0 { Source } else { Destination };
    let side = match flags & 0x18 {
        0 => None,
        0x08 => Some(Side::In),
        _ => Some(Side::Out),
    };
    let (strict, asks_if_present) = (side.is_some(), flags & 0x20 != 0);
    match (data.be32(2)?, end, side) {
        (ADDRESS_TYPE, ..) if !asks_if_present => load(Field::AddressType(end, side), data, 1, 4),
        (INDEX | NAME, Source, None | Some(Side::In)) if asks_if_present => {
            load(Field::HasReversePath { strict }, data, 1, 1)
        }
        (INDEX, Source, Some(Side::In)) => load(Field::ReversePathIndex, data, 1, 4),
        _ => Some(Step::LoadUnknown),
    }
}

/// Set, source, destination, set's id, flags.
fn lookup(data: Attributes<'_>, scope: &mut Scope<'_>) -> Option<Step> {
    Some(Step::Lookup(Lookup {
        set: scope.set_to_search(&data.string(1)?)?,
        key: register(data, 2)?,
        data: register(data, 3),
        gives_verdict: data.be32(3) == Some(VERDICT_REGISTER),
        inverted: data.be32(5).unwrap_or(0) & 1 != 0,
    }))
}

/// Type, name, source, map. Other rules can share a named limit or quota, so using one up
/// always matters.
fn object(data: Attributes<'_>, scope: &mut Scope<'_>) -> Option<Step> {
    let (kind, matches) = match data.be32(1) {
        Some(kind) => (kind, Condition::All(Vec::new())),
        None => (scope.object_type(&data.string(4)?)?, Condition::Maybe),
    };
    Some(match kind {
        COUNTER_OBJECT => Step::Test(matches),
        2 => Effect::Quota.into(),
        4 => Effect::Limit.into(),
        // A helper, a connection limit, a timeout policy, an expectation or a SYN proxy.
        3 | 5 | 7 | 9 | 10 => {
            scope.track(None);
            Effect::Track.into()
        }
        _ => Effect::Change.into(),
    })
}

/// Name, revision, structure.
fn xtables(is_match: bool, data: Attributes<'_>, scope: &mut Scope<'_>) -> Option<Step> {
    let extension = Extension {
        name: &data.string(1)?,
        revision: data.be32(2)?,
        data: Structure(data.bytes(3)?),
        ipv6: scope.family() == Family::Ip6,
    };
    if extension.needs_conntrack() {
        scope.track(None);
    }
    matches!(scope.family(), Family::Ip | Family::Ip6).then(|| match is_match {
        true => extension.as_match(),
        false => extension.as_target(),
    })
}
