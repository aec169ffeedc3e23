use std::net::{IpAddr, UdpSocket};

use rustix::io::Errno;
use sidewire_host::firewall::Transport;
use sidewire_host::{Change, Host, Metrics, Route, RouteKind, RouteQuery, TunedRoute};

use crate::{address, drain, ip, near_host, wait_until};

fn query(destination: &str) -> RouteQuery {
    RouteQuery::to(address(destination))
}

fn route(host: &Host, destination: &str) -> Route {
    host.route(&query(destination)).unwrap()
}

/// The source that `connect` chooses, or its error.
fn connect(destination: IpAddr) -> Result<IpAddr, Errno> {
    let socket = UdpSocket::bind("[::]:0").unwrap();
    let connected = socket.connect((destination, 9));
    connected.map_err(|error| Errno::from_io_error(&error).unwrap())?;
    Ok(socket.local_addr().unwrap().ip().to_canonical())
}

#[test]
fn a_neighbour_is_reached_directly() {
    let (lab, host) = near_host();
    for (destination, source) in [
        ("198.18.0.2", "198.18.0.1"),
        ("::ffff:198.18.0.2", "198.18.0.1"),
        ("2001:db8::2", "2001:db8::1"),
    ] {
        let expected = Route {
            kind: RouteKind::Unicast,
            interface: lab.near.interface().index,
            source: Some(address(source)),
            gateway: None,
            mtu: None,
            metrics: Metrics::default(),
        };
        assert_eq!(route(&host, destination), expected);
    }
}

#[test]
fn gateways_and_metrics_are_reported() {
    let (_lab, host) = near_host();
    for (destination, via) in [
        ("198.19.0.1", "inet 198.18.0.2"),
        ("198.19.0.2", "inet6 2001:db8::2"),
        ("2001:db8:99::1", "inet6 2001:db8::2"),
    ] {
        ip(&format!(
            "route add {destination} via {via} dev eth0 mtu 1400 hoplimit 7"
        ));
        let route = route(&host, destination);
        assert_eq!(route.gateway, via.split(' ').nth(1).map(address));
        assert_eq!(route.mtu, Some(1400));
        let foreign = |limits| route.metrics.foreign(Transport::Udp, limits);
        assert_eq!(
            [foreign([64; 2]), foreign([7; 2])],
            [Some("hoplimit"), None]
        );
    }
}

#[test]
fn each_foreign_metric_is_named_in_a_lookup_a_listing_and_a_notice() {
    let (_lab, host) = near_host();
    let of_tcp = [
        "window 9000",
        "rtt 9ms",
        "rttvar 9ms",
        "ssthresh 9",
        "cwnd 9",
        "advmss 900",
        "reordering 9",
        "initcwnd 9",
        "features ecn",
        "rto_min 9ms",
        "initrwnd 9",
        "quickack 1",
        "congctl reno",
        "congctl lock cubic",
    ];
    for destination in ["198.19.0.1", "2001:db8:99::1"] {
        let lock = address(destination).is_ipv4().then_some("mtu lock");
        let others = [
            ("mtu lock 1400", [lock; 2]),
            ("congctl cubic fastopen_no_cookie 1 mtu 1400", [None; 2]),
        ];
        let table = of_tcp.map(|words| (words, [words.split(' ').next(), None]));
        for (words, expected) in table.into_iter().chain(others) {
            ip(&format!("route add {destination} dev eth0 {words}"));
            let Route {
                metrics, interface, ..
            } = route(&host, destination);
            let names = [Transport::Tcp, Transport::Udp].map(|it| metrics.foreign(it, [64; 2]));
            assert_eq!(names, expected, "{words}");
            let tuned = expected[0].map(|_| TunedRoute {
                interface: Some(interface),
                metrics,
            });
            assert_eq!(host.tuned_routes(), Ok(tuned.into_iter().collect()));
            assert!(drain(&host).contains(&tuned.map_or(Change::Routes, Change::TunedRoute)));
            ip(&format!("route delete {destination}"));
        }
    }
}

#[test]
fn sources_and_errors_are_those_of_connect() {
    let (_lab, host) = near_host();
    ip("address add 198.18.0.77/24 dev eth0");
    for prefix in ["198.19.0.", "2001:db8:99::"] {
        for (last, kind) in ["blackhole", "unreachable", "prohibit", "throw"]
            .into_iter()
            .enumerate()
        {
            ip(&format!("route add {kind} {prefix}{last}"));
        }
    }
    ip("route add 198.19.0.4 via 198.18.0.2 src 198.18.0.77");
    ip("route add 2001:db8:99::4 via 2001:db8::2");
    for prefix in ["198.19.0.", "2001:db8:99::"] {
        for destination in (0..6).map(|last| address(&format!("{prefix}{last}"))) {
            let route = host.route(&RouteQuery::to(destination));
            let source = route.map(|route| route.source.unwrap());
            assert_eq!(source, connect(destination), "{destination}");
        }
    }
}

