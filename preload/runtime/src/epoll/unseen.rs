//! Finding epoll entries that were made behind our back: by inline system calls, as the `polling`
//! crate makes them, or through io_uring, as libuv does. The kernel knows nothing of accelerated
//! traffic, so such a program would wait for ever. All its sockets go to the kernel instead.

use std::io::Write;
use std::os::fd::RawFd;
use std::time::Duration;

use sidewire_host::private;
use sidewire_stack::Instant;

use super::{TAG, TAG_INDEX};
use crate::reason::Reason;
use crate::runtime::Runtime;
use crate::{kernel, log, table};

/// An event loop is made early, and so has a low number.
const NUMBERS: RawFd = 64;
const FIRST_INTERVAL: Duration = Duration::from_millis(4);
const LONGEST_INTERVAL: Duration = Duration::from_secs(4);

/// When the service thread looks: often at first, then rarely.
#[derive(Default)]
pub(crate) struct Lookout {
    due: Instant,
    interval: Duration,
}

impl Lookout {
    /// Says when to come again.
    pub(crate) fn look(&mut self, runtime: &mut Runtime) -> Instant {
        if runtime.now >= self.due {
            self.interval = (self.interval * 2).clamp(FIRST_INTERVAL, LONGEST_INTERVAL);
            self.due = runtime.now + self.interval;
            if runtime.has_unseen_entries() {
                runtime.leave_everything();
            }
        }
        self.due
    }
}

/// Whether the descriptor is an anonymous file of this kind. Does not allocate.
fn is_a(kind: &str, fd: RawFd) -> bool {
    let (mut path, mut target) = ([0; 32], [0; 32]);
    let _ = write!(&mut path[..], "/proc/thread-self/fd/{fd}");
    let path = std::ffi::CStr::from_bytes_until_nul(&path).unwrap_or_default();
    let length = rustix::fs::readlinkat_raw(rustix::fs::CWD, path, &mut target[..]).unwrap_or(0);
    target[..length].strip_prefix(b"anon_inode:") == Some(kind.as_bytes())
}

impl Runtime {
    fn has_unseen_entries(&self) -> bool {
        let programs = || {
            (0..NUMBERS).filter(|&fd| {
                !table::is_socket(fd) && !private::contains(fd) && kernel::is_open(fd)
            })
        };
        let has_ring = programs().any(|fd| is_a("[io_uring]", fd));
        let mut sets = programs()
            .filter(|&fd| (has_ring || !table::is_tracked(fd)) && is_a("[eventpoll]", fd));
        sets.any(|set| {
            super::listing::entries(set)
                .iter()
                .any(|entry| self.is_unseen(entry))
        })
    }

    fn is_unseen(&self, entry: &super::listing::Entry) -> bool {
        let accelerated = table::socket(entry.fd).is_some_and(|key| self.sockets[key].is_ours());
        accelerated
            && entry.data & !TAG_INDEX != TAG
            && kernel::socket_inode(entry.fd) == Some(entry.inode)
    }

    fn leave_everything(&mut self) {
        log::say(format_args!(
            "running on the kernel: {}; build with `--cfg rustix_use_libc`, or set UV_USE_IO_URING=0",
            Reason::UnseenWaits
        ));
        self.sharing.ruled_out = Some(Reason::UnseenWaits);
        let keys = self.open_sockets();
        let _ = self.hand_back(&keys);
        for key in keys {
            self.leave_to_kernel(key, Reason::UnseenWaits);
        }
    }
}
