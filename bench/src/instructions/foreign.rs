//! What the library adds to calls on a descriptor that is not ours, while it has a socket that is.

use std::net::{IpAddr, UdpSocket};
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;
use std::{mem, ptr, thread};

use libc::c_int;
use sidewire_tests::Program;

use super::callgrind::Callgrind;
use crate::c_library::{MARK, mark};
use crate::{Bench, Result};

const TIMES: usize = 100;

type Call = unsafe fn(c_int);

/// None has an effect or waits, on a non-blocking socket with no peer.
// SAFETY: each buffer is empty, or a live value of the type that the call expects.
pub(super) const CALLS: [(&str, Call); 8] = unsafe {
    [
        ("read", |fd| _ = libc::read(fd, ptr::null_mut(), 0)),
        ("write", |fd| _ = libc::write(fd, ptr::null(), 0)),
        ("recv", |fd| _ = libc::recv(fd, ptr::null_mut(), 0, 0)),
        ("send", |fd| _ = libc::send(fd, ptr::null(), 0, 0)),
        ("sendmsg", |fd| _ = libc::sendmsg(fd, &mem::zeroed(), 0)),
        ("fcntl", |fd| _ = libc::fcntl(fd, libc::F_GETFL)),
        ("ioctl", |fd| _ = libc::ioctl(fd, libc::FIONREAD, &mut 0)),
        ("poll", |fd| {
            let (events, revents) = (libc::POLLIN, 0);
            libc::poll(
                &mut libc::pollfd {
                    fd,
                    events,
                    revents,
                },
                1,
                0,
            );
        }),
    ]
};

/// The instructions added to each of [`CALLS`].
pub(super) fn count(bench: &Bench, driver: &str) -> Result<Vec<f64>> {
    let (ours, plain) = (costs(bench, Some(driver))?, costs(bench, None)?);
    Ok(ours
        .iter()
        .zip(plain)
        .map(|(ours, plain)| (ours - plain).round())
        .collect())
}

fn costs(bench: &Bench, driver: Option<&str>) -> Result<Vec<f64>> {
    let (callgrind, near) = (Callgrind::new()?, &bench.lab.near);
    let mut command = callgrind.command(driver, [MARK; 2]);
    command.args(["foreign-calls", &near.ipv4().to_string()]);
    let stretches = callgrind.run(Program::start(near, &mut command))?;
    let counted = stretches.iter().skip(1).step_by(2);
    let costs: Vec<_> = counted
        .map(|it| it.instructions() as f64 / TIMES as f64)
        .collect();
    match costs.len() == CALLS.len() {
        true => Ok(costs),
        false => Err(format!("callgrind saw {} kinds of call", costs.len()).into()),
    }
}

pub(crate) fn make_calls(address: IpAddr) -> Result<()> {
    // The C library's calls are dearer in a process that has had a second thread, whoever made it.
    let _ = thread::spawn(|| {}).join();
    let _ours = UdpSocket::bind((address, 0))?;
    let foreign = UnixDatagram::unbound()?;
    foreign.set_nonblocking(true)?;
    for (_, call) in CALLS {
        // SAFETY: `foreign` is open, non-blocking and has no peer, as each of `CALLS` needs.
        let repeat = |times| (0..times).for_each(|_| unsafe { call(foreign.as_raw_fd()) });
        // The first call may have to bind its symbol.
        repeat(1);
        mark();
        repeat(TIMES);
        mark();
    }
    Ok(())
}
