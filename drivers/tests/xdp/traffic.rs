//! Frames of every size, on every queue, and on a link that changes.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::Write;
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;
use std::process::Command;
use std::time::Duration;

use rustix::io::Errno;
use sidewire_drivers::{Checksums, Opened, Protocol, QueueId};
use sidewire_lab::Lab;

use crate::frames::{NEAR_MAC, TCP, datagram, overwritten};
use crate::wire::Wire;
use crate::{
    PORT, TIMEOUT, interface, ip, is_readable, lab, next_frame, port, send, wait_until, xdp,
};

fn steering_udp(lab: &Lab, name: &str) -> Opened {
    let mut driver = xdp(name);
    driver
        .device
        .steer(&port(Protocol::Udp, lab.near.ipv4()), QueueId::FIRST)
        .unwrap();
    driver
}

#[test]
fn frames_up_to_any_mtu_cross_intact_both_ways() {
    for mtu in [1500, 1638, 1639, 3000, 3366, 3367, 9000] {
        let lab = lab();
        let set_mtu = || ip(&format!("link set eth0 mtu {mtu}"));
        set_mtu();
        lab.far.run(set_mtu);
        let (mut driver, far) = (steering_udp(&lab, "eth0"), lab.far.run(|| Wire::on("eth0")));
        assert_eq!(driver.queue.offloads().max_frame, mtu + 14);
        let lengths = [66, 2048, 2049, 3840, 3841, 4096, 4097, 8192, 8193, mtu + 14];
        // Often enough for every chunk to be used again.
        for length in lengths.repeat(300).into_iter().filter(|&n| n <= mtu + 14) {
            let frame = datagram(length);
            far.send(&frame);
            assert!(next_frame(&mut driver).0 == frame, "{length} at {mtu}");
            send(&mut driver, &frame);
            assert!(far.next() == frame, "{length} at {mtu}");
        }
    }
}

#[test]
fn beyond_the_mtu_at_opening_the_kernel_gets_datagrams_and_no_segment() {
    for (mtu, raised) in [(1500, 3000), (1500, 9000), (9000, 12000)] {
        let lab = lab();
        let set_mtu = |mtu| {
            let set = || ip(&format!("link set eth0 mtu {mtu}"));
            set();
            lab.far.run(set);
        };
        set_mtu(mtu);
        let mut driver = steering_udp(&lab, "eth0");
        driver
            .device
            .steer(&port(Protocol::Tcp, lab.near.ipv4()), QueueId::FIRST)
            .unwrap();
        set_mtu(raised);
        let (far, kernel) = (lab.far.run(|| Wire::on("eth0")), Wire::on("eth0"));
        for length in [mtu + 15, raised + 14] {
            far.send(&overwritten(&datagram(length), 23, &[TCP]));
            far.send(&datagram(length));
            assert!(kernel.next() == datagram(length));
        }
        far.send(&datagram(mtu + 14));
        assert!(next_frame(&mut driver).0 == datagram(mtu + 14));
        assert_eq!(driver.queue.counters().receive_errors, 2);
    }
}

#[test]
fn a_kernel_peers_large_tcp_write_arrives_in_frames_that_fit() {
    let lab = lab();
    let mut driver = xdp("eth0");
    for (near, headers) in [
        (IpAddr::from(lab.near.ipv4()), 66),
        (lab.near.ipv6().into(), 86),
    ] {
        let _listener = TcpListener::bind((near, PORT)).unwrap();
        let mut stream = lab.far.run(|| TcpStream::connect((near, PORT))).unwrap();
        let rule = driver
            .device
            .steer(&port(Protocol::Tcp, near), QueueId::FIRST)
            .unwrap();
        let sent = datagram(12_000);
        stream.write_all(&sent).unwrap();
        let mut received = Vec::<u8>::new();
        while received.len() < sent.len() {
            let (frame, vouched_for) = next_frame(&mut driver);
            // The first connection may still be retransmitting.
            if (frame[12] == 8) == near.is_ipv4() {
                assert!(vouched_for);
                received.extend(&frame[headers..]);
            }
        }
        assert!(received == sent);
        driver.device.release(rule);
    }
    assert_eq!(driver.queue.counters().receive_errors, 0);
}

/// Makes a TAP device with the near host's MAC address.
fn tap(name: &str) -> File {
    let file = File::options().write(true).open("/dev/net/tun").unwrap();
    let mut request = [0; 40];
    request[..name.len()].copy_from_slice(name.as_bytes());
    request[16..18].copy_from_slice(&((libc::IFF_TAP | libc::IFF_NO_PI) as u16).to_ne_bytes());
    // SAFETY: the request is as long as a `struct ifreq`.
    let result = unsafe { libc::ioctl(file.as_raw_fd(), libc::TUNSETIFF, request.as_mut_ptr()) };
    assert_eq!(result, 0);
    ip(&format!("link set {name} address 02:00:00:00:00:01 up"));
    file
}