#[test]
fn every_kind_of_destination_is_told_apart() {
    let (_lab, host) = near_host();
    ip("route add default via 198.18.0.2");
    ip("route add 198.19.0.1 encap ip id 1 dst 198.18.0.2 dev eth0");
    for (destination, kind) in [
        ("198.18.0.1", RouteKind::Local),
        ("127.0.0.1", RouteKind::Local),
        ("0.0.0.0", RouteKind::Local),
        ("2001:db8::1", RouteKind::Local),
        ("::1", RouteKind::Local),
        ("198.18.0.255", RouteKind::Broadcast),
        ("255.255.255.255", RouteKind::Broadcast),
        ("239.1.1.1", RouteKind::Multicast),
        ("ff05::1234", RouteKind::Multicast),
        ("198.19.0.1", RouteKind::Other),
    ] {
        assert_eq!(route(&host, destination).kind, kind, "{destination}");
    }
}

#[test]
fn the_unspecified_ipv6_address_is_this_host() {
    let (_lab, host) = near_host();
    ip("-6 route add default via 2001:db8::2");
    assert_eq!(connect(address("::")), Ok(address("::1")));
    assert_eq!(route(&host, "::").kind, RouteKind::Local);
}

#[test]
fn policy_rules_choose_by_source_mark_and_tos() {
    let (mut lab, host) = near_host();
    let second = lab.add_link().unwrap().near.index;
    for (family, destination, gateways, source) in [
        (
            "-4",
            "198.19.0.1",
            ["198.18.0.2", "198.18.1.2"],
            "198.18.1.1",
        ),
        (
            "-6",
            "2001:db8:99::1",
            ["2001:db8::2", "2001:db8:1::2"],
            "2001:db8:1::1",
        ),
    ] {
        let [usual, special] = gateways;
        ip(&format!("{family} route add default via {usual}"));
        ip(&format!("{family} route add default via {special} table 9"));
        for selector in [&format!("from {source}"), "fwmark 5", "tos 0x10"] {
            ip(&format!("{family} rule add {selector} table 9"));
        }
        let (plain, source) = (query(destination), Some(address(source)));
        assert_eq!(host.route(&plain).unwrap().gateway, Some(address(usual)));
        for query in [
            RouteQuery { source, ..plain },
            RouteQuery { mark: 5, ..plain },
            RouteQuery { tos: 0x12, ..plain },
        ] {
            let route = host.route(&query).unwrap();
            assert_eq!(route.gateway, Some(address(special)), "{query:?}");
            assert_eq!((route.interface, route.source), (second, source));
        }
    }
}

#[test]
fn rules_that_look_at_ports_or_protocols_are_noticed() {
    let (_lab, host) = near_host();
    let has_port_rules = || host.routing_selectors().map(|it| it.ports);
    ip("rule add fwmark 5 table 9");
    assert_eq!(has_port_rules(), Ok(false));
    for family in ["-4", "-6"] {
        for selector in ["dport 443", "sport 1000-2000", "ipproto tcp"] {
            ip(&format!("{family} rule add {selector} table 9"));
            assert_eq!(has_port_rules(), Ok(true), "{family} {selector}");
            ip(&format!("{family} rule delete {selector} table 9"));
        }
    }
    assert_eq!(has_port_rules(), Ok(false));
}

#[test]
fn a_bound_interface_is_kept() {
    let (mut lab, host) = near_host();
    let second = lab.add_link().unwrap().near.index;
    for destination in ["198.18.0.2", "fe80::2"] {
        let query = RouteQuery {
            interface: Some(second),
            ..query(destination)
        };
        assert_eq!(host.route(&query).unwrap().interface, second);
    }
}

#[test]
fn a_source_of_the_other_family_is_refused() {
    let (_lab, host) = near_host();
    let from = |source| RouteQuery {
        source: Some(address(source)),
        ..query("198.18.0.2")
    };
    assert_eq!(host.route(&from("2001:db8::1")), Err(Errno::AFNOSUPPORT));
    assert_eq!(host.route(&from("::")), host.route(&query("198.18.0.2")));
}

#[test]
fn a_learned_path_mtu_is_reported() {
    let (mut lab, host) = near_host();
    lab.add_link().unwrap();
    lab.far.run(|| {
        std::fs::write("/proc/sys/net/ipv4/ip_forward", "1").unwrap();
        ip("route add 198.19.0.1 dev eth1 mtu lock 1300");
    });
    ip("route add 198.19.0.1 via 198.18.0.2");
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.send_to(&[0; 1400], "198.19.0.1:9").unwrap();
    wait_until(|| route(&host, "198.19.0.1").mtu == Some(1300));
}

#[test]
fn ipsec_policies_are_noticed() {
    let (_lab, host) = near_host();
    assert_eq!(host.has_ipsec_policies(), Ok(false));
    ip("xfrm policy add dst 198.18.0.2 dir out action block");
    assert_eq!(host.has_ipsec_policies(), Ok(true));
}
