//! nftables' transactions, and the expressions of a rule.

use std::os::fd::{AsFd, AsRawFd, RawFd};

use libc::{NFT_CMP_EQ, NFT_CMP_NEQ};
use rustix::io::Errno;
use rustix::net::netlink::NETFILTER;
use sidewire_host::netlink::{self, Request};

const SUBSYSTEM: u16 = libc::NFNL_SUBSYS_NFTABLES as u16;

// The attributes of `linux/netfilter/nf_tables.h`, which libc does not have.
const NFTA_LIST_ELEM: u16 = 1;
const NFTA_DATA_VALUE: u16 = 1;
const NFTA_DATA_VERDICT: u16 = 2;
const NFTA_VERDICT_CODE: u16 = 1;
const NFTA_EXPR_NAME: u16 = 1;
const NFTA_EXPR_DATA: u16 = 2;
const NFTA_PAYLOAD_DREG: u16 = 1;
const NFTA_PAYLOAD_BASE: u16 = 2;
const NFTA_PAYLOAD_OFFSET: u16 = 3;
const NFTA_PAYLOAD_LEN: u16 = 4;
const NFTA_META_DREG: u16 = 1;
const NFTA_META_KEY: u16 = 2;
const NFTA_META_SREG: u16 = 3;
const NFTA_CMP_SREG: u16 = 1;
const NFTA_CMP_OP: u16 = 2;
const NFTA_CMP_DATA: u16 = 3;
const NFTA_BITWISE_SREG: u16 = 1;
const NFTA_BITWISE_DREG: u16 = 2;
const NFTA_BITWISE_LEN: u16 = 3;
const NFTA_BITWISE_MASK: u16 = 4;
const NFTA_BITWISE_XOR: u16 = 5;
const NFTA_BYTEORDER_SREG: u16 = 1;
const NFTA_BYTEORDER_DREG: u16 = 2;
const NFTA_BYTEORDER_OP: u16 = 3;
const NFTA_BYTEORDER_LEN: u16 = 4;
const NFTA_BYTEORDER_SIZE: u16 = 5;
const NFTA_LOOKUP_SET: u16 = 1;
const NFTA_LOOKUP_SREG: u16 = 2;
const NFTA_IMMEDIATE_DREG: u16 = 1;
const NFTA_IMMEDIATE_DATA: u16 = 2;

/// The first of the 4-byte registers. Every comparison and lookup starts there.
const REGISTER: u32 = libc::NFT_REG32_00 as u32;

/// Whether the kernel has nftables and lets us ask it.
pub(crate) fn probe() -> Result<(), Errno> {
    let kind = SUBSYSTEM << 8 | libc::NFT_MSG_GETGEN as u16;
    let question = message(kind, 0, Attributes::new());
    Socket::open()?.0.transact(&[question])
}

pub(super) struct Socket(netlink::Socket);

impl AsRawFd for Socket {
    fn as_raw_fd(&self) -> RawFd {
        self.0.as_fd().as_raw_fd()
    }
}

impl Socket {
    pub(super) fn open() -> Result<Self, Errno> {
        let socket = netlink::Socket::open(Some(NETFILTER))?;
        // That gives it its port.
        socket.subscribe(&[])?;
        Ok(Self(socket))
    }

    /// Unique in the network namespace, which a process id need not be.
    pub(super) fn port(&self) -> Result<u32, Errno> {
        self.0.port()
    }

    /// Makes all of the changes or none, each an `NFT_MSG_*` about the netdev family.
    pub(super) fn commit(
        &self,
        changes: impl IntoIterator<Item = (i32, Attributes)>,
    ) -> Result<(), Errno> {
        let bracket = |kind: i32| message(kind as u16, SUBSYSTEM, Attributes::new());
        let mut batch = vec![bracket(libc::NFNL_MSG_BATCH_BEGIN)];
        for (kind, attributes) in changes {
            // On a deletion, this bit asks for something else.
            let deletes = matches!(
                kind,
                libc::NFT_MSG_DELSETELEM | libc::NFT_MSG_DELCHAIN | libc::NFT_MSG_DELTABLE
            );
            let create = if deletes { 0 } else { libc::NLM_F_CREATE };
            batch.push(message(SUBSYSTEM << 8 | kind as u16, 0, attributes).flags(create as u16));
        }
        batch.push(bracket(libc::NFNL_MSG_BATCH_END));
        self.0.transact(&batch)
    }
}

