//! Showing from the kernel's counters who carries a socket's traffic.

use super::kit::raw::system_call;
use super::kit::*;
use std::env;

/// Only for what has no counterpart on Linux, such as waiting for an adoption.
pub fn under_sidewire() -> bool {
    env::var_os("SIDEWIRE_DRIVER").is_some()
}

/// Asks the kernel itself, past the preload, whether it has the descriptor's connection. Beside
/// a ring it always has one, so there `sidewire stat` is asked.
pub fn kernel_has_connection(fd: c_int) -> bool {
    if is_case_on_rings() && under_sidewire() {
        return reported(&format!("/sockets/{fd}/accelerated")) == 0;
    }
    // A frozen socket is connected too, but takes not even an empty write.
    let mut name = RawAddress::empty();
    // The service thread may empty one between the two calls, so one look is not enough.
    (0..3).all(|_| {
        system_call!(SYS_getpeername, fd, name.as_mut_ptr(), &raw mut name.length).is_ok()
            && system_call!(SYS_sendto, fd, c"".as_ptr(), 0, MSG_DONTWAIT | MSG_NOSIGNAL)
                != Err(Errno(EINVAL))
    })
}

/// Every TCP segment and UDP datagram that our host's kernel has handled so far.
pub fn kernel_packets() -> u64 {
    let snmp = read_hidden("/proc/thread-self/net/snmp");
    let snmp6 = read_hidden("/proc/thread-self/net/snmp6");
    let lines: Vec<_> = snmp.lines().collect();
    let columns = lines.chunks(2).filter(|pair| !pair[0].starts_with("Ip"));
    let columns = columns.flat_map(|pair| pair[0].split(' ').zip(pair[1].split(' ')));
    let rows = snmp6.lines().filter_map(|line| line.split_once('\t'));
    let counts_packets = |name: &str| {
        let endings = ["Segs", "InDatagrams", "OutDatagrams", "InErrors", "NoPorts"];
        endings.iter().any(|ending| name.trim().ends_with(ending))
    };
    columns
        .chain(rows.filter(|(name, _)| name.starts_with("Udp6")))
        .filter(|(name, _)| counts_packets(name))
        .map(|(_, value)| value.parse::<u64>().unwrap())
        .sum()
}

/// Repeats `traffic` until the kernel takes no part in it, and then once more as a stretch that
/// the runner checks. It must observe nothing, since it runs any number of times.
#[track_caller]
pub fn becomes_accelerated(mut traffic: impl FnMut()) {
    carried_by(Carrier::Either);
    eventually(|| {
        let before = kernel_packets();
        traffic();
        !under_sidewire() || kernel_packets() == before
    });
    is_accelerated(traffic);
}

pub fn is_accelerated(traffic: impl FnOnce()) {
    stretch(Carrier::Sidewire, traffic);
}

pub fn is_with_the_kernel(traffic: impl FnOnce()) {
    stretch(Carrier::Kernel, traffic);
}

fn stretch(carrier: Carrier, traffic: impl FnOnce()) {
    carried_by(carrier);
    traffic();
    carried_by(Carrier::Either);
}

/// Waits for an adoption without sending anything.
#[track_caller]
pub fn await_adoption(ours: &Descriptor) {
    if is_case_on_rings() {
        return ours.await_ring();
    }
    eventually(|| !under_sidewire() || !kernel_has_connection(ours.fd));
}

/// The same in a child that has no accelerated socket yet, and so adopts only inside its calls.
#[track_caller]
pub fn await_first_adoption(ours: &Descriptor) {
    if is_case_on_rings() {
        eventually(|| {
            _ = ours.recv(1, MSG_PEEK | MSG_DONTWAIT);
            !under_sidewire() || read_hidden("/proc/self/maps").contains("sidewire-ring")
        });
        return await_adoption(ours);
    }
    eventually(|| {
        ours.poll(POLLPRI, 1).unwrap();
        !under_sidewire() || !kernel_has_connection(ours.fd)
    });
}

/// Whether threads can have stacks of their own.
fn has_queues() -> bool {
    env::var("SIDEWIRE_DRIVER").is_ok_and(|it| it != "xdp" && it != "ud")
}

fn stack_of(ours: &Descriptor) -> u64 {
    reported(&format!("/sockets/{}/stack", ours.fd))
}

/// Has a new thread repeat `call` until the socket is on that thread's stack.
#[track_caller]
pub fn draw_by(ours: &Descriptor, mut call: impl FnMut() + Send) {
    let draw = || {
        eventually(|| {
            (0..300).for_each(|_| call());
            !has_queues() || stack_of(ours) != 0
        })
    };
    together(|| (), draw);
}

/// The same with calls that take nothing.
#[track_caller]
pub fn draw(ours: &Descriptor) {
    draw_by(ours, || _ = ours.recv(1, MSG_PEEK | MSG_DONTWAIT));
}

/// Brings a socket back to the first stack, by a change of its descriptors.
#[track_caller]
pub fn recall(ours: &Descriptor) {
    drop(ours.duplicate());
    assert!(!under_sidewire() || stack_of(ours) == 0);
}
