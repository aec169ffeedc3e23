//! A peer may end its half of a connection after our process has gone, and must not be reset.

use crate::children::*;
use crate::kit::*;

cases! {
    CONNECTIONS: [fin_after_an_exit, fin_after_an_exec, last_ack_is_lost_at_an_exit],
    FIREWALLED_CONNECTIONS: [fin_after_an_exit_behind_a_firewall, last_ack_is_lost_behind_a_firewall],
    IPV4: [
        a_closed_server_hears_nothing_more, client_restarts_on_the_same_port, clients_leave_ports_for_others,
        hasty_clients_leave_ports_for_others, an_old_close_leaves_no_new_minute,
    ],
    VERSIONS: [fin_comes_to_a_restarted_server, keepalive_comes_to_a_restarted_server, closing_last_leaves_no_time_wait, server_restarts_beside_unsent_bytes],
}

/// Longer than a peer delays its acknowledgment of our FIN.
const SETTLING_MS: u64 = 100;

/// The peer of a process that has closed first. `meanwhile` runs before that goes on to `end`.
fn closed_by_subject(meanwhile: fn(&Descriptor), end: fn()) -> Descriptor {
    let (is_open, may_end) = (Cue::new(), Cue::new());
    let (child, peer) = subject(reusing, |ours| {
        is_open.give();
        echo_once(&ours);
        drop(ours);
        may_end.take();
        pause_ms(SETTLING_MS);
        carried_by(Carrier::Either);
        end();
    });
    // Behind a firewall, the kernel has the connection until then.
    is_open.take();
    ask_for_echo(&peer);
    see!(peer.read(1));
    meanwhile(&peer);
    may_end.give();
    see!(child.wait());
    peer
}

fn see_the_end(peer: &Descriptor) {
    eventually(|| peer.state() == CLOSED);
    see!(peer.take_error());
}

fn close_after(end: fn()) {
    let peer = closed_by_subject(|_| (), end);
    see!(peer.shutdown(SHUT_WR));
    see_the_end(&peer);
}

fn fin_after_an_exit() {
    close_after(|| ());
}

fn fin_after_an_exit_behind_a_firewall() {
    fin_after_an_exit();
}

fn fin_after_an_exec() {
    close_after(|| panic!("{:?}", Arguments::of(&["/bin/true"]).exec()));
}

fn last_ack_is_lost_at_an_exit() {
    let close_unhearing = |peer: &Descriptor| {
        peer.deafen();
        peer.shutdown(SHUT_WR).unwrap();
    };
    let peer = closed_by_subject(close_unhearing, || ());
    peer.hear_again();
    see_the_end(&peer);
}

fn last_ack_is_lost_behind_a_firewall() {
    last_ack_is_lost_at_an_exit();
}

/// It would answer anything with a reset.
fn a_closed_server_hears_nothing_more() {
    drop(closed_by_subject(|it| _ = it.shutdown(SHUT_WR), || ()));
    let snmp = Host::Peer.visit(|| read_hidden("/proc/thread-self/net/snmp"));
    let mut rows = snmp.lines().filter(|line| line.starts_with("Tcp:"));
    let mut row = || rows.next().unwrap().split(' ');
    see!(row().zip(row()).find(|(name, _)| *name == "OutRsts"));
}

/// Each run also gives its connection to the kernel, which must take it over from the last one's.
fn client_restarts_on_the_same_port() {
    let listener = peer_listener();
    for _ in 0..3 {
        let child = Child::fork(|| {
            let ours = reusing(tcp()).bound(our_address());
            see!(ours.connect(peer_address()));
            echo_once(&ours);
            carried_by(Carrier::Either);
            drop(ours);
            pause_ms(SETTLING_MS);
        });
        let peer = listener.accept().unwrap();
        echo_to_the_close(&peer);
        see!(child.wait());
    }
    let ours = reusing(tcp()).bound(our_address());
    let (ours, peer) = (ours.connected(peer_address()), listener.accept().unwrap());
    see!(forked(|| exchange(&ours, &peer), || ()));
}

fn echo_to_the_close(peer: &Descriptor) {
    ask_for_echo(peer);
    see!((peer.read(1), peer.shutdown(SHUT_WR)));
    see_the_end(peer);
}

/// The peer of a server that has done `work` with its connection, closed that, and exited.
fn served_once(work: fn(&Descriptor)) -> Descriptor {
    let ready = Cue::new();
    let child = Child::fork(|| {
        let listener = reusing(tcp()).narrow().listening(our_address());
        ready.give();
        work(&listener.accept().unwrap());
        pause_ms(SETTLING_MS);
        carried_by(Carrier::Either);
    });
    ready.take();
    let peer = peer_tcp().narrow().connected(our_address());
    see!(child.wait());
    peer
}

