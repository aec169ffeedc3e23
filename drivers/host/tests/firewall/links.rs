//! `rp_filter`, qdiscs, tc filters and tcx programs.

use std::os::fd::{AsRawFd, FromRawFd, OwnedFd};

use rustix::thread::{CapabilitySet, capabilities, set_capabilities};

use super::*;

#[test]
fn rp_filter_is_the_higher_of_two_settings() {
    let mut fixture = Fixture::new();
    assert!(!fixture.rules().apply_to(&fixture.eth0));
    for (all, own, passes) in [
        (1, 0, [true, false, false]),
        (0, 1, [true, false, false]),
        (1, 2, [true, true, false]),
        (0, 0, [true, true, true]),
    ] {
        set_rp_filter("all", all);
        set_rp_filter("eth0", own);
        assert!(fixture.watcher.take_notices());
        let rules = fixture.rules();
        assert_eq!(rules.apply_to(&fixture.eth0), all + own > 0);
        let passing = |ipv6| {
            [WayBack::Same, WayBack::Elsewhere, WayBack::Unroutable].map(|way| {
                let packets = fixture.packets(Transport::Udp, ipv6, Direction::Inbound(way));
                rules.judge(&packets).is_ok()
            })
        };
        assert_eq!((passing(false), passing(true)), (passes, [true; 3]));
    }
}

#[test]
fn shaping_qdiscs_and_filters_object_in_their_direction() {
    const FILTER: &str = "u32 match u32 0 0 classid 1:1";
    for (qdisc, filter, inbound, outbound) in [
        ("root pfifo", "", "ok", "ok"),
        ("root pfifo limit 0", "", "ok", "eth0 has a pfifo qdisc"),
        (
            "root tbf rate 1mbit burst 10k limit 10k",
            "",
            "ok",
            "eth0 has a tbf qdisc",
        ),
        ("root htb", "", "ok", "eth0 has an htb qdisc"),
        ("clsact", "", "ok", "ok"),
        ("clsact", "dev eth0 ingress", "tc filter on ingress", "ok"),
        ("clsact", "dev eth0 egress", "ok", "tc filter on egress"),
        ("ingress", "dev eth0 parent ffff:", "tc filter", "ok"),
        ("egress_block 7 clsact", "block 7", "ok", "tc filter"),
    ] {
        let mut fixture = Fixture::new();
        run(&format!("tc qdisc add dev eth0 {qdisc}"));
        assert!(fixture.watcher.take_notices());
        if !filter.is_empty() {
            run(&format!("tc filter add {filter} {FILTER}"));
            assert!(fixture.watcher.take_notices());
        }
        let rules = fixture.rules();
        assert_eq!(
            rules.apply_to(&fixture.eth0),
            [inbound, outbound] != ["ok"; 2]
        );
        expect(rules.judge(&fixture.tcp(IN)), inbound, qdisc);
        expect(rules.judge(&fixture.tcp(OUT)), outbound, qdisc);
    }
}

#[test]
fn a_macvlan_inherits_from_the_interface_below() {
    let mut fixture = Fixture::new();
    run("ip link add link eth0 name upper type macvlan");
    assert!(fixture.watcher.take_notices());
    run("tc qdisc add dev eth0 root htb");
    let rules = fixture.load(
        "table netdev t { chain c { type filter hook ingress device eth0 priority 0; drop; }; }",
    );
    fixture.eth0 = interface("upper");
    expect(
        rules.judge(&fixture.tcp(IN)),
        "eth0, below its macvlan",
        "chain",
    );
    expect(
        rules.judge(&fixture.tcp(OUT)),
        "eth0 has an htb qdisc",
        "qdisc",
    );
}

#[test]
fn priority_may_have_an_effect_below_a_macvlan_that_is_not_on_a_plain_interface() {
    let mut fixture = Fixture::new();
    run("ip link add br0 type bridge");
    run("ip link add link br0 name bridged type macvlan");
    run("ip link add link eth0 name plain type macvlan");
    let rules = fixture.rules();
    let has_effect = |name| rules.effect_of_priority(&interface(name)).is_some();
    assert_eq!(
        ["eth0", "plain", "bridged"].map(has_effect),
        [false, false, true]
    );
}

/// Makes a `bpf` call that returns a descriptor.
fn bpf(command: i32, attributes: &[u64]) -> std::io::Result<OwnedFd> {
    let (address, size) = (attributes.as_ptr(), size_of_val(attributes));
    // SAFETY: the callers' commands only read the attributes and what they point to.
    match unsafe { libc::syscall(libc::SYS_bpf, command, address, size) } {
        -1 => Err(std::io::Error::last_os_error()),
        // SAFETY: the descriptor is new.
        fd => Ok(unsafe { OwnedFd::from_raw_fd(fd as i32) }),
    }
}

/// A program that passes everything, for as long as the result lives.
fn attach_on_ingress(interface: u32) -> OwnedFd {
    const PROG_LOAD: i32 = 5;
    const LINK_CREATE: i32 = 28;
    const CLASSIFIER: u64 = 3;
    const TCX_INGRESS: u64 = 46;
    // `r0 = 0`, then `exit`.
    let code: [u64; 2] = [0xb7, 0x95];
    let load = [
        CLASSIFIER | 2 << 32,
        code.as_ptr() as u64,
        c"MIT".as_ptr() as u64,
    ];
    let program = bpf(PROG_LOAD, &load).expect("CAP_BPF");
    let target = program.as_raw_fd() as u64 | u64::from(interface) << 32;
    bpf(LINK_CREATE, &[target, TCX_INGRESS]).expect("Linux 6.6")
}

#[test]
fn a_tcx_program_whose_name_we_may_not_ask_counts_as_the_hosts() {
    let mut fixture = Fixture::new();
    let _link = attach_on_ingress(fixture.eth0.index);
    let mut fewer = capabilities(None).unwrap();
    fewer.effective -= CapabilitySet::SYS_ADMIN;
    set_capabilities(None, fewer).unwrap();
    let verdict = fixture.rules().judge(&fixture.tcp(IN));
    expect(verdict, "only CAP_SYS_ADMIN could show", "in");
}

#[test]
fn a_tcx_program_is_found_by_polling() {
    let mut fixture = Fixture::new();
    let link = attach_on_ingress(fixture.eth0.index);
    assert!(fixture.watcher.has_unannounced_changes());
    let rules = fixture.rules();
    expect(
        rules.judge(&fixture.tcp(IN)),
        "eth0 has a tcx program",
        "in",
    );
    expect(rules.judge(&fixture.tcp(OUT)), "ok", "out");
    assert!(!fixture.watcher.has_unannounced_changes());
    drop(link);
}

fn set_rp_filter(interface: &str, mode: u8) {
    let path = format!("/proc/sys/net/ipv4/conf/{interface}/rp_filter");
    std::fs::write(path, mode.to_string()).unwrap();
}
