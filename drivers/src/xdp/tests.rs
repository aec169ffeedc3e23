//! The system calls of an idle queue. A veth has no zero-copy mode, so these tests raise a NIC's flag
//! and switch busy polling on themselves.

use std::cell::Cell;
use std::net::UdpSocket;
use std::thread;

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use sidewire_host::Host;
use sidewire_lab::Lab;
use sidewire_sys::{filter, kernel};

use super::*;
use crate::Protocol;

const PORT: u16 = 7000;
const IDLE_POLLS: usize = 1000;

struct Rig {
    xdp: Xdp,
    sender: UdpSocket,
    _flows: Flows,
    _lab: Lab,
}

impl Rig {
    fn new() -> Self {
        let lab = Lab::new().unwrap();
        lab.near.enter().unwrap();
        let interfaces = Host::open().unwrap().interfaces().unwrap();
        let interface = interfaces.iter().find(|it| it.name == "eth0").unwrap();
        let (plan, mut flows) = (Plan::new(interface, Modes::Any), Flows::new().unwrap());
        let xdp = Xdp::open(plan.unwrap(), &flows).unwrap();
        let flow = Flow {
            protocol: Protocol::Udp,
            local_address: lab.near.ipv4().into(),
            local_port: PORT,
            remote: None,
        };
        flows.add(&flow).unwrap();
        let sender = lab.far.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
        sender.connect((lab.near.ipv4(), PORT)).unwrap();
        Self {
            xdp,
            sender,
            _flows: flows,
            _lab: lab,
        }
    }

    /// Has a frame come while nobody polls, and takes it once the descriptor tells of it.
    fn sleep_for_a_frame(&mut self) {
        self.xdp.arm().unwrap();
        self.sender.send(b"frame").unwrap();
        let limit = Timespec {
            tv_sec: 30,
            tv_nsec: 0,
        };
        loop {
            let descriptor = self.xdp.descriptor();
            let entry = PollFd::new(&descriptor, PollFlags::IN);
            assert_eq!(poll(&mut [entry], Some(&limit)), Ok(1));
            if self.xdp.receive(1, &mut |_| {}) == Ok(1) {
                return;
            }
            self.xdp.arm().unwrap();
        }
    }

    /// The calls are trapped and not made, on a thread of their own.
    fn calls_while_idle(&mut self) -> usize {
        thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });
        extern "C" fn count(_: libc::c_int) {
            CALLS.set(CALLS.get() + 1);
        }
        let idle = || {
            // SAFETY: the handler only counts.
            unsafe { libc::signal(libc::SIGSYS, count as *const () as usize) };
            trap(&[libc::SYS_recvfrom, libc::SYS_sendto, libc::SYS_ppoll]);
            (0..IDLE_POLLS).for_each(|_| assert_eq!(self.xdp.receive(1, &mut |_| {}), Ok(0)));
            CALLS.get()
        };
        thread::scope(|scope| scope.spawn(idle).join().unwrap())
    }
}

fn trap(calls: &[libc::c_long]) {
    let number = filter::instruction(libc::BPF_LD | libc::BPF_W | libc::BPF_ABS, 0, [0, 0]);
    let verdict = |it| vec![filter::instruction(libc::BPF_RET, it, [0, 0])];
    let rule = |&call| filter::only_if(number, call as u32, verdict(libc::SECCOMP_RET_TRAP));
    let mut rules: Vec<_> = calls.iter().flat_map(rule).collect();
    rules.extend(verdict(libc::SECCOMP_RET_ALLOW));
    let program = libc::sock_fprog {
        len: rules.len() as u16,
        filter: rules.as_mut_ptr(),
    };
    let mode = libc::SECCOMP_MODE_FILTER;
    // SAFETY: the kernel reads the program, which has as many instructions as it says.
    let result = unsafe { libc::prctl(libc::PR_SET_SECCOMP, mode, &program) };
    assert_eq!(result, 0);
}

#[test]
fn a_veth_is_polled_with_no_system_call() {
    let mut rig = Rig::new();
    rig.sleep_for_a_frame();
    assert_eq!(rig.calls_while_idle(), 0);
}

#[test]
fn a_starved_queue_is_woken_once_for_new_chunks() {
    let mut rig = Rig::new();
    for _ in 0..2 {
        rig.sleep_for_a_frame();
        // The driver may ask only after it has missed the chunk.
        rig.xdp.queues[0].pretend_starved(false);
        assert_eq!(rig.calls_while_idle(), 0);
        rig.xdp.queues[0].pretend_starved(true);
        assert_eq!(rig.calls_while_idle(), 1);
        assert_eq!(rig.calls_while_idle(), 0);
    }
}

#[test]
fn busy_polling_costs_one_call_a_poll_and_leaves_a_sleeper_its_frames() {
    let mut rig = Rig::new();
    rig.xdp.start_busy_polling().unwrap();
    let socket = rig.xdp.queues[0].as_fd().as_raw_fd();
    // The budget cannot be read.
    for (name, value) in [busy_poll::OPTIONS[0], busy_poll::OPTIONS[2]] {
        assert_eq!(kernel::int_option(socket, libc::SOL_SOCKET, name), value);
    }
    assert_eq!(rig.calls_while_idle(), 0, "no queue has had a frame");
    for _ in 0..2 {
        rig.sleep_for_a_frame();
        // The poll that ends a burst may be ahead of an answer, and so makes none.
        assert_eq!(rig.calls_while_idle(), IDLE_POLLS - 1);
    }
}
