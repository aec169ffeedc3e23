//! The host's rules for packets through the loopback interface, as far as the process may read them.

use std::os::fd::{AsRawFd, RawFd};

use libc::{POLLIN, pollfd};
use rustix::io::Errno;
use sidewire_control::{Reason, Unavailable};
use sidewire_host::conntrack::Conntrack;
use sidewire_host::firewall::{Direction, Flow, Packets, Rules, Transport, Watcher, WayBack};
use sidewire_host::{Host, Interface, InterfaceKind};
use sidewire_sys::kernel;

use super::meeting::Ends;

pub(crate) struct Firewall {
    watcher: Watcher,
    rules: Result<Rules, Errno>,
    loopback: Interface,
}

impl Firewall {
    pub(crate) fn open() -> Result<Self, Errno> {
        let mut watcher = Watcher::open_for_loopback()?;
        let mut all = Host::without_changes()?.interfaces()?.into_iter();
        let loopback = all.find(|it| it.kind == InterfaceKind::Loopback);
        Ok(Self {
            rules: watcher.read(),
            watcher,
            loopback: loopback.ok_or(Errno::NODEV)?,
        })
    }

    /// Lists what becomes readable when the rules change.
    pub(crate) fn watch(&self, list: &mut Vec<pollfd>) {
        let descriptors = self.watcher.descriptors();
        list.extend(descriptors.map(|it| kernel::poll_entry(it.as_raw_fd(), POLLIN)));
    }

    /// Reads the rules again if they have changed, and says whether they had. Unless it `is_thorough`,
    /// it misses the changes that the kernel does not announce.
    pub(crate) fn update(&mut self, is_thorough: bool) -> bool {
        let has_changed = self.watcher.take_notices()
            || is_thorough && (self.rules.is_err() || self.watcher.has_unannounced_changes());
        if has_changed {
            self.rules = self.watcher.read();
            // The process has given up its privileges.
            if matches!(self.rules, Err(Errno::PERM))
                && let Ok(unprivileged) = Self::open()
            {
                *self = unprivileged;
            }
        }
        has_changed
    }

    /// Succeeds if the rules are sure to pass the packets of both directions, going out and coming in.
    pub(crate) fn judge(&self, fd: RawFd, ends: &Ends) -> Result<(), Reason> {
        let rules = (self.rules.as_ref()).map_err(|&errno| Unavailable::Firewall(errno))?;
        let flow = Flow::new(Transport::Tcp, (ends.local, ends.remote));
        let look_up = || Conntrack::open()?.entry(&flow);
        let entry = rules.tracks(ends.local.is_ipv6()).then(look_up).transpose();
        let entry = entry
            .map_err(|it| Reason::System("asking conntrack", it))?
            .flatten();
        entry.iter().try_for_each(sidewire_network::check_plain)?;
        let interface = Interface {
            addresses: vec![ends.local.ip(), ends.remote.ip()],
            ..self.loopback.clone()
        };
        let mut packets = Packets {
            flow,
            direction: Direction::Outbound,
            interface: &interface,
            tracking: entry.map(|it| it.tracking),
            owner: kernel::socket_owner(fd).unwrap_or_default(),
        };
        for owner in [packets.owner, (ends.peers_user, Packets::UNKNOWN_GROUP)] {
            packets.owner = owner;
            for direction in [Direction::Outbound, Direction::Inbound(WayBack::Same)] {
                rules.judge(&Packets {
                    direction,
                    ..packets
                })?;
            }
            std::mem::swap(&mut packets.flow.local, &mut packets.flow.remote);
            packets.tracking.iter_mut().for_each(|it| it.ours ^= true);
        }
        Ok(())
    }
}
