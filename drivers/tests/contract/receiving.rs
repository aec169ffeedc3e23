//! Frames on their way in.

use std::net::{IpAddr, SocketAddr, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::time::Duration;

use rustix::net::{self, AddressFamily, SendFlags, SocketType, ipproto};
use sidewire_drivers::{DriverKind, Protocol, QueueId};

use crate::rig::{PORT, Rig, eventually, headers, pattern};

pub(crate) fn a_steered_datagram_comes_to_us_and_not_to_the_kernel(mut rig: Rig) {
    let before = rig.lab.near.counters().unwrap();
    let longest = rig.driver.queue.offloads().max_frame - 14 - 40 - 8;
    for offloads in [true, false] {
        if !offloads {
            rig = rig.without_offloads();
        }
        for addresses in rig.families() {
            let flow = rig.steer_udp(addresses, PORT);
            let peer = rig.peer(addresses, PORT);
            for length in [0, 1, 17, 64, 999, longest] {
                peer.send(&pattern(length, length)).unwrap();
                assert_eq!(rig.next_payload(), pattern(length, length));
            }
            rig.driver.device.release(flow);
        }
    }
    assert_eq!(
        (rig.lab.near.counters().unwrap() - before).kernel_packets(),
        0
    );
    assert_eq!(rig.driver.queue.counters().received, 12);
}

pub(crate) fn a_syn_to_a_steered_port_gets_no_reset(mut rig: Rig) {
    for (addresses, port) in rig.families().into_iter().zip(PORT..) {
        rig.driver
            .device
            .steer(&addresses.flow(Protocol::Tcp, port), QueueId::FIRST)
            .unwrap();
        let target = SocketAddr::new(addresses.near, port);
        let attempt = rig
            .lab
            .far
            .run(|| TcpStream::connect_timeout(&target, Duration::from_millis(100)));
        assert_eq!(attempt.unwrap_err().kind(), std::io::ErrorKind::TimedOut);
        let syn = std::iter::repeat_with(|| rig.next_frame())
            .find(|frame| frame.tcp().destination_port == port)
            .unwrap();
        assert!(syn.tcp().syn && syn.payload().is_empty());
    }
    assert_eq!(rig.lab.near.counters().unwrap().tcp_in, 0);
}

pub(crate) fn a_burst_arrives_in_order_and_within_the_limit(mut rig: Rig) {
    rig.steer_udp(rig.ipv4(), PORT);
    let peer = rig.peer(rig.ipv4(), PORT);
    (0..100).for_each(|number| _ = peer.send(&[number]).unwrap());
    assert!(rig.receive(0).is_empty());
    let mut numbers = Vec::new();
    eventually("the burst", || {
        numbers.extend(rig.receive(7).iter().flat_map(|frame| frame.payload()));
        numbers.len() >= 100
    });
    assert_eq!(numbers, Vec::from_iter(0..100));
}

/// One frame always waits, so no call finds the queue empty.
pub(crate) fn buffers_are_reused_for_many_laps(mut rig: Rig) {
    rig.steer_udp(rig.ipv4(), PORT);
    let peer = rig.peer(rig.ipv4(), PORT);
    let message = |number| pattern(number, number % 300);
    peer.send(&message(0)).unwrap();
    for number in 0..5000 {
        peer.send(&message(number + 1)).unwrap();
        assert_eq!(rig.next_payload(), message(number));
    }
    let counters = rig.driver.queue.counters();
    assert_eq!((counters.receive_overruns, counters.receive_errors), (0, 0));
}

/// A veth passes such a send on whole, as GRO would deliver it.
pub(crate) fn a_segmented_send_arrives_as_frames(mut rig: Rig) {
    for addresses in rig.families() {
        rig.steer_udp(addresses, PORT);
        let peer = rig.peer(addresses, PORT);
        // Before Linux 6.11, that needs checksum offload, which a gateway's TAP devices lack.
        let offloaded = rig.kind != DriverKind::Ud;
        if offloaded {
            set_segment_size(&peer, 900);
        }
        for length in [1000, 1800, 40_001] {
            let whole = pattern(length, length);
            for part in whole.chunks(if offloaded { length } else { 900 }) {
                peer.send(part).unwrap();
            }
            for segment in whole.chunks(900) {
                assert_eq!(rig.next_payload(), segment);
            }
        }
    }
}

fn set_segment_size(socket: &UdpSocket, size: libc::c_int) {
    let value = (&raw const size).cast();
    // SAFETY: the value is an `int`, as the option expects.
    let status = unsafe {
        libc::setsockopt(
            socket.as_raw_fd(),
            libc::SOL_UDP,
            libc::UDP_SEGMENT,
            value,
            4,
        )
    };
    assert_eq!(status, 0);
}

pub(crate) fn a_bad_checksum_is_never_vouched_for(mut rig: Rig) {
    let addresses = rig.ipv4();
    rig.steer_udp(addresses, PORT);
    let mut frame = Vec::new();
    headers([[0; 6]; 2], addresses.far, addresses.near)
        .udp(1, PORT)
        .write(&mut frame, b"a flipped bit")
        .unwrap();
    *frame.last_mut().unwrap() ^= 1;
    send_raw(&rig, addresses.near, &frame[14..]);
    let received = rig.next_frame();
    assert!(!received.checksums_verified && !received.has_right_checksums());
}

fn send_raw(rig: &Rig, to: IpAddr, packet: &[u8]) {
    let socket = rig
        .lab
        .far
        .run(|| net::socket(AddressFamily::INET, SocketType::RAW, Some(ipproto::RAW)));
    net::sendto(
        socket.unwrap(),
        packet,
        SendFlags::empty(),
        &SocketAddr::new(to, 0),
    )
    .unwrap();
}

pub(crate) fn an_overrun_is_counted_and_passes(mut rig: Rig) {
    const SENT: u64 = 6000;
    rig.steer_udp(rig.ipv4(), PORT);
    let peer = rig.peer(rig.ipv4(), PORT);
    (0..SENT).for_each(|_| _ = peer.send(b"too many").unwrap());
    // A device that lags would find room again once we receive.
    eventually("an overrun", || {
        rig.driver.queue.counters().receive_overruns > 0
    });
    eventually("every frame to be accounted for", || {
        rig.receive(SENT as usize);
        let counters = rig.driver.queue.counters();
        counters.received + counters.receive_overruns == SENT
    });
    peer.send(b"afterwards").unwrap();
    assert_eq!(rig.next_payload(), b"afterwards");
}
