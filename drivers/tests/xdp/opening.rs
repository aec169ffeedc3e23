//! Sharing an interface with other programs, and with our own earlier runs.

use std::io::{BufRead, BufReader};
use std::os::fd::OwnedFd;
use std::process::{Command, Stdio};

use rustix::mm::{self, MapFlags, ProtFlags};
use rustix::net::xdp::{SocketAddrXdp, SocketAddrXdpFlags, XdpUmemReg, XdpUmemRegFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType, sockopt};
use rustix::process::{Resource, Rlimit, setrlimit};
use rustix::thread::{self, CapabilitySet};
use sidewire_drivers::{DriverKind, OpenError, Protocol, QueueId, probe};
use sidewire_lab::{Lab, Process};

use crate::frames::{NEAR_MAC, datagram};
use crate::wire::Wire;
use crate::{TIMEOUT, interface, ip, lab, next_frame, port, try_xdp, xdp};

const NEEDED: CapabilitySet = CapabilitySet::NET_RAW
    .union(CapabilitySet::NET_ADMIN)
    .union(CapabilitySet::BPF);

fn keep_only(effective: CapabilitySet) {
    let sets = thread::capabilities(None).unwrap();
    thread::set_capabilities(None, thread::CapabilitySets { effective, ..sets }).unwrap();
}

/// Runs one of the ignored tests below in a process of its own.
fn start(lab: &Lab, part: &str) -> Process {
    let mut command = Command::new(std::env::current_exe().unwrap());
    command.args(["--ignored", "--nocapture", "--exact", part]);
    lab.near.spawn(command.stdout(Stdio::piped())).unwrap()
}

/// Run by hand, a part would find the machine's own eth0.
fn assert_in_lab() {
    assert_eq!(interface("eth0").mac, NEAR_MAC, "not started by its test");
}

#[test]
#[ignore = "a part of another test"]
fn hold_the_interface() {
    assert_in_lab();
    let _driver = xdp("eth0");
    println!("holding");
    std::thread::sleep(TIMEOUT);
}

#[test]
fn a_killed_process_lets_go_and_its_successor_gets_the_queue() {
    let lab = lab();
    for restart in [true, true, false] {
        let mut holder = start(&lab, "opening::hold_the_interface");
        let mut lines = BufReader::new(holder.stdout.take().unwrap()).lines();
        assert!(lines.any(|line| line.unwrap().ends_with("holding")));
        assert!(interface("eth0").has_xdp_program);
        drop(holder);
        if restart {
            xdp("eth0");
        }
    }
    assert!(!interface("eth0").has_xdp_program);
}

#[test]
fn a_taken_hook_is_reported_and_left_alone() {
    let lab = lab();
    let mut first = xdp("eth0");
    first
        .device
        .steer(&port(Protocol::Udp, lab.near.ipv4()), QueueId::FIRST)
        .unwrap();
    let taken = OpenError::XdpHookTaken {
        interface: "eth0".into(),
    };
    assert_eq!(try_xdp("eth0").err(), Some(taken.clone()));
    assert_eq!(probe(DriverKind::Xdp, &interface("eth0")), Err(taken));
    lab.far.run(|| Wire::on("eth0").send(&datagram(0)));
    assert_eq!(next_frame(&mut first).0, datagram(0));
}

/// Another program's socket on queue 0, with no XDP program.
fn take_first_queue() -> OwnedFd {
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::XDP, SocketType::RAW, flags, None).unwrap();
    let access = ProtFlags::READ | ProtFlags::WRITE;
    // SAFETY: the kernel chooses the address, so nothing is replaced.
    let page = unsafe { mm::mmap_anonymous(std::ptr::null_mut(), 4096, access, MapFlags::PRIVATE) };
    let umem = XdpUmemReg {
        addr: page.unwrap() as u64,
        len: 4096,
        chunk_size: 2048,
        headroom: 0,
        flags: XdpUmemRegFlags::empty(),
        tx_metadata_len: 0,
    };
    sockopt::set_xdp_umem_reg(&socket, umem).unwrap();
    sockopt::set_xdp_umem_fill_ring_size(&socket, 1).unwrap();
    sockopt::set_xdp_umem_completion_ring_size(&socket, 1).unwrap();
    sockopt::set_xdp_rx_ring_size(&socket, 1).unwrap();
    let queue = SocketAddrXdp::new(SocketAddrXdpFlags::empty(), interface("eth0").index, 0);
    net::bind(&socket, &queue).unwrap();
    socket
}

