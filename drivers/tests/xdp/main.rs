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
use sidewire_drivers::{Checksums, Driver, DriverKind, Flow, OpenError, Protocol, open};
use sidewire_host::{Host, Interface};
use sidewire_lab::Lab;

const PATIENCE: Duration = Duration::from_secs(30);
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

fn try_xdp(name: &str) -> Result<Box<dyn Driver>, OpenError> {
    open(DriverKind::Xdp, &interface(name)).map(|opened| opened.driver)
}

fn xdp(name: &str) -> Box<dyn Driver> {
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

fn is_readable(driver: &dyn Driver, limit: Duration) -> bool {
    let descriptor = driver.descriptor();
    let limit = Timespec::try_from(limit).unwrap();
    poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)).unwrap() == 1
}

/// Sleeps until a frame comes, and says whether its checksums were vouched for.
#[track_caller]
fn next_frame(driver: &mut dyn Driver) -> (Vec<u8>, bool) {
    loop {
        driver.arm().unwrap();
        let mut next = None;
        let received = driver.receive(1, &mut |frame| {
            next = Some((frame.bytes.to_vec(), frame.checksums_verified));
        });
        received.unwrap();
        match next {
            Some(next) => return next,
            None => assert!(is_readable(driver, PATIENCE), "no frame came"),
        }
    }
}

fn send(driver: &mut dyn Driver, frame: &[u8]) {
    driver.reserve(frame.len()).unwrap().copy_from_slice(frame);
    driver.commit(Checksums::Filled);
    driver.flush().unwrap();
}

#[track_caller]
fn wait_until(mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < PATIENCE, "timed out");
        std::thread::sleep(Duration::from_millis(5));
    }
}
