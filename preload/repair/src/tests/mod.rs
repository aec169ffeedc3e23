//! Connections with a kernel peer, moved between real kernel sockets and a stack.

mod endpoint;

use std::io::{ErrorKind, Read, Write};
use std::net::{Shutdown, TcpStream};
use std::os::fd::AsRawFd;
use std::thread;

use endpoint::Endpoint;
use libc::{
    POLLRDHUP, SO_RCVBUF, SO_REUSEADDR, SO_SNDBUF, SOL_SOCKET, SOL_TCP, TCP_INFO, TCP_MAXSEG,
};
use rustix::io::Errno;
use rustix::net::{self, AddressFamily, SendFlags, SocketType, sockopt};
use sidewire_stack::TcpState;
use sidewire_sys::kernel;

use super::restore;
use crate::clock;

fn pattern(length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    fastrand::Rng::with_seed(7).fill(&mut bytes);
    bytes
}

fn adopted() -> (Endpoint, TcpStream) {
    let (mut ours, peer) = Endpoint::accept("0.0.0.0", false);
    ours.adopt();
    (ours, peer)
}

#[track_caller]
fn expect(mut stream: &TcpStream, expected: &[u8]) {
    let mut bytes = vec![0; expected.len()];
    stream.read_exact(&mut bytes).unwrap();
    assert!(bytes == expected, "wrong bytes");
}

#[track_caller]
fn expect_end(mut stream: &TcpStream, expected: &[u8]) {
    expect(stream, expected);
    assert_eq!(stream.read(&mut [0]).unwrap(), 0);
}

fn kernel_state(stream: &TcpStream) -> u8 {
    kernel::option_bytes::<1>(stream.as_raw_fd(), SOL_TCP, TCP_INFO)[0]
}

fn wait_for_state(ours: &mut Endpoint, state: TcpState) {
    ours.poll_until(|it| it.stack.state(it.id().unwrap()) == state);
}

/// Exchanges streams, and moves the connection whenever they have come a little further.
fn travel(wildcard: &str, over_ipv6: bool, loss: u8, length: usize) {
    let (mut ours, peer) = Endpoint::accept(wildcard, over_ipv6);
    let (stream, mut rng) = (&pattern(length), fastrand::Rng::with_seed(2));
    let (mut written, mut read, mut next_move, mut moves) = (0, 0, 0, 0);
    let mut room = vec![0; 1 << 16];
    ours.link.loss = loss;
    thread::scope(|scope| {
        scope.spawn(|| (&peer).write_all(stream).unwrap());
        let reader = scope.spawn(|| expect(&peer, stream));
        ours.poll_until(|ours| {
            written += ours.write(&stream[written..length.min(written + rng.usize(..1 << 16))]);
            let count = ours.read(&mut room[..rng.usize(1..1 << 16)]);
            assert!(
                room[..count] == stream[read..read + count],
                "wrong bytes at {read}"
            );
            read += count;
            if written + read >= next_move {
                (next_move, moves) = (written + read + rng.usize(1..length / 20), moves + 1);
                match ours.id() {
                    Some(_) => ours.hand_back(),
                    None => ours.adopt(),
                }
            }
            read == length && reader.is_finished()
        });
    });
    assert!(moves > 20);
}

#[test]
fn an_ipv4_connection_travels() {
    travel("0.0.0.0", false, 0, 8 << 20);
}

#[test]
fn an_ipv6_connection_travels() {
    travel("::", true, 0, 8 << 20);
}

#[test]
fn a_mapped_connection_travels_over_a_lossy_link() {
    travel("::", false, 2, 2 << 20);
}