#[test]
fn only_an_unfinished_checksum_on_a_veth_is_vouched_for() {
    let lab = lab();
    let mut driver = steering_udp(&lab, "eth0");
    let socket = lab.far.run(|| UdpSocket::bind("0.0.0.0:0")).unwrap();
    socket.send_to(b"odd", (lab.near.ipv4(), PORT)).unwrap();
    let (unfinished, vouched_for) = next_frame(&mut driver);
    assert!(vouched_for);

    let far = lab.far.run(|| Wire::on("eth0"));
    let (time_to_live, checksum) = (22, 40);
    for offset in [time_to_live, checksum] {
        far.send(&overwritten(&unfinished, offset, &[!unfinished[offset]]));
        assert!(!next_frame(&mut driver).1, "damaged at {offset}");
    }

    let mut tap = tap("tap0");
    let mut driver = steering_udp(&lab, "tap0");
    tap.write_all(&unfinished).unwrap();
    assert_eq!(next_frame(&mut driver), (unfinished, false));
}

#[test]
fn every_receive_queue_is_covered() {
    let lab = lab();
    let queues = "numtxqueues 5 numrxqueues 5";
    ip(&format!(
        "link add a0 address 02:00:00:00:00:01 {queues} type veth peer name b0 {queues}"
    ));
    ip("link set a0 up");
    ip("link set b0 up");
    let (mut driver, far) = (steering_udp(&lab, "a0"), Wire::on("b0"));
    // A packet socket picks its queue by a hash of the ports, too.
    let sent: BTreeSet<_> = (0..=255)
        .map(|n| overwritten(&datagram(0), 34, &[n]))
        .collect();
    wait_until(|| interface("b0").carrier);
    for frame in &sent {
        far.send(frame);
        assert_eq!(&next_frame(&mut driver).0, frame);
    }
    let statistics = Command::new("ethtool").args(["-S", "a0"]).output().unwrap();
    let statistics = String::from_utf8(statistics.stdout).unwrap();
    let used = |line: &&str| line.contains("xdp_redirect") && !line.ends_with(" 0");
    assert_eq!(statistics.lines().filter(used).count(), 5, "{statistics}");
}

#[test]
fn a_burst_longer_than_one_kick_leaves_whole_and_in_order() {
    let lab = lab();
    let (mut driver, far) = (xdp("eth0"), lab.far.run(|| Wire::on("eth0")));
    let frames: Vec<_> = (100..1400).map(datagram).collect();
    for frame in &frames {
        wait_until(|| {
            driver
                .queue
                .reserve(frame.len())
                .map(|room| room.copy_from_slice(frame))
                .is_ok()
        });
        driver.queue.commit(Checksums::Filled);
    }
    driver.queue.flush().unwrap();
    // A busy kernel leaves some behind, and the descriptor then asks for another try.
    while driver.queue.arm().is_ok() && is_readable(&driver, Duration::from_millis(100)) {}
    assert!(frames.iter().all(|frame| far.next() == *frame));
    assert_eq!(driver.queue.counters().transmitted, 1300);
}

#[test]
fn frames_that_find_no_room_are_counted() {
    let lab = lab();
    let (mut driver, far) = (steering_udp(&lab, "eth0"), lab.far.run(|| Wire::on("eth0")));
    wait_until(|| {
        (0..100).for_each(|_| far.send(&datagram(0)));
        driver.queue.counters().receive_overruns > 0
    });
    assert_eq!(
        driver
            .queue
            .receive(usize::MAX, &mut |_| {})
            .map(|n| n >= 2048),
        Ok(true)
    );
    assert_eq!(driver.queue.counters().receive_errors, 0);
}

#[test]
fn what_is_sent_while_the_link_is_down_never_arrives_late() {
    for far_end in [false, true] {
        let lab = lab();
        let switch = |state| match far_end {
            true => lab.far.run(|| ip(&format!("link set eth0 {state}"))),
            false => ip(&format!("link set eth0 {state}")),
        };
        let mut driver = xdp("eth0");
        let for_far = |length| overwritten(&datagram(length), 5, &[2]);
        switch("down");
        (0..1000).for_each(|_| send(&mut driver, &for_far(100)));
        driver.queue.arm().unwrap();
        assert_eq!(driver.queue.counters().transmit_errors, 1000);

        switch("up");
        let far = lab.far.run(|| Wire::on("eth0"));
        send(&mut driver, &for_far(200));
        let first = std::iter::repeat_with(|| far.next()).find(|frame| frame[5] == 2);
        assert_eq!(first, Some(for_far(200)));
    }
}

#[test]
fn removing_the_interface_wakes_the_sleeper_with_an_error() {
    let _lab = lab();
    let mut driver = xdp("eth0");
    wait_until(|| driver.queue.arm().is_ok() && !is_readable(&driver, Duration::ZERO));
    ip("link delete eth0");
    assert!(is_readable(&driver, TIMEOUT));
    for _ in 0..2 {
        assert_eq!(driver.queue.arm().unwrap_err().errno, Errno::NODEV);
    }
    assert!((0..2 << 20).any(|_| driver.queue.receive(1, &mut |_| {}).is_err()));
    driver.queue.reserve(6).unwrap().copy_from_slice(&NEAR_MAC);
    driver.queue.commit(Checksums::Filled);
    assert!(driver.queue.flush().is_err());
}