fn fin_comes_to_a_restarted_server() {
    let old = served_once(|ours| see!(ours.write(b"goodbye")));
    let listener = reusing(tcp()).listening(our_address());
    see!((old.read_to_end(), old.shutdown(SHUT_WR)));
    see_the_end(&old);
    carried_by(Carrier::Sidewire);
    let peer = peer_client();
    exchange(&listener.accept().unwrap(), &peer);
}

fn server_restarts_beside_unsent_bytes() {
    let _old = served_once(|ours| _ = super::ending::fill_with_pattern(ours));
    see!(reusing(tcp()).bind(our_address()));
}

fn keepalive_comes_to_a_restarted_server() {
    let old = served_once(|_| ());
    let _listener = reusing(tcp()).listening(our_address());
    carried_by(Carrier::Either);
    let old = (old.with(IPPROTO_TCP, TCP_KEEPIDLE, 1)).with(SOL_SOCKET, SO_KEEPALIVE, 1);
    pause_ms(1000 + 3 * SETTLING_MS);
    see!((old.state(), old.take_error()));
}

fn closing_last_leaves_no_time_wait() {
    let listener = peer_listener();
    let is_deaf = Cue::new();
    let child = Child::fork(|| {
        let ours = tcp().bound(our_address()).connected(peer_address());
        echo_once(&ours);
        see!(ours.read(1));
        is_deaf.take();
        carried_by(Carrier::Either);
    });
    let peer = listener.accept().unwrap();
    ask_for_echo(&peer);
    peer.shutdown(SHUT_WR).unwrap();
    eventually(|| peer.state() == FIN_WAIT_2);
    peer.deafen();
    is_deaf.give();
    see!(child.wait());
    peer.hear_again();
    see_the_end(&peer);
    eventually(|| tcp().bind(our_address()).is_ok());
}

fn an_old_close_leaves_no_new_minute() {
    let is_closed = Cue::new();
    let ready = Cue::new();
    let child = Child::fork(|| {
        let listener = tcp().listening(our_address());
        ready.give();
        drop(listener.accept().unwrap());
        is_closed.take();
        pause_ms(10_000 + SETTLING_MS);
    });
    ready.take();
    let peer = peer_client();
    see!((peer.read(1), peer.shutdown(SHUT_WR)));
    see_the_end(&peer);
    is_closed.give();
    see!(child.wait());
    // The column counts down in hundredths of a second.
    let timer = |row: &str| u32::from_str_radix(row.split_whitespace().nth(5)?.get(3..)?, 16).ok();
    let table = read_hidden("/proc/thread-self/net/tcp");
    see!(table.lines().filter_map(timer).any(|left| left > 5500));
}

fn clients_leave_ports_for_others() {
    leave_ports_for_others(SETTLING_MS);
}

/// They exit before the peer has acknowledged their FINs.
fn hasty_clients_leave_ports_for_others() {
    leave_ports_for_others(0);
}

fn kernel_awaits_ack_of_fin() -> bool {
    const FIN_WAIT_1: u8 = 4;
    let state = |row: &str| u8::from_str_radix(row.split_whitespace().nth(3)?, 16).ok();
    let table = read_hidden("/proc/thread-self/net/tcp");
    table.lines().any(|row| state(row) == Some(FIN_WAIT_1))
}

fn leave_ports_for_others(last_pause_ms: u64) {
    Host::Ours.sysctl("ipv4/ip_local_port_range", "40000 40099");
    let listener = peer_listener();
    let mut peers = Vec::new();
    for _ in 0..9 {
        let child = Child::fork(|| {
            carried_by(Carrier::Sidewire);
            (0..10).for_each(|_| _ = echo_once(&tcp().connected(peer_address())));
            pause_ms(last_pause_ms);
            carried_by(Carrier::Either);
        });
        for _ in 0..10 {
            peers.push(listener.accept().unwrap());
            ask_for_echo(&peers[peers.len() - 1]);
        }
        see!(child.wait());
        // An exit can be quicker than the peer's delayed ACKs, which would count against the next child.
        eventually(|| !kernel_awaits_ack_of_fin());
    }
    let other = PEER.port(CLOSED_PORT);
    let listener = peer_tcp().listening(other);
    let open = |_| {
        (
            Host::Ours.tcp().connected(other),
            listener.accept().unwrap(),
        )
    };
    see!((0..50).map(open).collect::<Vec<_>>().len());
}
