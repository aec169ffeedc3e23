//! What the host's packet filters will mean under the default, `--firewall obey`.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr, SocketAddr};

use rustix::io::Errno;
use rustix::process::{getegid, geteuid};
use sidewire_host::Interface;
use sidewire_host::firewall::{
    Direction, Flow, LARGEST_RULESET, Objection, Packets, Rules, Tracking, Transport, Watcher,
    WayBack,
};

use super::report::{Finding, Problem, Status};

/// The sample flows have addresses and ports that no rule is likely to name.
const PEERS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(198, 19, 255, 254)),
    IpAddr::V6(Ipv6Addr::new(0x2001, 2, 0, 0, 0, 0, 0, 0xfffe)),
];
const GROUPS: [IpAddr; 2] = [
    IpAddr::V4(Ipv4Addr::new(239, 77, 77, 77)),
    IpAddr::V6(Ipv6Addr::new(0xff15, 0, 0, 0, 0, 0, 0, 0x7777)),
];
const LOCAL_PORT: u16 = 47_311;
const REMOTE_PORT: u16 = 47_313;
const INBOUND: Direction = Direction::Inbound(WayBack::Same);

pub(super) fn check(interfaces: &[Interface]) -> Finding {
    let rules = match Watcher::open().and_then(|mut watcher| watcher.read()) {
        Ok(rules) => rules,
        Err(errno) => return unreadable(errno),
    };
    let filtered: Vec<_> = (interfaces.iter())
        .filter(|interface| interface.eligibility().is_ok() && rules.apply_to(interface))
        .collect();
    if filtered.is_empty() {
        return Finding::ok("no rules, so flows are accelerated from their first packet");
    }
    let names: Vec<_> = filtered.iter().map(|each| each.name.as_str()).collect();
    let mut finding = Finding::ok(format!(
        "rules, traffic control or rp_filter apply to {}, so the kernel judges each flow's start, \
         and a flow is then accelerated if its later packets are sure to pass unchanged",
        names.join(", ")
    ));
    let mut fixes = Vec::new();
    let problems = filtered.iter().filter_map(|each| examine(&rules, each));
    for (status, problem) in problems.chain(hidden_translation(&rules)) {
        if finding.status != Status::Warning {
            finding.status = status;
        }
        finding.detail += &format!("; {}", problem.cause);
        fixes.extend(problem.fix.filter(|fix| !fixes.contains(fix)));
    }
    finding.fix = (!fixes.is_empty()).then(|| fixes.join("; "));
    finding
}

/// The worst thing that happens to ordinary flows on an interface.
fn examine(rules: &Rules, interface: &Interface) -> Option<(Status, Problem)> {
    let name = &interface.name;
    if let Some(why) = rules.obstacle_on(interface) {
        let problem = Problem::new(
            format!("on {name}, flows stay with the kernel because {why}"),
            "remove it (`tc qdisc`, `tc filter`, `bpftool net` and `bpftool cgroup tree` list \
             them), or bypass it with `--firewall skip`",
        );
        return Some((Status::Warning, problem));
    }
    let first_objection = |judge: fn(&Rules, &Interface, IpAddr) -> Result<(), Objection>| {
        let mut addresses = interface.addresses.iter();
        addresses.find_map(|&address| judge(rules, interface, address).err())
    };
    if let Some(why) = first_objection(judge_connection) {
        let problem = Problem::new(
            format!("on {name}, TCP stays with the kernel because {why}"),
            "accept established flows before that, with `ct state established,related accept` or \
             `-m conntrack --ctstate ESTABLISHED,RELATED -j ACCEPT`",
        );
        return Some((Status::Warning, problem));
    }
    let why = first_objection(judge_feed)?;
    let problem = Problem::new(
        format!(
            "on {name}, a multicast feed that no earlier rule accepts is not accelerated because {why}"
        ),
        "accept the feed's group or port before that, since it never counts as established",
    );
    Some((Status::Note, problem))
}

fn hidden_translation(rules: &Rules) -> Option<(Status, Problem)> {
    let why = rules.hidden_translation()?;
    let problem = Problem::new(
        format!("flows that conntrack does not show stay with the kernel because {why}"),
        "translate in a chain of type nat, and in conntrack's default zone",
    );
    Some((Status::Note, problem))
}

fn judge_connection(rules: &Rules, interface: &Interface, local: IpAddr) -> Result<(), Objection> {
    for direction in [INBOUND, Direction::Outbound] {
        rules.judge(&sample(interface, Transport::Tcp, local, direction))?;
    }
    Ok(())
}

fn judge_feed(rules: &Rules, interface: &Interface, local: IpAddr) -> Result<(), Objection> {
    let group = GROUPS[usize::from(local.is_ipv6())];
    rules.judge(&sample(interface, Transport::Udp, group, INBOUND))
}

fn sample(
    interface: &Interface,
    transport: Transport,
    local: IpAddr,
    direction: Direction,
) -> Packets<'_> {
    let is_connection = transport == Transport::Tcp;
    Packets {
        flow: Flow {
            transport,
            local: SocketAddr::new(local, LOCAL_PORT),
            remote: SocketAddr::new(PEERS[usize::from(local.is_ipv6())], REMOTE_PORT),
        },
        direction,
        interface,
        tracking: Some(Tracking {
            replied: is_connection,
            ours: is_connection,
            expected: false,
            mark: 0,
        }),
        owner: (geteuid().as_raw(), getegid().as_raw()),
    }
}

fn unreadable(errno: Errno) -> Finding {
    let (why, fix) = match errno {
        Errno::PERM => (" without CAP_NET_ADMIN".into(), "grant it"),
        Errno::TOOBIG => (
            format!(", since they exceed {} MiB", LARGEST_RULESET >> 20),
            "give the program a network namespace of its own",
        ),
        errno => (format!(" ({errno})"), "try again"),
    };
    Finding::warning(
        format!("the rules cannot be read{why}, so traffic to other hosts is not accelerated"),
        format!("{fix}, or use `--firewall skip`, with which accelerated traffic bypasses them"),
    )
}