#[test]
fn a_new_socket_takes_queues_larger_than_its_buffers_and_keeps_its_settings() {
    let (mut ours, peer) = adopted();
    let (stream, mut written) = (pattern(1 << 20), 0);
    (&peer).write_all(&stream[..40_000]).unwrap();
    ours.poll_until(|it| {
        written += it.write(&stream[written..]);
        let info = it.stack.info(clock::now(), it.id().unwrap());
        info.send_window == 0 && info.bytes_received == 40_000
    });
    ours.socket = net::socket(AddressFamily::INET, SocketType::STREAM, None)
        .unwrap()
        .into();
    sockopt::set_socket_send_buffer_size(&ours.socket, 4096).unwrap();
    sockopt::set_socket_recv_buffer_size(&ours.socket, 4096).unwrap();
    ours.hand_back();
    let fd = ours.socket.as_raw_fd();
    let settings =
        [SO_SNDBUF, SO_RCVBUF, SO_REUSEADDR].map(|it| kernel::int_option(fd, SOL_SOCKET, it));
    assert_eq!(settings, [8192, 8192, 0]);
    assert_eq!(kernel::int_option(fd, SOL_TCP, TCP_MAXSEG), 1448);
    expect(ours.settled(), &stream[..40_000]);
    expect(&peer, &stream[..written]);
}

#[test]
fn the_peers_fin_is_replayed() {
    let (mut ours, mut peer) = adopted();
    peer.write_all(b"last").unwrap();
    peer.shutdown(Shutdown::Write).unwrap();
    wait_for_state(&mut ours, TcpState::CloseWait);
    ours.hand_back();
    assert_eq!(kernel_state(&ours.socket), TcpState::CloseWait as u8);
    expect_end(ours.settled(), b"last");
    ours.socket.write_all(b"reply").unwrap();
    ours.socket.shutdown(Shutdown::Write).unwrap();
    expect_end(&peer, b"reply");
}

#[test]
fn our_fin_carries_on_whether_queued_lost_or_acknowledged() {
    for stage in 0..3 {
        let (mut ours, mut peer) = adopted();
        ours.link.loss = if stage == 1 { 100 } else { 0 };
        assert_eq!(ours.write(b"last"), 4);
        ours.shut_down(Shutdown::Write);
        match stage {
            0 => {}
            1 => ours.poll(),
            _ => wait_for_state(&mut ours, TcpState::FinWait2),
        }
        ours.hand_back();
        expect_end(&peer, b"last");
        assert_eq!(
            ours.socket.write(b"x").unwrap_err().kind(),
            ErrorKind::BrokenPipe
        );
        peer.write_all(b"reply").unwrap();
        drop(peer);
        expect_end(ours.settled(), b"reply");
    }
}

#[test]
fn a_connection_that_has_ended_keeps_its_unread_bytes() {
    let (mut ours, mut peer) = adopted();
    ours.shut_down(Shutdown::Write);
    wait_for_state(&mut ours, TcpState::FinWait2);
    peer.write_all(b"last").unwrap();
    drop(peer);
    wait_for_state(&mut ours, TcpState::Closed);
    ours.hand_back();
    assert_eq!(kernel_state(&ours.socket), TcpState::Closed as u8);
    expect_end(ours.settled(), b"last");
    assert!(ours.socket.take_error().unwrap().is_none());
}

#[test]
fn a_reset_is_reported_once_and_after_the_data() {
    for was_reported in [false, true] {
        let (mut ours, mut peer) = adopted();
        peer.write_all(b"last").unwrap();
        sockopt::set_socket_linger(&peer, Some(std::time::Duration::ZERO)).unwrap();
        drop(peer);
        wait_for_state(&mut ours, TcpState::Closed);
        if was_reported {
            ours.stack.take_error(ours.id().unwrap());
        }
        ours.hand_back();
        expect(ours.settled(), b"last");
        let next = ours.socket.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(
            next,
            if was_reported {
                Ok(0)
            } else {
                Err(ErrorKind::ConnectionReset)
            }
        );
    }
}

