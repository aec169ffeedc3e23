//! Which cases run again on a host with a firewall, and on one with two paths.
//!
//! The tables take a case's name, or a module's with its `::`, and the reason.

use crate::case::{Case, Setting, Variant};
use crate::cases;

type Table = &'static [(&'static str, &'static str)];

/// These do not run behind the firewall, unless their own variants say so.
const NOT_FIREWALLED: Table = &[
    ("firewall::", "each case chooses its own rules"),
    ("multicast::firewall::", "each case chooses its own rules"),
    ("known::", "the differences are stated for a bare host"),
];

/// Behind the firewall the kernel receives for a flow until the program has accepted it, or read
/// its first datagram. In these cases more arrives before that, so only sending is proved.
const READ_LATE: Table = &[];

fn covers(entry: &str, case: &Case) -> bool {
    case.name() == entry || (entry.ends_with("::") && case.name().starts_with(entry))
}

fn lists(table: Table, case: &Case) -> bool {
    table.iter().any(|(entry, _)| covers(entry, case))
}

/// A fault for each entry that names no case.
pub(crate) fn stale_entries() -> Vec<String> {
    let entries = NOT_FIREWALLED.iter().chain(READ_LATE);
    entries
        .filter(|(entry, _)| !cases::all().any(|case| covers(entry, case)))
        .map(|(entry, reason)| format!("no case is {entry} ({reason})"))
        .collect()
}

/// What a case runs in beside its own variants. To save time that is only the first and the last
/// of them, which differ most.
pub(crate) fn further_variants(case: &Case) -> Vec<Variant> {
    let ends = [case.variants.first(), case.variants[1..].last()];
    let on = |setting| ends.into_iter().flatten().map(move |it| it.on(setting));
    let mut variants = Vec::new();
    if !lists(NOT_FIREWALLED, case) {
        let reads_late = lists(READ_LATE, case);
        variants.extend(on(Setting::Firewalled).map(|it| Variant { reads_late, ..it }));
    }
    if covers("host::", case) {
        variants.extend(on(Setting::TwoPaths));
    }
    variants
}
