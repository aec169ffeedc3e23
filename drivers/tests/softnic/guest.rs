//! The driver as a guest in someone else's process, and on a shared interface.
//! A case that looks at its whole process runs again in one of its own.

use std::collections::BTreeSet;
use std::io::{BufRead, BufReader, Read};
use std::net::{SocketAddr, UdpSocket};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::{env, fs};

use rustix::event::{PollFd, PollFlags, poll};
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use rustix::thread::CapabilitySet;
use sidewire_drivers::{DriverKind, Flow, FlowId, OpenError, Opened, Protocol, QueueId};
use sidewire_host::Interface;
use sidewire_lab::Lab;
use sidewire_sys::private;

use crate::bench::{PORT, TIMEOUT, give_up};

/// Without these, softnic hides its flows with nftables.
pub(crate) const BPF: CapabilitySet = CapabilitySet::BPF.union(CapabilitySet::SYS_ADMIN);

const ROLE: &str = "TEST_ROLE";

fn interface(name: &str) -> Interface {
    let interfaces = sidewire_host::Host::open().unwrap().interfaces().unwrap();
    interfaces
        .into_iter()
        .find(|found| found.name == name)
        .unwrap()
}

/// softnic on the first link of the calling thread's host.
pub(crate) fn open() -> Opened {
    sidewire_drivers::open(DriverKind::Softnic, &interface("eth0")).unwrap()
}

pub(crate) fn open_without_bpf(lab: &Lab) -> Opened {
    lab.near.run(|| {
        give_up(BPF);
        open()
    })
}

pub(crate) fn steer(driver: &mut Opened, local_port: u16) -> FlowId {
    let local_address = interface("eth0").addresses[0];
    driver
        .device
        .steer(
            &Flow {
                protocol: Protocol::Udp,
                local_address,
                local_port,
                remote: None,
            },
            QueueId::FIRST,
        )
        .unwrap()
}

/// Sleeps until a frame comes, and returns its destination port.
pub(crate) fn next_port(driver: &mut Opened) -> u16 {
    let mut port = None;
    loop {
        driver.queue.arm().unwrap();
        driver
            .queue
            .receive(1, &mut |frame| {
                port = Some(u16::from_be_bytes([frame.bytes[36], frame.bytes[37]]))
            })
            .unwrap();
        if let Some(port) = port {
            return port;
        }
        let (descriptor, limit) = (driver.queue.descriptor(), TIMEOUT.try_into().unwrap());
        assert_eq!(
            poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)),
            Ok(1)
        );
    }
}

pub(crate) fn send(lab: &Lab, port: u16) {
    let socket = lab
        .far
        .run(|| UdpSocket::bind((lab.far.ipv4(), 0)))
        .unwrap();
    socket.send_to(b"hello", (lab.near.ipv4(), port)).unwrap();
}

pub(crate) fn assert_kernel_gets(lab: &Lab, port: u16) {
    let listener = UdpSocket::bind((lab.near.ipv4(), port)).unwrap();
    listener.set_read_timeout(Some(TIMEOUT)).unwrap();
    send(lab, port);
    assert_eq!(listener.recv(&mut [0; 8]).unwrap(), 5);
}

pub(crate) fn near_lab() -> Lab {
    let lab = Lab::new().unwrap();
    lab.near.enter().unwrap();
    lab
}

/// The calling test in a new process, or `None` in that process.
fn again(program: &str) -> Option<Command> {
    let mut command = Command::new(program);
    command
        .args([
            "--exact",
            "--nocapture",
            std::thread::current().name().unwrap(),
        ])
        .env(ROLE, "child");
    env::var_os(ROLE).is_none().then_some(command)
}

fn passes(command: &mut Command) {
    let output = command.output().unwrap();
    let text = String::from_utf8_lossy(&output.stdout) + String::from_utf8_lossy(&output.stderr);
    assert!(
        output.status.success() && text.contains("1 passed"),
        "{text}"
    );
}

