//! A call or an option that sidewire lacks, used on a live connection.

use crate::kit::*;

cases! {
    CONNECTIONS: [urgent_data_sent, urgent_data_answered, options],
    IPV4: [filter, signal_driven, zero_copy, congestion_control],
}

/// A connection with bytes waiting at both ends, which the kernel is about to get.
fn live_connection() -> (Descriptor, Descriptor) {
    let (ours, peer) = connection();
    carried_by(Carrier::Sidewire);
    peer.deliver(b"in ", &ours);
    ours.deliver(b"out ", &peer);
    carried_by(Carrier::Kernel);
    (ours, peer)
}

fn carries_on(ours: &Descriptor, peer: &Descriptor) {
    see!((ours.read(99), peer.read(99)));
    exchange(ours, peer);
}

fn urgent_data_sent() {
    let (ours, peer) = live_connection();
    see!(ours.send(b"hurry!", MSG_OOB));
    peer.await_event(POLLPRI);
    see!((peer.recv(1, MSG_OOB), peer.ioctl(SIOCATMARK, -1)));
    carries_on(&ours, &peer);
}

fn urgent_data_answered() {
    let (ours, peer) = live_connection();
    see!(ours.send(b"?", MSG_OOB));
    see!(peer.send(b"hurry!", MSG_OOB));
    ours.await_event(POLLPRI);
    see!((ours.ioctl(SIOCATMARK, -1), ours.read(99)));
    see!((ours.ioctl(SIOCATMARK, -1), ours.recv(1, MSG_OOB)));
    see!(peer.read(99));
    exchange(&ours, &peer);
}

fn options() {
    let settings = [
        (SO_MARK, 7),
        (SO_MAX_PACING_RATE, 1 << 30),
        (SO_TIMESTAMPING, SOF_TIMESTAMPING_OPT_CMSG as c_int),
    ];
    let connections = settings.map(|_| connection());
    for ((option, value), (ours, peer)) in settings.into_iter().zip(&connections) {
        peer.deliver(b"in", ours);
        carried_by(Carrier::Kernel);
        see!(option, ours.set(SOL_SOCKET, option, value));
        see!((ours.get(SOL_SOCKET, option), ours.read(9)));
        exchange(ours, peer);
    }
}

fn filter() {
    let (ours, peer) = live_connection();
    ours.deafen();
    see!((peer.write(b"filtered"), ours.read(99)));
    see!(ours.poll(POLLIN, SHORT_MS));
    ours.hear_again();
    carries_on(&ours, &peer);
}

fn signal_driven() {
    handle(SIGIO, count_signal, SA_RESTART);
    let (ours, peer) = live_connection();
    see!(ours.fcntl(F_SETOWN, std::process::id() as c_int));
    see!(ours.fcntl(F_SETFL, O_ASYNC));
    peer.write(b"more").unwrap();
    eventually(|| signals_handled() > 0);
    see!(ours.fcntl(F_SETFL, 0));
    carries_on(&ours, &peer);
}

fn zero_copy() {
    let (ours, peer) = live_connection();
    see!(ours.set(SOL_SOCKET, SO_ZEROCOPY, 1));
    see!(ours.send(b"lent", MSG_ZEROCOPY));
    see!(peer.read_exactly(8));
    ours.await_event(POLLERR);
    let notice = ours.recv_message(Message::room(&[16]), MSG_ERRQUEUE);
    see!((notice.map(|notice| notice.control.len()), ours.read(9)));
}

fn congestion_control() {
    let (ours, peer) = live_connection();
    see!(ours.set_bytes(IPPROTO_TCP, TCP_CONGESTION, b"reno"));
    see!(ours.get_bytes(IPPROTO_TCP, TCP_CONGESTION, 16));
    carries_on(&ours, &peer);
}
