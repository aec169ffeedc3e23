//! The packet socket and its options.

use std::ffi::{c_int, c_long};
use std::io::IoSlice;
use std::os::fd::{AsFd, AsRawFd, BorrowedFd};
use std::sync::Mutex;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use libc::{SOL_PACKET, SOL_SOCKET, sock_filter, sock_fprog, sockaddr_ll, tpacket_stats};
use rustix::buffer::spare_capacity;
use rustix::io::Errno;
use rustix::net::addr::{SocketAddrArg, SocketAddrLen, SocketAddrOpaque};
use rustix::net::{self, AddressFamily, RecvFlags, SendFlags, SocketFlags, SocketType};
use sidewire_sys::PrivateFd;

use crate::bpf::Program;
use crate::softnic::lock;

const SO_ATTACH_BPF: c_int = 50;
/// A limit, not a reservation: for packets too long for a slot, and for frames in the queueing discipline.
const BUFFER_LIMIT: c_int = 8 << 20;

/// Its wire sends and receives on it, while another thread may set its filter.
pub(super) struct PacketSocket {
    fd: PrivateFd,
    /// It would bypass queueing, but the last packet was a burst. Only the sender uses this.
    bypass_suspended: AtomicBool,
    bypass_queueing: bool,
    /// The kernel's counts start again whenever they are read, so they are summed here.
    statistics: OwnCacheLines<Mutex<Statistics>>,
}

#[derive(Default)]
#[repr(align(128))]
struct OwnCacheLines<T>(T);

#[derive(Clone, Copy, Default)]
pub(super) struct Statistics {
    /// How many slots of the ring the kernel has taken for packets, which wraps.
    pub(super) slots: u32,
    /// How many packets found the ring full.
    pub(super) drops: u64,
}

impl PacketSocket {
    /// It receives nothing until it is bound.
    pub(super) fn new(bypass_queueing: bool) -> Result<Self, Errno> {
        let flags = SocketFlags::CLOEXEC | SocketFlags::NONBLOCK;
        let fd = net::socket_with(AddressFamily::PACKET, SocketType::RAW, flags, None)?;
        let socket = Self {
            fd: PrivateFd::new(fd)?,
            bypass_suspended: AtomicBool::new(false),
            bypass_queueing,
            statistics: OwnCacheLines::default(),
        };
        // Version 3 holds frames back until a block fills or a timer fires.
        socket.set(
            SOL_PACKET,
            libc::PACKET_VERSION,
            &(libc::tpacket_versions::TPACKET_V2 as c_int),
        )?;
        socket.set(SOL_PACKET, libc::PACKET_VNET_HDR, &1)?;
        socket.set(SOL_PACKET, libc::PACKET_COPY_THRESH, &1)?;
        socket.set(SOL_PACKET, libc::PACKET_IGNORE_OUTGOING, &1)?;
        socket.set_bypass(bypass_queueing)?;
        for (forced, capped) in [
            (libc::SO_RCVBUFFORCE, libc::SO_RCVBUF),
            (libc::SO_SNDBUFFORCE, libc::SO_SNDBUF),
        ] {
            socket
                .set(SOL_SOCKET, forced, &BUFFER_LIMIT)
                .or_else(|_| socket.set(SOL_SOCKET, capped, &BUFFER_LIMIT))?;
        }
        Ok(socket)
    }

    /// Only a socket for every protocol sees a frame before it is hidden from the kernel.
    pub(super) fn bind(&self, interface: u32) -> Result<(), Errno> {
        net::bind(
            self,
            &LinkAddress(sockaddr_ll {
                sll_family: libc::AF_PACKET as u16,
                sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
                sll_ifindex: interface as c_int,
                sll_hatype: 0,
                sll_pkttype: 0,
                sll_halen: 0,
                sll_addr: [0; 8],
            }),
        )
    }

    pub(super) fn set_filter(&self, program: &[sock_filter]) -> Result<(), Errno> {
        let program = sock_fprog {
            len: program.len() as u16,
            filter: program.as_ptr().cast_mut(),
        };
        self.set(SOL_SOCKET, libc::SO_ATTACH_FILTER, &program)
    }

    pub(super) fn set_program(&self, program: &Program) -> Result<(), Errno> {
        self.set(SOL_SOCKET, SO_ATTACH_BPF, &program.as_raw_fd())
    }

    /// Has the kernel stamp each frame once, as it arrives. Otherwise each socket reads the clock.
    pub(super) fn share_timestamps(&self) -> Result<(), Errno> {
        self.set(SOL_SOCKET, libc::SO_TIMESTAMPNS, &1)
    }

