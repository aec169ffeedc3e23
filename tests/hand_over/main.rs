//! Sockets moving between sidewire and the kernel: cases with Linux as the oracle, a stress test,
//! and servers that fork. The cases are written with the conformance suite's kit, and judged alike.

mod cases;
mod causes;
mod children;
mod rings;
mod servers;
mod stress;

use libtest_mimic::{Arguments, Trial};
use sidewire_tests::conformance::{AS_CASE, case, comparison, kit, proof};
use std::env;
use std::process::ExitCode;

/// Cases spend most of their time asleep.
const TESTS_AT_ONCE: usize = 6;

type Test = (&'static str, fn());

fn main() -> ExitCode {
    match &env::args().collect::<Vec<_>>()[1..] {
        [flag, name, variant, peer_namespace] if flag == AS_CASE => {
            let cases = cases::all().chain(cases::sequels::CASES);
            let (case, variant) = comparison::find(cases, name, variant);
            kit::perform(case, variant, peer_namespace);
        }
        [flag, plan @ ..] if flag == stress::AS_SUBJECT => stress::subject::main(plan),
        _ => return run_tests(),
    }
    ExitCode::SUCCESS
}

fn run_tests() -> ExitCode {
    let mut arguments = Arguments::from_args();
    arguments.test_threads.get_or_insert(TESTS_AT_ONCE);
    let comparisons = comparison::trials(cases::all(), arguments.nocapture);
    let on_rings = rings::trials(arguments.nocapture);
    let others = [stress::TESTS, servers::TESTS].into_iter().flatten();
    let others = others.map(|&(name, test)| {
        Trial::test(name, move || {
            test();
            Ok(())
        })
    });
    let trials = comparisons.chain(on_rings).chain(others);
    libtest_mimic::run(&arguments, trials.collect()).exit_code()
}
