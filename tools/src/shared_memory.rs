//! Whether the kernel has what TCP within the host needs to move to shared memory.

use rustix::fs::{MemfdFlags, SealFlags, fcntl_add_seals, memfd_create};
use rustix::io::Errno;
use rustix::net::netlink::SOCK_DIAG;
use sidewire_host::netlink::{Request, Socket};

pub(crate) const SOCK_DIAG_BY_FAMILY: u16 = 20;

/// Each message is the cause, then the fix.
#[derive(Debug, thiserror::Error)]
pub(crate) enum Missing {
    #[error(
        "sock_diag does not list TCP sockets ({0}); `modprobe tcp_diag`, and allow the service AF_NETLINK"
    )]
    TcpDiag(Errno),
    #[error("sock_diag does not list Unix sockets ({0}); `modprobe unix_diag`")]
    UnixDiag(Errno),
    #[error("a memfd cannot be made and sealed ({0}); allow the service memfd_create and fcntl")]
    Sealing(Errno),
}

pub(crate) fn probe() -> Result<(), Missing> {
    list_nothing::<56>(libc::AF_INET, libc::IPPROTO_TCP).map_err(Missing::TcpDiag)?;
    list_nothing::<24>(libc::AF_UNIX, 0).map_err(Missing::UnixDiag)?;
    let flags = MemfdFlags::CLOEXEC | MemfdFlags::ALLOW_SEALING;
    memfd_create(c"sidewire-probe", flags)
        .and_then(|file| fcntl_add_seals(file, SealFlags::SHRINK | SealFlags::GROW))
        .map_err(Missing::Sealing)
}

/// Asks for the sockets that are in no state, which fails only without the family's module. `SIZE`
/// is that of `struct inet_diag_req_v2` or `struct unix_diag_req`, which begin alike.
fn list_nothing<const SIZE: usize>(family: i32, protocol: i32) -> Result<(), Errno> {
    let mut header = [0; SIZE];
    header[..2].copy_from_slice(&[family as u8, protocol as u8]);
    let request = Request::dump(SOCK_DIAG_BY_FAMILY, &header);
    let listed = Socket::open_ordinary(Some(SOCK_DIAG))?.request(&request, |_| Some(()));
    listed.map(drop)
}
