//! TCP and UDP on smoltcp, with no I/O and no clock. Start at [`Stack`].

#![forbid(unsafe_code)]

mod arena;
mod binding;
mod checksum;
mod config;
mod counters;
mod event;
mod flow;
mod footprint;
mod ip;
mod multiset;
mod predict;
mod ring;
mod stack;
mod stamp;
mod strays;
mod tcp;
mod time;
mod timers;
mod udp;
mod vectored;
mod wire;

pub use binding::Binding;
pub use config::{BlackHoles, Config};
pub use counters::{Counters, DropReason};
pub use event::{Event, Readiness, Token};
pub use footprint::Visit;
pub use predict::Prediction;
pub use stack::{
    Absent, ConnectionId, DatagramId, ListenerId, MovedConnection, MovedDatagramSocket, Stack,
};
pub use stamp::{Progress, Stamp};
pub use strays::{Opening, ends_of};
pub use tcp::connection::ReceiveMode;
pub use tcp::error::TcpError;
pub use tcp::info::{CongestionState, TcpInfo, TcpState};
pub use tcp::options::TcpOptions;
pub use tcp::record::Record;
pub use tcp::send_queue::{Block, Store};
pub use tcp::snapshot::{Deadlines, FinState, Snapshot, Urgent, UrgentByte};
pub use time::Instant;
pub use udp::express::DatagramTemplate;
pub use udp::groups::{Channel, Overhearing, Sources};
pub use udp::intact::is_intact_datagram;
pub use udp::send::{DatagramHeader, SendError};
pub use udp::socket::{Datagram, DatagramQueue};
pub use wire::{Arrival, Busy, Cut, Path, Ports, Route, Wire};
