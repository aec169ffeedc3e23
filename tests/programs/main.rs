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
const LOCAL: [&[Test]; 1] = [cpython::TESTS];
/// These use the link, and so run behind the firewall too.
const ON_THE_LINK: [&[Test]; 6] = [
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
    let trial = |(path, test): Test, firewalled| {
        let name = path.split_once("::").unwrap().1;
        let suffix = if firewalled { "::firewalled" } else { "" };
        Trial::test(format!("{name}{suffix}"), move || {
            scene::FIREWALLED.set(firewalled);
            test();
            Ok(())
        })
    };
    let bare = LOCAL.concat().into_iter().map(|it| trial(it, false));
    let both = ON_THE_LINK.concat().into_iter();
    let both = both.flat_map(|it| [trial(it, false), trial(it, true)]);
    libtest_mimic::run(&arguments, bare.chain(both).collect()).exit_code()
}
