//! One network namespace's tables, asked of the kernel each time.

use std::collections::HashSet;
use std::net::IpAddr;
use std::os::fd::{AsFd, BorrowedFd};

use rustix::io::Errno;

use crate::netlink::{Request, Socket};
use crate::{
    Change, Interface, Neighbour, Route, RouteQuery, Selectors, TunedRoute, changes, interface,
    neighbour, route,
};

const XFRM_MSG_GETSPDINFO: u16 = 0x25;
const XFRMA_SPD_INFO: u16 = 1;

/// The tables of the network namespace in which it was opened.
#[derive(Debug)]
pub struct Host {
    queries: Socket,
    notices: Option<Socket>,
    user: u32,
}

impl Host {
    /// Every change from this moment on is reported by [`Host::changes`].
    pub fn open() -> Result<Self, Errno> {
        Ok(Self {
            notices: Some(Socket::subscribed(changes::GROUPS)?),
            ..Self::without_changes()?
        })
    }

    /// For queries only: it has one descriptor, and [`Host::changes`] never reports anything.
    pub fn without_changes() -> Result<Self, Errno> {
        Ok(Self {
            queries: Socket::open(None)?,
            notices: None,
            user: rustix::process::geteuid().as_raw(),
        })
    }

    /// Every interface, in order of index.
    pub fn interfaces(&self) -> Result<Vec<Interface>, Errno> {
        interface::list(&self.queries)
    }

    /// Fails as `connect` would, with `ENETUNREACH` for example.
    pub fn route(&self, query: &RouteQuery) -> Result<Route, Errno> {
        route::look_up(&self.queries, query, self.user)
    }

    /// Whether the query's route has several next hops, among which ports may choose.
    pub fn is_multipath(&self, query: &RouteQuery) -> Result<bool, Errno> {
        route::is_multipath(&self.queries, query, self.user)
    }

    /// Reads every route of every table.
    pub fn tuned_routes(&self) -> Result<HashSet<TunedRoute>, Errno> {
        route::list_tuned(&self.queries)
    }

    /// Routes are those of this user's sockets: the effective one when the tables were opened.
    pub fn user(&self) -> u32 {
        self.user
    }

    pub fn routing_selectors(&self) -> Result<Selectors, Errno> {
        route::selectors(&self.queries)
    }

    /// `None` unless the kernel has a valid entry.
    pub fn neighbour(&self, interface: u32, address: IpAddr) -> Result<Option<Neighbour>, Errno> {
        Ok(
            neighbour::look_up(&self.queries, interface, address)?
                .and_then(|entry| entry.neighbour),
        )
    }

    /// Makes the kernel resolve or confirm a neighbour, as its own traffic
    /// would. The outcome arrives as a [`Change`]. Needs `CAP_NET_ADMIN`.
    pub fn use_neighbour(&self, interface: u32, address: IpAddr) -> Result<(), Errno> {
        neighbour::mark_used(&self.queries, interface, address)
    }

    /// Whether the calling thread's network namespace has IPsec policies for
    /// its own traffic. They raise no [`Change`]. Needs `CAP_NET_ADMIN`.
    pub fn has_ipsec_policies(&self) -> Result<bool, Errno> {
        let socket = match Socket::open(Some(rustix::net::netlink::XFRM)) {
            Err(Errno::PROTONOSUPPORT) => return Ok(false),
            socket => socket?,
        };
        socket.request_one(&Request::new(XFRM_MSG_GETSPDINFO, &[0; 4]), |message| {
            // `struct xfrmu_spdinfo` starts with the inbound and outbound counts.
            let counts = message.split::<4>()?.1.array::<8>(XFRMA_SPD_INFO)?;
            Some(counts != [0; 8])
        })
    }

    /// Readable when [`Host::changes`] has something to report.
    pub fn changes_descriptor(&self) -> BorrowedFd<'_> {
        // Every reply is read at once, so the socket for queries is never readable.
        self.notices.as_ref().unwrap_or(&self.queries).as_fd()
    }

    /// Reports the changes since the last call, oldest first. Never blocks.
    pub fn changes(&self, report: &mut dyn FnMut(Change)) {
        if let Some(notices) = &self.notices {
            changes::drain(notices, report);
        }
    }
}
