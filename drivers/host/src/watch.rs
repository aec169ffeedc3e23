//! One interface, followed through its changes.

use std::os::fd::{AsFd, BorrowedFd};

use libc::RTNLGRP_LINK;
use rustix::io::Errno;

use crate::netlink::Socket;
use crate::{Interface, interface};

/// Readable when an interface of its network namespace has changed or gone.
#[derive(Debug)]
pub struct LinkWatch {
    index: u32,
    queries: Socket,
    notices: Socket,
}

impl LinkWatch {
    pub fn open(index: u32) -> Result<Self, Errno> {
        Ok(Self {
            index,
            queries: Socket::open(None)?,
            notices: Socket::subscribed(&[RTNLGRP_LINK])?,
        })
    }

    /// Whether any interface has changed since the last call. Never blocks or allocates.
    pub fn take_notices(&self) -> bool {
        self.notices.discard_notices()
    }

    /// The interface as it is now, without its addresses. `ENODEV` once it has gone.
    pub fn interface(&self) -> Result<Interface, Errno> {
        interface::look_up(&self.queries, self.index)
    }
}

impl AsFd for LinkWatch {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.notices.as_fd()
    }
}
