//! Closing a range of the program's descriptors.

use std::os::fd::RawFd;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

use crate::kernel;
use crate::private::first_at_or_after;

/// `close_range`, which spares our descriptors.
pub fn close_others(first: u32, last: u32, flags: i32) -> Result<(), Errno> {
    let mut start = first;
    while let Some(ours) = i32::try_from(start).ok().and_then(first_at_or_after) {
        let ours = ours as u32;
        if ours > last {
            break;
        } else if ours > start {
            close_between(start, ours - 1, flags)?;
        }
        start = ours + 1;
    }
    if start <= last {
        close_between(start, last, flags)?;
    }
    Ok(())
}

/// `close_range` itself. `closefrom` cannot fail, so before Linux 5.9 each descriptor is closed in turn.
pub fn close_between(first: u32, last: u32, flags: i32) -> Result<(), Errno> {
    // SAFETY: the call takes no pointer, and closes none of our descriptors.
    match unsafe { crate::syscall!(SYS_close_range, first, last, flags) } {
        Err(Errno::NOSYS) if flags == 0 => {}
        result => return result.map(drop),
    }
    let open: Box<dyn Iterator<Item = RawFd>> = match kernel::open_descriptors() {
        Some(open) => Box::new(open.into_iter()),
        None => Box::new(0..getrlimit(Resource::Nofile).current.unwrap_or(0) as RawFd),
    };
    for fd in open.filter(|&fd| (first..=last).contains(&(fd as u32))) {
        let _ = kernel::close(fd);
    }
    Ok(())
}
