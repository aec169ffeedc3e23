//! The matches and targets of iptables, which both of its back ends hand to Linux as the C
//! structures of `<linux/netfilter/xt_*.h>`.

use super::ruleset::Condition::{self, All, Any, Masked, Maybe, Within};
use super::ruleset::End::{Destination, Source};
use super::ruleset::{End, Field, Side, Step, state};
use super::truth::number;
use super::verdict::Effect;

/// One match or target.
pub(super) struct Extension<'a> {
    pub(super) name: &'a str,
    pub(super) revision: u32,
    pub(super) data: Structure<'a>,
    pub(super) ipv6: bool,
}

/// Each getter takes an offset, and gives `None` past the end.
#[derive(Clone, Copy)]
pub(super) struct Structure<'a>(pub(super) &'a [u8]);

impl<'a> Structure<'a> {
    pub(super) fn bytes(self, offset: usize, length: usize) -> Option<&'a [u8]> {
        self.0.get(offset..)?.get(..length)
    }

    pub(super) fn u8(self, offset: usize) -> Option<u8> {
        self.0.get(offset).copied()
    }

    pub(super) fn u16(self, offset: usize) -> Option<u16> {
        Some(u16::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub(super) fn u32(self, offset: usize) -> Option<u32> {
        Some(u32::from_ne_bytes(*self.0.get(offset..)?.first_chunk()?))
    }

    pub(super) fn address(self, offset: usize, ipv6: bool) -> Option<u128> {
        self.bytes(offset, if ipv6 { 16 } else { 4 }).map(number)
    }

    pub(super) fn text(self, offset: usize, length: usize) -> Option<String> {
        let text = self.bytes(offset, length)?.split(|&b| b == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }
}

const CT_NOTRACK_FLAGS: u16 = 0x03;
const CT_ZONE_FROM_MARK: u16 = 0x10;

impl Extension<'_> {
    /// Whether loading it switches conntrack on.
    pub(super) fn needs_conntrack(&self) -> bool {
        match self.name {
            "conntrack" | "state" | "connmark" | "connbytes" | "connlimit" | "connlabel" => true,
            "helper" | "CONNMARK" | "CONNSECMARK" | "SYNPROXY" => true,
            "DNAT" | "SNAT" | "MASQUERADE" | "REDIRECT" | "NETMAP" => true,
            "CT" => self.as_target() != Step::Notrack,
            _ => false,
        }
    }

    pub(super) fn as_match(&self) -> Step {
        let has = |offset, bits| self.data.u8(offset).is_none_or(|flags| flags & bits != 0);
        match self.name {
            "limit" => Step::Meter(Effect::Limit),
            "quota" => Step::Meter(Effect::Quota),
            // Other rules can share its buckets by name.
            "hashlimit" => Effect::Limit.into(),
            // `--set`, `--update` and `--remove`.
            "recent" if has(8, 0x0e) => Effect::Record.into(),
            // `--set`.
            "connlabel" if self.data.u16(2).is_none_or(|options| options & 2 != 0) => {
                Effect::Track.into()
            }
            // `--restore-skmark`.
            "socket" if self.revision >= 3 && has(0, 4) => Effect::Mark.into(),
            _ => Step::Test(self.condition().unwrap_or(Maybe)),
        }
    }

    pub(super) fn as_target(&self) -> Step {
        let effect = match self.name {
            "NOTRACK" => return Step::Notrack,
            "CT" => match (self.data.u16(0), self.data.u16(2)) {
                (Some(flags), _) if flags & CT_NOTRACK_FLAGS != 0 => return Step::Notrack,
                (Some(flags), Some(0)) if flags & CT_ZONE_FROM_MARK == 0 => Effect::Track,
                _ => Effect::Zone,
            },
            "REJECT" => Effect::Reject,
            "NFQUEUE" => Effect::Queue,
            "LOG" | "NFLOG" | "AUDIT" | "TRACE" => Effect::Log,
            "MARK" | "HMARK" | "CLASSIFY" | "SECMARK" => Effect::Mark,
            "CONNMARK" | "CONNSECMARK" => Effect::Track,
            "DSCP" | "TOS" | "TTL" | "HL" | "ECN" => Effect::Change,
            "TCPMSS" | "TCPOPTSTRIP" | "CHECKSUM" => Effect::Change,
            "DNAT" | "SNAT" | "MASQUERADE" | "REDIRECT" | "NETMAP" => Effect::Translate,
            "DNPT" | "SNPT" => Effect::Rewrite,
            "TEE" | "TPROXY" | "SYNPROXY" => Effect::Divert,
            "SET" => Effect::Record,
            _ => Effect::Unknown,
        };
        effect.into()
    }

    fn condition(&self) -> Option<Condition> {
        let data = self.data;
        Some(match (self.name, self.revision) {
            ("comment", _) => All(Vec::new()),
            // These fail, inverted or not, on a packet without their extension header.
            ("rt" | "frag" | "hbh" | "dst" | "srh", _) => Condition::NEVER,
            ("tcp", 0) => self.tcp()?,
            ("udp", 0) => All(self.ports(data.u8(8)?)?),
            ("multiport", 1) => self.multiport()?,
            ("iprange", 1) => self.iprange()?,
            ("state", 0) => Condition::has_any_of(Field::State, data.u32(0)?.into()),
            ("conntrack", 2 | 3) => self.conntrack()?,
            ("mark", 1) => self.mark(Field::Mark)?,
            ("connmark", 1) => All(vec![is_tracked(), self.mark(Field::ConntrackMark)?]),
            ("pkttype", 0) => {
                Condition::equals(Field::PacketType, data.u32(0)?).inverted_if(data.u32(4)? != 0)
            }
            ("addrtype", 1) => self.addrtype()?,
            ("owner", 1) => self.owner()?,
            ("rpfilter", 0) => {
                let (strict, inverted) = (data.u8(0)? & 1 == 0, data.u8(0)? & 8 != 0);
                Condition::equals(Field::HasReversePath { strict }, true).inverted_if(inverted)
            }
            _ => Maybe,
        })
    }

    /// The two ranges with which `xt_tcp` and `xt_udp` both start.
    fn ports(&self, inverted: u8) -> Option<Vec<Condition>> {
        let range = |end, offset, bit: u8| {
            let (low, high) = (self.data.u16(offset)?, self.data.u16(offset + 2)?);
            Some(Within(Field::Port(end), low.into(), high.into()).inverted_if(inverted & bit != 0))
        };
        Some(vec![range(Source, 0, 1)?, range(Destination, 4, 2)?])
    }

    fn tcp(&self) -> Option<Condition> {
        let &[option, mask, flags, inverted] = self.data.bytes(8, 4)?.first_chunk()?;
        let mut all = self.ports(inverted)?;
        if (mask, flags, inverted & 4) != (0, 0, 0) {
            let flags = Masked(Field::Transport(13, 1), mask.into(), flags.into());
            all.push(flags.inverted_if(inverted & 4 != 0));
        }
        all.extend((option != 0).then_some(Maybe));
        Some(All(all))
    }

    fn multiport(&self) -> Option<Condition> {
        let data = self.data;
        let ends: &[End] = match data.u8(0)? {
            0 => &[Source],
            1 => &[Destination],
            _ => &[Source, Destination],
        };
        let mut any = Vec::new();
        let mut index = 0;
        while index < usize::from(data.u8(1)?.min(15)) {
            let last = index + usize::from(data.u8(32 + index)? != 0);
            let (low, high) = (data.u16(2 + 2 * index)?, data.u16(2 + 2 * last)?);
            let range = |&end| Within(Field::Port(end), low.into(), high.into());
            any.extend(ends.iter().map(range));
            index = last + 1;
        }
        Some(Any(any).inverted_if(data.u8(47)? != 0))
    }

    fn iprange(&self) -> Option<Condition> {
        let flags = self.data.u8(64)?;
        let address = |offset| self.data.address(offset, self.ipv6);
        let mut all = Vec::new();
        for (end, offset, bit) in [(Source, 0, 1), (Destination, 32, 2)] {
            if flags & bit != 0 {
                let range = Within(Field::Address(end), address(offset)?, address(offset + 16)?);
                all.push(range.inverted_if(flags & bit << 4 != 0));
            }
        }
        Some(All(all))
    }

    fn mark(&self, field: Field) -> Option<Condition> {
        let (mark, mask) = (self.data.u32(0)?, self.data.u32(4)?);
        Some(Masked(field, mask.into(), mark.into()).inverted_if(self.data.u8(8)? != 0))
    }

    fn conntrack(&self) -> Option<Condition> {
        let (data, ipv6) = (self.data, self.ipv6);
        let (wanted, inverted) = (data.u16(146)?, data.u16(148)?);
        let address = |end, offset| {
            let (address, mask) = (
                data.address(offset, ipv6)?,
                data.address(offset + 16, ipv6)?,
            );
            let field = Field::OriginalAddress { end, ipv6 };
            Some(Masked(field, mask, address & mask))
        };
        let port = |end, offset| {
            let (low, high) = match self.revision {
                3 => (data.u16(offset)?, data.u16(offset + 16)?),
                _ => (
                    u16::from_be(data.u16(offset)?),
                    u16::from_be(data.u16(offset)?),
                ),
            };
            Some(Within(Field::OriginalPort(end), low.into(), high.into()))
        };
        // Its bits for translated flows never match, and it has another bit for `untracked`.
        let states = u128::from(data.u16(150)?);
        let states = states & (state::INVALID | state::TRACKED) | states >> 2 & state::UNTRACKED;
        // In the order of their bits in `match_flags`.
        let tests = [
            Condition::has_any_of(Field::State, states),
            Condition::equals(Field::ConntrackProtocol, data.u16(136)?),
            address(Source, 0)?,
            address(Destination, 32)?,
            address(Destination, 64)?,
            address(Source, 96)?,
            Condition::has_any_of(Field::Status, data.u16(152)?.into()),
            Maybe,
            port(Source, 138)?,
            port(Destination, 140)?,
            port(Destination, 142)?,
            port(Source, 144)?,
            Condition::equals(Field::IsReply, false),
        ];
        let mut tests = (tests.into_iter().enumerate())
            .filter(|(bit, _)| wanted >> bit & 1 != 0)
            .map(|(bit, test)| test.inverted_if(inverted >> bit & 1 != 0));
        if wanted & 1 == 0 {
            return Some(All(tests.chain([is_tracked()]).collect()));
        }
        // Without an entry, the state alone decides.
        let (state, rest) = (tests.next()?, tests.collect::<Vec<_>>());
        Some(match rest.is_empty() {
            true => state,
            false => All(vec![
                state,
                Any(vec![is_tracked().inverted_if(true), All(rest)]),
            ]),
        })
    }

    fn addrtype(&self) -> Option<Condition> {
        let flags = self.data.u32(4)?;
        let side = match flags & 0x0c {
            0 => None,
            4 => Some(Side::In),
            _ => Some(Side::Out),
        };
        let mut all = Vec::new();
        for (end, offset, inverted) in [(Source, 0, flags & 1), (Destination, 2, flags & 2)] {
            let types = self.data.u16(offset)?;
            let is = |kind: u8| Condition::equals(Field::AddressType(end, side), kind);
            let kinds = (0..16).filter(|kind| types >> kind & 1 != 0);
            let is_plain = [libc::RTN_LOCAL, libc::RTN_MULTICAST].map(|kind| 1 << kind);
            let test = match types {
                0 => continue,
                // For IPv6 the types overlap, and a list of them is not a choice.
                _ if self.ipv6 && !is_plain.contains(&types) => Maybe,
                _ => Any(kinds.map(is).collect()),
            };
            all.push(test.inverted_if(inverted != 0));
        }
        Some(All(all))
    }

    fn owner(&self) -> Option<Condition> {
        const SOCKET_EXISTS: u8 = 4;
        const OTHER_GROUPS: u8 = 8;
        let (wanted, inverted) = (self.data.u8(16)?, self.data.u8(17)?);
        let mut all = Vec::new();
        for (field, offset, bit) in [(Field::User, 0, 1), (Field::Group, 8, 2)] {
            let (low, high) = (self.data.u32(offset)?, self.data.u32(offset + 4)?);
            let mut test = Within(field, low.into(), high.into());
            if field == Field::Group && wanted & OTHER_GROUPS != 0 {
                test = Any(vec![test, Maybe]);
            }
            all.extend((wanted & bit != 0).then(|| test.inverted_if(inverted & bit != 0)));
        }
        all.extend((wanted & inverted & SOCKET_EXISTS != 0).then_some(Condition::NEVER));
        Some(All(all))
    }
}

fn is_tracked() -> Condition {
    Condition::has_any_of(Field::State, state::TRACKED)
}