/// The fixed header is a `struct nfgenmsg`.
fn message(kind: u16, resource: u16, attributes: Attributes) -> Request {
    let [high, low] = resource.to_be_bytes();
    Request::question(kind, &[libc::NFPROTO_NETDEV as u8, 0, high, low]).and(attributes.0)
}

#[derive(Clone)]
pub(super) struct Attributes(Request);

impl Default for Attributes {
    fn default() -> Self {
        Self(Request::new(0, &[]))
    }
}

impl Attributes {
    pub(super) fn new() -> Self {
        Self::default()
    }

    fn bytes(self, kind: u16, value: &[u8]) -> Self {
        Self(self.0.attribute(kind, value))
    }

    pub(super) fn number(self, kind: u16, value: u32) -> Self {
        self.bytes(kind, &value.to_be_bytes())
    }

    pub(super) fn text(self, kind: u16, value: &str) -> Self {
        self.bytes(kind, &[value.as_bytes(), &[0]].concat())
    }

    pub(super) fn nested(self, kind: u16, inner: Self) -> Self {
        Self(self.0.nested(kind, |_| inner.0))
    }

    pub(super) fn data(self, kind: u16, value: &[u8]) -> Self {
        self.nested(kind, Self::new().bytes(NFTA_DATA_VALUE, value))
    }

    pub(super) fn element(self, inner: Self) -> Self {
        self.nested(NFTA_LIST_ELEM, inner)
    }
}

/// Bytes of a packet, counted from one of its headers (`NFT_PAYLOAD_*_HEADER`).
#[derive(Clone, Copy)]
pub(super) struct Payload {
    pub(super) header: i32,
    pub(super) offset: usize,
    pub(super) length: usize,
}

/// In an IPv4 header.
pub(super) const FLAGS_AND_OFFSET: Payload = Payload {
    header: libc::NFT_PAYLOAD_NETWORK_HEADER,
    offset: 6,
    length: 2,
};

/// A rule's steps. The first that fails ends the rule.
#[derive(Default)]
pub(super) struct Expressions(Attributes);

impl Expressions {
    pub(super) fn equals(self, payload: Payload, value: &[u8]) -> Self {
        self.load(payload, 0).compare(NFT_CMP_EQ, value)
    }

    /// The type of what the frame carries, inside a VLAN tag if it has one.
    pub(super) fn carries(self, ether_type: &[u8]) -> Self {
        self.meta(NFTA_META_DREG, libc::NFT_META_PROTOCOL)
            .compare(NFT_CMP_EQ, ether_type)
    }

    pub(super) fn has_packet_type(self, kind: u8) -> Self {
        self.meta(NFTA_META_DREG, libc::NFT_META_PKTTYPE)
            .compare(NFT_CMP_EQ, &[kind])
    }

    pub(super) fn has_none_of(self, payload: Payload, bits: &[u8]) -> Self {
        self.compare_bits_with_zero(payload, bits, NFT_CMP_EQ)
    }

    pub(super) fn has_any_of(self, payload: Payload, bits: &[u8]) -> Self {
        self.compare_bits_with_zero(payload, bits, NFT_CMP_NEQ)
    }

    fn compare_bits_with_zero(self, payload: Payload, bits: &[u8], operation: i32) -> Self {
        let zeros = vec![0; bits.len()];
        let mask = Attributes::new()
            .number(NFTA_BITWISE_SREG, REGISTER)
            .number(NFTA_BITWISE_DREG, REGISTER)
            .number(NFTA_BITWISE_LEN, bits.len() as u32)
            .data(NFTA_BITWISE_MASK, bits)
            .data(NFTA_BITWISE_XOR, &zeros);
        self.load(payload, 0)
            .then("bitwise", mask)
            .compare(operation, &zeros)
    }

