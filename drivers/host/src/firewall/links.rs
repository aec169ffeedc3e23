//! What filters an interface's packets outside netfilter: `rp_filter`, qdiscs, tc filters and
//! tcx programs.

use std::collections::BTreeMap;
use std::sync::Arc;

use libc::{
    IFLA_LINK, IFLA_LINK_NETNSID, RTM_DELNETCONF, RTM_GETLINK, RTM_GETNETCONF, RTM_GETQDISC,
    RTM_GETTFILTER, RTM_NEWLINK, RTM_NEWNETCONF, TCA_KIND, TCA_OPTIONS,
};
use rustix::io::Errno;

use super::ruleset::{Hook, Ruleset};
use super::tcx::{Hooks, Owner};
use super::xtables::Structure;
use super::{Direction, Objection, Packets, WayBack, priority};
use crate::interface::parse_link;
use crate::netlink::{Attributes, Message, Request, Socket};
use crate::{Interface, InterfaceKind};

pub(super) const GROUPS: &[u32] = &[
    libc::RTNLGRP_LINK,
    libc::RTNLGRP_TC,
    libc::RTNLGRP_IPV4_NETCONF,
];

/// The size of `struct tcmsg`: a family, an interface, a handle, a parent and one more word.
const TC_HEADER: usize = 20;
const ROOT: u32 = 0xffff_ffff;
/// The parents of the inbound and the outbound filters of a `clsact` qdisc.
const CLSACT_PARENTS: [u32; 2] = [0xffff_fff2, 0xffff_fff3];
const NETCONFA_IFINDEX: u16 = 1;
const NETCONFA_RP_FILTER: u16 = 3;
const ALL_INTERFACES: u32 = u32::MAX;

const INBOUND: usize = 0;
const OUTBOUND: usize = 1;

#[derive(Debug, Default)]
pub(super) struct Links {
    /// By interface, what objects to every inbound packet and to every outbound one.
    obstacles: BTreeMap<u32, [Option<Arc<str>>; 2]>,
    rp_filter: BTreeMap<u32, u32>,
    effects_of_priority: BTreeMap<u32, Arc<str>>,
}

/// An interface that we could accelerate, or the one below such a macvlan.
#[derive(Debug)]
pub(super) struct Watched {
    index: u32,
    up: bool,
    /// `None` if we may not ask.
    tcx: Option<Hooks>,
}

impl Watched {
    pub(super) fn tcx_has_changed(&mut self) -> bool {
        self.tcx.as_mut().is_some_and(Hooks::have_changed)
    }
}

impl Links {
    /// Reads those that we could accelerate, or else only the loopback interface.
    pub(super) fn read(
        socket: &Socket,
        ruleset: &Ruleset,
        is_for_loopback: bool,
    ) -> Result<(Self, Vec<Watched>), Errno> {
        let all = socket.request(&Request::dump(RTM_GETLINK, &[0; 16]), parse_stacked_link)?;
        let all: BTreeMap<_, _> = all.iter().map(|link| (link.0.index, link)).collect();
        let is_wanted = |link: &Interface| match is_for_loopback {
            true => link.kind == InterfaceKind::Loopback,
            false => link.eligibility().is_ok(),
        };
        let usable = || all.values().filter(|link| is_wanted(&link.0));
        let below = |link: &(Interface, Option<u32>)| Some(&all.get(&link.1?)?.0);
        let interfaces: BTreeMap<_, _> = usable()
            .flat_map(|link| [Some(&link.0), below(link)].into_iter().flatten())
            .map(|interface| (interface.index, interface))
            .collect();

        let settings = Request::dump(RTM_GETNETCONF, &[libc::AF_INET as u8]);
        let mut links = Self::default();
        (links.rp_filter).extend(socket.request(&settings, parse_rp_filter)?);
        let qdiscs = Request::dump(RTM_GETQDISC, &[0; TC_HEADER]);
        let qdiscs = match socket.request(&qdiscs, parse_qdisc) {
            Err(Errno::OPNOTSUPP) => Vec::new(),
            qdiscs => qdiscs?,
        };
        for qdisc in qdiscs {
            if let Some(interface) = interfaces.get(&qdisc.interface) {
                links.add_qdisc(socket, interface, &qdisc)?;
            }
        }
        let mut watched = Vec::new();
        for (&index, &interface) in &interfaces {
            let (up, tcx) = (interface.up, Hooks::read(index));
            for (way, owner) in tcx.iter().flat_map(Hooks::owners).enumerate() {
                let doubt = match owner {
                    Owner::Sidewire => continue,
                    Owner::Unknown => ", which only CAP_SYS_ADMIN could show to be sidewire's",
                    Owner::Host => "",
                };
                links.add(
                    index,
                    way,
                    format!("{} has a tcx program{doubt}", interface.name),
                );
            }
            if let Some(effect) = priority::effect_on(interface, below(all[&index])) {
                links.effects_of_priority.insert(index, effect.into());
            }
            watched.push(Watched { index, up, tcx });
        }
        for link in usable() {
            if let Some(lower) = below(link) {
                links.inherit(link.0.index, lower, ruleset);
            }
        }
        Ok((links, watched))
    }

