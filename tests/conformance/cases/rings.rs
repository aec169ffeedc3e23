//! io_uring, by inline system calls. A ring that is older than a case's first connection was set
//! up unseen.

use crate::kit::*;
use io_uring::squeue::{self, Entry};
use io_uring::types::{Fd, Fixed};
use io_uring::{IoUring, cqueue, opcode};
use std::os::fd::AsRawFd;

cases! {
    CONNECTIONS: [socket_in_a_new_ring, socket_in_an_old_ring],
    WAITS: [epoll_control],
    IPV4: [
        wide_entries, files_cost_nothing, registered_socket, registered_before_the_scan,
        registered_ring, accepting, closing, passing, linked_epoll_control, waiting_on_a_set,
        kernel_thread, kernel_thread_before_the_scan, closed_ring_lets_go,
    ],
}

fn ring() -> IoUring {
    IoUring::new(4).unwrap()
}

fn start<S: squeue::EntryMarker>(
    ring: &mut IoUring<S, impl cqueue::EntryMarker>,
    entries: &[Entry],
) {
    for entry in entries {
        // SAFETY: the cases keep each buffer until its operation has completed.
        unsafe { ring.submission().push(&S::from(entry.clone())) }.unwrap();
    }
    ring.submit().unwrap();
}

fn finish(ring: &mut IoUring<impl squeue::EntryMarker, impl cqueue::EntryMarker>) -> Outcome<i64> {
    ring.submit_and_wait(1).unwrap();
    let completion: cqueue::Entry = ring.completion().next().unwrap().into();
    match completion.result() {
        errno @ ..0 => Err(Errno(-errno)),
        result => Ok(result.into()),
    }
}

fn run(
    ring: &mut IoUring<impl squeue::EntryMarker, impl cqueue::EntryMarker>,
    entry: Entry,
) -> Outcome<i64> {
    start(ring, &[entry]);
    finish(ring)
}

fn read(
    ring: &mut IoUring<impl squeue::EntryMarker, impl cqueue::EntryMarker>,
    from: &Descriptor,
) -> Outcome<Bytes> {
    filled(9, |buffer| {
        run(
            ring,
            opcode::Read::new(Fd(from.fd), buffer.cast(), 9).build(),
        )
    })
}

/// What has arrived moves to the kernel with the connection, and another connection stays.
fn reads_a_connection(ring: &mut IoUring<impl squeue::EntryMarker, impl cqueue::EntryMarker>) {
    let (ours, peer) = join(tcp(), peer_tcp());
    let (other, other_peer) = connection();
    for _ in 0..5 {
        run(ring, opcode::Nop::new().build()).unwrap();
    }
    peer.deliver(b"early", &ours);
    carried_by(Carrier::Kernel);
    see!(read(ring, &ours));
    see!(blocked_until(|| read(ring, &ours), |_| peer.write(b"late")));
    peer.reset();
    ours.await_event(POLLHUP);
    carried_by(Carrier::Sidewire);
    exchange(&other, &other_peer);
}

fn socket_in_a_new_ring() {
    let _scan = connection();
    reads_a_connection(&mut ring());
}

fn socket_in_an_old_ring() {
    reads_a_connection(&mut ring());
}

fn wide_entries() {
    let wide = || {
        IoUring::<squeue::Entry128, cqueue::Entry32>::builder()
            .build(4)
            .unwrap()
    };
    reads_a_connection(&mut wide());
    reads_a_connection(&mut wide());
}

/// Entries that are long done still name the number that the connection has now.
fn files_cost_nothing() {
    let (mut old, file) = (ring(), file_holding(b"data"));
    old.submitter().register_files(&[file.fd]).unwrap();
    for _ in 0..4 {
        see!(read(&mut old, &file));
    }
    let (copy, number) = (file.duplicate(), file.fd);
    drop(file);
    let (ours, peer) = connection();
    for mut ring in [old, ring()] {
        see!((
            ours.fd == number,
            read(&mut ring, &copy),
            read(&mut ring, &copy)
        ));
        exchange(&ours, &peer);
    }
}

fn read_registered(ring: &mut IoUring) -> Outcome<Bytes> {
    filled(9, |buffer| {
        run(ring, opcode::Recv::new(Fixed(0), buffer.cast(), 9).build())
    })
}

fn registered_socket() {
    for by_update in [false, true] {
        carried_by(Carrier::Sidewire);
        let ((ours, peer), mut ring) = (connection(), ring());
        peer.deliver(b"early", &ours);
        carried_by(Carrier::Either);
        if by_update {
            ring.submitter().register_files_sparse(1).unwrap();
            ring.submitter()
                .register_files_update(0, &[ours.fd])
                .unwrap();
        } else {
            ring.submitter().register_files(&[ours.fd]).unwrap();
        }
        see!(read_registered(&mut ring));
        peer.reset();
        ours.await_event(POLLHUP);
    }
}

fn registered_before_the_scan() {
    carried_by(Carrier::Kernel);
    let (ours, mut ring) = (tcp(), ring());
    ring.submitter().register_files(&[ours.fd]).unwrap();
    let (_ours, peer) = join(ours, peer_tcp());
    see!((peer.write(b"x"), read_registered(&mut ring)));
}

