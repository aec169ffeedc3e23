//! A TAP device that lasts as long as its descriptor.

use std::ffi::{CStr, c_char};
use std::fs::File;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::os::unix::fs::OpenOptionsExt;
use std::os::unix::net::UnixDatagram;

/// Frames that the kernel holds for us while we are busy.
const QUEUE_LENGTH: i32 = 8192;

pub(super) struct Tap(File);

impl Tap {
    /// It has no offloads, so each frame fits the MTU and has finished checksums.
    pub(super) fn create(name: &str, mtu: usize) -> io::Result<Self> {
        let mut request = request_for(name)?;
        let file = File::options()
            .read(true)
            .write(true)
            .custom_flags(libc::O_NONBLOCK)
            .open("/dev/net/tun")?;
        request.ifr_ifru.ifru_flags = (libc::IFF_TAP | libc::IFF_NO_PI | libc::IFF_TUN_EXCL) as i16;
        ioctl(&file, libc::TUNSETIFF, &mut request)?;
        let socket = UnixDatagram::unbound()?;
        for (setting, value) in [
            (libc::SIOCSIFMTU, mtu as i32),
            (libc::SIOCSIFTXQLEN, QUEUE_LENGTH),
        ] {
            request.ifr_ifru.ifru_mtu = value;
            ioctl(&socket, setting as libc::Ioctl, &mut request)?;
        }
        Ok(Self(file))
    }

    /// Its index in the calling thread's network namespace.
    pub(super) fn index(&self) -> io::Result<u32> {
        let mut request = request_for("?")?;
        ioctl(&self.0, libc::TUNGETIFF, &mut request)?;
        // SAFETY: the kernel ends the name with a zero.
        let name = unsafe { CStr::from_ptr(request.ifr_name.as_ptr()) }.to_string_lossy();
        Ok(rustix::net::netdevice::name_to_index(
            UnixDatagram::unbound()?,
            &name,
        )?)
    }

    /// The next frame that the kernel has sent. Fails once the device is deleted.
    pub(super) fn read<'a>(&self, buffer: &'a mut [u8]) -> io::Result<Option<&'a [u8]>> {
        match (&self.0).read(buffer) {
            Ok(length) => Ok(buffer.get(..length)),
            Err(error) if error.kind() == io::ErrorKind::WouldBlock => Ok(None),
            Err(error) => Err(error),
        }
    }

    /// Says whether the kernel took the frame, which it does not while the device is down.
    pub(super) fn write(&self, frame: &[u8]) -> bool {
        (&self.0).write(frame).is_ok()
    }
}

impl AsFd for Tap {
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.0.as_fd()
    }
}

fn request_for(name: &str) -> io::Result<libc::ifreq> {
    if !(1..libc::IFNAMSIZ).contains(&name.len()) {
        return Err(io::Error::new(
            io::ErrorKind::InvalidInput,
            "a name has 1 to 15 bytes",
        ));
    }
    // SAFETY: the request is plain numbers.
    let mut request: libc::ifreq = unsafe { std::mem::zeroed() };
    for (place, byte) in request.ifr_name.iter_mut().zip(name.bytes()) {
        *place = byte as c_char;
    }
    Ok(request)
}

fn ioctl(fd: &impl AsRawFd, command: libc::Ioctl, request: &mut libc::ifreq) -> io::Result<()> {
    // SAFETY: each command in this file takes an `ifreq`.
    match unsafe { libc::ioctl(fd.as_raw_fd(), command, request) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}
