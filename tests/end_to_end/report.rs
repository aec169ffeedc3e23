//! The counts in `sidewire stat --json`.

use sidewire_tests::{Program, stat, wait_until};

/// `map` is `counters`, `drops` or `limits`.
#[track_caller]
pub(crate) fn count(subject: &Program, map: &str, name: &str) -> u64 {
    let report = stat(subject.process.id());
    (report[map][name].as_u64()).unwrap_or_else(|| panic!("no {name} in {map}: {report}"))
}

#[track_caller]
pub(crate) fn wait_for_count(subject: &Program, map: &str, name: &str, least: u64) {
    let what = format!("{name} reaches {least}");
    wait_until(&what, || count(subject, map, name) >= least);
}
