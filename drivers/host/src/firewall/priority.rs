//! Where a socket's priority does more than order the packets that wait in the kernel's qdisc.

use std::path::Path;

use crate::{Interface, InterfaceKind};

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
