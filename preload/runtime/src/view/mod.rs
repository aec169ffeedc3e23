//! The view from outside: what `sidewire stat`, `top` and `dump` learn of a running process.
//!
//! The service thread answers datagrams on an abstract UNIX socket (`window`). A process that has
//! no such thread leaves its reasons in a file in memory instead (`reasons`).

mod access;
mod capture;
mod channel;
mod client;
mod kernel_sockets;
mod protocol;
mod reasons;
mod report;
mod survey;
mod window;

pub(crate) use capture::Capture;
pub use capture::{Direction, Frame};
pub use client::{Client, ClientError, Recording};
pub use protocol::socket_name_prefix;
pub(crate) use reasons::Reasons;
pub use reasons::{REASONS_FILE, read_reasons};
pub(crate) use report::totals;
pub use report::{
    Device, Fault, Group, KernelFlow, Protocol, Socket, State, Summary, Tcp, Totals, Via,
};
pub(crate) use window::Window;
