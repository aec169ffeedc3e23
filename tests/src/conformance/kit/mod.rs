//! What cases are written with. Everything here runs in the case's own process.
//!
//! The socket under test is driven through libc, where the preload sees it. Its peer lives in
//! the same process but in the other host's namespace, and is driven by raw system calls.
//! On rings the peer is in our host's namespace, and is driven through libc too.

#![expect(
    clippy::macro_metavars_in_unsafe,
    reason = "cases pass bad pointers on purpose"
)]
#![expect(clippy::new_without_default, reason = "each `new` opens a descriptor")]

mod address;
mod blocking;
mod descriptor;
mod errno;
mod host;
mod message;
mod outcome;
pub mod raw;
mod readiness;
mod ring;
mod sharing;
mod signal;
mod socket;
mod tap;
mod topology;
pub mod transcript;

pub use libc::*;

pub use self::{
    address::*, blocking::*, descriptor::*, errno::*, host::*, message::*, outcome::*,
    readiness::*, ring::*, sharing::*, signal::*, socket::*, tap::*, topology::*,
};
pub use crate::conformance::case::*;
pub use crate::conformance::report::Carrier;
pub use raw::{HIDDEN, inline_call};
pub use std::ptr::{null, null_mut};
pub use transcript::{differs, expect_warning, reported, see};

/// Runs one case in this process.
pub fn perform(case: &Case, variant: Variant, peer_namespace: &str) {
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
