//! Switching an interface's offloads, as `ethtool -K` does.

use std::io;
use std::os::fd::AsRawFd;
use std::os::unix::net::UnixDatagram;

use rustix::io::Errno;
use sidewire_sys::syscall;

const ETHTOOL_SRXCSUM: u32 = 0x15;
const ETHTOOL_STXCSUM: u32 = 0x17;
const ETHTOOL_SSG: u32 = 0x19;
const ETHTOOL_STSO: u32 = 0x1f;
const ETHTOOL_SGSO: u32 = 0x24;

/// Switches checksum, scatter-gather and segmentation offload on an interface
/// of the calling thread's namespace. What a NIC has fixed stays as it is.
pub(crate) fn set(interface: &str, on: bool) -> io::Result<()> {
    [
        ETHTOOL_SRXCSUM,
        ETHTOOL_STXCSUM,
        ETHTOOL_SSG,
        ETHTOOL_STSO,
        ETHTOOL_SGSO,
    ]
    .into_iter()
    .try_for_each(|command| ethtool(interface, [command, on.into()]))
}

/// `value` is a `struct ethtool_value`.
fn ethtool(interface: &str, mut value: [u32; 2]) -> io::Result<()> {
    let socket = UnixDatagram::unbound()?;
    let mut request = libc::ifreq {
        ifr_name: [0; libc::IFNAMSIZ],
        ifr_ifru: libc::__c_anonymous_ifr_ifru {
            ifru_data: value.as_mut_ptr().cast(),
        },
    };
    for (slot, byte) in request.ifr_name.iter_mut().zip(interface.bytes()) {
        *slot = byte as libc::c_char;
    }
    let fd = socket.as_raw_fd();
    // SAFETY: the request and the value that it points to outlive the call.
    match unsafe { syscall!(SYS_ioctl, fd, libc::SIOCETHTOOL, &raw mut request) } {
        Ok(_) | Err(Errno::OPNOTSUPP) => Ok(()),
        Err(errno) => Err(errno.into()),
    }
}