#[test]
fn auto_takes_softnic_on_a_veth_and_says_why() {
    let _lab = near_lab();
    let opened = sidewire_drivers::open(DriverKind::Auto, &interface("eth0")).unwrap();
    assert_eq!(opened.kind, DriverKind::Softnic);
    assert!(matches!(
        opened.passed_over[..],
        [
            (DriverKind::Verbs, OpenError::NoRdmaDevice { .. }),
            (DriverKind::Xdp, OpenError::NoZeroCopy { .. })
        ]
    ));
    assert_eq!(
        sidewire_drivers::probe(DriverKind::Auto, &interface("eth0")),
        Ok(DriverKind::Softnic)
    );
}

#[test]
fn what_is_missing_is_named() {
    let _lab = near_lab();
    let both = |kind, name| {
        let error = sidewire_drivers::open(kind, &interface(name))
            .err()
            .unwrap();
        assert_eq!(
            sidewire_drivers::probe(kind, &interface(name)).as_ref(),
            Err(&error)
        );
        error.to_string()
    };
    assert!(both(DriverKind::Auto, "lo").contains("not an Ethernet interface"));
    assert!(both(DriverKind::Ud, "eth0").contains("run `sidewire gateway`"));
    give_up(CapabilitySet::NET_ADMIN);
    assert!(both(DriverKind::Auto, "eth0").contains("needs CAP_NET_RAW and CAP_NET_ADMIN"));
}

#[test]
fn two_processes_share_an_interface_and_a_killed_ones_flows_go_back() {
    let Some(mut other) = again("/proc/self/exe") else {
        let mut driver = open();
        steer(&mut driver, PORT + 1);
        println!("steered");
        println!("got {}", next_port(&mut driver));
        return drop(std::io::stdin().read(&mut [0]));
    };
    let lab = near_lab();
    let mut driver = open();
    steer(&mut driver, PORT);
    let mut other = lab
        .near
        .spawn(other.stdin(Stdio::piped()).stdout(Stdio::piped()))
        .unwrap();
    let mut lines = BufReader::new(other.stdout.take().unwrap())
        .lines()
        .map(Result::unwrap);
    assert!(lines.any(|line| line.ends_with("steered")));
    for port in [PORT, PORT + 1, PORT] {
        send(&lab, port);
    }
    assert_eq!(lines.next().unwrap(), format!("got {}", PORT + 1));
    assert_eq!([(); 2].map(|()| next_port(&mut driver)), [PORT; 2]);
    assert_eq!(lab.near.counters().unwrap().kernel_packets(), 0);
    drop(other);
    assert_kernel_gets(&lab, PORT + 1);
}

#[test]
fn an_ordinary_user_in_a_user_namespace_can_use_it() {
    const NOBODY: u32 = 65534;
    // The build folder may be closed to that user.
    let folder = tempfile::tempdir().unwrap();
    let copy = folder.path().join("tests");
    let Some(child) = again(copy.to_str().unwrap()) else {
        let lab = near_lab();
        let mut driver = open();
        let flow = steer(&mut driver, PORT);
        send(&lab, PORT);
        assert_eq!(next_port(&mut driver), PORT);
        assert_eq!(lab.near.counters().unwrap().kernel_packets(), 0);
        driver.device.release(flow);
        return assert_kernel_gets(&lab, PORT);
    };
    fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    assert!(
        Command::new("cp")
            .arg(env::current_exe().unwrap())
            .arg(&copy)
            .status()
            .unwrap()
            .success()
    );
    let mut command = Command::new("unshare");
    command
        .args(["--map-root-user", "--net"])
        .arg(&copy)
        .args(child.get_args());
    passes(
        command
            .env(ROLE, "child")
            .uid(NOBODY)
            .gid(NOBODY)
            .current_dir("/"),
    );
}

