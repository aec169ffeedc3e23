//! One side of the adapter, as a TAP device: its host's kernel, or the far end of its cable.

use std::ffi::{CStr, c_char, c_int};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd, OwnedFd};
use std::os::unix::fs::OpenOptionsExt;

use rustix::net::netlink::SocketAddrNetlink;
use rustix::net::{self, AddressFamily, RecvFlags, SocketFlags, SocketType};
use sidewire_lab::Interface;

/// Frames that the kernel holds while the device is busy.
const QUEUE_LENGTH: c_int = (1 << 15) - 1;

pub(crate) struct Port {
    tap: File,
    /// Readable when an interface of its host has changed.
    notices: OwnedFd,
}

#[derive(Clone, Default, PartialEq, Eq)]
pub(crate) struct Status {
    pub(crate) name: String,
    pub(crate) index: u32,
    pub(crate) mac: [u8; 6],
    pub(crate) mtu: usize,
    pub(crate) is_up: bool,
}

impl Port {
    /// In the calling thread's host. It has no offloads, so its frames are as on a wire.
    pub(crate) fn create(interface: &Interface) -> io::Result<Self> {
        let mut options = File::options();
        options
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK);
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let port = Self {
            tap: options.open("/dev/net/tun")?,
            notices: net::socket_with(AddressFamily::NETLINK, SocketType::RAW, flags, None)?,
        };
        let links = SocketAddrNetlink::new(0, libc::RTMGRP_LINK as u32);
        net::bind(&port.notices, &links)?;
        let mut request = request_for(&interface.name);
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI) as i16;
        ioctl(&port.tap, libc::TUNSETIFF, &mut request)?;
        request.ifr_ifru.ifru_mtu = QUEUE_LENGTH;
        ioctl(&port.notices, libc::SIOCSIFTXQLEN as _, &mut request)?;
        let mut sa_data = [0; 14];
        sa_data[..6].copy_from_slice(&interface.mac.map(|byte| byte as c_char));
        let sa_family = libc::ARPHRD_ETHER;
        request.ifr_ifru.ifru_hwaddr = libc::sockaddr { sa_family, sa_data };
        ioctl(&port.tap, libc::SIOCSIFHWADDR as _, &mut request)?;
        Ok(port)
    }

    /// Fails once the interface is deleted.
    pub(crate) fn status(&self) -> io::Result<Status> {
        while net::recv(&self.notices, &mut [0; 16], RecvFlags::empty()).is_ok() {}
        let mut request = request_for("");
        ioctl(&self.tap, libc::TUNGETIFF, &mut request)?;
        let ask = |question: libc::c_ulong| {
            let mut answer = request;
            ioctl(&self.notices, question as _, &mut answer).map(|()| answer.ifr_ifru)
        };
        // SAFETY: the kernel ends a name with a zero, and has filled each member that is read.
        unsafe {
            let mac = ask(libc::SIOCGIFHWADDR)?.ifru_hwaddr.sa_data;
            let name = CStr::from_ptr(request.ifr_name.as_ptr());
            Ok(Status {
                name: name.to_string_lossy().into_owned(),
                index: ask(libc::SIOCGIFINDEX)?.ifru_ifindex as u32,
                mac: std::array::from_fn(|index| mac[index] as u8),
                mtu: ask(libc::SIOCGIFMTU)?.ifru_mtu as usize,
                is_up: c_int::from(ask(libc::SIOCGIFFLAGS)?.ifru_flags) & libc::IFF_UP != 0,
            })
        }
    }

    pub(crate) fn is_deleted(&self) -> bool {
        ioctl(&self.tap, libc::TUNGETIFF, &mut request_for("")).is_err()
    }

    pub(crate) fn set_carrier(&self, on: bool) {
        // SAFETY: the request takes a pointer to an `int`.
        unsafe { libc::ioctl(self.tap.as_raw_fd(), libc::TUNSETCARRIER, &c_int::from(on)) };
    }

    /// The next frame that its kernel has sent.
    pub(crate) fn take<'a>(&self, buffer: &'a mut [u8]) -> Option<&'a [u8]> {
        let length = (&self.tap).read(buffer).ok()?;
        Some(&buffer[..length])
    }

    /// An interface that is down drops the frame.
    pub(crate) fn give(&self, frame: &[u8]) {
        let _ = (&self.tap).write(frame);
    }

    pub(crate) fn frames(&self) -> BorrowedFd<'_> {
        self.tap.as_fd()
    }

    pub(crate) fn notices(&self) -> BorrowedFd<'_> {
        self.notices.as_fd()
    }
}

fn request_for(name: &str) -> libc::ifreq {
    // SAFETY: the request is plain numbers.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    (request.ifr_name.iter_mut().zip(name.bytes())).for_each(|(to, byte)| *to = byte as c_char);
    request
}

fn ioctl(fd: &impl AsRawFd, command: libc::Ioctl, request: &mut libc::ifreq) -> io::Result<()> {
    // SAFETY: each command that comes here takes an `ifreq`.
    match unsafe { libc::ioctl(fd.as_raw_fd(), command, request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
