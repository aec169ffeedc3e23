//! An engine is one `Stack` with its queues, paths, timers and sleepers, for use under one lock.
//! Frames and time go in, and [`Event`]s come out. It knows nothing of descriptors, epoll or forks,
//! and it changes no flow rule. A process may have several.

mod bell;
pub mod clock;
mod doorbell;
mod engine;
mod holder;
mod incidents;
mod keyed;
mod keys;
mod links;
mod lookout;
mod raw;
mod routing;
pub mod service;
mod sleepers;

pub use bell::Bell;
pub use engine::{Catcher, Engine, Event, Pace, align};
pub use holder::Holder;
pub use incidents::{Incidents, Limit};
pub use keyed::Keyed;
pub use keys::{SocketKey, key_of, token_of};
pub use links::{
    Copier, ETHERNET_HEADER, Links, MIRROR_HOSTS, News, NextHop, Received, connection_query,
};
pub use raw::{RawSender, Reinjection};
pub use routing::{Routing, namespace_of};
pub use sleepers::{Sleeper, Sleepers};
