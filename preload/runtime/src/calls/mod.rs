//! The C library's calls, with their own arguments. Here pointers become checked values.
//!
//! # Safety
//! Each `unsafe` function has the contract of the C function that it is named for.
#![expect(clippy::missing_safety_doc, reason = "stated once, above")]

mod accepting;
mod batches;
mod cloning;
mod descriptors;
mod epoll;
mod files;
mod finding;
mod generating;
pub mod numbered;
mod passing;
mod poll;
mod rings;
mod select;
mod sockets;
mod starting;
mod transfers;
mod unseen;
mod warm_up;

pub use accepting::*;
pub use batches::*;
pub use cloning::*;
pub use descriptors::*;
pub use epoll::*;
pub use files::*;
pub use generating::{before_generating, vouching_for_mapping};
pub use passing::{has_control, receive_message};
pub use poll::*;
pub use rings::*;
pub use select::*;
pub use sockets::*;
pub use starting::{is_due_to_start_early, note_unfollowed, start};
pub use transfers::*;
pub use warm_up::has_warm_up_flag;

pub use finding::end_kernel_call;
pub use unseen::{before_unloading, follow_loader, follow_opened_libraries};

pub use crate::borrowing::program::Program;
pub use crate::inline::{note_opening_library, with_objects_loaded};
pub use crate::lifecycle::spawning::{close_in_spawn, offer_to_spawn, spawn, withdraw_from_spawn};
pub use crate::lifecycle::{before_exit, exec, exiting, fork_unannounced, in_child};
pub use crate::privileges::{set_capabilities, set_user};
pub use crate::service::before_thread_exit;
pub use crate::socket::SIOCATMARK;
pub use crate::table::{is_socket, is_tracked};
pub use crate::thread::cancel::{point as cancellation_point, set_cancel_type};
pub use crate::thread::checkers::{has_thread_sanitizer, start_thread_sanitizer};
pub use crate::thread::signals::{sigaction, signal};
pub use crate::thread::stacks::note_stack;
