//! A network card that a test emulates.

use std::io;
use std::path::PathBuf;

/// What a host needs to know of a card that stands between it and its first link.
pub trait Card: Send + Sync {
    /// Shows its files to the calling thread, which has just mounted the host's own sysfs.
    fn mount(&self) -> io::Result<()>;

    /// What each of the host's programs must load to reach it.
    fn library(&self) -> PathBuf;

    /// The frames in and out that the host's interface has not counted.
    fn bypassed(&self) -> [u64; 2];
}
