//! Real programs, unmodified, under sidewire and against plain Linux peers.

mod cpython;
mod harmless;
mod iperf3;
mod quickfix;
mod redis;
mod runtimes;
mod scene;
mod tokio_echo;
mod web;

use libtest_mimic::{Arguments, Trial};
use std::env;
use std::process::ExitCode;

/// A module's tests, each beside its name.
macro_rules! tests {
    ($($test:ident),* $(,)?) => {
        pub(crate) const TESTS: &[crate::Test] =
            &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}
use tests;

type Test = (&'static str, fn());

/// CPython's tests come first: they take longest, and mostly sleep.
const MODULES: [&[Test]; 7] = [
    cpython::TESTS,
    harmless::TESTS,
    iperf3::TESTS,
    quickfix::TESTS,
    redis::TESTS,
    runtimes::TESTS,
    web::TESTS,
];

fn main() -> ExitCode {
    if let [_, mark, role, address] = &env::args().collect::<Vec<_>>()[..]
        && mark == tokio_echo::MARK
    {
        tokio_echo::main(role, address.parse().unwrap());
        return ExitCode::SUCCESS;
    }
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(3);
    let trial = |(path, test): Test| {
        Trial::test(path.split_once("::").unwrap().1, move || {
            test();
            Ok(())
        })
    };
    libtest_mimic::run(
        &arguments,
        MODULES.concat().into_iter().map(trial).collect(),
    )
    .exit_code()
}
