//! The hosts of the lab: making sockets in them, and changing their configuration.

use super::raw::system_call;
use super::transcript::ask;
use super::*;
use crate::conformance::report::Line;
use std::ffi::CString;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::OnceLock;

pub const OURS: Place = place(0, 1);
pub const PEER: Place = place(0, 2);
/// On the first link, but nobody's until a case assigns it.
pub const VACANT: Place = place(0, 77);
/// The ends of the link that [`add_link`] makes.
pub const OURS_SECOND: Place = place(1, 1);
pub const PEER_SECOND: Place = place(1, 2);
/// On no link of ours, and without a route until a case adds one.
pub const REMOTE: Place = place(9, 2);

const fn place(link: u8, host: u8) -> Place {
    Place(
        Ipv4Addr::new(198, 18, link, host),
        Ipv6Addr::new(0x2001, 0xdb8, link as u16, 0, 0, 0, 0, host as u16),
    )
}

#[derive(Clone, Copy)]
pub enum Host {
    Ours,
    Peer,
    /// Exists once [`add_remote_host`] has made it.
    Remote,
}

static NAMESPACES: [OnceLock<Descriptor>; 3] = [const { OnceLock::new() }; 3];

pub(super) fn open_hosts(peer_namespace: &str) {
    NAMESPACES[Host::Ours as usize].get_or_init(current_namespace);
    NAMESPACES[Host::Peer as usize].get_or_init(|| open_hidden(peer_namespace, O_RDONLY));
}

fn current_namespace() -> Descriptor {
    open_hidden("/proc/thread-self/ns/net", O_RDONLY)
}

fn open_hidden(path: &str, flags: c_int) -> Descriptor {
    let path = CString::new(path).unwrap();
    Descriptor::hide(system_call!(SYS_openat, AT_FDCWD, path.as_ptr(), flags).unwrap())
}

/// Reads a file without the preload seeing it.
pub fn read_hidden(path: &str) -> String {
    String::from_utf8(open_hidden(path, O_RDONLY).read_to_end().unwrap().0).unwrap()
}

impl Host {
    fn namespace(self) -> c_int {
        NAMESPACES[self as usize].get().expect("the host exists").fd
    }

    fn namespace_path(self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.namespace())
    }

    pub fn visit<T>(self, work: impl FnOnce() -> T) -> T {
        system_call!(SYS_setns, self.namespace(), CLONE_NEWNET).unwrap();
        let result = work();
        system_call!(SYS_setns, Self::Ours.namespace(), CLONE_NEWNET).unwrap();
        result
    }

    /// A kernel socket that the preload knows nothing of.
    pub fn socket(self, domain: c_int, kind: c_int, protocol: c_int) -> Descriptor {
        Descriptor::hide(
            self.visit(|| system_call!(SYS_socket, domain, kind, protocol))
                .unwrap(),
        )
    }

    pub fn tcp(self) -> Descriptor {
        self.socket(by_version(AF_INET, AF_INET6), SOCK_STREAM, 0)
    }

    pub fn udp(self) -> Descriptor {
        self.socket(by_version(AF_INET, AF_INET6), SOCK_DGRAM, 0)
    }

    /// Runs `ip` for the version of IP on the wire.
    pub fn ip(self, arguments: impl AsRef<str>) {
        self.run(&format!(
            "ip {} {}",
            by_version("-4", "-6"),
            arguments.as_ref()
        ));
    }

    /// Adds a netfilter rule at the `input` or the `output` hook.
    pub fn firewall(self, hook: &str, rule: &str) {
        let chain = format!("add chain inet wall only {{ type filter hook {hook} priority 0 ; }}");
        self.run(&format!(
            "nft add table inet wall ; {chain} ; add rule inet wall only {rule}"
        ));
    }

    pub fn run(self, words: &str) {
        self.run_unheard(words);
        await_announcements_read();
    }

    /// For when a process is stopped, and so reads no announcement.
    pub fn run_unheard(self, words: &str) {
        ask(&Line::Command {
            namespace: self.namespace_path(),
            words: words.into(),
        });
    }

    pub fn add_address(self, place: Place, interface: &str) {
        let (ip, suffix) = (place.ip(), by_version("24", "64 nodad"));
        self.ip(format!("address add {ip}/{suffix} dev {interface}"));
        self.await_local(place);
    }

    /// Gives the host one address on loopback, so that it is reached only through a route.
    pub fn add_inner_address(self, place: Place) {
        self.ip(format!("address add {} dev lo", place.ip()));
        self.await_local(place);
    }

    /// The kernel sets an IPv6 address up in the background.
    fn await_local(self, place: Place) {
        let Place(_, address) = place;
        let route = format!("{:032x} 80 ", address.to_bits());
        let is_local = || {
            self.visit(|| read_hidden("/proc/thread-self/net/ipv6_route"))
                .lines()
                .any(|line| line.starts_with(&route) && line.contains(" 80200001 "))
        };
        eventually(|| by_version(true, false) || is_local());
    }

    pub fn remove_address(self, place: Place, interface: &str) {
        self.ip(format!(
            "address del {}/{} dev {interface}",
            place.ip(),
            by_version(24, 64)
        ));
    }

    /// Writes a setting under `/proc/sys/net`.
    pub fn sysctl(self, name: &str, value: &str) {
        let file = self.visit(|| open_hidden(&format!("/proc/sys/net/{name}"), O_WRONLY));
        file.write(value.as_bytes()).unwrap();
    }
}

/// Joins the two hosts by `eth1` as well.
pub fn add_link() {
    ask(&Line::AddLink);
    await_announcements_read();
}

/// sidewire learns of a change from netlink, on a thread that a busy machine may keep waiting.
fn await_announcements_read() {
    let is_read = |row: &str| {
        matches!(
            row.split_whitespace().collect::<Vec<_>>()[..],
            [_, _, _, "00000000", ..] | [_, _, _, _, "0", ..]
        )
    };
    eventually(|| {
        read_hidden("/proc/thread-self/net/netlink")
            .lines()
            .skip(1)
            .all(is_read)
    });
}

/// Puts [`REMOTE`] on a third host, which ours reaches through the peer over a link of this MTU.
///
/// Only the router's end has that MTU, so the remote host's MSS does not give it away.
pub fn add_remote_host(mtu: u32) {
    let create = || {
        system_call!(SYS_unshare, CLONE_NEWNET).unwrap();
        current_namespace()
    };
    NAMESPACES[Host::Remote as usize].get_or_init(|| Host::Ours.visit(create));
    let router = place(9, 1);
    Host::Remote.sysctl("ipv6/conf/default/accept_dad", "0");
    Host::Peer.sysctl(
        by_version("ipv4/ip_forward", "ipv6/conf/all/forwarding"),
        "1",
    );
    let namespace = Host::Remote.namespace_path();
    Host::Peer.ip(format!(
        "link add far mtu {mtu} index 90 type veth peer name far mtu 1500 netns {namespace}"
    ));
    for host in [Host::Peer, Host::Remote] {
        host.ip("link set far up");
    }
    for (host, place) in [(Host::Peer, router), (Host::Remote, REMOTE)] {
        host.ip("link show far");
        host.add_address(place, "far");
    }
    Host::Remote.ip(format!("route add default via {}", router.ip()));
    Host::Ours.ip(format!("route add {} via {}", REMOTE.ip(), PEER.ip()));
}
