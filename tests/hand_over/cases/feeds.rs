//! A UDP socket goes to another reader, with a backlog, while its feed runs.

use super::sequels::INHERITED;
use crate::children::*;
use crate::kit::*;
use crate::proof::under_sidewire;
use std::net::{Ipv4Addr, Ipv6Addr};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};

cases! {
    VERSIONS: [unicast_to_a_child, unicast_to_a_new_program, unicast_to_a_static_program, unicast_by_passing,
        multicast_to_a_child, multicast_to_a_new_program, multicast_to_a_static_program, multicast_by_passing,
        multicast_to_a_childs_static_program, multicast_through_exec_beside_a_subscriber,
        kept_multicast_to_a_childs_program, kept_multicast_to_a_vfork_childs_program,
        kept_multicast_to_a_grandchilds_program, multicast_by_passing_beside_subscribers,
        multicast_by_passing_beside_a_reuseport_group, multicast_to_a_static_program_beside_subscribers,
        multicast_beside_a_full_kernel_queue],
}

const GROUP: Place = Place(
    Ipv4Addr::new(239, 1, 0, 1),
    Ipv6Addr::new(0xff0e, 0, 0, 0, 0, 0, 1, 1),
);
/// Each datagram is a number of this many digits.
const WIDTH: usize = 8;
const COUNT: usize = 600;
/// They take longer to move than the feed leaves between two.
const BACKLOG: usize = 300;

fn numbers(range: std::ops::Range<usize>) -> impl Iterator<Item = String> {
    range.map(|number| format!("{number:WIDTH$}"))
}

fn receiver(to: Place) -> Descriptor {
    let ours = udp().with(SOL_SOCKET, SO_RCVBUFFORCE, 8 << 20);
    join(
        ours.with(SOL_SOCKET, SO_REUSEADDR, to.ip().is_multicast().into()),
        to,
    )
}

fn join(ours: Descriptor, to: Place) -> Descriptor {
    let ours = ours.bound(wildcard(OUR_PORT));
    if to.ip().is_multicast() {
        let index = 0_i32.to_ne_bytes();
        let (level, option, request) = by_version(
            (
                IPPROTO_IP,
                IP_ADD_MEMBERSHIP,
                [&to.0.octets()[..], &OURS.0.octets()].concat(),
            ),
            (
                IPPROTO_IPV6,
                IPV6_ADD_MEMBERSHIP,
                [&to.1.octets()[..], &index].concat(),
            ),
        );
        ours.set_bytes(level, option, &request).unwrap();
    }
    ours
}

fn can_be_ours(to: Place) -> bool {
    !to.ip().is_multicast() || std::env::var("SIDEWIRE_DRIVER").as_deref() != Ok("xdp")
}

/// The kernel's half has none of the backlog.
fn assert_is_ours(ours: &Descriptor, to: Place) {
    assert!(
        !(under_sidewire() && can_be_ours(to))
            || Descriptor::hidden_copy(ours.fd).unread() == Ok(0)
    );
}

/// `hand_over` has [`COUNT`] datagrams read from [`INHERITED`], and written to the given descriptor.
fn feed(to: Place, hand_over: fn(c_int)) {
    let (peer, (output, input), has_backlog) =
        (peer_udp().bound(peer_address()), new_pipe(), Cue::new());
    let (is_bound, is_done) = (Cue::new(), AtomicBool::new(false));
    carried_by(Carrier::Kernel);
    let subject = Child::fork(|| {
        let ours = receiver(to);
        call!(dup2(ours.fd, INHERITED)).unwrap();
        is_bound.give();
        has_backlog.take();
        assert_is_ours(&ours, to);
        hand_over(input.fd);
    });
    is_bound.take();
    let send = |text: String| _ = peer.send_to(text.as_bytes(), to.port(OUR_PORT)).unwrap();
    numbers(0..BACKLOG).for_each(send);
    flush_link();
    let go_on = || {
        has_backlog.give();
        for text in numbers(BACKLOG..usize::MAX).take_while(|_| !is_done.load(SeqCst)) {
            send(text);
            std::thread::sleep(std::time::Duration::from_micros(200));
        }
    };
    let read = || {
        (
            output.read_exactly(COUNT * WIDTH),
            is_done.store(true, SeqCst),
        )
            .0
    };
    let got = String::from_utf8(together(read, go_on).0.0).unwrap();
    let first_wrong =
        (got.split_whitespace().zip(0..COUNT)).find(|(got, due)| *got != due.to_string());
    see!((first_wrong, subject.wait()));
}

fn copy_to(output: c_int, ours: &Descriptor) {
    for _ in 0..COUNT {
        let Bytes(text) = ours.read(WIDTH).unwrap();
        call!(write(output, text.as_ptr().cast(), WIDTH)).unwrap();
    }
}

pub(super) fn copy_feed() {
    copy_to(STDOUT_FILENO, &Descriptor::own(INHERITED.into()));
    leave_at_once();
}

fn to_a_child(output: c_int) {
    Child::fork(|| copy_to(output, &Descriptor::own(INHERITED.into()))).wait();
}

fn to_a_new_program(output: c_int) {
    Child::spawn(&as_sequel("copy_feed"), &[(output, STDOUT_FILENO)]).wait();
}

fn static_copier() -> Arguments {
    let script =
        format!("exec {STATIC_PROGRAM} dd bs={WIDTH} count={COUNT} status=none <&{INHERITED}");
    Arguments::of(&[STATIC_PROGRAM, "sh", "-c", &script])
}

