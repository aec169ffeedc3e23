//! A connection as the dead process has left it. Nothing in its record is trusted to make sense.

use core::sync::atomic::AtomicU32;
use core::sync::atomic::Ordering::Relaxed;

use crate::contract::{BLOCKS, RECORDS};
use crate::linux::{self, Errno};
use crate::record::Record;
use crate::socket::{self, AF_INET, AF_INET6, Name, Socket};

const MAPPED_PREFIX: [u8; 12] = [0, 0, 0, 0, 0, 0, 0, 0, 0, 0, 0xff, 0xff];

/// The type of service and the time to live, for each version of IP.
const IPV4_OPTIONS: [socket::SocketOption; 2] = [(0, 1), (0, 2)];
const IPV6_OPTIONS: [socket::SocketOption; 2] = [(41, 67), (41, 16)];

pub(crate) const OURS: usize = 0;
pub(crate) const PEER: usize = 1;

pub(crate) struct Connection {
    record: &'static Record,
    addresses: [[u8; 16]; 2],
    /// The sequence number of the first unacknowledged byte. Positions count from here.
    pub(crate) start: u32,
    pub(crate) length: usize,
    /// How much may have left, with one for the FIN.
    pub(crate) sent: usize,
    ring: &'static [u8],
    head: usize,
}

/// Every connection that has a live record.
pub(crate) fn all() -> impl Iterator<Item = Connection> + Clone {
    let blocks = linux::map(BLOCKS);
    // SAFETY: any bytes are a record.
    let (_, records, _) = unsafe { linux::map(RECORDS).align_to::<Record>() };
    let live = (records.iter()).filter(|it| it.flags.load(Relaxed) & Record::LIVE != 0);
    live.map(move |record| Connection::read(record, blocks))
}

/// How far `later` is past `earlier`, or 0.
pub(crate) fn distance(earlier: u32, later: u32) -> usize {
    (later.wrapping_sub(earlier).cast_signed().max(0)) as usize
}

impl Connection {
    fn read(record: &'static Record, blocks: &'static [u8]) -> Self {
        let (front, written) = (record.front.load(Relaxed), record.written.load(Relaxed));
        // The peer may have acknowledged the FIN as well.
        let length = distance((front >> 32) as u32, written);
        let start = written.wrapping_sub(length as u32);
        let block = record.block.load(Relaxed);
        let (offset, size) = (block & !Record::SIZE_BITS, 1 << (block & Record::SIZE_BITS));
        let ring = blocks.get(offset as usize..).and_then(|it| it.get(..size));
        let mut addresses = [[0; 16]; 2];
        let words = addresses.as_flattened_mut().as_chunks_mut().0.iter_mut();
        for (bytes, word) in words.zip(record.addresses.as_flattened()) {
            *bytes = word.load(Relaxed).to_ne_bytes();
        }
        Self {
            record,
            addresses,
            start,
            length,
            sent: distance(start, record.sent.load(Relaxed)).min(length + 1),
            ring: ring.filter(|_| block != 0).unwrap_or_default(),
            head: front as u32 as usize,
        }
    }

    pub(crate) fn get(&self, field: impl FnOnce(&Record) -> &AtomicU32) -> u32 {
        field(self.record).load(Relaxed)
    }

    pub(crate) fn has(&self, flag: u32) -> bool {
        self.get(|it| &it.flags) & flag != 0
    }

    /// False if its bytes have died with the process. A FIN would then tell a lie.
    pub(crate) fn is_whole(&self) -> bool {
        self.length <= self.ring.len()
    }

    /// Whether Linux would end it with a reset.
    pub(crate) fn resets(&self) -> bool {
        self.has(Record::RESETS) || self.get(|it| &it.unread) > 0 || !self.is_whole()
    }

    /// The peer's next sequence number.
    pub(crate) fn expected(&self) -> u32 {
        (self.get(|it| &it.received)).wrapping_add(self.has(Record::FIN_RECEIVED).into())
    }

    pub(crate) fn timestamp(&self) -> Option<u32> {
        let offset = self.get(|it| &it.timestamp_offset);
        (self.has(Record::TIMESTAMPS)).then(|| (linux::now() as u32).wrapping_add(offset))
    }

    /// The bytes from `position` on, as far as `end` or the end of the ring. It must be whole.
    pub(crate) fn bytes(&self, position: usize, end: usize) -> &'static [u8] {
        let index = (self.head + position) & self.ring.len().wrapping_sub(1);
        let straight = self.ring.get(index..).unwrap_or_default();
        &straight[..straight.len().min(end.saturating_sub(position))]
    }

    pub(crate) fn is_ipv4(&self) -> bool {
        self.addresses[PEER].starts_with(&MAPPED_PREFIX)
    }

    pub(crate) fn address(&self, end: usize) -> &[u8] {
        &self.addresses[end][if self.is_ipv4() { 12 } else { 0 }..]
    }

    pub(crate) fn port(&self, end: usize) -> [u8; 2] {
        (self.get(|it| &it.ports[end]) as u16).to_be_bytes()
    }

    fn family(&self) -> u16 {
        if self.is_ipv4() { AF_INET } else { AF_INET6 }
    }

    /// One end's address, with this port.
    pub(crate) fn name(&self, end: usize, port: [u8; 2]) -> Name {
        let (mut name, address) = ([0; _], self.address(end));
        name[..2].copy_from_slice(&self.family().to_ne_bytes());
        name[2..4].copy_from_slice(&port);
        name[if self.is_ipv4() { 4 } else { 8 }..][..address.len()].copy_from_slice(address);
        name
    }

    /// Whether that end has this name, as a socket of either family gives it.
    pub(crate) fn is_named(&self, end: usize, name: &Name) -> bool {
        let has_address = match name[..2] == AF_INET.to_ne_bytes() {
            true => name[4..8] == *self.address(end),
            false => name[8..24] == self.addresses[end],
        };
        has_address && name[2..4] == self.port(end)
    }

    /// A socket whose packets leave as the connection's did, unless they are to go `hops` at most.
    pub(crate) fn socket(&self, kind: usize, hops: Option<u32>) -> Result<Socket, Errno> {
        let socket = Socket::new(self.family(), kind, socket::TCP)?;
        let [tos, ttl] = match self.is_ipv4() {
            true => IPV4_OPTIONS,
            false => IPV6_OPTIONS,
        };
        let _ = socket.set(tos, self.get(|it| &it.tos));
        let _ = socket.set(ttl, hops.unwrap_or(self.get(|it| &it.ttl)));
        match self.get(|it| &it.interface) {
            0 => Ok(socket),
            index => socket.set(socket::INTERFACE, index).map(|()| socket),
        }
    }
}
