//! The view from outside: what `sidewire stat`, `top` and `dump` learn of a running process.
//!
//! The service thread answers datagrams on an abstract UNIX socket (`window`). A process that has
//! no such thread leaves its reasons in a file in memory instead (`reasons`).

mod access;
mod kernel_sockets;
mod reasons;
mod survey;
mod window;

pub(crate) use reasons::Reasons;
pub(crate) use window::Window;
