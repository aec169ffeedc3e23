//! Moves a live connection into and out of a kernel socket, with `TCP_REPAIR`.

mod buffers;
mod clock;
mod enqueue;
mod freeze;
mod info;
mod mode;
mod restore;
mod round_trip;

mod stamps;
#[cfg(test)]
mod tests;
mod tuning;
mod urgent;

pub use buffers::{EnlargedBuffers, can_return_to_tuned, longest_tuned_queue};
pub use enqueue::{AcceptQueue, enqueue, prepare_to_enqueue};
pub use freeze::{SHORT_QUEUE, cover, freeze, freeze_empty};
pub use info::Info;
pub use mode::{hold_port, release_abandoned, thaw};
pub use restore::restore;
pub use round_trip::is_left_to_peer;
pub use stamps::{Numbering, Stamps};
pub use tuning::{can_unfix_buffers, fixed_sizes, hidden_send_buffer};
