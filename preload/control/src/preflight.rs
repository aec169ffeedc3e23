//! Whether anything on this host could be accelerated.

use sidewire_host::firewall::Watcher;
use sidewire_host::{Host, Interface};

use crate::reason::Unavailable;
use crate::settings::Settings;

/// Succeeds if a driver is expected to open on some interface. Opens none.
pub fn preflight(settings: &Settings) -> Result<(), Unavailable> {
    let interfaces = Host::without_changes().and_then(|host| host.interfaces());
    check_interfaces(settings, &interfaces.map_err(Unavailable::Tables)?)?;
    match settings.obeys_firewall() {
        true => Watcher::open().map(drop).map_err(Unavailable::Firewall),
        false => Ok(()),
    }
}

pub fn check_interfaces(settings: &Settings, interfaces: &[Interface]) -> Result<(), Unavailable> {
    let mut first = None;
    for interface in candidates(settings, interfaces)? {
        match sidewire_drivers::probe(settings.driver(), interface) {
            Ok(_) => return Ok(()),
            Err(error) => first = first.or(Some(error)),
        }
    }
    Err(first.map_or(Unavailable::NoInterface, Unavailable::Driver))
}

fn candidates<'a>(
    settings: &Settings,
    interfaces: &'a [Interface],
) -> Result<Vec<&'a Interface>, Unavailable> {
    let eligible = interfaces.iter().filter(|i| i.eligibility().is_ok());
    let Some(name) = settings.interface().map(str::to_owned) else {
        return Ok(eligible.collect());
    };
    let Some(chosen) = interfaces.iter().find(|interface| interface.name == name) else {
        let others: Vec<_> = eligible.map(|interface| interface.name.clone()).collect();
        let others = if others.is_empty() {
            vec!["(none here)".into()]
        } else {
            others
        };
        return Err(Unavailable::UnknownInterface { name, others });
    };
    match chosen.eligibility() {
        Ok(()) => Ok(vec![chosen]),
        Err(reason) => Err(Unavailable::IneligibleInterface { name, reason }),
    }
}
