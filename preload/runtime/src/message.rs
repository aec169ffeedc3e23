//! A program's `msghdr`, checked. Every read and write is made into one.

use std::io::{IoSlice, IoSliceMut, Read};
use std::os::fd::RawFd;
use std::slice;

use libc::{c_int, iovec, msghdr};
use rustix::io::Errno;
use sidewire_sys::address::Name;
use sidewire_sys::{ancillary, syscall};

use crate::memory::{self, is_plausible};

const MOST_BUFFERS: usize = libc::UIO_MAXIOV as usize;

pub(crate) struct Message {
    /// A copy. Receiving updates its lengths and flags.
    header: msghdr,
    /// Of all the buffers together.
    length: usize,
    /// Some buffer is certainly not memory.
    faulty: bool,
    /// Stands in for a list that has null pointers, which a slice cannot hold.
    _replacement: Vec<iovec>,
}

/// The length of a message's buffer for ancillary data, which a receive replaces by what it used.
#[derive(Clone, Copy)]
pub(crate) struct ControlRoom(usize);

impl Message {
    /// # Safety
    /// What the header points to must be null, or the program's to lend while the message lives.
    #[inline(always)]
    pub(crate) unsafe fn new(mut header: msghdr) -> Result<Self, Errno> {
        if header.msg_name.is_null() {
            header.msg_namelen = 0;
        } else if (header.msg_namelen as c_int) < 0 {
            return Err(Errno::INVAL);
        }
        if header.msg_iovlen > MOST_BUFFERS {
            return Err(Errno::MSGSIZE);
        }
        // SAFETY: the program lends `msg_iovlen` entries at `msg_iov` while the message lives.
        let list = unsafe { memory::slice(header.msg_iov, header.msg_iovlen) }?;
        let (mut length, mut plausible) = (0_usize, true);
        for buffer in list {
            isize::try_from(buffer.iov_len).map_err(|_| Errno::INVAL)?;
            length = length.saturating_add(buffer.iov_len);
            plausible &= is_plausible(buffer.iov_base, buffer.iov_len);
        }
        let (replacement, faulty) = match plausible {
            true => (Vec::new(), false),
            false => without_empty_buffers(list),
        };
        let list = if plausible { list } else { &replacement };
        (header.msg_iov, header.msg_iovlen) = (list.as_ptr().cast_mut(), list.len());
        Ok(Self {
            header,
            length,
            faulty,
            _replacement: replacement,
        })
    }

    #[inline]
    pub(crate) fn is_faulty(&self) -> bool {
        self.faulty
    }

    #[inline]
    pub(crate) fn data(&self) -> Result<&[IoSlice<'_>], Errno> {
        if self.faulty {
            return Err(Errno::FAULT);
        }
        // SAFETY: `IoSlice` is an `iovec`, and `new` checked each.
        Ok(unsafe { slice::from_raw_parts(self.header.msg_iov.cast(), self.header.msg_iovlen) })
    }

    /// Empty if the message is faulty.
    #[inline]
    pub(crate) fn buffers(&mut self) -> &mut [IoSliceMut<'_>] {
        let count = if self.faulty {
            0
        } else {
            self.header.msg_iovlen
        };
        // SAFETY: `IoSliceMut` is an `iovec`, and `new` checked each. The stack writes through the
        // list and never to it.
        unsafe { slice::from_raw_parts_mut(self.header.msg_iov.cast(), count) }
    }

    /// Where to send it, if the program says.
    #[inline]
    pub(crate) fn name(&self) -> Result<&[u8], Errno> {
        // SAFETY: `msg_name` has `msg_namelen` bytes while the message lives; null has been given 0.
        unsafe {
            memory::slice(
                self.header.msg_name.cast(),
                self.header.msg_namelen as usize,
            )
        }
    }

    #[inline]
    pub(crate) fn control(&self) -> Result<&[u8], Errno> {
        // SAFETY: `msg_control` is null, or has `msg_controllen` bytes while the message lives.
        unsafe { memory::slice(self.header.msg_control.cast(), self.header.msg_controllen) }
    }

    /// Says where it came from, as far as there is room.
    #[inline(always)]
    pub(crate) fn set_name(&mut self, name: impl FnOnce() -> Name) -> Result<(), Errno> {
        if !self.header.msg_name.is_null() {
            let (name, room) = (name(), self.header.msg_namelen as usize);
            // SAFETY: `msg_name` is not null, and has `room` writable bytes while the message lives.
            unsafe { memory::fill(self.header.msg_name, room, name.as_bytes()) }?;
            self.header.msg_namelen = name.length;
        }
        Ok(())
    }

    /// Replaces the ancillary data and the flags.
    #[inline]
    pub(crate) fn set_control(&mut self, flags: c_int, write: impl FnOnce(&mut ancillary::Writer)) {
        let mut writer = ancillary::Writer::new(self.control_mut());
        write(&mut writer);
        let (used, is_truncated) = (writer.used(), writer.is_truncated());
        self.header.msg_controllen = used;
        self.header.msg_flags = flags | if is_truncated { libc::MSG_CTRUNC } else { 0 };
    }

