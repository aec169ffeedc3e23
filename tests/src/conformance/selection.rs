//! Tables that choose cases for further settings.

use super::case::{Case, Family, Setting, Variant};

/// Each entry has a case's name, or a module's with its `::`, and the reason.
pub type Table = &'static [(&'static str, &'static str)];

pub fn covers(entry: &str, case: &Case) -> bool {
    case.name() == entry || (entry.ends_with("::") && case.name().starts_with(entry))
}

pub fn lists(table: Table, case: &Case) -> bool {
    table.iter().any(|(entry, _)| covers(entry, case))
}

/// A fault for each entry that names no case.
pub fn stale_entries(tables: &[Table], cases: &[&Case]) -> Vec<String> {
    (tables.iter().copied().flatten())
        .filter(|(entry, _)| !cases.iter().any(|case| covers(entry, case)))
        .map(|(entry, reason)| format!("no case is {entry} ({reason})"))
        .collect()
}

/// How a case of a bare host runs on rings: its first variant over loopback, and one of its others
/// over the host's own address, for choice one that accepts, or else IPv6.
pub fn on_rings(case: &Case) -> impl Iterator<Item = Variant> {
    let rank = |it: &&Variant| (it.accepts, it.family == Family::Ipv6);
    let variants = [
        (case.variants.first(), Setting::Rings),
        (
            case.variants[1..].iter().max_by_key(rank),
            Setting::OwnAddressRings,
        ),
    ];
    let bare = |it: &&Variant| it.setting == Setting::Bare;
    (variants.into_iter()).filter_map(move |(it, setting)| Some(it.filter(bare)?.on(setting)))
}
