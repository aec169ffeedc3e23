//! The driver that each interface would get, and why not a better one.

use sidewire_drivers::{DriverKind, probe, survey};
use sidewire_host::{Ineligible, Interface};

use super::report::{DriverReport, InterfaceReport, Problem};

pub(super) fn examine(interface: &Interface) -> InterfaceReport {
    let mut report = InterfaceReport {
        name: interface.name.clone(),
        kind: interface.kind.name().to_owned(),
        mtu: interface.mtu,
        addresses: interface.addresses.clone(),
        driver: None,
        problem: None,
        drivers: Vec::new(),
    };
    if let Err(reason) = interface.eligibility() {
        report.problem = Some(left_to_the_kernel(&reason));
        return report;
    }
    report.driver = probe(DriverKind::Auto, interface)
        .ok()
        .map(DriverKind::name);
    report.problem = why_silent(interface);
    for (kind, outcome) in survey(interface) {
        report.drivers.push(DriverReport {
            name: kind.name(),
            available: outcome.is_ok() || probe(kind, interface).is_ok(),
            problem: outcome.err().map(|error| Problem::of(&error)),
        });
    }
    report
}

fn left_to_the_kernel(reason: &Ineligible) -> Problem {
    let fix = match reason {
        Ineligible::Vlan => {
            "have the switch send this VLAN untagged, and move the address to the parent interface"
        }
        Ineligible::Bond | Ineligible::Bridge => {
            "give the program a NIC of its own, outside any bond or bridge"
        }
        Ineligible::Enslaved => {
            "release it with `ip link set NAME nomaster`, and give it an address"
        }
        _ => return Problem::of(reason),
    };
    Problem::new(reason.to_string(), fix)
}

fn why_silent(interface: &Interface) -> Option<Problem> {
    let name = &interface.name;
    let (cause, fix) = match interface {
        Interface { up: false, .. } => ("it is down", format!("ip link set {name} up")),
        Interface { carrier: false, .. } => (
            "it has no carrier",
            "check its cable and the other end".into(),
        ),
        _ if interface.addresses.is_empty() => (
            "it has no address",
            format!("ip address add ADDRESS/PREFIX dev {name}"),
        ),
        _ => return None,
    };
    Some(Problem::new(cause, fix))
}

#[cfg(test)]
mod tests {
    use sidewire_host::InterfaceKind;

    use super::*;

    /// The end-to-end tests cannot count on a kernel that has either.
    #[test]
    fn vlans_and_bonds_get_no_driver_here_or_in_the_runtime() {
        for (kind, word) in [(InterfaceKind::Vlan, "VLAN"), (InterfaceKind::Bond, "bond")] {
            let interface = Interface {
                index: u32::MAX,
                name: "stacked0".into(),
                mac: [2; 6],
                mtu: 1500,
                up: true,
                carrier: true,
                kind,
                master: None,
                addresses: Vec::new(),
                has_xdp_program: false,
            };
            let report = examine(&interface);
            let problem = report.problem.unwrap();
            assert!(problem.cause.contains(word) && problem.fix.is_some());
            assert_eq!(report.driver, None);
            for driver in DriverKind::ALL {
                let error = probe(driver, &interface).unwrap_err();
                assert!(error.to_string().contains(word), "{driver}: {error}");
            }
        }
    }
}
