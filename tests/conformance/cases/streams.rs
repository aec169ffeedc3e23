//! Reading and writing a connection.

use crate::kit::*;

cases! {
    CONNECTIONS: [
        boundaries_vanish, peek, peek_across_segments, wait_all, wait_all_ends_early,
        wait_all_with_peek, dont_wait, more, discard, empty_calls, vectors, messages,
        addresses_are_ignored, partial_write, blocking_write_is_whole, back_pressure_on_the_peer,
        bulk_both_ways, lost_segments_are_sent_again, low_water_mark,
    ],
    IPV4: [
        vector_errors, null_buffers, batches, no_urgent_data, no_error_queue, file_calls,
        tiny_writes, harmless_flags, positioned_vectors, queue_lengths,
    ],
}

fn boundaries_vanish() {
    let (ours, peer) = connection();
    for piece in [&b"one "[..], b"two ", b"three"] {
        peer.deliver(piece, &ours);
    }
    see!(ours.read(6));
    see!(ours.read(100));
}

fn peek() {
    let (ours, peer) = connection();
    see!(ours.recv(4, MSG_PEEK | MSG_DONTWAIT));
    see!(blocked_until(
        || ours.recv(4, MSG_PEEK),
        |_| peer.write(b"abcdef")
    ));
    see!(ours.recv(100, MSG_PEEK));
    see!(ours.unread());
    see!(ours.read(2));
    drop(peer);
    ours.await_event(POLLRDHUP);
    see!(ours.recv(100, MSG_PEEK));
    see!(ours.read(100));
    see!(ours.recv(100, MSG_PEEK));
}

fn peek_across_segments() {
    let (ours, peer) = connection();
    for _ in 0..12 {
        peer.deliver(&pattern(25_000), &ours);
        see!(ours.recv_message(Message::room(&[7, 0, 24_993]), MSG_PEEK));
        see!(ours.read(25_000));
    }
}

fn wait_all() {
    let (ours, peer) = connection();
    peer.deliver(b"ab", &ours);
    see!(blocked_until(
        || ours.recv(5, MSG_WAITALL),
        |_| peer.write(b"cdefg")
    ));
    see!(ours.recv(5, MSG_WAITALL | MSG_DONTWAIT));
    let data = pattern(1 << 20);
    see!(together(
        || ours.recv(data.len(), MSG_WAITALL),
        || peer.write(&data)
    ));
}

fn wait_all_ends_early() {
    let (ours, peer) = connection();
    peer.deliver(b"before FIN", &ours);
    see!(blocked_until(|| ours.recv(99, MSG_WAITALL), |_| drop(peer)));
    let (ours, peer) = connection();
    peer.deliver(b"before RST", &ours);
    see!(blocked_until(
        || ours.recv(99, MSG_WAITALL),
        |_| peer.reset()
    ));
    see!(ours.recv(99, MSG_WAITALL));
    let (ours, peer) = connection();
    ours.set(SOL_SOCKET, SO_RCVTIMEO, time_value(SHORT_MS.into()))
        .unwrap();
    peer.deliver(b"before the timeout", &ours);
    see!(waited(|| ours.recv(99, MSG_WAITALL)));
}

fn wait_all_with_peek() {
    let (ours, peer) = connection();
    peer.deliver(b"ab", &ours);
    see!(blocked_until(
        || ours.recv(4, MSG_WAITALL | MSG_PEEK),
        |_| peer.write(b"cde")
    ));
    see!(ours.read(16));
}

fn dont_wait() {
    let (ours, peer) = connection();
    see!(ours.recv_now());
    see!(ours.fcntl(F_GETFL, 0));
    see!(blocked_until(|| ours.read(1), |_| peer.write(b"x")));
    see!(ours.ioctl(FIONBIO, 1));
    see!((ours.fcntl(F_GETFL, 0), ours.read(1)));
    see!(ours.fcntl(F_SETFL, 0));
    see!(blocked_until(|| ours.read(1), |_| peer.write(b"y")));
}

fn more() {
    let (ours, peer) = connection();
    let (ours, tap) = (ours.with(IPPROTO_TCP, TCP_NODELAY, 1), Tap::new());
    see!(ours.send(b"head ", MSG_MORE));
    see!(ours.send(b"body ", MSG_MORE));
    see!(ours.send(b"tail", 0));
    see!(tap.next_with_data().payload);
    see!(peer.read_exactly(14));
    see!(ours.send(b"never finished", MSG_MORE));
    see!(peer.read_exactly(14));
    see!(ours.send(b"then closed", MSG_MORE));
    drop(ours);
    see!(peer.read_to_end());
}

fn discard() {
    let (ours, peer) = connection();
    peer.deliver(b"abcdefgh", &ours);
    see!(ours.recv_message(Message::room(&[3]), MSG_TRUNC | MSG_PEEK));
    see!(ours.recv_message(Message::room(&[3]), MSG_TRUNC));
    see!(call!(recv(ours.fd, null_mut(), 2, MSG_TRUNC)));
    see!(ours.read(16));
}

