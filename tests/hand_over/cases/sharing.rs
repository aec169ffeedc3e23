//! Another process, or glibc's stdio, uses a socket that was accelerated.

use super::states::queue_connections;
use crate::children::*;
use crate::kit::*;
use crate::proof::*;

cases! {
    CONNECTIONS: [parent_and_child_take_turns, child_outlives_the_parents_copy, child_shuts_down,
        passed_to_another_process, adopted_by_its_recipient, passed_to_two, peeked_at_by_its_recipient, passed_and_closed_in_flight, lines_through_fdopen,
        as_standard_input_and_output, duplicates_follow],
    FAMILIES: [child_accepts_what_was_queued, child_reads_queued_datagrams, child_finishes_connecting,
        child_reads_a_half_closed_connection, child_learns_of_a_reset, listener_passed_with_its_queue,
        datagram_socket_passed_with_its_queue],
    IPV4: [as_standard_error, accepted_as_standard_output, made_as_standard_output, deleted_registration_stays_deleted, child_uses_the_epoll_set, grandchild, closed_with_bytes_unsent_before_a_fork],
}

fn parent_and_child_take_turns() {
    let (ours, peer) = connection();
    peer.deliver(b"one two three", &ours);
    see!((ours.read(4), ours.write(b"parent ")));
    carried_by(Carrier::Kernel);
    see!(Child::fork(|| see!((ours.read(4), ours.write(b"child ")))).wait());
    see!((ours.read(9), ours.write(b"parent"), ours.close()));
    see!(peer.read_to_end());
}

fn child_outlives_the_parents_copy() {
    let ((ours, peer), closed) = (connection(), Cue::new());
    exchange(&ours, &peer);
    carried_by(Carrier::Either);
    let child = Child::fork(|| {
        close_in_child(&peer);
        closed.take();
        echo_to_the_end(&ours);
    });
    see!(ours.close());
    closed.give();
    becomes_accelerated(|| ask_for_echo(&peer));
    see!((peer.shutdown(SHUT_WR), child.wait(), peer.read_to_end()));
}

fn child_shuts_down() {
    let (ours, peer) = connection();
    carried_by(Carrier::Kernel);
    see!(Child::fork(|| see!(ours.shutdown(SHUT_WR))).wait());
    see!((peer.read_to_end(), ours.send(b"x", MSG_NOSIGNAL)));
    see!(transfer(&peer, &ours, 50_000));
}

fn grandchild() {
    let (ours, peer) = connection();
    peer.deliver(b"abc", &ours);
    carried_by(Carrier::Kernel);
    let echo_a_byte = || see!(ours.write(&ours.read(1).unwrap().0));
    let child = Child::fork(|| {
        see!(Child::fork(echo_a_byte).wait());
        echo_a_byte();
    });
    see!(child.wait());
    echo_a_byte();
    see!(peer.read_exactly(3));
}

fn duplicates_follow() {
    let (ours, peer) = connection();
    let copy = ours.duplicate();
    peer.deliver(b"firstsecond", &ours);
    carried_by(Carrier::Kernel);
    see!(copy.set(SOL_SOCKET, SO_MARK, 7));
    see!((ours.read(5), copy.read(9), copy.close()));
    exchange(&ours, &peer);
    see!((ours.close(), peer.read_to_end()));
}

fn child_uses_the_epoll_set() {
    let (ours, peer) = connection();
    let epoll = Epoll::new();
    epoll.add(&ours, EPOLLIN, 42).unwrap();
    carried_by(Carrier::Kernel);
    let child = Child::fork(|| see!((epoll.wait(), ours.read(9))));
    peer.write(b"wake").unwrap();
    see!((child.wait(), epoll.now()));
    see!((peer.write(b"again"), epoll.wait()));
}

fn child_accepts_what_was_queued() {
    let listener = listener();
    let peers = queue_connections::<3>();
    carried_by(Carrier::Kernel);
    let serve = || see!(echo_once(&listener.accept().unwrap()));
    see!(Child::fork(serve).wait());
    serve();
    see!(Child::fork(serve).wait());
    see!(peers.map(|peer| peer.read_to_end()));
}

fn queue_datagrams(peer: &Descriptor) {
    for text in ["first", "second", "third"] {
        peer.write(text.as_bytes()).unwrap();
    }
    flush_link();
}

fn child_reads_queued_datagrams() {
    let (ours, peer) = connected_datagram_pair();
    queue_datagrams(&peer);
    carried_by(Carrier::Kernel);
    see!(Child::fork(|| see!((ours.recv_from(9), ours.write(b"child")))).wait());
    see!((ours.recv_from(9), ours.recv_from(9), ours.recv_now()));
    see!(peer.read(9));
}

fn child_finishes_connecting() {
    let (ours, listener) = connecting();
    carried_by(Carrier::Kernel);
    let child = Child::fork(|| see!((ours.poll(POLLOUT, -1), ours.write(b"child"))));
    drop(ours);
    listener.hear_again();
    see!((child.wait(), listener.accept().unwrap().read_to_end()));
}

