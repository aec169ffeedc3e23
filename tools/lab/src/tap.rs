//! An interface's frames, through a packet socket.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use sidewire_sys::kernel::{bind, set_int_option};
use sidewire_sys::syscall;

/// `struct virtio_net_hdr`, which says what is left to do for a frame's checksum and segments.
const OFFLOADS: usize = 10;
const LONGEST_FRAME: usize = 66_000;
const BUFFER: c_int = 64 << 20;

/// Sees the frames that arrive on one interface, and sends any.
pub struct Tap(OwnedFd);

impl Tap {
    /// `interface` is an index in the calling thread's namespace.
    pub fn open(interface: u32) -> io::Result<Self> {
        let (family, kind) = (AddressFamily::PACKET, SocketType::RAW);
        let socket = net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?;
        let fd = socket.as_raw_fd();
        set_int_option(fd, libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1)?;
        set_int_option(fd, libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, 1)?;
        set_int_option(fd, libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER)?;
        // `struct sockaddr_ll`: the family, the protocol, the interface, and what `bind` ignores.
        let start =
            [libc::AF_PACKET as u16, (libc::ETH_P_ALL as u16).to_be()].map(u16::to_ne_bytes);
        bind(
            fd,
            &[start.as_flattened(), &interface.to_ne_bytes(), &[0; 12]].concat(),
        )?;
        Ok(Self(socket))
    }

    pub fn send(&self, frame: &[u8]) -> io::Result<()> {
        self.send_with_offloads(&[&[0; OFFLOADS], frame].concat())
    }

    /// The next frame, if one comes within `limit`. Its checksums may be unfinished.
    pub fn receive(&self, limit: Duration) -> Option<Vec<u8>> {
        self.wait(limit);
        Some(self.receive_with_offloads()?.split_off(OFFLOADS))
    }

    /// When the frame last received came in, since 1970.
    pub fn last_arrival(&self) -> io::Result<Duration> {
        const SIOCGSTAMPNS: libc::Ioctl = 0x8907;
        let mut time = [0_u64; 2];
        // SAFETY: the call writes a `timespec`, which is two such words.
        unsafe { syscall!(SYS_ioctl, self.0.as_raw_fd(), SIOCGSTAMPNS, &raw mut time) }?;
        Ok(Duration::new(time[0], time[1] as u32))
    }

    pub(crate) fn wait(&self, limit: Duration) {
        let limit = Timespec::try_from(limit).ok();
        let _ = poll(&mut [PollFd::new(&self.0, PollFlags::IN)], limit.as_ref());
    }

    pub(crate) fn send_with_offloads(&self, frame: &[u8]) -> io::Result<()> {
        Ok(net::send(&self.0, frame, SendFlags::empty()).map(drop)?)
    }

    pub(crate) fn receive_with_offloads(&self) -> Option<Vec<u8>> {
        let mut room = [mem::MaybeUninit::uninit(); LONGEST_FRAME];
        let ((frame, _), _) = net::recv(&self.0, &mut room, RecvFlags::DONTWAIT).ok()?;
        Some(frame.to_vec())
    }
}