fn to_a_static_program(output: c_int) {
    Child::spawn(&static_copier(), &[(output, STDOUT_FILENO)]).wait();
}

fn by_passing(output: c_int) {
    copy_to(
        output,
        &passed_to_ourselves(&Descriptor::own(INHERITED.into())).unwrap(),
    );
}

fn exec(program: Arguments, output: c_int) {
    call!(dup2(output, STDOUT_FILENO)).unwrap();
    panic!("{:?}", program.exec());
}

fn unicast_to_a_child() {
    feed(OURS, to_a_child);
}

fn unicast_to_a_new_program() {
    feed(OURS, to_a_new_program);
}

fn unicast_to_a_static_program() {
    feed(OURS, to_a_static_program);
}

fn unicast_by_passing() {
    feed(OURS, by_passing);
}

fn multicast_to_a_child() {
    feed(GROUP, to_a_child);
}

fn multicast_to_a_new_program() {
    feed(GROUP, to_a_new_program);
}

fn multicast_to_a_static_program() {
    feed(GROUP, to_a_static_program);
}

fn multicast_by_passing() {
    feed(GROUP, by_passing);
}

fn multicast_to_a_childs_static_program() {
    feed(GROUP, |output| {
        _ = Child::fork(|| exec(static_copier(), output)).wait()
    });
}

fn multicast_through_exec_beside_a_subscriber() {
    let other = Host::Ours.udp().with(SOL_SOCKET, SO_REUSEADDR, 1);
    let _other = other.bound(wildcard(OUR_PORT));
    feed(GROUP, |output| exec(as_sequel("copy_feed"), output));
}

/// Moves the socket while no child exists that could be shown its backlog.
fn keep_backlog() {
    let ours = std::mem::ManuallyDrop::new(Descriptor::own(INHERITED.into()));
    ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
}

fn kept_multicast_to_a_childs_program() {
    feed(GROUP, |output| {
        keep_backlog();
        Child::fork(|| exec(as_sequel("copy_feed"), output)).wait();
    });
}

fn kept_multicast_to_a_vfork_childs_program() {
    feed(GROUP, |output| {
        keep_backlog();
        let (_accelerated, program) = (udp().bound(wildcard(OUR_PORT + 1)), as_sequel("copy_feed"));
        Child::vfork(&|| _ = (call!(dup2(output, STDOUT_FILENO)), program.exec())).wait();
    });
}

fn kept_multicast_to_a_grandchilds_program() {
    feed(GROUP, |output| {
        keep_backlog();
        let program = as_sequel("copy_feed");
        let start = || _ = (call!(dup2(output, STDOUT_FILENO)), program.exec());
        Child::fork(|| _ = Child::vfork(&start).wait()).wait();
    });
}

/// Other sockets on the port, bound before and after ours, get each datagram once.
fn beside_subscribers(option: c_int, hand_over: fn(&Descriptor) -> Bytes) {
    let subscriber = || {
        let other = Host::Ours.udp().with(SOL_SOCKET, option, 1);
        other.bound(wildcard(OUR_PORT))
    };
    carried_by(Carrier::Kernel);
    let (earlier, peer) = (subscriber(), peer_udp().bound(peer_address()));
    let (ours, later) = (join(udp().with(SOL_SOCKET, option, 1), GROUP), subscriber());
    numbers(0..20).for_each(|it| _ = peer.send_to(it.as_bytes(), GROUP.port(OUR_PORT)).unwrap());
    flush_link();
    assert_is_ours(&ours, GROUP);
    see!(hand_over(&ours));
    see!([earlier, later].map(|it| drain(&it)));
}

fn drain(socket: &Descriptor) -> Bytes {
    let all = std::iter::from_fn(|| socket.recv_now().ok());
    Bytes(all.flat_map(|it| it.0).collect())
}

fn drain_passed(ours: &Descriptor) -> Bytes {
    drain(&passed_to_ourselves(ours).unwrap())
}

fn multicast_by_passing_beside_subscribers() {
    beside_subscribers(SO_REUSEADDR, drain_passed);
}

fn multicast_by_passing_beside_a_reuseport_group() {
    beside_subscribers(SO_REUSEPORT, drain_passed);
}

fn multicast_to_a_static_program_beside_subscribers() {
    let other = Host::Ours.udp().with(SOL_SOCKET, SO_REUSEADDR, 1);
    let _other = other.bound(wildcard(OUR_PORT));
    feed(GROUP, to_a_static_program);
}

/// Each half may fill a buffer. Nothing that either has taken is lost when they are joined.
fn multicast_beside_a_full_kernel_queue() {
    carried_by(Carrier::Kernel);
    let ours = udp().with(SOL_SOCKET, SO_REUSEADDR, 1);
    let (ours, peer) = (join(ours, GROUP), peer_udp().bound(peer_address()));
    let send = |it: String| _ = peer.send_to(it.as_bytes(), GROUP.port(OUR_PORT)).unwrap();
    numbers(0..150).for_each(send);
    flush_link();
    assert_is_ours(&ours, GROUP);
    ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
    numbers(150..1000).for_each(send);
    flush_link();
    let drops = || {
        *(ours.get_bytes(SOL_SOCKET, SO_MEMINFO, 36).unwrap().0)
            .last_chunk::<4>()
            .unwrap()
    };
    let (before, Bytes(read)) = (drops(), drain_passed(&ours));
    let sent = numbers(0..1000).collect::<String>();
    see!((sent.as_bytes().starts_with(&read), drops() == before));
}
