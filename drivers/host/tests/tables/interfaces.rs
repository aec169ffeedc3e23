use sidewire_host::{Ineligible, InterfaceKind};

use crate::{address, interface, ip, near_host, wait_until};

#[test]
fn a_veth_is_described_in_full() {
    let (lab, host) = near_host();
    let (eth0, expected) = (interface(&host, "eth0"), lab.near.interface());
    assert_eq!((eth0.index, eth0.mac), (expected.index, expected.mac));
    assert_eq!((eth0.mtu, eth0.master), (1500, None));
    assert!(eth0.up && eth0.carrier && !eth0.has_xdp_program);
    assert_eq!(eth0.addresses[0], expected.ipv4);
    assert!(eth0.addresses.contains(&expected.ipv6.into()));

    lab.far.run(|| ip("link set eth0 down"));
    wait_until(|| !interface(&host, "eth0").carrier);
    assert!(interface(&host, "eth0").up);
    ip("link set eth0 down");
    assert!(!interface(&host, "eth0").up);
}

#[test]
fn only_plain_ethernet_is_eligible() {
    let (mut lab, host) = near_host();
    lab.add_link().unwrap();
    ip("link add mac0 link eth0 type macvlan");
    ip("link add br0 type bridge");
    ip("link set eth1 master br0");
    ip("link add vx0 type vxlan id 1 dstport 4789");
    ip("tuntap add tap0 mode tap");
    ip("tuntap add tun0 mode tun");
    let tunnel = |kind: &str| Err(Ineligible::Tunnel(kind.to_owned()));
    for (name, kind, eligibility) in [
        ("lo", "loopback", Err(Ineligible::Loopback)),
        ("eth0", "veth", Ok(())),
        ("eth1", "veth", Err(Ineligible::Enslaved)),
        ("mac0", "macvlan", Ok(())),
        ("br0", "bridge", Err(Ineligible::Bridge)),
        ("vx0", "vxlan", tunnel("vxlan")),
        ("tap0", "tap", Ok(())),
        ("tun0", "tun", tunnel("tun")),
    ] {
        let interface = interface(&host, name);
        assert_eq!(interface.kind.name(), kind);
        assert_eq!(interface.eligibility(), eligibility, "{name}");
    }
}

#[test]
fn only_usable_addresses_are_listed_and_each_once() {
    let (_lab, host) = near_host();
    ip("link add a0 type veth peer name b0");
    ip("address add 198.19.0.1/24 dev a0");
    ip("address add 198.19.0.1/16 dev a0");
    ip("address add 198.19.1.1 peer 198.19.1.2 dev a0");
    ip("address add 239.1.1.1/32 dev a0 autojoin");
    // Without a carrier, duplicate detection never ends.
    std::fs::write("/proc/sys/net/ipv6/conf/a0/accept_dad", "1").unwrap();
    ip("address add 2001:db8:99::1/64 dev a0");
    let expected = ["198.19.0.1", "198.19.1.1"].map(address);
    assert_eq!(interface(&host, "a0").addresses, expected);
}

#[test]
fn a_list_may_span_many_datagrams() {
    let (_lab, host) = near_host();
    for _ in 0..40 {
        ip("link add type veth");
    }
    let interfaces = host.interfaces().unwrap();
    assert!(interfaces.is_sorted_by_key(|interface| interface.index));
    let veths = interfaces.iter().filter(|i| i.kind == InterfaceKind::Veth);
    assert_eq!(veths.count(), 81);
}
