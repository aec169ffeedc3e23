//! Frames that an mlx5 delivers although the driver did not ask for them.

use std::net::UdpSocket;
use std::process::Command;
use std::time::Instant;

use etherparse::PacketBuilder;
use sidewire_drivers::{Checksums, Opened};

use crate::bench::{PORT, TIMEOUT};
use crate::guest::{near_lab, open, steer};

fn next_frame(driver: &mut Opened) -> Vec<u8> {
    let (mut frame, start) = (Vec::new(), Instant::now());
    while driver
        .queue
        .receive(1, &mut |received| frame = received.bytes.to_vec())
        .unwrap()
        == 0
    {
        assert!(start.elapsed() < TIMEOUT);
        std::thread::yield_now();
    }
    frame
}

#[test]
fn a_priority_tag_is_removed_and_another_vlans_frame_is_dropped() {
    let lab = near_lab();
    let (mut driver, mut sender) = (open(), lab.far.run(open));
    steer(&mut driver, PORT);
    let (near, far) = (lab.near.interface(), lab.far.interface());
    let mut plain = Vec::new();
    let headers =
        PacketBuilder::ethernet2(far.mac, near.mac).ipv4(far.ipv4.octets(), near.ipv4.octets(), 64);
    headers.udp(1, PORT).write(&mut plain, &[3; 100]).unwrap();
    for tag in [[0x81, 0, 0, 5], [0x81, 0, 0x60, 0]] {
        let tagged = [&plain[..12], &tag, &plain[12..]].concat();
        sender
            .queue
            .reserve(tagged.len())
            .unwrap()
            .copy_from_slice(&tagged);
        sender.queue.commit(Checksums::Filled);
    }
    sender.queue.flush().unwrap();
    assert_eq!(next_frame(&mut driver), plain);
    assert_eq!(driver.queue.counters().receive_errors, 1);
    assert_eq!(lab.near.counters().unwrap().kernel_packets(), 0);
}

#[test]
fn after_the_mtu_is_raised_a_long_frame_is_counted_and_the_driver_carries_on() {
    let lab = near_lab();
    let mut driver = open();
    steer(&mut driver, PORT);
    for host in [&lab.near, &lab.far] {
        let raised = host.run(|| {
            Command::new("ip")
                .args(["link", "set", "eth0", "mtu", "9000"])
                .status()
        });
        assert!(raised.unwrap().success());
    }
    let peer = lab
        .far
        .run(|| UdpSocket::bind((lab.far.ipv4(), 0)))
        .unwrap();
    peer.connect((lab.near.ipv4(), PORT)).unwrap();
    // One that still fits its buffer, and two that do not.
    for (errors, length) in (1..).zip([1480, 1700, 8000]) {
        peer.send(&vec![0; length]).unwrap();
        let start = Instant::now();
        while driver.queue.counters().receive_errors < errors {
            assert_eq!(driver.queue.receive(8, &mut |_| ()), Ok(0));
            assert!(start.elapsed() < TIMEOUT);
        }
        for _ in 0..700 {
            peer.send(&[errors as u8; 30]).unwrap();
            assert_eq!(next_frame(&mut driver)[42..], [errors as u8; 30]);
        }
    }
}
