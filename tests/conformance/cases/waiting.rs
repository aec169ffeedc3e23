//! poll and select, timeouts, and what wakes a blocked thread.

use crate::kit::*;

cases! {
    WAITS: [
        data_wakes_every_kind_of_wait, kernel_descriptor_wakes_a_mixed_wait, timeouts,
        adding_wakes_epoll, adding_the_first_socket_wakes_epoll, modifying_wakes_epoll,
        connecting_a_member_wakes_epoll, shutdown_wakes_a_reader, shutdown_wakes_a_writer,
        shutdown_wakes_poll_and_epoll, shutdown_wakes_accept, shutdown_wakes_connect,
        shutdown_wakes_a_datagram_reader, reset_wakes_a_reader, reset_wakes_a_writer,
        close_leaves_a_reader_waiting, each_thread_gets_its_own, one_message_wakes_one_reader,
        timer_wakes_a_mixed_set,
    ],
    IPV4: [
        poll_entries, select_sets, select_errors, select_reports_the_time_left, bad_timeouts,
        high_descriptor_numbers, threads_share_a_listener, writers_do_not_interleave,
        reader_and_writer_threads, one_shot_goes_to_one_thread,
    ],
}

/// Each call that waits for descriptors to become readable, with a timeout in milliseconds.
type Wait = fn(&[c_int], c_int) -> Outcome<i64>;

const EVERY_WAIT: [(&str, Wait); 7] = [
    ("poll", |fds, timeout| {
        call!(poll(
            entries(fds).as_mut_ptr(),
            fds.len() as nfds_t,
            timeout
        ))
    }),
    ("ppoll", |fds, timeout| {
        call!(ppoll(
            entries(fds).as_mut_ptr(),
            fds.len() as nfds_t,
            &time_spec(timeout.into()),
            null()
        ))
    }),
    ("select", |fds, timeout| {
        Ok(select_all([fds, &[], &[]], Some(&mut time_value(timeout.into())))?.0)
    }),
    ("pselect", |fds, timeout| {
        call!(pselect(
            64,
            &mut descriptor_set(fds),
            null_mut(),
            null_mut(),
            &time_spec(timeout.into()),
            null()
        ))
    }),
    ("epoll_wait", |fds, timeout| {
        in_set(fds, |set, room| call!(epoll_wait(set, room, 8, timeout)))
    }),
    ("epoll_pwait", |fds, timeout| {
        in_set(fds, |set, room| {
            call!(epoll_pwait(set, room, 8, timeout, null()))
        })
    }),
    ("epoll_pwait2", |fds, timeout| {
        in_set(fds, |set, room| {
            call!(epoll_pwait2(
                set,
                room,
                8,
                &time_spec(timeout.into()),
                null()
            ))
        })
    }),
];

fn entries(fds: &[c_int]) -> Vec<pollfd> {
    fds.iter().map(|&fd| poll_entry(fd, POLLIN)).collect()
}

fn in_set(
    fds: &[c_int],
    wait: impl FnOnce(c_int, *mut epoll_event) -> Outcome<i64>,
) -> Outcome<i64> {
    let epoll = Epoll::new();
    for &fd in fds {
        epoll.control(EPOLL_CTL_ADD, fd, EPOLLIN, 0).unwrap();
    }
    Ok(collect_events(|room| wait(epoll.0.fd, room))?.len() as i64)
}

fn data_wakes_every_kind_of_wait() {
    let (ours, peer) = connection();
    for (name, wait) in EVERY_WAIT {
        see!(
            name,
            blocked_until(
                || wait(&[ours.fd], TIME_LIMIT_MS as c_int),
                |_| peer.write(b"x")
            )
        );
        ours.read(1).unwrap();
    }
}

fn kernel_descriptor_wakes_a_mixed_wait() {
    let ((ours, _peer), (reader, writer)) = (connection(), new_pipe());
    for (name, wait) in EVERY_WAIT {
        see!(
            name,
            blocked_until(
                || wait(&[ours.fd, reader.fd], TIME_LIMIT_MS as c_int),
                |_| writer.write(b"x")
            )
        );
        reader.read(1).unwrap();
    }
}

