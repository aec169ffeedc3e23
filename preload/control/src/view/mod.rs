//! The view from outside: what `sidewire stat`, `top` and `dump` ask a running process, and its
//! answers.

mod capture;
mod channel;
mod client;
mod protocol;
mod reasons_file;
mod report;

pub use capture::{Capture, Direction, Frame};
pub use channel::{Address, Channel, Letter};
pub use client::{Client, ClientError, Recording};
pub use protocol::{Question, answer, socket_name_prefix};
pub use reasons_file::{REASONS_FILE, publish_reason, read_reasons};
pub use report::{
    Device, Fault, Group, KernelFlow, Page, Protocol, Socket, State, Summary, Tcp, Totals, Via,
    totals,
};
