//! Makes tests of cases: each variant runs on Linux and under sidewire, and the runs are compared.

use super::case::{Case, Setting, Variant};
use super::run::{Run, Stack};
use super::verdict;
use libtest_mimic::{Failed, Trial};
use std::env;

/// When set, the second run is on Linux too: that shows whether a case is deterministic.
const LINUX_ONLY: &str = "TEST_LINUX_ONLY";
/// How often a case runs again because a full ring may have waited for its reader.
const STALLS_FORGIVEN: usize = 2;

pub fn trials(
    cases: impl Iterator<Item = &'static Case>,
    show_transcript: bool,
) -> impl Iterator<Item = Trial> {
    variants_of(cases).map(move |(case, variant)| trial(case, variant, show_transcript))
}

pub fn trial(case: &'static Case, variant: Variant, show_transcript: bool) -> Trial {
    Trial::test(format!("{}::{variant}", case.name()), move || {
        compare(case, variant, show_transcript)
    })
}

pub fn find(
    cases: impl Iterator<Item = &'static Case>,
    name: &str,
    variant: &str,
) -> (&'static Case, Variant) {
    let settings = |own: Variant| {
        [
            own.setting,
            Setting::Firewalled,
            Setting::TwoPaths,
            Setting::Connectx,
            Setting::Rings,
            Setting::OwnAddressRings,
        ]
    };
    variants_of(cases)
        .flat_map(|(case, own)| settings(own).map(|setting| (case, own.on(setting))))
        .find(|(case, other)| case.name() == name && other.to_string() == variant)
        .expect("the case exists")
}

fn variants_of(
    cases: impl Iterator<Item = &'static Case>,
) -> impl Iterator<Item = (&'static Case, Variant)> {
    cases.flat_map(|case| case.variants.iter().map(move |variant| (case, *variant)))
}

fn compare(case: &Case, variant: Variant, show_transcript: bool) -> Result<(), Failed> {
    let linux = Run::of(case, variant, Stack::Linux);
    if show_transcript {
        let lines = linux
            .observations
            .iter()
            .map(|seen| format!("  {} = {}\n", seen.what, seen.value));
        print!(
            "\n{}::{variant} on Linux:\n{}",
            case.name(),
            lines.collect::<String>()
        );
    }
    passes(verdict::faults_of_oracle(case, &linux))?;
    passes(match env::var_os(LINUX_ONLY) {
        Some(_) => verdict::instabilities(&linux, &Run::of(case, variant, Stack::Linux)),
        None => verdict::faults_of_sidewire(&linux, &run_under_sidewire(case, variant, &linux)),
    })
}

fn run_under_sidewire(case: &Case, variant: Variant, linux: &Run) -> Run {
    let run = || Run::of(case, variant, Stack::Sidewire);
    let mut runs = std::iter::repeat_with(run).take(STALLS_FORGIVEN);
    (runs.find(|it| !verdict::may_have_stalled(linux, it))).unwrap_or_else(run)
}

/// Shows that the proof on rings can fail: with `--same-host off` the case must give Linux's
/// results, and the kernel's counters must object.
pub fn fails_without_rings(case: &Case, variant: Variant) -> Result<(), Failed> {
    let [linux, plain] = [Stack::Linux, Stack::WithoutRings].map(|it| Run::of(case, variant, it));
    passes(verdict::faults_of_oracle(case, &linux))?;
    passes(verdict::instabilities(&linux, &plain))?;
    match verdict::faults_of_sidewire(&linux, &plain).first() {
        Some(fault) if fault.starts_with("the kernel carried") => Ok(()),
        other => Err(format!("the counters do not object: {other:?}").into()),
    }
}

pub fn passes(faults: Vec<String>) -> Result<(), Failed> {
    match faults.is_empty() {
        true => Ok(()),
        false => Err(faults.join("\n").into()),
    }
}
