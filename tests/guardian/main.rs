//! A process that is killed, and one that drops root.

mod death;
mod discretion;
mod privileges;
mod scene;
mod stress;
mod subject;

use std::env;
use std::process::ExitCode;

use libtest_mimic::Trial;
use sidewire_tests::{drivers, prepare_suite};

/// A module's tests, each beside its name. Each takes a driver's name.
macro_rules! cases {
    ($($test:ident),* $(,)?) => {
        pub(crate) const CASES: &[(&str, fn(&str))] =
            &[$((concat!(module_path!(), "::", stringify!($test)), $test)),*];
    };
}
use cases;

fn main() -> ExitCode {
    match &env::args().collect::<Vec<_>>()[1..] {
        [mark, ..] if mark == subject::MARK => return subject::main(),
        [mark, rest @ ..] if mark == stress::MARK => stress::writer(rest),
        _ => {}
    }
    let arguments = prepare_suite();
    let trials = drivers().into_iter().flat_map(trials).collect();
    libtest_mimic::run(&arguments, trials).exit_code()
}

fn trials(driver: String) -> impl Iterator<Item = Trial> {
    let cases = [
        death::CASES,
        discretion::CASES,
        privileges::CASES,
        stress::CASES,
    ]
    .concat();
    cases.into_iter().map(move |(path, test)| {
        let driver = driver.clone();
        Trial::test(path.replacen(module_path!(), &driver, 1), move || {
            test(&driver);
            Ok(())
        })
    })
}