    fn add(&mut self, index: u32, way: usize, cause: impl Into<Arc<str>>) {
        self.obstacles.entry(index).or_default()[way].get_or_insert_with(|| cause.into());
    }

    fn add_qdisc(&mut self, socket: &Socket, on: &Interface, qdisc: &Qdisc) -> Result<(), Errno> {
        let Qdisc { kind, handle, .. } = qdisc;
        let parents: &[(usize, u32)] = match &**kind {
            _ if !qdisc.is_plain => {
                let article = if kind.starts_with(['e', 'h']) {
                    "an"
                } else {
                    "a"
                };
                let cause = format!("{} has {article} {kind} qdisc", on.name);
                self.add(on.index, OUTBOUND, cause);
                &[]
            }
            "mqprio" => {
                let effect = format!("{} has an mqprio qdisc", on.name);
                self.effects_of_priority.insert(on.index, effect.into());
                &[]
            }
            "ingress" => &[(INBOUND, CLSACT_PARENTS[0])],
            "clsact" => &[(INBOUND, CLSACT_PARENTS[0]), (OUTBOUND, CLSACT_PARENTS[1])],
            // Zero names the root, so a child without a handle cannot be given a filter.
            "prio" | "multiq" | "fq_codel" if *handle != 0 || qdisc.is_root => {
                &[(OUTBOUND, *handle)]
            }
            _ => &[],
        };
        for &(way, parent) in parents {
            let header = [0, on.index, 0, parent, 0].map(u32::to_ne_bytes);
            let filters = Request::dump(RTM_GETTFILTER, header.as_flattened());
            if !socket.request(&filters, |_| Some(()))?.is_empty() {
                let side = ["ingress", "egress"][way];
                self.add(
                    on.index,
                    way,
                    format!("{} has a tc filter on {side}", on.name),
                );
            }
        }
        Ok(())
    }

    /// A macvlan's frames also cross the interface below it.
    fn inherit(&mut self, index: u32, lower: &Interface, ruleset: &Ruleset) {
        if let Some(effect) = self.effects_of_priority.get(&lower.index).cloned() {
            self.effects_of_priority.insert(index, effect);
        }
        let causes = self
            .obstacles
            .get(&lower.index)
            .cloned()
            .unwrap_or_default();
        for (cause, (way, hook)) in causes
            .into_iter()
            .zip([(INBOUND, Hook::Ingress), (OUTBOUND, Hook::Egress)])
        {
            let mut bases = ruleset.bases.iter();
            if let Some(cause) = cause {
                self.add(index, way, cause);
            } else if bases.any(|base| base.hook == hook && base.is_on(lower.index, &lower.name)) {
                let cause = format!("{}, below its macvlan, has an nftables chain", lower.name);
                self.add(index, way, cause);
            }
        }
    }

    pub(super) fn apply_to(&self, interface: &Interface) -> bool {
        self.obstacles.contains_key(&interface.index) || self.rp_filter(interface) != 0
    }

    pub(super) fn obstacle_on(&self, interface: &Interface) -> Option<Objection> {
        let mut causes = self.obstacles.get(&interface.index)?.iter().flatten();
        causes.next().cloned().map(Objection::Rule)
    }

    pub(super) fn effect_of_priority(&self, interface: &Interface) -> Option<Objection> {
        let effect = self.effects_of_priority.get(&interface.index);
        effect.cloned().map(Objection::Rule)
    }

    pub(super) fn judge(&self, packets: &Packets<'_>) -> Result<(), Objection> {
        let interface = packets.interface;
        let way = usize::from(packets.direction == Direction::Outbound);
        let causes = self.obstacles.get(&interface.index);
        if let Some(cause) = causes.and_then(|causes| causes[way].clone()) {
            return Err(Objection::Rule(cause));
        }
        let why = match (packets.direction, self.rp_filter(interface)) {
            _ if packets.flow.local.is_ipv6() => return Ok(()),
            (Direction::Inbound(WayBack::Unroutable), 1..) => "has no route",
            (Direction::Inbound(WayBack::Elsewhere), 1) => "is routed by another interface",
            _ => return Ok(()),
        };
        let cause = format!("{} has rp_filter on, and its peer {why}", interface.name);
        Err(Objection::Rule(cause.into()))
    }