fn timeouts() {
    let (ours, _peer) = connection();
    for (name, wait) in EVERY_WAIT {
        see!(name, wait(&[ours.fd], 0));
        see!(name, lasted(20, || wait(&[ours.fd], 20)));
    }
}

fn timer_wakes_a_mixed_set() {
    let (ours, _peer) = connection();
    let timer = Descriptor::own(call!(timerfd_create(CLOCK_MONOTONIC, 0)).unwrap());
    let epoll = Epoll::watching(&ours, EPOLLIN);
    epoll.add(&timer, EPOLLIN, 1).unwrap();
    let once = itimerspec {
        it_interval: time_spec(0),
        it_value: time_spec(20),
    };
    call!(timerfd_settime(timer.fd, 0, &once, null_mut())).unwrap();
    see!(epoll.wait());
}

fn adding_wakes_epoll() {
    let ((idle, _idle_peer), (ours, _peer)) = (connection(), connection());
    let epoll = Epoll::watching(&idle, EPOLLIN);
    see!(blocked_until(
        || epoll.wait(),
        |_| epoll.add(&ours, EPOLLOUT, 1)
    ));
    let (_reader, writer) = new_pipe();
    epoll.remove(&ours).unwrap();
    see!(blocked_until(
        || epoll.wait(),
        |_| epoll.add(&writer, EPOLLOUT, 2)
    ));
}

/// The waiter is inside the kernel's own `epoll_wait` when the socket is made.
fn adding_the_first_socket_wakes_epoll() {
    let (epoll, pair) = (Epoll::new(), std::sync::OnceLock::new());
    let add = |waiter: Waiter| {
        let (ours, peer) = pair.get_or_init(connection);
        epoll.add(ours, EPOLLIN, 1).unwrap();
        waiter.await_blocked();
        peer.write(b"x")
    };
    see!(blocked_until(|| epoll.wait(), add));
}

fn modifying_wakes_epoll() {
    let (ours, _peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN);
    see!(blocked_until(
        || epoll.wait(),
        |_| epoll.modify(&ours, EPOLLOUT, 1)
    ));
}

/// Go-style and Asio-style loops register a socket first, and connect it from another thread.
fn connecting_a_member_wakes_epoll() {
    let (ours, _listener) = (tcp().nonblocking(), peer_listener());
    let epoll = Epoll::watching(&ours, EPOLLOUT | EPOLLET);
    see!(epoll.now());
    see!(blocked_until(
        || epoll.wait(),
        |_| ours.connect(peer_address())
    ));
}

fn shutdown_wakes_a_reader() {
    for how in [SHUT_RD, SHUT_RDWR] {
        let (ours, _peer) = connection();
        see!(blocked_until(|| ours.read(1), |_| ours.shutdown(how)));
    }
}

fn shutdown_wakes_a_writer() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    see!(blocked_until(
        || ours.write(&sent.0),
        |_| ours.shutdown(SHUT_WR)
    ));
    see!(peer.read_to_end() == Ok(sent));
}

fn shutdown_wakes_poll_and_epoll() {
    let (ours, _peer) = connection();
    see!(blocked_until(
        || ours.poll(POLLIN | POLLRDHUP, -1),
        |_| ours.shutdown(SHUT_RD)
    ));
    let epoll = Epoll::watching(&ours, 0);
    see!(blocked_until(|| epoll.wait(), |_| ours.shutdown(SHUT_WR)));
}

fn shutdown_wakes_accept() {
    let (listener, _peer) = (listener(), peer_client());
    let _ours = listener.accept().unwrap();
    see!(blocked_until(
        || listener.accept(),
        |_| listener.shutdown(SHUT_RDWR)
    ));
    see!(listener.accept());
}