fn empty_calls() {
    let (ours, peer) = connection();
    see!((
        ours.write(b""),
        ours.send(b"", 0),
        ours.send_message(Message::of(&[]), 0)
    ));
    see!(ours.read(0));
    see!(ours.recv(0, MSG_DONTWAIT));
    see!(call!(readv(ours.fd, null(), 0)));
    peer.deliver(b"x", &ours);
    see!((ours.read(0), ours.recv(0, 0), ours.unread()));
    see!(peer.recv_now());
    ours.shutdown(SHUT_WR).unwrap();
    see!((
        ours.write(b""),
        ours.send(b"", 0),
        call!(writev(ours.fd, null(), 0))
    ));
    see!(ours.read(1));
}

fn vectors() {
    let (ours, peer) = connection();
    let large = pattern(5000);
    let message = Message::of(&[b"ab", b"", &large, b"z"]);
    see!(call!(writev(ours.fd, message.vectors(), 4)));
    see!(peer.read_exactly(5003));
    peer.deliver(b"0123456", &ours);
    let room = Message::room(&[2, 0, 3, 4, 1]);
    see!(call!(readv(ours.fd, room.vectors(), 5)));
    see!(room.parts());
}

fn vector_errors() {
    let (ours, peer) = connection();
    let many = Message::of(&[&b"x"[..]; 1025]);
    for count in [-1, 1025, 1024] {
        see!(count, call!(writev(ours.fd, many.vectors(), count)));
    }
    see!(peer.read_exactly(1024));
    see!(call!(readv(ours.fd, many.vectors(), 1025)));
    see!(ours.send_message(many, 0));
    see!(ours.recv_message(Message::room(&[1; 1025]), 0).err());
    let huge = iovec {
        iov_base: null_mut(),
        iov_len: usize::MAX,
    };
    see!(call!(writev(ours.fd, &huge, 1)));
    see!(call!(readv(ours.fd, &huge, 1)));
}

fn null_buffers() {
    let (ours, peer) = connection();
    peer.deliver(b"kept", &ours);
    see!(call!(write(ours.fd, null(), 4)));
    see!(call!(read(ours.fd, null_mut(), 4)));
    see!(call!(writev(ours.fd, null(), 1)));
    see!(call!(sendmsg(ours.fd, null(), 0)));
    see!(call!(recvmsg(ours.fd, null_mut(), 0)));
    see!(call!(getsockname(ours.fd, null_mut(), null_mut())));
    see!(call!(getsockopt(
        ours.fd,
        SOL_SOCKET,
        SO_ERROR,
        null_mut(),
        null_mut()
    )));
    see!(call!(setsockopt(
        ours.fd,
        IPPROTO_TCP,
        TCP_NODELAY,
        null(),
        4
    )));
    see!(call!(ioctl(ours.fd, FIONREAD, null_mut::<c_int>())));
    see!(ours.read(16));
}

fn messages() {
    let (ours, peer) = connection();
    see!(ours.send_message(Message::of(&[b"ab", b"cd"]), 0));
    see!(peer.read_exactly(4));
    peer.deliver(b"0123456789", &ours);
    see!(ours.recv_message(Message::room(&[2, 3]), 0));
    see!(ours.recv_from(16));
}

fn addresses_are_ignored() {
    let (ours, peer) = connection();
    see!(ours.send_to(b"a", VACANT.port(9)));
    see!(ours.send_message(Message::of(&[b"b"]).to(VACANT.port(9)), 0));
    see!(peer.read_exactly(2));
}

fn batches() {
    let (ours, peer) = connection();
    see!(ours.send_batch(&mut [Message::of(&[b"one"]), Message::of(&[b"two"])]));
    see!(peer.read_exactly(6));
    peer.deliver(b"eight...and more", &ours);
    see!(ours.recv_batch(3, MSG_DONTWAIT, None));
}

fn partial_write() {
    let (ours, peer) = narrow_connection();
    let (ours, data) = (ours.nonblocking(), pattern(1 << 20));
    let count = ours.write(&data).unwrap() as usize;
    see!((16384..data.len()).contains(&count));
    let rest = ours.fill();
    see!(ours.write(b"x"));
    drop(ours);
    see!(peer.read_to_end() == Ok(Bytes([&data[..count], &rest.0].concat())));
}

fn blocking_write_is_whole() {
    let (ours, peer) = narrow_connection();
    let data = pattern(400_000);
    let halves = Message::of(&[&data[..150_001], &data[150_001..]]);
    let read = |_| assert!(peer.read_exactly(data.len()).0 == data);
    see!(blocked_until(|| ours.write(&data), read));
    see!(blocked_until(
        || call!(writev(ours.fd, halves.vectors(), 2)),
        read
    ));
}

