//! System calls that pass neither through our own exports nor through `errno`, and that are not
//! cancellation points. They take bare numbers, since the descriptors are the program's.

use std::ffi::CStr;
use std::io::{IoSlice, IoSliceMut};
use std::net::SocketAddr;
use std::os::fd::{BorrowedFd, FromRawFd, OwnedFd, RawFd};
use std::ptr;
use std::time::Duration;

use libc::{c_int, epoll_event, pollfd};
use rustix::event::epoll;
use rustix::fs::{Dir, Mode, OFlags};
use rustix::io::Errno;

use crate::address::{self, Name};
use crate::{PrivateFd, ancillary, padded, syscall, system_call};

pub fn socket(family: c_int, kind: c_int, protocol: c_int) -> Result<RawFd, Errno> {
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(SYS_socket, family, kind, protocol) }.map(|fd| fd as RawFd)
}

/// One for our own use, which no `exec` passes on.
pub fn own_socket(family: c_int, kind: c_int, protocol: c_int) -> Result<OwnedFd, Errno> {
    let fd = socket(family, kind | libc::SOCK_CLOEXEC, protocol)?;
    // SAFETY: the descriptor is new, and nobody else has it.
    Ok(unsafe { OwnedFd::from_raw_fd(fd) })
}

pub fn close(fd: RawFd) -> Result<(), Errno> {
    // SAFETY: the call takes no pointer, and no `OwnedFd` of ours has this number.
    unsafe { syscall!(SYS_close, fd) }.map(drop)
}

pub fn bind(fd: RawFd, name: &[u8]) -> Result<(), Errno> {
    // SAFETY: the kernel reads the slice.
    unsafe { syscall!(SYS_bind, fd, name.as_ptr(), name.len()) }.map(drop)
}

pub fn connect(fd: RawFd, name: &[u8]) -> Result<(), Errno> {
    // SAFETY: the kernel reads the slice.
    unsafe { syscall!(SYS_connect, fd, name.as_ptr(), name.len()) }.map(drop)
}

pub fn disconnect(fd: RawFd) -> Result<(), Errno> {
    connect(fd, &[0; size_of::<libc::sockaddr>()])
}

/// [`connect`] without waiting, whatever the socket's mode.
pub fn start_connecting(fd: RawFd, name: &[u8]) -> Result<(), Errno> {
    let was_nonblocking = is_nonblocking(fd);
    set_nonblocking(fd, true);
    let started = connect(fd, name);
    set_nonblocking(fd, was_nonblocking);
    started
}

pub fn listen(fd: RawFd, backlog: c_int) -> Result<(), Errno> {
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(SYS_listen, fd, backlog) }.map(drop)
}

pub fn accept(fd: RawFd, flags: c_int) -> Result<(RawFd, Name), Errno> {
    let mut name = Name::ROOM;
    let (bytes, length) = (&raw mut name.bytes, &raw mut name.length);
    // SAFETY: the kernel writes at most `length` bytes.
    let new = unsafe { syscall!(SYS_accept4, fd, bytes, length, flags) }?;
    Ok((new as RawFd, name))
}

pub fn local_address(fd: RawFd) -> Result<SocketAddr, Errno> {
    end_of(fd, libc::SYS_getsockname)
}

pub fn peer_address(fd: RawFd) -> Option<SocketAddr> {
    end_of(fd, libc::SYS_getpeername).ok()
}

fn end_of(fd: RawFd, call: libc::c_long) -> Result<SocketAddr, Errno> {
    let mut name = Name::ROOM;
    let (bytes, length) = (&raw mut name.bytes as usize, &raw mut name.length as usize);
    // SAFETY: both calls that are passed here write at most `length` bytes.
    unsafe { system_call(call, padded([fd as usize, bytes, length])) }?;
    address::parse(name.as_bytes()).ok_or(Errno::AFNOSUPPORT)
}

