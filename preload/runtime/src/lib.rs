//! Linux's socket calls on sidewire's stack and drivers.
//!
//! [`calls`] has the entry points. Each takes a `Section` of the one `Runtime`, which holds the
//! stack, the network, and the program's sockets and epoll sets.

mod audit;
pub mod calls;
mod clock;
mod epoll;
mod events;
#[cfg(feature = "inject-faults")]
pub mod faults;
mod file;
mod hand_over;
mod headroom;
mod heap;
mod inline;
mod lock;
mod log;
mod memory;
mod message;
mod network;
mod outcome;
mod placement;
mod privileges;
mod process;
mod runtime;
mod section;
mod service;
mod shared_count;
mod socket;
mod start;
mod strict;
mod table;
mod thread;
mod uring;
mod view;
mod wait;

pub use heap::Heap;
pub use outcome::{Outcome, Stop};
pub use rustix::io::Errno;
pub use sidewire_sys::system_call;
