//! Hides our flows from the kernel, which would answer them with resets.
//!
//! An nftables table drops them on the way in, just after the packet socket has
//! seen them. The table belongs to our netlink socket, so it ends with the process.
//! Flows of one shape share a rule and a set, and each is an element of that set.
//!
//! The host may save its ruleset while we run, and loads it all or not at all. So
//! whatever `nft` prints of this table must load, beside the table itself too.

use std::os::fd::{AsRawFd, RawFd};

use libc::{
    NFT_MSG_DELCHAIN, NFT_MSG_DELSETELEM, NFT_MSG_DELTABLE, NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE,
    NFT_MSG_NEWSET, NFT_MSG_NEWSETELEM, NFT_MSG_NEWTABLE, NFT_PAYLOAD_LL_HEADER as LINK,
    NFT_PAYLOAD_NETWORK_HEADER as NETWORK, NFT_PAYLOAD_TRANSPORT_HEADER as TRANSPORT,
};
use rustc_hash::FxHashMap;
use rustix::io::Errno;

use super::nftables::{Attributes, Expressions, FLAGS_AND_OFFSET, Payload, Socket};
use crate::headers::{ETHERNET_HEADER, FRAGMENT_BITS, Family};
use crate::softnic::pattern::{Field, Key, Pattern};

/// Every kind of object names its table by this attribute.
const NFTA_TABLE: u16 = 1;
const NFTA_TABLE_FLAGS: u16 = 2;
const NFT_TABLE_F_OWNER: u32 = 2;
const NFTA_CHAIN_NAME: u16 = 3;
const NFTA_CHAIN_HOOK: u16 = 4;
const NFTA_CHAIN_TYPE: u16 = 7;
const NFTA_HOOK_HOOKNUM: u16 = 1;
const NFTA_HOOK_PRIORITY: u16 = 2;
const NFTA_HOOK_DEV: u16 = 3;
const NFTA_RULE_CHAIN: u16 = 2;
const NFTA_RULE_EXPRESSIONS: u16 = 4;
const NFTA_SET_NAME: u16 = 2;
const NFTA_SET_KEY_TYPE: u16 = 4;
const NFTA_SET_KEY_LEN: u16 = 5;
const NFTA_SET_ID: u16 = 10;
const NFTA_SET_ELEM_LIST_SET: u16 = 2;
const NFTA_SET_ELEM_LIST_ELEMENTS: u16 = 3;
const NFTA_SET_ELEM_KEY: u16 = 1;

/// Ahead of the host's own chains, as a NIC's steering is.
const PRIORITY: i32 = -1000;

/// The fields that a rule compares, and those that it looks up in its set.
const COMPARED: [Field; 3] = [Field::EtherType, Field::SourceMac, Field::Protocol];
const KEYED: [Field; 5] = [
    Field::DestinationMac,
    Field::DestinationAddress,
    Field::DestinationPort,
    Field::SourceAddress,
    Field::SourcePort,
];

pub(crate) struct Table {
    socket: Socket,
    name: String,
    /// Counts the renames, each of which takes a new chain.
    chain: usize,
    rules: Vec<Attributes>,
    /// Each has a rule, and a set named by its position.
    shapes: Vec<Shape>,
    /// With the number of rules that hide each.
    hidden: FxHashMap<Pattern, usize>,
    has_leftovers: bool,
}

impl Table {
    pub(crate) fn new(interface: &str) -> Result<Self, Errno> {
        let socket = Socket::open()?;
        // Nobody else may touch a table that has an owner, so loading a saved ruleset that names
        // this one would fail. Hence the trailing space, which `nft` prints but skips when it reads.
        // It loads a copy under the name without the space, and that copy ends when `nft` exits.
        let name = format!("sidewire_{} ", socket.port()?);
        let table = Self {
            socket,
            name,
            chain: 0,
            rules: Vec::new(),
            shapes: Vec::new(),
            hidden: FxHashMap::default(),
            has_leftovers: false,
        };
        table.socket.commit([
            (
                NFT_MSG_NEWTABLE,
                table.in_table().number(NFTA_TABLE_FLAGS, NFT_TABLE_F_OWNER),
            ),
            table.new_chain(0, interface),
        ])?;
        Ok(table)
    }

    pub(super) fn anchor(&self) -> RawFd {
        self.socket.as_raw_fd()
    }

    /// Since Linux 6.16 a chain leaves an interface that is renamed. Replacing the chain works
    /// alike on every version, which changing its list of devices does not.
    pub(super) fn follow_rename(&mut self, interface: &str) -> Result<(), Errno> {
        let next = self.chain + 1;
        let rules = self.rules.iter().map(|rule| self.new_rule(next, rule));
        let changes = [self.new_chain(next, interface)].into_iter().chain(rules);
        let old = (NFT_MSG_DELCHAIN, self.chain(self.chain));
        self.socket.commit(changes.chain([old]))?;
        self.chain = next;
        Ok(())
    }

