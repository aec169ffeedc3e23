//! An abstract UNIX datagram socket, which learns each sender's credentials. It is no file, it
//! ends with its process, and using it never makes another descriptor.

use std::io::IoSlice;
use std::mem;
use std::os::fd::AsRawFd;

use libc::{MSG_DONTWAIT, MSG_NOSIGNAL, SCM_CREDENTIALS, SOL_SOCKET, c_int, sockaddr_un, ucred};
use rustix::io::Errno;
use sidewire_sys::{PrivateFd, ancillary, kernel, syscall};

const FAMILY: [u8; 2] = (libc::AF_UNIX as u16).to_ne_bytes();
/// Since Linux 6.16, turning this off refuses a datagram that carries descriptors.
const SO_PASSRIGHTS: c_int = 83;
/// Room for credentials and nothing else, so that no descriptor is ever received.
const CONTROL_LENGTH: usize = 32;

/// A `sockaddr_un`, as long as its name.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Address(Vec<u8>);

impl Address {
    pub fn named(name: &str) -> Self {
        Self([&FAMILY[..], &[0], name.as_bytes()].concat())
    }

    /// Has the kernel choose a name.
    pub(super) fn any() -> Self {
        Self(FAMILY.into())
    }
}

/// What came with a received datagram.
pub struct Letter {
    pub length: usize,
    pub sender: Address,
    pub credentials: ucred,
    pub has_descriptors: bool,
}

pub struct Channel(pub PrivateFd);

impl Channel {
    pub fn bind(address: &Address) -> Result<Self, Errno> {
        let socket = kernel::own_socket(libc::AF_UNIX, libc::SOCK_DGRAM, 0)?;
        let channel = Self(PrivateFd::new(socket)?);
        channel.set(libc::SO_PASSCRED, 1)?;
        let _ = channel.set(SO_PASSRIGHTS, 0);
        kernel::bind(channel.0.as_raw_fd(), &address.0)?;
        Ok(channel)
    }

    pub fn set(&self, option: c_int, value: c_int) -> Result<(), Errno> {
        kernel::set_int_option(self.0.as_raw_fd(), SOL_SOCKET, option, value)
    }

    /// Sends without waiting.
    pub fn post(&self, to: &Address, parts: &[&[u8]]) -> Result<(), Errno> {
        let parts: Vec<_> = parts.iter().map(|part| IoSlice::new(part)).collect();
        let flags = MSG_DONTWAIT | MSG_NOSIGNAL;
        kernel::send(self.0.as_raw_fd(), &parts, &to.0, &[], flags).map(drop)
    }

    /// Tries an empty datagram, which both sides skip.
    pub(super) fn finds_nobody_at(&self, address: &Address) -> bool {
        !matches!(self.post(address, &[]), Ok(()) | Err(Errno::AGAIN))
    }

    /// Waits for room. Only a privileged process may claim to be another `user`.
    pub(super) fn send_as(&self, user: u32, to: &Address, bytes: &[u8]) -> Result<(), Errno> {
        let group = rustix::process::getegid().as_raw();
        let credentials = [kernel::process_id() as u32, user, group].map(u32::to_ne_bytes);
        let mut control = [0; CONTROL_LENGTH];
        let mut writer = ancillary::Writer::new(&mut control);
        writer.put(SOL_SOCKET, SCM_CREDENTIALS, credentials.as_flattened());
        let (fd, parts) = (self.0.as_raw_fd(), [IoSlice::new(bytes)]);
        kernel::send(fd, &parts, &to.0, &control, MSG_NOSIGNAL).map(drop)
    }

    pub fn receive(&self, buffer: &mut [u8], flags: c_int) -> Result<Letter, Errno> {
        let (mut name, mut control) = ([0; size_of::<sockaddr_un>()], [0; CONTROL_LENGTH]);
        let mut data = libc::iovec {
            iov_base: buffer.as_mut_ptr().cast(),
            iov_len: buffer.len(),
        };
        // SAFETY: all zeros is a valid header.
        let mut header: libc::msghdr = unsafe { mem::zeroed() };
        (header.msg_name, header.msg_namelen) = (name.as_mut_ptr().cast(), name.len() as _);
        (header.msg_iov, header.msg_iovlen) = (&raw mut data, 1);
        (header.msg_control, header.msg_controllen) = (control.as_mut_ptr().cast(), control.len());
        // SAFETY: the kernel writes to the header, and within the three buffers that it names.
        let length = unsafe { syscall!(SYS_recvmsg, self.0.as_raw_fd(), &raw mut header, flags) }?;
        // Only an abstract name is kept: answering a path would walk the file system.
        let sender = name.get(..header.msg_namelen as usize);
        let sender = sender.filter(|name| name.get(FAMILY.len()) == Some(&0));
        Ok(Letter {
            length,
            sender: sender.map_or_else(Address::any, |name| Address(name.into())),
            credentials: credentials_in(&control).ok_or(Errno::PROTO)?,
            has_descriptors: header.msg_flags & libc::MSG_CTRUNC != 0,
        })
    }

    /// The memory that holds what was sent and has not been read.
    pub fn unread_by_others(&self) -> u64 {
        kernel::queue_length(self.0.as_raw_fd(), libc::TIOCOUTQ)
    }
}

fn credentials_in(control: &[u8]) -> Option<ucred> {
    let (SOL_SOCKET, SCM_CREDENTIALS, data) = ancillary::read(control).next()?? else {
        return None;
    };
    let &[pid, uid, gid] = data.as_chunks().0 else {
        return None;
    };
    Some(ucred {
        pid: i32::from_ne_bytes(pid),
        uid: u32::from_ne_bytes(uid),
        gid: u32::from_ne_bytes(gid),
    })
}

#[cfg(test)]
mod tests {
    use std::mem::MaybeUninit;
    use std::os::fd::AsFd;

    use rustix::net::{SendAncillaryBuffer, SendAncillaryMessage, SendFlags};

    use super::*;

    #[test]
    fn a_datagram_with_descriptors_is_told_from_one_without() {
        let name = format!("sidewire/test/{}", kernel::process_id());
        let (address, sender) = (
            Address::named(&name),
            Channel::bind(&Address::any()).unwrap(),
        );
        let receiver = Channel::bind(&address).unwrap();
        // As on a kernel that has no such option.
        let _ = receiver.set(SO_PASSRIGHTS, 1);
        sender.post(&address, &[b"plain"]).unwrap();
        let letter = receiver.receive(&mut [0; 8], MSG_DONTWAIT).unwrap();
        assert_eq!((letter.length, letter.has_descriptors), (5, false));
        assert_eq!(letter.credentials.pid, kernel::process_id());

        let (mut room, passed) = ([MaybeUninit::uninit(); 64], [sender.0.as_fd()]);
        let mut control = SendAncillaryBuffer::new(&mut room);
        assert!(control.push(SendAncillaryMessage::ScmRights(&passed)));
        let to = rustix::net::SocketAddrUnix::new_abstract_name(name.as_bytes()).unwrap();
        rustix::net::sendmsg_addr(&sender.0, &to, &[], &mut control, SendFlags::empty()).unwrap();
        let letter = receiver.receive(&mut [], MSG_DONTWAIT | libc::MSG_PEEK);
        assert!(letter.unwrap().has_descriptors);
    }
}