    /// 1 is strict, and anything higher is loose.
    fn rp_filter(&self, interface: &Interface) -> u32 {
        let setting = |index| self.rp_filter.get(&index).copied().unwrap_or(0);
        setting(ALL_INTERFACES).max(setting(interface.index))
    }
}

/// An interface gets its default qdisc, unannounced, when it is switched on.
pub(super) fn is_relevant(message: Message<'_>, watched: &[Watched]) -> bool {
    match message.kind {
        RTM_NEWLINK => parse_link(message).is_some_and(|link| {
            match watched.binary_search_by_key(&link.index, |known| known.index) {
                Ok(known) => watched[known].up != link.up,
                Err(_) => link.eligibility().is_ok(),
            }
        }),
        RTM_NEWNETCONF => parse_rp_filter(message).is_some(),
        libc::RTM_DELLINK | RTM_DELNETCONF => false,
        _ => true,
    }
}

/// A link, and for a macvlan the interface below it, if that is in this network namespace.
fn parse_stacked_link(message: Message<'_>) -> Option<(Interface, Option<u32>)> {
    let (link, (_, attributes)) = (parse_link(message)?, message.split::<16>()?);
    let is_here = attributes.bytes(IFLA_LINK_NETNSID).is_none();
    let lower = attributes.u32(IFLA_LINK);
    let lower = lower.filter(|_| is_here && link.kind == InterfaceKind::Macvlan);
    Some((link, lower))
}

fn parse_rp_filter(message: Message<'_>) -> Option<(u32, u32)> {
    let (_, attributes) = message.split::<4>()?;
    (attributes.u32(NETCONFA_IFINDEX)).zip(attributes.u32(NETCONFA_RP_FILTER))
}

pub(super) struct Qdisc {
    interface: u32,
    handle: u32,
    is_root: bool,
    kind: String,
    /// It holds packets back only while the link is busy.
    is_plain: bool,
}

pub(super) fn parse_qdisc(message: Message<'_>) -> Option<Qdisc> {
    const TCA_FQ_FLOW_MAX_RATE: u16 = 7;
    const TCA_MQPRIO_SHAPER: u16 = 2;
    /// The size of `struct tc_mqprio_qopt`, padded. Attributes follow it.
    const MQPRIO_OPTIONS: usize = 84;
    let (header, attributes) = message.split::<TC_HEADER>()?;
    let (header, kind) = (Structure(header), attributes.string(TCA_KIND)?);
    let is_plain = match &*kind {
        "noqueue" | "noop" | "pfifo_fast" | "mq" | "prio" | "multiq" | "fq_codel" => true,
        "ingress" | "clsact" => true,
        // With a limit of zero it drops everything.
        "pfifo" | "bfifo" | "pfifo_head_drop" => attributes.u32(TCA_OPTIONS) != Some(0),
        "fq" => (attributes.nested(TCA_OPTIONS))
            .is_some_and(|options| options.u32(TCA_FQ_FLOW_MAX_RATE) == Some(u32::MAX)),
        "mqprio" => (attributes.bytes(TCA_OPTIONS))
            .and_then(|options| Attributes::new(options.get(MQPRIO_OPTIONS..).unwrap_or_default()))
            .is_some_and(|options| matches!(options.array(TCA_MQPRIO_SHAPER), None | Some([0, 0]))),
        _ => false,
    };
    Some(Qdisc {
        interface: header.u32(4)?,
        handle: header.u32(8)?,
        is_root: header.u32(12)? == ROOT,
        kind,
        is_plain,
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn mqprio_gives_priority_an_effect_and_is_no_obstacle() {
        let socket = Socket::open(None).unwrap();
        let interface = crate::interface::look_up(&socket, 1).unwrap();
        let qdisc = Qdisc {
            interface: 1,
            handle: 1 << 16,
            is_root: true,
            kind: "mqprio".into(),
            is_plain: true,
        };
        let mut links = Links::default();
        links.add_qdisc(&socket, &interface, &qdisc).unwrap();
        let effect = links.effect_of_priority(&interface).unwrap();
        assert_eq!(effect.to_string(), "lo has an mqprio qdisc");
        assert!(!links.apply_to(&interface));

        let rules = super::super::Rules {
            links,
            has_priority: true,
            ..Default::default()
        };
        let obstacle = rules.obstacle_on(&interface).unwrap().to_string();
        assert!(obstacle.contains("net_prio") && rules.apply_to(&interface));
    }
}
