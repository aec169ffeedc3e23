//! What the kernel has in an epoll set, as `/proc` lists it.

use std::os::fd::RawFd;

#[derive(Debug, PartialEq, Eq)]
pub(super) struct Entry {
    pub(super) fd: RawFd,
    pub(super) events: u32,
    pub(super) data: u64,
    pub(super) inode: u64,
}

pub(super) fn entries(set: RawFd) -> Vec<Entry> {
    let listing = std::fs::read_to_string(format!("/proc/thread-self/fdinfo/{set}"));
    listing
        .unwrap_or_default()
        .lines()
        .filter_map(entry)
        .collect()
}

fn entry(line: &str) -> Option<Entry> {
    let field = |name: &str| line.split_once(name)?.1.split_whitespace().next();
    let hex = |name| u64::from_str_radix(field(name)?, 16).ok();
    Some(Entry {
        fd: field("tfd:")?.parse().ok()?,
        events: hex("events:")? as u32,
        data: hex("data:")?,
        inode: hex(" ino:")?,
    })
}

#[cfg(test)]
mod tests {
    use std::os::fd::AsRawFd;

    use rustix::event::epoll;

    use super::*;
    use crate::events;
    use sidewire_sys::kernel;

    #[test]
    fn the_kernels_listing_gives_back_what_was_added() {
        let set = epoll::create(epoll::CreateFlags::CLOEXEC).unwrap();
        let socket = std::net::UdpSocket::bind("127.0.0.1:0").unwrap();
        let (fd, events, data) = (
            socket.as_raw_fd(),
            events::READABLE | events::UNASKED,
            u64::MAX - 1,
        );
        kernel::epoll_control(set.as_raw_fd(), libc::EPOLL_CTL_ADD, fd, events, data).unwrap();
        let inode = kernel::socket_inode(fd).unwrap();
        assert_eq!(
            entries(set.as_raw_fd()),
            [Entry {
                fd,
                events,
                data,
                inode
            }]
        );
    }
}
