//! Keep-alive probes on the kernel's idle connection. They show, with no privilege, that the host's
//! firewall still passes it, and they keep its entry in conntrack.

use std::os::fd::RawFd;
use std::time::Duration;

use libc::{SO_KEEPALIVE, SOL_SOCKET, SOL_TCP, TCP_KEEPCNT, TCP_KEEPIDLE, TCP_KEEPINTVL, c_int};
use sidewire_repair::Info;
use sidewire_sys::kernel;

/// The level, the name and our value: a probe each second, and as many as Linux allows.
const OPTIONS: [(c_int, c_int, c_int); 4] = [
    (SOL_SOCKET, SO_KEEPALIVE, 1),
    (SOL_TCP, TCP_KEEPCNT, 127),
    (SOL_TCP, TCP_KEEPINTVL, 1),
    (SOL_TCP, TCP_KEEPIDLE, 1),
];
/// A second, and the coarseness of the kernel's timers.
const LONGEST_SILENCE: Duration = Duration::from_millis(1250);
/// A connection that has been silent for a second is probed at once.
const FIRST_ANSWER: Duration = Duration::from_millis(100);

/// The program's values of those options.
pub(super) struct Probes([c_int; OPTIONS.len()]);

impl Probes {
    pub(super) fn start(fd: RawFd) -> Self {
        Self(OPTIONS.map(|(level, name, ours)| {
            let programs = kernel::int_option(fd, level, name);
            let _ = kernel::set_int_option(fd, level, name, ours);
            programs
        }))
    }

    pub(super) fn stop(self, fd: RawFd) {
        for ((level, name, _), programs) in OPTIONS.into_iter().zip(self.0) {
            let _ = kernel::set_int_option(fd, level, name, programs);
        }
    }

    pub(super) fn programs_value(&self, level: c_int, name: c_int) -> Option<c_int> {
        let position = OPTIONS.iter().position(|it| (it.0, it.1) == (level, name));
        position.map(|it| self.0[it])
    }
}

/// For probes that have been on for `time`.
pub(super) fn are_unanswered(fd: RawFd, time: Duration) -> bool {
    time > FIRST_ANSWER && is_silent(fd)
}

pub(super) fn is_silent(fd: RawFd) -> bool {
    Info::get(fd).silence() > LONGEST_SILENCE
}