    /// Adds to the ancillary data of a call that has succeeded.
    pub(crate) fn add_control(
        &mut self,
        room: ControlRoom,
        write: impl FnOnce(&mut ancillary::Writer),
    ) {
        let start = std::mem::replace(&mut self.header.msg_controllen, room.0);
        let mut writer =
            ancillary::Writer::new(self.control_mut().get_mut(start..).unwrap_or_default());
        write(&mut writer);
        let (used, is_truncated) = (writer.used(), writer.is_truncated());
        self.header.msg_controllen = start + used;
        self.header.msg_flags |= if is_truncated { libc::MSG_CTRUNC } else { 0 };
    }

    #[inline]
    pub(crate) fn control_mut(&mut self) -> &mut [u8] {
        let header = &self.header;
        // SAFETY: `msg_control` is null or has `msg_controllen` bytes, which `&mut self` keeps to us.
        unsafe { memory::slice_mut(header.msg_control.cast(), header.msg_controllen) }
            .unwrap_or_default()
    }

    /// Lends `work` the message, without its ancillary data unless that is to be `kept`.
    pub(crate) fn with_control<T>(&self, kept: bool, work: impl FnOnce(&Self) -> T) -> T {
        let msg_controllen = if kept { self.header.msg_controllen } else { 0 };
        work(&Self {
            header: msghdr {
                msg_controllen,
                ..self.header
            },
            _replacement: Vec::new(),
            ..*self
        })
    }

    /// Copies what fits into the buffers, and says how much that is.
    pub(crate) fn fill(&mut self, mut bytes: &[u8]) -> Result<usize, Errno> {
        if self.faulty && !bytes.is_empty() {
            return Err(Errno::FAULT);
        }
        Ok(bytes.read_vectored(self.buffers()).unwrap_or(0))
    }

    pub(crate) fn receive_from_kernel(&mut self, fd: RawFd, flags: c_int) -> Result<usize, Errno> {
        // SAFETY: the kernel writes to our header, and to the buffers that are lent to the message.
        unsafe { syscall!(SYS_recvmsg, fd, &raw mut self.header, flags) }
    }

    /// Also gives the sender of what `receive` gets, whether or not the program asks for it.
    pub(crate) fn with_sender(
        &mut self,
        receive: impl FnOnce(&mut Self) -> Result<Option<usize>, Errno>,
    ) -> Result<(Option<usize>, Option<std::net::SocketAddr>), Errno> {
        let mut name = Name::ROOM;
        let programs = (self.header.msg_name, self.header.msg_namelen);
        (self.header.msg_name, self.header.msg_namelen) =
            (name.bytes.as_mut_ptr().cast(), name.length);
        let received = receive(self);
        name.length = self.header.msg_namelen;
        (self.header.msg_name, self.header.msg_namelen) = programs;
        let Some(length) = received? else {
            return Ok((None, None));
        };
        self.set_name(|| name)?;
        Ok((Some(length), sidewire_sys::address::parse(name.as_bytes())))
    }

    /// Receives a stream's bytes into what follows the first `skip` of the buffers.
    pub(crate) fn receive_rest_from_kernel(
        &mut self,
        fd: RawFd,
        mut skip: usize,
        flags: c_int,
    ) -> Result<usize, Errno> {
        // SAFETY: `new` checked the list.
        let mut list =
            unsafe { slice::from_raw_parts(self.header.msg_iov, self.header.msg_iovlen) }.to_vec();
        for buffer in &mut list {
            let used = skip.min(buffer.iov_len);
            buffer.iov_base = buffer.iov_base.wrapping_byte_add(used);
            buffer.iov_len -= used;
            skip -= used;
        }
        let mut header = msghdr {
            msg_iov: list.as_mut_ptr(),
            msg_controllen: 0,
            ..self.header
        };
        // SAFETY: `list` outlives the call, and covers only parts of the buffers lent to the message.
        unsafe { syscall!(SYS_recvmsg, fd, &raw mut header, flags) }
    }

    pub(crate) fn send_by_kernel(&self, fd: RawFd, flags: c_int) -> Result<usize, Errno> {
        // SAFETY: the kernel only reads the header, and the buffers that are lent to the message.
        unsafe { syscall!(SYS_sendmsg, fd, &raw const self.header, flags) }
    }

    #[inline]
    pub(crate) fn header(&self) -> &msghdr {
        &self.header
    }

    #[inline]
    pub(crate) fn length(&self) -> usize {
        self.length
    }

    #[inline]
    pub(crate) fn control_room(&self) -> ControlRoom {
        ControlRoom(self.header.msg_controllen)
    }

    /// For replacing the ancillary data of a call that has succeeded.
    pub(crate) fn reopen_control(&mut self, room: ControlRoom) {
        self.header.msg_controllen = room.0;
    }

    #[inline]
    pub(crate) fn clear_control(&mut self) {
        (self.header.msg_controllen, self.header.msg_flags) = (0, 0);
    }

    #[inline]
    pub(crate) fn clear_name(&mut self) {
        self.header.msg_namelen = 0;
    }
}

/// Also says whether one of the rest is certainly not memory.
#[cold]
fn without_empty_buffers(list: &[iovec]) -> (Vec<iovec>, bool) {
    let rest = || list.iter().filter(|buffer| buffer.iov_len > 0);
    let faulty = rest().any(|buffer| !is_plausible(buffer.iov_base, buffer.iov_len));
    (rest().copied().collect(), faulty)
}
