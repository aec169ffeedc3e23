//! The case's side of the conversation with the runner.
//!
//! Each line is written at once, so a case that hangs or crashes shows how far it came.

use super::raw::{hidden_copy, system_call};
use crate::conformance::report::Line;
use std::fmt::Debug;
use std::sync::OnceLock;

/// A stream socket, which the runner passes as standard input.
static RUNNER: OnceLock<libc::c_int> = OnceLock::new();

pub fn open() {
    RUNNER.get_or_init(|| hidden_copy(libc::STDIN_FILENO));
}

pub fn tell(line: &Line) {
    let Some(&runner) = RUNNER.get() else {
        panic!("there is no transcript for: {line}");
    };
    let text = format!("{line}\n");
    system_call!(libc::SYS_write, runner, text.as_ptr(), text.len()).unwrap();
}

/// Sends a request, and waits until the runner has carried it out.
pub(super) fn ask(line: &Line) {
    tell(line);
    await_reply();
}

/// A number in this process's `sidewire stat`, as in `/counters/rehearsals` or `/sockets/3/stack`.
pub fn reported(pointer: &str) -> u64 {
    tell(&Line::Stat(pointer.into()));
    let mut number = 0_u64;
    system_call!(libc::SYS_read, *RUNNER.get().unwrap(), &raw mut number, 8).unwrap();
    await_reply();
    number
}

fn await_reply() {
    let mut answer = 0;
    system_call!(libc::SYS_read, *RUNNER.get().unwrap(), &raw mut answer, 1).unwrap();
    assert_eq!(answer, b'\n');
}

/// Says that sidewire must print this text. Without that, it must print nothing.
pub fn expect_warning(text: &str) {
    ask(&Line::Warning(text.into()));
}

pub fn observe(what: &str, value: &dyn Debug) {
    observe_expecting(what, value, None);
}

pub fn observe_expecting(what: &str, value: &dyn Debug, known: Option<&str>) {
    tell(&Line::Observation(
        crate::conformance::report::Observation {
            what: what.split_whitespace().collect::<Vec<_>>().join(" "),
            value: format!("{value:?}"),
            known: known.map(str::to_owned),
        },
    ));
}

/// Records a value, which must be the same under sidewire as on Linux. A label may come first.
#[macro_export]
macro_rules! see {
    ($label:expr, $value:expr) => {
        $crate::conformance::kit::transcript::observe(
            &format!("{}: {:?}: {}", line!(), $label, stringify!($value)),
            &$value,
        )
    };
    ($value:expr) => {
        $crate::conformance::kit::transcript::observe(
            concat!(line!(), ": ", stringify!($value)),
            &$value,
        )
    };
}
pub use see;

/// Records a known difference: sidewire must give the stated value, and Linux another.
#[macro_export]
macro_rules! differs {
    ($value:expr, $under_sidewire:expr) => {
        $crate::conformance::kit::transcript::observe_expecting(
            concat!(line!(), ": ", stringify!($value)),
            &$value,
            Some($under_sidewire),
        )
    };
}
pub use differs;
