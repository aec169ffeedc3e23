//! What the test suites share: the freshly built product, programs with a time
//! limit, and the proof of bypass. Everything here panics when it fails.
//!
//! ```no_run
//! use std::process::Command;
//! use sidewire_tests::{Program, Protocol, accelerated, assert_bypassed, lab};
//!
//! let lab = lab();
//! let server = Program::start(&lab.near, accelerated("softnic", "redis-server").arg("--protected-mode no"));
//! server.wait_for_port(Protocol::Tcp, 6379);
//! let address = lab.near.ipv4().to_string();
//! Program::start(&lab.far, Command::new("redis-benchmark").args(["-h", &address])).succeed();
//! assert_bypassed(&lab.near, 1000);
//! ```

mod allowance;
mod bypass;
pub mod children;
pub mod conformance;
mod firewall;
mod loss;
mod phantom;
mod processes;
mod product;
mod program;
mod random;
pub mod scratch;
pub mod seccomp;
mod stat;
mod tape;
mod unseen;
mod wiring;

use std::thread::sleep;
use std::time::{Duration, Instant};

use libtest_mimic::Arguments;

pub use allowance::Allowance;
pub use bypass::{assert_bypassed, assert_bypassed_before_exit, assert_bypassed_since, counters};
pub use firewall::{Firewall, GUARDED_PORTS};
pub use loss::Loss;
pub use phantom::Phantom;
pub use processes::{processes_named, status};
pub use product::{
    Product, accelerated, clear_settings, counting_library, lingering, product, sidewire,
    target_folder,
};
pub use program::{Finished, Program, run};
pub use random::{Random, setting};
pub use sidewire_lab::echo::Protocol;
pub use sidewire_lab::{Counters, Host, Lab, Process};
pub use stat::{assert_accelerated, assert_reason, socket, stat};
pub use tape::{TAPE, counts_in, tape_from};
pub use unseen::unseen_call;
pub use wiring::{drivers, is_emulated, lab, lab_for, tested_drivers, uses_real_ports};

/// How long anything may take. It is generous, for a busy machine's sake: it
/// is there to end a hang, not to measure.
pub const TIME_LIMIT: Duration = Duration::from_secs(60);

/// A module's tests, each beside its name.
#[macro_export]
macro_rules! named_tests {
    ($($test:ident),* $(,)?) => {
        &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*]
    };
}

/// Reads a suite's arguments and builds the product. Real ports serve one test at a time.
pub fn prepare_suite() -> Arguments {
    let mut arguments = Arguments::from_args();
    if !arguments.list {
        product();
    }
    if uses_real_ports() {
        arguments.test_threads = Some(1);
    }
    arguments
}

/// Waits for `condition`, at most for [`TIME_LIMIT`].
#[track_caller]
pub fn wait_until(what: &str, condition: impl FnMut() -> bool) {
    assert!(
        holds_within(TIME_LIMIT, condition),
        "gave up waiting until {what}"
    );
}

fn holds_within(limit: Duration, mut condition: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !condition() {
        if start.elapsed() > limit {
            return false;
        }
        sleep(Duration::from_millis(5));
    }
    true
}
