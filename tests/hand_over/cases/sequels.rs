//! How cases go on after an `exec`. These are not tests by themselves.

use crate::children::*;
use crate::kit::*;

const EVERY_VARIANT: &[Variant] = &[
    CONNECTIONS[0],
    CONNECTIONS[1],
    CONNECTIONS[2],
    CONNECTIONS[3],
    FAMILIES[2],
];

pub(crate) const CASES: &[Case] = &[
    sequel("cases::sequels::echo", echo),
    sequel("cases::sequels::echo_when_told", echo_when_told),
    sequel("cases::sequels::copy_feed", super::feeds::copy_feed),
    sequel(
        "cases::sequels::wait_on_the_set",
        super::sets::wait_on_the_set,
    ),
    sequel(
        "cases::sequels::add_to_the_set",
        super::sets::add_to_the_set,
    ),
    sequel("cases::sequels::accept_and_echo", accept_and_echo),
    sequel(
        "cases::sequels::keeping_caps",
        super::privileges::keeping_caps,
    ),
    sequel(
        "cases::sequels::unprivileged",
        super::privileges::unprivileged,
    ),
    sequel(
        "cases::sequels::unrepairable",
        super::privileges::unrepairable,
    ),
    sequel("cases::sequels::succeeding", super::privileges::succeeding),
    sequel(
        "cases::sequels::short_of_memory",
        super::returning::short_of_memory,
    ),
];

const fn sequel(path: &'static str, body: fn()) -> Case {
    Case {
        path,
        body,
        variants: EVERY_VARIANT,
    }
}

/// Where a sequel finds the socket that it inherits.
pub(super) const INHERITED: c_int = 9;

/// Leaves at once, so as not to speak to the runner while the case itself does.
fn echo() {
    echo_to_the_end(&Descriptor::own(INHERITED.into()));
    leave_at_once();
}

fn echo_when_told() {
    std::io::stdin().read_line(&mut String::new()).unwrap();
    echo();
}

fn accept_and_echo() {
    echo_to_the_end(&Descriptor::own(INHERITED.into()).accept().unwrap());
    leave_at_once();
}
