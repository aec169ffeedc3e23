//! Where a socket's priority does more than order the packets that wait in the kernel's qdisc.

use std::path::Path;

use rustix::fs::{Mode, OFlags};
use sidewire_sys::PrivateFd;

use super::cgroup;
use crate::{Interface, InterfaceKind};

/// The map of the process's `net_prio` cgroup, which gives a priority to packets that have none.
#[derive(Debug)]
pub(super) struct PriorityMap(PrivateFd);

impl PriorityMap {
    /// `None` where that controller is not mounted in its usual place.
    pub(super) fn open() -> Option<Self> {
        let mount = "/sys/fs/cgroup/net_prio";
        let own = format!("{mount}{}", cgroup::own_path("net_prio")?);
        // A container may have its own cgroup mounted there.
        Self::at(own.as_ref()).or_else(|| Self::at(mount.as_ref()))
    }

    fn at(folder: &Path) -> Option<Self> {
        let flags = OFlags::RDONLY | OFlags::CLOEXEC;
        let file = rustix::fs::open(folder.join("net_prio.ifpriomap"), flags, Mode::empty());
        file.and_then(PrivateFd::new).ok().map(Self)
    }

    /// Whether it gives one on any interface, which may be the one below a macvlan.
    pub(super) fn is_set(&self) -> bool {
        let (mut text, mut part) = (Vec::new(), [0; 4096]);
        while let Ok(length @ 1..) = rustix::io::pread(&self.0, &mut part, text.len() as u64) {
            text.extend(&part[..length]);
        }
        let text = String::from_utf8_lossy(&text);
        text.lines().any(|line| !line.ends_with(" 0"))
    }
}

/// How the priority may decide a frame's way out of an interface, whose qdiscs are looked at apart.
/// `lower` is the interface below a macvlan, if that is in this network namespace.
pub(super) fn effect_on(interface: &Interface, lower: Option<&Interface>) -> Option<String> {
    use InterfaceKind::*;
    let name = &interface.name;
    match (&interface.kind, lower.map(|it| &it.kind)) {
        (Physical, _) => has_traffic_classes(&Path::new("/sys/class/net").join(name))
            .then(|| format!("{name} has traffic classes")),
        (Macvlan, Some(Physical | Veth | Tap)) => None,
        (Macvlan, _) => Some(format!(
            "{name} is a macvlan whose frames may get a VLAN's priority tag further down"
        )),
        _ => None,
    }
}

/// A driver may set them up for DCB with no qdisc to show it. The classes take the queues in order,
/// so the last queue tells.
fn has_traffic_classes(device: &Path) -> bool {
    let queues = device.join("queues");
    let number = |entry: std::fs::DirEntry| {
        let name = entry.file_name();
        name.to_str()?.strip_prefix("tx-")?.parse::<u32>().ok()
    };
    let entries = std::fs::read_dir(&queues).into_iter().flatten().flatten();
    entries.filter_map(number).max().is_some_and(|last| {
        let class = std::fs::read_to_string(queues.join(format!("tx-{last}/traffic_class")));
        class.is_ok_and(|class| class.trim() != "0")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_priority_map_is_read_afresh() {
        let folder = tempfile::tempdir().unwrap();
        let write = |text| std::fs::write(folder.path().join("net_prio.ifpriomap"), text).unwrap();
        assert!(PriorityMap::at(folder.path()).is_none());
        write("lo 0\n".repeat(2000));
        let map = PriorityMap::at(folder.path()).unwrap();
        assert!(!map.is_set());
        write("lo 0\n".repeat(2000) + "eth0 10\n");
        assert!(map.is_set());
    }

    #[test]
    fn the_last_queue_shows_traffic_classes() {
        let device = tempfile::tempdir().unwrap();
        assert!(!has_traffic_classes(device.path()));
        for (queue, class, expected) in [(0, 0, false), (9, 0, false), (10, 1, true)] {
            let folder = device.path().join(format!("queues/tx-{queue}"));
            std::fs::create_dir_all(&folder).unwrap();
            std::fs::write(folder.join("traffic_class"), format!("{class}\n")).unwrap();
            assert_eq!(has_traffic_classes(device.path()), expected);
        }
    }
}
