//! TCP between two processes of one host, which moves to rings in shared memory and back.

mod deaths;
mod end;
mod firewall;
mod guards;
mod mock;
mod moving;
mod process;
mod scene;
mod sharing;
mod staying;
mod stress;
mod subject;

use std::env;
use std::process::ExitCode;

use libtest_mimic::Trial;
use sidewire_tests::prepare_suite;

/// Most tests spend their time asleep.
const TESTS_AT_ONCE: usize = 6;

fn main() -> ExitCode {
    if env::args().nth(1).as_deref() == Some(subject::MARK) {
        subject::main();
        return ExitCode::SUCCESS;
    }
    let mut arguments = prepare_suite();
    arguments.test_threads.get_or_insert(TESTS_AT_ONCE);
    let _folder = (!arguments.list).then(process::install);
    libtest_mimic::run(&arguments, trials()).exit_code()
}

fn trials() -> Vec<Trial> {
    let single = [
        stress::TESTS,
        firewall::TESTS,
        guards::TESTS,
        moving::TESTS,
        staying::TESTS,
        deaths::TESTS,
        sharing::TESTS,
    ];
    let boxed = |(path, test): (&str, fn())| (path.to_owned(), Box::new(test) as scene::Test);
    let tests = single.concat().into_iter().map(boxed);
    let trial = |(path, test): (String, scene::Test)| {
        let name = path.replacen(concat!(module_path!(), "::"), "", 1);
        Trial::test(name, move || {
            test();
            Ok(())
        })
    };
    let tables = deaths::combinations().chain(sharing::combinations());
    tests.chain(tables).map(trial).collect()
}