fn back_pressure_on_the_peer() {
    let (ours, peer) = narrow_connection();
    let sent = peer.fill();
    see!(sent.0.len() < 200_000);
    see!(ours.read_exactly(sent.0.len()) == sent);
    see!(transfer(&peer, &ours, 300_000));
}

fn bulk_both_ways() {
    let (ours, peer) = connection();
    see!(transfer(&ours, &peer, 4 << 20));
    see!(transfer(&peer, &ours, 4 << 20));
}

fn tiny_writes() {
    let (ours, peer) = connection();
    let ours = ours.with(IPPROTO_TCP, TCP_NODELAY, 1);
    let data = pattern(3000);
    for (from, to) in [(&ours, &peer), (&peer, &ours)] {
        let write = || data.chunks(1).all(|byte| from.write(byte) == Ok(1));
        see!(together(write, || to.read_exactly(data.len())));
    }
}

fn lost_segments_are_sent_again() {
    let ((ours, peer), tap) = (connection(), Tap::new());
    peer.deafen();
    see!(ours.write(&pattern(5000)));
    tap.next_with_data();
    see!(ours.unacknowledged());
    peer.hear_again();
    see!(peer.read_exactly(5000));
}

fn low_water_mark() {
    let (ours, peer) = connection();
    let ours = ours.with(SOL_SOCKET, SO_RCVLOWAT, 4);
    peer.deliver(b"ab", &ours);
    see!(blocked_until(|| ours.read(16), |_| peer.write(b"cdef")));
    peer.deliver(b"ghi", &ours);
    see!(ours.read(2));
    see!(ours.recv_now());
    peer.deliver(b"j", &ours);
    see!(blocked_until(|| ours.read(16), |_| drop(peer)));
}

fn no_urgent_data() {
    let (ours, peer) = connection();
    peer.deliver(b"plain", &ours);
    see!(ours.recv(1, MSG_OOB));
    see!(ours.ioctl(SIOCATMARK, -1));
    see!(ours.read(16));
}

fn no_error_queue() {
    let (ours, peer) = connection();
    peer.deliver(b"plain", &ours);
    see!(ours.recv(16, MSG_ERRQUEUE));
    see!(ours.read(16));
}

fn harmless_flags() {
    let (ours, peer) = connection();
    for flag in [MSG_CONFIRM, MSG_DONTROUTE, MSG_WAITALL, MSG_ZEROCOPY] {
        see!(flag, (ours.send(b"x", flag), peer.read(1)));
    }
    peer.deliver(b"xy", &ours);
    see!((ours.recv(1, MSG_NOSIGNAL), ours.recv(1, MSG_CMSG_CLOEXEC)));
}

fn file_calls() {
    let (ours, peer) = connection();
    peer.deliver(b"x", &ours);
    let mut status = stat::zeroed();
    see!((call!(fstat(ours.fd, &mut status)), status.st_mode));
    see!(call!(lseek(ours.fd, 0, SEEK_CUR)));
    see!(filled(1, |buffer| call!(pread(ours.fd, buffer, 1, 0))));
    see!(call!(pwrite(ours.fd, c"x".as_ptr().cast(), 1, 0)));
    see!(call!(fsync(ours.fd)));
    see!(ours.ioctl(TIOCGPGRP, 0));
    see!(ours.read(1));
}

fn positioned_vectors() {
    let (ours, peer) = connection();
    let (message, room) = (Message::of(&[b"ab"]), Message::room(&[4]));
    see!(call!(pwritev2(ours.fd, message.vectors(), 1, -1, 0)));
    see!(call!(pwritev2(ours.fd, message.vectors(), 1, 0, 0)));
    see!(peer.read(4));
    see!(call!(preadv2(ours.fd, room.vectors(), 1, -1, RWF_NOWAIT)));
    peer.deliver(b"cd", &ours);
    see!(call!(preadv2(ours.fd, room.vectors(), 1, 0, 0)));
    see!((
        call!(preadv2(ours.fd, room.vectors(), 1, -1, 0)),
        room.parts()
    ));
}

fn queue_lengths() {
    let (ours, peer) = connection();
    let lengths = || {
        (
            ours.unread(),
            ours.unacknowledged(),
            ours.ioctl(SIOCOUTQNSD, -1),
        )
    };
    see!(lengths());
    peer.deliver(b"12345", &ours);
    peer.shutdown(SHUT_WR).unwrap();
    ours.await_event(POLLRDHUP);
    see!("the FIN is not counted", lengths());
    peer.deafen();
    ours.write(b"123").unwrap();
    see!("sent", lengths());
    ours.write(b"45").unwrap();
    see!(ours.unacknowledged());
    peer.hear_again();
    await_acknowledged(&ours);
    see!(lengths());
    let listener = listener();
    see!((listener.unread(), listener.unacknowledged(), tcp().unread()));
    see!(ours.read(16));
}
