//! Borrowing a real port from the machine, and giving it back.

use std::io;
use std::os::fd::{AsFd, OwnedFd};

use crate::error::{During, Error};
use crate::netlink::Netlink;
use crate::{Host, Interface, namespace, offloads};

/// A port that has moved into a host. Linux would also return it once the host
/// is gone, but in the background: too late for the next lab.
pub(crate) struct BorrowedPort {
    borrower: Netlink,
    name: String,
    index: u32,
    home: OwnedFd,
}

impl BorrowedPort {
    /// Moves the port called `name` into `host`, where it takes the place of `planned`.
    pub(crate) fn take(name: &str, host: &Host, planned: &mut Interface) -> Result<Self, Error> {
        let step = format!("borrow {name}");
        let home = namespace::current()?;
        let owner = Netlink::open().during(&step)?;
        let borrower = host.run(Netlink::open).during(&step)?;
        let index;
        (index, planned.mac) = idle_port(&owner, name).during(&step)?;
        planned.name = name.to_owned();
        owner.move_link(index, host.namespace()).during(&step)?;
        Ok(Self {
            index: borrower.index(name).during(&step)?,
            name: name.to_owned(),
            borrower,
            home,
        })
    }
}

impl Drop for BorrowedPort {
    fn drop(&mut self) {
        if self
            .borrower
            .move_link(self.index, self.home.as_fd())
            .is_ok()
        {
            let _ = offloads::set(&self.name, true);
        }
    }
}

/// The index and MAC address of a port that is down. Moving one wipes its addresses and routes.
fn idle_port(owner: &Netlink, name: &str) -> io::Result<(u32, [u8; 6])> {
    let index = owner.index(name)?;
    let (flags, mac) = owner.describe(index)?;
    if flags & libc::IFF_UP != 0 {
        return Err(io::Error::other(format!(
            "it is up, and would lose its addresses; if nothing uses it, run `ip link set {name} down`"
        )));
    }
    Ok((index, mac))
}
