//! Waiting for the kernel to act on packets that we have given it.
//!
//! Loopback usually delivers a packet before the call that sends it returns. But a busy kernel may
//! leave that to `ksoftirqd`, and the interface may have a queueing discipline.

use std::net::{Ipv4Addr, SocketAddr};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use libc::{POLLIN, SOCK_DGRAM, SOCK_NONBLOCK};
use rustix::io::Errno;
use sidewire_engine::clock;
use sidewire_sys::address::{Family, Name};
use sidewire_sys::kernel;

const LONGEST_WAIT: Duration = Duration::from_secs(1);

/// A firewall may drop our datagram. That must cost one wait, not one for each packet.
static IS_FUTILE: AtomicBool = AtomicBool::new(false);

/// Sends a datagram after those packets, and waits for it to come round.
pub fn await_delivery() {
    if !IS_FUTILE.load(Relaxed)
        && let Ok(socket) = kernel::own_socket(libc::AF_INET, SOCK_DGRAM | SOCK_NONBLOCK, 0)
        && send_to_itself(socket.as_raw_fd()).is_ok()
    {
        IS_FUTILE.store(!becomes_readable(socket.as_raw_fd()), Relaxed);
    }
}

fn send_to_itself(fd: RawFd) -> Result<usize, Errno> {
    let name = |address| Name::new(Family::Ipv4, address);
    let any_port = SocketAddr::from((Ipv4Addr::LOCALHOST, 0));
    kernel::bind(fd, name(any_port).as_bytes())?;
    kernel::send(fd, &[], name(kernel::local_address(fd)?).as_bytes(), &[], 0)
}

fn becomes_readable(fd: RawFd) -> bool {
    let deadline = clock::now() + LONGEST_WAIT;
    loop {
        let left = deadline.saturating_duration_since(clock::now());
        match kernel::poll(&mut [kernel::poll_entry(fd, POLLIN)], Some(left)) {
            Err(Errno::INTR) if !left.is_zero() => {}
            ready => return ready == Ok(1),
        }
    }
}
