//! System calls for code that runs inside another program. They pass through none of the functions
//! that sidewire interposes, and the descriptors that they keep stay out of the program's way.

pub mod address;
pub mod ancillary;
pub mod clock;
pub mod closing;
mod descriptor;
pub mod filter;
pub mod kernel;
mod lock;
mod memory_file;
pub mod namespace;
mod owner;
pub mod private;
mod system_call;
pub mod valgrind;

pub use descriptor::{FieldFd, PinnedFd, PrivateFd};
pub use lock::Lock;
pub use memory_file::{check_file_size, memory_file};
pub use owner::Owner;
pub use system_call::{padded, system_call};
