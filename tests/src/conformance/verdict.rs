//! Judging a run under sidewire by the same case's run on Linux.

use super::case::Case;
use super::report::{Carrier, Observation};
use super::ring_proof::Claims;
use super::run::{Run, Stretch};
use std::env;

/// Every way in which a run on Linux is unfit to be the oracle.
pub(crate) fn faults_of_oracle(case: &Case, linux: &Run) -> Vec<String> {
    if let Some(failure) = &linux.failure {
        return vec![format!(
            "on Linux, {failure}\n{}{}",
            last_words(linux),
            linux.stderr
        )];
    }
    let claims = |stretch: &&Stretch| stretch.carrier != Carrier::Either;
    let has_traffic = linux
        .stretches
        .iter()
        .filter(claims)
        .any(|stretch| stretch.counted.kernel_packets() > 0);
    let marks = linux.observations.iter().any(|seen| seen.known.is_some());
    let checks = [
        (!linux.observations.is_empty(), "the case observes nothing"),
        (
            has_traffic,
            "the case has no traffic, so the counters prove nothing",
        ),
        (
            linux.claims.as_ref().is_none_or(Claims::are_complete),
            "no connection is claimed for a ring, or one is closed out of the kit's sight",
        ),
        (
            marks == case.is_known_difference(),
            "`differs!` belongs in each case of `known`, and in no other",
        ),
    ];
    checks
        .iter()
        .filter(|(holds, _)| !holds)
        .map(|(_, fault)| fault.to_string())
        .collect()
}

/// Every way in which the run under sidewire departs from Linux's, or was not accelerated.
pub(crate) fn faults_of_sidewire(linux: &Run, sidewire: &Run) -> Vec<String> {
    let mut faults = differences(linux, sidewire, |seen| seen.known.as_deref());
    match &sidewire.claims {
        Some(claims) => faults.extend(claims.faults()),
        None => faults.extend(wrong_carriers(sidewire)),
    }
    faults.extend(wrong_warnings(sidewire));
    if !faults.is_empty() {
        faults.push(format!("standard error:\n{}", sidewire.stderr));
    }
    faults
}

/// Whether all that is wrong may be that a busy machine kept a full ring's reader waiting, which
/// is cause to leave the ring.
pub(crate) fn may_have_stalled(linux: &Run, sidewire: &Run) -> bool {
    (sidewire.claims.as_ref()).is_some_and(Claims::may_have_stalled)
        && instabilities(linux, sidewire).is_empty()
        && wrong_warnings(sidewire).is_empty()
}

/// Every way in which two runs on Linux differ.
pub(crate) fn instabilities(first: &Run, second: &Run) -> Vec<String> {
    differences(first, second, |_| None)
}

fn differences(linux: &Run, other: &Run, known: fn(&Observation) -> Option<&str>) -> Vec<String> {
    let mut faults = Vec::new();
    for (expected, found) in linux.observations.iter().zip(&other.observations) {
        let Observation { what, value, .. } = expected;
        if *what != found.what {
            faults.push(format!(
                "{what}\n    was next on Linux, but here: {} = {}",
                found.what, found.value
            ));
            break;
        }
        let listed = known(expected).map_or(String::new(), |known| format!("\n    known: {known}"));
        if found.value != known(expected).unwrap_or(value) || known(expected) == Some(value) {
            faults.push(format!(
                "{what}\n    Linux: {value}\n    here:  {}{listed}",
                found.value
            ));
        }
    }
    if let Some(failure) = &other.failure {
        faults.push(format!("{failure}\n{}", last_words(other)));
    } else if linux.observations.len() != other.observations.len() {
        faults.push("the transcripts differ in length".into());
    }
    faults
}

fn wrong_carriers(run: &Run) -> impl Iterator<Item = String> {
    let stretches = run.stretches.iter().enumerate();
    stretches.filter_map(|(index, stretch)| {
        let Stretch {
            carrier,
            counted,
            excess,
        } = stretch;
        match carrier {
            Carrier::Sharing if excess.kernel_carried() == 0 => None,
            Carrier::Sidewire | Carrier::Sharing if excess.kernel_packets() > 0 => Some(format!(
                "stretch {index} was not accelerated, by {} packets: {counted:?}",
                excess.kernel_packets()
            )),
            Carrier::Kernel if counted.kernel_packets() == 0 => {
                Some(format!("stretch {index} did not stay with the kernel"))
            }
            _ => None,
        }
    })
}

fn wrong_warnings(run: &Run) -> Vec<String> {
    if run.expected_warnings.is_empty()
        && !run.stderr.is_empty()
        && env::var_os("SIDEWIRE_LOG").is_none()
    {
        return vec!["standard error is not empty".into()];
    }
    let missing = run
        .expected_warnings
        .iter()
        .filter(|text| !run.stderr.contains(*text));
    missing
        .map(|text| format!("no warning says {text:?}"))
        .collect()
}

fn last_words(run: &Run) -> String {
    let last = run.observations.last();
    last.map_or(String::new(), |seen| {
        format!("    after {} = {}\n", seen.what, seen.value)
    })
}
