//! A process without a service thread cannot be asked. It copies its reasons to a file in memory,
//! which the command opens through `/proc`. Each descriptor has a record there: an inode, and text.

use std::collections::HashMap;
use std::ffi::CStr;
use std::io::Read;
use std::os::fd::RawFd;

use rustix::fs::{MemfdFlags, Mode};
use rustix::io::Errno;
use sidewire_sys::PrivateFd;

use crate::reason::Reason;

pub const REASONS_FILE: &CStr = c"sidewire-reasons";
const RECORD: usize = 512;

/// Creates the file if there is none.
pub fn publish_reason(
    file: &mut Option<PrivateFd>,
    fd: RawFd,
    inode: u64,
    reason: &Reason,
) -> Result<(), Errno> {
    let offset = fd as usize * RECORD;
    sidewire_sys::check_file_size(offset + RECORD)?;
    let file = match file {
        Some(file) => file,
        None => file.insert(create_file()?),
    };
    let mut record = [&inode.to_le_bytes(), reason.to_string().as_bytes()].concat();
    record.resize(RECORD, 0);
    rustix::io::pwrite(file, &record, offset as u64).map(drop)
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
    let (mut reasons, mut record) = (HashMap::new(), [0; RECORD]);
    while file.read_exact(&mut record).is_ok() {
        if let Some((&inode, text)) = record.split_first_chunk().filter(|(it, _)| **it != [0; 8]) {
            let text = String::from_utf8_lossy(text);
            reasons.insert(u64::from_le_bytes(inode), text.replace('\0', ""));
        }
    }
    reasons
}
