//! The built product against the Linux kernel, as a user meets it.

mod bad_link;
mod connectx;
mod conversation;
mod demo;
mod fallback;
mod faults;
mod firewall;
mod installation;
mod launcher;
mod own_rules;
mod puppet;
mod report;
mod rig;
mod settings;
mod sharing;
mod slow_rules;
mod soak;
mod sockperf;
mod strict;
mod subject;
mod tcp;
mod udp;
mod unwelcome;
mod view;

use std::env;
use std::process::ExitCode;

use libtest_mimic::Trial;
use sidewire_tests::{named_tests as cases, prepare_suite, scratch, tested_drivers};

use rig::Setup;

type Cases<Test> = &'static [(&'static str, Test)];

const ONCE: [Cases<fn()>; 15] = [
    connectx::CASES,
    slow_rules::CASES,
    strict::CASES,
    own_rules::CASES,
    faults::ONCE,
    firewall::ONCE,
    launcher::CASES,
    fallback::CASES,
    installation::CASES,
    demo::CASES,
    settings::CASES,
    view::stat::CASES,
    view::access::CASES,
    view::dump::CASES,
    view::same_host::CASES,
];
const ON_EACH_SETUP: [Cases<fn(&Setup)>; 5] = [
    bad_link::CASES,
    tcp::CASES,
    udp::CASES,
    sockperf::CASES,
    sharing::CASES,
];
/// These run with the offloads on.
const ON_EACH_DRIVER: [Cases<fn(&Setup)>; 4] = [
    faults::ON_EACH_DRIVER,
    firewall::ON_EACH_DRIVER,
    soak::CASES,
    unwelcome::CASES,
];

fn main() -> ExitCode {
    if env::args().nth(1).as_deref() == Some(subject::MARK) {
        return subject::main();
    }
    let arguments = prepare_suite();
    libtest_mimic::run(&arguments, trials()).exit_code()
}

fn trials() -> Vec<Trial> {
    let once = ONCE.concat().into_iter();
    let mut trials: Vec<_> = once.map(|(path, test)| trial(path, "", test)).collect();
    for setup in tested_drivers()
        .iter()
        .flat_map(|driver| Setup::each(driver))
    {
        let more = ON_EACH_DRIVER.iter().filter(|_| setup.offloads);
        let long = (!setup.is_emulated()).then_some(&bad_link::ON_A_LONG_LINK);
        for &(path, test) in ON_EACH_SETUP
            .iter()
            .chain(more)
            .chain(long)
            .copied()
            .flatten()
        {
            let (prefix, setup) = (format!("{setup}::"), setup.clone());
            trials.push(trial(path, &prefix, move || test(&setup)));
        }
    }
    trials
}

fn trial(path: &str, prefix: &str, test: impl FnOnce() + Send + 'static) -> Trial {
    let name = path.replacen(concat!(module_path!(), "::"), prefix, 1);
    Trial::test(name, move || {
        test();
        Ok(())
    })
}
