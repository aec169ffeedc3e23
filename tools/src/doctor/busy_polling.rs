//! Whether the NICs that `xdp` would poll hold their interrupts back meanwhile.

use std::fs;
use std::path::Path;

use sidewire_host::Interface;

use super::report::Finding;

const ADVISED_DEFERRALS: u64 = 2;
const ADVISED_NANOSECONDS: u64 = 50_000;
/// A frame for a sleeping program, or for the kernel, may wait so long.
const LONGEST_NANOSECONDS: u64 = 1_000_000;

/// `class` is `/sys/class/net`. The finding is that of the first interface with something to change.
pub(super) fn check(class: &Path, polled: &[&Interface]) -> Finding {
    let names: Vec<_> = polled.iter().map(|it| it.name.as_str()).collect();
    (polled.iter().find_map(|it| objection(class, it))).unwrap_or_else(|| match names[..] {
        [] => Finding::ok("no interface gets the xdp driver, which alone needs it"),
        _ => Finding::ok(format!("interrupts are deferred on {}", names.join(", "))),
    })
}

fn objection(class: &Path, interface: &Interface) -> Option<Finding> {
    let (name, folder) = (&interface.name, class.join(&interface.name));
    let number = |file| {
        fs::read_to_string(folder.join(file))
            .ok()?
            .trim()
            .parse::<u64>()
            .ok()
    };
    let fix = format!(
        "echo {ADVISED_DEFERRALS} >{0}/napi_defer_hard_irqs; echo {ADVISED_NANOSECONDS} >{0}/gro_flush_timeout",
        folder.display()
    );
    // sysfs shows the network namespace in which it was mounted.
    let is_ours = number("ifindex") == Some(interface.index.into());
    let settings = number("napi_defer_hard_irqs").zip(number("gro_flush_timeout"));
    Some(match settings.filter(|_| is_ours) {
        None => Finding::note(
            format!("the settings of {name} cannot be read"),
            "mount sysfs in this network namespace, as `ip netns exec` does",
        ),
        Some((0, _) | (_, 0)) => Finding::note(
            format!("{name} goes on interrupting while it is polled"),
            fix,
        ),
        Some((_, timeout)) if timeout > LONGEST_NANOSECONDS => Finding::warning(
            format!(
                "a frame on {name} may wait {} µs while nobody polls its queue",
                timeout / 1000
            ),
            fix,
        ),
        Some(_) => return None,
    })
}

#[cfg(test)]
mod tests {
    use sidewire_host::InterfaceKind;

    use super::super::report::Status;
    use super::*;

    #[test]
    fn both_settings_are_needed_and_the_timeout_must_be_short() {
        let interface = Interface {
            index: 7,
            name: "nic0".into(),
            mac: [2; 6],
            mtu: 1500,
            up: true,
            carrier: true,
            kind: InterfaceKind::Physical,
            master: None,
            addresses: Vec::new(),
            has_xdp_program: false,
        };
        let class = tempfile::tempdir().unwrap();
        let folder = class.path().join("nic0");
        fs::create_dir(&folder).unwrap();
        let finding = |values: [u64; 3]| {
            let files = ["ifindex", "napi_defer_hard_irqs", "gro_flush_timeout"];
            for (file, value) in files.into_iter().zip(values) {
                fs::write(folder.join(file), format!("{value}\n")).unwrap();
            }
            check(class.path(), &[&interface])
        };
        assert_eq!(finding([7, 2, 50_000]).status, Status::Ok);
        for unset in [[7, 0, 50_000], [7, 2, 0]] {
            let fix = finding(unset).fix.unwrap();
            assert!(fix.contains("nic0/napi_defer_hard_irqs"), "{fix}");
        }
        assert_eq!(finding([7, 2, 20_000_000]).status, Status::Warning);
        assert!(finding([8, 2, 50_000]).detail.contains("cannot be read"));
    }
}
