//! A packet socket. It sees a frame only if XDP passed it to the kernel.

use std::os::fd::{AsRawFd, OwnedFd};

use rustix::net::sockopt::{Timeout, set_socket_recv_buffer_size_force, set_socket_timeout};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

use crate::frames::SENDER_MAC;
use crate::{TIMEOUT, interface};

pub(crate) struct Wire(OwnedFd);

impl Wire {
    pub(crate) fn on(name: &str) -> Self {
        let (family, flags) = (AddressFamily::PACKET, SocketFlags::CLOEXEC);
        let socket = net::socket_with(family, SocketType::RAW, flags, None).unwrap();
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: interface(name).index as i32,
            sll_hatype: 0,
            sll_pkttype: 0,
            sll_halen: 0,
            sll_addr: [0; 8],
        };
        let (pointer, length) = ((&raw const address).cast(), size_of_val(&address) as u32);
        // SAFETY: the address is as long as we say, and outlives the call.
        let bound = unsafe { libc::bind(socket.as_raw_fd(), pointer, length) };
        assert_eq!(bound, 0);
        set_socket_timeout(&socket, Timeout::Recv, Some(TIMEOUT)).unwrap();
        set_socket_recv_buffer_size_force(&socket, 8 << 20).unwrap();
        Self(socket)
    }

    pub(crate) fn send(&self, frame: &[u8]) {
        net::send(&self.0, frame, SendFlags::empty()).unwrap();
    }

    /// The next frame that a test made.
    #[track_caller]
    pub(crate) fn next(&self) -> Vec<u8> {
        let mut buffer = vec![0; 1 << 16];
        loop {
            let (length, _) = net::recv(&self.0, &mut buffer[..], RecvFlags::empty()).unwrap();
            if buffer[6..12] == SENDER_MAC {
                return buffer[..length].to_vec();
            }
        }
    }
}