pub fn set_option(fd: RawFd, level: c_int, name: c_int, value: &[u8]) -> Result<(), Errno> {
    // SAFETY: the kernel reads the slice.
    unsafe { syscall!(SYS_setsockopt, fd, level, name, value.as_ptr(), value.len()) }.map(drop)
}

/// Gives the length of the value.
pub fn option(fd: RawFd, level: c_int, name: c_int, value: &mut [u8]) -> Result<usize, Errno> {
    let (bytes, mut length) = (value.as_mut_ptr(), value.len() as libc::socklen_t);
    // SAFETY: the kernel writes at most `length` bytes.
    unsafe { syscall!(SYS_getsockopt, fd, level, name, bytes, &raw mut length) }?;
    Ok(length as usize)
}

/// Zeros if the socket has no such option.
pub fn option_bytes<const N: usize>(fd: RawFd, level: c_int, name: c_int) -> [u8; N] {
    let mut value = [0; N];
    option(fd, level, name, &mut value).map_or([0; N], |_| value)
}

pub fn int_option(fd: RawFd, level: c_int, name: c_int) -> c_int {
    c_int::from_ne_bytes(option_bytes(fd, level, name))
}

pub fn set_int_option(fd: RawFd, level: c_int, name: c_int, value: c_int) -> Result<(), Errno> {
    set_option(fd, level, name, &value.to_ne_bytes())
}

/// The sender of the next datagram, and as much of its ancillary data as fits. Takes none of its
/// bytes, and never waits.
pub fn receive_envelope(
    fd: RawFd,
    control: &mut [u8],
    flags: c_int,
) -> Result<(Option<SocketAddr>, usize), Errno> {
    receive_datagram(fd, &mut [], control, flags).map(|(_, source, used)| (source, used))
}