fn descriptors() -> BTreeSet<i32> {
    let names: Vec<_> = fs::read_dir("/proc/self/fd")
        .unwrap()
        .map(|entry| entry.unwrap().path())
        .collect();
    let open = names.iter().filter(|path| path.read_link().is_ok());
    open.map(|path| path.file_name().unwrap().to_str().unwrap().parse().unwrap())
        .collect()
}

/// The sizes in KiB of the mappings that a forked child would not get.
fn unforked_mappings() -> Vec<usize> {
    let maps = fs::read_to_string("/proc/self/smaps").unwrap();
    let column = |name| maps.lines().filter_map(move |line| line.strip_prefix(name));
    let unforked = column("Size:")
        .zip(column("VmFlags:"))
        .filter(|(_, flags)| flags.contains(" dc"));
    unforked
        .map(|(size, _)| size.trim_end_matches("kB").trim().parse().unwrap())
        .collect()
}

#[test]
fn it_keeps_out_of_the_programs_way_and_leaves_nothing() {
    if let Some(mut alone) = again("/proc/self/exe") {
        return passes(&mut alone);
    }
    let lab = near_lab();
    let (before, threads) = (
        descriptors(),
        fs::read_dir("/proc/self/task").unwrap().count(),
    );
    let mut driver = open();
    steer(&mut driver, PORT);
    assert!(fs::read_dir("/proc/self/task").unwrap().count() <= threads);
    assert!(
        !fs::read_to_string("/proc/self/maps")
            .unwrap()
            .contains("libibverbs")
    );
    assert_eq!(unforked_mappings().len(), 2, "the pool and the ring");
    assert!(unforked_mappings().iter().sum::<usize>() <= 8 << 10);
    for _ in 0..2 {
        send(&lab, PORT);
        assert_eq!(next_port(&mut driver), PORT);
        for fd in descriptors().difference(&before) {
            assert!(private::contains(*fd) && *fd > 64, "{fd}");
            private::relocate(*fd).unwrap();
        }
    }
    driver.queue.arm().unwrap();
    send(&lab, PORT);
    let (descriptor, limit) = (driver.queue.descriptor(), TIMEOUT.try_into().unwrap());
    assert_eq!(
        poll(&mut [PollFd::new(&descriptor, PollFlags::IN)], Some(&limit)),
        Ok(1)
    );
    drop(driver);
    assert_eq!((descriptors(), unforked_mappings()), (before, vec![]));
}

#[test]
fn a_multicast_group_is_shared_with_the_kernel() {
    let lab = near_lab();
    let group = SocketAddr::from(([239, 129, 2, 3], PORT));
    let subscriber = UdpSocket::bind(group).unwrap();
    subscriber
        .join_multicast_v4(&[239, 129, 2, 3].into(), &lab.near.ipv4())
        .unwrap();
    subscriber.set_read_timeout(Some(TIMEOUT)).unwrap();
    let mut driver = open();
    driver
        .device
        .steer(
            &Flow {
                protocol: Protocol::Udp,
                local_address: group.ip(),
                local_port: PORT,
                remote: None,
            },
            QueueId::FIRST,
        )
        .unwrap();
    lab.far
        .run(|| UdpSocket::bind((lab.far.ipv4(), 0)))
        .unwrap()
        .send_to(b"tick", group)
        .unwrap();
    assert_eq!(next_port(&mut driver), PORT);
    assert_eq!(subscriber.recv(&mut [0; 8]).unwrap(), 4);
}

