//! Captures flows, and hides them from the kernel, by one BPF map.
//!
//! The packet socket's filter and a program on the interface's ingress both read the map, so one
//! system call steers a flow. The host's ruleset shows nothing of it, and neither the interface's
//! name nor its address plays a part.

use rustc_hash::FxHashMap;
use rustix::io::Errno;

use super::Rule;
use super::programs::{self, CAPTURE, HIDE};
use super::socket::PacketSocket;
use crate::bpf::{IngressLink, Kind, Map, Program};
use crate::softnic::pattern::{Field, Key};

/// The map's buckets, 16 bytes for each possible entry, are allocated at once.
const CAPACITY: u32 = 1 << 17;

pub(super) struct Classifier {
    _link: IngressLink,
    map: Map<{ Key::LENGTH }>,
    entries: FxHashMap<Key, Uses>,
}

/// How many rules of each sort have one key.
#[derive(Clone, Copy, Default)]
struct Uses {
    shared: usize,
    trapping: usize,
}

impl Uses {
    fn count_of(&mut self, rule: &Rule) -> &mut usize {
        match rule.trap {
            true => &mut self.trapping,
            false => &mut self.shared,
        }
    }

    fn verdict(self) -> Option<u32> {
        match (self.shared, self.trapping) {
            (0, 0) => None,
            (_, 0) => Some(CAPTURE as u32),
            _ => Some((CAPTURE | HIDE) as u32),
        }
    }
}

impl Classifier {
    /// Becomes the socket's filter. `None` without `CAP_BPF` or Linux 6.6, or if the hook is full.
    pub(super) fn open(socket: &PacketSocket, interface: u32) -> Result<Option<Self>, Errno> {
        let held = sidewire_host::capabilities();
        if !(held.bpf && held.net_admin) {
            return Ok(None);
        }
        match Self::attach(socket, interface) {
            Ok(classifier) => Ok(Some(classifier)),
            // That passes, and is no reason to do without for good.
            Err(errno @ (Errno::MFILE | Errno::NFILE)) => Err(errno),
            Err(errno) => {
                tracing::info!(%errno, "softnic hides its flows with nftables, since BPF is refused");
                Ok(None)
            }
        }
    }

    fn attach(socket: &PacketSocket, interface: u32) -> Result<Self, Errno> {
        let (map, verdict) = (Map::hash(CAPACITY)?, Map::per_processor()?);
        let link = IngressLink::new(&programs::hide(&map, &verdict), interface)?;
        let filter = programs::capture(&map, &verdict);
        socket.set_program(&Program::load(&filter, Kind::SocketFilter)?)?;
        Ok(Self {
            _link: link,
            map,
            entries: FxHashMap::default(),
        })
    }

    /// The programs look a frame up as a connection's and as a port's, and in no other way.
    pub(super) fn takes(Rule { pattern, .. }: &Rule) -> bool {
        let has = |field| pattern.mask.has(field);
        let local_end = [
            Field::Protocol,
            Field::DestinationAddress,
            Field::DestinationPort,
        ];
        // A connection's key would be a port's if its remote end were all zeros.
        let is_port = !pattern.names_a_remote_end();
        let is_connection = has(Field::SourcePort) && pattern.value.has(Field::SourceAddress);
        (pattern.is_for_own_mac() || pattern.is_for_a_group())
            && !has(Field::SourceMac)
            && local_end.into_iter().all(has)
            && (is_port || is_connection)
    }

    pub(super) fn insert(&mut self, rule: &Rule) -> Result<(), Errno> {
        self.recount(rule, |count| count + 1)
    }

    pub(super) fn remove(&mut self, rule: &Rule) {
        if let Err(errno) = self.recount(rule, |count| count - 1) {
            tracing::warn!(%errno, "a released flow stays hidden from the kernel");
        }
    }

    fn recount(&mut self, rule: &Rule, change: fn(usize) -> usize) -> Result<(), Errno> {
        let key = rule.pattern.value;
        let mut uses = self.entries.get(&key).copied().unwrap_or_default();
        let count = uses.count_of(rule);
        *count = change(*count);
        if let Some(verdict) = uses.verdict() {
            self.map.insert(key.bytes(), verdict)?;
            self.entries.insert(key, uses);
        } else {
            self.entries.remove(&key);
            self.map.remove(key.bytes())?;
        }
        Ok(())
    }
}
