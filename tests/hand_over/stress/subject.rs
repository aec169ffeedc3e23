//! The accelerated side of the stress test. A child uses every connection to have it handed back,
//! and goes to have them adopted. The kernel itself says whether each move happened.

use super::stream::{End, Totals};
use super::{CONNECTIONS, Route};
use crate::children::{Child, Cue};
use crate::kit::use_all;
use crate::proof::kernel_has_connection;
use sidewire_tests::{Random, wait_until};
use std::net::{IpAddr, TcpListener, TcpStream};
use std::os::fd::{AsRawFd, RawFd};
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};
use std::time::Duration;
use std::{io, panic, process, thread};

const FORK_INTERVAL: Duration = Duration::from_millis(30);

pub(crate) fn main(plan: &[String]) {
    panic::set_hook(Box::new(|panic| {
        eprintln!("{panic}");
        process::abort();
    }));
    let [seed, rounds] = [0, 1].map(|index| plan[index].parse().unwrap());
    let hosts = [2, 4].map(|host| [0, 1].map(|family| plan[host + family].parse().unwrap()));
    let (mut listeners, streams) = connect(hosts);
    // One listener moves along with the connections.
    listeners.truncate(2);
    let moving: Vec<_> = listeners.iter().flatten().map(AsRawFd::as_raw_fd).collect();
    let ends = streams.into_iter().enumerate();
    let ends: Vec<_> = ends
        .map(|(index, ours)| End::new(ours, seed, index, true))
        .collect();
    let stop = AtomicBool::new(false);
    await_order();
    thread::scope(|scope| {
        for end in &ends {
            scope.spawn(|| end.run(&stop));
        }
        let (mut random, mut moves) = (Random::new(seed), 0);
        for round in 0..rounds {
            moves += there_and_back(&ends, &moving, &mut random);
            println!("round {round}");
        }
        println!("{moves} each way");
        progress_through_forks(&ends, rounds);
        println!("no stream has stalled");
        await_order();
        stop.store(true, Relaxed);
    });
    for (index, Totals { sent, received }) in ends.iter().map(End::totals).enumerate() {
        println!("connection {index} sent {sent} and received {received}");
    }
}

fn await_order() {
    io::stdin().read_line(&mut String::new()).unwrap();
}

fn connect(hosts: [[IpAddr; 2]; 2]) -> (Vec<Option<TcpListener>>, Vec<TcpStream>) {
    let routes: Vec<_> = (0..CONNECTIONS)
        .map(|index| Route::of(index, hosts))
        .collect();
    let listen = |route: &Route| {
        let bind = || TcpListener::bind(route.address).unwrap();
        route.subject_listens.then(bind)
    };
    let listeners: Vec<_> = routes.iter().map(listen).collect();
    println!("listening");
    let join = |(route, listener): (&Route, &Option<TcpListener>)| match listener {
        Some(listener) => listener.accept().unwrap().0,
        None => TcpStream::connect(route.address).unwrap(),
    };
    let streams = routes.iter().zip(&listeners).map(join).collect();
    (listeners, streams)
}

/// Returns how many connections the kernel had, and has no more.
fn there_and_back(ends: &[End], listeners: &[RawFd], random: &mut Random) -> usize {
    let with_kernel = || {
        ends.iter()
            .filter(|end| kernel_has_connection(end.fd()))
            .count()
    };
    dwell(ends, random);
    assert_eq!(with_kernel(), 0, "connections went to the kernel unasked");
    let used = Cue::new();
    let child = Child::fork(|| {
        use_all(ends.iter().map(End::fd).chain(listeners.iter().copied()));
        used.give();
        // SAFETY: it has no precondition.
        unsafe { libc::pause() };
    });
    used.take();
    let handed_back = with_kernel();
    dwell(ends, random);
    assert_eq!(
        (handed_back, with_kernel()),
        (ends.len(), ends.len()),
        "shared connections"
    );
    child.kill();
    wait_until("every connection is adopted", || with_kernel() == 0);
    handed_back
}

/// A child uses every connection each [`FORK_INTERVAL`], which is sooner than any retransmission.
fn progress_through_forks(ends: &[End], rounds: u64) {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| {
            while !is_done.load(Relaxed) {
                Child::fork(|| use_all(ends.iter().map(End::fd))).wait();
                thread::sleep(FORK_INTERVAL);
            }
        });
        for round in 0..rounds {
            println!("forking {round}");
            thread::sleep(2 * FORK_INTERVAL);
            for (end, earlier) in ends
                .iter()
                .map(|end| (end, end.totals()))
                .collect::<Vec<_>>()
            {
                wait_until("a connection makes progress", || end.is_past(&earlier));
            }
        }
        is_done.store(true, Relaxed);
    });
    wait_until("every connection is adopted", || {
        !ends.iter().any(|end| kernel_has_connection(end.fd()))
    });
}

/// Waits for a random time and, now and then, until one connection has moved bytes both ways.
fn dwell(ends: &[End], random: &mut Random) {
    let watched = ends.get(random.below(4 * ends.len()));
    let watched = watched.map(|end| (end, end.totals()));
    random.pause(16);
    if let Some((end, earlier)) = watched {
        wait_until("a connection makes progress", || end.is_past(&earlier));
    }
}
