//! Real programs, unmodified, under sidewire and against plain Linux peers.

mod checked;
mod cpython;
mod early;
mod foreign;
mod generators;
mod harmless;
mod iperf3;
mod loading;
mod looked_up;
mod quickfix;
mod redis;
mod runtimes;
mod scene;
mod shared_inline;
mod smol_echo;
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
const BARE_ONLY: [&[Test]; 6] = [
    cpython::TESTS,
    early::TESTS,
    foreign::TESTS,
    generators::TESTS,
    looked_up::TESTS,
    shared_inline::TESTS,
];
/// These run behind the firewall too.
const ON_THE_LINK: [&[Test]; 8] = [
    checked::TESTS,
    harmless::TESTS,
    iperf3::TESTS,
    loading::TESTS,
    quickfix::TESTS,
    redis::TESTS,
    runtimes::TESTS,
    web::TESTS,
];

fn main() -> ExitCode {
    if let [_, mark, role, address] = &env::args().collect::<Vec<_>>()[..]
        && let Some(main) = match mark.as_str() {
            tokio_echo::MARK => Some(tokio_echo::main as fn(&str, _)),
            smol_echo::MARK => Some(smol_echo::main as _),
            _ => None,
        }
    {
        main(role, address.parse().unwrap());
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
    let bare = BARE_ONLY.concat().into_iter().map(|it| trial(it, false));
    let both = ON_THE_LINK.concat().into_iter();
    let both = both.flat_map(|it| [trial(it, false), trial(it, true)]);
    libtest_mimic::run(&arguments, bare.chain(both).collect()).exit_code()
}
