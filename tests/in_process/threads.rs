//! Threads that contend for locks, sleep, and wake each other. ThreadSanitizer runs this too.

use std::io;
use std::net::TcpListener;
use std::ptr::{null, null_mut};
use std::thread;
use std::time::Duration;

use rustix::net::sockopt::{Timeout, set_socket_timeout};
use sidewire_runtime::calls::{self, Timeout::Milliseconds};

use crate::socket::{LAB, Socket};

/// More than may watch the devices, so that some depend on others for their frames.
const PAIRS: usize = 6;
const CONNECTIONS: usize = 4;
const MESSAGES: u8 = 30;

#[test]
fn no_wake_up_is_lost_between_readers_writers_and_the_service_thread() {
    let _turn = crate::take_turn();
    let listener = LAB.far.run(|| TcpListener::bind((LAB.far.ipv4(), 0)));
    let listener = &listener.unwrap();
    set_socket_timeout(listener, Timeout::Recv, Some(Duration::from_secs(60))).unwrap();
    LAB.near.enter().unwrap();
    thread::scope(|scope| {
        for _ in 0..PAIRS {
            scope.spawn(|| (0..CONNECTIONS).for_each(|_| echo(listener)));
            scope.spawn(|| (0..CONNECTIONS).for_each(|_| converse(listener)));
        }
    });
}

/// Each socket follows its thread, is brought home by another, and is polled across stacks.
#[test]
fn sockets_move_between_stacks_under_traffic() {
    let _turn = crate::take_turn();
    let listener = LAB.far.run(|| TcpListener::bind((LAB.far.ipv4(), 0)));
    let listener = &listener.unwrap();
    LAB.near.enter().unwrap();
    thread::scope(|scope| {
        let sockets = [(); 3].map(|()| {
            scope.spawn(|| echo(listener));
            Socket::connected(listener.local_addr().unwrap(), libc::SOCK_STREAM)
        });
        thread::scope(|scope| {
            let threads = sockets.each_ref().map(|it| scope.spawn(move || ping(it)));
            while !threads.iter().all(|it| it.is_finished()) {
                poll_once(&sockets);
                // The call needs the process, and fails.
                sockets[0].call(|fd| calls::listen(fd, 1));
                thread::sleep(Duration::from_millis(20));
            }
        });
    });
    let report = sidewire_tests::stat(std::process::id());
    assert!(report["stacks"].as_u64() > Some(1), "{report}");
    assert!(
        report["counters"]["stack_moves"].as_u64() >= Some(6),
        "{report}"
    );
}

fn ping(socket: &Socket) {
    for byte in (0..=255).cycle().take(1500) {
        send(socket, byte);
        assert_eq!(read(socket, byte % 16 == 0), Some(byte));
    }
}

fn poll_once(sockets: &[Socket; 3]) {
    let mut entries = sockets.each_ref().map(|it| libc::pollfd {
        fd: it.0,
        events: libc::POLLPRI,
        revents: 0,
    });
    // SAFETY: there are three entries.
    let ready = sockets[0]
        .call(|_| unsafe { calls::poll(entries.as_mut_ptr(), 3, Milliseconds(2), null()) });
    assert_eq!(ready, Some(0));
}

fn send(socket: &Socket, byte: u8) {
    let start = (&raw const byte).cast();
    // SAFETY: it is one byte.
    let sent = socket.call(|fd| unsafe { calls::sendto(fd, start, 1, 0, null(), 0) });
    assert_eq!(sent, Some(1));
}

fn echo(listener: &TcpListener) {
    let stream = listener.accept().unwrap().0;
    io::copy(&mut &stream, &mut &stream).unwrap();
}

fn converse(listener: &TcpListener) {
    let socket = Socket::connected(listener.local_addr().unwrap(), libc::SOCK_STREAM);
    thread::scope(|scope| {
        scope.spawn(|| write(&socket));
        for expected in 0..MESSAGES {
            assert_eq!(read(&socket, expected % 2 == 0), Some(expected));
        }
    });
    assert_eq!(read(&socket, false), None);
}

/// Pauses for less and for more than a reader spins.
fn write(socket: &Socket) {
    for byte in 0..MESSAGES {
        send(socket, byte);
        thread::sleep(Duration::from_micros(u64::from(byte) * 100));
    }
    socket
        .call(|fd| calls::shutdown(fd, libc::SHUT_WR))
        .unwrap();
}

/// Fails unless the call is the runtime's own.
fn read(socket: &Socket, polls: bool) -> Option<u8> {
    if polls {
        let (fd, events, revents) = (socket.0, libc::POLLIN, 0);
        let mut entry = libc::pollfd {
            fd,
            events,
            revents,
        };
        // SAFETY: it is one entry.
        let ready =
            socket.call(|_| unsafe { calls::poll(&mut entry, 1, Milliseconds(60_000), null()) });
        assert_eq!(ready, Some(1));
    }
    let mut byte = 0_u8;
    let start = (&raw mut byte).cast();
    // SAFETY: it is one byte.
    let length =
        socket.call(|fd| unsafe { calls::recvfrom(fd, start, 1, 0, null_mut(), null_mut()) });
    (length.unwrap() == 1).then_some(byte)
}