fn registered_ring() {
    const REGISTER_RING_FDS: u32 = 20;
    const BY_INDEX_AND_WAIT: u32 = 1 << 4 | 1;
    let ((ours, peer), mut ring) = (connection(), ring());
    peer.deliver(b"early", &ours);
    carried_by(Carrier::Either);
    let update = [3, ring.as_raw_fd() as u64];
    see!(inline_call!(
        SYS_io_uring_register,
        ring.as_raw_fd(),
        REGISTER_RING_FDS,
        &raw const update,
        1
    ));
    see!(filled(9, |buffer| {
        let entry = opcode::Read::new(Fd(ours.fd), buffer.cast(), 9).build();
        // SAFETY: the buffer outlives the operation.
        unsafe { ring.submission().push(&entry) }.unwrap();
        inline_call!(SYS_io_uring_enter, 3, 1, 1, BY_INDEX_AND_WAIT)?;
        finish(&mut ring)
    }));
}

fn accepting() {
    let (_traffic, listener, mut ring) = (connection(), listener(), ring());
    carried_by(Carrier::Kernel);
    let peer = peer_client();
    let accept = opcode::Accept::new(Fd(listener.fd), null_mut(), null_mut()).build();
    let ours = Descriptor::own(run(&mut ring, accept).unwrap());
    see!((peer.write(b"x"), read(&mut ring, &ours)));
}

fn closing() {
    let ((ours, peer), mut ring) = (connection(), ring());
    ours.write(b"last").unwrap();
    carried_by(Carrier::Either);
    see!(run(
        &mut ring,
        opcode::Close::new(Fd(ours.release())).build()
    ));
    see!(peer.read_to_end());
}

fn passing() {
    let ((ours, peer), mut ring, (sender, receiver)) = (connection(), ring(), socket_pair());
    carried_by(Carrier::Kernel);
    let mut message = Message::of(&[b"x"]).with(rights(&ours));
    let header = message.header();
    see!(run(
        &mut ring,
        opcode::SendMsg::new(Fd(sender.fd), &header).build()
    ));
    exchange(&receiver.recv_descriptor(), &peer);
}

fn control(set: &Epoll, operation: c_int, member: &Descriptor, events: c_int) -> Entry {
    let event = Box::leak(Box::new(epoll_event {
        events: events as u32,
        u64: 7,
    }));
    opcode::EpollCtl::new(
        Fd(set.0.fd),
        Fd(member.fd),
        operation,
        (&raw const *event).cast(),
    )
    .build()
}

fn epoll_control() {
    let ((ours, peer), mut ring, set) = (connection(), ring(), Epoll::new());
    let mut control = |operation, events| run(&mut ring, control(&set, operation, &ours, events));
    see!(control(EPOLL_CTL_MOD, EPOLLIN));
    see!((control(EPOLL_CTL_ADD, EPOLLIN), set.now()));
    see!((control(EPOLL_CTL_ADD, EPOLLOUT), set.now()));
    see!(control(EPOLL_CTL_MOD, EPOLLIN | EPOLLEXCLUSIVE));
    see!(blocked_until(|| set.wait(), |_| peer.write(b"x")));
    see!((control(EPOLL_CTL_MOD, EPOLLIN | EPOLLOUT), set.now()));
    see!((
        control(EPOLL_CTL_DEL, 0),
        set.now(),
        control(EPOLL_CTL_DEL, 0)
    ));
    see!(ours.read(1));
}

/// The change must wait for the read before it.
fn linked_epoll_control() {
    let ((ours, _peer), mut ring, set, (reader, writer)) =
        (connection(), ring(), Epoll::new(), new_pipe());
    carried_by(Carrier::Either);
    let mut byte = 0;
    let first = opcode::Read::new(Fd(reader.fd), &mut byte, 1)
        .build()
        .flags(squeue::Flags::IO_LINK);
    start(
        &mut ring,
        &[first, control(&set, EPOLL_CTL_ADD, &ours, EPOLLOUT)],
    );
    see!((set.now(), writer.write(b"x")));
    see!((finish(&mut ring), finish(&mut ring), set.now()));
}

fn waiting_on_a_set() {
    expect_warning("io_uring to wait on an epoll set");
    let ((ours, peer), mut ring) = (connection(), ring());
    let set = Epoll::watching(&ours, EPOLLIN);
    carried_by(Carrier::Kernel);
    let poll = opcode::PollAdd::new(Fd(set.0.fd), POLLIN as u32).build();
    see!(blocked_until(|| run(&mut ring, poll), |_| peer.write(b"x")));
}

fn polled_ring() -> IoUring {
    expect_warning("SQPOLL");
    carried_by(Carrier::Kernel);
    IoUring::builder().setup_sqpoll(1).build(4).unwrap()
}

fn kernel_thread() {
    let ((ours, peer), mut ring) = (connection(), polled_ring());
    see!((peer.write(b"x"), read(&mut ring, &ours)));
}

fn kernel_thread_before_the_scan() {
    let (mut ring, (ours, peer)) = (polled_ring(), connection());
    see!((peer.write(b"x"), read(&mut ring, &ours)));
}

/// Our view of a ring must not keep it, and the files that it holds, alive.
fn closed_ring_lets_go() {
    let (_scan, ring, (reader, writer)) = (connection(), ring(), new_pipe());
    ring.submitter().register_files(&[writer.fd]).unwrap();
    drop((writer, ring));
    see!(reader.read(1));
}