fn shutdown_wakes_connect() {
    let (ours, listener) = (tcp(), peer_listener());
    listener.deafen();
    let abort = |_| {
        eventually(|| ours.state() != CLOSED);
        ours.shutdown(SHUT_RDWR)
    };
    see!(blocked_until(|| ours.connect(peer_address()), abort));
}

fn shutdown_wakes_a_datagram_reader() {
    let (ours, peer) = datagram_pair();
    peer.write(b"x").unwrap();
    see!(ours.read(1));
    see!(blocked_until(
        || ours
            .recv_message(Message::room(&[1]), 0)
            .map(|got| got.length),
        |_| ours.shutdown(SHUT_RD)
    ));
    see!(ours.recv_now());
}

fn reset_wakes_a_reader() {
    let (ours, peer) = connection();
    see!(blocked_until(|| ours.read(1), |_| peer.reset()));
    see!(ours.read(1));
}

fn reset_wakes_a_writer() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    see!(blocked_until(|| ours.write(&sent.0), |_| drop(peer)));
    see!(ours.write(b"x"));
}

/// A blocked call holds the socket open, whatever happens to its number.
fn close_leaves_a_reader_waiting() {
    let (ours, peer) = connection();
    let fd = ours.release();
    let close_then_send = |waiter: Waiter| {
        call!(close(fd)).unwrap();
        waiter.await_blocked();
        peer.write(b"late")
    };
    see!(blocked_until(
        || filled(8, |buffer| call!(read(fd, buffer, 8))),
        close_then_send
    ));
    see!(peer.read(1));
}

fn each_thread_gets_its_own() {
    let pairs = [(); 3].map(|()| connection());
    std::thread::scope(|scope| {
        let readers = pairs
            .each_ref()
            .map(|(ours, _)| scope.spawn(|| ours.read(8)));
        pause_ms(20);
        for (index, (reader, (_, peer))) in readers.into_iter().zip(&pairs).enumerate().rev() {
            peer.write(&[b'0' + index as u8]).unwrap();
            see!(reader.join().unwrap());
        }
    });
}

fn one_message_wakes_one_reader() {
    let (ours, peer) = datagram_pair();
    let (results, received) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| results.send(ours.read(8)));
        }
        pause_ms(20);
        for data in [b"1", b"2", b"3"] {
            peer.write(data).unwrap();
            see!(received.recv());
        }
    });
}

fn one_shot_goes_to_one_thread() {
    let (ours, peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLIN | EPOLLONESHOT);
    let (results, received) = std::sync::mpsc::channel();
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| results.send(epoll.wait()));
        }
        peer.write(b"x").unwrap();
        for token in 1..=3 {
            see!(received.recv());
            pause_ms(10);
            see!(received.try_recv());
            epoll.modify(&ours, EPOLLIN | EPOLLONESHOT, token).unwrap();
        }
    });
}

fn poll_entries() {
    let ((ours, peer), (reader, writer)) = (connection(), new_pipe());
    peer.deliver(b"x", &ours);
    see!(poll_all(
        &[(ours.fd, POLLIN), (ours.fd, POLLOUT), (ours.fd, POLLPRI)],
        0
    ));
    see!(poll_all(
        &[(-1, POLLIN), (!ours.fd, POLLIN), (ours.fd, POLLIN)],
        0
    ));
    see!(poll_all(&[(555, POLLIN), (ours.fd, POLLPRI)], -1));
    see!(poll_all(
        &[(reader.fd, POLLIN), (ours.fd, POLLIN), (writer.fd, POLLOUT)],
        0
    ));
    see!(poll_all(&[(ours.fd, POLLIN); 300], 0).map(|(count, _)| count));
    see!(call!(poll(null_mut(), 0, 1)));
    see!(call!(poll(null_mut(), 1, 0)));
}

fn select_sets() {
    let ((ours, peer), (reader, writer)) = (connection(), new_pipe());
    let all = [ours.fd, reader.fd, writer.fd];
    see!(select_all([&all; 3], Some(&mut time_value(0))));
    peer.deliver(b"x", &ours);
    writer.write(b"x").unwrap();
    see!(select_all([&all; 3], Some(&mut time_value(0))));
    see!(select_all([&[], &[], &all], Some(&mut time_value(1))));
    let mut set = descriptor_set(&[ours.fd]);
    see!(
        "beyond the limit",
        call!(select(
            ours.fd,
            &mut set,
            null_mut(),
            null_mut(),
            &mut time_value(0)
        ))
    );
}

