//! The host's tables, read in a lab while `ip` changes them.

mod capabilities;
mod changes;
mod interfaces;
mod neighbours;
mod routes;
mod sockets;

use std::net::IpAddr;
use std::process::Command;
use std::time::{Duration, Instant};

use sidewire_host::{Change, Host, Interface};
use sidewire_lab::Lab;

const TIMEOUT: Duration = Duration::from_secs(30);

/// A lab whose near host the calling thread has entered, and that host's tables.
fn near_host() -> (Lab, Host) {
    let lab = Lab::new().unwrap();
    lab.near.enter().unwrap();
    (lab, Host::open().unwrap())
}

/// Runs `ip` in the calling thread's network namespace.
fn ip(arguments: &str) {
    let status = Command::new("ip").args(arguments.split(' ')).status();
    assert!(status.expect("iproute2").success(), "ip {arguments}");
}

fn address(text: &str) -> IpAddr {
    text.parse().unwrap()
}

fn interface(host: &Host, name: &str) -> Interface {
    let mut all = host.interfaces().unwrap().into_iter();
    all.find(|interface| interface.name == name).expect(name)
}

fn drain(host: &Host) -> Vec<Change> {
    let mut changes = Vec::new();
    host.changes(&mut |change| changes.push(change));
    changes
}

#[track_caller]
fn wait_until(mut ready: impl FnMut() -> bool) {
    let start = Instant::now();
    while !ready() {
        assert!(start.elapsed() < TIMEOUT, "timed out");
        std::thread::sleep(Duration::from_millis(5));
    }
}