    /// The key is the payloads in order, each padded to whole registers.
    pub(super) fn found_in(mut self, payloads: impl Iterator<Item = Payload>, set: &str) -> Self {
        let mut registers = 0;
        for payload in payloads {
            self = self.load(payload, registers);
            registers += payload.length.div_ceil(4) as u32;
        }
        self.then(
            "lookup",
            Attributes::new()
                .text(NFTA_LOOKUP_SET, set)
                .number(NFTA_LOOKUP_SREG, REGISTER),
        )
    }

    /// A step that passes, but fails once `nft` has saved and loaded it: such a copy may outlive us.
    ///
    /// It reverses the four bytes of the register that holds the interface's type, which brings
    /// the padding to the front. `nft` prints no change of byte order, so the copy asks for an
    /// interface of type 0, which Ethernet is not.
    fn unless_copied(self) -> Self {
        let reverse = Attributes::new()
            .number(NFTA_BYTEORDER_SREG, REGISTER)
            .number(NFTA_BYTEORDER_DREG, REGISTER)
            .number(NFTA_BYTEORDER_OP, libc::NFT_BYTEORDER_HTON as u32)
            .number(NFTA_BYTEORDER_LEN, 4)
            .number(NFTA_BYTEORDER_SIZE, 4);
        self.meta(NFTA_META_DREG, libc::NFT_META_IIFTYPE)
            .then("byteorder", reverse)
            .compare(NFT_CMP_EQ, &[0; 2])
    }

    pub(super) fn then_drop(self) -> Attributes {
        let code = Attributes::new().number(NFTA_VERDICT_CODE, libc::NF_DROP as u32);
        let verdict = Attributes::new()
            .number(NFTA_IMMEDIATE_DREG, libc::NFT_REG_VERDICT as u32)
            .nested(
                NFTA_IMMEDIATE_DATA,
                Attributes::new().nested(NFTA_DATA_VERDICT, code),
            );
        self.unless_copied().then("immediate", verdict).0
    }

    pub(super) fn then_set_packet_type(self, kind: u8) -> Attributes {
        let value = Attributes::new()
            .number(NFTA_IMMEDIATE_DREG, REGISTER)
            .data(NFTA_IMMEDIATE_DATA, &[kind]);
        let loaded = self.unless_copied().then("immediate", value);
        loaded.meta(NFTA_META_SREG, libc::NFT_META_PKTTYPE).0
    }

    /// `direction` says whether the register is the destination or the source.
    fn meta(self, direction: u16, key: i32) -> Self {
        let attributes = Attributes::new().number(direction, REGISTER);
        self.then("meta", attributes.number(NFTA_META_KEY, key as u32))
    }

    fn load(self, payload: Payload, register: u32) -> Self {
        let load = Attributes::new()
            .number(NFTA_PAYLOAD_DREG, REGISTER + register)
            .number(NFTA_PAYLOAD_BASE, payload.header as u32)
            .number(NFTA_PAYLOAD_OFFSET, payload.offset as u32)
            .number(NFTA_PAYLOAD_LEN, payload.length as u32);
        self.then("payload", load)
    }

    fn compare(self, operation: i32, value: &[u8]) -> Self {
        let comparison = Attributes::new()
            .number(NFTA_CMP_SREG, REGISTER)
            .number(NFTA_CMP_OP, operation as u32)
            .data(NFTA_CMP_DATA, value);
        self.then("cmp", comparison)
    }

    fn then(self, name: &str, attributes: Attributes) -> Self {
        Self(
            self.0.element(
                Attributes::new()
                    .text(NFTA_EXPR_NAME, name)
                    .nested(NFTA_EXPR_DATA, attributes),
            ),
        )
    }
}
