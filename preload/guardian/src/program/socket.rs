//! A socket, and the numbers of the options that are set on one.

use crate::linux::{self, Errno, call};

/// Its level and name.
pub(crate) type SocketOption = (usize, usize);

pub(crate) const REUSE_ADDRESS: SocketOption = (1, 2);
pub(crate) const SEND_BUFFER: SocketOption = (1, 7);
pub(crate) const RECEIVE_BUFFER: SocketOption = (1, 8);
pub(crate) const LINGER: SocketOption = (1, 13);
pub(crate) const REUSE_PORT: SocketOption = (1, 15);
pub(crate) const PEER_CREDENTIALS: SocketOption = (1, 17);
const ATTACH_FILTER: SocketOption = (1, 26);
pub(crate) const DETACH_FILTER: SocketOption = (1, 27);
pub(crate) const FORCE_SEND_BUFFER: SocketOption = (1, 32);
pub(crate) const INTERFACE: SocketOption = (1, 62);
pub(crate) const NO_DELAY: SocketOption = (TCP, 1);
const STATE: SocketOption = (TCP, 11);
pub(crate) const REPAIR: SocketOption = (TCP, 19);

// The values of `REPAIR`.
pub(crate) const ON: i32 = 1;
pub(crate) const OFF: i32 = 0;
pub(crate) const OFF_SILENTLY: i32 = -1;

pub(crate) const AF_UNIX: u16 = 1;
pub(crate) const AF_INET: u16 = 2;
pub(crate) const AF_INET6: u16 = 10;
pub(crate) const STREAM: usize = 1;
pub(crate) const RAW: usize = 3;
pub(crate) const TCP: usize = 6;

/// `TCP_CLOSE`
const CLOSED: u8 = 7;
/// `SIOCOUTQ`
const UNACKNOWLEDGED: usize = 0x5411;

const NONBLOCK: usize = 0o4000;
pub(crate) const MSG_DONTWAIT: usize = 0x40;
const MSG_NOSIGNAL: usize = 0x4000;

/// `struct sock_filter`
#[repr(C)]
pub(crate) struct Instruction(pub(crate) u16, pub(crate) [u8; 2], pub(crate) u32);

/// Room for any of our socket addresses.
pub(crate) type Name = [u8; 28];

/// No call on it waits. Dropping it closes it.
pub(crate) struct Socket(pub(crate) usize);

impl Socket {
    pub(crate) fn new(family: u16, kind: usize, protocol: usize) -> Result<Self, Errno> {
        // SAFETY: the call takes no pointer.
        unsafe { call(linux::SOCKET, [family.into(), kind | NONBLOCK, protocol]) }.map(Self)
    }

    /// For a call that reads one buffer.
    fn give<T: ?Sized>(&self, number: usize, value: &T) -> Result<(), Errno> {
        let start = core::ptr::from_ref(value).cast::<u8>();
        // SAFETY: the kernel reads the value.
        unsafe { call(number, [self.0, start as _, size_of_val(value)]) }.map(drop)
    }

    pub(crate) fn bind(&self, name: &[u8]) -> Result<(), Errno> {
        self.give(linux::BIND, name)
    }

    pub(crate) fn listen(&self) -> Result<(), Errno> {
        // SAFETY: the call takes no pointer.
        unsafe { call(linux::LISTEN, [self.0]) }.map(drop)
    }

    pub(crate) fn connect(&self, name: &Name) -> Result<(), Errno> {
        self.give(linux::CONNECT, name)
    }

    pub(crate) fn set<T>(&self, (level, name): SocketOption, value: T) -> Result<(), Errno> {
        let arguments = [self.0, level, name, &raw const value as _, size_of::<T>()];
        // SAFETY: the kernel reads the value.
        unsafe { call(linux::SETSOCKOPT, arguments) }.map(drop)
    }

    /// The first word of the option, or 0.
    pub(crate) fn get(&self, (level, name): SocketOption) -> u32 {
        let (mut value, mut size) = (0_u32, 4_u32);
        let arguments = [self.0, level, name, &raw mut value as _, &raw mut size as _];
        // SAFETY: the kernel writes at most the two words.
        let _ = unsafe { call(linux::GETSOCKOPT, arguments) };
        value
    }

    pub(crate) fn filter(&self, program: &[Instruction]) -> Result<(), Errno> {
        self.set(ATTACH_FILTER, [program.len(), program.as_ptr() as usize])
    }

    /// `number` is that of `getsockname` or `getpeername`.
    pub(crate) fn name(&self, number: usize) -> Result<Name, Errno> {
        let (mut name, mut size) = ([0; _], size_of::<Name>() as u32);
        // SAFETY: the kernel writes at most the name and its size.
        unsafe { call(number, [self.0, &raw mut name as _, &raw mut size as _]) }.map(|_| name)
    }

    pub(crate) fn is_closed(&self) -> bool {
        self.get(STATE).to_ne_bytes()[0] == CLOSED
    }

    /// The answer to an `ioctl` that writes one word, or 0.
    pub(crate) fn ask(&self, request: usize) -> u32 {
        let mut answer = 0_u32;
        // SAFETY: the request writes one word.
        let _ = unsafe { call(linux::IOCTL, [self.0, request, &raw mut answer as _]) };
        answer
    }

    pub(crate) fn unacknowledged(&self) -> u32 {
        self.ask(UNACKNOWLEDGED)
    }

    pub(crate) fn send(&self, bytes: &[u8]) -> Result<usize, Errno> {
        self.send_with(bytes, 0)
    }

    pub(crate) fn send_with(&self, bytes: &[u8], flags: usize) -> Result<usize, Errno> {
        let flags = flags | MSG_DONTWAIT | MSG_NOSIGNAL;
        let arguments = [self.0, bytes.as_ptr() as _, bytes.len(), flags];
        // SAFETY: the kernel reads the bytes.
        unsafe { call(linux::SENDTO, arguments) }
    }

    pub(crate) fn read(&self, room: &mut [u8]) -> Result<usize, Errno> {
        // SAFETY: the kernel writes within the room.
        unsafe { call(linux::READ, [self.0, room.as_mut_ptr() as _, room.len()]) }
    }

    /// Takes a message from the queue, and gives its first descriptor if that is `wanted`.
    pub(crate) fn receive_descriptor(&self, wanted: bool) -> Result<Option<Self>, Errno> {
        let mut control = [0_u32; 6];
        let room = if wanted { size_of_val(&control) } else { 0 };
        let mut header = [0, 0, 0, 0, control.as_mut_ptr() as usize, room, 0];
        // SAFETY: that is a `msghdr`, which has room only for ancillary data.
        unsafe { call(linux::RECVMSG, [self.0, &raw mut header as _, MSG_DONTWAIT]) }?;
        Ok((control[0] > 0).then(|| Self(control[4] as usize)))
    }

    pub(crate) fn send_fin(&self) -> Result<(), Errno> {
        // SAFETY: the call takes no pointer.
        unsafe { call(linux::SHUTDOWN, [self.0, 1]) }.map(drop)
    }

    pub(crate) fn reset_at_close(&self) {
        let _ = self.set(LINGER, [1, 0]);
    }
}

impl Drop for Socket {
    fn drop(&mut self) {
        // SAFETY: the call takes no pointer.
        let _ = unsafe { call(linux::CLOSE, [self.0]) };
    }
}
