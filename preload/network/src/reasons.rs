//! Why each socket went to the kernel, kept after it has left the table.
//!
//! We do not see such a socket close. A reason is kept until another socket with the same
//! descriptor has one, and is found by the socket's inode, so a stale one is never shown.

use std::collections::BTreeMap;
use std::os::fd::RawFd;

use sidewire_control::view::publish_reason;
use sidewire_control::{Reason, settings};
use sidewire_engine::service;
use sidewire_sys::{PrivateFd, kernel};

#[derive(Default)]
pub struct Reasons {
    inodes: BTreeMap<RawFd, u64>,
    by_inode: BTreeMap<u64, Reason>,
    file: Option<PrivateFd>,
}

impl Reasons {
    #[cold]
    pub fn record(&mut self, fd: RawFd, reason: &Reason) {
        // The address tells as much, and a program that stays on the host is spared the cost.
        if matches!(reason, Reason::Address(address) if address.is_loopback())
            && !settings::current().insists_on_sockets()
        {
            return;
        }
        let Some(inode) = kernel::socket_inode(fd) else {
            return;
        };
        if let Some(stale) = self.inodes.insert(fd, inode) {
            self.by_inode.remove(&stale);
        }
        self.by_inode.insert(inode, reason.clone());
        if service::bell().is_none() {
            let _ = publish_reason(&mut self.file, fd, inode, reason);
        }
    }

    pub fn get(&self, inode: u64) -> Option<&Reason> {
        self.by_inode.get(&inode)
    }

    /// In the child of a `fork`, which has neither the thread nor the parent's file.
    pub fn publish_anew(&mut self) {
        self.file = None;
        for (&fd, &inode) in &self.inodes {
            if let Some(reason) = self.by_inode.get(&inode) {
                let _ = publish_reason(&mut self.file, fd, inode, reason);
            }
        }
    }
}
