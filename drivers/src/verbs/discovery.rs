//! Finding the RDMA port behind a network interface.

use std::net::Ipv6Addr;

use sidewire_host::Interface;

use crate::sysfs;

/// One port of a verbs device.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Port {
    pub(crate) device: String,
    pub(crate) number: u8,
    /// It belongs to an interface below ours that has the same MAC address, as on Azure.
    pub(crate) is_below: bool,
}

impl Port {
    pub(crate) fn new(device: String, number: u8) -> Self {
        Self {
            device,
            number,
            is_below: false,
        }
    }
}

/// The port whose frames are the interface's.
pub(crate) fn find(interface: &Interface) -> Option<Port> {
    find_under("/sys/class", &interface.name, interface.mac)
}

/// The names of all RDMA devices.
pub(crate) fn devices() -> Vec<String> {
    sysfs::names(sysfs::DEVICES)
}

/// The MAC address is checked too, since sysfs may show another network
/// namespace's interface of the same name.
fn find_under(classes: &str, interface: &str, mac: [u8; 6]) -> Option<Port> {
    let own = |name: &str| {
        by_address_table(classes, name, mac).or_else(|| by_shared_function(classes, name, mac))
    };
    own(interface).or_else(|| {
        let links = sysfs::names(&format!("{classes}/net/{interface}"));
        let mut lower = links.iter().filter_map(|it| it.strip_prefix("lower_"));
        let is_below = true;
        lower.find_map(own).map(|port| Port { is_below, ..port })
    })
}

/// A RoCE port's first GID belongs to its own interface. Later ones may belong
/// to the VLANs and macvlans above it.
fn by_address_table(classes: &str, interface: &str, mac: [u8; 6]) -> Option<Port> {
    let devices = sysfs::names(&format!("{classes}/infiniband"));
    devices.into_iter().find_map(|device| {
        let ports = format!("{classes}/infiniband/{device}/ports");
        let owner = |port: &String| sysfs::text(&format!("{ports}/{port}/gid_attrs/ndevs/0"));
        let mut numbers = sysfs::names(&ports).into_iter();
        let number = numbers.find(|port| {
            owner(port).as_deref() == Some(interface)
                && sysfs::number(&format!("{ports}/{port}/gids/0")) == Some(default_gid(mac))
        })?;
        let number = number.parse().ok()?;
        Some(Port::new(device, number))
    })
}

/// The link-local address that a MAC address makes (RFC 4291 appendix A).
fn default_gid([a, b, c, d, e, f]: [u8; 6]) -> Ipv6Addr {
    [
        0xfe,
        0x80,
        0,
        0,
        0,
        0,
        0,
        0,
        a ^ 2,
        b,
        c,
        0xff,
        0xfe,
        d,
        e,
        f,
    ]
    .into()
}

/// With RoCE switched off a ConnectX has no GIDs, but still has raw-packet queue pairs.
fn by_shared_function(classes: &str, interface: &str, mac: [u8; 6]) -> Option<Port> {
    let folder = format!("{classes}/net/{interface}");
    let address = mac.map(|byte| format!("{byte:02x}")).join(":");
    sysfs::text(&format!("{folder}/address")).filter(|found| *found == address)?;
    let device = sysfs::names(&format!("{folder}/device/infiniband")).pop()?;
    let number = sysfs::number::<u8>(&format!("{folder}/dev_port"))?.checked_add(1)?;
    Some(Port::new(device, number))
}

/// Whether the port may have raw-packet queue pairs. Only opening one tells for
/// certain, but the kernel's software devices are known to have none.
pub(crate) fn may_have_raw_packet(port: &Port) -> bool {
    let parent = format!("{}/{}/parent", sysfs::DEVICES, port.device);
    let bus = format!("{}/{}/device/modalias", sysfs::DEVICES, port.device);
    sysfs::text(&parent).is_none() && sysfs::text(&bus).is_some()
}

/// A ConnectX-3's flow rules can neither name IPv6 addresses nor leave the kernel a copy.
pub(crate) fn is_mlx4(port: &Port) -> bool {
    let link = format!("{}/{}/device/driver", sysfs::DEVICES, port.device);
    rustix::fs::readlink(link, Vec::new()).is_ok_and(|it| it.to_bytes().ends_with(b"/mlx4_core"))
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    fn find_among(files: &[(&str, &str)], interface: &str, mac: u8) -> Option<(String, u8)> {
        let root = tempfile::tempdir().unwrap();
        for (path, text) in files {
            let path = root.path().join(path);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, format!("{text}\n")).unwrap();
        }
        find_under(
            root.path().to_str().unwrap(),
            interface,
            [2, 0, 0, 0, 0, mac],
        )
        .map(|port| (port.device, port.number))
    }

    const TWO_CARDS: &[(&str, &str)] = &[
        ("infiniband/mlx4_0/ports/1/gid_attrs/ndevs/0", "eth0"),
        ("infiniband/mlx4_0/ports/2/gid_attrs/ndevs/0", "eth1"),
        ("infiniband/mlx5_0/ports/1/gid_attrs/ndevs/0", "eth2"),
        (
            "infiniband/mlx4_0/ports/2/gids/0",
            "fe80:0000:0000:0000:0000:00ff:fe00:0001",
        ),
        (
            "infiniband/mlx5_0/ports/1/gids/0",
            "fe80:0000:0000:0000:0000:00ff:fe00:0002",
        ),
        ("infiniband/mlx5_0/ports/1/gid_attrs/ndevs/4", "macvlan0"),
    ];

    #[test]
    fn the_first_gid_names_a_ports_interface() {
        assert_eq!(find_among(TWO_CARDS, "eth1", 1), Some(("mlx4_0".into(), 2)));
        assert_eq!(find_among(TWO_CARDS, "eth2", 2), Some(("mlx5_0".into(), 1)));
    }

    #[test]
    fn an_interface_above_the_port_has_none() {
        assert_eq!(find_among(TWO_CARDS, "macvlan0", 3), None);
    }

    #[test]
    fn a_namesake_in_another_namespace_has_none() {
        assert_eq!(find_among(TWO_CARDS, "eth2", 9), None);
    }

    #[test]
    fn without_gids_the_pci_function_tells() {
        let files = [
            ("net/eth0/device/infiniband/mlx5_3/node_type", "1: CA"),
            ("net/eth0/dev_port", "0"),
            ("net/eth0/address", "02:00:00:00:00:0a"),
        ];
        assert_eq!(find_among(&files, "eth0", 10), Some(("mlx5_3".into(), 1)));
        assert_eq!(find_among(&files, "eth0", 9), None);
    }
}
