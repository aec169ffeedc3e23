//! A command of the kernel's `write` interface, as `<rdma/ib_user_verbs.h>` lays it out.

use crate::bytes::Fields;
use crate::protocol::{CREATE_COMP_CHANNEL, GET_CONTEXT};

const EXTENDED: u32 = 1 << 31;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Verb {
    GetContext,
    QueryDevice,
    QueryPort,
    AllocPd,
    DeallocPd,
    RegMr,
    DeregMr,
    CreateCompChannel,
    CreateCq,
    DestroyCq,
    CreateQp,
    QueryQp,
    ModifyQp,
    DestroyQp,
    CreateFlow,
    DestroyFlow,
}

/// A request and its answer each have a part for the kernel's core and then one for the driver.
pub(crate) struct Command {
    pub(crate) verb: Verb,
    /// Without the headers, or the address of the answer.
    pub(crate) core: Vec<u8>,
    pub(crate) driver: Vec<u8>,
    pub(crate) answer_address: u64,
    pub(crate) core_answer: Vec<u8>,
    pub(crate) driver_answer: Vec<u8>,
}

/// With the lengths of its plain form's core parts. Only the extended form gives them itself.
fn identify(number: u32) -> Option<(Verb, usize, usize)> {
    Some(match number {
        GET_CONTEXT => (Verb::GetContext, 0, 8),
        1 => (Verb::QueryDevice, 0, 176),
        2 => (Verb::QueryPort, 8, 40),
        3 => (Verb::AllocPd, 0, 4),
        4 => (Verb::DeallocPd, 4, 0),
        9 => (Verb::RegMr, 32, 12),
        13 => (Verb::DeregMr, 4, 0),
        CREATE_COMP_CHANNEL => (Verb::CreateCompChannel, 0, 4),
        18 => (Verb::CreateCq, 24, 8),
        20 => (Verb::DestroyCq, 8, 8),
        24 => (Verb::CreateQp, 48, 32),
        25 => (Verb::QueryQp, 8, 128),
        26 => (Verb::ModifyQp, 112, 0),
        27 => (Verb::DestroyQp, 8, 4),
        50 => (Verb::CreateFlow, 0, 0),
        51 => (Verb::DestroyFlow, 0, 0),
        _ => return None,
    })
}

impl Command {
    pub(crate) fn parse(bytes: &[u8]) -> Option<Self> {
        let is_extended = bytes.u32(0) & EXTENDED != 0;
        let (verb, core, core_answer) = identify(bytes.u32(0) & !EXTENDED)?;
        let words = |offset| usize::from(bytes.u16(offset));
        let (start, core, core_answer, driver_answer) = match is_extended {
            true => (24, 8 * words(4), 8 * words(6), 8 * words(18)),
            false if core_answer == 0 => (8, core, 0, 0),
            false => (
                16,
                core,
                core_answer,
                (4 * words(6)).checked_sub(core_answer)?,
            ),
        };
        let (core, driver) = bytes.get(start..)?.split_at_checked(core)?;
        Some(Self {
            verb,
            core: core.to_vec(),
            driver: driver.to_vec(),
            answer_address: bytes.u64(8),
            core_answer: vec![0; core_answer],
            driver_answer: vec![0; driver_answer],
        })
    }
}
