//! What is particular to the AF_XDP driver. It runs in copy mode here, on a
//! veth or a TAP device, and needs root outside any user namespace.

mod frames;
mod opening;
mod steering;
mod traffic;
mod wire;

use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sidewire_drivers::{Checksums, DriverKind, Flow, OpenError, Opened, Protocol, open};
use sidewire_host::{Host, Interface};
use sidewire_lab::Lab;

const TIMEOUT: Duration = Duration::from_secs(30);
const PORT: u16 = 7000;

/// A lab whose near host the calling thread has entered.
fn lab() -> Lab {
    let lab = Lab::new().unwrap();
    lab.near.enter().unwrap();
    lab
}

/// Runs `ip` in the calling thread's network namespace.
fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status();
    assert!(status.expect("iproute2").success(), "ip {arguments}");
}

fn interface(name: &str) -> Interface {
    let mut all = Host::open().unwrap().interfaces().unwrap().into_iter();
    all.find(|interface| interface.name == name).expect(name)
}

fn try_xdp(name: &str) -> Result<Opened, OpenError> {
    open(DriverKind::Xdp, &interface(name))
}

fn xdp(name: &str) -> Opened {
    try_xdp(name).unwrap_or_else(|error| panic!("{error}"))
}

fn port(protocol: Protocol, address: impl Into<IpAddr>) -> Flow {
    Flow {
        protocol,
        local_address: address.into(),
        local_port: PORT,
        remote: None,
    }
}

fn is_readable(driver: &Opened, limit: Duration) -> bool {
    let descriptor = driver.queue.descriptor();
    let limit = Timespec::try_from(limit).unwrap();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

/// Sleeps until a frame comes, and says whether its checksums were vouched for.
#[track_caller]
fn next_frame(driver: &mut Opened) -> (Vec<u8>, bool) {
    loop {
        driver.queue.arm().unwrap();
        let mut next = None;
        let received = driver.queue.receive(1, &mut |frame| {
            next = Some((frame.bytes.to_vec(), frame.checksums_verified));
        });
        received.unwrap();
        match next {
            Some(next) => return next,
            None => assert!(is_readable(driver, TIMEOUT), "no frame came"),
        }
    }
}

fn send(driver: &mut Opened, frame: &[u8]) {
    driver
        .queue
        .reserve(frame.len())
        .unwrap()
        .copy_from_slice(frame);
    driver.queue.commit(Checksums::Filled);
    driver.queue.flush().unwrap();
}

#[track_caller]
fn wait_until(mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < TIMEOUT, "timed out");
        std::thread::sleep(Duration::from_millis(5));
    }
}
