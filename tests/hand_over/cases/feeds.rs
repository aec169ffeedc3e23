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
        kept_multicast_to_a_childs_program, kept_multicast_to_a_vfork_childs_program],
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
    let ours = ours
        .with(SOL_SOCKET, SO_REUSEADDR, to.ip().is_multicast().into())
        .bound(wildcard(OUR_PORT));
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
        let can_be_ours =
            !to.ip().is_multicast() || std::env::var("SIDEWIRE_DRIVER").as_deref() != Ok("xdp");
        assert!(
            !(under_sidewire() && can_be_ours)
                || Descriptor::hidden_copy(ours.fd).unread() == Ok(0)
        );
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
    Child::spawn(&Arguments::sequel("copy_feed"), &[(output, STDOUT_FILENO)]).wait();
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
    feed(GROUP, |output| exec(Arguments::sequel("copy_feed"), output));
}

/// Moves the socket while no child exists that could be shown its backlog.
fn keep_backlog() {
    let ours = std::mem::ManuallyDrop::new(Descriptor::own(INHERITED.into()));
    ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
}

fn kept_multicast_to_a_childs_program() {
    feed(GROUP, |output| {
        keep_backlog();
        Child::fork(|| exec(Arguments::sequel("copy_feed"), output)).wait();
    });
}

fn kept_multicast_to_a_vfork_childs_program() {
    feed(GROUP, |output| {
        keep_backlog();
        let (_accelerated, program) = (
            udp().bound(wildcard(OUR_PORT + 1)),
            Arguments::sequel("copy_feed"),
        );
        Child::vfork(&|| _ = (call!(dup2(output, STDOUT_FILENO)), program.exec())).wait();
    });
}
