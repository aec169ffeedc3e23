//! CPython's own tests give the same results with the preload as without.
//!
//! They talk over loopback, so this shows that what is not ours passes through untouched.

use crate::scene::{PYTHON, Scene};
use sidewire_tests::{Program, TIME_LIMIT};
use std::collections::BTreeSet;
use std::fs;

crate::tests![test_socket, test_selectors, test_epoll];

fn test_socket() {
    compare("test_socket", 400);
}

fn test_selectors() {
    compare("test_selectors", 60);
}

fn test_epoll() {
    compare("test_epoll", 8);
}

fn compare(suite: &str, least_passed: usize) {
    // VSOCK is not confined to a network namespace.
    let line =
        format!("{PYTHON} -m test --ignore *VSOCK* --verbose3 --junit-xml results.xml {suite}");
    let scenes = [Scene::new(), Scene::new()];
    let runs = [scenes[0].far(&line), scenes[1].near(&line)];
    let [_, output] = runs.map(|run: Program| run.finish_within(5 * TIME_LIMIT));
    let [linux, sidewire] = scenes
        .map(|scene| results(&fs::read_to_string(scene.path("results.xml")).unwrap_or_default()));
    let passed = linux
        .iter()
        .filter(|(_, result)| *result == "passed")
        .count();
    assert!(passed >= least_passed, "only {passed} tests pass on Linux");
    let changed: Vec<_> = sidewire.symmetric_difference(&linux).collect();
    assert!(
        changed.is_empty(),
        "{changed:#?}\n{}{}",
        output.stdout,
        output.stderr
    );
}

/// Each test's name and result, from a JUnit report.
fn results(report: &str) -> BTreeSet<(String, &'static str)> {
    let result = |case: &str| {
        let name = case.split('"').next().unwrap().to_owned();
        let kind = ["error", "failure", "skipped"]
            .into_iter()
            .find(|kind| case.contains(&format!("<{kind}")));
        (name, kind.unwrap_or("passed"))
    };
    report
        .split("<testcase name=\"")
        .skip(1)
        .map(result)
        .collect()
}
