//! The lab itself, with the kernel at both ends.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::{IpAddr, TcpListener, TcpStream, UdpSocket};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use sidewire_lab::Lab;

const TIME_LIMIT: Duration = Duration::from_secs(30);

fn send_datagram(lab: &Lab, from: IpAddr, to: IpAddr) {
    let receiver = lab.far.run(|| UdpSocket::bind((to, 0))).unwrap();
    let sender = lab.near.run(|| UdpSocket::bind((from, 0))).unwrap();
    sender
        .send_to(b"hello", receiver.local_addr().unwrap())
        .unwrap();
    receiver.set_read_timeout(Some(TIME_LIMIT)).unwrap();
    assert_eq!(receiver.recv(&mut [0; 16]).unwrap(), 5);
}

#[test]
fn both_families_work_at_once_and_are_counted() {
    let lab = Lab::new().unwrap();
    send_datagram(&lab, lab.near.ipv4().into(), lab.far.ipv4().into());
    send_datagram(&lab, lab.near.ipv6().into(), lab.far.ipv6().into());
    let (near, far) = (lab.near.counters().unwrap(), lab.far.counters().unwrap());
    assert_eq!((near.udp_out, near.udp_in), (2, 0));
    assert_eq!((far.udp_out, far.udp_in), (0, 2));
    assert!(near.frames_out >= 2 && far.frames_in >= 2);
}

#[test]
fn a_further_link_has_its_own_subnet() {
    let mut lab = Lab::new().unwrap();
    let link = lab.add_link().unwrap();
    assert_eq!(link.near.name, "eth1");
    send_datagram(&lab, link.near.ipv4.into(), link.far.ipv4.into());
    let mac = lab
        .far
        .run(|| std::fs::read_to_string("/sys/class/net/eth1/address"));
    assert_eq!(mac.unwrap(), "02:00:00:00:01:02\n");
}

#[test]
fn without_offloads_no_frame_exceeds_the_mtu() {
    const LENGTH: usize = 1_500_000;
    let frames = |offloads| {
        let lab = Lab::new().unwrap();
        lab.set_offloads(offloads).unwrap();
        let listener = lab
            .far
            .run(|| TcpListener::bind((lab.far.ipv4(), 1)))
            .unwrap();
        let mut stream = lab
            .near
            .run(|| TcpStream::connect((lab.far.ipv4(), 1)))
            .unwrap();
        std::thread::spawn(move || stream.write_all(&vec![0; LENGTH]));
        let received = listener.accept().unwrap().0.read_to_end(&mut Vec::new());
        assert_eq!(received.unwrap(), LENGTH);
        lab.far.counters().unwrap().frames_in
    };
    assert!(frames(false) > 1000);
    assert!(frames(true) < 1000);
}

#[test]
fn a_child_runs_in_its_host_and_dies_with_the_lab() {
    let lab = Lab::new().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", "cat /sys/class/net/eth0/address; exec sleep 100"]);
    let mut child = lab.near.spawn(command.stdout(Stdio::piped())).unwrap();
    let line = BufReader::new(child.stdout.take().unwrap()).lines().next();
    assert_eq!(line.unwrap().unwrap(), "02:00:00:00:00:01");
    assert_eq!(child.wait(Duration::ZERO).unwrap(), None);
    drop(lab);
    assert_eq!(
        child.wait(TIME_LIMIT).unwrap().unwrap().signal(),
        Some(libc::SIGKILL)
    );
}

#[test]
fn dropping_a_process_kills_its_children() {
    let lab = Lab::new().unwrap();
    let mut command = Command::new("sh");
    command.args(["-c", "(sleep 20; echo survived) & exit 3"]);
    let mut child = lab.near.spawn(command.stdout(Stdio::piped())).unwrap();
    assert_eq!(child.wait(TIME_LIMIT).unwrap().unwrap().code(), Some(3));
    let output = child.stdout.take().unwrap();
    drop(child);
    assert_eq!(std::io::read_to_string(output).unwrap(), "");
}

#[test]
fn ports_are_borrowed_only_while_down_and_come_back_at_once() {
    let machine = Lab::new().unwrap();
    machine.near.run(|| {
        let ip = |line: &str| Command::new("ip").args(line.split(' ')).status().unwrap();
        assert!(ip("link add left address 02:00:00:00:aa:01 type veth peer right").success());
        let refused = Lab::on_ports("left", "eth0").err().unwrap().to_string();
        assert!(refused.contains("ip link set eth0 down"), "{refused}");
        for _ in 0..2 {
            let lab = Lab::on_ports("left", "right").unwrap();
            assert_eq!(lab.near.interface().mac, [2, 0, 0, 0, 0xaa, 1]);
            send_datagram(&lab, lab.near.ipv4().into(), lab.far.ipv4().into());
        }
    });
}