fn select_errors() {
    let (ours, _peer) = connection();
    see!(select_all([&[ours.fd, 40], &[ours.fd], &[]], None));
    see!(call!(select(
        -1,
        &mut descriptor_set(&[ours.fd]),
        null_mut(),
        null_mut(),
        null_mut()
    )));
}

fn select_reports_the_time_left() {
    let (ours, peer) = connection();
    let mut timeout = time_value(20);
    see!(select_all([&[ours.fd], &[], &[]], Some(&mut timeout)));
    see!((timeout.tv_sec, timeout.tv_usec));
    let mut timeout = time_value(1_000_000);
    see!(blocked_until(
        || select_all([&[ours.fd], &[], &[]], Some(&mut timeout)),
        |_| peer.write(b"x")
    ));
    see!((900..1000).contains(&timeout.tv_sec));
}

fn bad_timeouts() {
    let (ours, _peer) = connection();
    let epoll = Epoll::watching(&ours, EPOLLOUT);
    for (tv_sec, tv_nsec) in [
        (-1, 0),
        (0, -1),
        (0, 1_000_000_000),
        (time_t::MAX, 999_999_999),
    ] {
        let timeout = timespec { tv_sec, tv_nsec };
        see!(call!(ppoll(
            &mut poll_entry(ours.fd, POLLOUT),
            1,
            &timeout,
            null()
        )));
        see!(call!(pselect(
            64,
            null_mut(),
            &mut descriptor_set(&[ours.fd]),
            null_mut(),
            &timeout,
            null()
        )));
        see!(collect_events(|room| call!(epoll_pwait2(
            epoll.0.fd,
            room,
            1,
            &timeout,
            null()
        ))));
    }
    for (tv_sec, tv_usec) in [(-1, 0), (0, -1), (0, 2_000_000)] {
        see!(select_all(
            [&[], &[ours.fd], &[]],
            Some(&mut timeval { tv_sec, tv_usec })
        ));
    }
}

fn high_descriptor_numbers() {
    let (ours, peer) = connection();
    let high = Descriptor::own(call!(dup2(ours.fd, 1023)).unwrap());
    drop(ours);
    peer.deliver(b"x", &high);
    see!(high.readiness());
    see!(high.read(1));
}

fn threads_share_a_listener() {
    let listener = listener();
    std::thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| {
                for _ in 0..10 {
                    let ours = listener.accept().unwrap();
                    ours.write(&ours.read_to_end().unwrap().0).unwrap();
                }
            });
        }
        let peers: Vec<_> = (0..40).map(|_| peer_client()).collect();
        for (index, peer) in (0..).zip(&peers) {
            peer.write(&[index]).unwrap();
            peer.shutdown(SHUT_WR).unwrap();
        }
        see!(Bytes(
            peers
                .iter()
                .flat_map(|peer| peer.read_to_end().unwrap().0)
                .collect()
        ));
    });
}

fn writers_do_not_interleave() {
    const RECORD: usize = 50;
    let (ours, peer) = join(tcp().with(SOL_SOCKET, SO_SNDBUF, 200_000), peer_tcp());
    let write = |letter| (0..200).all(|_| ours.write(&[letter; RECORD]) == Ok(RECORD as i64));
    see!(together(|| write(b'a'), || write(b'b')));
    let stream = peer.read_exactly(400 * RECORD).0;
    see!(
        stream
            .chunks(RECORD)
            .all(|record| record == [record[0]; RECORD])
    );
}

fn reader_and_writer_threads() {
    let (ours, peer) = connection();
    see!(together(
        || transfer(&ours, &peer, 3 << 20),
        || transfer(&peer, &ours, 3 << 20)
    ));
}
