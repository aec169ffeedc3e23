//! Building requests and reading replies.

use std::net::IpAddr;

use netlink_packet_core::{
    DefaultNla, Emitable, NLM_F_ACK, NLM_F_DUMP, NLM_F_REQUEST, NetlinkBuffer, NetlinkHeader, Nla,
    NlasIterator, parse_ip,
};
use rustix::io::Errno;
use sidewire_sys::address::Family;

/// The address family's number, as the fixed headers have it.
pub fn family(address: IpAddr) -> u8 {
    Family::of(address).raw() as u8
}

/// A message for the kernel: the family's fixed header, then attributes.
#[derive(Clone, Debug)]
pub struct Request {
    kind: u16,
    flags: u16,
    /// An error once an attribute has been too long.
    body: Result<Vec<u8>, Errno>,
}

impl Request {
    /// A request about one object.
    pub fn new(kind: u16, header: &[u8]) -> Self {
        let mut body = header.to_vec();
        body.resize(header.len().next_multiple_of(4), 0);
        Self {
            kind,
            flags: NLM_F_REQUEST | NLM_F_ACK,
            body: Ok(body),
        }
    }

    /// A request that is not acknowledged: it is answered by one message, by an error, or as a part
    /// of a [transaction](super::Socket::transact) by silence.
    pub fn question(kind: u16, header: &[u8]) -> Self {
        Self {
            flags: NLM_F_REQUEST,
            ..Self::new(kind, header)
        }
    }

    /// A request for every object of a kind.
    pub fn dump(kind: u16, header: &[u8]) -> Self {
        Self {
            flags: NLM_F_REQUEST | NLM_F_DUMP,
            ..Self::new(kind, header)
        }
    }

    pub fn flags(mut self, flags: u16) -> Self {
        self.flags |= flags;
        self
    }

    pub fn attribute(mut self, kind: u16, value: &[u8]) -> Self {
        if let Ok(body) = &mut self.body
            && Nla::emit(&DefaultNla::new(kind, value.to_vec()), body).is_err()
        {
            self.body = Err(Errno::MSGSIZE);
        }
        self
    }

    /// Adds an attribute that holds those which `fill` adds.
    pub fn nested(self, kind: u16, fill: impl FnOnce(Self) -> Self) -> Self {
        self.embed(kind | libc::NLA_F_NESTED as u16, fill(Self::new(0, &[])))
    }

    /// Adds an attribute that holds another request's fixed header and attributes.
    pub fn embed(self, kind: u16, inner: Self) -> Self {
        match inner.body {
            Ok(value) => self.attribute(kind, &value),
            body => Self { body, ..self },
        }
    }

    /// Adds the attributes of a request that has no fixed header.
    pub fn and(self, more: Self) -> Self {
        let body = self.body.and_then(|body| Ok([body, more.body?].concat()));
        Self { body, ..self }
    }

    pub fn address(self, kind: u16, address: IpAddr) -> Self {
        match address {
            IpAddr::V4(address) => self.attribute(kind, &address.octets()),
            IpAddr::V6(address) => self.attribute(kind, &address.octets()),
        }
    }

    pub(super) fn is_question(&self) -> bool {
        self.flags == NLM_F_REQUEST
    }

    pub(super) fn encode(&self, sequence: u32) -> Result<Vec<u8>, Errno> {
        let body = self.body.as_ref().map_err(|errno| *errno)?;
        let length = (NetlinkHeader::LEN + body.len()) as u32;
        let mut bytes = Vec::with_capacity(length as usize);
        let header = NetlinkHeader::from_wire(length, self.kind, self.flags, sequence, 0);
        header.emit(&mut bytes).map_err(|_| Errno::MSGSIZE)?;
        bytes.extend(body);
        Ok(bytes)
    }
}

/// A message from the kernel.
#[derive(Clone, Copy, Debug)]
pub struct Message<'a> {
    pub(crate) kind: u16,
    pub(super) flags: u16,
    pub(super) sequence: u32,
    pub(crate) payload: &'a [u8],
}

impl<'a> Message<'a> {
    /// The messages of one datagram, up to the first malformed one.
    pub(crate) fn all(mut datagram: &'a [u8]) -> impl Iterator<Item = Message<'a>> {
        std::iter::from_fn(move || {
            let buffer = NetlinkBuffer::new(datagram).ok()?;
            let length = buffer.length() as usize;
            let payload = datagram.get(NetlinkHeader::LEN..length)?;
            datagram = datagram
                .get(length.next_multiple_of(4)..)
                .unwrap_or_default();
            Some(Message {
                kind: buffer.message_type(),
                flags: buffer.flags(),
                sequence: buffer.sequence_number(),
                payload,
            })
        })
    }

    /// The family's fixed header of `N` bytes, and the attributes after it.
    pub fn split<const N: usize>(&self) -> Option<(&'a [u8; N], Attributes<'a>)> {
        let (header, rest) = self.payload.split_first_chunk()?;
        Some((header, Attributes::new(rest)?))
    }
}

/// A run of attributes. Each getter gives `None` for one that is absent or too short.
#[derive(Clone, Copy, Debug)]
pub struct Attributes<'a>(NlasIterator<'a>);

impl<'a> Attributes<'a> {
    pub(crate) fn new(bytes: &'a [u8]) -> Option<Self> {
        NlasIterator::new(bytes).ok().map(Self)
    }

    /// The kind and the value of each.
    pub(crate) fn all(self) -> impl Iterator<Item = (u16, &'a [u8])> {
        self.0.map(|each| (each.kind_bare(), each.value()))
    }

    /// The attributes within each, or `None` for one that is malformed.
    pub(crate) fn list(self) -> impl Iterator<Item = Option<Self>> {
        self.all().map(|(_, value)| Self::new(value))
    }

    pub fn bytes(mut self, kind: u16) -> Option<&'a [u8]> {
        self.0
            .find(|attribute| attribute.kind_bare() == kind)
            .map(|attribute| attribute.value())
    }

    pub(crate) fn nested(self, kind: u16) -> Option<Self> {
        Self::new(self.bytes(kind)?)
    }

    pub fn array<const N: usize>(self, kind: u16) -> Option<[u8; N]> {
        self.bytes(kind)?.first_chunk().copied()
    }

    pub(crate) fn u32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_ne_bytes)
    }

    /// Netfilter's numbers are big-endian.
    pub(crate) fn be32(self, kind: u16) -> Option<u32> {
        self.array(kind).map(u32::from_be_bytes)
    }

    pub fn string(self, kind: u16) -> Option<String> {
        let text = self.bytes(kind)?.split(|&byte| byte == 0).next()?;
        Some(String::from_utf8_lossy(text).into_owned())
    }

    pub(crate) fn address(self, kind: u16) -> Option<IpAddr> {
        parse_ip(self.bytes(kind)?).ok()
    }
}
