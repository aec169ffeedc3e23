//! The findings, in the shape of the JSON that `docs/drivers.md` describes.

use std::fmt::Display;
use std::net::IpAddr;

use serde::Serialize;

pub(super) const SHARED_MEMORY: &str = "shared_memory";

#[derive(Serialize)]
pub(super) struct Report {
    pub(super) can_accelerate: bool,
    /// Why no interface can be accelerated.
    pub(super) problem: Option<Problem>,
    pub(super) checks: Vec<Check>,
    pub(super) interfaces: Vec<InterfaceReport>,
}

impl Report {
    pub(super) fn has_shared_memory(&self) -> bool {
        let mut checks = self.checks.iter();
        checks.any(|it| it.name == SHARED_MEMORY && it.finding.status == Status::Ok)
    }
}

#[derive(Debug, PartialEq, Serialize)]
pub(super) struct Problem {
    pub(super) cause: String,
    pub(super) fix: Option<String>,
}

impl Problem {
    pub(super) fn new(cause: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            cause: cause.into(),
            fix: Some(fix.into()),
        }
    }

    /// Our errors give the cause, a semicolon, and then the fix.
    pub(super) fn of(error: &impl Display) -> Self {
        let cause = error.to_string();
        match cause.split_once("; ") {
            Some((cause, fix)) => Self::new(cause, fix),
            None => Self { cause, fix: None },
        }
    }
}

/// One property of the host or of this process.
#[derive(Debug, Serialize)]
pub(super) struct Check {
    pub(super) name: &'static str,
    #[serde(flatten)]
    pub(super) finding: Finding,
}

#[derive(Debug, Serialize)]
pub(super) struct Finding {
    pub(super) status: Status,
    pub(super) detail: String,
    pub(super) fix: Option<String>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub(super) enum Status {
    Ok,
    /// Something better is possible.
    Note,
    Warning,
}

impl Finding {
    pub(super) fn ok(detail: impl Into<String>) -> Self {
        Self {
            status: Status::Ok,
            detail: detail.into(),
            fix: None,
        }
    }

    pub(super) fn note(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            status: Status::Note,
            detail: detail.into(),
            fix: Some(fix.into()),
        }
    }

    pub(super) fn warning(detail: impl Into<String>, fix: impl Into<String>) -> Self {
        Self {
            status: Status::Warning,
            ..Self::note(detail, fix)
        }
    }
}

#[derive(Serialize)]
pub(super) struct InterfaceReport {
    pub(super) name: String,
    pub(super) kind: String,
    pub(super) mtu: u32,
    pub(super) addresses: Vec<IpAddr>,
    /// What `auto` would take. Without one, the kernel carries the traffic.
    pub(super) driver: Option<&'static str>,
    /// Why no driver may serve it, or why it has no traffic at the moment.
    pub(super) problem: Option<Problem>,
    /// The candidates of `auto`, best first.
    pub(super) drivers: Vec<DriverReport>,
}

#[derive(Serialize)]
pub(super) struct DriverReport {
    pub(super) name: &'static str,
    /// Whether asking for it with `--driver` is expected to work.
    pub(super) available: bool,
    /// Why `auto` cannot take it.
    pub(super) problem: Option<Problem>,
}
