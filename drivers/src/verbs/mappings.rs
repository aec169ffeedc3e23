//! The pages that a provider maps from its device: doorbells, and the clock. A child that inherited
//! them would hold the device open, and so keep our flow rules in force after we have gone.

use std::ffi::c_void;
use std::os::fd::BorrowedFd;

use rustix::fs::{Mode, OFlags, fstat, major, minor};
use rustix::io::{Errno, retry_on_intr};
use rustix::mm::{Advice, madvise};
use sidewire_sys::PrivateFd;

/// Keeps every mapping of the device's file from forked children.
pub(super) fn keep_from_children(device: BorrowedFd<'_>) -> Result<(), Errno> {
    let file = fstat(device)?;
    let identity = format!(
        " {:02x}:{:02x} {} ",
        major(file.st_dev),
        minor(file.st_dev),
        file.st_ino
    );
    let maps = read_maps()?;
    let maps = String::from_utf8_lossy(&maps);
    for (start, end) in maps.lines().filter_map(|it| range_if_of(it, &identity)) {
        // SAFETY: this advice leaves the contents alone.
        match unsafe { madvise(start as *mut c_void, end - start, Advice::LinuxDontFork) } {
            // Another thread has unmapped it meanwhile, with its queue.
            Err(Errno::NOMEM) => {}
            outcome => outcome?,
        }
    }
    Ok(())
}

/// A line has the addresses, the rights, the offset, the file system, the inode and the path.
fn range_if_of(line: &str, identity: &str) -> Option<(usize, usize)> {
    let (start, end) = line.split_once(' ')?.0.split_once('-')?;
    let (third_space, _) = line.match_indices(' ').nth(2)?;
    let address = |text| usize::from_str_radix(text, 16).ok();
    (line[third_space..].starts_with(identity)).then(|| address(start).zip(address(end)))?
}

fn read_maps() -> Result<Vec<u8>, Errno> {
    let flags = OFlags::RDONLY | OFlags::CLOEXEC;
    let file = PrivateFd::new(rustix::fs::open(
        "/proc/thread-self/maps",
        flags,
        Mode::empty(),
    )?)?;
    let mut text = Vec::new();
    loop {
        text.reserve(1 << 14);
        if retry_on_intr(|| rustix::io::read(&file, rustix::buffer::spare_capacity(&mut text)))?
            == 0
        {
            return Ok(text);
        }
    }
}