    pub(super) fn hide(&mut self, pattern: &Pattern) -> Result<(), Errno> {
        if !self.hidden.contains_key(pattern) {
            let shape = Shape::of(pattern);
            let known = self.shapes.iter().position(|known| *known == shape);
            let number = known.unwrap_or(self.shapes.len());
            let element = (NFT_MSG_NEWSETELEM, self.element(pattern, number));
            if known.is_some() {
                self.socket.commit([element])?;
            } else {
                let (set, rule) = (self.new_set(&shape, number)?, shape.rule(&set_name(number)));
                self.socket
                    .commit([set, self.new_rule(self.chain, &rule), element])?;
                self.shapes.push(shape);
                self.rules.push(rule);
            }
        }
        *self.hidden.entry(*pattern).or_default() += 1;
        Ok(())
    }

    /// Without `CAP_NET_ADMIN` the flow stays hidden, until the table is dropped.
    pub(super) fn reveal(&mut self, pattern: &Pattern) {
        if let Some(count @ 2..) = self.hidden.get_mut(pattern) {
            return *count -= 1;
        }
        let shape = Shape::of(pattern);
        if self.hidden.remove(pattern).is_some()
            && let Some(number) = self.shapes.iter().position(|known| *known == shape)
            && let Err(errno) = self
                .socket
                .commit([(NFT_MSG_DELSETELEM, self.element(pattern, number))])
        {
            tracing::debug!(%errno, "a released flow stays hidden from the kernel");
            self.has_leftovers = true;
        }
    }

    /// It hides only flows that were released. Dropping it gives those back, and needs no capability.
    pub(super) fn hides_only_leftovers(&self) -> bool {
        self.has_leftovers && self.hidden.is_empty()
    }

    fn new_set(&self, shape: &Shape, number: usize) -> Result<(i32, Attributes), Errno> {
        let name = set_name(number);
        let key_length = shape.key(&Key::ZERO).len();
        if key_length == 0 || (shape.pattern.mask.has(Field::Protocol) && shape.family().is_none())
        {
            return Err(Errno::OPNOTSUPP);
        }
        let set = self
            .in_table()
            .text(NFTA_SET_NAME, &name)
            .number(NFTA_SET_KEY_TYPE, shape.key_type())
            .number(NFTA_SET_KEY_LEN, key_length as u32)
            .number(NFTA_SET_ID, number as u32);
        Ok((NFT_MSG_NEWSET, set))
    }

    pub(super) fn add_rule(&mut self, rule: Attributes) -> Result<(), Errno> {
        self.socket.commit([self.new_rule(self.chain, &rule)])?;
        self.rules.push(rule);
        Ok(())
    }

    fn new_rule(&self, chain: usize, expressions: &Attributes) -> (i32, Attributes) {
        let rule = self.in_table().text(NFTA_RULE_CHAIN, &chain_name(chain));
        (
            NFT_MSG_NEWRULE,
            rule.nested(NFTA_RULE_EXPRESSIONS, expressions.clone()),
        )
    }

    fn new_chain(&self, number: usize, interface: &str) -> (i32, Attributes) {
        let hook = Attributes::new()
            .number(NFTA_HOOK_HOOKNUM, libc::NF_NETDEV_INGRESS as u32)
            .number(NFTA_HOOK_PRIORITY, PRIORITY as u32)
            .text(NFTA_HOOK_DEV, interface);
        let chain = self.chain(number).text(NFTA_CHAIN_TYPE, "filter");
        (NFT_MSG_NEWCHAIN, chain.nested(NFTA_CHAIN_HOOK, hook))
    }

    fn chain(&self, number: usize) -> Attributes {
        self.in_table().text(NFTA_CHAIN_NAME, &chain_name(number))
    }

    fn element(&self, pattern: &Pattern, set: usize) -> Attributes {
        let key =
            Attributes::new().data(NFTA_SET_ELEM_KEY, &Shape::of(pattern).key(&pattern.value));
        self.in_table()
            .text(NFTA_SET_ELEM_LIST_SET, &set_name(set))
            .nested(NFTA_SET_ELEM_LIST_ELEMENTS, Attributes::new().element(key))
    }

    fn in_table(&self) -> Attributes {
        Attributes::new().text(NFTA_TABLE, &self.name)
    }
}

