//! Why each socket went to the kernel, kept after it has left the table.
//!
//! We do not see such a socket close. A reason is kept until another socket with the same
//! descriptor has one, and is found by the socket's inode, so a stale one is never shown.
//!
//! A process without a service thread cannot be asked. It copies its reasons to a file in memory,
//! which the command opens through `/proc`. Each descriptor has a place there: an inode, and text.

use std::collections::{BTreeMap, HashMap};
use std::ffi::CStr;
use std::io::Read;
use std::os::fd::RawFd;

use rustix::fs::{MemfdFlags, Mode};
use rustix::io::Errno;
use sidewire_sys::{PrivateFd, kernel};

use crate::reason::Reason;
use crate::{service, start};

pub const REASONS_FILE: &CStr = c"sidewire-reasons";
const PLACE: usize = 512;

#[derive(Default)]
pub(crate) struct Reasons {
    inodes: BTreeMap<RawFd, u64>,
    by_inode: BTreeMap<u64, Reason>,
    file: Option<PrivateFd>,
}

impl Reasons {
    #[cold]
    pub(crate) fn record(&mut self, fd: RawFd, reason: &Reason) {
        // The address tells as much, and a program that stays on the host is spared the cost.
        if matches!(reason, Reason::Address(address) if address.is_loopback())
            && !start::settings().insists_on_sockets()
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
        if !service::is_running() {
            let _ = publish(&mut self.file, fd, inode, reason);
        }
    }

    pub(crate) fn get(&self, inode: u64) -> Option<&Reason> {
        self.by_inode.get(&inode)
    }

    /// In the child of a `fork`, which has neither the thread nor the parent's file.
    pub(crate) fn publish_anew(&mut self) {
        self.file = None;
        for (&fd, &inode) in &self.inodes {
            if let Some(reason) = self.by_inode.get(&inode) {
                let _ = publish(&mut self.file, fd, inode, reason);
            }
        }
    }
}

fn publish(
    file: &mut Option<PrivateFd>,
    fd: RawFd,
    inode: u64,
    reason: &Reason,
) -> Result<(), Errno> {
    let offset = fd as usize * PLACE;
    sidewire_sys::check_file_size(offset + PLACE)?;
    let file = match file {
        Some(file) => file,
        None => file.insert(create_file()?),
    };
    let mut place = [&inode.to_le_bytes(), reason.to_string().as_bytes()].concat();
    place.resize(PLACE, 0);
    rustix::io::pwrite(file, &place, offset as u64).map(drop)
}

fn create_file() -> Result<PrivateFd, Errno> {
    let file = PrivateFd::new(sidewire_sys::memory_file(
        REASONS_FILE,
        MemfdFlags::NOEXEC_SEAL,
    )?)?;
    rustix::fs::fchmod(&file, Mode::RUSR)?;
    Ok(file)
}

/// The reasons in another process's file, by inode.
pub fn read_reasons(mut file: impl Read) -> HashMap<u64, String> {
    let (mut reasons, mut place) = (HashMap::new(), [0; PLACE]);
    while file.read_exact(&mut place).is_ok() {
        if let Some((&inode, text)) = place.split_first_chunk().filter(|(it, _)| **it != [0; 8]) {
            let text = String::from_utf8_lossy(text);
            reasons.insert(u64::from_le_bytes(inode), text.replace('\0', ""));
        }
    }
    reasons
}
