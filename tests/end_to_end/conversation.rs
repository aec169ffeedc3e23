//! The kernel peer's side of an echo.

use std::io::{Read, Write};
use std::net::{Shutdown, TcpStream, UdpSocket};

use crate::subject::payload::Payload;

/// Enough round trips that no stray frame can pass for them.
pub(crate) const ROUNDS: usize = 50;
pub(crate) const FRAMES: u64 = 2 * ROUNDS as u64;

/// In each round, every stream has its own message under way at once.
#[track_caller]
pub(crate) fn converse(streams: &[TcpStream], rounds: usize) {
    for round in 0..rounds {
        let message = |index| Payload::bytes(round * streams.len() + index, 64 + round * 50);
        for (index, mut stream) in streams.iter().enumerate() {
            stream.write_all(&message(index)).unwrap();
        }
        for (index, stream) in streams.iter().enumerate() {
            expect(stream, &message(index));
        }
    }
}

#[track_caller]
pub(crate) fn expect(mut stream: &TcpStream, expected: &[u8]) {
    let mut received = vec![0; expected.len()];
    stream.read_exact(&mut received).unwrap();
    assert!(received == expected, "wrong bytes on {stream:?}");
}

/// Ends each stream, and waits for the other side to do the same.
#[track_caller]
pub(crate) fn hang_up(streams: &[TcpStream]) {
    for stream in streams {
        stream.shutdown(Shutdown::Write).unwrap();
    }
    for mut stream in streams {
        assert_eq!(stream.read(&mut [0]).unwrap(), 0);
    }
}

#[track_caller]
pub(crate) fn echo_datagrams(socket: &UdpSocket, lengths: impl IntoIterator<Item = usize>) {
    let mut reply = vec![0; 1 << 16];
    for length in lengths {
        let datagram = Payload::bytes(length, length);
        socket.send(&datagram).unwrap();
        let received = socket.recv(&mut reply).unwrap();
        assert!(
            reply[..received] == datagram,
            "{length} bytes came back as {received} others"
        );
    }
}
