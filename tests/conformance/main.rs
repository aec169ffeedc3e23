//! The conformance suite, with Linux as the oracle.
//!
//! A case states no expected values. It runs on the kernel and under sidewire, each time against
//! a kernel peer, and everything that it `see!`s must be equal. The kernel's counters then show
//! that the second run was accelerated. `docs/compatibility.md` says how to run and add cases.

mod cases;
mod hosts;

use case::Case;
use libtest_mimic::{Arguments, Failed, Trial};
use sidewire_tests::conformance::{AS_CASE, case, comparison, kit, proof};
use std::collections::BTreeSet;
use std::env;
use std::process::ExitCode;

/// Cases spend most of their time asleep.
const CASES_AT_ONCE: usize = 8;

fn main() -> ExitCode {
    if let [_, flag, name, variant, peer_namespace] = &env::args().collect::<Vec<_>>()[..]
        && flag == AS_CASE
    {
        let (case, variant) = comparison::find(cases::all(), name, variant);
        kit::perform(case, variant, peer_namespace);
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(CASES_AT_ONCE);
    let _stamping = cases::keep_linux_stamping();
    let mut trials: Vec<_> = comparison::trials(cases::all(), arguments.nocapture).collect();
    for case in cases::all() {
        let variants = hosts::further_variants(case).into_iter();
        trials.extend(variants.map(|it| comparison::trial(case, it, arguments.nocapture)));
    }
    trials.push(Trial::test("exceptions_name_cases", || {
        comparison::passes(hosts::stale_entries())
    }));
    trials.push(Trial::test("proof_fails_without_rings", || {
        let (case, variant) = comparison::find(cases::all(), "streams::vectors", "ipv4_rings");
        comparison::fails_without_rings(case, variant)
    }));
    trials.push(Trial::test(
        "known_differences_are_documented",
        known_differences_are_documented,
    ));
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn known_differences_are_documented() -> Result<(), Failed> {
    let quoted = include_str!("../../docs/compatibility.md").split('`');
    let documented: BTreeSet<_> = quoted.filter(|text| text.starts_with("known::")).collect();
    let marked: BTreeSet<_> = cases::all()
        .filter(|case| case.is_known_difference())
        .map(Case::name)
        .collect();
    let strays = documented.symmetric_difference(&marked);
    comparison::passes(
        strays
            .map(|name| format!("{name} must be both a case and in docs/compatibility.md"))
            .collect(),
    )
}