/// Closing the socket would do, but a child that is being spawned may hold it open a little longer.
impl Drop for Table {
    fn drop(&mut self) {
        let _ = self.socket.commit([(NFT_MSG_DELTABLE, self.in_table())]);
    }
}

/// Not `ingress`, which is a keyword to `nft`.
fn chain_name(number: usize) -> String {
    format!("steering{number}")
}

/// Whether a chain leaves an interface that is renamed, as it does since Linux 6.16.
pub(super) fn follows_names() -> bool {
    static ANSWER: std::sync::LazyLock<bool> = std::sync::LazyLock::new(|| {
        let system = rustix::system::uname();
        let release = system.release().to_string_lossy();
        let numbers = release.split(|it: char| !it.is_ascii_digit());
        numbers.map_while(|it| it.parse::<u32>().ok()).ge([6, 16])
    });
    *ANSWER
}

fn set_name(number: usize) -> String {
    format!("flows{number}")
}

/// A pattern without the values that go into a set.
#[derive(PartialEq, Eq)]
struct Shape {
    pattern: Pattern,
    /// Compared in place of a destination MAC that is the interface's own, which may change, or
    /// that follows from a group's address. `nft` cannot load a MAC and an IP address in one key.
    packet_type: Option<u8>,
}

impl Shape {
    fn of(pattern: &Pattern) -> Self {
        let mut shape = *pattern;
        KEYED
            .into_iter()
            .for_each(|field| shape.value.set(field, &[0; 16]));
        let is_for_ip_group = pattern
            .group_mac()
            .is_some_and(|mac| mac == pattern.value.get(Field::DestinationMac));
        let packet_type = match pattern.is_for_own_mac() {
            true => Some(libc::PACKET_HOST),
            false => is_for_ip_group.then_some(libc::PACKET_MULTICAST),
        };
        if packet_type.is_some() {
            shape.mask.set(Field::DestinationMac, &[0; 6]);
        }
        Self {
            pattern: shape,
            packet_type,
        }
    }

    fn family(&self) -> Option<Family> {
        self.pattern.value.family()
    }

    /// It matches just what `Key::of` would, or a frame would reach both us and the kernel, or neither.
    fn rule(&self, set: &str) -> Attributes {
        let mut rule = Expressions::default();
        if let Some(packet_type) = self.packet_type {
            rule = rule.has_packet_type(packet_type);
        }
        for field in self.masked(&COMPARED) {
            rule = match (field, self.pattern.value.get(field)) {
                (Field::EtherType, value) => rule.carries(value),
                (_, value) => rule.equals(self.payload(field), value),
            };
        }
        if self.pattern.mask.has(Field::Protocol) && self.family() == Some(Family::V4) {
            rule = rule.has_none_of(FLAGS_AND_OFFSET, &FRAGMENT_BITS.to_be_bytes());
        }
        rule.found_in(self.masked(&KEYED).map(|field| self.payload(field)), set)
            .then_drop()
    }

    fn key(&self, values: &Key) -> Vec<u8> {
        let joined = self.masked(&KEYED).count() > 1;
        self.masked(&KEYED).fold(Vec::new(), |mut key, field| {
            key.extend(&values.get(field)[..self.payload(field).length]);
            if joined {
                key.resize(key.len().next_multiple_of(4), 0);
            }
            key
        })
    }

    /// The kernel ignores this, but `nft list ruleset` prints the set by it.
    fn key_type(&self) -> u32 {
        self.masked(&KEYED).fold(0, |types, field| {
            types << 6
                | match (field, self.family()) {
                    (Field::DestinationMac, _) => 9,
                    (Field::SourcePort | Field::DestinationPort, _) => 13,
                    (_, Some(Family::V6)) => 8,
                    _ => 7,
                }
        })
    }

    fn masked(&self, fields: &[Field]) -> impl Iterator<Item = Field> {
        fields
            .iter()
            .copied()
            .filter(|&field| self.pattern.mask.has(field))
    }

    fn payload(&self, field: Field) -> Payload {
        let family = self.family().unwrap_or(Family::V4);
        let network =
            |bytes: std::ops::Range<usize>| (NETWORK, bytes.start - ETHERNET_HEADER, bytes.len());
        let (header, offset, length) = match field {
            Field::DestinationMac => (LINK, 0, 6),
            Field::SourceMac => (LINK, 6, 6),
            Field::EtherType => (LINK, 12, 2),
            Field::Protocol => network(family.protocol()..family.protocol() + 1),
            Field::SourceAddress => network(family.source()),
            Field::DestinationAddress => network(family.destination()),
            Field::SourcePort => (TRANSPORT, 0, 2),
            Field::DestinationPort => (TRANSPORT, 2, 2),
        };
        Payload {
            header,
            offset,
            length,
        }
    }
}
