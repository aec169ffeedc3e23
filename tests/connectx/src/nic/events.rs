//! A file of events, such as a completion channel. It is a pipe that the program reads.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};

use crate::bytes::Fields;

pub(crate) const CQ_ERROR: u32 = 0;
pub(crate) const DEVICE_FATAL: u32 = 8;

pub(crate) struct Events(File);

fn path(thread: i32, fd: i32) -> String {
    format!("/proc/{thread}/fd/{fd}")
}

impl Events {
    pub(crate) fn open(thread: i32, fd: i32) -> io::Result<Self> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        options.open(path(thread, fd)).map(Self)
    }

    pub(crate) fn is(&self, thread: i32, fd: i32) -> bool {
        let theirs = std::fs::metadata(path(thread, fd)).map(|it| it.ino());
        theirs.ok() == self.0.metadata().map(|it| it.ino()).ok()
    }

    pub(crate) fn post_completion(&self, handle: u64) {
        let _ = (&self.0).write(&handle.to_ne_bytes());
    }

    pub(crate) fn post_asynchronous(&self, handle: u64, kind: u32) {
        let _ = (&self.0).write([handle, kind.into()].map(u64::to_ne_bytes).as_flattened());
    }

    /// Takes back the unread events for an object, each of `size` bytes, and says how many.
    pub(crate) fn withdraw(&self, handle: u64, size: usize) -> u32 {
        let mut unread = Vec::new();
        let _ = (&self.0).read_to_end(&mut unread);
        let (its, others): (Vec<_>, Vec<_>) =
            unread.chunks(size).partition(|it| it.u64(0) == handle);
        let _ = (&self.0).write(&others.concat());
        its.len() as u32
    }
}