#[test]
fn a_taken_queue_is_reported_and_no_program_is_left_behind() {
    let _lab = lab();
    let _other = take_first_queue();
    let taken = OpenError::XdpQueueTaken {
        interface: "eth0".into(),
        queue: 0,
    };
    assert_eq!(try_xdp("eth0").err(), Some(taken));
    assert!(!interface("eth0").has_xdp_program);
}

#[test]
fn probing_attaches_nothing_and_takes_no_queue() {
    let _lab = lab();
    assert_eq!(
        probe(DriverKind::Xdp, &interface("eth0")),
        Ok(DriverKind::Xdp)
    );
    assert!(!interface("eth0").has_xdp_program);
    take_first_queue();
}

#[test]
fn each_of_three_capabilities_is_needed() {
    let _lab = lab();
    for missing in NEEDED.iter() {
        keep_only(NEEDED - missing);
        let error = try_xdp("eth0").err();
        assert!(matches!(error, Some(OpenError::MissingCapability { .. })));
    }
}

#[test]
fn flows_can_still_be_steered_after_dropping_every_capability() {
    let lab = lab();
    let far = lab.far.run(|| Wire::on("eth0"));
    keep_only(NEEDED | CapabilitySet::IPC_LOCK);
    let mut driver = xdp("eth0");
    keep_only(CapabilitySet::empty());
    driver
        .device
        .steer(&port(Protocol::Udp, lab.near.ipv4()), QueueId::FIRST)
        .unwrap();
    far.send(&datagram(0));
    assert_eq!(next_frame(&mut driver).0, datagram(0));
}

#[test]
#[ignore = "a part of another test"]
fn open_under_a_small_limit() {
    assert_in_lab();
    let small = Some(64 << 10);
    let limit = Rlimit {
        current: small,
        maximum: small,
    };
    setrlimit(Resource::Memlock, limit).unwrap();
    keep_only(NEEDED);
    let error = OpenError::LockedMemory { bytes: 5 << 20 };
    assert_eq!(try_xdp("eth0").err(), Some(error));
    println!("refused");
}

#[test]
fn too_little_locked_memory_is_named() {
    let lab = lab();
    let mut child = start(&lab, "opening::open_under_a_small_limit");
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("refused")));
}

#[test]
fn a_macvlan_is_refused() {
    let _lab = lab();
    ip("link add mac0 link eth0 type macvlan");
    let error = try_xdp("mac0").err();
    assert!(matches!(error, Some(OpenError::XdpUnsuitable { .. })));
}

#[test]
#[ignore = "a part of another test"]
fn fork_a_child_that_stays() {
    assert_in_lab();
    let driver = xdp("eth0");
    // SAFETY: the child makes nothing but raw system calls.
    if unsafe { libc::fork() } == 0 {
        sidewire_sys::private::close_all_in_child(&[]);
        let _ = thread::nanosleep(&TIMEOUT.try_into().unwrap());
        // SAFETY: it has no preconditions.
        unsafe { libc::_exit(0) }
    }
    drop(driver);
    assert!((0..3).any(|_| try_xdp("eth0").is_ok()));
    println!("reopened");
}

#[test]
fn a_forked_child_keeps_neither_the_hook_nor_the_queue() {
    let lab = lab();
    let mut parent = start(&lab, "opening::fork_a_child_that_stays");
    let mut lines = BufReader::new(parent.stdout.take().unwrap()).lines();
    assert!(lines.any(|line| line.unwrap().ends_with("reopened")));
}
