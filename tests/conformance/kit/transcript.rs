//! The case's side of the conversation with the runner.
//!
//! Each line is written at once, so a case that hangs or crashes shows how far it came.

use super::descriptor::Descriptor;
use crate::report::{Carrier, Line};
use std::fmt::Debug;
use std::sync::OnceLock;

/// A stream socket, which the runner passes as standard input.
static RUNNER: OnceLock<Descriptor> = OnceLock::new();

pub(crate) fn open() {
    RUNNER.get_or_init(|| Descriptor::hidden_copy(libc::STDIN_FILENO));
}

pub(crate) fn tell(line: &Line) {
    let runner = RUNNER.get().expect("the transcript is open");
    runner.write(format!("{line}\n").as_bytes()).unwrap();
}

/// Sends a request, and waits until the runner has carried it out.
pub(super) fn ask(line: &Line) {
    tell(line);
    assert_eq!(RUNNER.get().unwrap().read(1).unwrap().0, b"\n");
}

/// Says who must carry the traffic from here on, when the case runs under sidewire.
pub(crate) fn carried_by(carrier: Carrier) {
    ask(&Line::Carrier(carrier));
}

/// Says that sidewire must print this text. Without that, it must print nothing.
pub(crate) fn expect_warning(text: &str) {
    ask(&Line::Warning(text.into()));
}

pub(crate) fn observe(what: &str, value: &dyn Debug) {
    observe_expecting(what, value, None);
}

pub(crate) fn observe_expecting(what: &str, value: &dyn Debug, known: Option<&str>) {
    tell(&Line::Observation(crate::report::Observation {
        what: what.split_whitespace().collect::<Vec<_>>().join(" "),
        value: format!("{value:?}"),
        known: known.map(str::to_owned),
    }));
}

/// Records a value, which must be the same under sidewire as on Linux. A label may come first.
macro_rules! see {
    ($label:expr, $value:expr) => {
        $crate::kit::transcript::observe(
            &format!("{}: {:?}: {}", line!(), $label, stringify!($value)),
            &$value,
        )
    };
    ($value:expr) => {
        $crate::kit::transcript::observe(concat!(line!(), ": ", stringify!($value)), &$value)
    };
}
pub(crate) use see;

/// Records a known difference: sidewire must give the stated value, and Linux another.
macro_rules! differs {
    ($value:expr, $under_sidewire:expr) => {
        $crate::kit::transcript::observe_expecting(
            concat!(line!(), ": ", stringify!($value)),
            &$value,
            Some($under_sidewire),
        )
    };
}
pub(crate) use differs;
