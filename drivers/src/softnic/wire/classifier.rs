//! Captures flows, and hides them from the kernel, by one BPF map.
//!
//! Each packet socket's filter and a program on the interface's ingress both read the map, so one
//! system call steers a flow. The host's ruleset shows nothing of it, and neither the interface's
//! name nor its address plays a part.

use std::os::fd::{AsRawFd, RawFd};

use rustc_hash::FxHashMap;
use rustix::io::Errno;

use super::programs::{self, HIDE, captured_by};
use super::socket::PacketSocket;
use crate::bpf::{IngressLink, Kind, Map, PerProcessor, Program};
use crate::softnic::flow_table::{Action, Rule};
use crate::softnic::pattern::{Field, Key};

/// The map's buckets, 16 bytes for each possible entry, are allocated at once.
const CAPACITY: u32 = 1 << 17;

pub(super) struct Classifier {
    link: IngressLink,
    map: Map<{ Key::LENGTH }>,
    /// Where the programs leave each other their verdict on the frame at hand.
    verdict: PerProcessor,
    /// The rules behind each entry of `map`.
    entries: FxHashMap<Key, Vec<Action>>,
}

impl Classifier {
    /// Becomes the filter of the first wire's socket. `None` without `CAP_BPF` or Linux 6.6, or if the hook is full.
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
        let (map, verdict) = (Map::hash(CAPACITY)?, PerProcessor::new()?);
        let classifier = Self {
            link: IngressLink::new(&programs::hide(&map, &verdict), interface)?,
            map,
            verdict,
            entries: FxHashMap::default(),
        };
        classifier.filter(socket, 0).map(|()| classifier)
    }

    pub(super) fn anchor(&self) -> RawFd {
        self.link.as_raw_fd()
    }

    /// Becomes the filter of this wire's socket.
    pub(super) fn filter(&self, socket: &PacketSocket, wire: u8) -> Result<(), Errno> {
        let filter = programs::capture(&self.map, &self.verdict, wire);
        socket.set_program(&Program::load(&filter, Kind::SocketFilter)?)
    }

    /// The programs look a frame up as a connection's and as a port's, and in no other way. A
    /// connection's rule comes first, whatever its priority.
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
        let key = rule.pattern.value;
        let mut actions = self.entries.get(&key).cloned().unwrap_or_default();
        actions.push(rule.action);
        self.map.insert(key.bytes(), verdict(&actions))?;
        self.entries.insert(key, actions);
        Ok(())
    }

    pub(super) fn remove(&mut self, rule: &Rule) {
        let key = rule.pattern.value;
        let mut actions = self.entries.remove(&key).unwrap_or_default();
        actions.extract_if(.., |it| *it == rule.action).next();
        let result = if actions.is_empty() {
            self.map.remove(key.bytes())
        } else {
            let verdict = verdict(&actions);
            self.entries.insert(key, actions);
            self.map.insert(key.bytes(), verdict)
        };
        if let Err(errno) = result {
            tracing::warn!(%errno, "a released flow stays hidden from the kernel");
        }
    }
}

fn verdict(actions: &[Action]) -> u32 {
    let bits = |action: &Action| captured_by(action.wire) | if action.trap { HIDE } else { 0 };
    actions.iter().fold(0, |all, action| all | bits(action)) as u32
}
