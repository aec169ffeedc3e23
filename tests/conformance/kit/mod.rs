//! What cases are written with. Everything here runs in the case's own process.
//!
//! The socket under test is driven through libc, where the preload sees it. Its peer lives in
//! the same process but in the other host's namespace, and is driven by raw system calls.

mod address;
mod blocking;
mod descriptor;
mod host;
mod message;
mod outcome;
pub(crate) mod raw;
mod readiness;
mod sharing;
mod signal;
mod socket;
mod tap;
mod topology;
pub(crate) mod transcript;

pub(crate) use libc::*;

pub(crate) use self::{
    address::*, blocking::*, descriptor::*, host::*, message::*, outcome::*, readiness::*,
    sharing::*, signal::*, socket::*, tap::*, topology::*,
};
pub(crate) use crate::case::*;
pub(crate) use crate::report::Carrier;
pub(crate) use raw::inline_call;
pub(crate) use std::ptr::{null, null_mut};
pub(crate) use transcript::{carried_by, differs, expect_warning, see};

/// Runs one case in this process.
pub(crate) fn perform(case: &Case, variant: Variant, peer_namespace: &str) {
    // A panic in one thread must not leave another blocked.
    std::panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        raw::system_call!(SYS_exit_group, 101).unwrap();
    }));
    variant.select();
    transcript::open();
    open_hosts(peer_namespace);
    (case.body)();
    // What the peer sends once this process has gone is the kernel's to answer.
    carried_by(Carrier::Either);
}