/// The same with its bytes, whose count comes first.
pub fn receive_datagram(
    fd: RawFd,
    room: &mut [IoSliceMut<'_>],
    control: &mut [u8],
    flags: c_int,
) -> Result<(usize, Option<SocketAddr>, usize), Errno> {
    let mut name = Name::ROOM;
    let mut header = libc::msghdr {
        msg_name: name.bytes.as_mut_ptr().cast(),
        msg_namelen: name.length,
        msg_iov: room.as_mut_ptr().cast(),
        msg_iovlen: room.len(),
        msg_control: control.as_mut_ptr().cast(),
        msg_controllen: control.len(),
        msg_flags: 0,
    };
    let flags = flags | libc::MSG_DONTWAIT;
    // SAFETY: the kernel writes to the header, and within the buffers that it describes.
    let length = unsafe { syscall!(SYS_recvmsg, fd, &raw mut header, flags) }?;
    name.length = header.msg_namelen.min(name.length);
    Ok((
        length,
        address::parse(name.as_bytes()),
        header.msg_controllen,
    ))
}

pub fn poll(entries: &mut [pollfd], timeout: Option<Duration>) -> Result<usize, Errno> {
    let mut timeout = timeout.map(|timeout| libc::timespec {
        tv_sec: timeout.as_secs().min(i32::MAX as u64) as _,
        tv_nsec: timeout.subsec_nanos().into(),
    });
    let timeout = timeout.as_mut().map_or(ptr::null_mut(), ptr::from_mut);
    // SAFETY: the kernel writes to the slice and the timeout only.
    unsafe { syscall!(SYS_ppoll, entries.as_mut_ptr(), entries.len(), timeout) }
}

pub fn poll_entry(fd: RawFd, events: i16) -> pollfd {
    pollfd {
        fd,
        events,
        revents: 0,
    }
}

/// The poll events of one descriptor at this moment.
pub fn readiness(fd: RawFd, events: i16) -> i16 {
    let mut entry = [poll_entry(fd, events)];
    poll(&mut entry, Some(Duration::ZERO)).map_or(0, |_| entry[0].revents)
}

pub fn own_epoll_set() -> Result<PrivateFd, Errno> {
    PrivateFd::new(epoll::create(epoll::CreateFlags::CLOEXEC)?)
}

pub fn epoll_control(
    set: RawFd,
    operation: c_int,
    fd: RawFd,
    events: u32,
    data: u64,
) -> Result<(), Errno> {
    let event = epoll_event { events, u64: data };
    // SAFETY: the kernel reads the event.
    unsafe { syscall!(SYS_epoll_ctl, set, operation, fd, &raw const event) }.map(drop)
}

/// Takes the events that an epoll set has at this moment.
pub fn epoll_events(set: RawFd, events: &mut [epoll_event]) -> usize {
    // SAFETY: the kernel writes to the slice only.
    unsafe { syscall!(SYS_epoll_pwait, set, events.as_mut_ptr(), events.len(), 0) }.unwrap_or(0)
}

/// `sigprocmask` on the kernel's 64-bit sets. Gives the old mask.
pub fn signal_mask(how: c_int, set: u64) -> u64 {
    let mut old = 0_u64;
    // SAFETY: both sets have the size that is passed.
    let _ = unsafe { syscall!(SYS_rt_sigprocmask, how, &raw const set, &raw mut old, 8) };
    old
}

pub fn process_id() -> i32 {
    rustix::process::getpid().as_raw_pid()
}

pub fn thread_id() -> i32 {
    rustix::thread::gettid().as_raw_pid()
}

/// Sends a signal to the calling thread.
pub fn raise(signal: c_int) {
    // SAFETY: the call takes no pointer.
    let _ = unsafe { syscall!(SYS_tgkill, process_id(), thread_id(), signal) };
}

/// Writes what the descriptor takes at once.
pub fn write(fd: RawFd, bytes: &[u8]) -> Result<usize, Errno> {
    // SAFETY: the kernel reads the slice.
    unsafe { syscall!(SYS_write, fd, bytes.as_ptr(), bytes.len()) }
}

/// Sends `data` with `descriptors` in `SCM_RIGHTS`, and never waits.
pub fn send_descriptors(fd: RawFd, data: &[u8], descriptors: &[RawFd]) -> Result<(), Errno> {
    let list: Vec<u8> = descriptors.iter().flat_map(|it| it.to_ne_bytes()).collect();
    let mut control = vec![0; size_of::<libc::cmsghdr>() + list.len()];
    ancillary::Writer::new(&mut control).put(libc::SOL_SOCKET, libc::SCM_RIGHTS, &list);
    let flags = libc::MSG_DONTWAIT | libc::MSG_NOSIGNAL;
    send(fd, &[IoSlice::new(data)], &[], &control, flags).map(drop)
}

pub fn send(
    fd: RawFd,
    data: &[IoSlice<'_>],
    name: &[u8],
    control: &[u8],
    flags: c_int,
) -> Result<usize, Errno> {
    let header = libc::msghdr {
        msg_name: if name.is_empty() {
            ptr::null_mut()
        } else {
            name.as_ptr().cast_mut().cast()
        },
        msg_namelen: name.len() as libc::socklen_t,
        msg_iov: data.as_ptr().cast_mut().cast(),
        msg_iovlen: data.len(),
        msg_control: control.as_ptr().cast_mut().cast(),
        msg_controllen: control.len(),
        msg_flags: 0,
    };
    // SAFETY: the kernel reads the header and the slices.
    unsafe { syscall!(SYS_sendmsg, fd, &raw const header, flags) }
}

pub fn shut_down(fd: RawFd) -> Result<(), Errno> {
    // SAFETY: the call takes no pointer.
    unsafe { syscall!(SYS_shutdown, fd, libc::SHUT_RDWR) }.map(drop)
}

pub fn status_flags(fd: RawFd) -> c_int {
    // SAFETY: the command takes no pointer.
    unsafe { syscall!(SYS_fcntl, fd, libc::F_GETFL) }.unwrap_or(0) as c_int
}

pub fn is_nonblocking(fd: RawFd) -> bool {
    status_flags(fd) & libc::O_NONBLOCK != 0
}

pub fn set_nonblocking(fd: RawFd, on: bool) {
    let on = c_int::from(on);
    // SAFETY: the kernel reads the integer.
    let _ = unsafe { syscall!(SYS_ioctl, fd, libc::FIONBIO, &raw const on) };
}

/// The answer to an `ioctl` that asks for a number of bytes, or 0.
pub fn queue_length(fd: RawFd, request: libc::Ioctl) -> u64 {
    let mut length = 0_u32;
    // SAFETY: such a request writes one integer.
    let _ = unsafe { syscall!(SYS_ioctl, fd, request, &raw mut length) };
    length.into()
}

pub fn is_open(fd: RawFd) -> bool {
    // SAFETY: the command takes no pointer.
    unsafe { syscall!(SYS_fcntl, fd, libc::F_GETFD) }.is_ok()
}

pub fn survives_exec(fd: RawFd) -> bool {
    // SAFETY: the command takes no pointer.
    unsafe { syscall!(SYS_fcntl, fd, libc::F_GETFD) }
        .is_ok_and(|flags| flags & libc::FD_CLOEXEC as usize == 0)
}

fn status(fd: RawFd) -> Option<rustix::fs::Stat> {
    // SAFETY: the number is not -1, and is used for this call only, which a closed one fails.
    rustix::fs::fstat((fd >= 0).then(|| unsafe { BorrowedFd::borrow_raw(fd) })?).ok()
}

/// The `S_IFMT` bits of its mode.
pub fn file_type(fd: RawFd) -> Option<u32> {
    status(fd).map(|status| status.st_mode & libc::S_IFMT)
}

fn socket_status(fd: RawFd) -> Option<rustix::fs::Stat> {
    status(fd).filter(|status| status.st_mode & libc::S_IFMT == libc::S_IFSOCK)
}

pub fn socket_inode(fd: RawFd) -> Option<u64> {
    socket_status(fd).map(|status| status.st_ino)
}

/// The user and the group that routing and firewall rules see as a socket's.
pub fn socket_owner(fd: RawFd) -> Option<(u32, u32)> {
    socket_status(fd).map(|status| (status.st_uid, status.st_gid))
}

/// `None` if `/proc` does not say.
fn names_kind(fd: RawFd, kind: &str) -> Option<bool> {
    let target = rustix::fs::readlink(format!("/proc/thread-self/fd/{fd}"), Vec::new()).ok()?;
    Some(target.to_bytes().strip_prefix(b"anon_inode:") == Some(kind.as_bytes()))
}

/// Whether the descriptor is an anonymous file of this kind, such as `[eventpoll]`.
pub fn is_anonymous(fd: RawFd, kind: &str) -> bool {
    names_kind(fd, kind).unwrap_or(false)
}

/// Without `/proc`, any anonymous file may be.
pub fn may_be_epoll_set(fd: RawFd) -> bool {
    file_type(fd) == Some(0) && names_kind(fd, "[eventpoll]").unwrap_or(true)
}

/// The numbers that the calling thread has open, if there is a `/proc`.
pub fn open_descriptors() -> Option<Vec<RawFd>> {
    numbers_in(c"/proc/thread-self/fd")
}

/// The threads of the process, or none if there is no `/proc`.
pub fn threads() -> Vec<i32> {
    numbers_in(c"/proc/self/task").unwrap_or_default()
}

fn numbers_in(folder: &CStr) -> Option<Vec<i32>> {
    let flags = OFlags::RDONLY | OFlags::DIRECTORY | OFlags::CLOEXEC;
    let folder = rustix::fs::open(folder, flags, Mode::empty()).ok()?;
    let entries = Dir::new(folder).ok()?.flatten();
    Some(
        entries
            .filter_map(|entry| entry.file_name().to_str().ok()?.parse().ok())
            .collect(),
    )
}

/// Whether the process has a thread with that id.
pub fn has_thread(thread: i32) -> bool {
    // SAFETY: the call takes no pointer, and signal 0 is not sent.
    let outcome = unsafe { syscall!(SYS_tgkill, process_id(), thread, 0) };
    outcome != Err(Errno::SRCH)
}
