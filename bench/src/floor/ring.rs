//! A packet socket whose frames arrive in shared memory.

use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::atomic::{AtomicU32, Ordering};
use std::{hint, io, ptr, slice};

use rustix::mm::{MapFlags, ProtFlags, mmap};
use rustix::net::{AddressFamily, SendFlags, SocketType, send, socket};

use crate::c_library::{check, set_option};

const SLOT: usize = 4096;
const SLOTS: usize = 64;
const ADDRESS_LENGTH: libc::socklen_t = size_of::<libc::sockaddr_ll>() as _;

/// Its mapping lasts as long as the process.
pub(super) struct Ring {
    socket: OwnedFd,
    slots: *mut [u8; SLOT],
    next: usize,
}

impl Ring {
    pub(super) fn open(interface_index: i32) -> io::Result<Self> {
        let socket = socket(AddressFamily::PACKET, SocketType::RAW, None)?;
        let geometry = libc::tpacket_req {
            tp_block_size: (SLOT * SLOTS) as u32,
            tp_block_nr: 1,
            tp_frame_size: SLOT as u32,
            tp_frame_nr: SLOTS as u32,
        };
        set_option(
            &socket,
            libc::SOL_PACKET,
            libc::PACKET_VERSION,
            libc::tpacket_versions::TPACKET_V2,
        )?;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_QDISC_BYPASS, 1)?;
        set_option(&socket, libc::SOL_PACKET, libc::PACKET_RX_RING, geometry)?;
        let access = ProtFlags::READ | ProtFlags::WRITE;
        // SAFETY: a new mapping, at an address of the kernel's choosing.
        let slots = unsafe {
            mmap(
                ptr::null_mut(),
                SLOT * SLOTS,
                access,
                MapFlags::SHARED,
                &socket,
                0,
            )
        }?;
        let address = link_address(interface_index);
        // SAFETY: the address has the length given.
        check(unsafe {
            libc::bind(
                socket.as_raw_fd(),
                (&raw const address).cast(),
                ADDRESS_LENGTH,
            )
        })?;
        Ok(Self {
            socket,
            slots: slots.cast(),
            next: 0,
        })
    }

    pub(super) fn mac(&self) -> io::Result<[u8; 6]> {
        let (mut address, mut length) = (link_address(0), ADDRESS_LENGTH);
        // SAFETY: the address has the length given.
        check(unsafe {
            libc::getsockname(
                self.socket.as_raw_fd(),
                (&raw mut address).cast(),
                &mut length,
            )
        })?;
        let [mac @ .., _, _] = address.sll_addr;
        Ok(mac)
    }

    /// Spins until a frame arrives, and sends back as much of it as `answer` says.
    pub(super) fn answer_next(
        &mut self,
        answer: impl FnOnce(&mut [u8]) -> Option<usize>,
    ) -> io::Result<()> {
        let header = self
            .slots
            .wrapping_add(self.next)
            .cast::<libc::tpacket2_hdr>();
        // SAFETY: each slot starts with an aligned header, whose status the kernel shares with us.
        let status = unsafe { AtomicU32::from_ptr(&raw mut (*header).tp_status) };
        while status.load(Ordering::Acquire) & libc::TP_STATUS_USER == 0 {
            hint::spin_loop();
        }
        // SAFETY: the slot is ours until we reset its status, and the frame lies within it.
        let frame = unsafe {
            let start = header.cast::<u8>().add((*header).tp_mac.into());
            slice::from_raw_parts_mut(start, (*header).tp_snaplen as usize)
        };
        if let Some(length) = answer(frame) {
            send(&self.socket, &frame[..length], SendFlags::empty())?;
        }
        status.store(libc::TP_STATUS_KERNEL, Ordering::Release);
        self.next = (self.next + 1) % SLOTS;
        Ok(())
    }
}

fn link_address(interface_index: i32) -> libc::sockaddr_ll {
    libc::sockaddr_ll {
        sll_family: libc::AF_PACKET as u16,
        sll_protocol: (libc::ETH_P_ALL as u16).to_be(),
        sll_ifindex: interface_index,
        sll_hatype: 0,
        sll_pkttype: 0,
        sll_halen: 0,
        sll_addr: [0; 8],
    }
}