fn child_reads_a_half_closed_connection() {
    let (ours, peer) = connection();
    see!((peer.write(b"request"), peer.shutdown(SHUT_WR)));
    ours.await_event(POLLRDHUP);
    carried_by(Carrier::Kernel);
    see!(Child::fork(|| see!((ours.read_to_end(), ours.write(b"reply")))).wait());
    see!((ours.recv_now(), ours.close(), peer.read_to_end()));
}

fn child_learns_of_a_reset() {
    let ours = reset_connection();
    carried_by(Carrier::Either);
    see!(Child::fork(|| see!((ours.events(), ours.read(9)))).wait());
    see!((ours.events(), ours.read(9)));
}

/// A connection that no descriptor names any more stays the parent's business.
fn closed_with_bytes_unsent_before_a_fork() {
    let (ours, peer) = narrow_connection();
    let sent = ours.fill();
    drop(ours);
    carried_by(Carrier::Either);
    see!(Child::fork(|| ()).wait());
    see!(peer.read_to_end() == Ok(sent));
}

/// A process, started before any socket exists, that waits to be passed one.
struct Recipient {
    child: Child,
    channel: Descriptor,
    start: Cue,
}

impl Recipient {
    fn start(work: impl FnOnce(Descriptor)) -> Self {
        let (mut ends, start) = ([0; 2], Cue::new());
        call!(socketpair(AF_UNIX, SOCK_STREAM, 0, ends.as_mut_ptr())).unwrap();
        let [channel, its_end] = ends.map(|fd| Descriptor::own(fd.into()));
        let child = Child::fork(|| {
            start.take();
            work(its_end.recv_descriptor());
        });
        Self {
            child,
            channel,
            start,
        }
    }

    fn pass(&self, socket: &Descriptor) {
        carried_by(Carrier::Kernel);
        see!(self.channel.send_descriptor(socket));
    }

    /// Only now does it take the socket out of the channel.
    fn run(self) -> c_int {
        self.start.give();
        self.child.wait()
    }
}

fn passed_to_another_process() {
    let recipient = Recipient::start(|ours| see!((ours.read(4), ours.write(b"there "))));
    let (ours, peer) = connection();
    peer.deliver(b"one two", &ours);
    recipient.pass(&ours);
    // Nobody else has a descriptor yet, and still the socket is not ours alone.
    pause_ms(150);
    see!(recipient.run());
    see!((ours.read(9), ours.write(b"here"), ours.close()));
    see!(peer.read_to_end());
}

/// A recipient that has started within the clock tick of the passing may have inherited it too.
const CLOCK_TICK_MS: u64 = 11;

fn adopted_by_its_recipient() {
    let (talked, closed) = (Cue::new(), Cue::new());
    // The peer's first read is in the kernel by the time that a ring comes, and ends there.
    let early_echoes = usize::from(variant().is_on_rings());
    let recipient = Recipient::start(|ours| {
        see!((ours.poll(POLLIN, 150), ours.write(b"there ")));
        talked.give();
        closed.take();
        await_first_adoption(&ours);
        (0..early_echoes).for_each(|_| see!(echo_once(&ours)));
        is_accelerated(|| (0..2).for_each(|_| see!(echo_once(&ours))));
    });
    let (ours, peer) = connection();
    pause_ms(CLOCK_TICK_MS);
    recipient.pass(&ours);
    recipient.start.give();
    talked.take();
    see!((ours.write(b"here"), peer.read_exactly(10)));
    carried_by(Carrier::Either);
    drop(ours);
    closed.give();
    (0..early_echoes + 2).for_each(|_| ask_for_echo(&peer));
    see!(recipient.child.wait());
}

/// The second recipient has yet to take it out of its channel, and nothing shows that it will.
fn passed_to_two() {
    let linger = |ours: Descriptor| see!((ours.poll(POLLIN, 150), ours.write(b"turn ")));
    let recipients = [(); 2].map(|()| Recipient::start(linger));
    let (ours, peer) = connection();
    pause_ms(CLOCK_TICK_MS);
    recipients
        .iter()
        .for_each(|recipient| recipient.pass(&ours));
    drop(ours);
    see!((recipients.map(Recipient::run), peer.read_to_end()));
}

fn peeked_at_by_its_recipient() {
    let (channel, its_end) = socket_pair();
    let child = Child::fork(|| {
        let peeked = its_end.recv_message(Message::room(&[1]).control_room(64), MSG_PEEK);
        let number = peeked.unwrap().control.remove(0).2.0;
        let peeked = Descriptor::own(c_int::from_ne_bytes(number.try_into().unwrap()).into());
        let ours = its_end.recv_descriptor();
        see!((ours.poll(POLLIN, 150), peeked.write(b"peeked")));
    });
    let (ours, peer) = connection();
    pause_ms(CLOCK_TICK_MS);
    carried_by(Carrier::Kernel);
    see!((
        channel.send_descriptor(&ours).and(ours.close()),
        child.wait(),
        peer.read_to_end()
    ));
}

