//! The host's TCP settings are followed, or leave the connection to the kernel.

use crate::kit::*;

cases! {
    CONNECTIONS: [options_turned_off, left_to_the_kernel],
    IPV4: [
        congestion_notification, changed_while_running, send_buffer, unsent_low_water_mark, datagrams_stay_accelerated,
        black_hole, black_hole_probed_from_the_start, fast_open_by_option, fast_open_unasked,
        fast_open_after_listen,
    ],
}

fn set(name: &str, value: &str) {
    Host::Ours.sysctl(&format!("ipv4/{name}"), value);
}

/// `tcpi_options`
fn agreed_options(socket: &Descriptor) -> u8 {
    socket.get_bytes(IPPROTO_TCP, TCP_INFO, 6).unwrap().0[5]
}

fn options_turned_off() {
    for name in ["tcp_sack", "tcp_timestamps", "tcp_window_scaling"] {
        set(name, "0");
    }
    let (ours, peer) = connection();
    see!((agreed_options(&ours), agreed_options(&peer)));
    see!((
        transfer(&ours, &peer, 200_000),
        transfer(&peer, &ours, 200_000)
    ));
}

fn left_to_the_kernel() {
    set("tcp_stdurg", "1");
    carried_by(Carrier::Kernel);
    let (ours, peer) = connection();
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    peer.send(b"ab", MSG_OOB).unwrap();
    peer.write(b"cd").unwrap();
    ours.await_event(POLLPRI);
    see!((ours.recv(1, MSG_OOB), ours.read(9)));
}

fn congestion_notification() {
    set("tcp_ecn", "1");
    carried_by(Carrier::Kernel);
    see!(agreed_options(&connection().1));
}

fn changed_while_running() {
    let (ours, peer) = connection();
    see!(agreed_options(&peer));
    set("tcp_timestamps", "0");
    let mut later = Vec::new();
    eventually(|| {
        later.push(connection());
        pause_ms(100);
        later.last().map(|it| agreed_options(&it.1)) != Some(agreed_options(&peer))
    });
    exchange(&ours, &peer);
}

fn send_buffer() {
    set("tcp_wmem", "4096 1000000 4194304");
    let (ours, peer) = connection();
    see!(ours.get(SOL_SOCKET, SO_SNDBUF));
    peer.deafen();
    see!(ours.send(&pattern(500_000), MSG_DONTWAIT));
    peer.hear_again();
    see!(peer.read_exactly(500_000).0 == pattern(500_000));
}

fn unsent_low_water_mark() {
    set("tcp_notsent_lowat", "1000");
    let (ours, peer) = join(tcp().with(SOL_SOCKET, SO_SNDBUF, 1 << 17), peer_tcp());
    peer.deafen();
    let taken = ours.send(&pattern(150_000), MSG_DONTWAIT).unwrap();
    see!((taken < 60_000, ours.poll(POLLOUT, 0)));
    peer.hear_again();
    see!(peer.read_exactly(taken as usize).0 == pattern(150_000)[..taken as usize]);
}

fn datagrams_stay_accelerated() {
    set("ip_no_pmtu_disc", "1");
    let ((ours, peer), tap) = (connected_datagram_pair(), Tap::new());
    exchange(&ours, &peer);
    see!(tap.next_with_data().dont_fragment);
}

/// The peer drops long packets without a word.
fn send_through_a_black_hole(probing: &str) {
    set("tcp_mtu_probing", probing);
    set("tcp_retries1", "0");
    Host::Ours.ip("link set eth0 gso_max_segs 1");
    Host::Peer.firewall("input", "meta length > 1300 drop");
    let (ours, peer) = connection();
    see!(transfer(&ours, &peer, 5000));
}

fn black_hole() {
    send_through_a_black_hole("1");
}

fn black_hole_probed_from_the_start() {
    carried_by(Carrier::Kernel);
    send_through_a_black_hole("2");
}

/// The first client gets a cookie, with which the second sends data in its SYN.
fn serve_fast_open(listener: &Descriptor) {
    const SYN_DATA: u8 = 32;
    for _ in 0..2 {
        let peer = peer_tcp();
        peer.send_to_raw(b"early", MSG_FASTOPEN, our_address().encode())
            .unwrap();
        let ours = listener.accept().unwrap();
        see!((ours.read(9), agreed_options(&peer) & SYN_DATA));
        exchange(&ours, &peer);
    }
}

fn fast_open_by_option() {
    set("tcp_fastopen", "3");
    carried_by(Carrier::Kernel);
    serve_fast_open(
        &tcp()
            .with(IPPROTO_TCP, TCP_FASTOPEN, 5)
            .listening(our_address()),
    );
}

fn fast_open_unasked() {
    set("tcp_fastopen", "0x403");
    carried_by(Carrier::Kernel);
    serve_fast_open(&listener());
}

fn fast_open_after_listen() {
    set("tcp_fastopen", "3");
    let listener = listener();
    let (peer, ours) = (peer_client(), listener.accept().unwrap());
    exchange(&ours, &peer);
    carried_by(Carrier::Kernel);
    serve_fast_open(&listener.with(IPPROTO_TCP, TCP_FASTOPEN, 5));
}
