//! The known differences from Linux. `docs/compatibility.md` lists exactly these.

use crate::kit::*;
use std::sync::OnceLock;

cases! {
    IPV4: [
        wild_pointer, chosen_port_is_kept,
        kernel_tables, thread_and_descriptors, congestion_control, tcp_info_rates,
        time_wait, extra_edge, stamps_at_hand_over,
        fault_signal_from_another_thread,
    ],
    TRUSTING: [generated_code],
    FAMILIES: [warm_up_flag],
}

fn generated_code() {
    let (ours, peer) = connection();
    peer.deliver(b"x", &ours);
    // `mov rax, rcx; syscall; ret`
    let (rights, flags) = (PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANONYMOUS);
    let page = raw::page(rights, flags, -1);
    let call = raw::generate(b"\x48\x89\xc8\x0f\x05\xc3", page);
    let mut room = 0;
    differs!(
        call(ours.fd, &raw mut room, 1, SYS_read) == -ENOTCONN as isize,
        "true"
    );
    let unseen = Descriptor::hidden_copy(ours.fd);
    peer.deliver(b"y", &ours);
    differs!(unseen.poll(POLLIN, 0), "Ok(HUP)");
    differs!(unseen.recv(1, MSG_PEEK), "Err(ENOTCONN)");
    see!(ours.write(b"z"));
}

fn wild_pointer() {
    let _traffic = connection();
    carried_by(Carrier::Either);
    let _listener = peer_listener();
    call!(prctl(PR_SET_DUMPABLE, 0)).unwrap();
    let child = || {
        let unmapped = call!(sysconf(_SC_PAGESIZE)).unwrap() as *const c_void;
        let _ = call!(write(tcp().connected(peer_address()).fd, unmapped, 1));
    };
    let ((), status) = forked(child, || ());
    differs!(WIFSIGNALED(status) && WTERMSIG(status) == SIGSEGV, "true");
}

fn kernel_tables() {
    let _pair = connection();
    let established = |row: &&str| row.split_whitespace().nth(3) == Some("01");
    differs!(
        read_hidden("/proc/self/net/tcp")
            .lines()
            .filter(established)
            .count(),
        "0"
    );
}

fn thread_and_descriptors() {
    let count = |folder| std::fs::read_dir(folder).unwrap().count();
    let before = count("/proc/self/fd");
    let _pair = connection();
    differs!(count("/proc/self/task"), "2");
    differs!(count("/proc/self/fd") > before + 2, "true");
}

fn congestion_control() {
    Host::Ours.sysctl("ipv4/tcp_congestion_control", "reno");
    differs!(
        connection().0.get_bytes(IPPROTO_TCP, TCP_CONGESTION, 5),
        r#"Ok("cubic")"#
    );
}

fn tcp_info_rates() {
    const DELIVERY_RATE: usize = 160;
    let (ours, peer) = connection();
    see!(transfer(&ours, &peer, 100_000));
    await_acknowledged(&ours);
    let info = ours
        .get_bytes(IPPROTO_TCP, TCP_INFO, DELIVERY_RATE + 8)
        .unwrap();
    differs!(info.0[DELIVERY_RATE..] == [0; 8], "true");
}

fn time_wait() {
    let listener = peer_listener();
    let ours = tcp().bound(our_address()).connected(peer_address());
    let peer = listener.accept().unwrap();
    drop(ours);
    see!(peer.read(1));
    peer.shutdown(SHUT_WR).unwrap();
    eventually(|| peer.state() == CLOSED);
    differs!(tcp().bind(our_address()), "Ok(0)");
}

fn chosen_port_is_kept() {
    let (closed, _still_open) = connection();
    drop(closed);
    let ours = tcp().bound(OURS.port(0));
    see!(ours.connect(PEER.port(CLOSED_PORT)));
    differs!(ours.bind(our_address()), "Err(EINVAL)");
}

fn extra_edge() {
    let ours = udp();
    let epoll = Epoll::watching(&ours, EPOLLOUT | EPOLLET);
    see!(epoll.now());
    let (ours, peer) = (ours.bound(our_address()), peer_udp());
    differs!(epoll.now(), "[(0, OUT)]");
    see!((peer.send_to(b"x", our_address()), ours.read(1)));
}

fn fault_signal_from_another_thread() {
    static SOCKET: OnceLock<Descriptor> = OnceLock::new();
    extern "C" fn say_goodbye(signal: c_int) {
        differs!(
            SOCKET.get().unwrap().send(b"bye", MSG_NOSIGNAL),
            "Err(EPIPE)"
        );
        count_signal(signal);
    }
    handle(SIGABRT, say_goodbye, SA_RESTART);
    let (ours, peer) = connection();
    let ours = SOCKET.get_or_init(|| ours);
    let signal_then_send = |waiter: Waiter| {
        waiter.signal(SIGABRT);
        eventually(|| signals_handled() > 0);
        peer.write(b"x")
    };
    see!(blocked_until(|| ours.read(1), signal_then_send));
}

const WARM_UP: c_int = 0x400;

/// Sends a dummy by every call that takes flags, and then a real order.
fn warm_up_and_order(ours: &Descriptor) {
    let mut dummy = Message::of(&[b"dum", b"my"]);
    let mut batch = [mmsghdr {
        msg_hdr: dummy.header(),
        msg_len: 0,
    }; 2];
    let (fd, text, all) = (ours.fd, c"dummy".as_ptr(), batch.as_mut_ptr());
    see!(ours.send(b"dummy", WARM_UP));
    see!(call!(sendto(fd, text.cast(), 5, WARM_UP, null(), 0)));
    see!(call!(send(fd, null(), 5, WARM_UP)));
    see!(call!(sendmsg(fd, &batch[0].msg_hdr, WARM_UP)));
    see!((call!(sendmmsg(fd, all, 2, WARM_UP)), batch[1].msg_len));
    see!(call!(syscall(
        SYS_sendto, fd, text, 5usize, WARM_UP, 0usize, 0usize
    )));
    see!(call!(syscall(SYS_sendmsg, fd, all, WARM_UP)));
    see!(call!(syscall(SYS_sendmmsg, fd, all, 2, WARM_UP)));
    see!(ours.write(b"order"));
}

fn warm_up_flag() {
    let pairs = [connection(), connected_datagram_pair()];
    for carrier in [Carrier::Sidewire, Carrier::Kernel] {
        carried_by(carrier);
        for (ours, peer) in &pairs {
            if carrier == Carrier::Kernel {
                ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
            }
            warm_up_and_order(ours);
            differs!(peer.read(5), r#"Ok("order")"#);
        }
    }
    let (one, other) = socket_pair();
    see!((one.send(b"local", WARM_UP), other.recv_now()));
}

fn stamps_at_hand_over() {
    let (ours, peer) = connection();
    let ours = ours.with(SOL_SOCKET, SO_TIMESTAMP, 1);
    eventually(|| peer.write(b"x").is_ok() && !ours.recv_control().unwrap().is_empty());
    peer.deliver(b"x", &ours);
    carried_by(Carrier::Either);
    ours.set(SOL_SOCKET, SO_MARK, 7).unwrap();
    differs!(ours.recv_control().unwrap().len(), "0");
}
