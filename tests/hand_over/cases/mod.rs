//! The cases, by area.

mod adopting;
mod borrowing;
mod deadlines;
mod dying;
mod ending;
mod executing;
mod feeds;
mod old_kernels;
mod privileges;
mod queued;
mod returning;
pub(crate) mod sequels;
mod sets;
mod sharing;
mod spawning;
mod states;
mod time_wait;
mod unsupported;

use crate::case::Case;

pub(crate) fn all() -> impl Iterator<Item = &'static Case> {
    [
        adopting::CASES,
        borrowing::CASES,
        deadlines::CASES,
        dying::CASES,
        feeds::CASES,
        ending::CASES,
        executing::CASES,
        old_kernels::CASES,
        privileges::CASES,
        queued::CASES,
        returning::CASES,
        sets::CASES,
        sharing::CASES,
        spawning::CASES,
        states::CASES,
        time_wait::CASES,
        unsupported::CASES,
    ]
    .into_iter()
    .flatten()
}
