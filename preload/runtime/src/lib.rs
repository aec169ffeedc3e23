//! Linux's socket calls on sidewire's engines. `docs/architecture.md` has the layers, from the top:
//! [`calls`], `section`, `process`, `shard`, `socket` and `file`.

mod borrowing;
pub mod calls;
mod capabilities;
mod events;
pub mod faults;
mod file;
mod headroom;
mod heap;
mod holders;
mod identity;
mod inline;
mod lifecycle;
mod local;
mod local_calls;
mod memory;
mod message;
mod outcome;
mod placement;
mod privileges;
mod process;
mod section;
mod service;
mod shard;
mod shared_count;
mod sharing;
mod socket;
mod start;
mod table;
mod thread;
mod watch;

pub use heap::Heap;
pub use outcome::{Outcome, Stop};
pub use rustix::io::Errno;
pub use sidewire_sys::system_call;