#[test]
fn an_administrator_can_read_the_rules_and_cannot_flush_them() {
    let lab = near_lab();
    let mut driver = open_without_bpf(&lab);
    steer(&mut driver, PORT);
    let remote = Some(SocketAddr::from((lab.far.ipv6(), 99)));
    driver
        .device
        .steer(
            &Flow {
                protocol: Protocol::Tcp,
                local_address: lab.near.ipv6().into(),
                local_port: 80,
                remote,
            },
            QueueId::FIRST,
        )
        .unwrap();
    assert!(
        Command::new("nft")
            .args(["flush", "ruleset"])
            .status()
            .unwrap()
            .success()
    );
    let listing = Command::new("nft")
        .args(["list", "ruleset"])
        .output()
        .unwrap();
    let text = String::from_utf8_lossy(&listing.stdout);
    assert!(
        text.contains("198.18.0.1 . 7000") && text.contains("2001:db8::1 . 80 . 2001:db8::2 . 99"),
        "{listing:?}"
    );
}

#[test]
fn running_out_of_descriptors_at_any_step_is_named_and_leaks_nothing() {
    if let Some(mut alone) = again("/proc/self/exe") {
        return passes(&mut alone);
    }
    let _lab = near_lab();
    let (eth0, before, limit) = (
        interface("eth0"),
        descriptors(),
        getrlimit(Resource::Nofile),
    );
    let free_numbers = (0..).filter(|number| !before.contains(number));
    let mut outcomes = free_numbers.take(20).map(|ceiling| {
        setrlimit(
            Resource::Nofile,
            Rlimit {
                current: Some(ceiling as u64),
                ..limit
            },
        )
        .unwrap();
        let outcome = sidewire_drivers::open(DriverKind::Softnic, &eth0).map(drop);
        setrlimit(Resource::Nofile, limit).unwrap();
        assert_eq!((&descriptors(), unforked_mappings()), (&before, vec![]));
        outcome.inspect_err(|error| {
            assert!(error.to_string().contains("Too many open files"), "{error}")
        })
    });
    assert!(outcomes.next().unwrap().is_err() && outcomes.any(|outcome| outcome.is_ok()));
}

#[test]
fn with_bpf_a_flow_goes_back_at_once_after_dropping_root() {
    let lab = near_lab();
    let mut driver = open();
    let [first, _second] = [PORT, PORT + 1].map(|port| steer(&mut driver, port));
    give_up(CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW | CapabilitySet::BPF);
    driver.device.release(first);
    assert_kernel_gets(&lab, PORT);
}

#[test]
fn after_dropping_root_the_kernel_gets_its_flows_back_with_the_last() {
    // A child that another test is spawning would keep our sockets open.
    if let Some(mut alone) = again("/proc/self/exe") {
        return passes(&mut alone);
    }
    let lab = near_lab();
    let mut driver = open_without_bpf(&lab);
    let [first, second] = [PORT, PORT + 1].map(|port| steer(&mut driver, port));
    give_up(CapabilitySet::NET_ADMIN | CapabilitySet::NET_RAW);
    driver.device.release(first);
    send(&lab, PORT + 1);
    assert_eq!(next_port(&mut driver), PORT + 1);
    driver.device.release(second);
    assert_kernel_gets(&lab, PORT);
    assert_kernel_gets(&lab, PORT + 1);
}

#[test]
fn each_further_queue_takes_four_descriptors_until_there_are_no_more() {
    if let Some(mut alone) = again("/proc/self/exe") {
        return passes(&mut alone);
    }
    let lab = near_lab();
    let before = descriptors();
    let mut driver = open();
    let with_one = descriptors().len();
    let mut queues: Vec<_> = std::iter::from_fn(|| driver.device.open_queue().unwrap()).collect();
    assert_eq!((queues.len(), descriptors().len()), (28, with_one + 4 * 28));
    let last;
    (last, driver.queue) = queues.pop().unwrap();
    let flow = Flow {
        protocol: Protocol::Udp,
        local_address: lab.near.ipv4().into(),
        local_port: PORT,
        remote: None,
    };
    driver.device.steer(&flow, last).unwrap();
    send(&lab, PORT);
    assert_eq!(next_port(&mut driver), PORT);
    drop((driver, queues));
    assert_eq!((descriptors(), unforked_mappings()), (before, vec![]));
}
