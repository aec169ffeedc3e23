use std::process::Command;

use sidewire_host::{Change, Neighbour};

use crate::{address, drain, ip, near_host, wait_until};

const FAR: [&str; 2] = ["198.18.0.2", "2001:db8::2"];
const OTHER_MAC: [u8; 6] = [2, 0, 0, 0, 0, 9];

#[test]
fn using_a_neighbour_resolves_it_and_says_so() {
    let (lab, host) = near_host();
    let interface = lab.near.interface().index;
    let neighbour = Some(Neighbour {
        mac: lab.far.interface().mac,
        stale: false,
    });
    for address in FAR.map(address) {
        assert_eq!(host.neighbour(interface, address), Ok(None));
        host.use_neighbour(interface, address).unwrap();
        let resolved = Change::Neighbour {
            interface,
            address,
            neighbour,
        };
        wait_until(|| drain(&host).contains(&resolved));
        assert_eq!(host.neighbour(interface, address), Ok(neighbour));
    }
}

#[test]
fn a_silent_neighbour_has_no_address() {
    let (lab, host) = near_host();
    let (interface, address) = (lab.near.interface().index, address("198.18.0.99"));
    ip("ntable change name arp_cache dev eth0 retrans 20");
    host.use_neighbour(interface, address).unwrap();
    assert_eq!(host.neighbour(interface, address), Ok(None));
    let failed = Change::Neighbour {
        interface,
        address,
        neighbour: None,
    };
    wait_until(|| drain(&host).contains(&failed));
}

#[test]
fn using_a_stale_neighbour_corrects_its_address() {
    let (lab, host) = near_host();
    let interface = lab.near.interface().index;
    ip("ntable change name arp_cache dev eth0 retrans 20 delay_probe 20");
    ip("neighbour add 198.18.0.2 dev eth0 lladdr 02:00:00:00:00:09 nud stale");
    let look_up = || host.neighbour(interface, address(FAR[0])).unwrap();
    let stale = Neighbour {
        mac: OTHER_MAC,
        stale: true,
    };
    assert_eq!(look_up(), Some(stale));
    wait_until(|| {
        host.use_neighbour(interface, address(FAR[0])).unwrap();
        look_up().is_some_and(|neighbour| neighbour.mac == lab.far.interface().mac)
    });
}

#[test]
fn using_a_configured_neighbour_leaves_it_as_it_is() {
    let (lab, host) = near_host();
    let interface = lab.near.interface().index;
    let table = || Command::new("ip").arg("neighbour").output().unwrap().stdout;
    for far in FAR {
        ip(&format!(
            "neighbour add {far} dev eth0 lladdr 02:00:00:00:00:09 nud permanent"
        ));
        let before = table();
        host.use_neighbour(interface, address(far)).unwrap();
        assert_eq!(table(), before);
        let neighbour = host.neighbour(interface, address(far)).unwrap();
        assert_eq!(neighbour.unwrap().mac, OTHER_MAC);
    }
}

#[test]
fn a_deleted_neighbour_is_announced_and_a_proxy_entry_is_not() {
    let (lab, host) = near_host();
    ip("neighbour add 198.18.0.2 dev eth0 lladdr 02:00:00:00:00:09");
    drain(&host);
    ip("neighbour add proxy 198.18.0.50 dev eth0");
    ip("neighbour delete 198.18.0.2 dev eth0");
    let gone = Change::Neighbour {
        interface: lab.near.interface().index,
        address: address(FAR[0]),
        neighbour: None,
    };
    let mut changes = drain(&host);
    changes
        .retain(|change| matches!(change, Change::Neighbour { address, .. } if address.is_ipv4()));
    changes.dedup();
    assert_eq!(changes, [gone]);
}
