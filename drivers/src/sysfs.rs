//! Reading the kernel's small files without the C library, whose calls we interpose.

use std::os::fd::{AsFd, IntoRawFd, OwnedFd};
use std::str::FromStr;

use rustix::buffer::spare_capacity;
use rustix::fs::{Mode, OFlags, RawDir};

pub(crate) const DEVICES: &str = "/sys/class/infiniband";

/// Two pages, which hold any sysfs attribute and all of `/proc/meminfo`.
const LONGEST: usize = 8192;

/// A file's text, without the final newline.
pub(crate) fn text(path: &str) -> Option<String> {
    let mut bytes = Vec::with_capacity(LONGEST);
    with_file(path, |file| {
        rustix::io::read(file, spare_capacity(&mut bytes))
    })?
    .ok()?;
    Some(String::from_utf8_lossy(&bytes).trim_end().to_owned())
}

pub(crate) fn number<T: FromStr>(path: &str) -> Option<T> {
    text(path)?.parse().ok()
}

/// The names in a folder, sorted. A missing folder has none.
pub(crate) fn names(path: &str) -> Vec<String> {
    let mut names = Vec::new();
    with_file(path, |folder| {
        let mut buffer = Vec::with_capacity(LONGEST);
        let mut entries = RawDir::new(folder.as_fd(), buffer.spare_capacity_mut());
        while let Some(Ok(entry)) = entries.next() {
            names.push(entry.file_name().to_string_lossy().into_owned());
        }
    });
    names.retain(|name| !name.starts_with('.'));
    names.sort();
    names
}

fn with_file<T>(path: &str, work: impl FnOnce(&OwnedFd) -> T) -> Option<T> {
    let file = rustix::fs::open(path, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()).ok()?;
    let result = work(&file);
    // SAFETY: we own the descriptor.
    unsafe { rustix::io::close(file.into_raw_fd()) };
    Some(result)
}
