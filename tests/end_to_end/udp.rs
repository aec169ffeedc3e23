//! Datagrams between an accelerated program and the kernel.

use sidewire_tests::assert_bypassed;

use crate::conversation::echo_datagrams;
use crate::rig::{Setup, address, dial_datagrams, ready};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn(&Setup)> = cases![every_length_that_fits_a_frame_is_echoed];

fn every_length_that_fits_a_frame_is_echoed(setup: &Setup) {
    const LONGEST: usize = 1500 - 20 - 8;
    let lab = setup.lab();
    let task = format!("echo-datagrams {}", address(&lab.near));
    let _subject = ready(setup.start(&lab.near, &task));
    echo_datagrams(&dial_datagrams(&lab.far, address(&lab.near)), 0..=LONGEST);
    assert_bypassed(&lab.near, 2 * LONGEST as u64);
}
