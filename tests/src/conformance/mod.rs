//! Runs a case on Linux and under sidewire, and compares what the two runs saw. The conformance
//! and hand-over suites write their cases with [`kit`], and make tests of them with [`comparison`].

pub mod case;
pub mod comparison;
pub mod kit;
pub mod proof;
pub mod report;
mod ring_proof;
mod run;
pub mod selection;
mod verdict;

/// The first argument with which a suite is started again, to run one case.
pub const AS_CASE: &str = "--as-case";
