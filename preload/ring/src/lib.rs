//! A two-way byte stream in memory that is shared with an untrusted peer. It has no I/O and no clock.
//!
//! The stream belongs to a TCP connection, which carries each direction before and after the ring:
//!
//! 1. The reader [invites](End::invite) the writer, who [starts](End::start) and says how many bytes
//!    TCP has had until then.
//! 2. Positions in the ring count from 0. The writer advances the *tail*, and the reader the *head*.
//! 3. Either end [leaves](End::leave). The two agree on one position at which TCP *resumes*, and the
//!    writer sends what follows it again. The reader may go on reading the ring meanwhile, since the
//!    writer may be stopped or dead, and then discards those *duplicates* from TCP.
//!
//! Each end keeps its own copy of what it publishes, and checks each number of the peer's when it
//! reads it. So the peer can spoil the stream's bytes or make it [`Broken`], and nothing else.

#![forbid(unsafe_code)]

mod end;
#[cfg(feature = "fuzzing")]
pub mod fuzzing;
mod memory;

pub use end::{Broken, End, Moved};
pub use memory::{Direction, Memory, Word};
