//! What a NIC's driver says of its queues and of XDP. Asking changes nothing.

use std::os::fd::BorrowedFd;

use rustix::io::Errno;
use rustix::ioctl::{Opcode, Updater, ioctl};
use sidewire_host::netlink::{Request, Socket};
use sidewire_host::{Interface, InterfaceKind};

use crate::sysfs;

const ETHTOOL_GRINGPARAM: u32 = 0x10;
const ETHTOOL_GCHANNELS: u32 = 0x3c;
const VIRTIO_F_ACCESS_PLATFORM: usize = 33;

const NETDEV_CMD_DEV_GET: u8 = 1;
const NETDEV_A_DEV_IFINDEX: u16 = 1;
const NETDEV_A_DEV_XDP_FEATURES: u16 = 3;
const NETDEV_XDP_ACT_XSK_ZEROCOPY: u64 = 1 << 3;

/// `struct ethtool_channels`, whose arrays are receive, transmit, other, combined. It is also
/// `struct ethtool_ringparam`, whose arrays are receive, small, jumbo, transmit.
#[repr(C)]
struct Query {
    command: u32,
    most: [u32; 4],
    in_use: [u32; 4],
}

/// `struct ifreq`, as `SIOCETHTOOL` reads it.
#[repr(C)]
struct EthtoolRequest {
    name: [u8; libc::IFNAMSIZ],
    data: *mut Query,
    rest_of_union: [usize; 2],
}

/// How many receive queues are in use. Any socket of the interface's namespace can ask.
pub(super) fn receive_queues(socket: BorrowedFd<'_>, name: &str) -> Result<u32, Errno> {
    let [receive, _, _, combined] = in_use(socket, name, ETHTOOL_GCHANNELS)?;
    Ok((receive + combined).max(1))
}

/// How many buffers each receive queue's ring holds, or 0 if the driver does not say.
pub(super) fn receive_ring(socket: BorrowedFd<'_>, name: &str) -> u32 {
    in_use(socket, name, ETHTOOL_GRINGPARAM).map_or(0, |[receive, ..]| receive)
}

/// Zeros if the driver lacks the command.
fn in_use(socket: BorrowedFd<'_>, name: &str, command: u32) -> Result<[u32; 4], Errno> {
    let mut query = Query {
        command,
        most: [0; 4],
        in_use: [0; 4],
    };
    let mut request = EthtoolRequest {
        name: std::array::from_fn(|index| name.as_bytes().get(index).copied().unwrap_or(0)),
        data: &raw mut query,
        rest_of_union: [0; 2],
    };
    const SIOCETHTOOL: Opcode = libc::SIOCETHTOOL as Opcode;
    // SAFETY: this request takes a `struct ifreq`, whose data outlives the call.
    match unsafe { ioctl(socket, Updater::<SIOCETHTOOL, _>::new(&mut request)) } {
        Ok(()) | Err(Errno::OPNOTSUPP) => Ok(query.in_use),
        Err(errno) => Err(errno),
    }
}

/// Whether the NIC has zero-copy AF_XDP, or may have where the kernel cannot say.
pub(super) fn offers_zero_copy(interface: &Interface) -> bool {
    let features = sysfs::text(&format!(
        "/sys/class/net/{}/device/features",
        interface.name
    ));
    interface.kind == InterfaceKind::Physical
        && !features.as_deref().is_some_and(is_virtio_without_dma)
        && advertises_zero_copy(interface.index).unwrap_or(true)
}

/// virtio-net always advertises zero-copy, but refuses it unless the device has
/// `VIRTIO_F_ACCESS_PLATFORM`, as few do. Its features are a digit for each bit.
fn is_virtio_without_dma(features: &str) -> bool {
    features.len() >= 64 && features.as_bytes()[VIRTIO_F_ACCESS_PLATFORM] == b'0'
}

/// Linux tells from 6.3 on.
fn advertises_zero_copy(interface: u32) -> Option<bool> {
    let socket = Socket::open(Some(rustix::net::netlink::GENERIC)).ok()?;
    let find = generic(libc::GENL_ID_CTRL as u16, libc::CTRL_CMD_GETFAMILY as u8)
        .attribute(libc::CTRL_ATTR_FAMILY_NAME as u16, b"netdev\0");
    let family = ask(&socket, &find, libc::CTRL_ATTR_FAMILY_ID as u16)?;
    let get = generic(u16::from_ne_bytes(family), NETDEV_CMD_DEV_GET)
        .attribute(NETDEV_A_DEV_IFINDEX, &interface.to_ne_bytes());
    let features = u64::from_ne_bytes(ask(&socket, &get, NETDEV_A_DEV_XDP_FEATURES)?);
    Some(features & NETDEV_XDP_ACT_XSK_ZEROCOPY != 0)
}

/// The header is `struct genlmsghdr`: the command and a version.
fn generic(family: u16, command: u8) -> Request {
    Request::new(family, &[command, 1, 0, 0])
}

fn ask<const N: usize>(socket: &Socket, request: &Request, attribute: u16) -> Option<[u8; N]> {
    let reply = socket.request_one(request, |message| message.split::<4>()?.1.array(attribute));
    reply.ok()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn virtio_needs_its_platform_bit() {
        let qemu = "0010010000000001111101010000110010000000100000000000000000000000";
        assert!(is_virtio_without_dma(qemu));
        assert!(!is_virtio_without_dma(&format!(
            "{}1{}",
            &qemu[..33],
            &qemu[34..]
        )));
        assert!(!is_virtio_without_dma("0x10"));
    }

    #[test]
    fn the_kernel_answers_for_loopback() {
        assert_eq!(advertises_zero_copy(1), Some(false));
    }
}