#[test]
fn a_shut_read_half_travels_both_ways() {
    let (mut ours, _peer) = Endpoint::accept("0.0.0.0", false);
    ours.socket.shutdown(Shutdown::Read).unwrap();
    ours.adopt();
    ours.hand_back();
    assert_eq!(
        kernel::readiness(ours.socket.as_raw_fd(), POLLRDHUP),
        POLLRDHUP
    );
}

#[test]
fn a_thawed_connection_carries_on() {
    let (ours, mut peer) = Endpoint::accept("0.0.0.0", false);
    drop(ours.freeze().unwrap());
    assert_eq!(
        kernel::int_option(ours.socket.as_raw_fd(), SOL_SOCKET, SO_REUSEADDR),
        1
    );
    peer.write_all(b"ping").unwrap();
    expect(ours.settled(), b"ping");
    ours.settled().write_all(b"pong").unwrap();
    expect(&peer, b"pong");
}

/// No flow rule hides these segments, so they stand for those that came just before one.
#[test]
fn a_frozen_connection_takes_nothing_more() {
    let (ours, mut peer) = Endpoint::accept("0.0.0.0", false);
    let fd = ours.socket.as_raw_fd();
    peer.set_nodelay(true).unwrap();
    let frozen = ours.freeze().unwrap();
    for byte in b"late" {
        peer.write_all(&[*byte]).unwrap();
    }
    assert_eq!(kernel::queue_length(fd, libc::FIONREAD), 0);
    drop(frozen);
    expect(ours.settled(), b"late");
}

#[test]
fn a_socket_that_stays_frozen_resets_no_late_segment_and_refuses_io() {
    let (mut ours, mut peer) = Endpoint::accept("0.0.0.0", false);
    peer.write_all(b"early").unwrap();
    ours.poll_until(|it| kernel::queue_length(it.socket.as_raw_fd(), libc::FIONREAD) == 5);
    ours.freeze().unwrap().0.keep();
    peer.write_all(b"late").unwrap();
    let drops = |it: &mut Endpoint| {
        let memory: [u8; 36] = kernel::option_bytes(it.socket.as_raw_fd(), SOL_SOCKET, 55);
        memory.as_chunks::<4>().0[libc::SK_MEMINFO_DROPS as usize] != [0; 4]
    };
    ours.poll_until(drops);
    assert!(peer.take_error().unwrap().is_none());
    assert!(ours.socket.peer_addr().is_ok());
    assert!(ours.socket.read(&mut [0; 5]).is_err() && ours.socket.write(b"x").is_err());
}

#[test]
fn urgent_data_and_a_half_closed_connection_are_not_frozen() {
    let (mut ours, mut peer) = Endpoint::accept("0.0.0.0", false);
    peer.write_all(b"ab").unwrap();
    net::send(&peer, b"!", SendFlags::OOB).unwrap();
    ours.poll_until(|it| net::recv(&it.socket, &mut [0], net::RecvFlags::OOB).is_ok());
    assert_eq!(ours.freeze().unwrap_err(), Errno::OPNOTSUPP);
    drop(peer);
    expect_end(ours.settled(), b"ab");
    assert_eq!(ours.freeze().unwrap_err(), Errno::NOTCONN);
}

#[test]
fn a_failed_restore_leaves_the_connection_with_the_stack() {
    let (mut ours, peer) = adopted();
    let mut snapshot = ours
        .stack
        .snapshot(clock::now(), ours.id().unwrap())
        .unwrap();
    snapshot.sent = 1;
    let outcome = restore(
        ours.socket.as_raw_fd(),
        ours.family,
        &snapshot,
        &Default::default(),
        false,
        &mut |_| panic!(),
    );
    assert_eq!(outcome, Err(Errno::INVAL));
    assert!(ours.socket.peer_addr().is_err() && ours.socket.take_error().unwrap().is_none());
    assert_eq!(ours.write(b"still"), 5);
    ours.poll();
    expect(&peer, b"still");
}
