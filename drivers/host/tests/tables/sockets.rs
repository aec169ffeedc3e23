use std::io::{Read, Write};
use std::net::{Ipv4Addr, SocketAddr, TcpListener, TcpStream, UdpSocket};
use std::os::fd::AsRawFd;

use rustix::thread::{CapabilitySet, CapabilitySets, set_capabilities};
use sidewire_host::Subscribers;
use sidewire_host::sockets::{self, KernelSocket};

use crate::{near_host, wait_until};

const ESTABLISHED: u8 = 1;
const SYN_RECV: u8 = 3;
const TIME_WAIT: u8 = 6;
const LISTEN: u8 = 10;

fn states(port: u16) -> Vec<u8> {
    let sockets = sockets::tcp(port).unwrap();
    let mut states: Vec<_> = sockets.iter().map(|socket| socket.state).collect();
    states.sort();
    states
}

#[test]
fn a_connection_is_listed_from_its_syn_to_time_wait() {
    let (_lab, _host) = near_host();
    for (bound, port) in [("127.0.0.1", 80), ("::ffff:127.0.0.1", 81)] {
        let listener = TcpListener::bind((bound, port)).unwrap();
        let (fd, defer) = (listener.as_raw_fd(), libc::TCP_DEFER_ACCEPT);
        sidewire_sys::kernel::set_int_option(fd, libc::SOL_TCP, defer, 60).unwrap();
        let local = SocketAddr::from((Ipv4Addr::LOCALHOST, port));
        let mut client = TcpStream::connect(local).unwrap();
        assert_eq!(states(port), [SYN_RECV, LISTEN]);

        client.write_all(b"x").unwrap();
        let (mut server, remote) = listener.accept().unwrap();
        // Closing it is not enough, since a child of another test may hold a copy until its `exec`.
        sidewire_sys::kernel::shut_down(fd).unwrap();
        let expected = KernelSocket {
            local,
            remote: (Ipv4Addr::LOCALHOST, remote.port()).into(),
            state: ESTABLISHED,
            inode: rustix::fs::fstat(&server).unwrap().st_ino,
        };
        assert_eq!(sockets::tcp(port).unwrap(), [expected]);

        server.read_exact(&mut [0]).unwrap();
        drop((server, client));
        wait_until(|| states(port) == [TIME_WAIT]);
    }
}

#[test]
fn udp_sockets_of_one_port_and_namespace_are_listed_without_privileges() {
    let (lab, _host) = near_host();
    let _elsewhere = lab.far.run(|| UdpSocket::bind("0.0.0.0:53").unwrap());
    let bound = ["127.0.0.1:53", "[::1]:53", "127.0.0.1:54"].map(|it| UdpSocket::bind(it).unwrap());
    let none = CapabilitySets {
        effective: CapabilitySet::empty(),
        permitted: CapabilitySet::empty(),
        inheritable: CapabilitySet::empty(),
    };
    set_capabilities(None, none).unwrap();
    let listed: Vec<_> = sockets::udp(53)
        .unwrap()
        .iter()
        .map(|it| it.local)
        .collect();
    assert_eq!(listed, [0, 1].map(|it| bound[it].local_addr().unwrap()));
    assert_eq!(sockets::udp(0), Ok(Vec::new()));
    assert_eq!(sockets::tcp(53), Ok(Vec::new()));
}

#[test]
fn a_membership_shows_at_once() {
    let (lab, _host) = near_host();
    // Older kernels do not announce memberships.
    let Ok(mut subscribers) = Subscribers::open().inspect_err(|it| eprintln!("skipped: {it}"))
    else {
        return;
    };
    let (index, group) = (lab.near.interface().index, Ipv4Addr::new(239, 1, 2, 3));
    assert!(!subscribers.may_have(index, group.into()));
    let socket = UdpSocket::bind("0.0.0.0:0").unwrap();
    socket.join_multicast_v4(&group, &lab.near.ipv4()).unwrap();
    assert!(subscribers.may_have(index, group.into()));
    assert!(!subscribers.may_have(1, group.into()));
    socket.leave_multicast_v4(&group, &lab.near.ipv4()).unwrap();
    assert!(!subscribers.may_have(index, group.into()));
}
