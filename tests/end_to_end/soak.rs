//! Connections opened, used and closed by many threads under signals, for as long as is asked.

use std::net::{TcpListener, UdpSocket};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

use rustix::net::Shutdown;
use sidewire_tests::{Lab, Program, TIME_LIMIT, counters, wait_until};

use crate::rig::{Setup, address, ready};
use crate::subject::churn::{self, Clients};
use crate::{Cases, cases};

pub(crate) const CASES: Cases<fn(&Setup)> = cases![threads_open_use_and_close_under_signals];

/// Makes the run a long, paced one, in which memory and descriptors must stay flat.
const SECONDS: &str = "TEST_SOAK_SECONDS";
const PAUSE_OF_A_LONG_RUN: Duration = Duration::from_millis(50);
/// TIME-WAIT fills for a minute.
const SETTLING: Duration = Duration::from_secs(120);
/// The pool of ports, a bell for each thread that has slept, and the device's own.
const MOST_DESCRIPTORS: usize = 150;

fn threads_open_use_and_close_under_signals(setup: &Setup) {
    let length = env::var(SECONDS).map(|text| Duration::from_secs(text.parse().expect(SECONDS)));
    let pause = length
        .as_ref()
        .map_or(Duration::ZERO, |_| PAUSE_OF_A_LONG_RUN);
    let lab = &setup.lab();
    let (own, peer) = (address(&lab.near), address(&lab.far));
    let listener = start_servers(lab);
    let mut command = setup.subject(&format!("churn {own} {peer} {}", pause.as_millis()));
    let subject = ready(Program::start(
        &lab.near,
        command.env("SIDEWIRE_SPIN_US", "50"),
    ));
    let before = counters(&lab.near);
    subject.tell("start");
    let clients = Clients::default();
    thread::scope(|scope| {
        let _stop = Stop(&clients);
        scope.spawn(|| lab.far.run(|| clients.run(own, pause, false)));
        match length {
            Ok(length) => assert_flat(&watch(&subject, length)),
            Err(_) => wait_until("enough have come and gone", || {
                clients.calls() > 2 * MOST_DESCRIPTORS
            }),
        }
    });
    subject.tell("stop");
    subject.wait_for_output("done");
    wait_until("the descriptors have been closed", || {
        Usage::of(&subject).descriptors <= MOST_DESCRIPTORS
    });
    // A segment that follows a reset finds the flow given back.
    let seen = counters(&lab.near) - before;
    assert_eq!((seen.tcp_out, seen.udp_out), (seen.tcp_resets_out, 0));
    let output = subject.succeed();
    if pause > Duration::ZERO {
        println!("{} accepted; {output}", clients.calls());
    }
    rustix::net::shutdown(listener, Shutdown::Both).unwrap();
}

/// Echoes TCP and UDP on the far host.
fn start_servers(lab: &Lab) -> TcpListener {
    let own = address(&lab.far);
    let bind = || (TcpListener::bind(own), UdpSocket::bind(own));
    let (Ok(listener), Ok(socket)) = lab.far.run(bind) else {
        panic!("cannot bind {own}");
    };
    let serving = listener.try_clone().unwrap();
    thread::spawn(move || churn::serve(&serving));
    socket.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    thread::spawn(move || {
        let mut datagram = [0; 1500];
        while let Ok((length, from)) = socket.recv_from(&mut datagram) {
            // The signal handler's are empty, and it reads no answer.
            if length > 0 {
                socket.send_to(&datagram[..length], from).unwrap();
            }
        }
    });
    listener
}

/// Stops the clients even if the test fails.
struct Stop<'a>(&'a Clients);

impl Drop for Stop<'_> {
    fn drop(&mut self) {
        self.0.stop();
    }
}

#[derive(Clone, Copy, Debug)]
struct Usage {
    anonymous_kib: usize,
    descriptors: usize,
}

impl Usage {
    fn of(subject: &Program) -> Self {
        let descriptors = fs::read_dir(format!("/proc/{}/fd", subject.process.id()));
        Self {
            anonymous_kib: subject.memory("RssAnon").unwrap(),
            descriptors: descriptors.unwrap().count(),
        }
    }

    fn median(samples: &[Self]) -> Self {
        let median = |part: fn(&Self) -> usize| {
            let mut values: Vec<_> = samples.iter().map(part).collect();
            *values.select_nth_unstable(samples.len() / 2).1
        };
        Self {
            anonymous_kib: median(|it| it.anonymous_kib),
            descriptors: median(|it| it.descriptors),
        }
    }
}

/// A sample for each second after the settling.
fn watch(subject: &Program, length: Duration) -> Vec<Usage> {
    assert!(length >= 2 * SETTLING, "{SECONDS} must be at least 240");
    let (start, mut samples) = (Instant::now(), Vec::new());
    thread::sleep(SETTLING);
    while start.elapsed() < length {
        assert_eq!(subject.stderr(), "");
        samples.push(Usage::of(subject));
        thread::sleep(Duration::from_secs(1));
    }
    samples
}

fn assert_flat(samples: &[Usage]) {
    let quarters = samples.chunks_exact(samples.len() / 4).map(Usage::median);
    let quarters: Vec<_> = quarters.collect();
    println!("median of each quarter: {quarters:?}");
    let (first, last) = (quarters[0], quarters[3]);
    assert!(last.anonymous_kib <= first.anonymous_kib * 11 / 10);
    assert!(last.descriptors <= first.descriptors + 8);
}