    fn set_bypass(&self, on: bool) -> Result<(), Errno> {
        self.set(SOL_PACKET, libc::PACKET_QDISC_BYPASS, &c_int::from(on))
    }

    #[inline]
    pub(super) fn send(&self, packet: &[u8]) -> Result<usize, Errno> {
        if self.bypass_suspended.load(Relaxed) {
            self.bypass_suspended
                .store(self.set_bypass(true).is_err(), Relaxed);
        }
        despite_old_error(|| net::send(self, packet, SendFlags::empty()))
    }

    /// A packet that bypasses queueing is dropped if the kernel has to cut it.
    pub(super) fn send_burst(&self, head: &[u8], payload: &[u8]) -> Result<usize, Errno> {
        if self.bypass_queueing && !self.bypass_suspended.load(Relaxed) {
            self.set_bypass(false)?;
            self.bypass_suspended.store(true, Relaxed);
        }
        let (pieces, flags) = ([head, payload].map(IoSlice::new), SendFlags::empty());
        despite_old_error(|| net::sendmsg(self, &pieces, &mut Default::default(), flags))
    }

    /// Takes the next packet that did not fit its slot, keeping it only if it is wanted.
    pub(super) fn read_copy(&self, packet: &mut Vec<u8>, wanted: bool) {
        packet.clear();
        let mut read = || match wanted {
            true => net::recv(self, spare_capacity(packet), RecvFlags::empty()).err(),
            false => net::recv(self, &mut [0; 16], RecvFlags::empty()).err(),
        };
        if read() == Some(Errno::NETDOWN) {
            read();
        }
    }

    pub(super) fn statistics(&self) -> Statistics {
        let mut totals = lock(&self.statistics.0);
        let mut statistics = tpacket_stats {
            tp_packets: 0,
            tp_drops: 0,
        };
        let mut length = size_of_val(&statistics) as libc::socklen_t;
        let (value, length) = (
            (&raw mut statistics).expose_provenance(),
            (&raw mut length).expose_provenance(),
        );
        // SAFETY: the kernel writes at most `length` bytes of statistics.
        let _ = unsafe {
            self.option_call(
                libc::SYS_getsockopt,
                SOL_PACKET,
                libc::PACKET_STATISTICS,
                value,
                length,
            )
        };
        // `tp_packets` includes the drops.
        let slots = statistics.tp_packets.wrapping_sub(statistics.tp_drops);
        totals.slots = totals.slots.wrapping_add(slots);
        totals.drops += u64::from(statistics.tp_drops);
        *totals
    }

    pub(super) fn set<T>(&self, level: c_int, name: c_int, value: &T) -> Result<(), Errno> {
        let address = std::ptr::from_ref(value).expose_provenance();
        // SAFETY: the kernel reads the value, and for a filter the program that it points to.
        unsafe { self.option_call(libc::SYS_setsockopt, level, name, address, size_of::<T>()) }
    }

    /// rustix has none of these options, and the C library's calls are the ones that we interpose.
    unsafe fn option_call(
        &self,
        call: c_long,
        level: c_int,
        name: c_int,
        value: usize,
        length: usize,
    ) -> Result<(), Errno> {
        let [fd, level, name] = [self.fd.as_raw_fd(), level, name].map(|number| number as usize);
        // SAFETY: `value` is a live buffer, and `length` its size (by pointer for `getsockopt`).
        unsafe { sidewire_sys::system_call(call, [fd, level, name, value, length, 0]) }.map(drop)
    }
}

/// An error may be left over from when the link last went down.
#[inline]
fn despite_old_error(send: impl Fn() -> Result<usize, Errno>) -> Result<usize, Errno> {
    match send() {
        Err(Errno::NETDOWN) => send(),
        result => result,
    }
}

impl AsFd for PacketSocket {
    #[inline]
    fn as_fd(&self) -> BorrowedFd<'_> {
        self.fd.as_fd()
    }
}

struct LinkAddress(sockaddr_ll);

// SAFETY: the pointer and the length describe a whole `sockaddr_ll`.
unsafe impl SocketAddrArg for LinkAddress {
    unsafe fn with_sockaddr<R>(
        &self,
        call: impl FnOnce(*const SocketAddrOpaque, SocketAddrLen) -> R,
    ) -> R {
        call(
            (&raw const self.0).cast(),
            size_of::<sockaddr_ll>() as SocketAddrLen,
        )
    }
}
