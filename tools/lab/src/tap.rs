//! An interface's frames, through a packet socket.

use std::ffi::c_int;
use std::os::fd::{AsRawFd, OwnedFd};
use std::time::Duration;
use std::{io, mem};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};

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
        let tap = Self(net::socket_with(family, kind, SocketFlags::CLOEXEC, None)?);
        tap.set(libc::SOL_PACKET, libc::PACKET_VNET_HDR, 1)?;
        tap.set(libc::SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, 1)?;
        tap.set(libc::SOL_SOCKET, libc::SO_RCVBUFFORCE, BUFFER)?;
        let address = libc::sockaddr_ll {
            sll_family: libc::AF_PACKET as u16,
            sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
            sll_ifindex: interface as c_int,
            // SAFETY: the structure is plain numbers.
            ..unsafe { mem::zeroed() }
        };
        let (name, length) = ((&raw const address).cast(), size_of_val(&address) as u32);
        // SAFETY: the name has that length.
        check(unsafe { libc::bind(tap.0.as_raw_fd(), name, length) }).and(Ok(tap))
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
        check(unsafe { libc::ioctl(self.0.as_raw_fd(), SIOCGSTAMPNS, time.as_mut_ptr()) })?;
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

    fn set(&self, level: c_int, name: c_int, value: c_int) -> io::Result<()> {
        let (value, length) = ((&raw const value).cast(), size_of::<c_int>() as u32);
        // SAFETY: the value has that length.
        check(unsafe { libc::setsockopt(self.0.as_raw_fd(), level, name, value, length) })
    }
}

fn check(result: c_int) -> io::Result<()> {
    (result == 0)
        .then_some(())
        .ok_or_else(io::Error::last_os_error)
}
