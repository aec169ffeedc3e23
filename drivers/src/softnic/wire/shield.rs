//! Hides our flows from the kernel, which would answer them with resets.
//!
//! An nftables table drops them on the way in, just after the packet socket has
//! seen them. The table belongs to our netlink socket, so it ends with the process.
//! Flows of one shape share a rule and a set, and each is an element of that set.

use libc::{
    NFT_MSG_DELSETELEM, NFT_MSG_DELTABLE, NFT_MSG_NEWCHAIN, NFT_MSG_NEWRULE, NFT_MSG_NEWSET,
    NFT_MSG_NEWSETELEM, NFT_MSG_NEWTABLE, NFT_PAYLOAD_LL_HEADER as LINK,
    NFT_PAYLOAD_NETWORK_HEADER as NETWORK, NFT_PAYLOAD_TRANSPORT_HEADER as TRANSPORT,
};
use rustix::io::Errno;

use super::nftables::{Attributes, Expressions, FLAGS_AND_OFFSET, Payload, Socket};
use crate::headers::{ETHERNET_HEADER, FRAGMENT_BITS, Family};
use crate::softnic::flow_table::FlowTable;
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

const CHAIN: &str = "ingress";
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

pub(crate) struct Shield {
    socket: Socket,
    table: String,
    /// Each has a rule, and a set named by its position.
    shapes: Vec<Shape>,
    hidden: FlowTable,
    has_leftovers: bool,
}

impl Shield {
    pub(crate) fn new(interface: &str) -> Result<Self, Errno> {
        let socket = Socket::open()?;
        let table = format!("sidewire_{}", socket.port()?);
        let shield = Self {
            socket,
            table,
            shapes: Vec::new(),
            hidden: FlowTable::default(),
            has_leftovers: false,
        };
        let hook = Attributes::new()
            .number(NFTA_HOOK_HOOKNUM, libc::NF_NETDEV_INGRESS as u32)
            .number(NFTA_HOOK_PRIORITY, PRIORITY as u32)
            .text(NFTA_HOOK_DEV, interface);
        let chain = shield
            .in_table()
            .text(NFTA_CHAIN_NAME, CHAIN)
            .text(NFTA_CHAIN_TYPE, "filter");
        shield.socket.commit([
            (
                NFT_MSG_NEWTABLE,
                shield
                    .in_table()
                    .number(NFTA_TABLE_FLAGS, NFT_TABLE_F_OWNER),
            ),
            (NFT_MSG_NEWCHAIN, chain.nested(NFTA_CHAIN_HOOK, hook)),
        ])?;
        Ok(shield)
    }

    pub(super) fn hide(&mut self, pattern: &Pattern) -> Result<(), Errno> {
        if !self.hidden.contains(pattern) {
            let shape = Shape::of(pattern);
            let known = self.shapes.iter().position(|known| *known == shape);
            let number = known.unwrap_or(self.shapes.len());
            let mut changes = Vec::new();
            if known.is_none() {
                changes.extend(self.declare(&shape, number)?);
            }
            changes.push((NFT_MSG_NEWSETELEM, self.element(pattern, number)));
            self.socket.commit(changes)?;
            self.shapes.extend(known.is_none().then_some(shape));
        }
        self.hidden.insert(pattern);
        Ok(())
    }

    /// Without `CAP_NET_ADMIN` the flow stays hidden, and the shield is spent once no other is.
    pub(super) fn reveal(&mut self, pattern: &Pattern) {
        self.hidden.remove(pattern);
        let shape = Shape::of(pattern);
        if !self.hidden.contains(pattern)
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
    pub(super) fn is_spent(&self) -> bool {
        self.has_leftovers && self.hidden.is_empty()
    }

    fn declare(&self, shape: &Shape, number: usize) -> Result<[(i32, Attributes); 2], Errno> {
        let name = set_name(number);
        let key_length = shape.key(&Key::ZERO).len();
        if key_length == 0 || (shape.0.mask.has(Field::Protocol) && shape.family().is_none()) {
            return Err(Errno::OPNOTSUPP);
        }
        let set = self
            .in_table()
            .text(NFTA_SET_NAME, &name)
            .number(NFTA_SET_KEY_TYPE, shape.key_type())
            .number(NFTA_SET_KEY_LEN, key_length as u32)
            .number(NFTA_SET_ID, number as u32);
        Ok([(NFT_MSG_NEWSET, set), self.new_rule(shape.rule(&name))])
    }

    pub(super) fn add_rule(&self, expressions: Attributes) -> Result<(), Errno> {
        self.socket.commit([self.new_rule(expressions)])
    }

    fn new_rule(&self, expressions: Attributes) -> (i32, Attributes) {
        let rule = self.in_table().text(NFTA_RULE_CHAIN, CHAIN);
        (
            NFT_MSG_NEWRULE,
            rule.nested(NFTA_RULE_EXPRESSIONS, expressions),
        )
    }

    fn element(&self, pattern: &Pattern, set: usize) -> Attributes {
        let key =
            Attributes::new().data(NFTA_SET_ELEM_KEY, &Shape::of(pattern).key(&pattern.value));
        self.in_table()
            .text(NFTA_SET_ELEM_LIST_SET, &set_name(set))
            .nested(NFTA_SET_ELEM_LIST_ELEMENTS, Attributes::new().element(key))
    }

    fn in_table(&self) -> Attributes {
        Attributes::new().text(NFTA_TABLE, &self.table)
    }
}

/// Closing the socket would do, but a child that is being spawned may hold it open a little longer.
impl Drop for Shield {
    fn drop(&mut self) {
        let _ = self.socket.commit([(NFT_MSG_DELTABLE, self.in_table())]);
    }
}

fn set_name(number: usize) -> String {
    format!("flows{number}")
}

/// A pattern without the values that go into a set.
#[derive(PartialEq, Eq)]
struct Shape(Pattern);

impl Shape {
    fn of(pattern: &Pattern) -> Self {
        let mut shape = *pattern;
        KEYED
            .into_iter()
            .for_each(|field| shape.value.set(field, &[0; 16]));
        Self(shape)
    }

    fn family(&self) -> Option<Family> {
        self.0.value.family()
    }

    /// It matches just what `Key::of` would, or a frame would reach both us and the kernel, or neither.
    fn rule(&self, set: &str) -> Attributes {
        let mut rule = Expressions::default();
        for field in self.masked(&COMPARED) {
            rule = match (field, self.0.value.get(field)) {
                (Field::EtherType, value) => rule.carries(value),
                (_, value) => rule.equals(self.payload(field), value),
            };
        }
        if self.0.mask.has(Field::Protocol) && self.family() == Some(Family::V4) {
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
            .filter(|&field| self.0.mask.has(field))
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