fn passed_and_closed_in_flight() {
    let recipient = Recipient::start(|ours| see!(ours.write(&ours.read_exactly(12).0)));
    let (ours, peer) = connection();
    peer.deliver(b"before ", &ours);
    recipient.pass(&ours);
    see!((ours.close(), peer.write(b"after")));
    see!((recipient.run(), peer.read_to_end()));
}

fn listener_passed_with_its_queue() {
    let serve =
        |listener: Descriptor| see!([(); 2].map(|()| echo_once(&listener.accept().unwrap())));
    let recipient = Recipient::start(serve);
    let listener = listener();
    let peers = queue_connections::<2>();
    recipient.pass(&listener);
    drop(listener);
    see!((recipient.run(), peers.map(|peer| peer.read_to_end())));
}

fn datagram_socket_passed_with_its_queue() {
    let recipient = Recipient::start(|ours| see!([(); 3].map(|()| echo_once(&ours))));
    let (ours, peer) = connected_datagram_pair();
    queue_datagrams(&peer);
    recipient.pass(&ours);
    drop(ours);
    see!((recipient.run(), [(); 3].map(|()| peer.read(9))));
}

unsafe extern "C" {
    static stdin: *mut FILE;
}

fn read_line(stream: *mut FILE) -> Option<Bytes> {
    let mut line = [0u8; 64];
    // SAFETY: the stream is open, and the buffer is as long as stated.
    let read = unsafe { fgets(line.as_mut_ptr().cast(), 64, stream) };
    let length = line.iter().position(|&byte| byte == 0)?;
    (!read.is_null()).then(|| Bytes(line[..length].into()))
}

fn lines_through_fdopen() {
    let (ours, peer) = connection();
    peer.deliver(b"first\nsec", &ours);
    carried_by(Carrier::Kernel);
    // SAFETY: the mode is a C string, and the stream takes the duplicate over.
    let input = unsafe { fdopen(ours.duplicate().release(), c"r".as_ptr()) };
    see!((read_line(input), peer.write(b"ond\n"), read_line(input)));
    see!((
        ours.write(b"direct, "),
        print_through_stdio(&ours, c"by stdio")
    ));
    // stdio would not notice an adoption, so there must be none, however long it is left alone.
    pause_ms(150);
    see!((peer.write(b"third\n"), read_line(input)));
    see!((ours.close(), call!(fclose(input)), peer.read_to_end()));
}

fn as_standard_input_and_output() {
    let (ours, peer) = connection();
    peer.deliver(b"question\n", &ours);
    carried_by(Carrier::Kernel);
    see!(call!(dup2(ours.fd, STDIN_FILENO)));
    see!(call!(dup3(ours.fd, STDOUT_FILENO, 0)));
    drop(ours);
    // Nor may the end of a child bring one about.
    see!(Child::fork(|| ()).wait());
    pause_ms(150);
    // SAFETY: glibc sets `stdin` before `main`.
    see!(read_line(unsafe { stdin }));
    call!(puts(c"answer".as_ptr())).unwrap();
    see!((call!(fflush(null_mut())), peer.read(99)));
}

fn as_standard_error() {
    let (ours, peer) = connection();
    // SAFETY: the descriptor is a number like any other.
    let saved = unsafe { dup(STDERR_FILENO) };
    carried_by(Carrier::Kernel);
    see!(call!(dup2(ours.fd, STDERR_FILENO)));
    // SAFETY: the text is a C string, and the thread's own errno is always writable.
    unsafe {
        *__errno_location() = EPERM;
        perror(c"by perror".as_ptr());
    }
    see!((call!(dup2(saved, STDERR_FILENO)), ours.close()));
    see!(
        peer.read_to_end()
            .map(|text| text.0.ends_with(b"by perror: Operation not permitted\n"))
    );
}

fn prints_to(peer: &Descriptor) {
    call!(puts(c"by puts".as_ptr())).unwrap();
    see!((call!(fflush(null_mut())), peer.read(99)));
}

fn accepted_as_standard_output() {
    let (listener, peer) = (listener(), peer_client());
    carried_by(Carrier::Kernel);
    call!(close(STDOUT_FILENO)).unwrap();
    let ours = listener.accept().unwrap();
    see!(ours.fd);
    prints_to(&peer);
}

fn made_as_standard_output() {
    let listener = peer_listener();
    carried_by(Carrier::Kernel);
    call!(close(STDOUT_FILENO)).unwrap();
    let ours = tcp().connected(peer_address());
    see!(ours.fd);
    prints_to(&listener.accept().unwrap());
}

/// The child adopts the connection and hands it back, while it shares the epoll set.
fn deleted_registration_stays_deleted() {
    let (ours, peer) = connection();
    let (epoll, handed_back) = (Epoll::watching(&ours, EPOLLIN), Cue::new());
    carried_by(Carrier::Either);
    let child = Child::fork(|| {
        close_in_child(&peer);
        await_first_adoption(&ours);
        ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
        handed_back.give();
        call!(pause()).unwrap();
    });
    // Until this is closed, the child cannot adopt it.
    epoll.remove(&ours).unwrap();
    drop(ours);
    handed_back.take();
    see!(peer.write(b"unread"));
    await_acknowledged(&peer);
    see!(epoll.now());
    child.kill();
}
